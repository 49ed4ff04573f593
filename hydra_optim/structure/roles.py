"""What each parameter is to an optimizer that treats hidden matrices apart, as Muon does."""

import re

from hydra_optim.structure.blocks import FlowClues
from hydra_optim.structure.tree import (
    Location,
    NamedParameter,
    Part,
    Tree,
    classifier_names,
    convolutions,
    has_twin,
    is_embedding_layer,
    is_numbered,
)
from hydra_optim.structure.trunks import looks_like_input
from hydra_optim.structure.vocabulary import EMBEDDING, has_word
from hydra_optim.torch_private import ConvBase

_CLASSIFIER = re.compile(r"(?<![a-z])(head|classifier)s?(?![a-z])")
_OUTPUT_LAYER = re.compile(r"(?<![a-z])(score|logit|pred)s?$|^unembed")


def find_roles(tree: Tree, clues: FlowClues | None = None) -> dict[NamedParameter, str]:
    """Each parameter's role, guessed from names and shapes, and corrected by the data flow if there is one.

    It is `embedding` for input layers, `head` for output layers, `hidden` or `experts` for the matrices between
    them, and `other` for vectors and tables.
    """
    layers = [layer for layer in tree.root.layers if layer.matrices]
    roles = _with_role(tree, _guess_outputs(tree, layers), "head")
    roles |= _with_role(tree, _guess_inputs(tree, layers), "embedding")
    if clues:
        roles = _corrected_by_flow(roles, clues)
        roles |= _with_role(tree, _declared_classifiers(tree), "head")
        roles |= _with_role(tree, list(filter(is_embedding_layer, layers)), "embedding")
    return {parameter: roles.get(parameter) or _role_by_shape(parameter.locations[0]) for parameter in tree.parameters}


def _with_role(tree: Tree, parts: list[Part], role: str) -> dict[NamedParameter, str]:
    return {parameter: role for part in parts for parameter in tree.parameters_of(part)}


def _corrected_by_flow(guessed: dict[NamedParameter, str], clues: FlowClues) -> dict[NamedParameter, str]:
    """The `guessed` roles, corrected: an input layer has no matrix before it, and an output layer none after it.

    A parameter that belongs to no layer, such as a token, keeps its guess. A detector's boxes go on into further
    layers, but without a gradient, so those layers don't count.
    """
    flow = clues.flow
    has_matrix = [step.is_linear_map and not all(map(_is_fixed_sum, step.parameters)) for step in flow.steps]
    matrix_before, matrix_after = flow.upstream(has_matrix), flow.downstream(has_matrix, with_gradient=True)
    between, inputs, outputs = (set[NamedParameter]() for _ in range(3))
    for at, step in enumerate(flow.steps):
        if not has_matrix[at]:
            continue
        for parameter in step.parameters:
            layer = parameter.locations[0].owner
            members = _with_its_layer(parameter, flow.tree)
            if matrix_before[at]:
                is_hidden = matrix_after[at] or _is_in_stacked_block(layer, clues)
                (between if is_hidden else outputs).update(members)
            else:
                is_hidden = not convolutions(layer) and (_is_in_block(layer) or _joins_block(layer, at, clues))
                (between if is_hidden else inputs).update(members)
    kept = {parameter: role for parameter, role in guessed.items() if parameter not in between}
    return kept | dict.fromkeys(outputs, "head") | dict.fromkeys(inputs, "embedding")


def _is_fixed_sum(parameter: NamedParameter) -> bool:
    """Such as the frozen convolution by which YOLO turns a distribution into a distance. It is no layer."""
    return not parameter.value.requires_grad and _is_vector(parameter.locations[0])


def _is_in_stacked_block(layer: Part, clues: FlowClues) -> bool:
    """Whether `layer` is in a block that feeds, or is fed by, one of its class. A detector's heads are not."""
    for block in layer.lineage:
        if block.parent and block.name.isdecimal() and block.matrices > 1:
            twins = [other for other in block.parent.children if other is not block and other.kind == block.kind]
            pairs = [pair for twin in twins for pair in ((twin, block), (block, twin))]
            if any(clues.feeds(*pair, with_gradient=True) for pair in pairs):
                return True
    return False


