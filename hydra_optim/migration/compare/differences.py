"""The differences between two optimizers' runs, parameter by parameter, with equal ones merged."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import nn

from hydra_optim.migration.compare.record import Curve, GroupRun, OptimizerRun

TOLERANCE = 1e-6  # relative. It covers float32 learning rates, and the drift of torch's recursive schedulers.
_NEGLIGIBLE = 1e-9  # of a curve's highest value: near 0, only rounding is left

TRAINS, ALGORITHM, LEARNING_RATE, SCHEDULE = "trains", "algorithm", "learning rate", "schedule"
WEIGHT_DECAY, PLATEAU_FLOOR = "weight decay", "schedule.min_lr"
_ABSENT = "not set"


@dataclass
class Difference:
    """One setting that has the same old value, and the same new one, for all of `parameters`."""

    setting: str
    old: Any
    new: Any
    parameters: list[str] = field(default_factory=list)
    update: int | None = None  # for a curve: where it differs most, which is where `old` and `new` are from


def find_differences(model: nn.Module, old: OptimizerRun, new: OptimizerRun) -> list[Difference]:
    found = []
    names_by_groups: dict[tuple[GroupRun, GroupRun], list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        old_group, new_group = old.groups.get(id(parameter)), new.groups.get(id(parameter))
        if old_group and new_group:
            names_by_groups[old_group, new_group].append(name)
        elif old_group:
            found.append(Difference(TRAINS, "yes", "frozen", [name]))
        elif new_group:
            found.append(Difference(TRAINS, "missing from the optimizer", "yes", [name]))
    if outside_model := old.groups.keys() - set(map(id, model.parameters())):
        names = [f"unnamed parameter {index + 1}" for index in range(len(outside_model))]
        found.append(Difference(TRAINS, "yes", "missing from the model", names))

    for (old_group, new_group), names in names_by_groups.items():
        differences = [
            *_compare_algorithm(old_group, new_group, old, new),
            *_compare_learning_rate(old_group, new_group, new.updates),
            *_compare_curve(WEIGHT_DECAY, old_group.curves.weight_decay, new_group.curves.weight_decay, new.updates),
            *_compare_plateau(old.plateau, new.plateau, old_group, new_group),
        ]
        found += [replace(difference, parameters=names) for difference in differences]
    return _merge(found)


def _compare_algorithm(
    old: GroupRun, new: GroupRun, old_run: OptimizerRun, new_run: OptimizerRun
) -> Iterator[Difference]:
    if old.algorithm != new.algorithm:
        yield Difference(ALGORITHM, old.algorithm, new.algorithm)
        if {old.algorithm, new.algorithm} != {"adam", "adamw"}:
            return  # other algorithms' options don't mean the same

    old_options, new_options = dict(old.options), dict(new.options)
    if _varies(old.curves.momentum) or _varies(new.curves.momentum):
        yield from _compare_curve("momentum", old.curves.momentum, new.curves.momentum, new_run.updates)
        for options in (old_options, new_options):
            _drop_momentum(options)
    for key in dict.fromkeys([*old_options, *new_options]):
        if key not in new_options:  # a feature that only one implementation has, and that is off by default
            is_same = are_equal(old_options[key], old_run.default_options.get(key))
        elif key not in old_options:
            is_same = are_equal(new_options[key], new_run.default_options.get(key))
        else:
            is_same = are_equal(old_options[key], new_options[key])
        if not is_same:
            yield Difference(key, old_options.get(key, _ABSENT), new_options.get(key, _ABSENT))


def _drop_momentum(options: dict[str, Any]) -> None:
    if "betas" in options:
        options["later betas"] = options.pop("betas")[1:]
    else:
        options.pop("momentum", None)


def _compare_learning_rate(old: GroupRun, new: GroupRun, updates: Sequence[int]) -> Iterator[Difference]:
    """Learning rates may differ in their peak (`LEARNING_RATE`), in their curve's shape (`SCHEDULE`), or in both."""
    old_lr, new_lr = old.curves.lr, new.curves.lr
    if _worst_position(old_lr, new_lr) is None:
        return
    if not are_equal(old.peak_lr, new.peak_lr):
        yield Difference(LEARNING_RATE, old.peak_lr, new.peak_lr)
        if not (old.peak_lr and new.peak_lr):
            return
        new_lr = new_lr * (old.peak_lr / new.peak_lr)
    position = _worst_position(old_lr, new_lr)
    if position is not None:
        yield Difference(SCHEDULE, float(old_lr[position]), float(new.curves.lr[position]), update=updates[position])


def _compare_curve(setting: str, old: Curve, new: Curve, updates: Sequence[int]) -> Iterator[Difference]:
    position = _worst_position(old, new)
    if position is not None:
        update = updates[position] if _varies(old) or _varies(new) else None
        yield Difference(setting, float(old[position]), float(new[position]), update=update)


def _compare_plateau(
    old: dict[str, Any], new: dict[str, Any], old_group: GroupRun, new_group: GroupRun
) -> Iterator[Difference]:
    if bool(old) != bool(new):
        yield Difference("follows a metric", bool(old), bool(new))
        return
    for key in old:
        if not are_equal(old[key], new[key]):
            yield Difference(f"schedule.{key}", old[key], new[key])
    if not are_equal(old_group.plateau_floor, new_group.plateau_floor):
        yield Difference(PLATEAU_FLOOR, old_group.plateau_floor, new_group.plateau_floor)


def _varies(curve: Curve) -> bool:
    return bool(curve.min() != curve.max())


def _worst_position(old: Curve, new: Curve) -> int | None:
    """Where the curves are furthest apart, or None if they agree throughout."""
    gap = np.abs(old - new)
    allowed = TOLERANCE * np.abs(old) + _NEGLIGIBLE * np.abs(old).max()
    differs = ~(gap <= allowed)  # so that a NaN differs
    return int(np.where(differs, gap, -1).argmax()) if differs.any() else None


def are_equal(old: Any, new: Any) -> bool:
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) == len(new) and all(map(are_equal, old, new))
    if isinstance(old, int | float) and isinstance(new, int | float):
        return math.isclose(old, new, rel_tol=TOLERANCE)
    return bool(old == new)


def show(value: Any) -> str:
    """With enough digits to tell apart values that differ."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(show, value))}]"
    if isinstance(value, bool) or value is None:
        return {True: "true", False: "false", None: "null"}[value]
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _merge(differences: list[Difference]) -> list[Difference]:
    """Merge equal differences, and keep those of one setting together."""
    by_setting: dict[str, dict[tuple[Any, ...], Difference]] = defaultdict(dict)
    for difference in differences:
        key = show(difference.old), show(difference.new), difference.update
        merged = by_setting[difference.setting].setdefault(key, replace(difference, parameters=[]))
        merged.parameters += difference.parameters
    return [difference for rows in by_setting.values() for difference in rows.values()]
