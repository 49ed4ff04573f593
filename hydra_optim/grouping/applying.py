"""Carrying a plan out on a model: freezing, the parameter groups for an optimizer, and the first pass's check."""

from typing import Any

from torch import nn

from hydra_optim.errors import ConfigError, some
from hydra_optim.grouping.freezing import freeze
from hydra_optim.grouping.plan import Plan
from hydra_optim.grouping.verifying import verify_on_first_pass
from hydra_optim.parameter_group import ParameterGroup
from hydra_optim.structure.tree import Tree


def freeze_planned(plan: Plan) -> None:
    freeze(plan.tree, (entry.named for entry in plan.entries if entry.frozen))


def apply_plan(plan: Plan, model: nn.Module, *, watch: bool = True) -> list[dict[str, Any]]:
    """Freeze what the plan freezes, and give its groups as torch takes them.

    `model` may have been wrapped since it was planned. With `watch`, its first pass will check the plan.
    """
    _follow_replaced_parameters(plan, model)
    freeze_planned(plan)
    if watch:
        verify_on_first_pass(plan, model)
    groups: list[dict[str, Any]] = []
    for name, entries in plan.groups.items():
        first = entries[0]
        keys = {
            "name": name,
            "params": [entry.parameter for entry in entries],
            "param_names": [entry.name for entry in entries],
            "lr": first.lr,
            "weight_decay": first.weight_decay,
            # These two have an item for each parameter, so that a difference in them never splits a group.
            "param_exempt": [entry.exempt for entry in entries],
            "param_roles": [entry.role for entry in entries],
        }
        if first.options and not plan.users_own:
            # torch ignores the keys that it doesn't know, so our optimizers check those that rules set.
            keys["rule_options"] = list(first.options)
        groups.append({**keys, **first.options} if plan.users_own else ParameterGroup(keys, first.options))
    return groups


def _follow_replaced_parameters(plan: Plan, model: nn.Module) -> None:
    """Point the plan at the model's current parameters. FSDP2 replaces each with its shard, under the same name."""
    planned = plan.tree.parameters
    if {id(parameter.value) for parameter in planned} == set(map(id, model.parameters())):
        return
    current = {parameter.name: parameter.value for parameter in Tree(model).parameters}
    if changed := current.keys() ^ {parameter.name for parameter in planned}:
        raise ConfigError(f"The model gained or lost {some(sorted(changed))} after it was frozen. Freeze it last.")
    for parameter in planned:
        parameter.value = current[parameter.name]
