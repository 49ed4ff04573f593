"""Group `schedule`."""

from dataclasses import dataclass
from typing import Any

from hydra_optim.config import checks as c
from hydra_optim.config.durations import Duration, duration
from hydra_optim.config.schema import Settings, key, options_in
from hydra_optim.errors import ConfigError

option = options_in("schedule", "hydra_optim.schedules.options")


@dataclass
class Schedule(Settings):
    warmup: Duration = key(0, duration, "The length of a linear warm-up.")
    warmup_lr: float | None = key(
        None, c.optional(c.NON_NEGATIVE), "The rate that warm-up starts from; null for 1% of the peak."
    )
    min_lr: float = key(0.0, c.NON_NEGATIVE, "The floor, after warm-up.")
    interval: str = key("step", c.choice("step", "epoch"), "`step`, or `epoch` to hold the rate for an epoch.")
    final_weight_decay: float | None = key(
        None, c.optional(c.NON_NEGATIVE), "Moves weight decay to this along a cosine over the run."
    )


@dataclass
class Arriving(Schedule):
    duration: Duration | None = key(
        None, c.optional(duration), "When it reaches `min_lr`, from the start of the run; null for the end."
    )


@dataclass
class MomentumCycle(Schedule):
    cycle_momentum: bool = key(False, c.flag, "Cycle momentum (or the first beta) against the rate.")
    base_momentum: float = key(0.8, c.BELOW_ONE, "The momentum at the highest rate.")
    max_momentum: float = key(0.9, c.BELOW_ONE, "The momentum at the lowest rate.")


@option("constant")
class Constant(Schedule):
    """The peak throughout."""


@option("cosine")
class Cosine(Arriving):
    """Half a cosine, from the peak to `min_lr`."""


@option("cosine_restarts")
class CosineRestarts(Schedule):
    """Half cosines, one after another, as torch's `CosineAnnealingWarmRestarts`."""

    period: Duration = key("25%", duration, "The length of the first cycle.")
    period_mult: float = key(1.0, c.number(1), "Each cycle's length over that of the one before.")
    gamma: float = key(1.0, c.DECAY, "Each cycle's height over that of the one before.")


@option("poly")
class Poly(Arriving):
    """`(1 - progress) ** power`, from the peak to `min_lr`."""

    power: float = key(0.9, c.POSITIVE, "The exponent.")


@option("linear")
class Linear(Arriving):
    """A straight line to `min_lr`; or, given `alpha`, the factor `alpha * t + beta`."""

    alpha: float | None = key(None, c.optional(c.REAL), "The slope: per update, or per epoch by `interval`.")
    beta: float = key(1.0, c.NON_NEGATIVE, "The factor where warm-up ends. It needs `alpha`.")

    def check(self, where: str) -> None:
        if self.alpha is None and self.beta != 1:
            raise ConfigError(f"{where}.beta={self.beta:g} has no effect alone. Set {where}.alpha too.")


@option("step")
class Step(Schedule):
    """Times `gamma` after each `every`."""

    every: Duration = key("30%", duration, "The time between two drops.")
    gamma: float = key(0.1, c.DECAY, "The factor of one drop.")


@option("multistep")
class Multistep(Schedule):
    """Times `gamma` at each milestone."""

    milestones: Any = key(["60%", "85%"], c.several(duration), "Durations, from the start of the run.")
    gamma: float = key(0.1, c.DECAY, "The factor of one drop.")


@option("piecewise")
class Piecewise(Schedule):
    """A table of rates, with `optimizer.lr` before its first row."""

    steps: list[Any] = key([], c.several(c.pair(duration, c.NON_NEGATIVE)), "Pairs of (from when, rate). Required.")


@option("exponential", every="1ep", gamma=0.9)
class Exponential(Step):
    """`gamma ** (t / every)`."""


@option("cyclic")
class Cyclic(MomentumCycle):
    """The shapes of torch's `CyclicLR`, between `min_lr` and the peak. A warm-up replaces the first rise."""

    up: Duration = key("10%", duration, "The length of a rise.")
    down: Duration | None = key(None, c.optional(duration), "The length of a fall; null for `up`.")
    mode: str = key(
        "triangular",
        c.choice("triangular", "triangular2", "exp_range"),
        "`triangular`; `triangular2` halves each cycle; `exp_range` scales by `gamma ** t`.",
    )
    gamma: float = key(1.0, c.DECAY, "For `exp_range`.")

    def check(self, where: str) -> None:
        if self.gamma != 1 and self.mode != "exp_range":
            raise ConfigError(f"{where}.gamma={self.gamma:g} has no effect alone. Set {where}.mode=exp_range.")


@option("one_cycle", base_momentum=0.85, max_momentum=0.95)
class OneCycle(MomentumCycle):
    """One rise and one fall, as torch's `OneCycleLR`, over what warm-up leaves of the run."""

    pct_start: float = key(0.3, c.number(0, 1, above=True, below=True), "The share spent rising.")
    div_factor: float = key(25.0, c.number(1), "The peak over the first rate.")
    final_div_factor: float = key(1e4, c.POSITIVE, "The first rate over the last.")
    anneal_strategy: str = key("cos", c.choice("cos", "linear"), "`cos` or `linear`.")


@option("wsd")
class WSD(Arriving):
    """Warm-up, a stable stretch at the peak, then a decay to `min_lr`."""

    decay: Duration = key("20%", duration, "The length of the decay.")
    shape: str = key("linear", c.choice("linear", "cosine", "sqrt"), "`linear`, `cosine` or `sqrt` (1 - √x).")


@option("inverse_sqrt")
class InverseSqrt(Schedule):
    """`sqrt(timescale / (timescale + t))`."""

    timescale: Duration | None = key(None, c.optional(duration), "Null for the warm-up, or 10000 without one.")


@option("plateau")
class Plateau(Schedule):
    """Falls when the metric given to `scheduler.step(metric=...)` stalls, as torch's `ReduceLROnPlateau`."""

    mode: str = key("min", c.choice("min", "max"), "`min` for a loss, `max` for a score.")
    factor: float = key(0.1, c.number(0, 1, above=True, below=True), "The factor of one drop.")
    patience: int = key(10, c.whole(), "How many reports without progress are let pass.")
    threshold: float = key(1e-4, c.NON_NEGATIVE, "The least change that counts as progress.")
    threshold_mode: str = key("rel", c.choice("rel", "abs"), "`rel` or `abs`.")
    cooldown: int = key(0, c.whole(), "How many reports after a drop aren't counted.")
