"""Numbering a model from the stem (0) through the blocks (1..N) to the head (N + 1)."""

from bisect import bisect_right
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import permutations

from hydra_optim.errors import some
from hydra_optim.structure.blocks import NameClues
from hydra_optim.structure.conventions import Convention
from hydra_optim.structure.layer_levels import number_by_layers
from hydra_optim.structure.placement import BY_MATCHER, STEM_LEVEL, Numbering, number_by_names, place_by_flow
from hydra_optim.structure.traced_trunks import trace_trunks
from hydra_optim.structure.tree import Location, NamedParameter, Part, Tree, classifier_names
from hydra_optim.structure.trunks import candidate_runs, guess_trunks, without_new_branches
from hydra_optim.structure.view import ModelView
from hydra_optim.structure.vocabulary import PROMPT, STEM, has_word

_MAX_STEM_LAYERS = 6  # deep stems, such as Inception's, have up to this many
_UNMATCHABLE_NAME = "\0"  # stands in for a missing classifier: timm puts a name that nothing matches in the head
_MIN_HEAD_LEVEL = 2  # above a stem and one block


@dataclass(frozen=True)
class Level:
    """One parameter's level."""

    level: int
    top: int  # the head's level
    source: str  # what gave the level, such as `data flow` or `grouping.layers`
    trunk: str = ""  # named only where the model has several
    by_convention: bool = False  # as a published recipe has it, or as a new prompt; whatever the data flow says

    @property
    def depth(self) -> int:
        """How many levels below the head it is."""
        return self.top - self.level


Levels = dict[NamedParameter, Level]


@dataclass
class LevelReading:
    """The numberings of a model's trunks. They don't count if there is a `doubt`, which only a data flow can settle."""

    numberings: list[Numbering]
    doubt: str = ""


def read_levels(view: ModelView, root: Part, convention: Convention, frozen: set[NamedParameter]) -> LevelReading:
    """Number what lies under `root`: timm models by their `group_matcher`, and other trunks by their structure."""
    reading = _read_trunks(view, root, convention, frozen)
    prompts = _prompts(view.tree, root, reading.numberings)
    for numbering in reading.numberings:
        _leave_in_head(numbering, prompts)
    return reading


def _read_trunks(view: ModelView, root: Part, convention: Convention, frozen: set[NamedParameter]) -> LevelReading:
    tree, clues = view.tree, view.flow_clues or NameClues()
    matched = _number_by_matchers(tree, root) if convention.uses_matchers else []
    known = [numbering.scope for numbering in matched]
    runs, runs_in_head = candidate_runs(root, clues, known)
    if not runs and not known:
        by_layers = number_by_layers(tree, root, clues)
        if by_layers and (by_layers.top > _MIN_HEAD_LEVEL or not runs_in_head):
            return LevelReading([by_layers])
        runs = runs_in_head
    if view.flow_clues:
        trunks = trace_trunks(root, runs, known, view.flow_clues)
    else:
        guess = guess_trunks(tree, root, runs, known, frozen)
        if guess.unclear:
            return LevelReading([], f"found several runs of blocks, and can't tell how {some(guess.unclear)} join up")
        trunks = guess.trunks
    trunks = without_new_branches(trunks, known)
    found = [number_by_names(tree, trunk, join_earlier=convention.joins_earlier) for trunk in trunks]
    numberings = [*found, *matched]
    _separate_nested_trunks(tree, numberings)
    if view.flow:
        place_by_flow(view.flow, numberings, root, join_earlier=convention.joins_earlier)
    for numbering, trunk in zip(found, trunks, strict=True):
        if layers := _network_in_stem(numbering, clues):
            if not view.flow:
                doubt = f"found the blocks {trunk}, but {len(layers)} layers come before them, too many for a stem"
                return LevelReading([], doubt)
            _give_each_a_level(numbering, layers, clues)
        _leave_in_head(numbering, convention.left_in_head(tree, numbering, trunk))
    return LevelReading(numberings)


