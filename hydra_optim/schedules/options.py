"""The options of the config group `schedule`: each one's keys, and its curve. Nothing here loads torch."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hydra_optim.config import checks
from hydra_optim.config.durations import Duration, duration
from hydra_optim.config.option import TargetOption, key, options_in, targets_in
from hydra_optim.errors import ConfigError
from hydra_optim.schedules.clock import Clock
from hydra_optim.schedules.keys import ScheduleKeys
from hydra_optim.schedules.timeline import Curve, Timeline, half_cosine
from hydra_optim.schedules.timing import TimedGroup, stages_of
from hydra_optim.upgrades.old_classes import old_classes_in

option = options_in("schedule", __name__)
_find_target, _find_old_class = targets_in(__name__), old_classes_in(__name__)

_DEFAULT_TIMESCALE = 10_000  # updates, for `inverse_sqrt` without a warm-up
_STEEP_DROP = 0.5  # a `gamma` up to this is meant for a few drops, and a larger one may be for many


def __getattr__(name: str) -> Any:
    return _find_target(name) if name.islower() else _find_old_class(name)


@dataclass
class Schedule(ScheduleKeys):
    """One of our schedules, which builds its scheduler."""

    def build(self, optimizer: Any, total_steps: int | None = None, steps_per_epoch: int | None = None) -> Any:
        return self.scheduler(optimizer, total_steps, steps_per_epoch, [])

    def scheduler(
        self, optimizer: Any, total_steps: int | None, steps_per_epoch: int | None, timed: list[TimedGroup]
    ) -> Any:
        """The scheduler alone. It knows the stages in `timed`, but never touches the model."""
        clock = Clock(total_steps, steps_per_epoch)
        return self.scheduler_class()(optimizer, self, clock, stages_of(timed, optimizer, clock))

    def scheduler_class(self) -> Any:
        from hydra_optim.schedules.scheduler import Scheduler

        return Scheduler


@dataclass
class Decaying(Schedule):
    """A schedule that falls to `min_lr` once, and stays there."""

    duration: Duration | None = key(
        None, checks.optional(duration), "When it reaches `min_lr`, from the start of the run; null for the end."
    )

    def _decay_along(self, timeline: Timeline, height: Callable[[float], float]) -> Curve:
        """`height` maps the progress, from 0 to 1, to a height between the peak (1) and `min_lr` (0)."""
        span = timeline.span(self.duration)
        return Curve(lambda t: height(t / span), rests_on_floor=True, end=timeline.curve_start + span)


@dataclass
class MomentumCycle(Schedule):
    """A schedule that can lower the momentum as it raises the learning rate."""

    cycle_momentum: bool = key(False, checks.flag, "Cycle momentum (or the first beta) against the learning rate.")
    base_momentum: float = key(0.8, checks.BELOW_ONE, "The momentum at the highest learning rate.")
    max_momentum: float = key(0.9, checks.BELOW_ONE, "The momentum at the lowest learning rate.")

    def momentum_range(self) -> tuple[float, float] | None:
        return (self.max_momentum, self.base_momentum) if self.cycle_momentum else None


@option("constant")
class Constant(Schedule):
    """The peak throughout."""

    def curve(self, timeline: Timeline) -> Curve:
        return Curve(lambda t: 1.0)


@option("cosine")
class Cosine(Decaying):
    """Half a cosine, from the peak to `min_lr`."""

    def curve(self, timeline: Timeline) -> Curve:
        return self._decay_along(timeline, half_cosine)


@option("cosine_restarts")
class CosineRestarts(Schedule):
    """Half cosines, one after another, as torch's `CosineAnnealingWarmRestarts`."""

    period: Duration = key("25%", duration, "The length of the first cycle.")
    period_mult: float = key(1.0, checks.number(1), "Each cycle's length over that of the one before.")
    gamma: float = key(1.0, checks.DECAY, "Each cycle's height over that of the one before.")

    def curve(self, timeline: Timeline) -> Curve:
        period = timeline.clock.length("schedule.period", self.period)

        def locate(t: int) -> tuple[int, float]:
            """The cycle, and the progress through it."""
            if self.period_mult == 1:
                return t // period, t % period / period
            cycle, length = 0, period
            while t >= length:
                t -= length
                cycle += 1
                length = round(period * self.period_mult**cycle)  # from the first, so that small growth adds up
            return cycle, t / length

        def height(t: int) -> float:
            cycle, progress = locate(t)
            restarts_now = cycle > 0 and progress == 0
            if restarts_now and t + timeline.curve_start == timeline.clock.total_steps:
                return 0.0  # a run that ends with a cycle doesn't restart
            return self.gamma**cycle * half_cosine(progress)

        return Curve(height, rests_on_floor=True)


