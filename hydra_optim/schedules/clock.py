"""Turning durations into updates."""

import math
from dataclasses import dataclass, field
from decimal import Decimal

from hydra_optim.config.durations import Duration, split
from hydra_optim.errors import ConfigError


@dataclass
class Clock:
    """What is known of a run's length. Both numbers count optimizer updates."""

    total_steps: int | None = None
    steps_per_epoch: int | None = None
    # Whether a setting has needed each length. One that none has needed can be wrong without harm.
    total_is_used: bool = field(default=False, init=False, compare=False, repr=False)
    epoch_is_used: bool = field(default=False, init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        for name, value in self.lengths().items():
            if value is None:
                continue
            if isinstance(value, bool | str) or not 1 <= value < math.inf or value != int(value):
                raise ConfigError(f"{name}={value!r} must be a whole number of updates, at least 1.")
            setattr(self, name, int(value))

    def lengths(self) -> dict[str, int | None]:
        return {"total_steps": self.total_steps, "steps_per_epoch": self.steps_per_epoch}

    def total(self, needed_by: str) -> int:
        """The updates in the run. `needed_by` is the setting that the error names if they are unknown."""
        if self.total_steps is None:
            raise ConfigError(f"{needed_by} needs the length of the run. Pass total_steps, in updates.")
        self.total_is_used = True
        return self.total_steps

    def epoch(self, needed_by: str) -> int:
        """The updates in an epoch. `needed_by` is as for `total`."""
        if self.steps_per_epoch is None:
            raise ConfigError(f"{needed_by} needs the length of an epoch. Pass steps_per_epoch, in updates.")
        self.epoch_is_used = True
        return self.steps_per_epoch

    def updates(self, key: str, value: Duration, times: int = 1, rounding: str = "nearest") -> int:
        """The duration `value` multiplied by `times`, in whole updates. With `nearest`, a half rounds up."""
        amount, unit = split(value)
        if amount and unit != "updates":
            needed_by = f"{key}={value}"
            times *= self.epoch(needed_by) if unit == "epochs" else self.total(needed_by)
        if rounding == "up":
            return math.ceil(float(amount) * times)  # in floats, as transformers does: 7% of 100 is 8
        return int(amount * times + Decimal("0.5"))

    def length(self, key: str, value: Duration) -> int:
        """As `updates`, for a duration that can't be empty."""
        updates = self.updates(key, value)
        if updates < 1:
            raise ConfigError(f"{key}={value} is less than one update. Make it longer.")
        return updates
