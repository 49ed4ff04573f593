"""Parameter groups: taking them as torch does, and keeping their labels in line with their parameters.

A group's labels are its lists with one item a parameter: names, exemptions from weight decay, and roles.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from hydra_optim.errors import ConfigError
from hydra_optim.parameter_group import ParameterGroup, rule_options_of

Group = dict[str, Any]

PER_PARAMETER_KEYS = ("param_names", "param_exempt", "param_roles")

_UNNAMED = "unnamed."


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
    group = ParameterGroup(given, rule_options_of(given))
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


def zero_gradients(groups: list[Group]) -> None:
    for param in parameters_in(groups):
        if param.grad is not None:
            param.grad.zero_()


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
    group = dict(_as_group(given))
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


def _stand_in_names(groups: list[Group]) -> Any:
    """Names for parameters that come without one. They are told apart by the order in which they came."""
    taken = {name for group in groups for name in group.get("param_names", ())}
    candidates = (f"{_UNNAMED}{number}" for number in itertools.count())
    return (name for name in candidates if name not in taken)


class Labels:
    """Remembers each parameter's name, exemption and role, for when a user edits a group's `params` list."""

    def __init__(self) -> None:
        self._known: dict[str, dict[Tensor, Any]] = {key: {} for key in PER_PARAMETER_KEYS}

    def align(self, groups: list[Group]) -> None:
        """Make each per-parameter list follow its group's `params`."""
        new_names = _stand_in_names(groups)
        taken_names = set(self._known["param_names"].values())
        for group in groups:
            params, has_shifted = group["params"], self._has_shifted(group, taken_names)
            for key, known in self._known.items():
                if key not in group:
                    continue
                if has_shifted or len(group[key]) != len(params):
                    fresh = new_names if key == "param_names" else itertools.repeat(_label_for_new(group, key))
                    group[key] = [known[param] if param in known else next(fresh) for param in params]
                known.update(zip(params, group[key], strict=True))

    def _has_shifted(self, group: Group, taken_names: set[str]) -> bool:
        """Whether a parameter stands at another's name. One that has replaced another in place inherits its labels."""
        known = self._known["param_names"]
        named = zip(group["params"], group.get("param_names", ()), strict=False)
        return any(known.get(param, name) != name and name in taken_names for param, name in named)


def _label_for_new(group: Group, key: str) -> Any:
    if key == "param_roles":
        return "hidden"
    return bool(group[key]) and all(group[key])  # it is exempt in a group whose members all are
