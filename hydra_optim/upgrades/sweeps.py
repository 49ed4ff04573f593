"""Earlier formats of a sweep's folder."""

from pathlib import Path
from typing import Any

# The callbacks that a stored multirun.yaml names. See `old_classes`.
OLD_CLASSES: dict[str, Any] = {"hydra_optim.runs.sweeps.Setup": "hydra_optim.sweeps.setup:Setup"}


def unmarked_jobs(record: dict[str, Any], sweep: Path, runs: list[Path]) -> set[Path]:
    """The `runs` that are jobs though they have no mark, as in a sweep whose sweep.json, `record`, has version 1.

    Only their names tell. That is enough to rank them, but nothing is deleted there until a launch has marked them.
    """
    if record.get("version") != 1:
        return set()
    paths = {run: run.relative_to(sweep) for run in runs}
    own = {run: path for run, path in paths.items() if not _is_in_inner_sweep(sweep, path)}
    named_by_overrides = {run for run, path in own.items() if "=" in str(path) or str(path) == "job"}
    return named_by_overrides or set(own)  # or the app had its own hydra.sweep.subdir


def _is_in_inner_sweep(sweep: Path, path: Path) -> bool:
    return any((sweep / parent / "sweep.json").exists() for parent in path.parents if parent.name)
