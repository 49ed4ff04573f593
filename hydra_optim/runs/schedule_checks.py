"""Noticing a loop that doesn't fit its schedule. Only the run sees both."""

from dataclasses import dataclass
from typing import Any

from hydra_optim.errors import warn
from hydra_optim.runs.app import App
from hydra_optim.schedules.plateau import PlateauScheduler

# The pace is measured over stretches of updates. A GradScaler skips its first updates, which can make one short
# stretch look wrong. So a warning takes two short stretches in a row, or one long one.
_SHORT_STRETCH = 10
_LONG_STRETCH = 200
_TOLERANCE = 0.15  # how far from `total_steps` the run may end, as a share of it


@dataclass
class _Position:
    done: int
    updates: int
    scheduler_steps: int


class ScheduleChecks:
    """Each check warns once."""

    def __init__(self, app: App, scheduler: Any, total_steps: int | None):
        self._app, self._scheduler, self._total_steps = app, scheduler, total_steps
        self._stretch_start: _Position | None = None
        self._was_off = self._warned_of_pace = self._warned_of_mode = False

    def check_pace(self, done: int, length: int, updates: int) -> None:
        """Call this where an epoch or a step ends: will the schedule and the loop end together?"""
        if self._warned_of_pace or not self._total_steps or isinstance(self._scheduler, PlateauScheduler):
            return
        now = _Position(done, updates, self._scheduler.last_epoch)
        if self._stretch_start is None:
            self._stretch_start = now
        before = self._stretch_start
        stretch = now.updates - before.updates
        if now.done == before.done or stretch < _SHORT_STRETCH:
            return
        self._stretch_start = now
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
