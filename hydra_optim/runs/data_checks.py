"""Keeping runs on different data apart, when their configs are the same."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra_optim import checkpoint_files, files
from hydra_optim.config import identity
from hydra_optim.errors import ConfigError, RunError, some
from hydra_optim.runs.changes import find_changes
from hydra_optim.runs.job import Job
from hydra_optim.sweeps.result import read_result


def stored_fingerprint(folder: Path, result: dict[str, Any]) -> str | None:
    if "data" in result:
        return result["data"]
    last = folder / files.LAST  # the first release noted it only there
    return checkpoint_files.read(last).get("data") if last.exists() else None


def check_against_sweep(job: Job, fingerprint: str, keys: Sequence[str]) -> None:
    """Jobs that agree in the config keys `keys` must have had the same data, or their ranking would mislead."""
    for folder, result in _trained_jobs(job):
        if any(identity.is_under(change.key, keys) for change in find_changes(result, job)):
            continue
        theirs = stored_fingerprint(folder, result)
        if theirs == fingerprint:
            return  # that job was checked against the others
        if theirs is not None:
            raise ConfigError(
                f"The data has changed since {folder.name} ran, and no key under {some(keys)} says so. The two "
                "can't be ranked together: put the data back, or choose another hydra.sweep.dir."
            )


def _trained_jobs(job: Job) -> Iterator[tuple[Path, dict[str, Any]]]:
    for path in job.sweep.glob(f"**/{files.RESULT}") if job.sweep else ():
        result = None
        with suppress(RunError, ConfigError):  # the report names the files that can't be read
            result = read_result(path.parent)
        if result is None or path.parent.resolve() == job.folder.resolve():
            continue
        if result.get("updates") or result["status"] == "finished":
            yield path.parent, result
