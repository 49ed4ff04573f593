"""A run's seed: the config's, or one that is drawn once and kept."""

import zlib
from pathlib import Path

import torch

from hydra_optim import files, locks
from hydra_optim.runs.job import Job

_SWEEPS_SEED = ".seed"


def configured_seed(job: Job) -> int | None:
    value = job.value_of(job.app.seed_key, "seed") if job.app.seed_key else None
    if value is None or isinstance(value, int):
        return value
    text = str(value).removesuffix(".0")  # `${oc.env:SEED}` gives text, and a sweeper may give a float
    return int(text) if text.isdecimal() else zlib.crc32(text.encode())


def draw_seed(sweep: Path | None) -> int:
    """A sweep's jobs share their seed, so that they are ranked on the same split."""
    seed = int(torch.randint(2**31, (), device="cpu"))  # from torch, so that a seed set on importing still holds
    if sweep is None:
        return seed
    path = sweep / _SWEEPS_SEED
    with locks.holding(sweep / f"{_SWEEPS_SEED}.lock"):
        if not path.exists():
            files.write_text(path, str(seed))
        return int(path.read_text())
