"""Deleting the checkpoints of a sweep's losers, for `--keep-checkpoints`."""

from pathlib import Path

from hydra_optim import files
from hydra_optim.sweeps.ranking import Setting, Sweep


def keep_best_checkpoints(sweep: Path, count: int, seeds: int) -> None:
    """Keep the `count` best settings of the ranking. One that hasn't ended all its `seeds` may still win, and stays."""
    for ranking in Sweep.read(sweep).rankings:
        complete = [setting for setting in ranking.ranked if _ended_seeds(setting) >= seeds]
        for setting in complete[count:]:
            for job in setting.jobs:
                if job.is_ranked:  # any other may still need its checkpoint
                    delete_checkpoints(job.folder)


def _ended_seeds(setting: Setting) -> int:
    return len({job.seed for job in setting.jobs if job.status in ("finished", "diverged")})


def delete_checkpoints(folder: Path) -> None:
    for name in (files.BEST, files.LAST):
        (folder / name).unlink(missing_ok=True)
