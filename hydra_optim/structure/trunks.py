"""Which runs of blocks could be trunks, and which are by their names: those with an input layer of their own.

A data flow can't tell a new decoder from the pretrained trunk, so `traced_trunks` starts from the same candidates.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from torch import nn

from hydra_optim.errors import ConfigError, some
from hydra_optim.structure.blocks import FULL_BLOCK, SMALL_BLOCK, BlockRun, FlowClues, NameClues, find_runs, nested_run
from hydra_optim.structure.tree import NamedParameter, Part, Tree, convolutions, is_container, is_embedding_layer
from hydra_optim.structure.vocabulary import HEAD, POSITION, QUERY, STEM, TRUNK, has_word

_MAX_IMAGE_CHANNELS = 4  # RGB and one more
# A task's decoder has tables too, with a row for each mask or feature level. SAM's and Mask2Former's have 1 to 4.
_MAX_FIXED_TOKENS = 4
_MAX_MLP_MATRICES = 3  # a gated MLP has three. With attention, a block has at least four
_WAY_UP = re.compile(r"up(?!er|date)|dec(?![a-z])")  # of a U-Net: `up1`, `upsamplers`, `dec1`


@dataclass(eq=False)
class Trunk:
    """Runs that follow each other, and `scope`, the part within which to look for their stem."""

    runs: list[BlockRun]
    scope: Part
    decoders: list[BlockRun] = field(default_factory=list)  # these are head, even if declared between its blocks
    blocks: list[Part] = field(init=False)
    blocks_after: int = 0  # those of another trunk, into which its stream merges

    def __post_init__(self) -> None:
        self.blocks = [block for run in self.runs for block in run.blocks]

    def extend(self, run: BlockRun) -> None:
        self.runs.append(run)
        self.blocks += run.blocks

    def __str__(self) -> str:
        return f"{self.blocks[0]} to {self.blocks[-1]}"


def candidate_runs(root: Part, clues: NameClues, known: Collection[Part]) -> tuple[list[BlockRun], list[BlockRun]]:
    """The best runs outside the `known` trunks: of full blocks, or else of small ones.

    If there are none, the second list has the runs in a head, which count only if the model has no other depth.
    """
    in_head: list[BlockRun] = []
    nested = None if known else nested_run(root, clues)
    for min_matrices in (FULL_BLOCK, SMALL_BLOCK):
        found = find_runs(root, clues, [nested.parent] if nested else known, min_matrices)
        found += [nested] if nested else []
        runs = [run for run in found if len(run.blocks) > 1]
        if isinstance(clues, FlowClues):  # a flow can also place a lone block, which its class gives away
            kinds = {block.kind for run in runs for block in run.blocks if not is_container(block)}
            runs = [run for run in found if run in runs or run.blocks[0].kind in kinds]
        outside_head = [run for run in runs if not _is_in_head(run, root)]
        best = [run for run in outside_head if not _is_in_stem(run, root, outside_head, clues)]
        if len(best) == 1:
            return [_adapted_run(best[0], root, clues, known) or best[0]], []
        if best or known:  # beside a known trunk, only full blocks count
            return best, []
        is_one_block = len(found) == 1 and 2 * found[0].blocks[0].matrices > root.matrices
        if min_matrices == FULL_BLOCK and not runs and is_one_block:
            return found, []
        in_head = in_head or runs
    return [], in_head


def _adapted_run(run: BlockRun, root: Part, clues: NameClues, known: Collection[Part]) -> BlockRun | None:
    """If `run` is a list of adapters, the run that they adapt.

    Adapters have no norms. The blocks that they adapt have a norm and only one matrix, but are larger.
    """
    if any(block.norms for block in run.blocks):
        return None
    for other in find_runs(root, clues, known, SMALL_BLOCK):
        first = other.blocks[0]
        has_small_blocks = first.matrices == SMALL_BLOCK and first.norms > 0
        if has_small_blocks and len(other.blocks) == len(run.blocks) and size_of(first) > size_of(run.blocks[0]):
            return other
    return None


def _branch(run: BlockRun, root: Part) -> list[Part]:
    """The modules around `run`, up to `root`, but without those that hold all of `root`'s parameters."""
    return [part for part in run.enclosure.lineage if root.holds(part) and len(part.span) < len(root.span)]


