"""Each parameter's level: from the model's structure, a recipe's convention, and which weights are new."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from hydra_optim.grouping.conventions import Convention
from hydra_optim.grouping.new_weights import find_new
from hydra_optim.structure.levels import read_levels
from hydra_optim.structure.placement import Numbering
from hydra_optim.structure.tree import Location, NamedParameter, Part, Tree
from hydra_optim.structure.view import ModelView


@dataclass(frozen=True)
class Level:
    """One parameter's level."""

    level: int
    top: int  # the head's level
    source: str  # what gave the level, such as `data flow` or `grouping.layers`
    trunk: str = ""  # named only where the model has several
    by_convention: bool = False  # as a published recipe has it, or because it is new; whatever the data flow says
    doubt: str = ""  # the error to raise, if this level is to be used

    @property
    def depth(self) -> int:
        """How many levels below the head it is."""
        return self.top - self.level


Levels = dict[NamedParameter, Level]


def number_trunks(view: ModelView, root: Part, convention: Convention, frozen: set[NamedParameter]) -> list[Numbering]:
    """The trunks under `root`, without what is new and what the convention leaves in the head."""
    numberings = read_levels(
        view, root, frozen, use_matchers=convention.uses_matchers, join_earlier=convention.joins_earlier
    )
    new = find_new(view.tree, root, numberings)
    for numbering in numberings:
        by_recipe = convention.left_in_head(view.tree, numbering, numbering.trunk) if numbering.trunk else []
        for location, source in (dict.fromkeys(by_recipe, numbering.source) | new).items():
            numbering.levels.pop(location, None)
            numbering.by_convention[location] = source
    return numberings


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
        for location, source in numbering.by_convention.items():
            found[location] = replace(found.get(location, head), source=source, by_convention=True)
        for location, doubt in numbering.doubts.items():
            found[location] = replace(found[location], doubt=doubt)

    def lowest(parameter: NamedParameter) -> Level:
        return max((found.get(location, head) for location in parameter.locations), key=lambda level: level.depth)

    return {parameter: lowest(parameter) for parameter in tree.parameters}


def _trains(numbering: Numbering, frozen: Collection[NamedParameter]) -> bool:
    return any(location.parameter not in frozen for location in numbering.levels)