def _joins_block(layer: Part, step: int, clues: FlowClues) -> bool:
    """Whether `layer` brings a second input into a numbered module that is running, as a cross-attention's key does."""
    return any(above.name.isdecimal() and clues.position(above) < step for above in layer.lineage)


def _with_its_layer(parameter: NamedParameter, tree: Tree) -> list[NamedParameter]:
    """`parameter` with its layer's bias and adapters, which share its role.

    A tied parameter is in two layers, so it stands alone. A token isn't applied as a layer is, so it gives nothing.
    """
    location = parameter.locations[0]
    layers = [part for part in location.owner.lineage if part.is_layer and part.matrices]
    if len(parameter.locations) > 1:
        return [parameter]
    if layers:
        return tree.parameters_of(layers[-1])
    return [] if _role_by_shape(location) == "other" else [parameter]


def _guess_inputs(tree: Tree, layers: list[Part]) -> list[Part]:
    named = [part for part in tree.root.parts if part.matrices == 1 and has_word(part.name, EMBEDDING)]
    inputs = [part for part in (*filter(looks_like_input, layers), *named) if not _is_projection_in_block(part)]
    inputs += filter(is_embedding_layer, layers)
    if layers and (not inputs or convolutions(layers[0])):
        inputs.append(layers[0])
    return inputs


def _is_projection_in_block(part: Part) -> bool:
    """Such as Conditional DETR's `q_pos_proj`, which only sounds like a position table."""
    is_linear = part.is_layer and not is_embedding_layer(part) and not convolutions(part)
    return is_linear and _is_in_block(part)


def _declared_classifiers(tree: Tree) -> list[Part]:
    parts = {part.path: part for part in tree.root.parts}
    models = [part for part in parts.values() if part.method("get_classifier")]
    paths = [f"{model.path}.{name}".lstrip(".") for model in models for name in classifier_names(model)]
    return [parts[path] for path in paths if path in parts]


def _guess_outputs(tree: Tree, layers: list[Part]) -> list[Part]:
    outputs = _declared_classifiers(tree)
    for part in tree.root.parts:
        is_classifier = has_word(part.name, _CLASSIFIER) and not part.method("get_classifier")
        is_output_layer = part.is_layer and has_word(part.name, _OUTPUT_LAYER)
        if (is_classifier or is_output_layer) and not _is_in_block(part):
            outputs += [layer for layer in part.layers if layer.matrices][-1:]
    if layers and not _is_in_block(layers[-1]) and (layers[-1].parent is tree.root or not outputs):
        outputs.append(layers[-1])
    return outputs


def _role_by_shape(location: Location) -> str:
    name, owner, shape = location.attribute, location.owner, location.parameter.value.shape
    is_table = "bias" in name or has_word(name, EMBEDDING)
    if len(shape) < 2 or is_table or owner.is_norm:
        return "other"
    if _is_vector(location) and not all(map(_is_vector, owner.own)):  # such as weight_norm's magnitude
        return "other"
    if "weight" not in name and not name.endswith("proj"):
        # Outside every list of blocks, a module of bare parameters holds tokens, such as Perceiver's latents.
        is_bare_matrix = owner.is_layer and is_numbered(owner) and not _is_vector(location)
        if not is_bare_matrix:
            return "other"
    if len(shape) != 3 or isinstance(owner.module, ConvBase):
        return "hidden"
    # Three dimensions are a stack of experts' matrices, or else the kernel of a 1D convolution.
    named_like_convolution = "conv" in f"{name} {owner.kind}".lower()
    return "hidden" if named_like_convolution else "experts"


def _is_vector(location: Location) -> bool:
    """Whether at most one dimension is longer than 1, as in a layer scale of the shape (96, 1, 1)."""
    return sum(length > 1 for length in location.parameter.value.shape) <= 1


def _is_in_block(part: Part) -> bool:
    """Whether `part` lies in a numbered module of several matrices, beside another of that class."""
    return any(above.name.isdecimal() and above.matrices > 1 and has_twin(above) for above in part.lineage)
