"""What a run hears of the app's optimizers: their builds and their steps."""

import gc
import weakref
from typing import Any

import torch
from torch.optim import Optimizer

from hydra_optim.api import Built
from hydra_optim.runs.progress import Progress
from hydra_optim.runs.schedule_checks import ScheduleChecks
from hydra_optim.schedules.scheduler import Scheduler
from hydra_optim.stand_ins import continues_update

Parts = dict[str, Any]  # a build's `model`, `optimizer` and `scheduler`


def parts_of(built: Built) -> Parts:
    return {"model": built.model, "optimizer": built.optimizer, "scheduler": built.scheduler}


class Optimizers:
    """Until the loop starts, nothing here keeps a build alive: an app may train one model after another."""

    def __init__(self, progress: Progress):
        self._progress = progress
        self._early_builds: list[tuple[weakref.WeakValueDictionary[str, Any], int | None]] = []  # with `total_steps`
        self._schedulers: list[Any] = []
        self._checks: list[ScheduleChecks] = []
        self.watched: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.stepped: set[int] = set()  # the ids of those that have stepped since `run.batches` last cleared this
        self._counted: Optimizer | None = None  # the one whose steps are the run's updates
        self._has_skipped = False

    def add_early_build(self, built: Built) -> None:
        self._early_builds.append((weakref.WeakValueDictionary(parts_of(built)), built.total_steps))
        self.watch(built.optimizer)

    def start(self, only: list[Optimizer] | None = None) -> list[Parts]:
        """The loop starts. Returns what the app still has of its builds, which are the run's from now on.

        `only` has the optimizers that a framework uses. It may have built others, as in a search for a batch size.
        """
        if only is not None:
            self._early_builds = [build for build in self._early_builds if build[0].get("optimizer") in only]
            self._counted = only[0]
        if any(parts.get("optimizer") is not self._counted for parts, _ in self._early_builds):
            gc.collect()  # or it would be chance whether a build that the app has dropped is still there
        builds = [(dict(parts), total_steps) for parts, total_steps in self._early_builds if "optimizer" in parts]
        self._early_builds = []
        for parts, total_steps in builds:
            self.add_build(parts, total_steps)
        return [parts for parts, _ in builds]

    def add_build(self, parts: Parts, total_steps: int | None) -> None:
        """A build that lasts as long as the loop, and so has a schedule that must fit it."""
        self.count(parts["optimizer"])
        if total_steps is not None:
            parts["optimizer"].check_average(total_steps)
        if "scheduler" in parts:
            self._schedulers.append(parts["scheduler"])
            self._checks.append(ScheduleChecks(self._progress.goal.app, parts["scheduler"], total_steps))

    def watch(self, optimizer: Optimizer) -> None:
        if optimizer not in self.watched:
            self.watched.add(optimizer)
            # If torch.compile traced the hook, its counter would make it recompile the step at every update.
            optimizer.register_step_post_hook(torch.compiler.disable(self._after_step))

    def count(self, optimizer: Optimizer) -> None:
        """Count this optimizer's steps as the run's updates, unless another one's are."""
        self.watch(optimizer)
        self._counted = self._counted or optimizer

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        progress = self._progress
        self.stepped.add(id(optimizer))
        progress.is_at_best = False
        if optimizer is self._counted and not continues_update(optimizer):
            progress.updates += 1
        if not progress.any_update_applied:  # asking waits for the device, so only until one has been
            self._has_skipped = bool(getattr(optimizer, "skipped", False) or getattr(optimizer, "found_inf", False))
            progress.any_update_applied = not self._has_skipped

    @property
    def skipped_every_update(self) -> bool:
        progress = self._progress
        return not progress.any_update_applied and (self._has_skipped or progress.updates > 0)

    def hold_unused_gradients(self) -> bool:
        """Whether an optimizer that hasn't just stepped is accumulating gradients."""
        waiting = [optimizer for optimizer in self.watched if id(optimizer) not in self.stepped]
        others = [optimizer for optimizer in self.watched if id(optimizer) in self.stepped]
        just_used = {parameter for optimizer in others for parameter in parameters_of(optimizer)}
        return any(
            parameter.grad is not None and parameter not in just_used and bool(parameter.grad.any())
            for optimizer in waiting
            for parameter in parameters_of(optimizer)
        )

    @property
    def have_a_stage_to_come(self) -> bool:
        """Whether some parameters have yet to get their first update."""
        schedulers = [scheduler for scheduler in self._schedulers if isinstance(scheduler, Scheduler)]
        return any(
            stage.start > 0 and stage.start >= scheduler.last_epoch
            for scheduler in schedulers
            for stage in scheduler.stages
        )

    @property
    def are_warming_up(self) -> bool:
        return any(isinstance(scheduler, Scheduler) and scheduler.is_warming_up for scheduler in self._schedulers)

    def resume_schedules(self) -> None:
        """Each schedule goes on from the same share of the run, even if an epoch now has other updates."""
        position, length = self._progress.position, self._progress.goal.length
        if position is None or length is None:
            return
        for checks in self._checks:
            checks.resume(position, length, alone=len(self._checks) == 1)

    def check_schedules(self) -> None:
        """Raise if a schedule doesn't fit the loop."""
        progress = self._progress
        if progress.position is None or progress.goal.length is None:
            return
        for checks in self._checks:
            checks.check_pace(progress.position, progress.goal.length, alone=len(self._checks) == 1)
            checks.check_plateau_mode(progress.latest.get(progress.goal.app.metric))


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
