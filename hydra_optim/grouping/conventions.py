"""Where the published recipes for ViTs and Swins number a model in their own way, and which models they fit."""

from hydra_optim.errors import ConfigError
from hydra_optim.grouping.options import LayerDecay, SwinLayerDecay, VitLayerDecay
from hydra_optim.structure.numbering import STEM_LEVEL, Numbering
from hydra_optim.structure.tree import Location, NamedParameter, Part, Tree, convolutions, is_norm
from hydra_optim.structure.trunks import Trunk

_MODEL_KINDS = {"vit_layer_decay": "ViT", "swin_layer_decay": "Swin"}


def joins_earlier(settings: LayerDecay) -> bool:
    """Whether a layer between two blocks takes the earlier one's level, as a merging layer does in SimMIM."""
    return isinstance(settings, SwinLayerDecay)


def adjust(settings: LayerDecay, tree: Tree, numbering: Numbering) -> None:
    """Move to the head what the option's recipe leaves there."""
    assert numbering.trunk is not None
    moved: list[Location] = []
    if isinstance(settings, VitLayerDecay):
        moved = _vit_head_parameters(tree, numbering, numbering.trunk)
    elif isinstance(settings, SwinLayerDecay):
        moved = _output_norms(tree, numbering.trunk)
    for location in moved:
        numbering.levels.pop(location, None)
    numbering.by_convention.update(moved)


def _vit_head_parameters(tree: Tree, numbering: Numbering, trunk: Trunk) -> list[Location]:
    """ViTDet's `residual` branches, and what BEiT and MAE don't count as stem."""
    residuals = [child for block in trunk.blocks for child in block.children if child.name == "residual"]
    stem = [location for location, level in numbering.levels.items() if level == STEM_LEVEL]
    moved = [location for location in stem if _is_norm_or_relative_bias(location, trunk.blocks[0])]
    return moved + [location for part in residuals for location in tree.under(part)]


def _is_norm_or_relative_bias(location: Location, first_block: Part) -> bool:
    """Whether a stem's parameter is in a norm before the blocks, or in a relative position bias that they share."""
    branch = [part for part in location.owner.lineage() if not part.holds(first_block)]
    if not branch:
        return False
    outermost = branch[-1]
    words = outermost.name.split("_")
    return is_norm(outermost) or "rel" in words or "relative" in words


def _output_norms(tree: Tree, trunk: Trunk) -> list[Location]:
    """The norms that detection backbones put on each stage's output. They count as final norms."""
    stages = trunk.runs[0].parent
    siblings = stages.parent.children if stages.parent else []
    norms = [part for part in siblings if part.name.startswith("norm") and part.span.start > stages.span.start]
    return [location for part in norms for location in tree.under(part)]


def keep_fitting(
    settings: LayerDecay, tree: Tree, numberings: list[Numbering], frozen: set[NamedParameter]
) -> list[Numbering]:
    """The trunks of the option's kind. Any other is an error, unless it is frozen and beside one that fits."""
    kind = _MODEL_KINDS.get(settings.option)
    if kind is None:
        return numberings
    fitting = [numbering for numbering in numberings if _fitting_option(tree, numbering) == settings.option]
    for numbering in numberings:
        if numbering in fitting:
            continue
        if fitting and frozen.issuperset(tree.parameters_of(numbering.scope)):
            continue
        if fitting:
            fix = f"grouping=layer_decay, or name the {kind} alone with grouping.backbone={fitting[0].scope}"
        elif len(numberings) > 1:
            fix = "grouping=layer_decay"
        else:
            fix = f"grouping={_fitting_option(tree, numbering)}"
        raise ConfigError(
            f"grouping={settings.option} needs a {kind}, and {numbering.scope} ({numbering.scope.kind}, with the "
            f"blocks {numbering.trunk}) isn't one. Use {fix}."
        )
    return fitting


def _fitting_option(tree: Tree, numbering: Numbering) -> str:
    trunk = numbering.trunk
    assert trunk is not None
    first = trunk.blocks[0]
    is_convolutional = len(convolutions(first)) >= first.matrices
    if is_convolutional:
        return "layer_decay"
    if "Swin" in first.kind or _has_merging_layers(trunk):
        return "swin_layer_decay"
    if _reads_patches(numbering) and _is_uniform(tree, trunk):
        return "vit_layer_decay"
    return "layer_decay"


def _has_merging_layers(trunk: Trunk) -> bool:
    in_blocks = {part for block in trunk.blocks for part in block.walk()}
    return any(part.name == "reduction" and part not in in_blocks for part in trunk.runs[0].parent.walk())


def _reads_patches(numbering: Numbering) -> bool:
    stem = [location for location, level in numbering.levels.items() if level == STEM_LEVEL]
    return any("patch" in location.name or location.parameter.value.ndim > 2 for location in stem)


def _is_uniform(tree: Tree, trunk: Trunk) -> bool:
    """Whether the blocks are one list, of one class and one width."""
    first = trunk.blocks[0]
    if any(block.parent is not first.parent or block.kind != first.kind for block in trunk.blocks):
        return False
    if first.own:  # a block's own table, such as a window's bias, says nothing about its width
        return True
    widths = {tree.under(block)[0].parameter.value.shape[-1:] for block in trunk.blocks}
    return len(widths) == 1