def _is_decoder(part: Part) -> bool:
    return "decoder" in part.name.lower() or part.kind.endswith("Decoder")


def is_in_decoder(run: BlockRun, root: Part) -> bool:
    return any(map(_is_decoder, _branch(run, root)))


def _is_in_head(run: BlockRun, root: Part) -> bool:
    for part in _branch(run, root):
        # A convolutional decoder is a segmentation head. A transformer's may be a trunk, as T5's is.
        if _is_decoder(part) and convolutions(run.blocks[0]):
            return True
        name = part.name.replace("decoder", "").replace("Decoder", "")
        is_head = has_word(name, HEAD) and not has_word(name, TRUNK)
        if (is_head or part.kind.endswith("Head")) and not inputs_beside(run, part, ()):
            return True
    return False


def _is_in_stem(run: BlockRun, root: Part, runs: list[BlockRun], clues: NameClues) -> bool:
    """Whether `run` lies in a part named like a stem, and more blocks follow, as in a hybrid ViT."""
    later = [other for other in runs if clues.position(other.blocks[0]) > clues.position(run.blocks[0])]
    for part in _branch(run, root):
        is_stem = has_word(part.name, STEM) or part.kind.endswith(("Embed", "Embeddings", "Stem"))
        if is_stem and part.parent and any(part.parent.holds(other.enclosure) for other in later):
            return True
    return False


def scope_of(part: Part, root: Part, others: Collection[Part]) -> Part:
    """The largest part that holds `part` and none of `others`."""
    free = [above for above in part.lineage if root.holds(above) and not any(map(above.holds, others))]
    return free[-1] if free else part


def looks_like_input(part: Part) -> bool:
    """Whether `part` looks like the first layer of a network: it takes tokens, patches or pixels."""
    if has_word(part.name, HEAD, QUERY):
        return False
    if has_word(part.name, STEM) or is_embedding_layer(part):
        return True
    if part.is_layer:
        return any(convolution.in_channels <= _MAX_IMAGE_CHANNELS for convolution in convolutions(part))
    return looks_like_input(part.children[0])


def inputs_beside(run: BlockRun, scope: Part, others: Collection[Part]) -> list[Part]:
    """The parts within `scope` that look like `run`'s input layer, and hold none of `others`.

    The candidates are the first block, its siblings, and the siblings of the modules around it.
    """
    path_up = [part for part in run.blocks[0].lineage if scope.holds(part)]
    beside = [child for part in path_up[1:] for child in part.children if child not in path_up]
    free = [child for child in beside if not any(child.holds(other) for other in others)]
    return list(filter(looks_like_input, [run.blocks[0], *free]))


def size_of(part: Part) -> int:
    return sum(parameter.numel() for parameter in part.module.parameters())


def without_new_branches(trunks: list[Trunk], known: Collection[Part]) -> list[Trunk]:
    """`trunks` without the MLPs beside real towers, such as one for tabular input. Those are new, and so head."""

    def is_tower(trunk: Trunk) -> bool:
        return not all(map(_is_mlp, trunk.blocks)) or bool(inputs_beside(trunk.runs[0], trunk.scope, known))

    towers = list(filter(is_tower, trunks))
    has_real_tower = known or any(not _is_mlp(trunk.blocks[0]) for trunk in towers)
    return towers if has_real_tower else trunks


def _is_mlp(block: Part) -> bool:
    matrices = [layer for layer in block.layers if layer.matrices]
    has_only_linear = all(any(isinstance(part.module, nn.Linear) for part in layer.parts) for layer in matrices)
    return has_only_linear and block.matrices <= _MAX_MLP_MATRICES


def example_needed(doubt: str) -> ConfigError:
    return ConfigError(
        f"Layer decay {doubt}. Pass example_inputs, and the data flow decides. Or list the levels in "
        "grouping.layers, or the trunks in grouping.backbone."
    )


