"""A sweep's folder: which of the folders in it are its jobs, and deleting their checkpoints.

A job's folder holds a mark with its own path below the sweep's folder. So a run that merely lies there is no job, and
neither is a copy of a job, nor the job of another sweep further down.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra_optim import checkpoint_files, files, locks
from hydra_optim.errors import ConfigError, RunError
from hydra_optim.sweeps.result import Result
from hydra_optim.upgrades import sweeps

_RECORD, _RECORD_VERSION = "sweep.json", 2
_MARK = ".job"
_SUPERSEDED = ".superseded"
# It is there while a `--top` has jobs left. Those change the ranking, so the same command would choose other settings.
UNFINISHED_TOP = "top.json"
_CHECKPOINTS = (checkpoint_files.LAST, checkpoint_files.BEST, checkpoint_files.FRAMEWORK)


def read_first_launch(sweep: Path) -> dict[str, Any] | None:
    """The `fixed` overrides and the `swept` keys of the sweep's first launch, or None if the folder is no sweep's."""
    record = files.read_json(sweep / _RECORD, _RECORD_VERSION)
    if record and not (isinstance(record.get("fixed"), dict) and isinstance(record.get("swept"), list)):
        raise RunError(f"{sweep / _RECORD} is damaged: it lacks fixed or swept. Restore it, or choose another folder.")
    return record


def note_first_launch(sweep: Path, fixed: dict[str, str], swept: list[str]) -> None:
    if not (sweep / _RECORD).exists():
        sweep.mkdir(parents=True, exist_ok=True)
        files.write_json(sweep / _RECORD, {"version": _RECORD_VERSION, "fixed": fixed, "swept": swept})


def run_folders(folder: Path) -> list[Path]:
    """Every run in or below `folder`, whoever started it, but superseded ones. A link counts, but isn't searched."""
    runs = []
    for parent, children, names in os.walk(folder):
        if (files.RESULT in names or files.LOCK in names) and _SUPERSEDED not in names:
            runs.append(Path(parent))
        links = [Path(parent, child) for child in children if os.path.islink(os.path.join(parent, child))]
        runs += [link for link in links if is_marked(folder, link)]
    return sorted(runs)


def job_folders(sweep: Path) -> list[Path]:
    """The folders of a sweep's jobs. In a folder that no sweep was launched into, every run counts."""
    runs = run_folders(sweep)
    if not (sweep / _RECORD).exists():
        return runs
    unmarked_jobs: set[Path] = set()
    with suppress(RunError):  # the marks don't depend on a damaged record
        unmarked_jobs = sweeps.unmarked_jobs(read_first_launch(sweep) or {}, sweep, runs)
    return [run for run in runs if run in unmarked_jobs or is_marked(sweep, run)]


def times_of_results(sweep: Path) -> dict[Path, int]:
    """When each job last wrote its result."""
    times = {}
    for folder in job_folders(sweep):
        with suppress(OSError):
            times[folder] = (folder / files.RESULT).stat().st_mtime_ns
    return times


def unfinished_top(sweep: Path) -> list[str] | None:
    """The command of a `--top` that has jobs left, or None. It is empty if its record is damaged."""
    try:
        record = files.read_json(sweep / UNFINISHED_TOP)
    except (RunError, ConfigError, OSError):
        return []
    if record is None:
        return None
    return list(map(str, record["command"])) if isinstance(record.get("command"), list) else []


def supersede(folder: Path) -> None:
    """Leave a job that has ended with no answer out of every ranking, until it is launched again. Its files stay."""
    if folder.is_dir() and Result.read(folder).status in ("failed", "killed", "interrupted"):
        (folder / _SUPERSEDED).touch()


def reinstate(folder: Path) -> None:
    if (folder / _SUPERSEDED).exists():
        (folder / _SUPERSEDED).unlink(missing_ok=True)


def mark(sweep: Path, folder: Path) -> None:
    """Make `folder` one of the sweep's jobs. If it is another sweep's too, it stays so."""
    if not is_marked(sweep, folder):
        paths = [*_marked_paths(folder), path_below(sweep, folder)]
        files.write_json(folder / _MARK, {"version": files.VERSION, "paths": paths})


def is_marked(sweep: Path, folder: Path) -> bool:
    return path_below(sweep, folder) in _marked_paths(folder)


def _marked_paths(folder: Path) -> list[str]:
    with suppress(RunError, ConfigError, OSError):  # the next launch writes a damaged mark again
        paths = (files.read_json(folder / _MARK) or {}).get("paths")
        return paths if isinstance(paths, list) else []
    return []


def path_below(sweep: Path, folder: Path) -> str:
    return Path(os.path.relpath(folder, sweep)).as_posix()


def has_checkpoints(folder: Path) -> bool:
    return any((folder / name).exists() for name in _CHECKPOINTS)


def may_delete_in(sweep: Path, folder: Path) -> bool:
    """Whether `folder` is marked as the sweep's job, and lies inside the sweep's folder with no link on the way."""
    path = path_below(sweep, folder)
    return is_marked(sweep, folder) and folder.resolve() == sweep.resolve() / path


def delete_checkpoints(sweep: Path, job: Result) -> None:
    """Delete the job's checkpoints, unless another launch is running it, or has taken it further since it was read."""
    if not may_delete_in(sweep, job.folder):
        return
    with suppress(locks.Timeout), locks.holding(job.folder / files.LOCK, timeout=0):
        now = Result.read(job.folder)
        if (now.status, now.updates) == (job.status, job.updates):
            checkpoint_files.delete_checkpoints(job.folder)
