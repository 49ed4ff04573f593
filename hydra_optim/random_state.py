"""The global random generators of Python, NumPy and torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch

_GPU_BACKENDS = {"cuda": torch.cuda, "xpu": torch.xpu}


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
        for name, backend in _GPU_BACKENDS.items():
            if backend.is_initialized():
                state[name], state[f"{name}_devices"] = backend.get_rng_state(), backend.get_rng_state_all()
        if torch.backends.mps.is_available():
            state["mps"] = torch.mps.get_rng_state()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        numpy.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        for name, backend in _GPU_BACKENDS.items():
            if name in state and backend.is_available():
                for index, device_state in enumerate(state.get(f"{name}_devices", [])[: backend.device_count()]):
                    backend.set_rng_state(device_state, index)
                backend.set_rng_state(state[name])  # the current device, which may be another one in this launch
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
