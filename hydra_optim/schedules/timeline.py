"""A curve joined to what all schedules share: warm-up, the floor, and holding through an epoch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from hydra_optim.config.durations import Duration
from hydra_optim.errors import ConfigError, warn
from hydra_optim.schedules.clock import Clock
from hydra_optim.schedules.keys import ScheduleKeys

_NEAR_PEAK = 0.5  # a schedule that stays below this share of its peak is surprising
_FAR_FROM_PEAK = 0.1  # and one that stays below this is a mistake
_SMOKE_TEST = 10  # a run of at most this many updates isn't meant to learn
_START_OF_RUN = 0.05  # the share of a run in which nobody means the last drop to come
_ENDLESS = 10**7  # how far ahead to look, in updates, in a run of unknown length
_SAMPLES = 200  # of a long run, when looking over its curve
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2  # spreads those samples evenly, and out of step with any cyclic schedule


@dataclass
class Curve:
    """A schedule's own shape. Its functions are pure, and take the updates since the curve began."""

    value: Callable[[int], float]
    rests_on_floor: bool = False  # if so, the value 0 stands for `min_lr`; otherwise `min_lr` only clamps
    cycle_height: Callable[[int], float] | None = None  # from 0 to 1, for momentum to move against
    end: int | None = None  # from the start of the run; None for the run's end
    has_own_levels: bool = False  # the config gives its values, so it needn't come near the peak


def half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


