"""Reading a state dict, and finding each parameter in it: by name, by identity, or else by position."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hydra_optim.errors import ConfigError, require_version, some
from hydra_optim.modules import plain_name, without_wrappers
from hydra_optim.optimizers.algorithms.base import Algorithm
from hydra_optim.optimizers.groups import NOT_SETTINGS, NOTE, Group, names_in, parameters_in
from hydra_optim.optimizers.state import State, is_master_or_average

PLAIN_VERSION = 1
VERSION = 2  # for state that may be in codes, or in another dtype than its weight

_MISSING_IN_OLD_TORCH = {"maximize", "decoupled_weight_decay"}  # a plain checkpoint may lack these settings
_VARIANT_FLAGS = ("decoupled_weight_decay", "amsgrad", "centered")  # another value means another algorithm
_USE_ADOPT = "Load it into the optimizer that it was made with, and pass that to optimizer.adopt(old)."
_SETTING_TOLERANCE = 1e-6  # relative; allows for rounding, as in a learning rate that was an fp32 tensor


@dataclass(eq=False)
class SavedParameter:
    """One parameter of a checkpoint."""

    label: str  # its name, or else its number
    state: State
    group_index: int
    shape: list[int] | None  # a plain optimizer's checkpoint has no shape and no dtype
    dtype: str | None


@dataclass
class SavedGroup:
    keys: Group  # as in the checkpoint's `param_groups`
    configured: Group  # its settings before any scheduler moved them
    params: list[SavedParameter]
    was_saved_by_us: bool  # and not by a plain torch optimizer
    was_added: bool  # by `add_param_group`

    @property
    def has_names(self) -> bool:
        return "param_names" in self.keys or all(isinstance(index, str) for index in self.keys["params"])


Named = list[tuple[str, Tensor]]
Pairs = dict[Tensor, SavedParameter]  # each of the optimizer's parameters that the checkpoint has


def labels_of(group: Group) -> list[str]:
    """Names where a saved group has them, or else numbers."""
    params = group["params"]
    if params and isinstance(params[0], str):  # `torch.distributed.checkpoint` puts names here
        return list(params)
    return [str(label) for label in group.get("param_names") or params]


def unique_names(names: Iterable[str]) -> list[str]:
    """Tell repeated names apart by their order. Two modules in one optimizer may each have a `weight`."""
    seen: Counter[str] = Counter()
    unique = []
    for name in names:
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    return unique


def settings_of(group: Group) -> Group:
    """A group's settings, as JSON's types."""

    def as_json(value: Any) -> Any:
        return value.tolist() if isinstance(value, Tensor) else str(value)

    settings = {key: value for key, value in group.items() if key not in NOT_SETTINGS}
    return dict(json.loads(json.dumps(settings, default=as_json)))


def read(state_dict: dict[str, Any], name: str, algorithm: Algorithm) -> list[SavedGroup]:
    """The checkpoint's groups, if it is state that the algorithm called `name` can go on from."""
    if not {"state", "param_groups"} <= state_dict.keys():
        raise ConfigError(f"This is no optimizer's state: its keys are {some(state_dict)}.")
    groups = [_read_group(index, state_dict, name) for index in range(len(state_dict["param_groups"]))]
    for group in groups:
        if not group.was_saved_by_us and (other := _describe_other_algorithm(group, algorithm)):
            raise _other_algorithm_error(other, name)
    return groups


def _read_group(group_index: int, state_dict: dict[str, Any], name: str) -> SavedGroup:
    group = state_dict["param_groups"][group_index]
    if NOTE in group:
        note = json.loads(group[NOTE])
        require_version("The optimizer's state", note["version"], VERSION)
        if note["algorithm"] != name:
            raise _other_algorithm_error(note["algorithm"], name)
        configured, tensors = note["config"], note["tensors"]
        if note["version"] > PLAIN_VERSION:  # the weight's dtype says nothing of the state's
            tensors = {label: {"shape": described["shape"]} for label, described in tensors.items()}
        was_added = note.get("added", str(group.get("name")).startswith("added_"))
    else:
        # A plain optimizer has no record of its config. Schedulers keep the values that they move under `initial_`.
        initial = {key: group.get(f"initial_{key}", value) for key, value in group.items()}
        configured = settings_of({**initial, "lr": initial["lr"] * group.get("lr_scale", 1)})
        tensors, was_added = {}, False

    params, labels = [], labels_of(group)
    for index, label, unique_label in zip(group["params"], labels, unique_names(labels), strict=True):
        # When it unflattens, `torch.distributed.checkpoint` gives an empty dict for a key that wasn't saved.
        items = state_dict["state"].get(index, {}).items()
        state = {key: value for key, value in items if not (isinstance(value, dict) and not value)}
        described = tensors.get(unique_label, {})
        params.append(SavedParameter(label, state, group_index, described.get("shape"), described.get("dtype")))
    return SavedGroup(group, configured, params, was_saved_by_us=NOTE in group, was_added=was_added)


