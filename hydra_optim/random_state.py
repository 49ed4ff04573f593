"""The global random generators of Python, NumPy and torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch


def seed_all(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed)


class RandomState:
    """The global generators' states, as the types that `torch.load(weights_only=True)` reads."""

    def state_dict(self) -> dict[str, Any]:
        kind, words, *rest = numpy.random.get_state()
        state = {
            "python": random.getstate(),
            "numpy": (kind, numpy.asarray(words).tolist(), *rest),
            "torch": torch.get_rng_state(),
        }
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state()
        if torch.backends.mps.is_available():
            state["mps"] = torch.mps.get_rng_state()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        numpy.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.set_rng_state(state["cuda"])
        if "mps" in state and torch.backends.mps.is_available():
            torch.mps.set_rng_state(state["mps"])


@contextmanager
def restoring_random_state() -> Iterator[None]:
    """Put the global generators back after the block."""
    generators = RandomState()
    before = generators.state_dict()
    try:
        yield
    finally:
        generators.load_state_dict(before)
