"""A stored plan as a short list of the model's parts, each named by its modules."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from hydra_optim.report.canvas import shorten

Parameters = dict[str, dict[str, Any]]  # a plan's `tensors`

_MOST_PARTS = 40  # where the plan has no levels
_LONGEST_LABEL = 40
# A module that holds more than this share of the weights is listed by its children.
_LARGE_MODULE = 0.25
_LARGE_BLOCK = 0.5  # for a numbered one, such as `blocks.3`


@dataclass
class ModelPart:
    """A level of the plan. Where it has none, a module."""

    label: str
    parameters: list[dict[str, Any]]
    trunk: str = ""
    level: int | None = None


def size_of(parameter: dict[str, Any]) -> int:
    return math.prod(parameter["shape"])


def outline(parameters: Parameters) -> list[ModelPart]:
    """The model's parts, from the stem to the head."""
    if any(parameter["level"] is None for parameter in parameters.values()):
        return [
            ModelPart(shorten(path, _LONGEST_LABEL), [parameters[name] for name in names])
            for path, names in _split_by_module(parameters).items()
        ]
    return _split_by_level(parameters)


def _split_by_level(parameters: Parameters) -> list[ModelPart]:
    names_at = defaultdict(list)
    levels_under = defaultdict(set)
    for name, parameter in parameters.items():
        is_head = parameter["level"] == parameter["top_level"]
        place = is_head, parameter["trunk"], parameter["level"]
        names_at[place].append(name)
        for path in _paths_to(name):
            levels_under[path].add(place)

    parts = []
    for (_, trunk, level), names in sorted(names_at.items()):
        sizes: dict[str, int] = defaultdict(int)
        for name in names:
            outermost = next((path for path in _paths_to(name) if len(levels_under[path]) == 1), name)
            sizes[outermost] += size_of(parameters[name])
        modules = sorted(sizes, key=lambda path: -sizes[path])
        label = f"{_list_briefly(modules)}  ({level})"
        parts.append(ModelPart(label, [parameters[name] for name in names], trunk, level))
    return parts


def _paths_to(name: str) -> list[str]:
    pieces = name.split(".")
    return [".".join(pieces[:end]) for end in range(1, len(pieces) + 1)]


def _list_briefly(modules: list[str]) -> str:
    count = 1
    while count < len(modules) and len(", ".join(modules[: count + 1])) <= _LONGEST_LABEL:
        count += 1
    listed = shorten(", ".join(modules[:count]), _LONGEST_LABEL)
    return listed if count == len(modules) else f"{listed} +{len(modules) - count}"


def _split_by_module(parameters: Parameters) -> dict[str, list[str]]:
    """Parameters' names by module. Large modules are opened, one depth at a time, while the list stays short."""
    total = sum(map(size_of, parameters.values()))
    modules = _children("", list(parameters))
    while True:
        opened: dict[str, list[str]] = {}
        for path, names in modules.items():
            is_numbered_block = path.rpartition(".")[2].isdecimal()
            large_share = _LARGE_BLOCK if is_numbered_block else _LARGE_MODULE
            is_large = sum(size_of(parameters[name]) for name in names) > total * large_share
            has_submodules = any("." in name.removeprefix(f"{path}.") for name in names if name != path)
            opened.update(_children(path, names) if is_large and has_submodules else {path: names})
        if opened == modules or len(_join_alike_blocks(opened, parameters)) > _MOST_PARTS:
            return _join_alike_blocks(modules, parameters)
        modules = opened


def _join_alike_blocks(modules: dict[str, list[str]], parameters: Parameters) -> dict[str, list[str]]:
    """Numbered neighbours in the same parameter groups become one entry, such as `blocks.0-11`."""

    def kind(path: str) -> Any:
        parent, _, last = path.rpartition(".")
        groups = {parameters[name]["group"] for name in modules[path]}
        return (parent, groups) if last.isdecimal() else path

    joined = {}
    for _, neighbours in groupby(modules, key=kind):
        paths = list(neighbours)
        last_number = paths[-1].rpartition(".")[2]
        label = f"{paths[0]}-{last_number}" if len(paths) > 1 else paths[0]
        joined[label] = [name for path in paths for name in modules[path]]
    return joined


def _children(path: str, names: list[str]) -> dict[str, list[str]]:
    depth = path.count(".") + 2 if path else 1
    children = defaultdict(list)
    for name in names:
        children[".".join(name.split(".")[:depth])].append(name)
    return children
