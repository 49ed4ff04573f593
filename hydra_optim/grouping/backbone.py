"""Which tensors `grouping=backbone_head` takes for the backbone."""

from hydra_optim.errors import ConfigError, some
from hydra_optim.grouping.options import BackboneHead
from hydra_optim.grouping.patterns import Selector
from hydra_optim.structure.levels import classifier_names
from hydra_optim.structure.tree import NamedTensor, Part, Tree
from hydra_optim.structure.trunks import reads_input


def find_backbone(s: BackboneHead, select: Selector) -> set[NamedTensor]:
    tree = select.tree
    found = select.tensors("grouping.backbone", s.backbone) if s.backbone else _by_convention(tree)
    if len(found) == len(tree.tensors):
        select.complain(f"grouping.backbone={s.backbone or 'null'} takes every tensor and leaves no head.")
    return found


def _by_convention(tree: Tree) -> set[NamedTensor]:
    """The outermost modules that are called `backbone`, are timm models, or are called `encoder`."""
    tier = [tree.root]
    while tier:
        if named := [part for part in tier if part.name == "backbone"]:
            return {use.tensor for part in named for use in tree.under(part)}
        if named := [_whole(part) for part in tier if part.name == "encoder"]:
            return {use.tensor for part in named for use in tree.under(part)}
        if models := [part for part in tier if part.hook("get_classifier")]:
            return {tensor for part in models for tensor in _but_classifier(tree, part)}
        tier = [child for part in tier for child in part.children]
    raise ConfigError(
        "grouping=backbone_head found no timm model, and no module called backbone or encoder. Set "
        f"grouping.backbone to patterns; the model has {some((part.name for part in tree.root.children), 12)}."
    )


def _but_classifier(tree: Tree, model: Part) -> set[NamedTensor]:
    prefix = f"{model.path}." if model.path else ""
    heads = tuple(f"{prefix}{name}." for name in classifier_names(model))
    return {use.tensor for use in tree.under(model) if not use.name.startswith(heads)}


def _whole(encoder: Part) -> Part:
    """In BERT and its kin, `encoder` is only the blocks. Its embeddings must not train as a head."""
    siblings = encoder.parent.children if encoder.parent else [encoder]
    stems = [part for part in siblings[: siblings.index(encoder)] if reads_input(part)]
    if stems and encoder.parent and not reads_input(encoder):
        names = [use.name for use in encoder.parent.uses] + [part.path for part in (*stems, encoder)]
        raise ConfigError(
            f"grouping=backbone_head would take {encoder} for the backbone, and train {stems[0]} as a head. "
            f"Name the whole backbone: 'grouping.backbone=[{encoder.parent.path or ','.join(names)}]'."
        )
    return encoder
