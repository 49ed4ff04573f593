"""Numbering a model from the stem (0) through the blocks (1..N) to the head (N + 1), or refusing with a fix."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from itertools import permutations

from hydra_optim.errors import ConfigError, some, warn
from hydra_optim.grouping import conventions
from hydra_optim.grouping.levels import Levels, backbone_override, combine, layers_override
from hydra_optim.grouping.options import LayerDecay
from hydra_optim.grouping.patterns import Selector
from hydra_optim.structure.blocks import Run
from hydra_optim.structure.clues import FlowClues, NameClues
from hydra_optim.structure.flow import Flow
from hydra_optim.structure.numbering import STEM_LEVEL, Numbering, number_by_matchers
from hydra_optim.structure.placing_by_flow import place_by_flow
from hydra_optim.structure.placing_by_name import number_by_names
from hydra_optim.structure.tree import Location, NamedParameter, Part, Tree
from hydra_optim.structure.trunks_by_flow import trace_trunks
from hydra_optim.structure.trunks_by_name import guess_trunks
from hydra_optim.structure.vocabulary import STEM, has_word

# Deep stems, such as Inception's, have up to this many layers.
_MAX_STEM_LAYERS = 6


@dataclass
class Reading:
    """The likeliest numberings. If there is a `doubt`, the user has to confirm them."""

    numberings: list[Numbering]
    doubt: str = ""
    only_trunks_in_doubt: bool = False  # if so, `grouping.backbone` is enough to confirm them


def find_levels(settings: LayerDecay, select: Selector, frozen: set[NamedParameter], flow: Flow | None) -> Levels:
    tree = select.tree
    if settings.layers:
        return combine(tree, [_number_by_patterns(settings, select)], frozen)
    reading = read_structure(settings, select, frozen, flow)
    if reading.doubt:
        raise ConfigError(_refusal(settings, select, reading, has_flow=flow is not None))
    numberings = conventions.keep_fitting(settings, tree, reading.numberings, frozen)
    if settings.backbone:
        _warn_of_backbone_left_to_head(settings, select, numberings, frozen)
    return combine(tree, numberings, frozen)


def _warn_of_backbone_left_to_head(
    settings: LayerDecay, select: Selector, numberings: list[Numbering], frozen: set[NamedParameter]
) -> None:
    silent = select.silent()  # a pattern that matches nothing has been reported
    in_modules = {parameter for root in find_roots(settings, silent) for parameter in select.tree.parameters_of(root)}
    loose = silent.parameters("grouping.backbone", settings.backbone) - in_modules - frozen
    if loose:
        warn(
            f"grouping.backbone selects {some(sorted(parameter.name for parameter in loose))}, but only whole modules "
            "are numbered, so that trains at the head's learning rate. List the levels in grouping.layers."
        )
    stemless = [numbering.scope for numbering in numberings if STEM_LEVEL not in numbering.levels.values()]
    if stemless:
        warn(
            f"grouping.backbone names {some(stemless)}, with blocks but no stem, so embeddings outside train at the "
            "head's learning rate. If that isn't meant, list the levels in grouping.layers."
        )


def find_roots(settings: LayerDecay, select: Selector) -> list[Part]:
    """The parts to number. The rest is head."""
    if not settings.backbone:
        return [select.tree.root]
    return [part for pattern in settings.backbone for part in select.parts("grouping.backbone", pattern)]


def read_structure(settings: LayerDecay, select: Selector, frozen: set[NamedParameter], flow: Flow | None) -> Reading:
    roots = find_roots(settings, select)
    if not roots:
        raise _no_blocks(settings, f"grouping.backbone={settings.backbone}")
    clues = FlowClues(flow) if flow else None
    readings = [_read_root(settings, select, root, frozen, clues) for root in roots]
    numberings = [numbering for reading in readings for numbering in reading.numberings]
    doubtful = next((reading for reading in readings if reading.doubt), readings[0])
    return replace(doubtful, numberings=numberings)


def _read_root(
    settings: LayerDecay, select: Selector, root: Part, frozen: set[NamedParameter], clues: FlowClues | None
) -> Reading:
    """Number what lies under `root`: timm models by their `group_matcher`, and other trunks by their structure."""
    tree, join_earlier = select.tree, conventions.joins_earlier(settings)
    matched = number_by_matchers(tree, root) if settings.option == "layer_decay" else []
    known = [numbering.scope for numbering in matched]
    unclear: list[Run] = []
    if clues:
        trunks = trace_trunks(root, known, clues)
    else:
        guess = guess_trunks(tree, root, known, frozen)
        trunks, unclear = guess.trunks, guess.unclear
    found = [number_by_names(tree, trunk, join_earlier=join_earlier) for trunk in trunks]
    reading = Reading([*found, *matched])
    if not reading.numberings:
        raise _no_blocks(settings, f"{root} ({root.kind})")
    _separate_nested_trunks(tree, reading.numberings)
    if clues:
        place_by_flow(clues.flow, reading.numberings, root, join_earlier=join_earlier)
    if unclear:
        reading.doubt = f"found several runs of blocks, and can't tell how {some(unclear)} join the others"
        reading.only_trunks_in_doubt = not any(run in trunk.runs for trunk in trunks for run in unclear)
    for numbering in found:
        if layers := _network_in_stem(numbering, clues or NameClues()):
            reading.doubt = (
                f"found the blocks {numbering.trunk}, but {len(layers)} layers come before them, too many for a stem"
            )
            reading.only_trunks_in_doubt = False
            _give_each_a_level(numbering, layers, clues or NameClues())
        conventions.adjust(settings, tree, numbering)
    return reading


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


def _refusal(settings: LayerDecay, select: Selector, reading: Reading, has_flow: bool) -> str:
    if reading.only_trunks_in_doubt and settings.option == "layer_decay":
        fix = backbone_override([numbering.scope for numbering in reading.numberings])
    else:
        fix = fix_by_layers(settings, select, reading)
    if has_flow:
        return f"Layer decay {reading.doubt}. For the likeliest reading, with the rest as head, add:\n  {fix}"
    return (
        f"Layer decay {reading.doubt}. Pass example_inputs, and the data flow decides. Or add this guess from the "
        f"names, with the rest as head, which the first pass will check:\n  {fix}"
    )


def fix_by_layers(settings: LayerDecay, select: Selector, reading: Reading) -> str:
    override = layers_override(select.tree, combine(select.tree, reading.numberings, ()))
    return f"grouping.backbone=null {override}" if settings.backbone else override


def _no_blocks(settings: LayerDecay, where: str) -> ConfigError:
    return ConfigError(
        f"grouping={settings.option} found no repeated blocks in {where}. List the levels from stem to last block in "
        "grouping.layers, or do without depth: grouping=no_decay."
    )


def _number_by_patterns(settings: LayerDecay, select: Selector) -> Numbering:
    levels: dict[Location, int] = {}
    for level, patterns in enumerate(settings.layers):
        for pattern in patterns:
            for location in select.locations("grouping.layers", pattern):
                if levels.setdefault(location, level) != level:
                    raise ConfigError(
                        f"grouping.layers puts {location.name} at level {levels[location]} and, by {pattern}, at "
                        f"level {level}. Narrow one of the patterns: a module's path needs no *."
                    )
    if not levels:
        raise _no_blocks(settings, f"grouping.layers={settings.layers}")
    return Numbering(select.tree.root, len(settings.layers), levels, "grouping.layers")
