"""Deleting the checkpoints of a sweep's losers, for `--keep-checkpoints`."""

from contextlib import suppress
from pathlib import Path

from hydra_optim import records
from hydra_optim.errors import ConfigError, RunError
from hydra_optim.runs.app import App


def keep_best_checkpoints(sweep: Path, app: App, count: int) -> None:
    """Only finished jobs are compared. Any other may still need its checkpoint."""
    values = {}
    for checkpoint in sweep.glob(f"**/{records.LAST}"):
        with suppress(RunError, ConfigError):  # a job whose result can't be read keeps its files
            result = records.read_result(checkpoint.parent) or {}
            if result.get("status") == "finished" and result.get(app.metric) is not None:
                values[checkpoint.parent] = result[app.metric]
    best_first = sorted(values, key=lambda folder: (app.sort_key(values[folder]), folder))
    for folder in best_first[count:]:
        delete_checkpoints(folder)


def delete_checkpoints(folder: Path) -> None:
    for name in (records.BEST, records.LAST):
        (folder / name).unlink(missing_ok=True)