@option("poly")
class Poly(Decaying):
    """`(1 - progress) ** power`, from the peak to `min_lr`."""

    power: float = key(0.9, checks.POSITIVE, "The exponent.")

    def curve(self, timeline: Timeline) -> Curve:
        return self._decay_along(timeline, lambda progress: (1 - progress) ** self.power)


@option("linear")
class Linear(Decaying):
    """A straight line to `min_lr`; or, given `alpha`, the factor `alpha * t + beta`."""

    alpha: float | None = key(None, checks.optional(checks.REAL), "The slope: per update, or per epoch by `interval`.")
    beta: float = key(1.0, checks.NON_NEGATIVE, "The factor where the curve begins. It needs `alpha`.")

    def check(self, where: str) -> None:
        super().check(where)
        if self.alpha is None and self.beta != 1:
            raise ConfigError(f"{where}.beta={self.beta:g} has no effect alone. Set {where}.alpha too.")

    def curve(self, timeline: Timeline) -> Curve:
        if self.alpha is None:
            return self._decay_along(timeline, lambda progress: 1 - progress)
        slope = self.alpha / timeline.hold
        end = None if self.duration is None else timeline.curve_start + timeline.span(self.duration)
        return Curve(lambda t: slope * t + self.beta, end=end, has_own_levels=True)


