"""Putting saved state into an optimizer: all of it or, with an error, none."""

import copy
import pickle
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from hydra_optim.errors import ConfigError, some
from hydra_optim.optimizers import algorithms, checkpoint, matching, standalone
from hydra_optim.optimizers import state as states
from hydra_optim.optimizers.average import WeightAverage
from hydra_optim.optimizers.checkpoint import NOT_SETTINGS, StateKind
from hydra_optim.optimizers.groups import Group, parameters_in
from hydra_optim.optimizers.layout import is_sharded
from hydra_optim.optimizers.matching import Pairs, SavedGroup
from hydra_optim.optimizers.state import AVERAGE, MadeFor, State
from hydra_optim.optimizers.step import Step

# Switches of timm's and apex's optimizers that ours lack, each with the value at which the two agree.
_SWITCHES_WE_LACK = {
    "always_adapt": False,
    "bias_correction": True,
    "caution": False,
    "decoupled_decay": False,
    "grad_averaging": True,
    "trust_clip": False,
}
_SCHEDULED_KEYS = {"lr", "weight_decay", "momentum", "betas"}


def load(step: Step, kind: StateKind, configured: list[Group], state_dict: dict[str, Any]) -> list[str]:
    """Take the state and the settings of a checkpoint. Returns how it differs from the config, in words."""
    groups = step.algorithm.param_groups
    saved_groups = checkpoint.read(state_dict, kind, step.algorithm)
    pairs = matching.match(groups, configured, saved_groups)
    matching.check_shapes(groups, pairs)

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
    return changes


def adopt(step: Step, kind: StateKind, old: Any) -> list[str]:
    """Take the state of a live optimizer, and none of its settings. Returns what doesn't carry over, in words."""
    if not (hasattr(old, "param_groups") and hasattr(old, "state_dict")):
        raise ConfigError(
            f"adopt takes an optimizer, not a {type(old).__name__}. Load a saved state into the optimizer that it "
            "was made with, and pass that."
        )
    algorithm, state_dict = step.algorithm, old.state_dict()
    groups = algorithm.param_groups
    saved_groups = checkpoint.read(state_dict, kind, algorithm)
    pairs = matching.match_live(groups, old.param_groups, saved_groups)
    matching.check_shapes(groups, pairs)

    new_settings = []
    for group in groups:
        sources = _saved_groups_of(group, saved_groups, pairs)
        keeps_progress_in_groups = bool(sources) and not isinstance(algorithm, algorithms.BuiltIn)
        new_settings.append(_progress_in(sources[0].keys, old.defaults, group) if keeps_progress_in_groups else {})
    lost = _describe_what_is_lost(step, saved_groups, pairs)
    is_stateless = isinstance(algorithm, algorithms.BuiltIn) and not any(map(algorithm.state_keys, groups))
    if not is_stateless and not any(saved.state for saved in pairs.values()):
        lost.append("it has no state yet, so all parameters start afresh (load its checkpoint into it first)")
    _restore(step, state_dict, saved_groups, pairs, new_settings)
    return lost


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


def _progress_in(saved: Group, old_defaults: Group, group: Group) -> Group:
    """What an algorithm has written into its group while it ran, such as a step count."""
    progress = {}
    for key, value in saved.items():
        belongs_to_schedule = key in _SCHEDULED_KEYS or key == "lr_scale" or key.startswith("initial_")
        if key in NOT_SETTINGS or belongs_to_schedule:
            continue
        has_moved = key not in old_defaults or str(value) != str(old_defaults[key])
        is_set_by_config = key in old_defaults and str(group.get(key)) != str(old_defaults[key])
        if has_moved and not is_set_by_config:
            progress[key] = value
    return progress


def _has_average(pairs: Pairs) -> bool:
    return any(AVERAGE in saved.state for saved in pairs.values())


def _describe_what_is_lost(step: Step, saved_groups: list[SavedGroup], pairs: Pairs) -> list[str]:
    lost = matching.describe_unmatched(step.algorithm.param_groups, saved_groups, pairs)
    if isinstance(step.algorithm, algorithms.BuiltIn):
        for key, neutral in _SWITCHES_WE_LACK.items():
            if any(group.keys.get(key, neutral) != neutral for group in saved_groups):
                lost.append(f"{key}={not neutral} no longer applies")
    if step.average is None and _has_average(pairs):
        lost.append("the weight average is dropped")
    return lost


