"""The one adapter from a timeline to torch."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hydra_optim.errors import ConfigError, some, warn
from hydra_optim.schedules import fitting, old_pickles
from hydra_optim.schedules.clock import Clock
from hydra_optim.schedules.epoch_stepping import EpochStepping
from hydra_optim.schedules.group_lrs import WrittenLrs, set_lr
from hydra_optim.schedules.options import MomentumCycle, Schedule
from hydra_optim.schedules.saving import SavedSchedule, describe
from hydra_optim.schedules.stage import THROUGHOUT, Stage
from hydra_optim.schedules.timeline import Timeline
from hydra_optim.schedules.uncounted import UncountedUpdates
from hydra_optim.torch_private import never_compiled

SwitchStages = Callable[[torch.optim.Optimizer, int], None]  # makes the right groups train after that many updates


class Scheduler(torch.optim.lr_scheduler.LRScheduler):
    """Sets each group's learning rate to its base value times a factor, a function of the finished updates.

    Base values live in the groups (`initial_lr` and the like) and never in this object's state, so a resumed run
    follows its config. `stages` says when each group trains, and `has_stages` whether any group starts late, stops
    early or has a warm-up of its own. `last_epoch`, torch's name, is the number of finished updates.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, settings: Schedule, clock: Clock, stages: Sequence[Stage] = ()
    ):
        # torch's constructor isn't called: it wraps `optimizer.step` only to warn of a call order that
        # fused optimizers and skipped updates trip.
        self.optimizer, self._settings, self._clock = optimizer, settings, clock
        self.stages = list(stages)
        self._switch_stages: SwitchStages | None = None
        self.has_stages = any(stage != THROUGHOUT for stage in stages)
        self.last_epoch, self._step_count = 0, 1
        self.base_lrs: list[Any] = []
        self._timeline = self._make_timeline()
        self._moves_decay = settings.final_weight_decay is not None
        self._momentum_key = None
        self._moved_keys = ["weight_decay"] if self._moves_decay else []  # a group's keys that we write, besides `lr`
        if isinstance(settings, MomentumCycle) and settings.cycle_momentum:
            self._momentum_key = "momentum" if "momentum" in optimizer.defaults else "betas"
            self._moved_keys.append(self._momentum_key)
        fitting.check_fit(optimizer, settings, self._momentum_key)
        self._timeline.warn_if_never_near_peak()

        # `build` always returns a scheduler, but the user may step their own instead. So until ours is in use, it
        # doesn't rewrite the groups when the optimizer loads a checkpoint.
        self._in_use = self.has_stages
        self._rewrites_after_load = False
        self._bases_are_stale = False  # the optimizer was loaded, and we haven't read its groups since
        self._saved_by_hand: dict[int, list[float]] = {}  # a loaded state's `lrs_by_hand`, until the next update
        self._uncounted = self._watch_for_uncounted_updates()
        self._epoch_stepping = EpochStepping(clock)
        self._register_hooks()
        self._read_bases()
        self._write_groups()

    def drive(self, switch_stages: SwitchStages) -> None:
        """Have `switch_stages` called now and after every move. Without it, stages act on learning rates alone."""
        self._switch_stages = switch_stages
        switch_stages(self.optimizer, self.last_epoch)

    # Reading the schedule. These methods change nothing.

    def factor(self, t: int) -> float:
        """The factor after `t` updates, for a group that peaks at `optimizer.lr` and trains throughout."""
        return self._factor(t, 1.0)

    def lrs_at(self, t: int) -> list[float]:
        """Each group's learning rate after `t` updates. It is 0 for a group that isn't training then."""
        by_hand = self._written.overwritten(self.optimizer.param_groups)
        return self._lrs(self._bases_with(by_hand), t)

    def weight_decays_at(self, t: int) -> list[float]:
        """Each group's weight decay after `t` updates. It is 0 for a group that isn't training then."""
        if self._moves_decay:
            key, scale = "initial_weight_decay", self._decay_scale(t)
        else:
            key, scale = "weight_decay", 1.0
        return [
            float(group.get(key, 0.0)) * scale if stage.trains_at(t) else 0.0
            for group, stage in zip(self.optimizer.param_groups, self.stages, strict=False)
        ]

    def get_lr(self) -> list[Any]:
        return self._lrs(self.base_lrs, self.last_epoch)

    def get_last_lr(self) -> list[Any]:
        return list(self._written.lrs)

    @property
    def _last_lr(self) -> list[Any]:  # type: ignore[override]  # torch's name, which frameworks read
        return self.get_last_lr()

    def _factor(self, t: int, limit_scale: float) -> float:
        return self._timeline.factor(t, limit_scale)

    def _curve_lr(self, base: float, t: int) -> float:
        """A group's learning rate, leaving its stage aside."""
        shares_limits = self._settings.shared_limits and base > 0
        limit_scale = self._timeline.peak / base if shares_limits else 1.0
        return base * self._factor(t, limit_scale)

    def _lrs(self, bases: list[float], t: int) -> list[float]:
        if self._settings.shared_limits:
            lrs = [self._curve_lr(base, t) for base in bases]
        else:
            factor = self._factor(t, 1.0)
            lrs = [base * factor for base in bases]
        if self.has_stages:
            return [lr * stage.factor(t) for lr, stage in zip(lrs, self.stages, strict=True)]
        return lrs

    def _decay_scale(self, t: int) -> float:
        """The factor on each group's initial weight decay, under `final_weight_decay`."""
        final = self._settings.final_weight_decay / self.optimizer.defaults["weight_decay"]
        return 1 + (final - 1) * self._timeline.weight_decay_progress(t)

    # Moving.

    def step(self, *, metric: float | torch.Tensor | None = None) -> None:  # type: ignore[override]
        """Count one finished update. Or, with `metric`, report one to `plateau` and count nothing."""
        if metric is None:
            self._move_to(self.last_epoch + 1, by_step=True)

    def seek(self, updates: int) -> None:
        """Go to where the schedule and its stages are after `updates` updates."""
        if isinstance(updates, bool) or not isinstance(updates, int) or updates < 0:
            raise ConfigError(f"scheduler.seek({updates!r}) needs a whole number of updates, at least 0.")
        if self._bases_are_stale:  # the groups come from a checkpoint, which was taken at the new position
            self.last_epoch = updates
        self._move_to(updates, by_step=False)

    def _move_to(self, t: int, *, by_step: bool) -> None:
        groups = self.optimizer.param_groups
        just_loaded = self._bases_are_stale or self._saved_by_hand
        if not just_loaded and self._written.rewrite_untouched(groups, self._lrs(self.base_lrs, t)):
            self.last_epoch = t
            if self._moved_keys:
                self._write_decay_and_momentum()
        else:
            self._catch_up_with_groups()
            self.last_epoch = t
            self._write_groups()
        self._step_count, self._in_use = t + 1, True
        if self._uncounted:  # always set if there are stages to switch
            self._announce_position(by_step=by_step)

    def _announce_position(self, *, by_step: bool) -> None:
        if self._uncounted:
            self._uncounted.scheduler_moved(self.last_epoch, by_step=by_step)
        if self._switch_stages:
            self._switch_stages(self.optimizer, self.last_epoch)

    # Writing the groups.

    def _write_groups(self) -> None:
        groups, lrs = self.optimizer.param_groups, self.get_lr()
        for group, lr in zip(groups, lrs, strict=True):
            set_lr(group, lr)
        self._written = WrittenLrs(groups, lrs)
        for index, (scheduled, by_hand) in self._saved_by_hand.items():
            if index < len(lrs) and lrs[index] == scheduled:  # otherwise the config has changed, and wins
                set_lr(groups[index], by_hand)
        self._write_decay_and_momentum()

    def _write_decay_and_momentum(self) -> None:
        if self._moves_decay:
            scale = self._decay_scale(self.last_epoch)
            for group in self.optimizer.param_groups:
                group["weight_decay"] = group["initial_weight_decay"] * scale
        if key := self._momentum_key:
            settings: Any = self._settings
            swing = settings.max_momentum - settings.base_momentum
            momentum = settings.max_momentum - swing * self._timeline.cycle_height(self.last_epoch)
            for group in self.optimizer.param_groups:
                group[key] = momentum if key == "momentum" else (momentum, *group[key][1:])

    # Following what others do to the groups.

    def _read_bases(self) -> None:
        """Note each group's base values. Reset a weight decay or momentum that only an earlier schedule moved."""
        groups = self.optimizer.param_groups
        for group in groups:
            if "initial_lr" not in group:
                group["initial_lr"] = float(group["lr"])
            for key in ("weight_decay", "momentum", "betas"):
                if key in self._moved_keys:
                    group.setdefault(f"initial_{key}", group[key])
                elif f"initial_{key}" in group:
                    group[key] = group.pop(f"initial_{key}")
        self.base_lrs = [float(group["initial_lr"]) for group in groups]
        added_groups = len(groups) - len(self.stages)
        self.stages = self.stages[: len(groups)] + [THROUGHOUT] * added_groups
        self._bases_are_stale = False

    def _catch_up_with_groups(self) -> None:
        """Read loaded and added groups. Where a learning rate was set by hand, the curve goes on from that value."""
        groups = self.optimizer.param_groups
        by_hand = self._written.overwritten(groups)
        if self._bases_are_stale or len(groups) != len(self.base_lrs):
            self._read_bases()
        bases = self._bases_with(by_hand)
        self._warn_of_surprising_peak(by_hand, bases)
        self._warn_of_groups_left_out(by_hand)
        self.base_lrs = bases
        for index in by_hand:
            groups[index]["initial_lr"] = self.base_lrs[index]
        self._saved_by_hand = {}

    def _warn_of_surprising_peak(self, by_hand: dict[int, float], new_bases: list[float]) -> None:
        t = self.last_epoch
        for index, lr in by_hand.items():
            warming_up = t < self._timeline.warmup or 0 < self.stages[index].factor(t) < 1
            if not self._lr_per_base(index):
                effect = f"The schedule doesn't depend on the peak there, so {lr:g} is taken as the new peak."
            elif warming_up and new_bases[index] > self.base_lrs[index]:
                old_peak, new_peak = self.base_lrs[index], new_bases[index]
                effect = f"The warm-up goes on from there, to a peak of {new_peak:g} in place of {old_peak:g}."
            else:
                continue
            group = self.optimizer.param_groups[index].get("name", index)
            warn(f"The learning rate of group {group} was set to {lr:g} by hand at update {t}. {effect}")
            return

    def _warn_of_groups_left_out(self, by_hand: dict[int, float]) -> None:
        """A loop that scales every group's learning rate has no effect on those that still wait at 0."""
        t, groups = self.last_epoch, self.optimizer.param_groups
        training = {index for index, stage in enumerate(self.stages) if stage.trains_at(t)}
        waiting = [index for index, stage in enumerate(self.stages) if t < stage.start and index not in by_hand]
        if by_hand and waiting and training <= by_hand.keys():
            names = some(groups[index].get("name", index) for index in waiting)
            warn(f"The learning rates were set by hand at update {t}. Groups that start later keep theirs: {names}.")

    def _bases_with(self, by_hand: dict[int, float]) -> list[float]:
        """The base values with which the curve passes through the learning rates `by_hand` now."""
        bases = list(self.base_lrs)
        for index, lr in by_hand.items():
            curve_lr = lr / (self.stages[index].factor(self.last_epoch) or 1.0)
            slope = self._lr_per_base(index)
            if not slope:
                bases[index] = lr
            elif self._settings.shared_limits:  # the floor's part doesn't scale
                lr_change = curve_lr - self._curve_lr(bases[index], self.last_epoch)
                bases[index] = max(0.0, bases[index] + lr_change / slope)
            else:
                bases[index] = curve_lr / slope
        return bases

    def _lr_per_base(self, index: int) -> float:
        """The slope of a group's current learning rate against its base value."""
        base, t = self.base_lrs[index], self.last_epoch
        if self._settings.shared_limits and base:
            return (self._curve_lr(2 * base, t) - self._curve_lr(base, t)) / base
        return self.factor(t)

    def _before_optimizer_loads(self) -> None:
        overwritten = self._written.overwritten(self.optimizer.param_groups)
        someone_else_writes = bool(overwritten) and not self._saved_by_hand  # we wrote the saved ones ourselves
        self._rewrites_after_load = self._in_use and not someone_else_writes

    def _after_optimizer_loads(self) -> None:
        if self._rewrites_after_load:
            self._read_bases()
            self._write_groups()
            self._announce_position(by_step=False)
        else:
            groups = self.optimizer.param_groups
            self._written = WrittenLrs(groups, [float(group["lr"]) for group in groups])
            self._bases_are_stale = True

    def _start_new_groups(self) -> None:
        """Put added groups on the curve, and leave the others as they are."""
        groups, known = self.optimizer.param_groups, len(self.base_lrs)
        if len(groups) <= known:
            return
        fitting.refuse_lr_scale(groups[known:])
        by_hand = self._written.overwritten(groups)
        lrs = list(self._written.lrs)
        for group in groups[known:]:
            self.base_lrs.append(float(group.setdefault("initial_lr", float(group["lr"]))))
            self.stages.append(THROUGHOUT)
            lrs.append(self._curve_lr(self.base_lrs[-1], self.last_epoch))
            set_lr(group, lrs[-1])
            for key in self._moved_keys:
                group.setdefault(f"initial_{key}", group[key])
        self._written = WrittenLrs(groups, lrs, overwritten=by_hand)
        self._write_decay_and_momentum()

    # Setting up.

    def _make_timeline(self) -> Timeline:
        return Timeline(self._settings, self._clock, peak=float(self.optimizer.defaults["lr"]))

    def _watch_for_uncounted_updates(self) -> UncountedUpdates | None:
        if not self.has_stages:
            return None
        return UncountedUpdates(
            (time for stage in self.stages for time in stage.changes()),
            "the grouping's stages won't start or stop on time. Call step() on the scheduler that build returned, "
            "after every update. Under Lightning, use hydra_optim.configure_optimizers.",
        )

    def _register_hooks(self) -> None:
        optimizer = self.optimizer
        optimizer.register_load_state_dict_pre_hook(weak_hook(self._before_optimizer_loads))
        optimizer.register_load_state_dict_post_hook(weak_hook(self._after_optimizer_loads))
        # A plain torch optimizer has no hook for added groups, so they are found before its next step.
        on_new_group = getattr(optimizer, "register_add_param_group_hook", optimizer.register_step_pre_hook)
        on_new_group(weak_hook(self._start_new_groups))
        if self._uncounted:
            optimizer.register_step_pre_hook(self._uncounted)
        else:
            optimizer.register_step_pre_hook(weak_hook(self._before_update))

    @never_compiled  # its counts would cause a recompilation in every step
    def _before_update(self) -> None:
        self._epoch_stepping.before_update(self.last_epoch, self.factor)

    # Saving and loading.

    def _saved(self) -> SavedSchedule:
        groups = self.optimizer.param_groups
        by_hand = {index: [self._written.lrs[index], lr] for index, lr in self._written.overwritten(groups).items()}
        names = [group.get("name", index) for index, group in enumerate(groups)]
        config = describe(self._settings, self._clock, dict(zip(names, self.stages, strict=False)))
        return SavedSchedule(self.last_epoch, config, by_hand)

    def _restore(self, saved: SavedSchedule) -> None:
        self.seek(saved.position)
        self._saved_by_hand = saved.lrs_by_hand
        self._write_groups()

    def state_dict(self) -> dict[str, Any]:
        return self._saved().to_state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the position from `state_dict`, and keep this config's curve."""
        saved = SavedSchedule.from_state_dict(state_dict)
        changes = saved.changes_to(self._saved(), self._settings)
        self._restore(saved)
        if not changes:
            return
        message = f"The schedule differs from the checkpoint's, and the config wins: {'; '.join(changes)}."
        end = self._timeline.end
        if end is not None and self.last_epoch >= end:
            message += (
                f" The schedule is now over: the checkpoint is at update {self.last_epoch}, and it ends at {end}, so "
                f"the learning rate stays at {self._timeline.peak * self.factor(end):.3g}. Lengthen the run, or "
                "move to another update with scheduler.seek."
            )
        warn(message)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_timeline"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if old_pickles.is_old(state):
            old_pickles.rebuild(self, state)
            return
        vars(self).update(state)
        self._timeline = self._make_timeline()
        self._register_hooks()  # a copied optimizer has none
        self._announce_position(by_step=False)


def weak_hook(method: Callable[[], None]) -> Callable[..., None]:
    """A hook that doesn't keep the scheduler alive, so that one that was replaced stops writing."""
    reference = weakref.WeakMethod(method)

    def hook(*_: Any) -> None:
        if (alive := reference()) is not None:
            alive()

    return hook
