"""The three ways to number a model, from the stem (0) through the blocks (1..N) to the head (N + 1)."""

from collections.abc import Callable
from dataclasses import dataclass

from hydra_optim.errors import ConfigError, some, warn
from hydra_optim.grouping.options import LayerDecay
from hydra_optim.grouping.patterns import Selector
from hydra_optim.structure.levels import Numbering, by_matcher, by_structure
from hydra_optim.structure.tree import NamedTensor, Part, Tree, Use, convolutions, is_norm
from hydra_optim.structure.trunks import Trunk, find_trunks
from hydra_optim.structure.vocabulary import RELATIVE, STEM, says

Numberer = Callable[[Tree, Part, set[NamedTensor]], list[Numbering]]


@dataclass(frozen=True)
class Level:
    level: int
    top: int
    source: str
    trunk: str = ""  # named only where the model has several

    @property
    def drop(self) -> int:
        """How many levels below the head it is."""
        return self.top - self.level


def find_levels(
    s: LayerDecay, select: Selector, frozen: set[NamedTensor], number: Numberer
) -> dict[NamedTensor, Level]:
    tree = select.tree
    if s.layers:
        numberings = [_by_patterns(s, select)]
    else:
        roots = [part for pattern in s.backbone for part in select.parts("grouping.backbone", pattern)]
        numberings = []
        for root in roots if s.backbone else [tree.root]:
            numberings += number(tree, root, frozen) or _no_depth(s, f"{root} ({root.kind})")
        numberings = numberings or _no_depth(s, f"grouping.backbone={s.backbone}")

    stemless = [n.trunk for n in numberings if s.backbone and 0 not in n.levels.values()]
    if stemless:
        warn(
            f"grouping.backbone names {some(stemless)}, with blocks but no stem, so embeddings outside train at the "
            "head's rate. If that isn't meant, list the levels in grouping.layers."
        )

    several = len(numberings) > 1
    trained = [n for n in numberings if any(use.tensor not in frozen for use in n.levels)] or numberings
    top = max(numbering.top for numbering in trained)
    head = Level(top, top, numberings[0].source)
    found: dict[Use, Level] = {}
    for n in numberings:
        name = str(n.trunk) if several else ""
        found.update({use: Level(at, n.top, n.source, name) for use, at in n.levels.items() if at < n.top})
    # A tensor that is tied between two places takes the lower one.
    return {t: max((found.get(use, head) for use in t.uses), key=lambda at: at.drop) for t in tree.tensors}


def _no_depth(s: LayerDecay, where: str) -> list[Numbering]:
    raise ConfigError(
        f"grouping={s.option} found no repeated blocks in {where}. List the levels from stem to last block in "
        "grouping.layers, or use grouping=no_decay or grouping=backbone_head."
    )


def _by_patterns(s: LayerDecay, select: Selector) -> Numbering:
    levels: dict[Use, int] = {}
    for level, patterns in enumerate(s.layers):
        for pattern in patterns:
            for use in select.uses("grouping.layers", pattern):
                if levels.setdefault(use, level) != level:
                    raise ConfigError(
                        f"grouping.layers puts {use.name} at level {levels[use]} and, by {pattern}, at level "
                        f"{level}. Narrow one of the patterns: a module's path needs no *."
                    )
    if not levels:
        _no_depth(s, f"grouping.layers={s.layers}")
    return Numbering(select.tree.root, len(s.layers), levels, "grouping.layers")


def any_model(tree: Tree, root: Part, frozen: set[NamedTensor]) -> list[Numbering]:
    def matched(part: Part) -> list[Numbering]:
        if numbering := by_matcher(tree, part):
            return [numbering]
        return [found for child in part.children for found in matched(child)]

    known = matched(root)
    trunks = find_trunks(tree, root, [numbering.trunk for numbering in known], frozen)
    return [*(_plausible(by_structure(tree, trunk), trunk) for trunk in trunks), *known]


