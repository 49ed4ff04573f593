"""Noticing a loop that updates the weights but doesn't step a scheduler that depends on it."""

from collections.abc import Iterable
from typing import Any

import torch

from hydra_optim.errors import ConfigError, warn

# How many updates may go without a `scheduler.step()`: as many as are left until the next change, within these limits.
_LEAST_PATIENCE = 2  # torch.distributed.checkpoint takes one step of its own, to create the optimizer's state
_MOST_PATIENCE = 10  # a loop may have a few extra updates, as for a GAN's critic


class UncountedUpdates:
    """A step pre-hook. The optimizer keeps it alive, so it also notices a scheduler that was thrown away."""

    def __init__(self, changes: Iterable[int], consequence: str):
        """`changes` are the updates at which a stage or a warm-up starts or ends. `consequence` ends the message."""
        self._changes, self._consequence = sorted(set(changes)), consequence
        self._position = 0
        self._missed = 0
        self._awaits_count = False  # the optimizer has stepped, and the scheduler hasn't moved since
        self._ever_counted = False
        self._warned = False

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
        next_change = next((time for time in self._changes if time > self._position), None)
        if next_change is None:
            return
        patience = min(max(next_change - self._position, _LEAST_PATIENCE), _MOST_PATIENCE)
        if self._missed < patience:
            return
        message = f"The optimizer made {self._missed} updates without a scheduler.step(), so {self._consequence}"
        if not self._ever_counted:
            raise ConfigError(message)
        self._warned = True  # a run that is under way isn't worth ending for it
        warn(message)
