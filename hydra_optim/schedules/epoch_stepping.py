"""Noticing a loop that calls `scheduler.step()` once an epoch, as is usual with torch's schedulers."""

from collections.abc import Callable

from hydra_optim.errors import warn
from hydra_optim.schedules.clock import Clock

# Fewer updates may pass for other reasons: a GAN's critic takes several, and a GradScaler skips the first few.
_SURELY_AN_EPOCH = 20


class EpochStepping:
    """Counts the updates between two steps of the scheduler. One that is never stepped gives no warning."""

    def __init__(self, clock: Clock):
        self._clock = clock
        self._position = 0
        self._updates_at_position = 0
        self._warned = False

    def before_update(self, position: int, factor: Callable[[int], float]) -> None:
        """`position` is the scheduler's count of updates, and `factor` its curve."""
        if position == self._position:
            self._updates_at_position += 1
            return
        updates, stepped_once = self._updates_at_position, position == self._position + 1
        self._position, self._updates_at_position = position, 1
        if self._warned or not stepped_once or not self._is_an_epoch(updates):
            return
        if factor(position) != factor(position * updates):  # until then it has done no harm
            self._warned = True
            warn(
                f"scheduler.step() was called once for {updates} updates. The schedule counts updates, so it runs "
                f"{updates} times too slowly. Call it after every optimizer.step(). To hold the learning rate for an "
                "epoch, set schedule.interval=epoch. Under Lightning, use hydra_optim.configure_optimizers."
            )

    def _is_an_epoch(self, updates: int) -> bool:
        total = self._clock.total_steps
        counts_epochs_on_purpose = total is not None and total <= updates
        if updates == 1 or counts_epochs_on_purpose:
            return False
        return updates == self._clock.steps_per_epoch or updates >= _SURELY_AN_EPOCH
