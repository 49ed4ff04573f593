"""From a config to objects: the one place that joins the five config groups."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from hydra_optim import registration  # noqa: F401  (declares every option)
from hydra_optim.batch_scaling import scale_to_batch
from hydra_optim.config import checks
from hydra_optim.config.nodes import ConfigGroups, Node
from hydra_optim.config.unused_recipe import warn_if_recipe_is_unused
from hydra_optim.errors import ConfigError, warn
from hydra_optim.grouping.applying import apply_plan, freeze_planned
from hydra_optim.grouping.foreign import plan_from_groups
from hydra_optim.grouping.plan import Plan
from hydra_optim.grouping.planning import make_plan
from hydra_optim.optimizers import foreign
from hydra_optim.optimizers.optimizer import Optimizer
from hydra_optim.schedules.clock import Clock
from hydra_optim.schedules.scheduler import Scheduler
from hydra_optim.stages.norm_stats import NormStats
from hydra_optim.stages.pausing import without_earlier_stages
from hydra_optim.stages.resolving import stages_of
from hydra_optim.stages.switching import StageSwitch, ddp_allows_unused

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
    builder = Builder(ConfigGroups.read(cfg), model, example_inputs, batch_size)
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
    return Builder(ConfigGroups.read(cfg), model, example_inputs, batch_size).plan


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
        freeze_planned(_plan_model(ConfigGroups.read(cfg), model, example_inputs))


# Each is called as `listener(builder, optimizer, scheduler, total_steps, steps_per_epoch)` after every build. This
# is how a run learns of the plan of an app whose framework builds the optimizer.
build_listeners: list[Callable[..., None]] = []


class Builder:
    """The steps of `build`, for callers that plan a model once, then freeze it, wrap it and build."""

    def __init__(self, groups: ConfigGroups, model: nn.Module, example_inputs: Any, batch_size: int | None):
        self.groups, scaling_note = scale_to_batch(groups, batch_size)
        self._model = model
        with without_earlier_stages(model, keep_changes=False):  # a user's own grouping may freeze, too
            self.plan = _plan_model(self.groups, model, example_inputs)
        if scaling_note:
            self.plan.notes.append(scaling_note)

    def freeze(self) -> None:
        """Freeze what never trains. Parameters that start late keep `requires_grad`, for DDP and FSDP2 to see."""
        with without_earlier_stages(self._model, keep_changes=True):
            freeze_planned(self.plan)

    def build(
        self, model: nn.Module, total_steps: int | None, steps_per_epoch: int | None
    ) -> tuple[Optimizer, LRScheduler]:
        """`model` is the one that was planned. DDP or FSDP2 may have wrapped it since."""
        warn_if_recipe_is_unused()
        with without_earlier_stages(model, keep_changes=True) as resumed:
            if resumed and ddp_allows_unused(model) is False:
                raise ConfigError(
                    "DDP wrapped this model while the stages of an earlier build had paused part of it, so it would "
                    "never average those gradients. Call hydra_optim.freeze(cfg, model) before wrapping the model."
                )
            optimizer = _build_optimizer(self.groups, apply_plan(self.plan, model), model)
            scheduler = self.build_scheduler(optimizer, total_steps, steps_per_epoch)
            self._start_stages(model, optimizer, scheduler)
        for listener in build_listeners:
            listener(self, optimizer, scheduler, total_steps, steps_per_epoch)
        return optimizer, scheduler

    @contextmanager
    def trial_optimizer(self, model: nn.Module) -> Iterator[Optimizer]:
        """An optimizer with no scheduler and no stages: every group trains at once, at its peak learning rate.

        What the config freezes is frozen, norm statistics included, but only inside the `with` block.
        """
        with without_earlier_stages(model, keep_changes=False):
            optimizer = _build_optimizer(self.groups, apply_plan(self.plan, model, watch=False), model)
            if self.plan.freeze_norm_stats:
                NormStats(model, optimizer).switch(0)
            yield optimizer

    def build_scheduler(
        self, optimizer: torch.optim.Optimizer, total_steps: int | None, steps_per_epoch: int | None
    ) -> LRScheduler:
        """The scheduler alone, for looking at its curves. It knows the stages, but never touches the model."""
        node = self.groups.schedule
        if node.settings is not None:
            clock = Clock(total_steps, steps_per_epoch)
            stages = stages_of(self.plan, optimizer, clock)
            return node.settings.scheduler_class()(optimizer, node.settings, clock, stages)
        if self.plan.has_stages:
            raise ConfigError(
                "The grouping has stages (start, stop, warmup or unfreeze_every), which only our schedules carry out, "
                f"and schedule._target_ is {node.config['_target_']}. Choose one of ours, such as schedule=cosine."
            )
        return _build_users_scheduler(node, optimizer, total_steps, steps_per_epoch)

    def _start_stages(self, model: nn.Module, optimizer: Optimizer, scheduler: LRScheduler) -> None:
        stages = scheduler.stages if isinstance(scheduler, Scheduler) else []
        norm_stats = NormStats(model, optimizer, stages) if self.plan.freeze_norm_stats else None
        if isinstance(scheduler, Scheduler) and scheduler.has_stages:
            scheduler.drive(StageSwitch(model, optimizer, stages, norm_stats))
        elif norm_stats:
            norm_stats.switch(0)


def _plan_model(groups: ConfigGroups, model: nn.Module, example_inputs: Any) -> Plan:
    optimizer, grouping = groups.optimizer, groups.grouping
    lr, weight_decay = _base_value(optimizer, "lr"), _base_value(optimizer, "weight_decay")
    if grouping.settings is None:
        parameter_groups = grouping.instantiate()(model, lr=lr, weight_decay=weight_decay)
        planned = plan_from_groups(model, parameter_groups, lr, weight_decay, example_inputs)
    else:
        planned = make_plan(grouping.settings, model, lr, weight_decay, example_inputs)
    if optimizer.settings is not None:
        planned.uses_muon = optimizer.settings.uses_muon
        if grouping.settings is not None:
            for rule in grouping.settings.rules.values():
                optimizer.settings.check_rule_options(rule.options)
    return planned


def _base_value(optimizer: Node, key: str) -> float:
    """`lr` or `weight_decay`: from our option, from a user's node, or the default of its target."""
    if optimizer.settings is not None:
        return float(getattr(optimizer.settings, key))
    if key in optimizer.keys:
        value = optimizer.keys[key]
        error_start = f"optimizer.{key}={value}"
    elif key in optimizer.parameters:
        value = optimizer.parameters[key].default
        error_start = f"optimizer.{key} is needed, and"
    elif key == "lr":
        raise ConfigError("optimizer.lr is needed, since the target has no default for it.")
    else:
        return 0.0
    try:
        return float(checks.NON_NEGATIVE(value))
    except checks.Invalid as problem:
        raise ConfigError(f"{error_start} {problem}") from None


