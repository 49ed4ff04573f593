"""torch's interface to a schedule."""

import copy
import importlib
import math
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from hydra_optim.config.option import SCHEMAS, parse, values_of
from hydra_optim.errors import ConfigError, warn
from hydra_optim.schedules.clock import Clock
from hydra_optim.schedules.keys import ScheduleKeys
from hydra_optim.schedules.pace import Pace
from hydra_optim.schedules.stages import StageSwitch, updates_made
from hydra_optim.schedules.state import ConfigChange, SchedulerState, describe
from hydra_optim.schedules.timeline import Timeline
from hydra_optim.schedules.timing import Stage
from hydra_optim.schedules.writer import GroupWriter, set_lr
from hydra_optim.torch_private import has_torch_scheduler, never_compiled
from hydra_optim.upgrades import schedulers as upgrades

_NOT_LOADED = (
    "The optimizer's state was loaded, but not the scheduler's, so the schedule would start again. To go on with a "
    "run, load the scheduler's state too. To start again, or at another update, call scheduler.seek after loading."
)


class Scheduler(torch.optim.lr_scheduler.LRScheduler):
    """Sets each group's learning rate to its base value times a factor, a function of the finished updates.

    `stages` says when each group trains, and `has_stages` whether any group starts late, stops early or has a warm-up
    of its own. `last_epoch`, torch's name, is the number of finished updates.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, settings: ScheduleKeys, clock: Clock, stages: Sequence[Stage] = ()
    ):
        timeline = Timeline(settings, clock, peak=float(optimizer.defaults["lr"]))
        timeline.check_nears_peak()
        self._set_up(optimizer, timeline, stages)

    def _set_up(self, optimizer: Any, timeline: Timeline, stages: Sequence[Stage]) -> None:
        # torch's constructor isn't called: it wraps `optimizer.step` only to warn of a call order that
        # fused optimizers and skipped updates trip.
        self.optimizer, self._timeline, self._planned_stages = optimizer, timeline, list(stages)
        self._writer = _HookedWriter(optimizer, timeline, stages)
        self._pace = Pace(optimizer, self._writer, timeline.clock)
        self._switch: StageSwitch | None = None
        self._loaded: SchedulerState | None = None
        self._writer.write(optimizer.param_groups)

    def drive(self, switch: StageSwitch) -> None:
        """Have `switch` follow the schedule from now on. Without one, stages act on learning rates alone."""
        self._switch = switch
        switch.attach(self.optimizer, self._writer)

    # Reading the schedule. These methods change nothing.

    @property
    def last_epoch(self) -> int:
        return self._writer.position

    @last_epoch.setter
    def last_epoch(self, updates: int) -> None:
        self.seek(max(0, updates))
        self._writer.position = updates  # torch's way to start again is to set -1, and then to step

    @property
    def base_lrs(self) -> list[Any]:
        return self._writer.bases

    @base_lrs.setter
    def base_lrs(self, lrs: list[Any]) -> None:
        self._writer.bases = list(lrs)

    @property
    def stages(self) -> list[Stage]:
        return self._writer.stages

    @property
    def has_stages(self) -> bool:
        return self._writer.has_stages

    @property
    def is_warming_up(self) -> bool:
        """Whether a warm-up, the schedule's or a stage's own, has yet to end."""
        ends = [self._writer.timeline.warmup, *(stage.start + stage.warmup for stage in self.stages if stage.warmup)]
        return self.last_epoch < max(ends)

    def factor(self, t: int) -> float:
        """The factor after `t` updates, for a group that peaks at `optimizer.lr` and trains throughout."""
        return self._writer.factor(t)

    def lrs_at(self, t: int) -> list[float]:
        """Each group's learning rate after `t` updates. It is 0 for a group that isn't training then."""
        bases, _ = self._writer.bases_through(self._writer.set_by_others(self.optimizer.param_groups))
        return self._writer.lrs_at(t, bases)

    def weight_decays_at(self, t: int) -> list[float]:
        """Each group's weight decay after `t` updates. It is 0 for a group that isn't training then."""
        return [
            self._writer.weight_decay_at(t, group) if stage.trains_at(t) else 0.0
            for group, stage in zip(self.optimizer.param_groups, self.stages, strict=False)
        ]

    def get_lr(self) -> list[Any]:
        return self._writer.lrs_at(self.last_epoch, self.base_lrs)

    def get_last_lr(self) -> list[Any]:
        return list(self._writer.lrs)

    # torch's names, which frameworks read. Accelerate also adds to the count for batches that only accumulate.
    _last_lr: Any = property(get_last_lr)
    _step_count: Any = property(lambda self: self.last_epoch + 1, lambda self, count: None)

    # Moving.

    def step(self, *, metric: float | torch.Tensor | None = None) -> None:  # type: ignore[override]
        """Count one finished update. Or, with `metric`, report one to `plateau` and count nothing."""
        if metric is not None:
            return
        was_not_loaded = self._writer.position == 0 and self._has_trained_at_a_checkpoints_lrs()
        self._read_groups()
        if was_not_loaded:
            self._pace.objection = lambda _: _NOT_LOADED
        self._writer.position += 1
        self._writer.write(self.optimizer.param_groups)
        if self._switch:
            self._switch.step(self.optimizer)

    def _has_trained_at_a_checkpoints_lrs(self) -> bool:
        """Whether an update has used loaded learning rates that lie elsewhere on the curve than the scheduler."""
        are_ours = all(map(partial(math.isclose, rel_tol=1e-6), self._writer.lrs, self.get_lr()))
        return not are_ours and self._pace.has_seen_an_update and self._writer.changes_after(self.last_epoch)

    def seek(self, updates: int) -> None:
        """Go to where the schedule and its stages are after `updates` updates."""
        if isinstance(updates, bool) or not isinstance(updates, int) or updates < 0:
            raise ConfigError(f"scheduler.seek({updates!r}) needs a whole number of updates, at least 0.")
        self._read_groups_for(updates)
        self._jump_to(updates, {}, started=[])

    def _read_groups(self) -> None:
        """Take up what others did to the groups. Every move starts with this."""
        self._writer.lrs_after_load = self._loaded = None
        # Whoever set a learning rate may set the next one too, so a refusal waits for the update that would use ours.
        refusal = self._writer.read(self.optimizer.param_groups)
        self._pace.objection = (lambda _: refusal) if refusal else None

    def _read_groups_for(self, position: int) -> None:
        if self._writer.lrs != self.get_lr():  # the groups come from a checkpoint, which was taken at `position`
            self._writer.position = position
        self._read_groups()

    def _jump_to(self, position: int, lrs_by_hand: dict[int, list[float]], started: list[int]) -> None:
        """`started` are the groups that have trained since a late start, and so must have optimizer state."""
        self._writer.position, self._writer.lrs_after_load = position, lrs_by_hand
        self._writer.write_after_load(self.optimizer.param_groups)
        self._pace.restart()
        if self._switch:
            self._switch.jump(self.optimizer, started)

    # Saving and loading.

    def expect_state(self, updates: int) -> None:
        """Call this if the optimizer will be loaded before the scheduler, from a sharded checkpoint after `updates`.

        `torch.distributed.checkpoint` loads state for exactly the parameters that require gradients.
        """
        if self._switch:
            self._switch.expect_state(self.optimizer, updates)

    def state_dict(self) -> dict[str, Any]:
        return self._state().to_state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the position from `state_dict`, and keep this config's curve."""
        saved = self._parse(state_dict)
        change = ConfigChange(saved, self._config())
        self._restore(saved, change.position(counts_epochs=self._timeline.clock.epoch_is_used))
        if changes := change.in_words():
            differs = f"The schedule differs from the checkpoint's, and the config wins: {'; '.join(changes)}."
            warn(differs + self._describe_move(saved))

    def go_on_from_share(self, share: float, tolerance: float) -> None:
        """For a run, which knows what `share` of it is done. Go there, if a state of other lengths was just loaded."""
        saved, clock = self._loaded, self._timeline.clock
        if saved is None or not clock.total_steps or not (clock.total_is_used or clock.epoch_is_used):
            return
        position = round(share * clock.total_steps)
        is_off = abs(position - self.last_epoch) > 1 + tolerance * position
        if is_off and ConfigChange(saved, self._config()).has_other_lengths:
            self._restore(saved, position)
            warn(f"The run has done {share:.0%} of its length.{self._describe_move(saved)}")

    def _config(self) -> dict[str, Any]:
        stages = dict(zip(self._group_names(), self._planned_stages, strict=False))
        return describe(self._timeline.settings, self._timeline.clock, stages)

    def _group_names(self) -> list[str]:
        return [str(group.get("name", index)) for index, group in enumerate(self.optimizer.param_groups)]

    def _lr(self) -> float:
        return self._timeline.peak * self.factor(self.last_epoch)

    def _state(self) -> SchedulerState:
        writer = self._writer
        by_hand = writer.set_by_others(self.optimizer.param_groups)
        stages = zip(self._group_names(), self.stages, self._planned_stages, strict=False)
        return SchedulerState(
            self.last_epoch,
            self._config(),
            self._lr(),
            lrs_by_hand={index: [writer.lrs[index], lr] for index, lr in by_hand.items()},
            past_warmup=None if writer.timeline is self._timeline else writer.timeline.warmup,
            past_stages={name: stage for name, stage, planned in stages if stage != planned},
        )

    def _parse(self, state_dict: dict[str, Any]) -> SchedulerState:
        return SchedulerState.from_state_dict(state_dict)

    def _restore(self, saved: SchedulerState, position: int) -> None:
        change, names, writer = ConfigChange(saved, self._config()), self._group_names(), self._writer
        self._read_groups_for(position)
        writer.timeline = self._timeline_with(change.past_warmup(position))
        if self.has_stages:
            writer.stages = [change.stage(name, position) for name in names]
        started = [index for index, name in enumerate(names) if change.had_started(name)]
        self._jump_to(position, saved.lrs_by_hand, started)
        self._loaded = saved

        total, old_total = self._timeline.clock.total_steps, change.old_clock.total_steps
        if saved.config is None and writer.changes_after(position):
            self._pace.objection = partial(_if_it_counted_epochs, position)
        elif total and old_total and total <= position < old_total and writer.changes_after(writer.timeline.warmup):
            self._pace.objection = lambda _: (
                f"The checkpoint is at update {position} of {old_total}, and with total_steps={total} the schedule is "
                f"over. To go on from the same share of the run, call scheduler.seek({position * total // old_total})."
            )

    def _timeline_with(self, warmup: int | None) -> Timeline:
        planned = self._timeline
        if warmup is None:
            return planned
        settings = copy.copy(planned.settings)
        settings.warmup = warmup
        return Timeline(settings, planned.clock, planned.peak)

    def _describe_move(self, saved: SchedulerState) -> str:
        words = ""
        if self.last_epoch != saved.position:
            words += (
                f" The schedule goes on from update {self.last_epoch}, which stands for the saved {saved.position}."
            )
        if self._writer.timeline is not self._timeline:
            words += " The finished warm-up stays finished."
        if saved.lr is not None and saved.lr != self._lr():
            words += f" The learning rate was {saved.lr:.3g}, and is now {self._lr():.3g}."
        return words

    def __getstate__(self) -> dict[str, Any]:
        settings: Any = self._timeline.settings
        return {
            "optimizer": self.optimizer,
            "_target_": settings._target_,
            "keys": values_of(settings),
            "lengths": self._timeline.clock.lengths(),
            "stages": [asdict(stage) for stage in self._planned_stages],
            "switch": self._switch and self._switch.arguments(),
            "state_dict": self.state_dict(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgrades.pickled(state)
        importlib.import_module(state["_target_"].rpartition(".")[0])  # which declares the option
        settings: Any = parse(SCHEMAS[state["_target_"]], state["keys"])
        self.__class__ = settings.scheduler_class()  # the option decides it, and not the path in the pickle
        optimizer, clock = state["optimizer"], Clock(**state["lengths"])
        timeline = Timeline(settings, clock, peak=float(optimizer.defaults["lr"]))
        self._set_up(optimizer, timeline, [Stage(**stage) for stage in state["stages"]])
        saved = self._parse(state["state_dict"])
        self._restore(saved, saved.position)
        if state["switch"]:
            self.drive(StageSwitch(**state["switch"]))


class _HookedWriter(GroupWriter):
    """A writer that hears when its optimizer is loaded or gets a group, and that answers the pace check.

    `lrs_after_load` has the state's `lrs_by_hand` from a load or a `seek` until the next move. Otherwise it is None.
    """

    def __init__(self, optimizer: Any, timeline: Timeline, stages: Sequence[Stage]):
        super().__init__(optimizer, timeline, stages)
        self.lrs_after_load: dict[int, list[float]] | None = None
        optimizer.register_load_state_dict_post_hook(self._after_optimizer_loads)
        # A plain torch optimizer has no hook for added groups, so they are found before its next step.
        on_new_group = getattr(optimizer, "register_add_param_group_hook", optimizer.register_step_pre_hook)
        on_new_group(self._after_group_is_added)

    def write_after_load(self, groups: list[dict[str, Any]]) -> None:
        self.write(groups)
        for index, (scheduled, by_hand) in (self.lrs_after_load or {}).items():
            if index < len(groups) and self.lrs[index] == scheduled:  # otherwise the config has changed, and wins
                set_lr(groups[index], by_hand)

    def _after_optimizer_loads(self, optimizer: torch.optim.Optimizer) -> None:
        """The loaded learning rates stand, as in torch, unless the scheduler was loaded first."""
        self.read_anew(optimizer.param_groups)
        if self.lrs_after_load is not None:
            self.write_after_load(optimizer.param_groups)

    @never_compiled
    def _after_group_is_added(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if len(optimizer.param_groups) > len(self.bases) and not has_torch_scheduler(optimizer):
            self.start_new_groups(optimizer.param_groups)

    @property
    def end(self) -> int | None:
        return self.timeline.end

    def changes_after(self, t: int) -> bool:
        return any(time > t for stage in self.stages for time in stage.changes()) or self.timeline.changes_after(t)

    def is_overridden(self, optimizer: torch.optim.Optimizer, *, is_stepped: bool = False) -> bool:
        if self.set_by_others(optimizer.param_groups):
            return True
        # torch's schedulers may write only once an epoch. Many scale what they find, which must not be a warm-up.
        return not is_stepped and has_torch_scheduler(optimizer) and (self.position > 0 or self.factor(0) == 1)

    def is_below(self, share: float) -> bool:
        return self.factor(self.position) < share


def _if_it_counted_epochs(steps: int, optimizer: torch.optim.Optimizer) -> str | None:
    """The objection to another scheduler's state whose `steps` are far fewer than the optimizer's updates."""
    updates = updates_made(optimizer, optimizer.param_groups)
    if updates < 2 * (steps + 1):
        return None
    return (
        f"The scheduler's state is another library's and has {steps} steps, but the optimizer has made {updates} "
        f"updates, so it counted epochs. Ours counts updates: call scheduler.seek({updates})."
    )
