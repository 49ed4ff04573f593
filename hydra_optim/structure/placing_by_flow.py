"""Giving what is not a block its level, by the blocks that feed it and those that it feeds."""

from collections import defaultdict
from dataclasses import dataclass

from hydra_optim.structure.clues import FlowClues
from hydra_optim.structure.flow import Flow, lowest_bit
from hydra_optim.structure.numbering import STEM_LEVEL, Numbering
from hydra_optim.structure.placing_by_name import block_to_join, is_norm_of_layer
from hydra_optim.structure.tree import Location, Part, is_container, is_norm
from hydra_optim.structure.trunks import Trunk, parallel_lists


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

    def __init__(self, clues: FlowClues, numbering: Numbering):
        flow = clues.flow
        self.numbering = numbering
        self.fixed = _fixed_levels(clues, numbering)
        marks = [0] * len(flow.steps)
        self.first_steps: dict[int, int] = {}  # by level
        for location, level in self.fixed.items():
            if level != STEM_LEVEL:
                for step in flow.steps_of([location.parameter]):
                    marks[step] |= 1 << level
                    self.first_steps[level] = min(step, self.first_steps.get(level, step))
        self.fed_by = flow.upstream(marks)
        self.feeds = [mask | own for mask, own in zip(flow.downstream(marks), marks, strict=True)]
        self.holders = {part for location in self.fixed for part in location.owner.lineage()}

    def previous_level(self, step: int) -> int:
        """That of the last block before `step`, or the stem's. A shared position bias is used within a block."""
        level = max(STEM_LEVEL, self.fed_by[step].bit_length() - 1)
        is_within_block = level != STEM_LEVEL and lowest_bit(self.feeds[step]) == level
        return level - 1 if is_within_block else level

    def next_level(self, step: int) -> int | None:
        """That of the first block after `step`. A model that runs in a loop also feeds earlier ones."""
        previous = self.previous_level(step)
        later = self.feeds[step] >> (previous + 1)
        return previous + 1 + lowest_bit(later) if later else None


def place_by_flow(clues: FlowClues, numberings: list[Numbering], root: Part, *, join_earlier: bool = False) -> None:
    """Correct the guesses in `numberings` for everything under `root` that the flow can place."""
    flow = clues.flow
    trunks = [_TrunkFlow(clues, numbering) for numbering in numberings]
    fixed = {location for trunk in trunks for location in trunk.fixed}
    meets_blocks = _meets_blocks(flow, trunks)

    places: dict[Location, _Place] = {}
    loose = [location for location in flow.tree.under(root) if location not in fixed]
    for location in loose:
        steps = [step for step in flow.uses.get(location.parameter, ()) if meets_blocks[step]]
        if steps:
            candidates = [_place(location, step, trunks, join_earlier) for step in steps]
            places[location] = max(candidates, key=lambda place: place.depth)
    for trunk in trunks:
        trunk.numbering.levels.update(trunk.fixed)
    places.update(_places_of_unreached(loose, places, {part for trunk in trunks for part in trunk.holders}))

    for numbering in numberings:
        if numbering.trunk:
            numbering.source = "data flow"
    for location, place in places.items():
        for numbering in numberings:
            numbering.levels.pop(location, None)
        if place.numbering:
            place.numbering.levels[location] = place.level


def _fixed_levels(clues: FlowClues, numbering: Numbering) -> dict[Location, int]:
    """The blocks' own levels; or, for a timm model, all that its matcher gives."""
    if numbering.trunk is None:
        return dict(numbering.levels)
    level_of = {block: level for level, block in enumerate(numbering.trunk.blocks, 1)}
    level_of.update(_paired_with_blocks(clues, numbering.trunk, level_of))
    return {location: level for part, level in level_of.items() for location in clues.flow.tree.under(part)}


