"""`schedule=plateau`: the one schedule that depends on metrics."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch

from hydra_optim.schedules.scheduler import Scheduler
from hydra_optim.schedules.state import PlateauCounts, SchedulerState
from hydra_optim.schedules.timeline import Timeline
from hydra_optim.schedules.timing import Stage


class PlateauScheduler(Scheduler):
    """Scales the timeline's factor down each time that the reported metric stops improving."""

    def _set_up(self, optimizer: Any, timeline: Timeline, stages: Sequence[Stage]) -> None:
        super()._set_up(optimizer, timeline, stages)
        self._settings: Any = timeline.settings
        self._counts = PlateauCounts()
        self.last_metric: float | None = None
        self._pace.awaits_metric = True

    @property
    def mode(self) -> str:
        return str(self._settings.mode)

    def step(self, metric: float | torch.Tensor | None = None) -> None:
        """Count one finished update. Or, with `metric`, report one and count nothing."""
        if metric is None:
            super().step()
            return
        self.last_metric, self._pace.awaits_metric = float(metric), False
        if self.last_epoch >= self._writer.timeline.warmup:
            self._read_groups()
            self._count_report(self.last_metric)
            self._writer.drop = self._counts.scale
            self._writer.write(self.optimizer.param_groups)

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

    def _state(self) -> SchedulerState:
        return dataclasses.replace(super()._state(), plateau=self._counts)

    def _parse(self, state_dict: dict[str, Any]) -> SchedulerState:
        saved = super()._parse(state_dict)
        if "num_bad_epochs" in state_dict:
            saved.plateau = self._counts_of_torchs(state_dict)
        elif saved.config and saved.config.get("schedule.mode") != self.mode:
            saved.plateau.best = None  # the saved best value belongs to another metric
        return saved

    def _counts_of_torchs(self, state: dict[str, Any]) -> PlateauCounts:
        """`ReduceLROnPlateau` keeps no count of its drops. They are read from how far it is below our peak."""
        peak = max(self.base_lrs)
        latest = max(map(float, state.get("_last_lr", [peak])))
        counts = PlateauCounts(waited=state["num_bad_epochs"], cooling=state["cooldown_counter"])
        if latest < peak:
            counts.scale = latest / peak
        if state["mode"] == self.mode and math.isfinite(state["best"]):
            counts.best = float(state["best"])
        return counts

    def _restore(self, saved: SchedulerState, position: int) -> None:
        self._counts = dataclasses.replace(saved.plateau)
        self._writer.drop = self._counts.scale
        self._pace.awaits_metric = self._counts == PlateauCounts()  # any report would have changed them
        super()._restore(saved, position)
