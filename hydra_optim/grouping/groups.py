"""Carrying a plan out on a model: freezing, and the parameter groups for an optimizer."""

from typing import Any

from torch import nn

from hydra_optim.errors import ConfigError, some
from hydra_optim.grouping.exemptions import remember_marks
from hydra_optim.grouping.plan import Plan, PlanEntry
from hydra_optim.structure.first_pass import stop_watching


def freeze_planned(plan: Plan) -> None:
    """Prepare the model for DDP or FSDP2: freeze what the plan freezes, and note what sharding would drop."""
    _freeze(plan)
    remember_marks(plan.tree)


def apply_plan(plan: Plan, model: nn.Module, *, watch: bool = True) -> list[dict[str, Any]]:
    """Freeze what the plan freezes, and give its groups as torch takes them.

    `model` may have been wrapped since it was planned. With `watch`, its first pass will check the plan.
    """
    plan.tree.follow(model)
    _freeze(plan)
    stop_watching(model)
    if watch:
        plan.check.watch_first_pass(model)
    return [_group(name, entries) for name, entries in plan.groups.items()]


def _freeze(plan: Plan) -> None:
    """Switch off gradients. If DDP or FSDP2 already tracks such a parameter, raise and change nothing."""
    tree = plan.tree
    pending = {entry.named for entry in plan.entries if entry.frozen and entry.parameter.requires_grad}
    for part, wrapper in tree.parallel:
        if late := [location.name for location in tree.under(part) if location.parameter in pending]:
            raise ConfigError(
                f"The grouping freezes {some(late)}, but {wrapper} already expects their gradients. "
                "Call hydra_optim.freeze(cfg, model) before wrapping the model."
            )
    for parameter in pending:
        parameter.value.requires_grad_(False)
        parameter.value.grad = None


def _group(name: str, entries: list[PlanEntry]) -> dict[str, Any]:
    first = entries[0]
    group = {
        "name": name,
        "params": [entry.parameter for entry in entries],
        "param_names": [entry.name for entry in entries],
        "lr": first.lr,
        "weight_decay": first.weight_decay,
        # These two have an item for each parameter, so that a difference in them never splits a group.
        "param_exempt": [entry.exempt for entry in entries],
        "param_roles": [entry.role for entry in entries],
        **first.options,
    }
    if first.options and first.rules:
        # torch ignores the keys that it doesn't know, so our optimizers check those that rules set.
        group["rule_options"] = list(first.options)
    return group