def guess_trunks(
    tree: Tree, root: Part, runs: list[BlockRun], known: Collection[Part], frozen: set[NamedParameter]
) -> list[Trunk]:
    """The trunks among the `runs` under `root`, besides the `known` ones. Raises where names can't tell."""

    def trains(part: Part) -> bool:
        return not frozen.issuperset(tree.parameters_of(part))

    trunks, unclear = _guess(root, runs, known)
    if unclear:  # nothing depends on the levels of what is frozen, such as a teacher beside its student
        trained_runs = [run for run in runs if any(map(trains, run.blocks))]
        trunks, still_unclear = _guess(root, trained_runs, list(filter(trains, known)))
        if still_unclear:
            raise example_needed(f"found several runs of blocks, and can't tell how {some(unclear)} join up")
    return trunks


def _guess(root: Part, runs: list[BlockRun], known: Collection[Part]) -> tuple[list[Trunk], list[BlockRun]]:
    """The trunks, and the runs of which names can't tell how they join those."""
    if len(runs) == 1 and not known:
        return [Trunk(runs, root)], []
    trunks = [trunk for run in runs if (trunk := self_contained_trunk(run, root, runs, known))]
    rest = [run for run in runs if not any(run in trunk.runs for trunk in trunks)]
    # Runs without an input of their own work on a trunk's output, and so are head. But an input layer that no trunk
    # has taken could be theirs.
    taken = [*known, *(trunk.scope for trunk in trunks)]
    if not rest or (taken and not _has_stray_input(root, taken)):
        return trunks, []
    # Otherwise all is clear only if what is left over is called a decoder, as in MAE or a U-Net, and reads no tokens.
    left_over = sorted(rest, key=lambda run: run.blocks[0].span.start)
    trunks = trunks if taken else [Trunk([left_over.pop(0)], root, decoders=left_over)]
    is_clear = all(_is_task_decoder(run, root, taken) for run in left_over)
    return trunks, [] if is_clear else rest


def _is_task_decoder(run: BlockRun, root: Part, taken: Collection[Part]) -> bool:
    is_way_up = any(_WAY_UP.match(part.name) for part in run.blocks[0].lineage)
    tables = filter(is_embedding_layer, inputs_beside(run, root, taken))
    return (is_way_up or is_in_decoder(run, root)) and not any(map(_could_read_tokens, tables))


def self_contained_trunk(run: BlockRun, root: Part, runs: list[BlockRun], known: Collection[Part]) -> Trunk | None:
    """`run` as a trunk, if one module holds it and its input, and no other run."""
    others = [*known, *(other.enclosure for other in runs if other is not run)]
    scope = scope_of(run.enclosure, root, others)
    if any(map(scope.holds, others)):
        return None
    parent = scope.parent
    if parent and isinstance(parent.module, nn.Sequential) and scope is not parent.children[0]:
        return None  # it takes the output of the part before it
    inputs = inputs_beside(run, scope, others)
    if is_in_decoder(run, root):
        inputs = [part for part in inputs if _could_read_tokens(part)]
    # What is declared before all other runs, and called an encoder, has nothing else to work on.
    is_first = all(scope.span.start < other.span.start for other in others)
    is_first_encoder = is_first and has_word(scope.name, TRUNK) and not _has_stray_input(root, [scope, *others])
    return Trunk([run], scope) if inputs or is_first_encoder else None


def _could_read_tokens(part: Part) -> bool:
    """Whether a decoder's input layer could read a sequence, as T5's does."""
    if has_word(part.name, POSITION) or "class" in part.name:
        return False
    if is_embedding_layer(part):
        rows = next(part.module.parameters()).shape[0]
        return rows > _MAX_FIXED_TOKENS or "embed_tokens" in part.name
    return part.matrices == 1 or any(map(is_embedding_layer, part.parts))


def _has_stray_input(part: Part, taken: Collection[Part]) -> bool:
    """Whether `part` has an input layer or a token outside its heads and the `taken` parts."""
    if any(has_word(location.attribute, STEM) for location in part.own):
        return True
    for child in part.children:
        if child in taken or has_word(child.name, HEAD):
            continue
        is_stray = looks_like_input(child) and not any(map(child.holds, taken))
        if is_stray or (not child.is_layer and _has_stray_input(child, taken)):
            return True
    return False
