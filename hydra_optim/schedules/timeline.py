"""A curve joined to what all schedules share: warm-up, the floor, and holding through an epoch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

from hydra_optim.config.durations import Duration
from hydra_optim.errors import ConfigError, warn
from hydra_optim.schedules.clock import Clock

if TYPE_CHECKING:
    from hydra_optim.schedules.options import Schedule


@dataclass
class Curve:
    """Pure functions of the updates since warm-up ended."""

    factor: Callable[[int], float]
    height: Callable[[int], float] | None = None  # of a cycle, from 0 to 1, for momentum to move against
    end: int | None = None  # from the start of the run; None for the run's end


def half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


class Timeline:
    """The factor on every group's base rate, as a function of t, the number of finished updates."""

    def __init__(self, settings: "Schedule", clock: Clock, peak: float):
        self.settings, self.clock, self.peak = settings, clock, peak
        self.warmup = clock.updates("schedule.warmup", settings.warmup)
        if self.warmup > (clock.total_steps or math.inf):
            raise ConfigError(
                f"schedule.warmup={settings.warmup} is {self.warmup} updates, longer than the run's "
                f"{clock.total_steps}. Shorten it, or give it as a share, such as 10%."
            )
        self.floor = self._below_peak("schedule.min_lr", settings.min_lr)
        given = settings.warmup_lr
        self._start = 0.01 if given is None else self._below_peak("schedule.warmup_lr", given)
        self.hold = clock.epoch("schedule.interval=epoch") if settings.interval == "epoch" else 1
        if settings.final_weight_decay is not None:
            clock.total("schedule.final_weight_decay")
        self._curve = settings.curve(self)
        self._end = self._curve.end or clock.total_steps

    def factor(self, t: int) -> float:
        t = self._held(t)
        value = max(self.floor, self._curve.factor(max(0, t - self.warmup)))
        return self._start + (value - self._start) * t / self.warmup if t < self.warmup else value

    def height(self, t: int) -> float:
        return self._curve.height(max(0, self._held(t) - self.warmup)) if self._curve.height else 0.0

    def weight_decay_progress(self, t: int) -> float:
        total = self.clock.total("schedule.final_weight_decay")
        return 1.0 if t >= total else 1 - half_cosine((t - t % self.hold) / total)

    def _held(self, t: int) -> int:
        return self._end if self._end is not None and t >= self._end else t - t % self.hold

    # What curves are made from.

    def share(self, key: str, rate: float) -> float:
        """An absolute rate as a factor. Every group then keeps its ratio to the others."""
        if rate and not self.peak:
            raise ConfigError(f"{key}={rate:g} is relative to optimizer.lr, which is 0. Raise optimizer.lr.")
        return rate / self.peak if rate else 0.0

    def _below_peak(self, key: str, rate: float) -> float:
        if rate > self.peak:
            raise ConfigError(f"{key}={rate:g} is above the peak, optimizer.lr={self.peak:g}. Lower it.")
        return self.share(key, rate)

    def above_floor(self, height: float) -> float:
        """The factor at `height`, from 0 at the floor to 1 at the peak."""
        return self.floor + (1 - self.floor) * height

    def span(self, duration: Duration | None = None) -> int:
        """The updates from the end of warm-up to `duration`, or to the end of the run."""
        if duration is None:
            end, name = self.clock.total(f"schedule={self.settings.option}"), "the run"
        else:
            end, name = self.clock.length("schedule.duration", duration), f"schedule.duration={duration}"
        if end <= self.warmup:
            raise ConfigError(
                f"schedule.warmup={self.settings.warmup} takes {self.warmup} updates and {name} has {end}, "
                "which leaves none for the curve. Shorten the warm-up."
            )
        return end - self.warmup

    def marks(self, key: str, durations: Sequence[Duration]) -> list[int]:
        """Times given from the start of the run, as updates since the end of warm-up."""
        marks = [self.clock.updates(key, value) for value in durations]
        said = f"{key} has the times {list(durations)} (updates {marks})"
        if any(later < earlier for earlier, later in pairwise(marks)):
            raise ConfigError(f"{said}, which are out of order. List them from first to last.")
        if any(0 < mark < self.warmup for mark in marks):
            raise ConfigError(
                f"{said}, and the warm-up lasts until update {self.warmup}. They count from the start of the "
                "run: move them later. For epochs, write 30ep."
            )
        if marks[-1] > (self.clock.total_steps or math.inf):
            warn(f"{said}, but the run ends at update {self.clock.total_steps}.")
        return [mark - self.warmup for mark in marks]
