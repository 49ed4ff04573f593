"""Where the published recipes for ViTs and Swins number a model in their own way, and which models they fit."""

from hydra_optim.structure.placement import Numbering
from hydra_optim.structure.tree import Location, Part, Tree, convolutions
from hydra_optim.structure.trunks import Trunk


class Convention:
    """The numbering for any model."""

    option = "layer_decay"  # the grouping that uses it
    model_kind = ""  # the only kind of model that it fits, if there is one
    uses_matchers = True  # a timm model is numbered by its own `group_matcher`
    joins_earlier = False  # a layer between two blocks takes the earlier one's level

    def left_in_head(self, tree: Tree, numbering: Numbering, trunk: Trunk) -> list[Location]:
        """What the recipe trains as head, wherever the data meets it."""
        return []


class VitConvention(Convention):
    """As BEiT, MAE and ViTDet number a ViT."""

    option, model_kind, uses_matchers = "vit_layer_decay", "ViT", False

    def left_in_head(self, tree: Tree, numbering: Numbering, trunk: Trunk) -> list[Location]:
        """ViTDet's `residual` branches, and what BEiT and MAE don't count as stem."""
        residuals = [child for block in trunk.blocks for child in block.children if child.name == "residual"]
        not_stem = [location for location in numbering.stem if _is_norm_or_relative_bias(location, trunk.blocks[0])]
        return not_stem + [location for part in residuals for location in tree.under(part)]


class SwinConvention(Convention):
    """As SimMIM numbers a Swin."""

    option, model_kind, uses_matchers, joins_earlier = "swin_layer_decay", "Swin", False, True

    def left_in_head(self, tree: Tree, numbering: Numbering, trunk: Trunk) -> list[Location]:
        """The norms that detection backbones put on each stage's output. They count as final norms."""
        stages = trunk.runs[0].parent
        siblings = stages.parent.children if stages.parent else []
        norms = [part for part in siblings if part.name.startswith("norm") and part.span.start > stages.span.start]
        return [location for part in norms for location in tree.under(part)]


CONVENTIONS = {convention.option: convention for convention in (Convention(), VitConvention(), SwinConvention())}


def _is_norm_or_relative_bias(location: Location, first_block: Part) -> bool:
    """Whether a stem's parameter is in a norm before the blocks, or in a relative position bias that they share."""
    branch = [part for part in location.owner.lineage if not part.holds(first_block)]
    if not branch:
        return False
    outermost = branch[-1]
    words = outermost.name.split("_")
    return outermost.is_norm or "rel" in words or "relative" in words


def fitting_option(tree: Tree, numbering: Numbering) -> str:
    """The grouping whose convention was made for this kind of trunk."""
    trunk = numbering.trunk
    if trunk is None:
        return "layer_decay"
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
    in_blocks = {part for block in trunk.blocks for part in block.parts}
    return any(part.name == "reduction" and part not in in_blocks for part in trunk.runs[0].parent.parts)


def _reads_patches(numbering: Numbering) -> bool:
    return any("patch" in location.name or location.parameter.value.ndim > 2 for location in numbering.stem)


def _is_uniform(tree: Tree, trunk: Trunk) -> bool:
    """Whether the blocks are one list, of one class and one width."""
    first = trunk.blocks[0]
    if any(block.parent is not first.parent or block.kind != first.kind for block in trunk.blocks):
        return False
    if first.own:  # a block's own table, such as a window's bias, says nothing about its width
        return True
    widths = {tree.under(block)[0].parameter.value.shape[-1:] for block in trunk.blocks}
    return len(widths) == 1
