"""What each tensor is to an optimizer that treats hidden matrices apart, as Muon does."""

from hydra_optim.structure.levels import classifier_names
from hydra_optim.structure.tree import NamedTensor, Part, Tree, is_embedding, is_norm
from hydra_optim.structure.trunks import reads_input
from hydra_optim.structure.vocabulary import CLASSIFIER, EMBEDDING, says


def find_roles(tree: Tree) -> dict[NamedTensor, str]:
    """`embedding`, `head`, `hidden` or, for vectors and tables, `other`."""
    layers = [layer for layer in tree.root.layers() if layer.matrices]
    marked = dict.fromkeys(_heads(tree, layers), "head")
    inputs = [layer for layer in layers if reads_input(layer) or is_embedding(layer)]
    patches = [part for part in tree.root.walk() if says(part.name, EMBEDDING) and part.matrices == 1]
    marked.update(dict.fromkeys([*inputs, *patches] or layers[:1], "embedding"))

    roles = {}
    for part, role in sorted(marked.items(), key=lambda item: item[1] == "embedding"):
        roles.update({use.tensor: role for use in tree.under(part)})
    for use in tree.uses:
        if use.tensor not in roles:
            shaped = use.tensor.parameter.ndim > 1 and not is_norm(use.owner)
            matrix = "weight" in use.local or use.owner.is_layer or use.local.endswith("proj")
            table = "bias" in use.local or says(use.local, EMBEDDING)
            roles[use.tensor] = "hidden" if shaped and matrix and not table else "other"
    return roles


def _heads(tree: Tree, layers: list[Part]) -> list[Part]:
    parts = {part.path: part for part in tree.root.walk()}
    heads = []
    for part in parts.values():
        if part.hook("get_classifier"):
            paths = (f"{part.path}.{name}".lstrip(".") for name in classifier_names(part))
            heads += [parts[path] for path in paths if path in parts]
        elif says(part.name, CLASSIFIER) and not _is_in_block(part):
            heads += [layer for layer in part.layers() if layer.matrices][-1:]
    if layers and (not heads or layers[-1].parent is tree.root) and not _is_in_block(layers[-1]):
        heads.append(layers[-1])
    return heads


def _is_in_block(part: Part) -> bool:
    """Whether it lies in a numbered module beside another of its class."""
    numbered = (above for above in part.lineage() if above.name.isdecimal() and above.matrices > 1)
    return any(
        other is not above and other.kind == above.kind
        for above in numbered
        for other in (above.parent.children if above.parent else ())
    )