def _plausible(numbering: Numbering, trunk: Trunk) -> Numbering:
    """Refuse a "stem" that is deeper than the blocks: it is a network in which none were found."""
    first = trunk.stack.blocks[0]
    stem = {use.owner for use, level in numbering.levels.items() if level == 0 and use.owner.is_layer}
    unnamed = [
        layer
        for layer in stem
        if layer.matrices and not any(says(p.name, STEM) for p in layer.lineage() if not p.holds(first))
    ]
    if len(unnamed) > max(6, sum(block.matrices for block in trunk.stack.blocks)):
        raise ConfigError(
            f"Layer decay found the blocks {trunk.stack}, but {len(unnamed)} layers come before them, too many "
            "for a stem. Name the trunk in grouping.backbone, or list its levels in grouping.layers."
        )
    return numbering


def vit(tree: Tree, root: Part, frozen: set[NamedTensor]) -> list[Numbering]:
    numberings = []
    for trunk in _trunks_of_kind("vit_layer_decay", tree, root, frozen):
        numbering = by_structure(tree, trunk)
        blocks = trunk.stack.blocks
        added = [child for block in blocks for child in block.children if child.name == "residual"]
        for part in added:
            for use in tree.under(part):
                del numbering.levels[use]
        for use, level in list(numbering.levels.items()):
            if level == 0 and _is_no_embedding(use, blocks[0]):
                del numbering.levels[use]
        numberings.append(numbering)
    return numberings


def _is_no_embedding(use: Use, first_block: Part) -> bool:
    """A norm before the blocks, or a position bias that they share: BEiT and MAE leave both to the head."""
    branch = [part for part in use.owner.lineage() if not part.holds(first_block)]
    return bool(branch) and (is_norm(branch[-1]) or says(branch[-1].name, RELATIVE))


def swin(tree: Tree, root: Part, frozen: set[NamedTensor]) -> list[Numbering]:
    numberings = []
    for trunk in _trunks_of_kind("swin_layer_decay", tree, root, frozen):
        numbering = by_structure(tree, trunk, join_earlier=True)
        # Detection backbones put a norm on each stage's output. Those are final norms.
        home = trunk.stack.home
        for part in home.parent.children if home.parent else []:
            if part.name.startswith("norm") and part.span.start > home.span.start:
                numbering.levels.update(dict.fromkeys(tree.under(part), numbering.top))
        numberings.append(numbering)
    return numberings


def _trunks_of_kind(option: str, tree: Tree, root: Part, frozen: set[NamedTensor]) -> list[Trunk]:
    trunks = find_trunks(tree, root, [], frozen)
    misfits = [trunk for trunk in trunks if _fitting_option(tree, trunk) != option]
    fits = [trunk for trunk in trunks if trunk not in misfits]
    for trunk in misfits:
        if not fits or any(use.tensor not in frozen for use in tree.under(trunk.scope)):
            kind = "ViT" if option.startswith("vit") else "Swin"
            better = "layer_decay" if fits else _fitting_option(tree, trunk)
            other = f", or name the {kind} alone with grouping.backbone={fits[0].scope}" if fits else ""
            raise ConfigError(
                f"grouping={option} needs a {kind}, and {trunk.scope} ({trunk.scope.kind}, with the blocks "
                f"{trunk.stack}) isn't one. Use grouping={better}{other}."
            )
    return fits


def _fitting_option(tree: Tree, trunk: Trunk) -> str:
    blocks = trunk.stack.blocks
    first = blocks[0]
    if len(convolutions(first)) >= first.matrices:
        return "layer_decay"
    inside = {part for block in blocks for part in block.walk()}
    merges = any(part.name == "reduction" and part not in inside for part in trunk.stack.home.walk())
    if merges or "Swin" in first.kind:
        return "swin_layer_decay"
    stem = [use for use, level in by_structure(tree, trunk).levels.items() if level == 0]
    patches = any("patch" in use.name or use.tensor.parameter.ndim > 2 for use in stem)
    flat = all(block.parent is first.parent and block.kind == first.kind for block in blocks)
    widths = {tree.uses[block.span.start].tensor.parameter.shape[-1:] for block in blocks}
    even = len(widths) == 1 or bool(first.uses)
    return "vit_layer_decay" if patches and flat and even else "layer_decay"
