"""Guessing the level of what is not a block, from where it is declared and what it is called."""

from bisect import bisect_left, bisect_right
from itertools import pairwise

from torch import nn

from hydra_optim.structure.clues import NameClues
from hydra_optim.structure.numbering import STEM_LEVEL, Numbering
from hydra_optim.structure.tree import Location, Part, Tree, is_container, is_embedding_layer, is_norm
from hydra_optim.structure.trunks import Trunk, looks_like_input, parallel_lists
from hydra_optim.structure.vocabulary import EMBEDDING, HEAD, POSITION, STEM, TRANSITION, has_word, split_number


def number_by_names(tree: Tree, trunk: Trunk, *, join_earlier: bool = False) -> Numbering:
    """Number a trunk's blocks, and place the rest of its module by the order of declaration.

    What comes before the blocks is stem. A layer between two blocks takes the level of the block in its own stage,
    or else of the later block. With `join_earlier` it always takes the earlier block's.
    """
    placer = _Placer(trunk, join_earlier)
    holders = {part for block in trunk.blocks for part in block.lineage()}
    levels: dict[Location, int] = {}

    def visit(part: Part) -> None:
        if part not in holders:
            levels.update(dict.fromkeys(tree.under(part), placer.place_part(part)))
        elif part not in placer.level_of:
            levels.update({location: placer.place_parameter(location) for location in part.own})
            for child in part.children:
                visit(child)

    visit(trunk.scope)
    for part, level in {**placer.place_side_lists(), **placer.level_of}.items():
        levels.update(dict.fromkeys(tree.under(part), level))
    below_head = {location: level for location, level in levels.items() if level < placer.top}
    return Numbering(trunk.scope, placer.top, below_head, "structure", trunk)


def block_to_join(holder: Part, earlier: Part, later: Part, join_earlier: bool) -> Part:
    """The block, `earlier` or `later`, whose level a layer between them takes.

    `holder` is the smallest module that holds both the layer and some block.
    """
    in_earlier_stage = holder.holds(earlier) and not holder.holds(later)
    return earlier if join_earlier or in_earlier_stage else later


def is_norm_of_layer(part: Part, block: Part) -> bool:
    """Whether `block` is a bare layer, as in VGG, and `part` is the norm right after it, which shares its level."""
    is_next = part.parent is block.parent and part.span.start == block.span.stop
    return block.is_layer and is_next and is_norm(part)


