"""Whose a run's folder is, and so whether a job starts afresh, resumes, is skipped or is refused. This only reads."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra_optim import checkpoint_files, files
from hydra_optim.checkpoint_files import BEST, LAST
from hydra_optim.config import identity
from hydra_optim.errors import ConfigError, Diverged, RunError, some, warn
from hydra_optim.runs.changes import Change, find_changes
from hydra_optim.runs.job import Job
from hydra_optim.sweeps.folder import job_folders
from hydra_optim.sweeps.result import read_result
from hydra_optim.upgrades.checkpoints import complete_result

log = logging.getLogger(__name__)

Record = dict[str, Any]  # the content of a result.json or a checkpoint


@dataclass
class Claim:
    """What a job found in its folder, and where it starts from."""

    folder: Path
    checkpoint: Path | None = None  # to resume from
    earlier: Record | None = None  # the result of the run that the folder holds
    nothing_to_do: bool = False  # that run is this one, and has come as far as this job would take it
    drawn_seed: int | None = None  # by an earlier launch here, even one that left nothing else

    @property
    def resumes_another_folder(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.parent.resolve() != self.folder.resolve()

    def read_checkpoint(self, path: Path, key: str | None) -> Record:
        """`key` is the config key that may have named it."""
        is_checked = path == self.checkpoint and not self.resumes_another_folder
        content = checkpoint_files.read(path, key, is_checked=is_checked)
        if not checkpoint_files.is_ours(content):
            raise ConfigError(
                f"{path} is no checkpoint of a run: it holds {some(content)}. It can't be resumed, but a new run can "
                "start from its weights."
            )
        return content


def claim_folder(job: Job) -> Claim:
    """Decide how `job` starts, or raise if its folder is another run's. The caller holds the lock."""
    earlier = _result_in(job.folder)
    return replace(_claim(job, earlier), drawn_seed=(earlier or {}).get("drawn_seed"))


def _claim(job: Job, earlier: Record | None) -> Claim:
    folder, asked = job.folder, _asked_to_resume(job)
    named_checkpoint = asked if isinstance(asked, Path) else None
    names_own_checkpoint = named_checkpoint is not None and named_checkpoint.resolve() == (folder / LAST).resolve()
    resumes_this_folder = asked == "auto" or names_own_checkpoint
    origin = named_checkpoint or (_origin_of(earlier, job) if resumes_this_folder else None)

    if not _holds_a_run(folder, earlier):
        if asked == "auto" and earlier is None:
            _check_that_a_new_run_is_meant(job)
        return Claim(folder, origin)

    changes = find_changes(earlier, job) if earlier else []
    same_run = earlier is not None and not changes
    # An app with a key for resuming goes on only when that key says so, except in a sweep.
    continues_unasked = job.app.resume_key is None or job.sweep is not None
    if not resumes_this_folder and not (same_run and continues_unasked):
        raise _another_runs_folder(job, earlier, changes)

    if earlier is not None and same_run:
        has_reached_rung = job.rungs is not None and job.rungs.reached(earlier)
        if earlier["status"] == "finished" or has_reached_rung:
            return Claim(folder, earlier=earlier, nothing_to_do=True)
        if earlier["status"] == "diverged" and not resumes_this_folder:
            raise Diverged(f"{earlier['reason']} It would do so again, and isn't repeated.")
    if names_own_checkpoint:
        origin = _origin_of(earlier, job)
    return Claim(folder, _checkpoint_to_resume(job, earlier, same_run, origin), earlier)


def _checkpoint_to_resume(job: Job, earlier: Record | None, same_run: bool, origin: Path | None) -> Path | None:
    """The newest whole checkpoint of the folder's run. `origin` is the one in another folder that it started from."""
    last, best = job.folder / LAST, job.folder / BEST
    damage = checkpoint_files.find_damage(last)
    if damage is None:
        return last
    resumes_by_itself = earlier is not None and earlier.get("share_done") is None  # a framework owns the loop
    if resumes_by_itself and origin is None:
        return None
    if origin is not None and not last.exists():
        return origin
    has_best = checkpoint_files.find_damage(best) is None
    if has_best and same_run:
        warn(f"{last} {damage}, so the run goes on from {BEST}, and repeats what came after that.")
        return best
    if has_best:
        raise RunError(f"{last} {damage}. To go on from the best checkpoint with this config, copy {BEST} to {LAST}.")
    if last.exists():
        raise RunError(f"{last} {damage}, and there is no other checkpoint. To start the run again, delete it.")
    if not same_run:
        raise ConfigError(f"{job.folder} holds a run, but no {LAST} to resume. Choose another {job.folder_key}.")
    log.info("%s has no checkpoint, so its run starts from the beginning.", job.folder)
    return None


