"""The format of the optimizer's state: torch's, with a note in each group.

The note is one JSON string inside the group, because `torch.distributed.checkpoint` keeps nothing outside the groups
and the parameters' state.
"""

import json
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hydra_optim.errors import ConfigError, require_version, some
from hydra_optim.optimizers import algorithms, standalone
from hydra_optim.optimizers.groups import PER_PARAMETER_KEYS, Group, parameters_in
from hydra_optim.optimizers.matching import SavedGroup, SavedParameter, labels_of, unique_names
from hydra_optim.optimizers.state import is_master_or_average
from hydra_optim.optimizers.step import Step

_VERSION = 1
_NOTE = "hydra_optim"

# The keys of a group that say what it holds, or how it is computed. All others are its settings.
NOT_SETTINGS = {"params", "name", *PER_PARAMETER_KEYS, _NOTE, "fused", "foreach", "capturable", "differentiable"}

_MISSING_IN_OLD_TORCH = {"maximize", "decoupled_weight_decay"}  # a plain checkpoint may lack these settings
_VARIANT_FLAGS = ("decoupled_weight_decay", "amsgrad", "centered")  # another value means another algorithm


@dataclass(frozen=True)
class StateKind:
    """Identifies an algorithm's state, so that another algorithm's checkpoint is refused."""

    name: str  # the algorithm's, as checkpoints have it
    keys: tuple[str, ...] | None = None  # all that a parameter's state may have, if that is known


def settings_of(group: Group) -> Group:
    """A group's settings, as JSON's types."""

    def as_json(value: Any) -> Any:
        return value.tolist() if isinstance(value, Tensor) else str(value)

    settings = {key: value for key, value in group.items() if key not in NOT_SETTINGS}
    return dict(json.loads(json.dumps(settings, default=as_json)))


def save(step: Step, kind: StateKind, configured: list[Group]) -> dict[str, Any]:
    """The algorithm's own `state_dict`, with masters and averages in its state, and a note in each group."""
    algorithm = step.algorithm
    step.attach_average()
    with standalone.as_plain_optimizer(algorithm):
        packed = dict(algorithm.state_dict())
        state = {key: dict(value) if isinstance(value, dict) else value for key, value in packed["state"].items()}
    packed["state"] = state

    indices = parameters_in(packed["param_groups"])
    for index, param in zip(indices, parameters_in(algorithm.param_groups), strict=True):
        live_state = algorithm.state.get(param, {})
        if ours := {key: value for key, value in live_state.items() if is_master_or_average(key)}:
            state[index] = {**state.get(index, {}), **ours}

    for saved, group, settings in zip(packed["param_groups"], algorithm.param_groups, configured, strict=True):
        tensors = {}
        for label, param in zip(unique_names(labels_of(saved)), group["params"], strict=True):
            dtype = step.made_for[param].dtype if param in step.made_for else str(param.dtype)
            tensors[label] = {"shape": list(param.shape), "dtype": dtype}
        # Copy the lists, which would otherwise be those of the live group.
        saved.update({key: list(value) for key, value in saved.items() if isinstance(value, list)})
        saved[_NOTE] = json.dumps({"version": _VERSION, "algorithm": kind.name, "config": settings, "tensors": tensors})
    return packed


def read(state_dict: dict[str, Any], kind: StateKind, algorithm: Any) -> list[SavedGroup]:
    """The checkpoint's groups, if it is state that `algorithm` can go on from."""
    if not {"state", "param_groups"} <= state_dict.keys():
        raise ConfigError(f"This is no optimizer's state: its keys are {some(state_dict)}.")
    groups = [_read_group(index, state_dict, kind) for index in range(len(state_dict["param_groups"]))]
    for group in groups:
        if not group.was_saved_by_us and (other := _describe_other_algorithm(group, kind, algorithm)):
            raise _other_algorithm_error(other, kind)
    return groups


def _read_group(group_index: int, state_dict: dict[str, Any], kind: StateKind) -> SavedGroup:
    group = state_dict["param_groups"][group_index]
    if _NOTE in group:
        note = json.loads(group[_NOTE])
        require_version("The optimizer's state", note["version"], _VERSION)
        if note["algorithm"] != kind.name:
            raise _other_algorithm_error(note["algorithm"], kind)
        configured, tensors = note["config"], note["tensors"]
    else:
        # A plain optimizer has no record of its config. Schedulers keep the values that they move under `initial_`.
        initial = {key: group.get(f"initial_{key}", value) for key, value in group.items()}
        configured = settings_of({**initial, "lr": initial["lr"] * group.get("lr_scale", 1)})
        tensors = {}

    params, labels = [], labels_of(group)
    for index, label, unique_label in zip(group["params"], labels, unique_names(labels), strict=True):
        # When it unflattens, `torch.distributed.checkpoint` gives an empty dict for a key that wasn't saved.
        items = state_dict["state"].get(index, {}).items()
        state = {key: value for key, value in items if not (isinstance(value, dict) and not value)}
        described = tensors.get(unique_label, {})
        params.append(SavedParameter(label, state, group_index, described.get("shape"), described.get("dtype")))
    return SavedGroup(group, configured, params, was_saved_by_us=_NOTE in group)


def _describe_other_algorithm(group: SavedGroup, kind: StateKind, algorithm: Any) -> str | None:
    """A plain torch optimizer's state is known only by its keys. Returns None if they are this algorithm's."""
    keys, defaults = group.keys, algorithm.defaults
    if missing := defaults.keys() - NOT_SETTINGS - _MISSING_IN_OLD_TORCH - keys.keys():
        return f"an optimizer without {some(sorted(missing))}"
    for flag in _VARIANT_FLAGS:
        if flag in keys and keys[flag] != defaults.get(flag, False):
            return f"an optimizer with {flag}={keys[flag]}"

    needed = set(algorithm.state_keys(keys)) if isinstance(algorithm, algorithms.BuiltIn) else set()
    for saved in group.params:
        found = {key for key in saved.state if not is_master_or_average(key)}
        if kind.keys is not None and (unknown := found - set(kind.keys)):
            return f"an optimizer that keeps {some(sorted(unknown))}"
        kept_in_group = {"step"} & keys.keys()  # timm's and apex's LAMB count steps by group
        was_updated = bool(found - {"step"})
        if was_updated and (missing := needed - found - kept_in_group):
            return f"an optimizer that keeps no {some(sorted(missing))}"
    return None


def _other_algorithm_error(other: str, kind: StateKind) -> ConfigError:
    return ConfigError(
        f"The checkpoint holds the state of {other}, and the config has {kind.name}. One algorithm can't go on "
        "from another's state: choose the same one, or load the model's weights alone."
    )
