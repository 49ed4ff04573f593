"""`schedule=plateau`: the one schedule that depends on metrics."""

import dataclasses
import math
from typing import Any

import torch

from hydra_optim.errors import warn
from hydra_optim.schedules.options import Plateau
from hydra_optim.schedules.saving import PlateauCounts, SavedSchedule
from hydra_optim.schedules.scheduler import Scheduler, weak_hook
from hydra_optim.schedules.uncounted import UncountedUpdates
from hydra_optim.schedules.unreported import refuse_if_never_reported


class PlateauScheduler(Scheduler):
    """Scales the timeline's factor down each time that the reported metric stops improving."""

    _settings: Plateau

    def __init__(self, *args: Any, **kwargs: Any):
        self._counts = PlateauCounts()
        self._updates_seen = 0
        self.last_metric: float | None = None
        super().__init__(*args, **kwargs)

    @property
    def mode(self) -> str:
        return self._settings.mode

    def step(self, metric: float | torch.Tensor | None = None) -> None:
        """Count one finished update. Or, with `metric`, report one and count nothing."""
        if metric is None:
            super().step()
            self._warn_if_no_metric_by_the_end(self.last_epoch)
        elif self.last_epoch >= self._timeline.warmup:
            self._catch_up_with_groups()
            self.last_metric = float(metric)
            self._count_report(self.last_metric)
            self._write_groups()
            self._in_use = True

    def _count_report(self, metric: float) -> None:
        counts, settings = self._counts, self._settings
        if self._improves(metric):
            counts.best = metric
            counts.waited = 0
        else:
            counts.waited += 1
        if counts.cooling:
            counts.cooling -= 1
            counts.waited = 0
        if counts.waited > settings.patience:
            counts.scale *= settings.factor
            counts.cooling = settings.cooldown
            counts.waited = 0

    def _improves(self, metric: float) -> bool:
        best, settings = self._counts.best, self._settings
        if best is None:
            return math.isfinite(metric)
        gain = best - metric if settings.mode == "min" else metric - best
        unit = abs(best) if settings.threshold_mode == "rel" else 1
        return gain > settings.threshold * unit

    def _factor(self, t: int, limit_scale: float) -> float:
        factor = super()._factor(t, limit_scale)
        if self._counts.scale == 1:
            return factor
        return max(self._timeline.floor * limit_scale, factor * self._counts.scale)

    def _register_hooks(self) -> None:
        super()._register_hooks()
        self.optimizer.register_step_post_hook(weak_hook(self._after_update))

    def _after_update(self) -> None:
        self._updates_seen += 1
        if self._updates_seen == 1:
            refuse_if_never_reported(self)
        if not self.last_epoch:  # a loop that only reports metrics counts no updates
            self._warn_if_no_metric_by_the_end(self._updates_seen)

    def _warn_if_no_metric_by_the_end(self, updates: int) -> None:
        if updates != self._clock.total_steps:
            return
        if self._counts == PlateauCounts():  # any report would have changed them
            warn("schedule=plateau was never given a metric. Call scheduler.step(metric=...).")

    def _watch_for_uncounted_updates(self) -> UncountedUpdates | None:
        changes = [time for stage in self.stages for time in stage.changes()]
        if self._timeline.warmup:
            changes.append(self._timeline.warmup)
        if self._moves_decay:
            changes.append(self._clock.total("schedule.final_weight_decay"))
        if not changes:
            return None
        return UncountedUpdates(
            changes,
            "the warm-up, stages or final_weight_decay of schedule=plateau stand still. Call scheduler.step() after "
            "every update, besides scheduler.step(metric=...). Under Lightning, use hydra_optim.configure_optimizers.",
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if "num_bad_epochs" in state_dict:
            self._go_on_from_torchs(state_dict)

    def _go_on_from_torchs(self, state: dict[str, Any]) -> None:
        """`ReduceLROnPlateau` keeps no count of its drops. They are read from how far it is below our peak."""
        peak = max(self.base_lrs)
        latest = max(map(float, state.get("_last_lr", [peak])))
        self._counts = PlateauCounts(waited=state["num_bad_epochs"], cooling=state["cooldown_counter"])
        if latest < peak:
            self._counts.scale = latest / peak
        if state["mode"] == self._settings.mode and math.isfinite(state["best"]):
            self._counts.best = float(state["best"])
        self._write_groups()

    def _saved(self) -> SavedSchedule:
        return dataclasses.replace(super()._saved(), plateau=self._counts)

    def _restore(self, saved: SavedSchedule) -> None:
        self._counts = saved.plateau
        if saved.config and saved.config.get("schedule.mode") != self._settings.mode:
            self._counts.best = None  # the saved best value belongs to another metric
        super()._restore(saved)