@option("step")
class StepDecay(Schedule):
    """Times `gamma` after each `every`."""

    every: Duration = key("30%", duration, "The time between two drops.")
    gamma: float = key(0.1, checks.DECAY, "The factor of one drop.")

    def curve(self, timeline: Timeline) -> Curve:
        every = timeline.clock.length("schedule.every", self.every)
        if self.gamma <= _STEEP_DROP:
            timeline.refuse_epochs_without_unit("schedule.every", self.every)
        return Curve(lambda t: self.gamma ** (t // every))


@option("multistep")
class Multistep(Schedule):
    """Times `gamma` at each milestone."""

    milestones: Any = key(["60%", "85%"], checks.several(duration), "Durations, from the start of the run.")
    gamma: float = key(0.1, checks.DECAY, "The factor of one drop.")

    def curve(self, timeline: Timeline) -> Curve:
        if not self.milestones:
            raise ConfigError("schedule.milestones is empty. Give some, such as [30ep,60ep].")
        marks = timeline.marks("schedule.milestones", self.milestones)
        return Curve(lambda t: self.gamma ** bisect_right(marks, t))


@option("piecewise")
class Piecewise(Schedule):
    """A table of learning rates, with `optimizer.lr` before its first row."""

    steps: list[Any] = key(
        [], checks.several(checks.pair(duration, checks.NON_NEGATIVE)), "Pairs of (from when, lr). Required."
    )

    def curve(self, timeline: Timeline) -> Curve:
        if not self.steps:
            raise ConfigError("schedule.steps is empty. Give pairs of time and lr: [[5ep,1e-4],[8ep,1e-5]].")
        marks = timeline.marks("schedule.steps", [when for when, _ in self.steps])
        if len(set(marks)) < len(marks):
            raise ConfigError(f"schedule.steps={self.steps} gives two learning rates for one update. Keep one.")
        factors = [1.0, *(timeline.share("schedule.steps", lr) for _, lr in self.steps)]
        return Curve(lambda t: factors[bisect_right(marks, t)], has_own_levels=True)

    def with_lr_times(self, factor: float) -> "Piecewise":
        scaled = super().with_lr_times(factor)
        scaled.steps = [(when, lr * factor) for when, lr in self.steps]
        return scaled


@option("exponential", every="1ep", gamma=0.9)
class Exponential(StepDecay):
    """`gamma ** (t / every)`."""

    def curve(self, timeline: Timeline) -> Curve:
        every = timeline.clock.length("schedule.every", self.every)
        return Curve(lambda t: self.gamma ** (t / every))


@option("cyclic")
class Cyclic(MomentumCycle):
    """The shapes of torch's `CyclicLR`, from `min_lr` to the peak. A warm-up `before` it replaces the first rise."""

    up: Duration = key("10%", duration, "The length of a rise.")
    down: Duration | None = key(None, checks.optional(duration), "The length of a fall; null for `up`.")
    mode: str = key(
        "triangular",
        checks.choice("triangular", "triangular2", "exp_range"),
        "`triangular`; `triangular2` halves each cycle; `exp_range` scales by `gamma ** t`.",
    )
    gamma: float = key(1.0, checks.DECAY, "For `exp_range`.")

    def check(self, where: str) -> None:
        super().check(where)
        if self.gamma != 1 and self.mode != "exp_range":
            raise ConfigError(f"{where}.gamma={self.gamma:g} has no effect alone. Set {where}.mode=exp_range.")

    def curve(self, timeline: Timeline) -> Curve:
        up = timeline.clock.length("schedule.up", self.up)
        down = up if self.down is None else timeline.clock.length("schedule.down", self.down)
        head_start = up if timeline.curve_start else 0  # warm-up ends at the peak

        def height(t: int) -> float:
            cycle, within = divmod(t + head_start, up + down)
            triangle = min(within / up, (up + down - within) / down)
            amplitude = 0.5**cycle if self.mode == "triangular2" else self.gamma**t
            return triangle * amplitude

        return Curve(height, rests_on_floor=True, cycle_height=height)


@option("one_cycle", base_momentum=0.85, max_momentum=0.95)
class OneCycle(MomentumCycle):
    """One rise and one fall, as torch's `OneCycleLR`, over what warm-up leaves of the run."""

    pct_start: float = key(0.3, checks.number(0, 1, above=True, below=True), "The share spent rising.")
    div_factor: float = key(25.0, checks.number(1), "The peak over the first learning rate.")
    final_div_factor: float = key(1e4, checks.POSITIVE, "The first learning rate over the last.")
    anneal_strategy: str = key("cos", checks.choice("cos", "linear"), "`cos` or `linear`.")

    def curve(self, timeline: Timeline) -> Curve:
        span = timeline.span()
        # As in torch, the rise and the fall each end one update early.
        peak_time = self.pct_start * span - 1
        end_time = span - 1
        first_factor = 1 / self.div_factor

        def height(t: int) -> float:
            if t >= end_time:
                return 0.0
            is_rising = t < peak_time
            from_peak = (peak_time - t) / peak_time if is_rising else (t - peak_time) / (end_time - peak_time)
            return half_cosine(from_peak) if self.anneal_strategy == "cos" else 1 - from_peak

        def factor(t: int) -> float:
            low = first_factor if t < peak_time else first_factor / self.final_div_factor
            return low + (1 - low) * height(t)

        return Curve(factor, cycle_height=height)


@option("wsd")
class WSD(Decaying):
    """Warm-up, a stable stretch at the peak, then a decay to `min_lr`."""

    decay: Duration = key("20%", duration, "The length of the decay.")
    shape: str = key("linear", checks.choice("linear", "cosine", "sqrt"), "`linear`, `cosine` or `sqrt` (1 - √x).")

    def curve(self, timeline: Timeline) -> Curve:
        decay, span = timeline.clock.length("schedule.decay", self.decay), timeline.span(self.duration)
        if decay > span:
            raise ConfigError(
                f"schedule.decay={self.decay} is {decay} updates, but only {span} follow the warm-up. Shorten it."
            )
        shapes: dict[str, Callable[[float], float]] = {
            "linear": lambda x: 1 - x,
            "cosine": half_cosine,
            "sqrt": lambda x: 1 - math.sqrt(x),
        }
        shape = shapes[self.shape]
        stable = span - decay
        return Curve(lambda t: shape(max(0, t - stable) / decay), rests_on_floor=True, end=timeline.curve_start + span)


@option("inverse_sqrt")
class InverseSqrt(Schedule):
    """`sqrt(timescale / (timescale + t))`."""

    timescale: Duration | None = key(None, checks.optional(duration), "Null for the warm-up, or 10000 without one.")

    def curve(self, timeline: Timeline) -> Curve:
        timescale = timeline.warmup or _DEFAULT_TIMESCALE
        if self.timescale is not None:
            timescale = timeline.clock.length("schedule.timescale", self.timescale)
        return Curve(lambda t: math.sqrt(timescale / (timescale + t)))


@option("plateau")
class Plateau(Schedule):
    """Falls when the metric given to `scheduler.step(metric=...)` stalls, as torch's `ReduceLROnPlateau`."""

    mode: str = key("min", checks.choice("min", "max"), "`min` for a loss, `max` for a score.")
    factor: float = key(0.1, checks.number(0, 1, above=True, below=True), "The factor of one drop.")
    patience: int = key(10, checks.whole(), "How many reports without progress are let pass.")
    threshold: float = key(1e-4, checks.NON_NEGATIVE, "The least change that counts as progress.")
    threshold_mode: str = key("rel", checks.choice("rel", "abs"), "`rel` or `abs`.")
    cooldown: int = key(0, checks.whole(), "How many reports after a drop aren't counted.")

    def curve(self, timeline: Timeline) -> Curve:
        return Curve(lambda t: 1.0)  # the drops depend on metrics, not on time: see `PlateauScheduler`

    def scheduler_class(self) -> Any:
        from hydra_optim.schedules.plateau import PlateauScheduler

        return PlateauScheduler


class OwnSchedule(TargetOption, group="schedule"):
    """A user's own scheduler."""

    def scheduler(
        self, optimizer: Any, total_steps: int | None, steps_per_epoch: int | None, timed: list[TimedGroup]
    ) -> Any:
        from torch.optim.lr_scheduler import LRScheduler

        from hydra_optim.schedules.pace import watch_own_scheduler

        if timed:
            raise ConfigError(
                "The grouping has stages (start, stop, warmup or unfreeze_every), which only our schedules carry out, "
                f"and schedule._target_ is {self.option}. Choose one of ours, such as schedule=cosine."
            )
        node = self.node
        make = node.instantiate()
        lengths = node.arguments_for(make, {"total_steps": total_steps, "steps_per_epoch": steps_per_epoch})
        planned_lrs = {float(group["lr"]) for group in optimizer.param_groups}
        with node.reporting_bad_keys():
            scheduler = make(optimizer=optimizer, **lengths)
        if not isinstance(scheduler, LRScheduler):
            raise ConfigError(f"schedule._target_ gave a {type(scheduler).__name__}, not a torch LRScheduler.")
        if len(planned_lrs) > 1 and len(set(_peak_lrs(scheduler))) == 1:
            raise ConfigError(
                f"{self.option} gives every parameter group the same learning rate, which undoes the grouping's. "
                "Use schedule=one_cycle or schedule=cyclic, or give it one value for each group."
            )
        # torch's schedulers have no unit. One that was told the run's length in updates must count updates.
        counts_updates = bool(lengths) or (total_steps is not None and total_steps in node.keys.values())
        clock = Clock(total_steps, steps_per_epoch)
        watch_own_scheduler(scheduler, clock, [*node.keys, *lengths], counts_updates=counts_updates)
        return scheduler


def _peak_lrs(scheduler: Any) -> list[float]:
    """Each group's peak under one of torch's schedulers. `CyclicLR` and `OneCycleLR` each keep it their own way."""
    groups = scheduler.optimizer.param_groups
    in_groups = [group.get("max_lr", group.get("initial_lr", group["lr"])) for group in groups]
    return [float(lr) for lr in getattr(scheduler, "max_lrs", in_groups)]
