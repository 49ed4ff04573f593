"""A scheduler's state dict, and how a run goes on from it under another config."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from hydra_optim.config.option import values_of
from hydra_optim.errors import ConfigError, require_version, some
from hydra_optim.schedules.clock import Clock
from hydra_optim.schedules.keys import ScheduleKeys
from hydra_optim.schedules.timing import THROUGHOUT, Stage
from hydra_optim.upgrades import schedulers as upgrades

_VERSION = 2


@dataclass
class PlateauCounts:
    """What `schedule=plateau` remembers of the metrics that it was given."""

    scale: float = 1.0  # the product of the drops so far
    best: float | None = None
    waited: int = 0  # reports in a row without progress
    cooling: int = 0  # reports left in the cooldown after a drop


@dataclass
class SchedulerState:
    """Whatever varies in shape is stored in one JSON string, since `torch.distributed.checkpoint` wants fixed keys."""

    position: int  # the finished updates
    config: dict[str, Any] | None = None  # from `describe`; None in the state of another library's scheduler
    lr: float | None = None  # at `position`, for messages
    # Learning rates that the user set since the last step, by group index, as [scheduled, set by hand].
    lrs_by_hand: dict[int, list[float]] = field(default_factory=dict)
    # The warm-up and stages, by group name, that differ from the config's since they passed in a run of other lengths.
    past_warmup: int | None = None
    past_stages: dict[str, Stage] = field(default_factory=dict)
    plateau: PlateauCounts = field(default_factory=PlateauCounts)

    def to_state_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        position, config, plateau = fields.pop("position"), fields.pop("config"), fields.pop("plateau")
        return {"version": _VERSION, "last_epoch": position, "stalls": plateau, "config": json.dumps(config | fields)}

    @classmethod
    def from_state_dict(cls, state_dict: dict[str, Any]) -> "SchedulerState":
        if "last_epoch" not in state_dict:
            raise ConfigError(f"This is no scheduler's state: its keys are {list(state_dict)}.")
        position = max(0, int(state_dict["last_epoch"]))
        if "config" not in state_dict:
            return cls(position)
        require_version("The scheduler's state", state_dict["version"], _VERSION)
        config = json.loads(upgrades.state_dict(state_dict)["config"])
        return cls(
            position,
            config,
            lr=config.pop("lr"),
            lrs_by_hand={int(index): lrs for index, lrs in config.pop("lrs_by_hand").items()},
            past_warmup=config.pop("past_warmup"),
            past_stages={name: Stage(**stage) for name, stage in config.pop("past_stages").items()},
            plateau=PlateauCounts(**state_dict["stalls"]),
        )


def describe(settings: ScheduleKeys, clock: Clock, stages: dict[str, Stage]) -> dict[str, Any]:
    """A scheduler's config in JSON's types. `stages` is by group name."""
    description = {
        "schedule": settings.option,
        **{f"schedule.{name}": value for name, value in values_of(settings).items()},
        **clock.lengths(),
        "stages": {name: asdict(stage) for name, stage in stages.items() if stage != THROUGHOUT},
    }
    return dict(json.loads(json.dumps(description)))


class ConfigChange:
    """From the config that a state was saved under to today's. Both are as `describe` gives them."""

    def __init__(self, saved: SchedulerState, now: dict[str, Any]):
        self._saved, self._then, self._now = saved, saved.config or now, now
        self.old_clock, self._clock = _clock_of(self._then), _clock_of(now)
        self.has_other_lengths = self.old_clock != self._clock

    def in_words(self) -> list[str]:
        if self._saved.config is None:
            return [f"another scheduler's {self._saved.position} steps are taken as updates"]
        then, now = self._then, self._now
        changed = [key for key in now if key in then and then[key] != now[key]]
        return [self._stages_in_words() if key == "stages" else f"{key} {then[key]} -> {now[key]}" for key in changed]

    def _stages_in_words(self) -> str:
        changes = []
        for name in self._then["stages"] | self._now["stages"]:
            before, after = asdict(_stage_in(self._then, name)), asdict(_stage_in(self._now, name))
            changes += [f"{key} {before[key]} -> {after[key]} in {name}" for key in after if before[key] != after[key]]
        return some(changes, 3)

    def position(self, *, counts_epochs: bool) -> int:
        """Where to go on: after as many epochs as were done, if the run is one of epochs and they have a new length.

        `counts_epochs` says whether the schedule has a duration in epochs.
        """
        old, new = self.old_clock, self._clock
        if not old.steps_per_epoch or not new.steps_per_epoch:
            return self._saved.position
        if old.total_steps and new.total_steps:
            has_whole_epochs = not old.total_steps % old.steps_per_epoch and not new.total_steps % new.steps_per_epoch
            counts_epochs = has_whole_epochs and old.total_steps != new.total_steps
        if not counts_epochs:
            return self._saved.position
        return round(self._saved.position * new.steps_per_epoch / old.steps_per_epoch)

    def past_warmup(self, position: int) -> int | None:
        """The length of a finished warm-up that other lengths would start again at `position`. Otherwise None."""
        saved, duration = self._saved, self._now["schedule.warmup"]
        if duration != self._then["schedule.warmup"]:
            return None
        if not self.has_other_lengths:
            return saved.past_warmup
        before = _warmup_of(self._then) if saved.past_warmup is None else saved.past_warmup
        if before <= saved.position and position < _warmup_of(self._now):
            return self._moved(before, position)
        return None

    def stage(self, name: str, position: int) -> Stage:
        """A group's stage at `position`: the config's, except that other lengths undo nothing that has happened."""
        then, now = _stage_in(self._then, name), _stage_in(self._now, name)
        before, done = self._saved.past_stages.get(name, then), self._saved.position
        if not self.has_other_lengths:
            return before if then == now else now
        start, stop, warmup = now.start, now.stop, now.warmup
        if 0 < before.start + before.warmup <= done and position < start + warmup:
            start = self._moved(before.start, position)
            warmup = self._moved(before.start + before.warmup, position) - start
        elif 0 < before.start <= done and position < start:
            start = self._moved(before.start, position)
        if before.stop and stop and before.stop <= done and position < stop:
            stop = self._moved(before.stop, position)
        return Stage(start, stop, warmup)

    def had_started(self, name: str) -> bool:
        """Whether a group that starts late had made an update when the state was saved."""
        before = self._saved.past_stages.get(name, _stage_in(self._then, name))
        return self._saved.config is not None and 0 < before.start < self._saved.position

    def _moved(self, time: int, position: int) -> int:
        """A past time of the saved run, in the run that goes on at `position`."""
        return max(1, time * position // self._saved.position) if time else 0


def _clock_of(config: dict[str, Any]) -> Clock:
    return Clock(config["total_steps"], config["steps_per_epoch"])


def _warmup_of(config: dict[str, Any]) -> int:
    rounding = config["schedule.warmup_rounding"]
    return _clock_of(config).updates("schedule.warmup", config["schedule.warmup"], rounding=rounding)


def _stage_in(config: dict[str, Any], name: str) -> Stage:
    return Stage(**config["stages"].get(name, {}))
