"""When a parameter group trains: as the config says it, and in updates. Importing this loads no torch."""

import math
from dataclasses import dataclass
from typing import Any

from hydra_optim.config.durations import Duration
from hydra_optim.errors import ConfigError, some, warn
from hydra_optim.schedules.clock import Clock


@dataclass(frozen=True)
class Timing:
    """Durations stay as the config has them, since a plan doesn't know the length of the run.

    A group starts at `start` if a rule gives one, and otherwise after `unfreeze_periods` times `unfreeze_every`.
    `Timing()` trains throughout.
    """

    start: Duration | None = None
    stop: Duration | None = None
    warmup: Duration | None = None
    unfreeze_every: Duration | None = None
    unfreeze_periods: int = 0


@dataclass(frozen=True)
class TimedGroup:
    """One of a plan's parameter groups. `example` names one of its parameters, and `rule` its rule, for messages."""

    timing: Timing
    parameters: list[Any]
    example: str
    rule: str


@dataclass(frozen=True)
class Stage:
    """A group takes part in the updates from `start` up to, but not including, `stop`. All times count updates."""

    start: int = 0
    stop: int | None = None  # None for a group that trains to the end
    warmup: int = 0

    def trains_at(self, t: int) -> bool:
        return self.start <= t and (self.stop is None or t < self.stop)

    def factor(self, t: int) -> float:
        """What multiplies the schedule's factor after `t` updates."""
        if not self.trains_at(t):
            return 0.0
        elapsed = t - self.start
        return elapsed / self.warmup if elapsed < self.warmup else 1.0

    def changes(self) -> list[int]:
        """The times at which the group starts, ends its warm-up, and stops."""
        return [time for time in (self.start, self.start + self.warmup, self.stop) if time]


THROUGHOUT = Stage()


def stages_of(timed: list[TimedGroup], optimizer: Any, clock: Clock) -> list[Stage]:
    """One stage for each of the optimizer's groups."""
    if not timed:
        return []
    by_parameter = {}
    for timed_group in reversed(timed):  # the latest level first, so that a message names the worst case
        stage = _resolve(timed_group, clock)
        by_parameter.update({id(parameter): stage for parameter in timed_group.parameters})

    stages = []
    for group in optimizer.param_groups:
        found = {by_parameter.get(id(parameter), THROUGHOUT) for parameter in group["params"]}
        if len(found) > 1:
            raise ConfigError("The optimizer merged parameter groups that have different stages. Use another one.")
        stages.append(found.pop() if found else THROUGHOUT)
    _refuse_gaps(list(set(by_parameter.values())), clock)
    return stages


def _resolve(group: TimedGroup, clock: Clock) -> Stage:
    """The stage of a parameter group. Raises if the group would never train."""
    timing, total = group.timing, clock.total_steps or math.inf
    rule = f"grouping.rules.{group.rule}"
    start, start_key = 0, f"{rule}.start={timing.start or 0}"
    if timing.start is not None:
        start = clock.updates(f"{rule}.start", timing.start)
    elif timing.unfreeze_every is not None:
        clock.length("grouping.unfreeze_every", timing.unfreeze_every)  # raises if it is under one update
        start = clock.updates("grouping.unfreeze_every", timing.unfreeze_every, times=timing.unfreeze_periods)
        start_key = f"{timing.unfreeze_periods} times grouping.unfreeze_every={timing.unfreeze_every}"
    if start >= total:
        raise ConfigError(
            f"{group.example} would never train: {start_key} is update {start}, and the run ends after {total}. "
            "Start it sooner or lengthen the run. To leave it untrained, use grouping.freeze."
        )

    stop = None if timing.stop is None else clock.updates(f"{rule}.stop", timing.stop)
    if stop is not None and stop <= start:
        raise ConfigError(
            f"{group.example} would never train: {rule}.stop={timing.stop} is update {stop}, and {start_key} is update "
            f"{start}. Both count from the start of the run, so make the stop later."
        )
    if stop is not None and stop >= total:
        if stop > total:
            warn(f"{rule}.stop={timing.stop} is update {stop}, but the run ends at update {total}.")
        stop = None

    warmup = clock.updates(f"{rule}.warmup", timing.warmup or 0)
    end = stop or total
    if start + warmup > end:
        raise ConfigError(
            f"{group.example} never reaches its learning rate: {rule}.warmup={timing.warmup} lasts from update {start} "
            f"to {start + warmup}, and it trains only until {end}. Shorten that warm-up."
        )
    return Stage(start, stop, warmup)


def _refuse_gaps(stages: list[Stage], clock: Clock) -> None:
    """Raise if at some time nothing trains. Such a gap can only open at update 0, or where a group stops."""
    for time in sorted({0, *(stage.stop for stage in stages if stage.stop)}):
        if any(stage.trains_at(time) for stage in stages):
            continue
        later_starts = [stage.start for stage in stages if stage.start > time]
        until = f"update {min(later_starts)}" if later_starts else "the end of the run"
        fix = "Change a rule's start or stop, so that some parameter trains at all times."
        if not later_starts and clock.total_steps is None:
            fix += " If the run ends by then, pass total_steps."
        spans = sorted(f"{stage.start} to {stage.stop or 'the end'}" for stage in stages)
        raise ConfigError(
            f"Nothing trains from update {time} until {until}: the groups train from {some(spans)}. {fix}"
        )
