"""Earlier formats of the image trainer's own entries in a checkpoint."""

from typing import Any

_NOW_THE_RUNS_OWN = ("rows", "latest", "best")


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Earlier releases didn't note whether the data did its own preprocessing, and took it that it didn't."""
    return {"gives_tensors": False, **checkpoint}


def upgrade_progress(state: dict[str, Any]) -> dict[str, Any]:
    """The entry `progress`. It used to repeat what the entry `run` holds."""
    return {name: value for name, value in state.items() if name not in _NOW_THE_RUNS_OWN}