def _paired_with_blocks(clues: FlowClues, trunk: Trunk, level_of: dict[Part, int]) -> dict[Part, int]:
    """The members of lists such as `mlps` beside `attentions`, if each runs in turn with the block of its index."""
    paired: dict[Part, int] = {}
    for run in trunk.runs:
        for other in parallel_lists(run):
            if _take_turns(clues, run.blocks, other.children):
                paired.update(zip(other.children, map(level_of.__getitem__, run.blocks), strict=True))
    return paired


def _take_turns(clues: FlowClues, blocks: list[Part], members: list[Part]) -> bool:
    """Whether they form one chain, in which each member comes right after its block, or each right before it."""
    if not all(map(clues.reached, members)):
        return False
    for one, other in ((blocks, members), (members, blocks)):
        in_turn = [part for pair in zip(one, other, strict=True) for part in pair]
        if len(clues.split_chains(in_turn)) == 1:
            return True
    return False


def _meets_blocks(flow: Flow, trunks: list[_TrunkFlow]) -> list[bool]:
    """For each step, whether its result is ever joined with a block's. If not, a kernel may have hidden the link."""
    after_block = [any(trunk.fed_by[step] for trunk in trunks) for step in range(len(flow.steps))]
    joined_later = flow.downstream(after_block)
    return [bool(after or later) for after, later in zip(after_block, joined_later, strict=True)]


def _place(location: Location, step: int, trunks: list[_TrunkFlow], join_earlier: bool) -> _Place:
    """Where one use of a parameter belongs: to the trunk that it feeds first, or else to the head."""
    fed = {trunk: level for trunk in trunks if (level := trunk.next_level(step))}
    if not fed:
        return _after_blocks(location, trunks)
    trunk = min(fed, key=lambda trunk: trunk.first_steps[fed[trunk]])
    numbering, previous, following = trunk.numbering, trunk.previous_level(step), fed[trunk]
    if previous == STEM_LEVEL:
        follows_other_trunk = any(other.fed_by[step] for other in trunks)
        if follows_other_trunk and not numbering.scope.holds(location.owner):
            return _HEAD  # it joins two trunks, as LLaVA's projector does
        is_stem = following == min(trunk.first_steps)
        return _Place(numbering, STEM_LEVEL if is_stem else following)
    if numbering.trunk is None:
        is_timms_head = following == numbering.top - 1 and numbering.scope.holds(location.owner)
        return _HEAD if is_timms_head else _Place(numbering, following)
    earlier, later = (numbering.trunk.blocks[level - 1] for level in (previous, following))
    holder = next(part for part in location.owner.lineage() if part in trunk.holders)
    ends_stage = _is_output_norm(location.owner, holder)
    block = block_to_join(holder, earlier, later, join_earlier or ends_stage)
    return _Place(numbering, previous if block is earlier else following)


def _is_output_norm(layer: Part, holder: Part) -> bool:
    """A norm that stands beside the stages, alone or in a list of norms, and not in a downsampling layer."""
    if not is_norm(layer) or is_container(holder) or layer.parent is None:
        return False
    return layer.parent is holder or all(map(is_norm, layer.parent.children))


def _after_blocks(location: Location, trunks: list[_TrunkFlow]) -> _Place:
    for numbering in (trunk.numbering for trunk in trunks):
        if numbering.trunk and is_norm_of_layer(location.owner, numbering.trunk.blocks[-1]):
            return _Place(numbering, numbering.top - 1)
    return _HEAD


def _places_of_unreached(
    loose: list[Location], places: dict[Location, _Place], holders: set[Part]
) -> dict[Location, _Place]:
    """A parameter that the pass missed goes with the rest of its module, if all of that is at one place."""
    places_in: dict[Part, set[_Place]] = defaultdict(set)
    for location, place in places.items():
        for part in location.owner.lineage():
            if part in holders:
                break
            places_in[part].add(place)
    found = {}
    for location in loose:
        nearest = next((places_in[part] for part in location.owner.lineage() if part in places_in), set())
        if location not in places and len(nearest) == 1:
            (found[location],) = nearest
    return found
