"""Giving what is not a block its level, by the blocks that feed it and those that it feeds."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from torch import nn

from hydra_optim.structure.flow import Flow, lowest_bit
from hydra_optim.structure.numbering import STEM_LEVEL, Numbering
from hydra_optim.structure.placing_by_name import block_to_join, is_norm_of_layer
from hydra_optim.structure.tree import Location, Part, is_container, is_norm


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
        self.fixed = _fixed_levels(flow, numbering)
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
        self.holders = {part for location in self.fixed for part in location.owner.lineage()}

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


def place_by_flow(flow: Flow, numberings: list[Numbering], root: Part, *, join_earlier: bool = False) -> None:
    """Correct the guesses in `numberings` for everything under `root` that the flow can place."""
    trunks = [_TrunkFlow(flow, numbering) for numbering in numberings]
    fixed = {location for trunk in trunks for location in trunk.fixed}
    meets_blocks = _meets_blocks(flow, trunks)

    places: dict[Location, _Place] = {}
    loose = [location for location in flow.tree.under(root) if location not in fixed]
    for location in loose:
        steps = [step for step in flow.uses.get(location.parameter, ()) if meets_blocks[step]]
        if steps:
            candidates = [_place(location, step, trunks, join_earlier) for step in steps]
            places[location] = max(candidates, key=lambda place: place.depth)
    for members in _lists_without_blocks(flow, root, fixed):
        for trunk in trunks:
            places.update(_paired_with_blocks(flow, members, trunk))
    places.update(_places_of_unreached(loose, places, {part for trunk in trunks for part in trunk.holders}))

    for numbering in numberings:
        if numbering.trunk:
            numbering.source = "data flow"
    for location, place in places.items():
        for numbering in numberings:
            numbering.levels.pop(location, None)
        if place.numbering:
            place.numbering.levels[location] = place.level


def _fixed_levels(flow: Flow, numbering: Numbering) -> dict[Location, int]:
    """The blocks' own levels; or, for a timm model, all that its matcher gives."""
    if numbering.trunk is None:
        return dict(numbering.levels)
    numbered = enumerate(numbering.trunk.blocks, 1)
    return {location: level for level, block in numbered for location in flow.tree.under(block)}


def _lists_without_blocks(flow: Flow, root: Part, fixed: set[Location]) -> Iterator[list[list[Location]]]:
    """Each list that has no blocks in it, as the parameters of each of its members."""
    for part in root.walk():
        if isinstance(part.module, nn.ModuleList | nn.ParameterList) and fixed.isdisjoint(flow.tree.under(part)):
            yield [[location] for location in part.own] + [flow.tree.under(child) for child in part.children]


def _paired_with_blocks(flow: Flow, members: list[list[Location]], trunk: _TrunkFlow) -> dict[Location, _Place]:
    """Give member i the level of block i, in a list such as `mlps` beside `attentions`, or one of adapters.

    Each member takes its block's input or its output, and goes back into the trunk. Heads on each block don't.
    """
    numbering = trunk.numbering
    run_lengths = [len(run.blocks) for run in numbering.trunk.runs] if numbering.trunk else []
    steps = [flow.steps_of(location.parameter for location in member) for member in members]
    block_count = numbering.top - 1
    has_one_per_block = len(members) in (*run_lengths, block_count)
    if len(members) < 2 or not has_one_per_block or not all(steps):
        return {}
    inputs = [trunk.previous_level(min(member_steps)) for member_steps in steps]
    are_consecutive = inputs == list(range(inputs[0], inputs[0] + len(members)))
    if not are_consecutive:
        return {}
    return_to_trunk = all(trunk.next_level(max(member_steps)) for member_steps in steps[:-1])
    if not return_to_trunk:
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
        return _after_blocks(location, trunks)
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
    holder = next(part for part in location.owner.lineage() if part in trunk.holders)
    ends_stage = _is_output_norm(location.owner, holder)
    block = block_to_join(holder, earlier, later, join_earlier or ends_stage)
    return _Place(numbering, previous if block is earlier else following)


def _is_output_norm(layer: Part, holder: Part) -> bool:
    """Whether `layer` is a norm beside the stages, alone or in a list of norms, and not in a downsampling layer."""
    if not is_norm(layer) or is_container(holder) or layer.parent is None:
        return False
    return layer.parent is holder or all(map(is_norm, layer.parent.children))


def _after_blocks(location: Location, trunks: list[_TrunkFlow]) -> _Place:
    """A parameter that feeds no block is head, unless it is the norm of a last block that is a bare layer."""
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