class Timeline:
    """The factor on a group's base learning rate, as a function of t, the number of finished updates.

    `peak` is `optimizer.lr`, and `floor` is `min_lr` as a factor. `warmup`, `curve_start` and `end` count updates.
    `hold` is the number of updates that share one learning rate: an epoch's with `interval=epoch`, and otherwise 1.
    """

    def __init__(self, settings: ScheduleKeys, clock: Clock, peak: float):
        self.settings, self.clock, self.peak = settings, clock, peak
        self.warmup = clock.updates("schedule.warmup", settings.warmup, rounding=settings.warmup_rounding)
        if self.warmup > (clock.total_steps or math.inf):
            raise ConfigError(
                f"schedule.warmup={settings.warmup} is {self.warmup} updates, longer than the run's "
                f"{clock.total_steps}. Shorten it, or give it as a share, such as 10%."
            )
        self.curve_start = self.warmup if settings.warmup_mode == "before" else 0

        self.floor = self._share_up_to_peak("schedule.min_lr", settings.min_lr)
        self._warmup_start = settings.warmup_factor
        if settings.warmup_lr is not None:
            self._warmup_start = self._share_up_to_peak("schedule.warmup_lr", settings.warmup_lr)
        self._warmup_end = 1.0 if settings.warmup_mode == "jump" else None  # None: where the curve takes over
        if settings.warmup_end_lr is not None:
            self._warmup_end = self.share("schedule.warmup_end_lr", settings.warmup_end_lr)

        self.hold = self._updates_held("schedule.interval", settings.interval)
        self._warmup_hold = self._updates_held(
            "schedule.warmup_interval", settings.warmup_interval or settings.interval
        )
        self._rise_length = self.warmup - self._warmup_hold if settings.warmup_inclusive else self.warmup
        if settings.final_weight_decay is not None:
            clock.total("schedule.final_weight_decay")  # raises now, and not in mid-run, if the length is unknown
        self._curve = settings.curve(self)
        self.end = self._curve.end or clock.total_steps

    def factor(self, t: int, limit_scale: float = 1.0) -> float:
        """`limit_scale` multiplies the limits that a group shares with others: the floor, and the warm-up's start."""
        floor = self.floor * limit_scale
        curve_time = self._held(t, self.hold)
        warmup_time = curve_time if self._warmup_hold == self.hold else self._held(t, self._warmup_hold)
        if warmup_time >= self.warmup:
            return self._curve_factor(curve_time, floor)

        start = self._warmup_start * (limit_scale if self.settings.shared_limits else 1)
        if self.settings.warmup_mode == "multiply":
            return self._ramp(start, 1, warmup_time) * self._curve_factor(curve_time, floor)
        end = self._warmup_end
        if end is None:
            may_end_mid_epoch = self._warmup_hold < self.hold
            handover_time = self._held(self.warmup, self.hold) if may_end_mid_epoch else self.warmup
            end = self._curve_factor(handover_time, floor)
        return self._ramp(start, end, warmup_time)

    def _ramp(self, start: float, end: float, t: int) -> float:
        if t >= self._rise_length:
            return end
        rise = t if self.settings.warmup_shape == "linear" else 0
        return start + (end - start) * rise / self._rise_length

    def cycle_height(self, t: int) -> float:
        """Where the learning rate is in its cycle, from 0 at the bottom to 1 at the top."""
        if self._curve.cycle_height is None:
            return 0.0
        return self._curve.cycle_height(max(0, self._held(t, self.hold) - self.curve_start))

    def weight_decay_progress(self, t: int) -> float:
        """How far weight decay has moved towards `final_weight_decay`, from 0 to 1."""
        total = self.clock.total("schedule.final_weight_decay")
        return 1.0 if t >= total else 1 - half_cosine((t - t % self.hold) / total)

    def times_from(self, start: int) -> Sequence[int]:
        """The updates from `start` to the end of the run. If they are many, a sample with the first and the last."""
        count = max(1, (self.clock.total_steps or self.end or start + _ENDLESS) - start)
        if count <= _SAMPLES:
            return range(start, start + count)
        spread = (start + int(count * (sample * _GOLDEN_RATIO % 1)) for sample in range(_SAMPLES))
        last = start + count - 1
        return [*spread, min(max(start, self.warmup), last), last]

    def changes_after(self, t: int) -> bool:
        """Whether anything that the schedule sets is different at some later update."""
        if self.settings.final_weight_decay is not None and self.weight_decay_progress(t) < 1:
            return True
        now = self.factor(t)
        return any(self.factor(later) != now for later in self.times_from(t))

    def check_nears_peak(self) -> None:
        total = self.clock.total_steps
        if total is None or not self.peak or any(self.factor(t) >= _NEAR_PEAK for t in self.times_from(0)):
            return
        highest = max(map(self.factor, self.times_from(0)))
        fix = "Check the schedule's lengths and learning rates."
        if self.hold > 1:
            fix = "With schedule.interval=epoch, the curve is read only where an epoch starts: try interval=step."
        message = (
            f"schedule={self.settings.option} never nears optimizer.lr={self.peak:g}: its highest learning rate "
            f"in the run's {total} updates is {self.peak * highest:.3g}. {fix}"
        )
        if highest < _FAR_FROM_PEAK and total > _SMOKE_TEST and not self._curve.has_own_levels:
            raise ConfigError(message)
        warn(message)

    def _curve_factor(self, t: int, floor: float) -> float:
        value = self._curve.value(t - self.curve_start if t > self.curve_start else 0)
        return floor + (1 - floor) * value if self._curve.rests_on_floor else max(floor, value)

    def _held(self, t: int, hold: int) -> int:
        """The time whose value holds at `t`: the start of its epoch, or the end of the curve."""
        if self.end is not None and t >= self.end:
            return self.end
        return t - t % hold

    def _updates_held(self, key: str, interval: str) -> int:
        return self.clock.epoch(f"{key}=epoch") if interval == "epoch" else 1

    def _share_up_to_peak(self, key: str, lr: float) -> float:
        if lr > self.peak:
            raise ConfigError(f"{key}={lr:g} is above the peak, optimizer.lr={self.peak:g}. Lower it.")
        return self.share(key, lr)

    # For the options' `curve` methods.

    def share(self, key: str, lr: float) -> float:
        """An absolute learning rate as a factor. Every group then keeps its ratio to the others."""
        if lr and not self.peak:
            raise ConfigError(f"{key}={lr:g} is relative to optimizer.lr, which is 0. Raise optimizer.lr.")
        return lr / self.peak if lr else 0.0

    def span(self, duration: Duration | None = None) -> int:
        """The updates from the start of the curve to `duration`, or to the end of the run."""
        if duration is None:
            end, name = self.clock.total(f"schedule={self.settings.option}"), "the run"
        else:
            end, name = self.clock.length("schedule.duration", duration), f"schedule.duration={duration}"
        if end <= self.warmup:
            raise ConfigError(
                f"schedule.warmup={self.settings.warmup} takes {self.warmup} updates and {name} has {end}, "
                "which leaves none for the curve. Shorten the warm-up."
            )
        return end - self.curve_start

    def marks(self, key: str, durations: Sequence[Duration]) -> list[int]:
        """Times given from the start of the run, as updates since the start of the curve."""
        marks = [self.clock.updates(key, value) for value in durations]
        described = f"{key} has the times {list(durations)} (updates {marks})"
        if any(later < earlier for earlier, later in pairwise(marks)):
            raise ConfigError(f"{described}, which are out of order. List them from first to last.")
        if any(0 < mark < self.warmup for mark in marks):
            raise ConfigError(
                f"{described}, and the warm-up lasts until update {self.warmup}. They count from the start of the "
                "run: move them later. For epochs, write 30ep."
            )
        self.refuse_epochs_without_unit(key, durations[-1])
        if marks[-1] > (self.clock.total_steps or math.inf):
            warn(f"{described}, but the run ends at update {self.clock.total_steps}.")
        return [mark - self.curve_start for mark in marks]

    def refuse_epochs_without_unit(self, key: str, time: Duration) -> None:
        """Refuse a bare number for the time of a drop that fits the run as epochs, and hardly as updates."""
        total, per_epoch = self.clock.total_steps, self.clock.steps_per_epoch
        if total is None or per_epoch is None or not str(time).isdecimal():
            return
        if 0 < int(time) < min(total / per_epoch, _START_OF_RUN * total):
            raise ConfigError(
                f"{key} has {time}, which means update {time} of {total}, so nearly all of the run would come after "
                f"it. For epochs, write {time}ep. If you do mean updates, write {time}steps."
            )
