"""The levels of a network without blocks, such as an MLP, an LSTM or VGG: one a layer."""

from torch import nn

from hydra_optim.structure.blocks import FlowClues, NameClues
from hydra_optim.structure.placement import BY_FLOW, BY_NAMES, STEM_LEVEL, Numbering
from hydra_optim.structure.tree import Location, Part, Tree, convolutions, is_container, is_embedding_layer
from hydra_optim.structure.vocabulary import BLOCK, HEAD, STEM, has_word, split_number


def number_by_layers(tree: Tree, root: Part, clues: NameClues) -> Numbering | None:
    """A layer's depth is the longest path from it to the head. None unless there are two levels below the head."""
    layers = _layers_below_head(root, clues)
    if any(_is_in_block(layer, root) for layer in layers):  # it has a block, which doesn't repeat
        return None
    depths: dict[Part, int] = {}
    for layer in reversed(layers):
        after = [depth for later, depth in depths.items() if _feeds(clues, layer, later)]
        depths[layer] = _height(layer) + max(after, default=0)
    top = max(depths.values(), default=0)
    if top < 2:
        return None

    levels: dict[Location, int] = {}
    ordered = sorted(root.layers, key=clues.position)
    for at, part in enumerate(ordered):
        matrix = part if part.matrices else _layer_before(part, ordered[:at], clues)
        for location in tree.under(part):
            if matrix is None:
                levels[location] = STEM_LEVEL
            elif matrix in depths:
                offset = _height(matrix) - 1 if matrix is not part else _index_in_stack(location)
                levels[location] = top - depths[matrix] + offset
    for part in layers[0].lineage:
        if root.holds(part) and not part.is_layer:
            levels.update({location: STEM_LEVEL for location in part.own if _is_input_token(location, layers, clues)})
    return Numbering(root, top, levels, BY_FLOW if isinstance(clues, FlowClues) else BY_NAMES)


def _layers_below_head(root: Part, clues: NameClues) -> list[Part]:
    """The matrices in running order, without output layers and without the classifier around them."""
    layers = sorted((layer for layer in root.layers if layer.matrices), key=clues.position)
    head = set()
    for at, layer in enumerate(layers):
        if isinstance(layer.module, nn.RNNBase):
            continue
        around = layer.lineage[: layer.lineage.index(root)]
        if any(has_word(part.name, HEAD) for part in around):
            head.add(layer)
        elif not convolutions(layer) and not any(_feeds(clues, layer, later) for later in layers[at + 1 :]):
            classifier = [part for part in around if not convolutions(part) and not any(map(part.holds, layers[:2]))]
            head.update(classifier[-1].layers if classifier else [layer])
    return [layer for layer in layers if layer not in head or isinstance(layer.module, nn.RNNBase)]


def _feeds(clues: NameClues, earlier: Part, later: Part) -> bool:
    if isinstance(clues, FlowClues) and clues.reached(earlier) and clues.reached(later):
        return clues.feeds(earlier, later)
    return not is_embedding_layer(later)


def _is_input_token(location: Location, layers: list[Part], clues: NameClues) -> bool:
    """Whether a parameter that belongs to no layer joins the data before the last of `layers`."""
    if isinstance(clues, FlowClues) and location.parameter in clues.flow.uses:
        return clues.flow.uses[location.parameter][0] < clues.position(layers[-1])
    return has_word(location.attribute, STEM)


def _is_in_block(layer: Part, root: Part) -> bool:
    around = layer.lineage[: layer.lineage.index(root)]
    return any(part.matrices > 1 and has_word(part.kind, BLOCK) for part in around)


def _height(layer: Part) -> int:
    """How many levels it has. One nn.LSTM, nn.GRU or nn.RNN is a stack of layers."""
    return layer.module.num_layers if isinstance(layer.module, nn.RNNBase) else 1


def _index_in_stack(location: Location) -> int:
    """2 for an LSTM's `weight_ih_l2`."""
    return (split_number(location.attribute)[1] or 0) if _height(location.owner) > 1 else 0


def _layer_before(norm: Part, earlier: list[Part], clues: NameClues) -> Part | None:
    """The matrix whose output a norm, or another layer without a matrix, takes."""
    feeders = [layer for layer in earlier if layer.matrices and _feeds(clues, layer, norm)]
    number = split_number(norm.name)[1]
    if not isinstance(clues, FlowClues) and number is not None and norm.parent and not is_container(norm.parent):
        siblings = [layer for layer in feeders if layer.parent is norm.parent]
        namesakes = [layer for layer in siblings if split_number(layer.name)[1] == number]
        feeders = namesakes or feeders  # `bn1` goes with `conv1`, wherever it is declared
    return feeders[-1] if feeders else None