@torch.no_grad()
def _restore(
    step: Step, state_dict: dict[str, Any], saved_groups: list[SavedGroup], pairs: Pairs, new_settings: list[Group]
) -> None:
    """Put copies of the matched state, and each group's `new_settings`, into the optimizer."""
    algorithm = step.algorithm
    new_state, made_for = {}, {}
    for param, saved in pairs.items():
        state = _copy_state(step, saved.state, saved_groups[saved.group_index])
        if state.keys() - {"step"}:
            weight = states.prepare_master(state, param, step.settings.master_weights)
            if AVERAGE in state:
                states.prepare_average(state, param)
            cast = isinstance(algorithm, algorithms.BuiltIn) or saved.dtype != str(weight.dtype)
            states.move_algorithm_state(state, weight, cast=cast and not _has_own_load_state_dict(algorithm))
            made_for[param] = MadeFor(param.shape, str(weight.dtype))
        if state:
            new_state[param] = state

    if isinstance(algorithm, algorithms.BuiltIn):
        algorithm.state.clear()
        algorithm.state.update(new_state)
        for group, settings in zip(algorithm.param_groups, new_settings, strict=True):
            known = {key: value for key, value in settings.items() if key != "step" and key not in _SWITCHES_WE_LACK}
            _update_group(group, copy.deepcopy(known))
    else:
        _restore_through_algorithm(algorithm, state_dict, new_state, new_settings)

    step.made_for = made_for
    step.invalidate()
    if step.average is not None:
        _restore_shared_average(step.average, saved_groups)
        step.attach_average()


def _restore_shared_average(average: WeightAverage, saved_groups: list[SavedGroup]) -> None:
    """Load the average's count of updates and running statistics, from whichever saved parameter holds them."""
    shared: State = {}
    for saved_group in saved_groups:
        for saved in saved_group.params:
            shared.update(states.pop_shared_average(dict(saved.state)))
    average.load(shared)


def _copy_state(step: Step, saved: State, saved_group: SavedGroup) -> State:
    state = dict(saved)
    states.pop_shared_average(state)
    if step.average is None:
        state.pop(AVERAGE, None)
    if isinstance(step.algorithm, algorithms.BuiltIn) and "step" in saved_group.keys:
        state.setdefault("step", saved_group.keys["step"])  # timm's and apex's LAMB count by group
    return {key: _copy(value) for key, value in state.items()}


def _copy(value: Any) -> Any:
    is_other_subclass = isinstance(value, Tensor) and type(value) is not Tensor and not is_sharded(value)
    if is_other_subclass:  # torchao's quantised state can be saved, but not cloned
        return pickle.loads(pickle.dumps(value))
    return copy.deepcopy(value)


def _update_group(group: Group, settings: Group) -> None:
    """Update in place, since callers may hold the group, or the tensor that is its learning rate."""
    own_lr = group["lr"]
    lr = float({**group, **settings}["lr"])
    group.update(settings, lr=own_lr.fill_(lr) if isinstance(own_lr, Tensor) else lr)


def _has_own_load_state_dict(algorithm: torch.optim.Optimizer) -> bool:
    """If not, we place the state ourselves: torch's `load_state_dict` would round it to its parameter's dtype."""
    return type(algorithm).load_state_dict is not torch.optim.Optimizer.load_state_dict


def _restore_through_algorithm(
    algorithm: torch.optim.Optimizer,
    state_dict: dict[str, Any],
    new_state: dict[Tensor, State],
    new_settings: list[Group],
) -> None:
    """Call the `load_state_dict` of an algorithm that isn't built in, with a checkpoint rearranged into its groups."""
    groups, params = algorithm.param_groups, parameters_in(algorithm.param_groups)
    numbers = {param: number for number, param in enumerate(params)}
    saved_indices = set(parameters_in(state_dict["param_groups"]))
    # An algorithm may also keep state that belongs to no parameter.
    packed_state = copy.deepcopy({key: value for key, value in state_dict["state"].items() if key not in saved_indices})
    packed_groups = [
        {**group, **settings, "params": [numbers[param] for param in group["params"]]}
        for group, settings in zip(groups, new_settings, strict=True)
    ]
    kept_back = new_state  # the state that we place ourselves, after the algorithm has loaded the rest
    if _has_own_load_state_dict(algorithm):
        kept_back = {}
        for param, state in new_state.items():
            kept_back[param] = {key: state.pop(key) for key in list(state) if states.is_master_or_average(key)}
            if state:
                packed_state[numbers[param]] = state

    earlier_state = dict(algorithm.state)
    algorithm.state.clear()
    algorithm.state.update({param: state for param, state in kept_back.items() if state})  # so that it sees masters
    state_to_place = {param: dict(state) for param, state in kept_back.items() if state}
    try:
        with standalone.as_plain_optimizer(algorithm):
            algorithm.load_state_dict({**state_dict, "state": packed_state, "param_groups": packed_groups})
            for key in [key for key, state in algorithm.state.items() if state is None]:
                del algorithm.state[key]  # ZeRO leaves None for the parameters of other ranks
    except Exception:
        algorithm.state.clear()
        algorithm.state.update(earlier_state)
        raise
    for param, state in state_to_place.items():
        algorithm.state[param].update(state)

    # Loading made a new list of new groups. Keep that list, which a wrapped optimizer may share, but put our old
    # group dicts back into it.
    for group, loaded in zip(groups, algorithm.param_groups, strict=True):
        _update_group(group, loaded)
    algorithm.param_groups[:] = groups
