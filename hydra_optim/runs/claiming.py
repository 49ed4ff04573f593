"""Whose a run's folder is, and so whether a job starts afresh, resumes, is skipped or is refused."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra_optim import checkpoint_files, files
from hydra_optim.config import identity
from hydra_optim.errors import ConfigError, Diverged, some
from hydra_optim.runs.changes import Change, find_changes
from hydra_optim.runs.job import Job
from hydra_optim.sweeps.result import read_result

log = logging.getLogger(__name__)


@dataclass
class Claim:
    """What a job found in its folder, and where it starts from."""

    folder: Path
    checkpoint: Path | None = None  # to resume from
    earlier: dict[str, Any] | None = None  # the result of the run that the folder holds
    nothing_to_do: bool = False  # that run is this one, and has come as far as this job would take it


def claim_folder(job: Job) -> Claim:
    """Decide how `job` starts, or raise if its folder is another run's. The caller holds the lock; this only reads."""
    folder, last = job.folder, job.folder / files.LAST
    earlier = read_result(folder)
    asked = _asked_to_resume(job)
    named_checkpoint = asked if isinstance(asked, Path) else None
    names_own_checkpoint = named_checkpoint is not None and named_checkpoint.resolve() == last.resolve()
    resumes_this_folder = asked == "auto" or names_own_checkpoint

    if not _holds_a_run(folder, earlier):
        if asked == "auto" and job.timestamped:
            log.warning(
                "There is nothing to resume: the folder's name has a timestamp, so it never holds a checkpoint. "
                "Give a fixed %s.",
                job.folder_key,
            )
        return Claim(folder, named_checkpoint or _origin_of(earlier, job, resumes_this_folder))

    changes = find_changes(earlier, job) if earlier else []
    same_run = earlier is not None and not changes
    # An app with a key for resuming goes on only when that key says so, except in a sweep.
    continues_unasked = job.app.resume_key is None or job.sweep is not None
    if not resumes_this_folder and not (same_run and continues_unasked):
        raise _another_runs_folder(job, earlier, changes)

    if earlier is not None and same_run:
        has_reached_rung = job.rungs is not None and job.rungs.reached(earlier.get("rungs", []))
        if earlier["status"] == "finished" or has_reached_rung:
            return Claim(folder, earlier=earlier, nothing_to_do=True)
        if earlier["status"] == "diverged" and not resumes_this_folder:
            raise Diverged(f"{earlier['reason']} It would do so again, and isn't repeated.")
    if last.exists():
        return Claim(folder, last, earlier)
    if origin := named_checkpoint or _origin_of(earlier, job, resumes_this_folder):
        return Claim(folder, origin, earlier)
    # `share_done` is null where a framework owns the loop, and so the checkpoints.
    resumes_by_itself = earlier is not None and earlier.get("share_done", 0) is None
    if not same_run and not resumes_by_itself:
        raise ConfigError(f"{folder} holds a run, but no {last.name} to resume. Choose another {job.folder_key}.")
    if earlier is not None and earlier["status"] == "stopped":
        log.info("%s has lost its checkpoint, as after --keep-checkpoints, so it starts from the beginning.", folder)
    return Claim(folder, None, earlier)


def _asked_to_resume(job: Job) -> Path | str | None:
    """A checkpoint's path, `auto` for the folder's own, or None."""
    value = job.value_of(job.app.resume_key, "resume") if job.app.resume_key else None
    if value is None:
        return "auto" if job.flags.resume else None
    if str(value).lower() == "auto":
        return "auto"
    return job.working_folder / Path(str(value)).expanduser()


def _holds_a_run(folder: Path, earlier: dict[str, Any] | None) -> bool:
    """Whether there is anything to lose. A job that failed while it was setting up leaves nothing."""
    metrics = folder / files.METRICS
    if metrics.exists() and metrics.stat().st_size:
        return True
    if (folder / files.LAST).exists() or (folder / files.BEST).exists():
        return True
    if earlier is None:
        return (folder / ".hydra" / "config.yaml").exists()  # a plain Hydra app's run
    return earlier["status"] == "finished" or any(_is_the_apps_own(path) for path in folder.iterdir())


def _is_the_apps_own(path: Path) -> bool:
    """Whether the app wrote `path` itself, as a framework that owns the loop writes its checkpoints."""
    ours = (files.RESULT, files.METRICS, files.LAYERS, files.PLAN, "explain.json", "explain.png")
    return path.name not in ours and not path.name.startswith(".") and path.suffix != ".log"


def _origin_of(earlier: dict[str, Any] | None, job: Job, resumes_this_folder: bool) -> Path | None:
    """The checkpoint that the folder's run started from. The run resumes from it until it has saved its own."""
    if earlier is None or not resumes_this_folder:
        return None
    if "resumed_from" in earlier:
        origin = earlier["resumed_from"]
    else:  # the first release noted it only in the config
        origin = identity.flatten(earlier["config"]).get(str(job.app.resume_key))
    if origin is None or str(origin).lower() == "auto":
        return None
    path = job.working_folder / Path(origin).expanduser()
    never_began = earlier["status"] == "failed" and not earlier.get("updates")
    if never_began and not path.is_file():  # a wrong path may be why it failed
        return None
    return path


def _another_runs_folder(job: Job, earlier: dict[str, Any] | None, changes: list[Change]) -> ConfigError:
    elsewhere = f"choose another {job.folder_key}"
    if earlier is None and not (job.folder / files.LAST).exists():
        return ConfigError(f"{job.folder} already holds a run of another program. Leave it be, and {elsewhere}.")
    other = f" with other settings ({some(changes, 3)})" if changes else ""
    request = f"{job.app.resume_key}=auto" if job.app.resume_key else "--resume"
    return ConfigError(
        f"{job.folder} already holds a run{other}. To go on with it, add {request}; for a new one, {elsewhere}."
    )


def read_run_checkpoint(path: Path, job: Job) -> dict[str, Any]:
    content = checkpoint_files.read(path, job.app.resume_key)
    if not checkpoint_files.is_ours(content):
        raise ConfigError(
            f"{path} is no checkpoint of a run: it holds {some(content)}. It can't be resumed, but a new run can "
            "start from its weights."
        )
    return content
