"""A scheduler's state dict, and how the config differs from the one that it was saved under."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from hydra_optim.config.option import values_of
from hydra_optim.errors import ConfigError, require_version, some
from hydra_optim.schedules.clock import Clock
from hydra_optim.schedules.options import Schedule
from hydra_optim.schedules.stage import THROUGHOUT, Stage

_VERSION = 1


@dataclass
class PlateauCounts:
    """What `schedule=plateau` remembers of the metrics that it was given."""

    scale: float = 1.0  # the product of the drops so far
    best: float | None = None
    waited: int = 0  # reports in a row without progress
    cooling: int = 0  # reports left in the cooldown after a drop


@dataclass
class SavedSchedule:
    """A scheduler's state.

    Whatever varies in shape is stored in one JSON string, since `torch.distributed.checkpoint` wants fixed keys.
    """

    position: int  # the finished updates
    config: dict[str, Any] | None  # None in the state of another library's scheduler
    # Learning rates that the user set since the last step, by group index, as [scheduled, set by hand].
    lrs_by_hand: dict[int, list[float]] = field(default_factory=dict)
    plateau: PlateauCounts = field(default_factory=PlateauCounts)

    def to_state_dict(self) -> dict[str, Any]:
        return {
            "version": _VERSION,
            "last_epoch": self.position,
            "stalls": asdict(self.plateau),
            "config": json.dumps({**(self.config or {}), "lrs_by_hand": self.lrs_by_hand}),
        }

    @classmethod
    def from_state_dict(cls, state_dict: dict[str, Any]) -> "SavedSchedule":
        if "last_epoch" not in state_dict:
            raise ConfigError(f"This is no scheduler's state: its keys are {list(state_dict)}.")
        position = max(0, int(state_dict["last_epoch"]))
        if "config" not in state_dict:
            return cls(position, None)
        require_version("The scheduler's state", state_dict["version"], _VERSION)
        config = json.loads(state_dict["config"])
        by_hand = {int(index): lrs for index, lrs in config.pop("lrs_by_hand", {}).items()}
        return cls(position, config, by_hand, PlateauCounts(**state_dict["stalls"]))

    def changes_to(self, current: "SavedSchedule", settings: Schedule) -> list[str]:
        """In words, how the config of `current`, which has `settings`, differs from this one."""
        if self.config is None or current.config is None:
            return [f"another scheduler's {self.position} steps are taken as updates"]
        then, now = {"stages": {}, **self.config}, current.config
        if then["schedule"] == now["schedule"]:  # a key that an older release lacked had its default
            then = {**describe(type(settings)(), Clock(), {}), **then}
        changed = [key for key in now if key in then and then[key] != now[key]]
        return [
            _stage_changes(then[key], now[key]) if key == "stages" else f"{key} {then[key]} -> {now[key]}"
            for key in changed
        ]


def describe(settings: Schedule, clock: Clock, stages: dict[Any, Stage]) -> dict[str, Any]:
    """A scheduler's config in JSON's types. `stages` is by group name."""
    description = {
        "schedule": settings.option,
        **{f"schedule.{name}": value for name, value in values_of(settings).items()},
        **asdict(clock),
        "stages": {name: asdict(stage) for name, stage in stages.items() if stage != THROUGHOUT},
    }
    return dict(json.loads(json.dumps(description)))


def _stage_changes(then: dict[str, Any], now: dict[str, Any]) -> str:
    throughout = asdict(THROUGHOUT)
    changes = []
    for group in {**then, **now}:
        before, after = then.get(group, throughout), now.get(group, throughout)
        changes += [f"{key} {before[key]} -> {after[key]} in {group}" for key in after if before[key] != after[key]]
    return some(changes, 3)
