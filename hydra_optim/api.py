"""From a config to objects: the one place that joins the five config groups."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Protocol

from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from hydra_optim import registration  # noqa: F401  (declares every option)
from hydra_optim.config.batch_scaling import scale_to_batch
from hydra_optim.config.reader import Options
from hydra_optim.config.recipe import check_recipe_is_in_effect
from hydra_optim.grouping.groups import apply_plan, freeze_planned
from hydra_optim.grouping.plan import Plan
from hydra_optim.optimizers.optimizer import Optimizer
from hydra_optim.schedules.marks import without_earlier_stages
from hydra_optim.schedules.stages import cleared_of_stages, start_stages
from hydra_optim.stand_ins import whole_shapes

Config = Mapping[Any, Any]  # a DictConfig, or a dict


def build(
    cfg: Config,
    model: nn.Module,
    *,
    total_steps: int | None = None,
    steps_per_epoch: int | None = None,
    example_inputs: Any = None,
    batch_size: int | None = None,
) -> tuple[Optimizer, LRScheduler]:
    """Make the optimizer and the scheduler that `cfg` describes, and freeze what it freezes.

    A wrong config raises `ConfigError`, and leaves the model as it was.

    Args:
        cfg: A config with the key `optimizer`, and any of `grouping`, `schedule`, `clip` and `penalty`.
        model: The model, after DDP or FSDP2 has wrapped it.
        total_steps: The optimizer updates in the run, if the schedule needs them.
        steps_per_epoch: The optimizer updates in an epoch, if the config counts in epochs.
        example_inputs: A tensor, a tuple, a dict of keyword arguments, or a function that runs the model. With it,
            layer decay follows the model's real data flow.
        batch_size: The samples in one update over all devices, for `optimizer.batch_scaling`.

    Returns:
        The optimizer and the scheduler. Call `scheduler.step()` after every update: it also starts and stops stages.

    >>> import hydra_optim
    >>> cfg = hydra_optim.compose(["optimizer=sgd", "schedule=linear"])
    >>> optimizer, scheduler = build(cfg, nn.Linear(4, 2), total_steps=10)
    >>> optimizer.step(); scheduler.step(); round(scheduler.get_last_lr()[0], 6)
    0.09
    """
    builder = Builder(Options.read(cfg), model, example_inputs, batch_size)
    return builder.build(model, total_steps, steps_per_epoch)


def plan(cfg: Config, model: nn.Module, *, example_inputs: Any = None, batch_size: int | None = None) -> Plan:
    """What `build` would give each parameter, and why. This builds no optimizer and changes nothing.

    Args:
        cfg: As for `build`.
        model: As for `build`. It may be on the meta device.
        example_inputs: As for `build`.
        batch_size: As for `build`.

    Returns:
        The plan. Print it, or call its `explain(pattern)` or `to_dict()`.

    >>> import hydra_optim
    >>> plan(hydra_optim.compose(), nn.Linear(4, 2)).to_dict()["tensors"]["bias"]["weight_decay"]
    0.0
    """
    return Builder(Options.read(cfg), model, example_inputs, batch_size).plan


def freeze(cfg: Config, model: nn.Module, *, example_inputs: Any = None) -> None:
    """Freeze what `build` would. Call this before DDP or FSDP2 wraps the model, and `build` afterwards.

    Args:
        cfg: As for `build`.
        model: The model, before it is wrapped.
        example_inputs: As for `build`.

    >>> import hydra_optim
    >>> model = nn.Linear(4, 2)
    >>> freeze(hydra_optim.compose(["grouping.freeze=bias"]), model); model.bias.requires_grad
    False
    """
    with without_earlier_stages(model, keep_changes=True):
        freeze_planned(_plan(Options.read(cfg), model, example_inputs))


@dataclass(frozen=True)
class Built:
    """What one call of `build` was given, and what it made."""

    model: nn.Module
    plan: Plan
    optimizer: Optimizer
    scheduler: LRScheduler
    total_steps: int | None
    steps_per_epoch: int | None


class BuildObserver(Protocol):
    def on_build(self, built: Built) -> None: ...


# The run inside which the app is building, if any. It hears of every build, also of one that a framework asks for.
current_run: ContextVar[BuildObserver | None] = ContextVar("current_run", default=None)


class Builder:
    """The steps of `build`, for callers that plan a model once, then freeze it, wrap it and build."""

    def __init__(self, options: Options, model: nn.Module, example_inputs: Any, batch_size: int | None):
        self.options, scaling_note = scale_to_batch(options, batch_size)
        self._model = model
        with without_earlier_stages(model, keep_changes=False):  # a user's own grouping may freeze, too
            self.plan = _plan(self.options, model, example_inputs)
        if scaling_note:
            self.plan = self.plan.with_note(scaling_note)

    def freeze(self) -> None:
        """Freeze what never trains. Parameters that start late keep `requires_grad`, for DDP and FSDP2 to see."""
        with without_earlier_stages(self._model, keep_changes=True):
            freeze_planned(self.plan)

    def build(
        self, model: nn.Module, total_steps: int | None, steps_per_epoch: int | None
    ) -> tuple[Optimizer, LRScheduler]:
        """`model` is the one that was planned. DDP or FSDP2 may have wrapped it since."""
        check_recipe_is_in_effect()
        with cleared_of_stages(model):
            optimizer = self._build_optimizer(apply_plan(self.plan, model), model)
            scheduler = self.build_scheduler(optimizer, total_steps, steps_per_epoch)
            start_stages(model, optimizer, scheduler, freeze_norm_stats=self.plan.freeze_norm_stats)
            self.plan.check.guard_updates(optimizer)
        if run := current_run.get():
            run.on_build(Built(model, self.plan, optimizer, scheduler, total_steps, steps_per_epoch))
        return optimizer, scheduler

    @contextmanager
    def trial_optimizer(self, model: nn.Module) -> Iterator[Optimizer]:
        """An optimizer with no scheduler and no stages: every group trains at once, at its peak learning rate.

        What the config freezes is frozen, norm statistics included, but only inside the `with` block.
        """
        with without_earlier_stages(model, keep_changes=False), ExitStack() as stack:
            stack.callback(current_run.reset, current_run.set(None))  # a trial is no part of the run
            optimizer = self._build_optimizer(apply_plan(self.plan, model, watch=False), model)
            start_stages(model, optimizer, None, freeze_norm_stats=self.plan.freeze_norm_stats)
            yield optimizer

    def build_scheduler(
        self, optimizer: Optimizer, total_steps: int | None, steps_per_epoch: int | None
    ) -> LRScheduler:
        """The scheduler alone, for looking at its curves. It knows the stages, but never touches the model."""
        return self.options.schedule.scheduler(optimizer, total_steps, steps_per_epoch, self.plan.timed_groups())

    def _build_optimizer(self, groups: list[dict[str, Any]], model: nn.Module) -> Optimizer:
        options = self.options
        return options.optimizer.build(groups, options.clip.build(), options.penalty.build(), model)


def _plan(options: Options, model: nn.Module, example_inputs: Any) -> Plan:
    optimizer = options.optimizer
    with whole_shapes(model):
        planned = options.grouping.plan(model, float(optimizer.lr), float(optimizer.weight_decay), example_inputs)
    for rule in options.grouping.rules.values():
        optimizer.check_rule_options(rule.options)
    notes = optimizer.state_notes(entry for entry in planned.entries if not entry.frozen)
    return replace(planned, uses_muon=optimizer.uses_muon, notes=[*planned.notes, *notes])
