"""The levels of one trunk: its blocks in order, and what lies around them.

`number_by_names` guesses from names and the order of declaration. `place_by_flow` then corrects all that a pass met.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from torch import nn

from hydra_optim.structure.blocks import NameClues
from hydra_optim.structure.flow import Flow, lowest_bit
from hydra_optim.structure.tree import Location, Part, Tree, is_container, is_embedding_layer
from hydra_optim.structure.trunks import Trunk, looks_like_input
from hydra_optim.structure.vocabulary import EMBEDDING, HEAD, POSITION, STEM, TRANSITION, has_word, split_number

STEM_LEVEL = 0
# What may give a trunk its levels, as a plan shows it.
BY_NAMES, BY_FLOW, BY_MATCHER = "structure", "data flow", "group_matcher"


@dataclass(eq=False)
class Numbering:
    """The stem is level 0, the blocks are 1 to N, and `top` is N + 1. What `levels` doesn't list is head."""

    scope: Part  # the module that holds the trunk
    top: int
    levels: dict[Location, int]
    source: str  # what gave the levels, as a plan shows it
    trunk: Trunk | None = None  # None if the levels were given, or the network has no blocks
    by_convention: dict[Location, str] = field(default_factory=dict)  # not placed as the data flows, but by this
    doubts: dict[Location, str] = field(default_factory=dict)  # the error to raise, if the level is to be used

    @property
    def stem(self) -> list[Location]:
        return [location for location, level in self.levels.items() if level == STEM_LEVEL]


def number_by_names(tree: Tree, trunk: Trunk, join_earlier: bool) -> Numbering:
    """Number a trunk's blocks, and place the rest of its module by the order of declaration.

    What comes before the blocks is stem. A layer between two blocks takes the level of the block in its own stage,
    or else of the later block. With `join_earlier` it always takes the earlier block's.
    """
    placer = _Placer(trunk, join_earlier)
    holders = {part for block in trunk.blocks for part in block.lineage}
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
    return Numbering(trunk.scope, placer.top + trunk.blocks_after, below_head, BY_NAMES, trunk)


def _block_to_join(holder: Part, earlier: Part, later: Part, join_earlier: bool) -> Part:
    """The block, `earlier` or `later`, whose level a layer between them takes.

    `holder` is the smallest module that holds both the layer and some block.
    """
    in_earlier_stage = holder.holds(earlier) and not holder.holds(later)
    return earlier if join_earlier or in_earlier_stage else later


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
        lists = [part.name for part in location.owner.children if isinstance(part.module, nn.ModuleList)]
        if name.startswith("mask") and any(other.startswith("decoder") for other in lists):
            return self.top  # MAE's mask token goes into its decoder
        return self._place(location.owner, blocks_before, named_like_stem)

    def _place(self, holder: Part, blocks_before: int, named_like_stem: bool) -> int:
        if 0 < blocks_before < len(self._declared_blocks):
            earlier, later = self._declared_blocks[blocks_before - 1 : blocks_before + 1]
            return self.level_of[_block_to_join(holder, earlier, later, self._join_earlier)]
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
        return levels

    def _spread_over_stages(self, name: str, layers: list[Part], stages: list[Part]) -> dict[Part, int]:
        """The levels of `layers`, a list called `name`, if it has one layer for each of the `stages`.

        A norm ends its stage. An embedding or a transition starts one, and the first stage may have none.
        """
        missing = len(stages) - len(layers)
        if missing not in (0, 1) or has_word(name, HEAD):
            return {}
        first_levels = [self._first_level(stage) for stage in stages]
        if all(layer.is_norm for layer in layers):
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
    path_up = [part for part in trunk.blocks[0].lineage if trunk.scope.holds(part)]
    for inner, part in pairwise(path_up):
        declared_before = part.children[: part.children.index(inner)]
        if any(looks_like_input(child) and not has_word(child.name, POSITION) for child in declared_before):
            return part
    return trunk.scope


@dataclass(frozen=True)
class _Place:
    """A level in one trunk. The head, which all trunks share, is `_HEAD`."""

    numbering: Numbering | None
    level: int

    @property
    def depth(self) -> int:
        return self.numbering.top - self.level if self.numbering else 0


