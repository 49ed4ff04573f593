"""Which parameters `grouping=backbone_head` takes for the backbone."""

from hydra_optim.errors import ConfigError, some, warn
from hydra_optim.grouping.options import BackboneHead
from hydra_optim.grouping.patterns import Selector
from hydra_optim.structure.numbering import classifier_names
from hydra_optim.structure.tree import NamedParameter, Part, Tree
from hydra_optim.structure.trunks import looks_like_input
from hydra_optim.structure.vocabulary import STEM, has_word


def find_backbone(settings: BackboneHead, select: Selector) -> set[NamedParameter]:
    tree = select.tree
    found = select.parameters("grouping.backbone", settings.backbone) if settings.backbone else _by_convention(tree)
    if len(found) == len(tree.parameters):
        select.complain(f"grouping.backbone={settings.backbone or 'null'} takes every parameter and leaves no head.")
    return found


def _by_convention(tree: Tree) -> set[NamedParameter]:
    """The outermost modules that are called `backbone`, are timm models, or are called `encoder`."""
    tier = [tree.root]  # all parts at one depth of nesting
    while tier:
        if named := [part for part in tier if part.name == "backbone"]:
            return {location.parameter for part in named for location in tree.under(part)}
        if named := [_checked_encoder(part) for part in tier if part.name == "encoder"]:
            return {location.parameter for part in named for location in tree.under(part)}
        if models := [part for part in tier if part.method("get_classifier")]:
            return {parameter for part in models for parameter in _parameters_without_classifier(tree, part)}
        tier = [child for part in tier for child in part.children]
    raise ConfigError(
        "grouping=backbone_head found no timm model, and no module called backbone or encoder. Set "
        f"grouping.backbone to patterns; the model has {some((part.name for part in tree.root.children), 12)}."
    )


def _parameters_without_classifier(tree: Tree, model: Part) -> set[NamedParameter]:
    prefix = f"{model.path}." if model.path else ""
    heads = tuple(f"{prefix}{name}." for name in classifier_names(model))
    return {location.parameter for location in tree.under(model) if not location.name.startswith(heads)}


def _checked_encoder(encoder: Part) -> Part:
    """Refuse an `encoder` that is only the blocks, as BERT's is: the embeddings would train as a head."""
    parent = encoder.parent
    if parent is None or looks_like_input(encoder):
        return encoder
    stems = [part for part in parent.children[: parent.children.index(encoder)] if looks_like_input(part)]
    if stems:
        names = [location.name for location in parent.own] + [part.path for part in (*stems, encoder)]
        raise ConfigError(
            f"grouping=backbone_head would take {encoder} for the backbone, and train {stems[0]} as a head. "
            f"Name the whole backbone: 'grouping.backbone=[{parent.path or ','.join(names)}]'."
        )

    # These are less certain: a projection head may be called `embedding`, too.
    later_layers = [part.path for part in parent.children if part.is_layer and looks_like_input(part)]
    tables = [location.name for location in parent.own if has_word(location.attribute, STEM)]
    if likely_stems := [*tables, *later_layers]:
        warn(
            f"grouping=backbone_head takes {encoder} for the backbone, and trains {some(likely_stems)} as a head. If "
            f"that feeds the encoder, set 'grouping.backbone=[{','.join([*likely_stems, encoder.path])}]'. If not, "
            f"set grouping.backbone={encoder.path}."
        )
    return encoder