class _Placer:
    """Gives a level to the modules and parameters that lie outside one trunk's blocks."""

    def __init__(self, trunk: Trunk, join_earlier: bool):
        self._trunk, self._join_earlier = trunk, join_earlier
        self.level_of = {block: level for level, block in enumerate(trunk.blocks, 1)}
        self.top = len(self.level_of) + 1
        self._declared_blocks = sorted(self.level_of, key=lambda block: block.span.start)
        self._block_starts = [block.span.start for block in self._declared_blocks]
        self._backbone = _backbone(trunk)

    def place_part(self, part: Part) -> int:
        assert part.parent is not None  # it holds no block, so it isn't the root
        blocks_before = bisect_right(self._block_starts, part.span.start)
        between_blocks = 0 < blocks_before < len(self._block_starts)
        could_be_head = part.matrices or not between_blocks  # a mere norm between two blocks is never head
        if could_be_head and has_word(part.name, HEAD):
            return self.top
        if any(part.holds(decoder.blocks[0]) for decoder in self._trunk.decoders):
            return self.top
        if is_norm_of_layer(part, self._declared_blocks[-1]):
            return self.level_of[self._declared_blocks[-1]]
        looks_like_stem = has_word(part.name, STEM) or is_embedding_layer(part)
        return self._place(part.parent, blocks_before, looks_like_stem)

    def place_parameter(self, location: Location) -> int:
        """The level of a parameter that a module holds directly, beside its blocks.

        Such parameters have no order among the module's children, so names and shapes tell which are tokens.
        """
        name = location.attribute
        blocks_before = bisect_left(self._block_starts, location.owner.span.start)
        named_like_stem = has_word(name, STEM)
        shaped_like_token = location.parameter.value.ndim > 1 and "proj" not in name
        is_token = (named_like_stem or shaped_like_token) and not has_word(name, HEAD)
        if blocks_before == 0 and not is_token:
            return self.top
        if name.startswith("mask") and any(map(_is_list_of_decoder_blocks, location.owner.children)):
            return self.top  # MAE's mask token goes into its decoder
        return self._place(location.owner, blocks_before, named_like_stem)

    def _place(self, holder: Part, blocks_before: int, named_like_stem: bool) -> int:
        if 0 < blocks_before < len(self._declared_blocks):
            earlier, later = self._declared_blocks[blocks_before - 1 : blocks_before + 1]
            return self.level_of[block_to_join(holder, earlier, later, self._join_earlier)]
        if not holder.holds(self._declared_blocks[0]):
            return self.top  # the end of the last stage, whatever it is called
        before_blocks = blocks_before == 0
        if self._backbone.holds(holder):
            is_stem = named_like_stem or before_blocks
        else:
            is_stem = named_like_stem and before_blocks
        return STEM_LEVEL if is_stem else self.top

    def place_side_lists(self) -> dict[Part, int]:
        """The levels of layers that are listed apart, one a stage or block: `downsample_layers.2`, `patch_embed3`."""
        levels = {}
        for run in self._trunk.runs:
            for name, layers in _lists_beside(run.parent, run.members).items():
                levels.update(self._spread_over_stages(name, layers, run.members))
            if self._trunk.has_parallel_lists:
                for other in parallel_lists(run):
                    for member, block in zip(other.children, run.blocks, strict=True):
                        levels[member] = self.level_of[block]
        return levels

    def _spread_over_stages(self, name: str, layers: list[Part], stages: list[Part]) -> dict[Part, int]:
        """The levels of `layers`, a list called `name`, if it has one layer for each of the `stages`.

        A norm ends its stage. An embedding or a transition starts one, and the first stage may have none.
        """
        missing = len(stages) - len(layers)
        if missing not in (0, 1) or has_word(name, HEAD):
            return {}
        first_levels = [self._first_level(stage) for stage in stages]
        if all(map(is_norm, layers)):
            last_levels = [level - 1 for level in first_levels[1:]]
            return dict(zip(layers, [*last_levels, self.top], strict=False))
        if not has_word(name, EMBEDDING, TRANSITION):
            return {}
        levels = [level - 1 for level in first_levels] if self._join_earlier else first_levels
        if levels[0] == STEM_LEVEL + 1:  # the layer before the first block is the stem
            levels[0] = STEM_LEVEL
        return dict(zip(layers, levels[missing:], strict=True))

    def _first_level(self, stage: Part) -> int:
        return self.level_of[self._declared_blocks[bisect_left(self._block_starts, stage.span.start)]]


def _is_list_of_decoder_blocks(part: Part) -> bool:
    return part.name.startswith("decoder") and isinstance(part.module, nn.ModuleList)


def _lists_beside(parent: Part, stages: list[Part]) -> dict[str, list[Part]]:
    """By name, the sequences that stand beside the sequence `stages`."""
    if is_container(parent) and parent.parent is not None:
        # A Sequential runs its members itself, so they can't be spread over the stages.
        lists = [other for other in parent.parent.children if isinstance(other.module, nn.ModuleList)]
        return {other.name: other.children for other in lists if other is not parent}
    numbers = {split_number(stage.name)[1] for stage in stages}
    found = {}
    for sequence in NameClues().sequences(parent):
        has_their_numbers = all(split_number(part.name)[1] in numbers for part in sequence)
        if len(sequence) > 1 and has_their_numbers and set(stages).isdisjoint(sequence):
            found[split_number(sequence[0].name)[0]] = sequence
    return found


def _backbone(trunk: Trunk) -> Part:
    """The smallest part with the blocks and an input layer. Wrappers add only heads to it."""
    path_up = [part for part in trunk.blocks[0].lineage() if trunk.scope.holds(part)]
    for inner, part in pairwise(path_up):
        declared_before = part.children[: part.children.index(inner)]
        if any(looks_like_input(child) and not has_word(child.name, POSITION) for child in declared_before):
            return part
    return trunk.scope