def _leave_in_head(numbering: Numbering, locations: list[Location]) -> None:
    for location in locations:
        numbering.levels.pop(location, None)
        numbering.by_convention.add(location)


def _prompts(tree: Tree, root: Part, numberings: list[Numbering]) -> list[Location]:
    """The learned prompts and prefixes. They are new wherever they sit, unless their module is a trunk itself."""
    trunks = [numbering.trunk.blocks[0] if numbering.trunk else numbering.scope for numbering in numberings]
    found = [location for location in tree.under(root) if has_word(location.attribute, PROMPT)]
    for part in root.walk():
        if has_word(part.name, PROMPT) and not any(map(part.holds, trunks)):
            found += tree.under(part)
    return found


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


def _number_by_matchers(tree: Tree, part: Part) -> list[Numbering]:
    """A numbering for each outermost timm model under `part`."""
    if numbering := _number_by_matcher(tree, part):
        return [numbering]
    return [numbering for child in part.children for numbering in _number_by_matchers(tree, child)]


def _number_by_matcher(tree: Tree, part: Part) -> Numbering | None:
    """A timm model's levels as its `group_matcher` gives them, whether or not it has its classifier."""
    group_matcher = part.method("group_matcher")
    try:
        matcher = group_matcher(coarse=False) if group_matcher else None
    except NotImplementedError:
        matcher = None
    if not matcher:
        return None
    from timm.models._manipulate import group_with_matcher

    names = {location: part.relative(location.plain_name) for location in tree.under(part)}
    head_names = [f"{name}.weight" for name in classifier_names(part)] or [_UNMATCHABLE_NAME]
    named = ((name, None) for name in [*names.values(), *head_names])
    found: dict[str, int] = group_with_matcher(named, matcher, reverse=True)
    top = max(found[name] for name in head_names)
    if top < _MIN_HEAD_LEVEL:  # the matcher doesn't describe this module, which may be a subclass that renamed things
        return None
    levels = {location: found[name] for location, name in names.items() if found[name] < top}
    # timm counts tokens as stem even where they join late, as CaiT's class token does.
    tokens = {location for location, level in levels.items() if level == STEM_LEVEL and location.owner is part}
    return Numbering(part, top, levels, BY_MATCHER, by_convention=tokens)


def _separate_nested_trunks(tree: Tree, numberings: list[Numbering]) -> None:
    """Where one trunk's module holds another trunk, take the inner trunk's parameters out of the outer one."""
    for outer, inner in permutations(numberings, 2):
        if outer.scope is inner.scope and inner.trunk:
            parts = inner.trunk.blocks
        else:
            parts = [inner.scope] if outer.scope.holds(inner.scope) else []
        for part in parts:
            for location in tree.under(part):
                outer.levels.pop(location, None)


def _network_in_stem(numbering: Numbering, clues: NameClues) -> list[Part]:
    """The stem's layers, if there are too many for a stem: it is then a network whose blocks weren't found."""
    assert numbering.trunk is not None
    blocks = numbering.trunk.blocks

    def is_named_stem(layer: Part) -> bool:
        return any(has_word(part.name, STEM) for part in layer.lineage() if not part.holds(blocks[0]))

    stem = {location.owner for location, level in numbering.levels.items() if level == STEM_LEVEL}
    matrices = [part for part in stem if part.is_layer and part.matrices]
    layers = [layer for layer in matrices if not is_named_stem(layer)]
    is_too_deep = len(layers) > max(_MAX_STEM_LAYERS, sum(block.matrices for block in blocks))
    return sorted(layers, key=clues.position) if is_too_deep else []


def _give_each_a_level(numbering: Numbering, layers: list[Part], clues: NameClues) -> None:
    """Give each of the stem's `layers` but the first a level of its own, and move the blocks up to make room."""
    starts = [clues.position(layer) for layer in layers[1:]]
    for location, level in numbering.levels.items():
        if level != STEM_LEVEL:
            numbering.levels[location] += len(starts)
        elif location.owner.is_layer:
            numbering.levels[location] = bisect_right(starts, clues.position(location.owner))
    numbering.top += len(starts)
