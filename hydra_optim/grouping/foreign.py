"""Groups from a user's own grouping: checked, named, and read as a plan."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from hydra_optim.errors import ConfigError, some
from hydra_optim.grouping.plan import Entry, Plan, unused_name
from hydra_optim.structure.roles import find_roles
from hydra_optim.structure.tracing import trace
from hydra_optim.structure.tree import NamedParameter, Tree

# The keys of a user's group that the plan sets itself. Any other key is handed on to the optimizer.
_PLANNED_KEYS = {"params", "param_names", "param_exempt", "param_roles", "name", "lr", "lr_scale", "weight_decay"}


def plan_from_groups(
    model: nn.Module, groups: Iterable[Any], lr: float, weight_decay: float, example_inputs: Any = None
) -> Plan:
    """A plan that keeps the user's `groups` as they are, in their order."""
    tree = Tree(model)
    traced = trace(tree, example_inputs)
    roles = find_roles(tree, traced.flow)
    by_id = {id(parameter.value): parameter for parameter in tree.parameters}
    groups = list(groups)
    if groups and not isinstance(groups[0], dict):
        groups = [{"params": groups}]

    entries: dict[NamedParameter, Entry] = {}
    by_group: dict[str, list[Entry]] = {}
    for at, group in enumerate(groups):
        name = unused_name(str(group.get("name", f"group_{at}")), by_group, first_suffix=at)
        group_lr = float(group.get("lr", lr)) * group.get("lr_scale", 1)
        decay = group.get("weight_decay", weight_decay)
        for value in _members(group):
            parameter = by_id.get(id(value))
            if parameter is None:
                raise ConfigError(f"grouping._target_ gave group {name} a parameter that isn't the model's.")
            if parameter in entries:
                raise ConfigError(f"grouping._target_ gave group {name} {parameter.name} a second time.")
            if value.requires_grad:
                entry = Entry(parameter, group_lr, decay, place=name, depth=at, level=None, role=roles[parameter])
                entries[parameter] = entry
                entry.exempt = decay == 0 and weight_decay != 0
                entry.options = {key: option for key, option in group.items() if key not in _PLANNED_KEYS}
                entry.reasons.append("set by your own grouping")
                by_group.setdefault(name, []).append(entry)

    left_out = [parameter for parameter in tree.parameters if parameter not in entries]
    if missed := [parameter.name for parameter in left_out if parameter.value.requires_grad]:
        raise ConfigError(f"grouping._target_ left out {some(missed)}. Put them in a group, or freeze them.")
    if not entries:
        raise ConfigError("Every parameter is frozen, so nothing would train. Unfreeze part of the model.")
    for parameter in left_out:
        entry = Entry(parameter, lr=0, weight_decay=0, place="", depth=0, level=None, role=roles[parameter])
        entry.frozen = "requires_grad is false"
        entries[parameter] = entry
    plan = Plan(tree, [entries[parameter] for parameter in tree.parameters], by_group, lr, weight_decay)
    if traced.failure:
        plan.notes.append(traced.failure)
    return plan


def _members(group: dict[str, Any]) -> Iterator[torch.Tensor]:
    """`params` may be one parameter, or several, or pairs of a name and a parameter."""
    items = [group["params"]] if isinstance(group["params"], torch.Tensor) else group["params"]
    for item in items:
        yield item[1] if isinstance(item, tuple) else item
