"""Noticing a loop that doesn't fit its schedule. A run can, since it sees both."""

from dataclasses import dataclass
from typing import Any

from hydra_optim.errors import warn
from hydra_optim.runs.app import App
from hydra_optim.schedules.plateau import PlateauScheduler

_SHORT_STRETCH = 10  # updates. A GradScaler skips its first ones, so two such stretches in a row must agree
_LONG_STRETCH = 200  # one of these is enough
_TOLERANCE = 0.15  # of `total_steps`


@dataclass
class _Mark:
    done: int
    updates: int
    scheduler_steps: int


class ScheduleChecks:
    """Each check warns once."""

    def __init__(self, app: App, scheduler: Any, total_steps: int | None):
        self._app, self._scheduler, self._total_steps = app, scheduler, total_steps
        self._mark: _Mark | None = None
        self._was_off = self._warned_of_pace = self._warned_of_mode = False

    def check_pace(self, done: int, length: int, updates: int) -> None:
        """Call this where an epoch or a step ends: will the schedule and the loop end together?"""
        if self._warned_of_pace or not self._total_steps or isinstance(self._scheduler, PlateauScheduler):
            return
        now = _Mark(done, updates, self._scheduler.last_epoch)
        before = self._mark = self._mark or now
        stretch = now.updates - before.updates
        if now.done == before.done or stretch < _SHORT_STRETCH:
            return
        self._mark = now
        steps = now.scheduler_steps - before.scheduler_steps
        steps_at_end = now.scheduler_steps + (length - done) * steps / (now.done - before.done)
        is_off = abs(steps_at_end - self._total_steps) > _TOLERANCE * self._total_steps
        if is_off and (self._was_off or stretch >= _LONG_STRETCH):
            self._warned_of_pace = True
            warn(
                f"The schedule is {self._total_steps} steps long, and at this pace the run ends at its step "
                f"{steps_at_end:.0f}: the last {stretch} updates came with {steps} calls of scheduler.step(). Call it "
                "after every update, and give total_steps as the updates of the whole run."
            )
        self._was_off = is_off

    def check_plateau_mode(self, logged_metric: float | None) -> None:
        scheduler, app = self._scheduler, self._app
        if self._warned_of_mode or not isinstance(scheduler, PlateauScheduler) or scheduler.mode == app.mode:
            return
        if logged_metric and scheduler.last_metric == logged_metric:
            self._warned_of_mode = True
            warn(
                f"schedule=plateau is given {app.metric}, whose best is its {app.mode}, but has schedule.mode="
                f"{scheduler.mode}. It will take progress for a plateau. Set schedule.mode={app.mode}."
            )
