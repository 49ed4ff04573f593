"""Playing a config through the run, on an optimizer that never steps and leaves the model as it was."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from hydra_optim.api import Builder
from hydra_optim.config.batch_scaling import scale_to_batch
from hydra_optim.config.reader import Options
from hydra_optim.migration.compare.old_run import PLATEAU_KEYS, plateau_floors, plateau_settings
from hydra_optim.migration.compare.record import (
    GroupRun,
    OptimizerRun,
    default_options_of,
    name_of,
    options_of,
    record_curves,
    stated_peak_lr,
)
from hydra_optim.schedules.clock import Clock
from hydra_optim.schedules.options import Plateau, Schedule
from hydra_optim.schedules.scheduler import Scheduler

Config = dict[str, dict[str, Any]]  # the five config groups, resolved


@dataclass
class NewRuns:
    """Plays configs on one model."""

    model: nn.Module
    clock: Clock
    batch_size: int | None
    example_inputs: Any
    _builders: dict[str, Builder] = field(default_factory=dict)

    def play(self, config: Config, updates: Sequence[int]) -> OptimizerRun:
        builder = self._builder_for(config)
        with _keeping_gradients(self.model), builder.trial_optimizer(self.model) as optimizer:
            scheduler = builder.build_scheduler(optimizer, self.clock.total_steps, self.clock.steps_per_epoch)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch warns of a scheduler that steps without its optimizer
                curves = record_curves(optimizer.param_groups, _mover(scheduler), updates)

        algorithm, settings = optimizer.algorithm, builder.options.schedule
        if isinstance(settings, Plateau):
            plateau = {key: getattr(settings, key) for key in PLATEAU_KEYS}
            floors = _floors(settings, optimizer)
        else:
            plateau = plateau_settings(scheduler)
            floors = plateau_floors(scheduler, len(curves))

        groups = {}
        for group, group_curves, floor in zip(optimizer.param_groups, curves, floors, strict=True):
            name, options = name_of(algorithm, group), options_of(algorithm, group)
            peak_lr = stated_peak_lr(group) or float(group["lr"])
            group_run = GroupRun(name, options, peak_lr, group_curves, floor)
            groups.update({id(parameter): group_run for parameter in group["params"]})
        return OptimizerRun(updates, groups, default_options_of(algorithm), plateau)

    def changes_over_time(self, config: Config) -> bool:
        """Whether something besides the schedule's curve moves during the run."""
        builder = self._builder_for(config)
        schedule = builder.options.schedule
        if isinstance(schedule, Schedule) and (schedule.warmup or schedule.final_weight_decay is not None):
            return True
        return builder.plan.has_stages

    def _builder_for(self, config: Config) -> Builder:
        """Configs that differ only in their schedule share a plan, since planning may run the model."""
        groups = Options.read(config)
        key = repr((config["optimizer"], config["grouping"]))
        if key not in self._builders:
            self._builders[key] = Builder(groups, self.model, self.example_inputs, self.batch_size)
            return self._builders[key]
        builder = copy.copy(self._builders[key])
        builder.options, _ = scale_to_batch(groups, self.batch_size)
        return builder


def _floors(settings: Plateau, optimizer: Any) -> list[float]:
    """Each group's `min_lr`. Unless it is shared, it scales with the group's peak."""
    groups = optimizer.param_groups
    if settings.shares_floor or not settings.min_lr:
        return [settings.min_lr] * len(groups)
    return [settings.min_lr * group["initial_lr"] / optimizer.defaults["lr"] for group in groups]


@contextmanager
def _keeping_gradients(model: nn.Module) -> Iterator[None]:
    """Put the model's gradients back afterwards, since freezing a parameter drops its gradient."""
    gradients = [(parameter, parameter.grad) for parameter in model.parameters() if parameter.grad is not None]
    try:
        yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient


def _mover(scheduler: LRScheduler) -> Callable[[int], None]:
    """A function that moves `scheduler` forward to an update."""
    if isinstance(scheduler, Scheduler):
        return scheduler.seek
    taken = 0

    def step_until(update: int) -> None:
        nonlocal taken
        while taken < update and not isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step()
            taken += 1

    return step_until
