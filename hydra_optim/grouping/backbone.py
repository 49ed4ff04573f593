"""Which parameters `grouping=backbone_head` takes for the backbone."""

from hydra_optim.errors import ConfigError, some
from hydra_optim.grouping.options import BackboneHead
from hydra_optim.grouping.patterns import Selector
from hydra_optim.structure.numbering import classifier_names
from hydra_optim.structure.tree import NamedParameter, Part, Tree
from hydra_optim.structure.trunks import looks_like_input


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
    siblings = encoder.parent.children if encoder.parent else [encoder]
    stems = [part for part in siblings[: siblings.index(encoder)] if looks_like_input(part)]
    if stems and encoder.parent and not looks_like_input(encoder):
        names = [location.name for location in encoder.parent.own] + [part.path for part in (*stems, encoder)]
        raise ConfigError(
            f"grouping=backbone_head would take {encoder} for the backbone, and train {stems[0]} as a head. "
            f"Name the whole backbone: 'grouping.backbone=[{encoder.parent.path or ','.join(names)}]'."
        )
    return encoder
