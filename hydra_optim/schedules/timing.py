"""When a parameter group trains. Importing this loads no torch."""

from dataclasses import dataclass
from typing import Any

from hydra_optim.config.durations import Duration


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
