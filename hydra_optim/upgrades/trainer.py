"""Earlier formats of the image trainer's own entries in a checkpoint."""

from typing import Any

_KEPT_ELSEWHERE = ("rows", "latest", "best", "skipped_in_a_row")


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Earlier releases didn't note whether the data did its own preprocessing, and took it that it didn't."""
    return {"gives_tensors": False, **checkpoint}


def upgrade_progress(state: dict[str, Any]) -> dict[str, Any]:
    """The entry `progress`. It used to repeat what the run and the optimizer count."""
    return {name: value for name, value in state.items() if name not in _KEPT_ELSEWHERE}
