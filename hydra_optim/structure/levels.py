"""Numbering a model from the stem (0) through the blocks (1..N) to the head (N + 1)."""

from bisect import bisect_right
from itertools import permutations

from hydra_optim.structure.blocks import NameClues
from hydra_optim.structure.layer_levels import number_by_layers
from hydra_optim.structure.placement import BY_MATCHER, STEM_LEVEL, Numbering, number_by_names, place_by_flow
from hydra_optim.structure.traced_trunks import trace_trunks
from hydra_optim.structure.tree import NamedParameter, Part, Tree, classifier_names
from hydra_optim.structure.trunks import candidate_runs, example_needed, guess_trunks, without_new_branches
from hydra_optim.structure.view import ModelView
from hydra_optim.structure.vocabulary import STEM, has_word

_MAX_STEM_LAYERS = 6  # deep stems, such as Inception's, have up to this many
_UNMATCHABLE_NAME = "\0"  # stands in for a missing classifier: timm puts a name that nothing matches in the head
_MIN_HEAD_LEVEL = 2  # above a stem and one block


def read_levels(
    view: ModelView, root: Part, frozen: set[NamedParameter], *, use_matchers: bool, join_earlier: bool
) -> list[Numbering]:
    """Number the trunks under `root`: timm models by their `group_matcher`, and others by their structure.

    With `join_earlier`, a layer between two blocks always takes the earlier one's level.
    """
    tree, clues = view.tree, view.flow_clues or NameClues()
    matched = _number_by_matchers(tree, root) if use_matchers else []
    known = [numbering.scope for numbering in matched]
    runs, runs_in_head = candidate_runs(root, clues, known)
    if not runs and not known:
        by_layers = number_by_layers(tree, root, clues)
        if by_layers and (by_layers.top > _MIN_HEAD_LEVEL or not runs_in_head):
            return [by_layers]
        runs = runs_in_head
    if view.flow_clues:
        trunks = trace_trunks(root, runs, known, view.flow_clues)
    else:
        trunks = guess_trunks(tree, root, runs, known, frozen)
    found = [number_by_names(tree, trunk, join_earlier) for trunk in without_new_branches(trunks, known)]
    numberings = [*found, *matched]
    _separate_nested_trunks(tree, numberings)
    if view.flow:
        place_by_flow(view.flow, numberings, root, join_earlier)
    for numbering in found:
        if layers := _network_in_stem(numbering, clues):
            if not view.flow:
                doubt = f"{len(layers)} layers come before them, too many for a stem"
                raise example_needed(f"found the blocks {numbering.trunk}, but {doubt}")
            _give_each_a_level(numbering, layers, clues)
    return numberings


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
    tokens = [location for location in part.own if levels.get(location) == STEM_LEVEL]
    return Numbering(part, top, levels, BY_MATCHER, by_convention=dict.fromkeys(tokens, BY_MATCHER))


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
        return any(has_word(part.name, STEM) for part in layer.lineage if not part.holds(blocks[0]))

    stem = {location.owner for location in numbering.stem}
    layers = [part for part in stem if part.is_layer and part.matrices and not is_named_stem(part)]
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
