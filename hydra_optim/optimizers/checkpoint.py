"""Optimizer state in torch's layout, matched by tensor name when it is loaded.

Two things are added to that layout: a tensor's state may have a `master`, and each group has a note. The note
is one JSON string inside the group, because `torch.distributed.checkpoint` keeps nothing outside the groups.
"""

import copy
import json
from collections import defaultdict
from typing import Any

from torch import Tensor

from hydra_optim.errors import ConfigError, require_version, some
from hydra_optim.optimizers.matching import Group, labels_of, match
from hydra_optim.optimizers.step import Step

_VERSION = 1
_NOTE = "hydra_optim"
_LABELS = {"params", "param_names", "param_exempt", "param_roles", "name", _NOTE}
_IMPLEMENTATION = {"fused", "foreach", "capturable", "differentiable"}


def settings_of(group: Group) -> Group:
    """A group's settings, as JSON's types."""
    kept = {key: value for key, value in group.items() if key not in _LABELS | _IMPLEMENTATION}
    return dict(json.loads(json.dumps(kept, default=lambda x: x.tolist() if isinstance(x, Tensor) else str(x))))


def save(step: Step, name: str, configured: list[Group]) -> dict[str, Any]:
    packed = step.algorithm.state_dict()
    state = packed["state"] = dict(packed["state"])
    for at, (saved, group) in enumerate(zip(packed["param_groups"], step.algorithm.param_groups, strict=True)):
        tensors = {}
        for index, label, param in zip(saved["params"], labels_of(saved), group["params"], strict=True):
            slot = step.slots.get(param)
            tensors[label] = {"shape": list(param.shape), "dtype": str(slot.dtype if slot else param.dtype)}
            if slot is not None and slot.master is not None:
                state[index] = {**state.get(index, {}), "master": slot.master}
        saved.update({key: list(value) for key, value in saved.items() if isinstance(value, list)})
        settings = configured[at] if at < len(configured) else settings_of(group)
        saved[_NOTE] = json.dumps({"version": _VERSION, "algorithm": name, "config": settings, "tensors": tensors})
    return dict(packed)


def load(step: Step, name: str, configured: list[Group], state_dict: dict[str, Any]) -> list[str]:
    """Load all of `state_dict` or, with an error, none. Returns the differences, in words."""
    if not {"state", "param_groups"} <= state_dict.keys():
        raise ConfigError(f"This is no optimizer's state: its keys are {some(state_dict)}.")
    algorithm, old_groups = step.algorithm, state_dict["param_groups"]
    notes = [_read_note(group, name, algorithm.defaults) for group in old_groups]
    groups = algorithm.param_groups
    tensors = {label: tensor for note in notes for label, tensor in note["tensors"].items()}
    shapes = {label: tensor["shape"] for label, tensor in tensors.items()}
    pairs, changes = match(groups, old_groups, state_dict["state"], shapes)

    merged, differences = [], defaultdict(list)
    for at, group in enumerate(groups):
        now = configured[at] if at < len(configured) else settings_of(group)
        sources = list(dict.fromkeys(pairs[param].group for param in group["params"] if param in pairs))
        changed = set()
        for source in sources:
            then = notes[source]["config"]
            for key in now.keys() & then.keys():
                if now[key] != then[key]:
                    changed.add(key)
                    differences[key].append(f"{_show(then[key])} -> {_show(now[key])} in {group.get('name', at)}")
        merged.append(_merge(group, old_groups[sources[0]] if sources else {}, changed))

    # The algorithm loads only what isn't per tensor: torch would round fp32 state to each tensor's dtype.
    indices = {index for group in old_groups for index in group["params"]}
    shared = {key: value for key, value in state_dict["state"].items() if key not in indices}
    numbered = [
        {**group, "params": [f"{at}.{i}" for i in range(len(group["params"]))]} for at, group in enumerate(merged)
    ]
    rates = [group["lr"] for group in groups]
    algorithm.load_state_dict({**state_dict, "state": copy.deepcopy(shared), "param_groups": numbered})
    for group, loaded, lr in zip(groups, algorithm.param_groups, rates, strict=True):
        group.update(loaded, lr=lr.fill_(float(loaded["lr"])) if isinstance(lr, Tensor) else float(loaded["lr"]))
    algorithm.param_groups = groups  # callers may hold the list and its dicts

    step.slots.clear()
    for param, saved in pairs.items():
        state = copy.deepcopy(saved.state)
        master = state.pop("master", None)
        if state:
            algorithm.state[param] = state
        step.settle(param, master, tensors.get(saved.label, {}).get("dtype"))
    return [f"{key} {some(dict.fromkeys(cases), 2)}" for key, cases in sorted(differences.items())] + changes


def _show(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _merge(group: Group, saved: Group, changed: set[str]) -> Group:
    """A setting that the config left alone goes on from its saved value, which a scheduler may have moved."""
    changed = changed | {"lr"} if "lr_scale" in saved else changed  # timm's `initial_lr` is without the scale
    kept = _LABELS | _IMPLEMENTATION | changed | {f"initial_{key}" for key in changed} | {"lr_scale"}
    return {**group, **{key: value for key, value in saved.items() if key not in kept}}


def _read_note(group: Group, name: str, defaults: Group) -> dict[str, Any]:
    if _NOTE in group:
        note = dict(json.loads(group[_NOTE]))
        require_version("The optimizer's state", note["version"], _VERSION)
        other = note["algorithm"] if note["algorithm"] != name else None
    else:  # a plain torch optimizer's, known only by its keys
        config = {key: group.get(f"initial_{key}", value) for key, value in group.items()}
        note = {
            "config": settings_of({**config, "lr": config["lr"] * group.get("lr_scale", 1)}),
            "tensors": {},
        }
        later = {"maximize", "decoupled_weight_decay"}  # old versions of torch lack these
        other = None
        if missing := sorted(defaults.keys() - _IMPLEMENTATION - later - group.keys()):
            other = f"an optimizer without {some(missing)}"
        for key in ("decoupled_weight_decay", "amsgrad", "centered"):
            if key in group and group[key] != defaults.get(key, False):
                other = other or f"an optimizer with {key}={group[key]}"
    if other:
        raise ConfigError(
            f"The checkpoint holds the state of {other}, and the config has {name}. One algorithm can't go on "
            "from another's state: choose the same one, or load the model's weights alone."
        )
    return note