def _describe_other_algorithm(group: SavedGroup, algorithm: Algorithm) -> str | None:
    """A plain torch optimizer's state is known only by its keys. Returns None if they are this algorithm's."""
    keys, defaults = group.keys, algorithm.defaults
    if missing := defaults.keys() - NOT_SETTINGS - _MISSING_IN_OLD_TORCH - keys.keys():
        return f"an optimizer without {some(sorted(missing))}"
    for flag in _VARIANT_FLAGS:
        if flag in keys and keys[flag] != defaults.get(flag, False):
            return f"an optimizer with {flag}={keys[flag]}"

    needed = set(algorithm.state_keys(keys))
    for saved in group.params:
        found = {key for key in saved.state if not is_master_or_average(key)}
        if algorithm.all_state_keys is not None and (unknown := found - set(algorithm.all_state_keys)):
            return f"an optimizer that keeps {some(sorted(unknown))}"
        kept_in_group = {"step"} & keys.keys()  # timm's and apex's LAMB count steps by group
        was_updated = bool(found - {"step"})
        if was_updated and (missing := needed - found - kept_in_group):
            return f"an optimizer that keeps no {some(sorted(missing))}"
    return None


def _other_algorithm_error(other: str, name: str) -> ConfigError:
    return ConfigError(
        f"The checkpoint holds the state of {other}, and the config has {name}. One algorithm can't go on "
        "from another's state: choose the same one, or load the model's weights alone."
    )


def match(groups: list[Group], configured: list[Group], saved_groups: list[SavedGroup]) -> Pairs:
    """By name if both sides have names, and otherwise by position."""
    if _both_have_names(groups, saved_groups):
        return _match_by_name(groups, saved_groups)
    sizes, saved_sizes = [len(group["params"]) for group in groups], [len(group.params) for group in saved_groups]
    if sizes != saved_sizes:
        raise ConfigError(
            f"Without parameter names on both sides the groups must line up, but the checkpoint's have "
            f"{saved_sizes} parameters and the optimizer's {sizes}. {_USE_ADOPT}"
        )
    _check_groups_of_equal_shapes(groups, configured, saved_groups)
    return dict(zip(parameters_in(groups), _all_saved(saved_groups), strict=True))


def match_partitions(groups: list[Group], saved_groups: list[SavedGroup]) -> Pairs:
    """By position, as DeepSpeed loads the weights of the same partitions."""
    sizes, saved_sizes = [len(group["params"]) for group in groups], [len(group.params) for group in saved_groups]
    names = [(group.get("name"), saved.keys.get("name")) for group, saved in zip(groups, saved_groups, strict=False)]
    if sizes != saved_sizes or any(ours and theirs and ours != theirs for ours, theirs in names):
        raise ConfigError(
            "ZeRO's checkpoint has flat partitions of other parameter groups, which can't be divided anew. Use the "
            "grouping that it was saved with, or load the weights alone."
        )
    return dict(zip(parameters_in(groups), _all_saved(saved_groups), strict=True))


def match_live(groups: list[Group], old_groups: list[Group], saved_groups: list[SavedGroup]) -> Pairs:
    """For an optimizer that still holds its parameters: by identity, or by name if they are another model's."""
    by_identity = dict(zip(parameters_in(old_groups), _all_saved(saved_groups), strict=True))
    if pairs := {param: by_identity[param] for param in parameters_in(groups) if param in by_identity}:
        return pairs
    if _both_have_names(groups, saved_groups):
        return _match_by_name(groups, saved_groups)
    raise ConfigError(
        "The old optimizer holds none of this one's parameters, and there are no names to go by. "
        "Build both on the same model."
    )


def _all_saved(saved_groups: list[SavedGroup]) -> list[SavedParameter]:
    return [saved for group in saved_groups for saved in group.params]


def _both_have_names(groups: list[Group], saved_groups: list[SavedGroup]) -> bool:
    return all("param_names" in group for group in groups) and all(group.has_names for group in saved_groups)


