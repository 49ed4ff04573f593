"""Noticing a loop that updates the weights but doesn't step a scheduler that depends on it."""

from collections.abc import Iterable
from typing import Any

import torch

from hydra_optim.errors import ConfigError, warn

_LEAST_PATIENCE = 2  # torch.distributed.checkpoint takes one step of its own, to create the optimizer's state
_MOST_PATIENCE = 10  # a loop may have a few extra updates, as for a GAN's critic


class UncountedUpdates:
    """A step pre-hook. The optimizer keeps it alive, so it also notices a scheduler that was thrown away."""

    def __init__(self, changes: Iterable[int], consequence: str):
        """`changes` are the times at which something is due, and `consequence` says what then goes wrong."""
        self._changes, self._consequence = sorted(set(changes)), consequence
        self._position = 0
        self._missed = 0
        self._awaits_count = self._ever_counted = self._warned = False

    def scheduler_moved(self, position: int, *, by_step: bool) -> None:
        self._position, self._awaits_count = position, False
        if not by_step:  # missed updates add up across steps, as in a loop that steps only once an epoch
            self._missed = 0
        self._ever_counted |= by_step

    def __call__(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        previous_went_uncounted, self._awaits_count = self._awaits_count, True
        if not previous_went_uncounted or self._warned or getattr(optimizer, "skipped", False):
            return
        self._missed += 1
        due = next((time for time in self._changes if time > self._position), None)
        if due is None or self._missed < min(max(due - self._position, _LEAST_PATIENCE), _MOST_PATIENCE):
            return
        message = f"The optimizer made {self._missed} updates without a scheduler.step(), so {self._consequence}"
        if not self._ever_counted:
            raise ConfigError(message)
        self._warned = True  # a run that is under way isn't worth ending for it
        warn(message)
