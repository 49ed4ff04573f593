"""Saving the optimizer's state, and loading it: all of it or, with an error, none.

The format is torch's, with a note in each group. The note is one JSON string, because `torch.distributed.checkpoint`
keeps nothing outside the groups and the parameters' state.
"""

import copy
import json
import pickle
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hydra_optim.errors import ConfigError, some
from hydra_optim.modules import without_wrappers
from hydra_optim.optimizers import saved_state
from hydra_optim.optimizers import state as states
from hydra_optim.optimizers.groups import NOT_SETTINGS, NOTE, UNNAMED, Group, roles_in
from hydra_optim.optimizers.layout import is_sharded
from hydra_optim.optimizers.saved_state import Pairs, SavedGroup, SavedParameter, settings_of
from hydra_optim.optimizers.state import AVERAGE, MadeFor, State
from hydra_optim.optimizers.state_format import convert_state
from hydra_optim.optimizers.step import Step


@dataclass
class AsBuilt:
    """What the config said, which a checkpoint records so that loading can tell what the user has changed since."""

    name: str  # the algorithm's. Options whose state is interchangeable have the same one.
    group_count: int  # any further groups were added later
    settings: list[Group] = field(default_factory=list)  # each group's, before a scheduler moved them

    def settings_for(self, groups: list[Group]) -> list[Group]:
        """A group that was appended to `param_groups` gives its current settings."""
        known = self.settings[: len(groups)]
        return known + [settings_of(group) for group in groups[len(known) :]]


def save(step: Step, built: AsBuilt) -> dict[str, Any]:
    step.follow_groups()
    step.attach_average()
    groups, packed = step.algorithm.param_groups, step.algorithm.pack()
    version = saved_state.PLAIN_VERSION if step.settings.state_format.is_plain else saved_state.VERSION
    rows = zip(packed["param_groups"], groups, built.settings_for(groups), strict=True)
    for index, (saved, group, settings) in enumerate(rows):
        tensors = {}
        for label, param in zip(saved_state.unique_names(saved_state.labels_of(saved)), group["params"], strict=True):
            dtype = step.made_for[param].dtype if param in step.made_for else str(param.dtype)
            tensors[label] = {"shape": list(param.shape), "dtype": dtype}
        # Copy the lists, which would otherwise be those of the live group.
        saved.update({key: list(value) for key, value in saved.items() if isinstance(value, list)})
        note = {"version": version, "algorithm": built.name, "config": settings, "tensors": tensors}
        saved[NOTE] = json.dumps({**note, "added": index >= built.group_count, "steps": step.count})
    return packed


def load(step: Step, built: AsBuilt, state_dict: dict[str, Any], names_in_model: set[str] | None) -> list[str]:
    """Take the state and the settings of a checkpoint. Returns how it differs from the config, in words."""
    step.follow_groups()
    groups = step.algorithm.param_groups
    configured = built.settings_for(groups)
    saved_groups = saved_state.read(state_dict, built.name, step.algorithm)
    if step.is_partitioned:
        pairs = saved_state.match_partitions(groups, saved_groups)
    else:
        pairs = saved_state.match(groups, configured, saved_groups)
    saved_state.check_shapes(groups, pairs)
    _refuse_losing_state(groups, saved_groups, pairs, names_in_model)

    new_settings = []
    differences = defaultdict(list)
    for index, (group, config) in enumerate(zip(groups, configured, strict=True)):
        sources = _saved_groups_of(group, saved_groups, pairs)
        changed = set()
        for source in sources:
            for key in config.keys() & source.configured.keys():
                old, new = source.configured[key], config[key]
                if new != old:
                    changed.add(key)
                    differences[key].append(f"{_show(old)} -> {_show(new)} in {group.get('name', index)}")
        new_settings.append(_settings_to_resume(sources[0].keys, changed) if sources else {})

    changes = [f"{key} {some(dict.fromkeys(cases), 2)}" for key, cases in sorted(differences.items())]
    changes += _describe_what_is_lost(step, saved_groups, pairs)
    was_updated = any(saved.state.keys() - {"step"} for saved in pairs.values())
    if step.average is not None and was_updated and not _has_average(pairs):
        changes.append("the weight average starts afresh")
    _restore(step, state_dict, saved_groups, pairs, new_settings)
    step.count = json.loads(saved_groups[0].keys.get(NOTE, "{}")).get("steps", 0)
    return changes


def adopt(step: Step, built: AsBuilt, old: Any) -> list[str]:
    """Take the state of a live optimizer, and none of its settings. Returns what doesn't carry over, in words."""
    if not (hasattr(old, "param_groups") and hasattr(old, "state_dict")):
        raise ConfigError(
            f"adopt takes an optimizer, not a {type(old).__name__}. Load a saved state into the optimizer that it "
            "was made with, and pass that."
        )
    step.follow_groups()
    algorithm, state_dict = step.algorithm, old.state_dict()
    groups = algorithm.param_groups
    saved_groups = saved_state.read(state_dict, built.name, algorithm)
    pairs = saved_state.match_live(groups, old.param_groups, saved_groups)
    saved_state.check_shapes(groups, pairs)
    is_stateless = algorithm.runs_on_back_ends and not any(map(algorithm.state_keys, groups))
    if not is_stateless and not any(saved.state for saved in pairs.values()):
        raise ConfigError(
            "The old optimizer has no state yet, so all parameters would start afresh. Load its checkpoint into it "
            "first. If there is none, don't call adopt."
        )

    new_settings = []
    for group in groups:
        sources = _saved_groups_of(group, saved_groups, pairs)
        new_settings.append(algorithm.progress_in(sources[0].keys, old.defaults, group) if sources else {})
    lost = _describe_what_is_lost(step, saved_groups, pairs)
    _restore(step, state_dict, saved_groups, pairs, new_settings)
    return lost


