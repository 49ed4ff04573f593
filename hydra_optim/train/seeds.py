"""Randomness as a function of the seed and the position in the run.

No random state is carried from one batch to the next, so a run resumes exactly from any update, with any
number of loader workers.
"""

import hashlib
import random

import numpy
import torch


def derive(*position: object) -> int:
    """A 32-bit seed from values such as `(train.seed, "augment", epoch, row)`."""
    return int.from_bytes(hashlib.blake2b(repr(position).encode(), digest_size=4).digest(), "little")


def generator(*position: object) -> torch.Generator:
    return torch.Generator().manual_seed(derive(*position))


def reseed(*position: object, device: torch.device | None = None) -> None:
    """Seed Python, NumPy, and torch on the CPU and on `device`."""
    seed = derive(*position)
    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)
    if device is not None and device.type == "mps":
        torch.mps.manual_seed(seed)