def _match_by_name(groups: list[Group], saved_groups: list[SavedGroup]) -> Pairs:
    names = [without_wrappers(name) for name in names_in(groups)]
    saved_names = [without_wrappers(saved.label) for saved in _all_saved(saved_groups)]
    if set(names).isdisjoint(saved_names):  # torch's own `named_parameters` under DDP
        names = [name.removeprefix("module.") for name in names]
        saved_names = [name.removeprefix("module.") for name in saved_names]
    params = dict(zip(unique_names(names), parameters_in(groups), strict=True))
    saved = dict(zip(unique_names(saved_names), _all_saved(saved_groups), strict=True))

    pairs = {params.pop(name): saved.pop(name) for name in list(params) if name in saved}
    # Pruning and parametrizations rename a parameter.
    renamed_params, renamed_saved = _by_plain_name(params), _by_plain_name(saved)
    pairs.update({param: renamed_saved[name] for name, param in renamed_params.items() if name in renamed_saved})
    if not pairs:
        raise ConfigError(
            f"The checkpoint has state for {some(saved_names, 2)}, and the optimizer has {some(names, 2)}. "
            "No name is in both: it seems to be another model's."
        )
    return pairs


def _by_plain_name(items: dict[str, Any]) -> dict[str, Any]:
    """Those of the items whose plain name is unique."""
    counts = Counter(map(plain_name, items))
    return {plain_name(name): item for name, item in items.items() if counts[plain_name(name)] == 1}


def _check_groups_of_equal_shapes(groups: list[Group], configured: list[Group], saved: list[SavedGroup]) -> None:
    """When matching by position, groups of equal shapes could take each other's state without any error.

    Only their settings can tell them apart. Raise unless those agree with the order.
    """
    indices_by_shapes = defaultdict(list)
    for index, group in enumerate(groups):
        if group["params"]:
            indices_by_shapes[tuple(param.shape for param in group["params"])].append(index)
    # Without names on either side, our own checkpoint has the order that the user's code gives the groups.
    is_ours_without_names = all(group.was_saved_by_us and not group.has_names for group in saved)
    has_our_order = is_ours_without_names and "param_names" not in groups[0]

    for indices in indices_by_shapes.values():
        has_state = any(param.state for index in indices for param in saved[index].params)
        if len(indices) == 1 or not has_state:
            continue
        # For each of these groups, the saved groups that have its settings.
        candidates = {
            index: [other for other in indices if _same_settings(configured[index], saved[other].configured)]
            for index in indices
        }
        names = some(groups[index].get("name", index) for index in indices)
        if has_our_order:  # a group without a candidate has had its settings changed, which is allowed
            is_safe = all(index in found or not found for index, found in candidates.items())
        else:
            is_safe = all(found == [index] for index, found in candidates.items())
        if not is_safe:
            raise ConfigError(
                f"Without parameter names on both sides, the groups {names} could get each other's state: their "
                f"shapes are equal, and their settings don't confirm their order. {_USE_ADOPT}"
            )


def _same_settings(one: Group, other: Group) -> bool:
    for key in ("lr", "weight_decay"):
        if not math.isclose(one.get(key) or 0, other.get(key) or 0, rel_tol=_SETTING_TOLERANCE):
            return False
    return True


def check_shapes(groups: list[Group], pairs: Pairs) -> None:
    for name, param in zip(names_in(groups), parameters_in(groups), strict=True):
        if param not in pairs:
            continue
        shape = pairs[param].shape or _shape_that_does_not_fit(param, pairs[param].state)
        if shape is not None and shape != list(param.shape):
            raise ConfigError(
                f"{name} has the shape {tuple(param.shape)}, but had {tuple(shape)} in the checkpoint. Use the "
                "model that was saved, or load the weights alone and start the optimizer afresh."
            )


def _shape_that_does_not_fit(param: Tensor, state: State) -> list[int] | None:
    """For a checkpoint without shapes: the shape of a state tensor, if none of them fits `param`.

    A dimension of 1 fits any size, since factored state such as Adafactor's has those.
    """

    def fits(shape: list[int]) -> bool:
        if len(shape) != param.ndim:
            return False
        return all(size in (1, full_size) for size, full_size in zip(shape, param.shape, strict=True))

    tensors = [value for key, value in state.items() if isinstance(value, Tensor) and not is_master_or_average(key)]
    shapes = [list(tensor.shape) for tensor in tensors if tensor.ndim]
    if not shapes or any(map(fits, shapes)):
        return None
    return shapes[0]


def unmatched(groups: list[Group], saved_groups: list[SavedGroup], pairs: Pairs) -> tuple[Named, list[SavedParameter]]:
    """The parameters that only the optimizer has, and those that only the checkpoint has."""
    named = zip(names_in(groups), parameters_in(groups), strict=True)
    matched = set(pairs.values())
    new = [(name, param) for name, param in named if param not in pairs]
    return new, [saved for saved in _all_saved(saved_groups) if saved not in matched]
