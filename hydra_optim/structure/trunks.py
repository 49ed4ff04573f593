"""What both ways of finding trunks share: which runs of blocks could be trunks at all.

A data flow can't tell a new decoder from the pretrained trunk, so names count here even after a pass.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from torch import nn

from hydra_optim.structure.blocks import FULL_BLOCK, SMALL_BLOCK, Run, find_layer_runs, find_runs
from hydra_optim.structure.clues import NameClues
from hydra_optim.structure.tree import Part, convolutions, is_embedding_layer
from hydra_optim.structure.vocabulary import HEAD, QUERY, STEM, TRUNK, has_word

_MAX_IMAGE_CHANNELS = 4  # RGB and one more
# Blocks that continue a trunk are at least this share of its last block's size. MAE's decoder is at 0.44, and a
# ResNet's stages only grow.
_MIN_CONTINUING_SIZE = 0.5


@dataclass(eq=False)
class Trunk:
    """Runs that follow each other, and `scope`, the part within which to look for their stem."""

    runs: list[Run]
    scope: Part
    has_parallel_lists: bool = False  # such as `attentions` and `mlps`, of which `runs` has only the first
    decoders: list[Run] = field(default_factory=list)  # these are head, even if declared between its blocks
    blocks: list[Part] = field(init=False)

    def __post_init__(self) -> None:
        self.blocks = [block for run in self.runs for block in run.blocks]

    def extend(self, run: Run) -> None:
        self.runs.append(run)
        self.blocks += run.blocks

    def __str__(self) -> str:
        return f"{self.blocks[0]} to {self.blocks[-1]}"


def candidate_runs(root: Part, clues: NameClues, known: Collection[Part]) -> list[Run]:
    """The best runs outside the `known` trunks: of full blocks, or else of small ones, or else of bare layers."""
    searches = (
        lambda: find_runs(root, clues, known, FULL_BLOCK),
        lambda: find_runs(root, clues, known, SMALL_BLOCK),
        lambda: find_layer_runs(root, clues, known),
    )
    in_reserve: list[Run] = []  # runs in a head or a stem, which count only if no search finds others
    for search in searches:
        found = search()
        runs = [run for run in found if len(run.blocks) > 1]
        outside_head = [run for run in runs if not _is_in_head(run, root)]
        best = [run for run in outside_head if not _is_in_stem(run, root, outside_head, clues)]
        if len(best) == 1:
            return [_adapted_run(best[0], root, clues, known) or best[0]]
        if best:
            return best
        if known:  # beside a known trunk, only full blocks count
            return []
        searched_full_blocks = search is searches[0]
        if searched_full_blocks and not runs and _is_only_block(found, root):
            return found
        in_reserve = in_reserve or runs
    return in_reserve


def _adapted_run(run: Run, root: Part, clues: NameClues, known: Collection[Part]) -> Run | None:
    """If `run` is a list of adapters, the run that they adapt.

    Adapters have no norms. The blocks that they adapt have a norm and only one matrix, but are larger.
    """
    if any(block.norms for block in run.blocks):
        return None
    for other in find_runs(root, clues, known, SMALL_BLOCK):
        first = other.blocks[0]
        has_small_blocks = first.matrices == SMALL_BLOCK and first.norms > 0
        if has_small_blocks and len(other.blocks) == len(run.blocks) and _size(first) > _size(run.blocks[0]):
            return other
    return None


def _is_only_block(found: list[Run], root: Part) -> bool:
    """Whether `root` is a network of one block, which has most of its matrices."""
    return len(found) == 1 and 2 * found[0].blocks[0].matrices > root.matrices


def _branch(run: Run, root: Part) -> list[Part]:
    """The modules around `run`, up to `root`, but without those that hold all of `root`'s parameters."""
    return [part for part in run.enclosure.lineage() if root.holds(part) and len(part.span) < len(root.span)]


def _is_decoder(part: Part) -> bool:
    return "decoder" in part.name.lower() or part.kind.endswith("Decoder")


def is_in_decoder(run: Run, root: Part) -> bool:
    return any(map(_is_decoder, _branch(run, root)))


def _is_in_head(run: Run, root: Part) -> bool:
    for part in _branch(run, root):
        # A convolutional decoder is a segmentation head. A transformer's may be a trunk, as T5's is.
        if _is_decoder(part) and convolutions(run.blocks[0]):
            return True
        name = part.name.replace("decoder", "").replace("Decoder", "")
        is_head = has_word(name, HEAD) and not has_word(name, TRUNK)
        if (is_head or part.kind.endswith("Head")) and not inputs_beside(run, part, ()):
            return True
    return False


def _is_in_stem(run: Run, root: Part, runs: list[Run], clues: NameClues) -> bool:
    """Whether `run` lies in a part named like a stem, and more blocks follow, as in a hybrid ViT."""
    later = [other for other in runs if clues.position(other.blocks[0]) > clues.position(run.blocks[0])]
    for part in _branch(run, root):
        is_stem = has_word(part.name, STEM) or part.kind.endswith(("Embed", "Embeddings", "Stem"))
        if is_stem and part.parent and any(part.parent.holds(other.enclosure) for other in later):
            return True
    return False


def scope_of(part: Part, root: Part, others: Collection[Part]) -> Part:
    """The largest part that holds `part` and none of `others`."""
    scope = part
    for above in part.lineage():
        if not root.holds(above) or any(above.holds(other) for other in others):
            break
        scope = above
    return scope


def looks_like_input(part: Part) -> bool:
    """Whether `part` looks like the first layer of a network: it takes tokens, patches or pixels."""
    if has_word(part.name, HEAD, QUERY):
        return False
    if has_word(part.name, STEM) or is_embedding_layer(part):
        return True
    if part.is_layer:
        return any(convolution.in_channels <= _MAX_IMAGE_CHANNELS for convolution in convolutions(part))
    return looks_like_input(part.children[0])


def inputs_beside(run: Run, scope: Part, others: Collection[Part]) -> list[Part]:
    """The parts within `scope` that look like `run`'s input layer, and hold none of `others`.

    The candidates are the first block, its siblings, and the siblings of the modules around it.
    """
    path_up = [part for part in run.blocks[0].lineage() if scope.holds(part)]
    beside = [child for part in path_up[1:] for child in part.children if child not in path_up]
    free = [child for child in beside if not any(child.holds(other) for other in others)]
    return list(filter(looks_like_input, [run.blocks[0], *free]))


def could_continue(trunk: Trunk, run: Run, root: Part) -> bool:
    """Whether `run`, which takes the trunk's output, may be more of the trunk: it is no decoder, and not small."""
    if is_in_decoder(run, root) and not is_in_decoder(trunk.runs[-1], root):
        return False
    return max(map(_size, run.blocks)) >= _MIN_CONTINUING_SIZE * _size(trunk.blocks[-1])


def _size(part: Part) -> int:
    return sum(parameter.numel() for parameter in part.module.parameters())


def parallel_lists(run: Run) -> list[Part]:
    """The ModuleLists beside the run's own that have one member for each of its blocks."""
    own = run.parent
    if run.members != run.blocks or own.parent is None or not isinstance(own.module, nn.ModuleList):
        return []
    lists = [other for other in own.parent.children if other is not own and isinstance(other.module, nn.ModuleList)]
    return [other for other in lists if len(other.children) == len(run.blocks)]
