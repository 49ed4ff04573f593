"""The part of the pace check that needs a run, which knows its loop's length and its metric."""

import math
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from hydra_optim.errors import ConfigError
from hydra_optim.runs.app import App
from hydra_optim.schedules.pace import pace_of
from hydra_optim.schedules.plateau import PlateauScheduler
from hydra_optim.schedules.scheduler import Scheduler

_TOLERANCE = 0.15  # how far from `total_steps` the run may end, as a share of it
_ENOUGH_UPDATES = 20  # to be sure of the loop's pace


class ScheduleChecks:
    """For one scheduler. The checks raise, so call them after the checkpoint is saved.

    `done` of the loop's `length` epochs or steps are finished. `alone` says whether this is the run's only optimizer:
    one of several may serve only a phase of the run.
    """

    def __init__(self, app: App, scheduler: Any, total_steps: int | None):
        self._app, self._scheduler, self._total = app, scheduler, total_steps
        self._pace = pace_of(scheduler.optimizer)
        self._start: tuple[float, int] | None = None  # `done` and the updates, from where the pace is measured
        self._is_settled = False

    def resume(self, done: float, length: int, *, alone: bool = True) -> None:
        """Call this after restoring a checkpoint. If epochs have a new length, the schedule keeps its share."""
        if alone and isinstance(self._scheduler, Scheduler):
            self._scheduler.go_on_from_share(done / length, _TOLERANCE)

    def check_pace(self, done: float, length: int, *, alone: bool = True) -> None:
        """Call this where the loop starts, and where an epoch or a step ends: will the schedule end with the loop?"""
        pace, total = self._pace, self._total
        if self._is_settled or pace is None or not pace.counts_updates or not total:
            return
        position = pace.counted_updates()
        # One of several optimizers may start in the middle of an epoch, so its first stretch says nothing.
        if self._start is None or position == self._start[1] or not (alone or self._start[1]):
            self._start = done, position
            return
        stretch, steps = done - self._start[0], position - self._start[1]
        if stretch <= 0 or steps < 2:
            return

        def end_after(steps: int) -> float:
            return position + (length - done) * steps / stretch

        # The next stretch may have an update more or less, as when gradients accumulate.
        ends_early = end_after(steps + 1) < (1 - _TOLERANCE) * total and pace.minds_early_end()
        ends_late = end_after(steps - 1) > (1 + _TOLERANCE) * total and alone and pace.minds_late_end()
        if (ends_early or ends_late) and not pace.schedule.is_overridden(self._scheduler.optimizer):
            raise ConfigError(
                f"The schedule has total_steps={total}, but at this pace the run ends at its step "
                f"{end_after(steps):.0f}. Give total_steps as the updates of the whole run, and call scheduler.step() "
                "after every update. If epochs differ in length, leave total_steps out and give the schedule's "
                "lengths in updates, such as schedule.duration."
            )
        self._is_settled = steps >= _ENOUGH_UPDATES

    def check_plateau_mode(self, logged_metric: float | None) -> None:
        """Refuse a plateau that is given the app's metric, and looks for its best in the other direction."""
        scheduler, app = self._scheduler, self._app
        if not isinstance(scheduler, PlateauScheduler | ReduceLROnPlateau) or scheduler.mode == app.mode:
            return
        given = scheduler.last_metric if isinstance(scheduler, PlateauScheduler) else scheduler.best
        if logged_metric and given and math.isclose(given, logged_metric, rel_tol=1e-6):
            raise ConfigError(
                f"The plateau schedule is given {app.metric}, whose best is its {app.mode}, but has schedule.mode="
                f"{scheduler.mode}. It would take progress for a plateau. Set schedule.mode={app.mode}."
            )
