"""From a config to objects: the one place that joins the five groups."""

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from omegaconf import DictConfig
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from hydra_optim.config import checks
from hydra_optim.config.nodes import Node, read_groups
from hydra_optim.config.schemas.optimizer import group_options
from hydra_optim.errors import ConfigError, some
from hydra_optim.grouping.decide import decide
from hydra_optim.grouping.foreign import ForeignPlan
from hydra_optim.grouping.plan import Plan
from hydra_optim.optimizers.optimizer import Optimizer

Config = DictConfig | Mapping[str, Any]


def build(
    cfg: Config, model: nn.Module, *, total_steps: int | None = None, steps_per_epoch: int | None = None
) -> tuple[Optimizer, LRScheduler]:
    """Make the optimizer and the scheduler that `cfg` describes, and freeze what it freezes.

    `total_steps` and `steps_per_epoch` count optimizer updates, and are needed only where the schedule needs
    them. A wrong config raises `ConfigError`, and leaves the model as it was.

    >>> import hydra_optim
    >>> cfg = hydra_optim.compose(["optimizer=sgd", "schedule=linear"])
    >>> optimizer, scheduler = build(cfg, nn.Linear(4, 2), total_steps=10)
    >>> optimizer.step(); scheduler.step(); round(scheduler.get_last_lr()[0], 6)
    0.09
    """
    nodes = read_groups(cfg)
    trainable = [p for p in model.parameters() if p.requires_grad] if isinstance(model, nn.Module) else []
    try:
        optimizer = _optimizer(nodes, _plan(nodes, model)._carry_out())
        scheduler = _scheduler(nodes["schedule"], optimizer, total_steps, steps_per_epoch)
    except Exception:
        for parameter in trainable:
            parameter.requires_grad = True
        raise
    optimizer.register_step_post_hook(_StillTheModels(model))
    return optimizer, scheduler


def plan(cfg: Config, model: nn.Module) -> Plan:
    """What `build` would give each tensor, and why. This builds no optimizer and changes nothing."""
    nodes = read_groups(cfg)
    if nodes["grouping"].settings is not None:
        return _plan(nodes, model)
    before = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        return _plan(nodes, model)
    finally:  # a user's own grouping may freeze
        for parameter, requires_grad in before:
            parameter.requires_grad_(requires_grad)


def freeze(cfg: Config, model: nn.Module) -> None:
    """Freeze what `build` would. Call this before DDP or FSDP wraps the model, and `build` afterwards."""
    _plan(read_groups(cfg), model)._freeze()


def _plan(nodes: dict[str, Node], model: nn.Module) -> Plan:
    optimizer, grouping = nodes["optimizer"], nodes["grouping"]
    lr, weight_decay = _base_value(optimizer, "lr"), _base_value(optimizer, "weight_decay")
    if grouping.settings is None:
        groups = grouping.instantiate()(model, lr=lr, weight_decay=weight_decay)
        return ForeignPlan(model, groups, lr, weight_decay)
    for rule in grouping.settings.rules.values() if optimizer.settings else ():
        group_options(optimizer.settings, rule.options)
    return decide(grouping.settings, grouping.target.rates, model, lr, weight_decay)  # type: ignore[attr-defined]


def _base_value(optimizer: Node, key: str) -> float:
    """`lr` or `weight_decay`: from our schema, from a user's node, or the default of its target."""
    if optimizer.settings is not None:
        return float(getattr(optimizer.settings, key))
    parameter = optimizer.parameters.get(key)
    default = parameter.default if parameter else None if key == "lr" else 0.0
    value = optimizer.keys.get(key, default)
    try:
        return float(checks.NON_NEGATIVE(value))
    except checks.Invalid as problem:
        shown = f"={value}" if key in optimizer.keys else " is needed, and"
        raise ConfigError(f"optimizer.{key}{shown} {problem}") from None


def _optimizer(nodes: dict[str, Node], groups: list[dict[str, Any]]) -> Optimizer:
    node = nodes["optimizer"]
    edits = {name: nodes[name].instantiate() for name in ("clip", "penalty")}
    if node.settings is not None:
        with node.blamed():
            return node.instantiate()(params=groups, **edits)

    target = node.target
    step = getattr(target, "step", None)
    if step is torch.optim.LBFGS.step:
        raise ConfigError(f"optimizer._target_={node.config['_target_']} evaluates the loss many times a step.")
    # The step is ours, so `master_weights` is our key, unless the target has one of that name.
    ours = "master_weights" not in node.parameters
    master_weights = node.config.pop("master_weights", True) if ours else False
    numbers = {key: _base_value(node, key) for key in ("lr", "weight_decay") if key in node.keys}
    make = functools.partial(node.instantiate(), **numbers)
    name = getattr(target, "__name__", "your own optimizer").lower()
    with node.blamed():
        return Optimizer(make, groups, name=name, master_weights=master_weights, **edits)


def _scheduler(
    node: Node, optimizer: torch.optim.Optimizer, total_steps: int | None, steps_per_epoch: int | None
) -> LRScheduler:
    lengths = {"total_steps": total_steps, "steps_per_epoch": steps_per_epoch}
    make = node.instantiate()
    if node.settings is None:  # a user's own is given only the lengths that it asks for
        lengths = node.wanted(make, lengths)
    with node.blamed():
        scheduler = make(optimizer=optimizer, **lengths)
    if not isinstance(scheduler, LRScheduler):
        raise ConfigError(f"schedule._target_ gave a {type(scheduler).__name__}, not a torch LRScheduler.")
    return scheduler


class _StillTheModels:
    """Checks at the first step that the model hasn't swapped its tensors, which would then never train."""

    def __init__(self, model: nn.Module):
        self._model: Any = weakref.ref(model)
        self._known = {id(parameter) for parameter in model.parameters()}

    def __call__(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        model = self._model() if self._model else None
        if model is not None:
            held = [p for group in optimizer.param_groups for p in group["params"]]
            current = {id(p): name for name, p in model.named_parameters()}
            if any(id(p) in self._known and id(p) not in current and p.grad is None for p in held):
                new = [name for key, name in current.items() if key not in self._known]
                raise ConfigError(
                    f"The model replaced tensors after build ({some(new) or 'some are gone'}), so the optimizer "
                    "holds the old ones. Build after to_empty, fully_shard, a new head or assign=True."
                )
        self._model = None