def _result_in(folder: Path) -> Record | None:
    def read_last() -> Record:
        return {} if checkpoint_files.find_damage(folder / LAST) else checkpoint_files.read(folder / LAST)

    result = read_result(folder)
    return None if result is None else complete_result(result, read_last)


def _check_that_a_new_run_is_meant(job: Job) -> None:
    """`auto` may start a run, so that one command can be repeated. `--resume` starts only a sweep's new jobs."""
    if job.timestamped:
        raise ConfigError(
            "There is nothing to resume: the folder's name has a timestamp, so it never holds a checkpoint. "
            f"Give a fixed {job.folder_key}."
        )
    if job.flags.resume and not any(_other_results(job)):
        raise ConfigError(
            f"--resume found no run in {job.sweep or job.folder}. Check {job.folder_key}, or leave out --resume to "
            "start a new run."
        )


def _asked_to_resume(job: Job) -> Path | str | None:
    """A checkpoint's path, `auto` for the folder's own, or None."""
    value = job.value_of(job.app.resume_key, "resume") if job.app.resume_key else None
    if value is None:
        return "auto" if job.flags.resume else None
    if str(value).lower() == "auto":
        return "auto"
    return job.working_folder / Path(str(value)).expanduser()


def _holds_a_run(folder: Path, earlier: Record | None) -> bool:
    """Whether there is anything to lose. A job that failed while it was setting up leaves nothing."""
    metrics = folder / files.METRICS
    if metrics.exists() and metrics.stat().st_size:
        return True
    if (folder / LAST).exists() or (folder / BEST).exists():
        return True
    if earlier is None:
        return (folder / ".hydra" / "config.yaml").exists()  # a plain Hydra app's run
    return earlier["status"] == "finished" or any(_is_the_apps_own(path) for path in folder.iterdir())


def _is_the_apps_own(path: Path) -> bool:
    """Whether the app wrote `path` itself, as a framework that owns the loop writes its checkpoints."""
    ours = (files.RESULT, files.METRICS, files.LAYERS, files.PLAN, "explain.json", "explain.png")
    return path.name not in ours and not path.name.startswith(".") and path.suffix != ".log"


def _origin_of(earlier: Record | None, job: Job) -> Path | None:
    """The checkpoint that the folder's run started from. The run resumes from it until it has saved its own."""
    if earlier is None or earlier.get("resumed_from") is None:
        return None
    path = job.working_folder / Path(earlier["resumed_from"]).expanduser()
    never_began = earlier["status"] == "failed" and not earlier.get("updates")
    if never_began and not path.is_file():  # a wrong path may be why it failed
        return None
    return path


def _another_runs_folder(job: Job, earlier: Record | None, changes: list[Change]) -> ConfigError:
    elsewhere = f"choose another {job.folder_key}"
    if earlier is None and not (job.folder / LAST).exists():
        return ConfigError(f"{job.folder} already holds a run of another program. Leave it be, and {elsewhere}.")
    other = f" with other settings ({some(changes, 3)})" if changes else ""
    request = f"{job.app.resume_key}=auto" if job.app.resume_key else "--resume"
    return ConfigError(
        f"{job.folder} already holds a run{other}. To go on with it, add {request}; for a new one, {elsewhere}."
    )


def check_data_against_sweep(job: Job, fingerprint: str, keys: Sequence[str]) -> None:
    """Jobs that agree in the config keys `keys` must have had the same data, or their ranking would mislead."""
    for folder, result in _other_results(job):
        has_trained = result.get("updates") or result["status"] == "finished"
        if not has_trained or any(identity.is_under(change.key, keys) for change in find_changes(result, job)):
            continue
        if result["data"] == fingerprint:
            return  # that job was checked against the others
        if result["data"] is not None:
            raise ConfigError(
                f"The data has changed since {folder.name} ran, and no key under {some(keys)} says so. The two "
                "can't be ranked together: put the data back, or choose another hydra.sweep.dir."
            )


def _other_results(job: Job) -> Iterator[tuple[Path, Record]]:
    """The folder and the result of each other job of this job's sweep."""
    for folder in job_folders(job.sweep) if job.sweep else ():
        result = None
        with suppress(RunError, ConfigError):  # the report names the files that can't be read
            result = _result_in(folder)
        if result is not None and folder.resolve() != job.folder.resolve():
            yield folder, result
