"""Parameter groups: taking them as torch does, and keeping their labels in line with their parameters.

A group's labels are its lists with one item a parameter: names, exemptions from weight decay, and roles.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from hydra_optim.errors import ConfigError
from hydra_optim.upgrades.old_classes import old_classes_in

__getattr__ = old_classes_in(__name__)

Group = dict[str, Any]
ParameterLabels = dict[Tensor, dict[str, Any]]  # each parameter's items of the `PER_PARAMETER_KEYS`

PER_PARAMETER_KEYS = ("param_names", "param_exempt", "param_roles")
RULE_OPTIONS = "rule_options"  # the names of the group's keys that rules set; gone once they are checked
NOTE = "hydra_optim"  # in a saved group: see `state_dict.py`
# The keys of a group that say what it holds, or how it is computed. All others are its settings.
NOT_SETTINGS = {"params", "name", *PER_PARAMETER_KEYS, NOTE, "fused", "foreach", "capturable", "differentiable"}

UNNAMED = "unnamed."


def as_groups(params: Iterable[Any]) -> list[Group]:
    """Whatever torch takes as `params`, as fresh groups."""
    if isinstance(params, Tensor | torch.nn.Module | set):
        raise ConfigError(f"params must be parameters in order, or groups, not a {type(params).__name__}.")
    items = list(params)
    if not items:
        raise ConfigError("The optimizer got no parameters.")
    groups = items if isinstance(items[0], dict) else [{"params": items}]
    return [_as_group(group) for group in groups]


def _as_group(given: Group) -> Group:
    group = dict(given)
    params = group["params"]
    if isinstance(params, set):
        raise ConfigError("A group's params must be in order, not a set.")
    params = [params] if isinstance(params, Tensor) else list(params)
    if params and isinstance(params[0], tuple):
        group["param_names"] = [name for name, _ in params]
        params = [param for _, param in params]
    group["params"] = params
    return group


def check_labels(groups: list[Group]) -> None:
    for group, key in itertools.product(groups, PER_PARAMETER_KEYS):
        if key in group and len(group[key]) != len(group["params"]):
            raise ConfigError(
                f"A group has {len(group['params'])} params but {len(group[key])} {key}. If ZeroRedundancyOptimizer "
                "has split it, give that one of torch's optimizers as its optimizer_class."
            )


def parameters_in(groups: list[Group]) -> list[Tensor]:
    return [param for group in groups for param in group["params"]]


def roles_in(group: Group) -> list[str | None]:
    """Each parameter's role, which a group from a grouping has."""
    return group.get("param_roles") or [None] * len(group["params"])


def zero_gradients(groups: list[Group]) -> None:
    for param in parameters_in(groups):
        if param.grad is not None:
            param.grad.zero_()


def update_settings(group: Group, settings: Group) -> None:
    """Update in place, since callers may hold the group, or the tensor that is its learning rate."""
    own_lr = group["lr"]
    lr = float({**group, **settings}["lr"])
    group.update(settings, lr=own_lr.fill_(lr) if isinstance(own_lr, Tensor) else lr)


def has_learning_rates_on_device(groups: list[Group]) -> bool:
    """Whether each group's `lr` is a tensor that a scheduler fills, and a replayed CUDA graph reads."""
    return all(isinstance(group["lr"], Tensor) and not group["lr"].is_cpu for group in groups)


def names_in(groups: list[Group]) -> list[str]:
    """Each parameter's name for messages: its own, or else its position."""
    if all("param_names" in group for group in groups):
        return [name for group in groups for name in group["param_names"]]
    return [f"parameter {position}" for position in range(len(parameters_in(groups)))]


def construct_in_linear_time(make: Callable[[list[Group]], torch.optim.Optimizer], groups: list[Group]) -> Any:
    """`make(groups)`, for a constructor that does no more with groups than add them.

    torch compares each new group with all earlier ones, so here each is added to an empty optimizer.
    """
    params = parameters_in(groups)
    shares_parameters = len(set(params)) != len(params)
    partly_named = len({"param_names" in group for group in groups}) > 1
    if shares_parameters or partly_named:
        return make(groups)  # for torch's own message
    optimizer = make(groups[:1])
    added = optimizer.param_groups
    for group in groups[1:]:
        optimizer.param_groups = []
        optimizer.add_param_group(group)
        added.extend(optimizer.param_groups)
    optimizer.param_groups = added
    return optimizer


def as_added_group(given: Group, groups: list[Group]) -> Group:
    """The argument of `add_param_group`, labelled as the optimizer's `groups` are."""
    group = _as_group(given)
    for source in groups:
        _drop_copied_labels(group, source)
    if "param_names" not in groups[0]:
        group.pop("param_names", None)  # torch wants all groups named, or none
    elif "param_names" not in group:
        names = _stand_in_names(groups)
        group["param_names"] = [next(names) for _ in group["params"]]
    if "name" in groups[0]:
        group.setdefault("name", f"added_{len(groups)}")
    return group


def _drop_copied_labels(group: Group, source: Group) -> None:
    """`{**source, "params": new}` carries labels that describe the parameters of `source`."""
    copied = [key for key in PER_PARAMETER_KEYS if key in group and group[key] is source.get(key)]
    if not copied:
        return
    for key in copied:
        del group[key]
    if group.get("name") == source.get("name"):
        group.pop("name", None)
    for key in [key for key in group if f"initial_{key}" in group]:
        if group[key] != source[key]:  # a scheduler would overwrite the new value from the copied base value
            del group[f"initial_{key}"]


def _stand_in_names(groups: list[Group]) -> Iterator[str]:
    """Names for parameters that come without one. They are told apart by the order in which they came."""
    taken = {name for group in groups for name in group.get("param_names", ())}
    candidates = (f"{UNNAMED}{number}" for number in itertools.count())
    return (name for name in candidates if name not in taken)


def update_labels(labels: ParameterLabels, groups: list[Group]) -> None:
    """Learn each parameter's labels from its group. If the user has edited the group's `params`, its lists follow."""
    taken_names = {known.get("param_names") for known in labels.values()}
    new_names = _stand_in_names(groups)
    for group in groups:
        params, keys = group["params"], [key for key in PER_PARAMETER_KEYS if key in group]
        if any(len(group[key]) != len(params) for key in keys) or _has_shifted(group, labels, taken_names):
            # A newcomer is exempt in a group whose members all are.
            is_exempt = bool(group.get("param_exempt")) and all(group["param_exempt"])
            for param in params:
                known = labels.setdefault(param, {})
                known.setdefault("param_exempt", is_exempt)
                known.setdefault("param_roles", None)
                if "param_names" in keys and "param_names" not in known:
                    known["param_names"] = next(new_names)
            group.update({key: [labels[param][key] for param in params] for key in keys})
        for index, param in enumerate(params):
            labels.setdefault(param, {}).update({key: group[key][index] for key in keys})


def _has_shifted(group: Group, labels: ParameterLabels, taken_names: set[Any]) -> bool:
    """Whether a parameter stands at another's name. One that has replaced another in place inherits its labels."""
    named = zip(group["params"], group.get("param_names", ()), strict=False)
    names = ((labels.get(param, {}).get("param_names", name), name) for param, name in named)
    return any(own != name and name in taken_names for own, name in names)
