"""A parameter's level, from the numberings of a model's trunks; and the override that reproduces such levels."""

import glob
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from hydra_optim.structure.numbering import Numbering
from hydra_optim.structure.tree import Location, NamedParameter, Part, Tree


@dataclass(frozen=True)
class Level:
    """One parameter's level."""

    level: int
    top: int  # the head's level
    source: str  # what gave the level, such as `data flow` or `grouping.layers`
    trunk: str = ""  # named only where the model has several
    by_convention: bool = False  # as a published recipe has it, whatever the data flow says

    @property
    def depth(self) -> int:
        """How many levels below the head it is."""
        return self.top - self.level


Levels = dict[NamedParameter, Level]


def combine(tree: Tree, numberings: list[Numbering], frozen: Collection[NamedParameter]) -> Levels:
    """Each parameter's level. One in no trunk is head, and one that is tied between two levels takes the lower."""
    trained = [numbering for numbering in numberings if _trains(numbering, frozen)]
    top = max(numbering.top for numbering in trained or numberings)
    head = Level(top, top, numberings[0].source)
    found: dict[Location, Level] = {}
    for numbering in numberings:
        trunk = str(numbering.scope) if len(numberings) > 1 else ""
        by_number = [Level(level, numbering.top, numbering.source, trunk) for level in range(numbering.top)]
        found.update({location: by_number[level] for location, level in numbering.levels.items()})
        for location in numbering.by_convention:
            found[location] = replace(found.get(location, head), by_convention=True)

    def lowest(parameter: NamedParameter) -> Level:
        return max((found.get(location, head) for location in parameter.locations), key=lambda level: level.depth)

    return {parameter: lowest(parameter) for parameter in tree.parameters}


def _trains(numbering: Numbering, frozen: Collection[NamedParameter]) -> bool:
    return any(location.parameter not in frozen for location in numbering.levels)


def layers_override(tree: Tree, levels: Levels) -> str:
    """`grouping.layers=...` with the same learning rates as `levels`, quoted for a shell."""
    by_depth: list[list[str]] = [[] for _ in range(max(level.depth for level in levels.values()) + 1)]
    for path, depth in _fewest_paths(tree, tree.root, levels):
        by_depth[depth].append(_as_pattern(path))
    items = [paths[0] if len(paths) == 1 else f"[{','.join(paths)}]" for paths in reversed(by_depth[1:])]
    return f"'grouping.layers=[{','.join(items)}]'"


def backbone_override(parts: list[Part]) -> str:
    return f"'grouping.backbone=[{','.join(_as_pattern(part.path) for part in parts)}]'"


def _fewest_paths(tree: Tree, part: Part, levels: Levels) -> Iterator[tuple[str, int]]:
    """The outermost modules and parameters under `part` that lie at a single depth, each with that depth."""
    depths = {levels[parameter].depth for parameter in tree.parameters_of(part)}
    if len(depths) == 1:
        yield part.path, depths.pop()
        return
    for location in part.own:
        yield location.name, levels[location.parameter].depth
    for child in part.children:
        yield from _fewest_paths(tree, child, levels)


def _as_pattern(path: str) -> str:
    """`path` for an override: in quotes if Hydra would read it as something else, such as `0.1` or `null`."""
    is_plain = re.fullmatch(r"(?!(null|true|false|inf|nan)$)[a-z_][\w.-]*", path, re.IGNORECASE | re.ASCII)
    return path if is_plain else json.dumps(glob.escape(path), ensure_ascii=False)