_HEAD = _Place(None, 0)


class _TrunkFlow:
    """For each step of the flow, the levels of one trunk's blocks that feed it and that it feeds, as bit masks."""

    def __init__(self, flow: Flow, numbering: Numbering):
        self.numbering = numbering
        self.fixed = dict(numbering.levels)  # all that a timm model's matcher gives, or else the blocks' own levels
        if numbering.trunk:
            numbered = enumerate(numbering.trunk.blocks, 1)
            self.fixed = {location: level for level, block in numbered for location in flow.tree.under(block)}
        marks = [0] * len(flow.steps)
        self.first_steps: dict[int, int] = {}  # by level
        for location, level in self.fixed.items():
            if level != STEM_LEVEL:
                for step in flow.steps_of([location.parameter]):
                    marks[step] |= 1 << level
                    self.first_steps[level] = min(step, self.first_steps.get(level, step))
        self.fed_by = flow.upstream(marks)
        self.feeds = [mask | own for mask, own in zip(flow.downstream(marks), marks, strict=True)]
        # Every module on the way from the model down to a parameter with a fixed level.
        self.holders = set().union(*(location.owner.lineage for location in self.fixed))

    def previous_level(self, step: int) -> int:
        """The level of the last block that ends before `step`, or else the stem's."""
        highest_feeder = self.fed_by[step].bit_length() - 1
        level = max(STEM_LEVEL, highest_feeder)
        # A step may lie inside a block that doesn't own its parameter, as with a shared position bias.
        is_within_block = level != STEM_LEVEL and lowest_bit(self.feeds[step]) == level
        return level - 1 if is_within_block else level

    def next_level(self, step: int) -> int | None:
        """The level of the first block after `step`, if there is one."""
        previous = self.previous_level(step)
        later = self.feeds[step] >> (previous + 1)  # a model that runs in a loop also feeds earlier levels
        return previous + 1 + lowest_bit(later) if later else None


def place_by_flow(flow: Flow, numberings: list[Numbering], root: Part, join_earlier: bool) -> None:
    """Correct the guesses in `numberings` for everything under `root` that the flow can place."""
    trunks = [_TrunkFlow(flow, numbering) for numbering in numberings]
    fixed = {location for trunk in trunks for location in trunk.fixed}
    meets_blocks = _meets_blocks(flow, trunks)

    places: dict[Location, _Place] = {}
    loose = [location for location in flow.tree.under(root) if location not in fixed]
    for location in loose:
        steps = [step for step in flow.uses.get(location.parameter, ()) if meets_blocks[step]]
        if flow.is_placed(location.parameter) and location is not location.parameter.locations[0]:
            places[location] = _HEAD  # a second name for a module, whose first name gives the level
        elif steps:
            candidates = [_place(location, step, trunks, join_earlier) for step in steps]
            places[location] = max(candidates, key=lambda place: place.depth)
    for members in _lists_without_blocks(flow, root, fixed):
        for trunk in trunks:
            places.update(_paired_with_blocks(flow, members, trunk))
    places.update(_places_of_unreached(loose, places, {part for trunk in trunks for part in trunk.holders}))

    for numbering in numberings:
        numbering.source = BY_FLOW if numbering.trunk else numbering.source
        numbering.levels = {location: level for location, level in numbering.levels.items() if location not in places}
        numbering.levels |= {location: at.level for location, at in places.items() if at.numbering is numbering}


def _lists_without_blocks(flow: Flow, root: Part, fixed: set[Location]) -> Iterator[list[list[Location]]]:
    """Each list that has no blocks in it, as the parameters of each of its members."""
    for part in root.parts:
        if isinstance(part.module, nn.ModuleList | nn.ParameterList) and fixed.isdisjoint(flow.tree.under(part)):
            yield [[location] for location in part.own] + [flow.tree.under(child) for child in part.children]


