"""The keys that every schedule has. Importing this loads no torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from hydra_optim.config import checks
from hydra_optim.config.durations import Duration, duration
from hydra_optim.config.option import Settings, key
from hydra_optim.errors import ConfigError

if TYPE_CHECKING:
    from hydra_optim.schedules.timeline import Curve, Timeline


@dataclass
class ScheduleKeys(Settings):
    """An option adds its own keys, and its `curve`."""

    warmup: Duration = key(0, duration, "The length of the warm-up.")
    warmup_lr: float | None = key(
        None,
        checks.optional(checks.NON_NEGATIVE),
        "The learning rate that warm-up starts from; null for `warmup_factor` times the peak.",
        is_lr=True,
    )
    warmup_factor: float = key(0.01, checks.UNIT, "The warm-up's start as a share of the peak, if `warmup_lr` is null.")
    warmup_end_lr: float | None = key(
        None,
        checks.optional(checks.NON_NEGATIVE),
        "The learning rate that warm-up aims at; null to follow `warmup_mode`.",
        is_lr=True,
    )
    warmup_mode: str = key(
        "before",
        checks.choice("before", "inside", "jump", "multiply"),
        "`before`: the curve begins after the warm-up. Otherwise it begins at update 0, and the warm-up rises to "
        "meet it (`inside`), rises to the peak and then drops onto it (`jump`), or scales it (`multiply`).",
    )
    warmup_shape: str = key(
        "linear", checks.choice("linear", "constant"), "`linear`, or `constant` to stay at `warmup_lr`."
    )
    warmup_interval: str | None = key(
        None, checks.optional(checks.choice("step", "epoch")), "`interval` for the warm-up alone; null for the same."
    )
    warmup_inclusive: bool = key(
        False, checks.flag, "The warm-up arrives on its own last update, as mmengine's, and not on the one after."
    )
    warmup_rounding: str = key(
        "nearest",
        checks.choice("nearest", "up"),
        "How a share or a part of an epoch becomes the warm-up's updates: `nearest`, or `up` as in transformers.",
    )
    min_lr: float = key(0.0, checks.NON_NEGATIVE, "The floor, after warm-up.", is_lr=True)
    shared_limits: bool = key(
        False, checks.flag, "Give every group the same `warmup_lr` and `min_lr`, instead of scaling them with its peak."
    )
    shared_min_lr: bool = key(False, checks.flag, "As `shared_limits`, for `min_lr` alone.")
    interval: str = key(
        "step", checks.choice("step", "epoch"), "`step`, or `epoch` to hold the learning rate for an epoch."
    )
    final_weight_decay: float | None = key(
        None, checks.optional(checks.NON_NEGATIVE), "Moves weight decay to this along a cosine over the run."
    )

    def check(self, where: str) -> None:
        if self.warmup_end_lr is not None and (self.warmup_mode == "multiply" or self.warmup_shape == "constant"):
            raise ConfigError(
                f"{where}.warmup_end_lr has no effect with warmup_mode=multiply or warmup_shape=constant. Remove it."
            )

    @property
    def shares_floor(self) -> bool:
        return self.shared_limits or self.shared_min_lr

    def curve(self, timeline: "Timeline") -> "Curve":
        """The option's own shape, before the warm-up and the floor are added."""
        raise NotImplementedError

    def momentum_range(self) -> tuple[float, float] | None:
        """The momentum at the lowest and at the highest learning rate, if the schedule moves it."""
        return None
