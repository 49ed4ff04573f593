"""Groups from a user's own grouping: checked, named, and read as a plan."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from hydra_optim.errors import ConfigError, some
from hydra_optim.grouping.plan import Entry, Plan
from hydra_optim.structure.roles import find_roles
from hydra_optim.structure.tree import NamedTensor, Tree

_READ = {"params", "param_names", "param_exempt", "param_roles", "name", "lr", "lr_scale", "weight_decay"}


def plan_from_groups(
    model: nn.Module, groups: Iterable[Any], lr: float, weight_decay: float, example_inputs: Any = None
) -> Plan:
    """Keeps the user's groups as they are, in their order."""
    tree = Tree(model)
    known = {id(tensor.parameter): tensor for tensor in tree.tensors}
    roles = find_roles(tree)
    groups = list(groups)
    if groups and not isinstance(groups[0], dict):
        groups = [{"params": groups}]

    entries: dict[NamedTensor, Entry] = {}
    named: dict[str, list[Entry]] = {}
    for at, group in enumerate(groups):
        name = str(group.get("name", f"group_{at}"))
        name = f"{name}_{at}" if name in named else name
        rate = float(group.get("lr", lr)) * group.get("lr_scale", 1)
        decay = group.get("weight_decay", weight_decay)
        params = [group["params"]] if isinstance(group["params"], torch.Tensor) else group["params"]
        for item in params:
            tensor = known.get(id(item[1] if isinstance(item, tuple) else item))
            if tensor is None or tensor in entries:
                problem = f"{tensor.name} a second time" if tensor else "a tensor that isn't the model's"
                raise ConfigError(f"grouping._target_ gave group {name} {problem}.")
            if tensor.parameter.requires_grad:
                entry = entries[tensor] = Entry(tensor, rate, decay, name, at, None, roles[tensor])
                entry.exempt = decay == 0 and weight_decay != 0
                entry.options = {key: value for key, value in group.items() if key not in _READ}
                entry.reasons.append("set by your own grouping")
                named.setdefault(name, []).append(entry)

    if missed := [t.name for t in tree.tensors if t.parameter.requires_grad and t not in entries]:
        raise ConfigError(f"grouping._target_ left out {some(missed)}. Put them in a group, or freeze them.")
    if not entries:
        raise ConfigError("Every tensor is frozen, so nothing would train. Unfreeze part of the model.")
    frozen = "requires_grad is false"
    listed = [entries.get(t) or Entry(t, 0, 0, "", 0, None, roles[t], frozen) for t in tree.tensors]
    return Plan(tree, listed, named, lr, weight_decay, users_own=True)
