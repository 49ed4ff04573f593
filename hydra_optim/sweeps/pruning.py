"""`Setup` now does `--keep-checkpoints`. This goes once runs/ no longer calls it."""

from pathlib import Path


def keep_best_checkpoints(sweep: Path, count: int, seeds: int) -> None:
    pass