def _build_optimizer(groups: ConfigGroups, parameter_groups: list[dict[str, Any]], model: nn.Module) -> Optimizer:
    node = groups.optimizer
    clip, penalty = _build_gradient_transform(groups.clip), _build_gradient_transform(groups.penalty)
    if node.settings is not None:
        with node.reporting_bad_keys():
            return node.settings.build(parameter_groups, clip, penalty, model)

    # Keys such as `master_weights` are for our step, unless the target has an argument of that name.
    unknown_to_target = node.keys.keys() - node.parameters.keys()
    step_keys = {key: node.keys[key] for key in foreign.STEP_KEYS if key in unknown_to_target}
    base_values = {key: _base_value(node, key) for key in ("lr", "weight_decay") if key in node.keys}
    make = functools.partial(node.without(*step_keys).instantiate(), **base_values)
    with node.reporting_bad_keys():
        optimizer = foreign.wrap(node.target, make, step_keys, parameter_groups, clip, penalty, model)
    is_decay_known = "weight_decay" in node.keys or "weight_decay" in node.parameters
    if not is_decay_known and (hidden_decay := optimizer.defaults.get("weight_decay")):
        warn(
            f"{node.config['_target_']} has a weight decay of {hidden_decay} that its signature doesn't show, so the "
            "grouping has used 0 in its place. Set optimizer.weight_decay to the value that you mean."
        )
    return optimizer


def _build_gradient_transform(node: Node) -> Any:
    return node.instantiate() if node.settings is None else node.settings.build()


def _build_users_scheduler(
    node: Node, optimizer: torch.optim.Optimizer, total_steps: int | None, steps_per_epoch: int | None
) -> LRScheduler:
    make = node.instantiate()
    lengths = node.arguments_for(make, {"total_steps": total_steps, "steps_per_epoch": steps_per_epoch})
    planned_lrs = {float(group["lr"]) for group in optimizer.param_groups}
    with node.reporting_bad_keys():
        scheduler = make(optimizer=optimizer, **lengths)
    if not isinstance(scheduler, LRScheduler):
        raise ConfigError(f"schedule._target_ gave a {type(scheduler).__name__}, not a torch LRScheduler.")
    base_lrs = {(float(group.get("initial_lr", group["lr"])), group.get("max_lr")) for group in optimizer.param_groups}
    if len(planned_lrs) > 1 and len(base_lrs) == 1:
        warn(
            f"{node.config['_target_']} gives every parameter group the same learning rate, which undoes the "
            "grouping's. Give it one value for each group, or use schedule=one_cycle or schedule=cyclic."
        )
    return scheduler