def _refuse_losing_state(
    groups: list[Group], saved_groups: list[SavedGroup], pairs: Pairs, names_in_model: set[str] | None
) -> None:
    """A parameter may stop training because it is frozen now, or is gone. It mustn't by an oversight."""
    new, gone = saved_state.unmatched(groups, saved_groups, pairs)
    added = [saved for saved in gone if saved_groups[saved.group_index].was_added or saved.label.startswith(UNNAMED)]
    if added:
        raise ConfigError(
            f"The checkpoint's optimizer was given more parameters after build ({_names_of(added)}), which this one "
            "lacks, so they would stop training. Add them with add_param_group as before, and then load."
        )
    if names_in_model is None:
        return
    new_names = {tuple(param.shape): name for name, param in new}
    for saved in gone:
        label = without_wrappers(saved.label)
        is_in_model = label in names_in_model or f"module.{label}" in names_in_model
        if saved.state and not is_in_model and (name := new_names.get(tuple(saved.shape or [-1]))):
            raise ConfigError(
                f"The checkpoint has state for {label}, which the model lacks, and none for {name}, of the same shape. "
                "If it was renamed, rename it in the checkpoint's param_names too. If not, drop its state there."
            )


def _names_of(params: list[SavedParameter]) -> str:
    labels = sorted(without_wrappers(saved.label) for saved in params)
    return some(f"parameter {label}" if label.isdecimal() else label for label in labels)


def _saved_groups_of(group: Group, saved_groups: list[SavedGroup], pairs: Pairs) -> list[SavedGroup]:
    """The saved groups that this group's parameters were in."""
    indices = dict.fromkeys(pairs[param].group_index for param in group["params"] if param in pairs)
    return [saved_groups[index] for index in indices]


def _show(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _settings_to_resume(saved: Group, changed: set[str]) -> Group:
    """The saved group's settings, as a scheduler may have moved them, except those that the user has `changed`."""
    if "lr_scale" in saved:  # timm's `initial_lr` is without the scale
        changed = changed | {"lr", "lr_scale"}
    left_out = NOT_SETTINGS | changed | {f"initial_{key}" for key in changed}
    return {key: value for key, value in saved.items() if key not in left_out}


def _has_average(pairs: Pairs) -> bool:
    return any(AVERAGE in saved.state for saved in pairs.values())


def _describe_what_is_lost(step: Step, saved_groups: list[SavedGroup], pairs: Pairs) -> list[str]:
    new, gone = saved_state.unmatched(step.algorithm.param_groups, saved_groups, pairs)
    lost = []
    if new:
        lost.append(f"{some(name for name, _ in new)} start afresh")
    if gone:
        lost.append(f"{_names_of(gone)} no longer train")
    lost += step.algorithm.lost_settings([group.keys for group in saved_groups])
    if step.average is None and _has_average(pairs):
        lost.append("the weight average is dropped")
    return lost


@torch.no_grad()
def _restore(
    step: Step, state_dict: dict[str, Any], saved_groups: list[SavedGroup], pairs: Pairs, new_settings: list[Group]
) -> None:
    """Put copies of the matched state, and each group's `new_settings`, into the optimizer."""
    new_state, made_for = {}, {}
    state_format, groups = step.settings.state_format, step.algorithm.param_groups
    roles = {param: role for group in groups for param, role in zip(group["params"], roles_in(group), strict=True)}
    for param, saved in pairs.items():
        state = _copy_state(step, saved.state, saved_groups[saved.group_index])
        if state.keys() - {"step"}:
            weight = states.prepare_master(state, param, step.settings.master_weights)
            if AVERAGE in state:
                states.prepare_average(state, param)
            cast = step.algorithm.casts_loaded_state(dtype_has_changed=saved.dtype != str(weight.dtype))
            bits = state_format.bits_for(param, roles[param])
            dtype = state_format.dtype_for(weight.dtype, bits) if cast else None
            convert_state(state, weight, step.algorithm.moments, bits, dtype)
            made_for[param] = MadeFor.weight(weight)
        if state:
            new_state[param] = state
    step.algorithm.restore(new_state, copy.deepcopy(new_settings), state_dict)

    step.made_for = made_for
    step.invalidate()
    if step.average is not None:
        shared: State = {}  # from whichever saved parameter holds them
        for saved_group in saved_groups:
            for saved in saved_group.params:
                shared.update(states.pop_shared_average(dict(saved.state)))
        step.average.load(shared)
        step.attach_average()


def _copy_state(step: Step, saved: State, saved_group: SavedGroup) -> State:
    state = dict(saved)
    states.pop_shared_average(state)
    if step.average is None:
        state.pop(AVERAGE, None)
    if "step" in saved_group.keys and "step" in step.algorithm.state_keys(step.algorithm.defaults):
        state.setdefault("step", saved_group.keys["step"])  # timm's and apex's LAMB count by group
    return {key: _copy(value) for key, value in state.items()}


def _copy(value: Any) -> Any:
    is_other_subclass = isinstance(value, Tensor) and type(value) is not Tensor and not is_sharded(value)
    if is_other_subclass:  # torchao's quantised state can be saved, but not cloned
        return pickle.loads(pickle.dumps(value))
    return copy.deepcopy(value)