def _paired_with_blocks(flow: Flow, members: list[list[Location]], trunk: _TrunkFlow) -> dict[Location, _Place]:
    """Give member i the level of block i, in a list such as `mlps` beside `attentions`, or one of adapters.

    Each member takes its block's input or its output, and goes back into the trunk. Heads on each block don't.
    """
    numbering = trunk.numbering
    run_lengths = [len(run.blocks) for run in numbering.trunk.runs] if numbering.trunk else []
    steps = [flow.steps_of(location.parameter for location in member) for member in members]
    has_one_per_block = len(members) in (*run_lengths, numbering.top - 1)
    if len(members) < 2 or not has_one_per_block or not all(steps):
        return {}
    inputs = [trunk.previous_level(max(member_steps)) for member_steps in steps]
    are_consecutive = inputs == list(range(inputs[0], inputs[0] + len(members)))
    return_to_trunk = all(trunk.next_level(max(member_steps)) for member_steps in steps[:-1])
    if not are_consecutive or not return_to_trunk:
        return {}
    run_starts = set(accumulate(run_lengths[:-1], initial=1))
    # The first member takes the output of a run's first block, or else that block's input.
    first_level = inputs[0] if inputs[0] in run_starts else inputs[0] + 1
    if first_level not in run_starts or first_level + len(members) > numbering.top:
        return {}
    numbered = enumerate(members, first_level)
    return {location: _Place(numbering, level) for level, member in numbered for location in member}


def _meets_blocks(flow: Flow, trunks: list[_TrunkFlow]) -> list[bool]:
    """For each step, whether its result is ever joined with a block's. If not, a kernel may have hidden the link."""
    after_block = [any(trunk.fed_by[step] for trunk in trunks) for step in range(len(flow.steps))]
    joined_later = flow.downstream(after_block)
    return [bool(after or later) for after, later in zip(after_block, joined_later, strict=True)]


def _place(location: Location, step: int, trunks: list[_TrunkFlow], join_earlier: bool) -> _Place:
    """Where one use of a parameter belongs: to the trunk that it feeds first, or else to the head."""
    next_levels = {trunk: level for trunk in trunks if (level := trunk.next_level(step))}
    if not next_levels:
        return _HEAD
    trunk = min(next_levels, key=lambda trunk: trunk.first_steps[next_levels[trunk]])
    numbering, previous, following = trunk.numbering, trunk.previous_level(step), next_levels[trunk]
    if previous == STEM_LEVEL:
        follows_other_trunk = any(other.fed_by[step] for other in trunks)
        if follows_other_trunk and not numbering.scope.holds(location.owner):
            return _HEAD  # it joins two trunks, as LLaVA's projector does
        feeds_first_block = following == min(trunk.first_steps)
        return _Place(numbering, STEM_LEVEL if feeds_first_block else following)
    if numbering.trunk is None:  # a timm model, numbered by its matcher
        is_timms_head = following == numbering.top - 1 and numbering.scope.holds(location.owner)
        return _HEAD if is_timms_head else _Place(numbering, following)
    earlier, later = (numbering.trunk.blocks[level - 1] for level in (previous, following))
    holder = next(part for part in location.owner.lineage if part in trunk.holders)
    ends_stage = _is_output_norm(location.owner, holder)
    block = _block_to_join(holder, earlier, later, join_earlier or ends_stage)
    return _Place(numbering, previous if block is earlier else following)


def _is_output_norm(layer: Part, holder: Part) -> bool:
    """Whether `layer` is a norm beside the stages, alone or in a list of norms, and not in a downsampling layer."""
    if not layer.is_norm or is_container(holder) or layer.parent is None:
        return False
    siblings = layer.parent.children
    return layer.parent is holder or (len(siblings) > 1 and all(sibling.is_norm for sibling in siblings))


def _places_of_unreached(
    loose: list[Location], places: dict[Location, _Place], holders: set[Part]
) -> dict[Location, _Place]:
    """A parameter that the pass missed goes with the rest of its module, if all of that is at one place."""
    places_in: dict[Part, set[_Place]] = defaultdict(set)
    for location, place in places.items():
        for part in location.owner.lineage:
            if part in holders:
                break
            places_in[part].add(place)
    found = {}
    for location in loose:
        nearest = next((places_in[part] for part in location.owner.lineage if part in places_in), set())
        if location not in places and len(nearest) == 1:
            (found[location],) = nearest
    return found
