"""`grouping.verify`: holding a plan's levels against the data flow of an example, or of the first real pass."""

from collections import defaultdict
from collections.abc import Callable
from itertools import permutations
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from hydra_optim.errors import ConfigError, some, warn
from hydra_optim.grouping.contradictions import Contradiction, LevelClaim, find_contradictions
from hydra_optim.grouping.depth import LevelSource
from hydra_optim.grouping.levels import Levels, combine
from hydra_optim.grouping.new_weights import backbone_override
from hydra_optim.grouping.patterns import Selector
from hydra_optim.grouping.plan import PlanCheck, PlanEntry
from hydra_optim.structure.blocks import FlowClues
from hydra_optim.structure.first_pass import FirstPass
from hydra_optim.structure.flow import Flow
from hydra_optim.structure.placement import BY_MATCHER, BY_NAMES, STEM_LEVEL, Numbering
from hydra_optim.structure.tracer import Untraceable, first_line, trace
from hydra_optim.structure.tree import NamedParameter, Part, Tree
from hydra_optim.structure.view import ModelView

_MAX_SENTENCES = 3  # in the message about a contradiction
EXAMPLE = "the example"  # the origin of the flow that a plan was made from
_IF_MEANT = "If the levels are meant, set grouping.verify to off."


class LevelCheck(PlanCheck):
    """The check of layer decay's levels. A contradiction is an error if it `raises`, and otherwise a warning."""

    def __init__(self, tree: Tree, entries: list[PlanEntry], source: LevelSource, *, raises: bool):
        super().__init__("pending", "the first uncompiled forward pass after build will do it")
        self._tree, self._source, self._raises = tree, source, raises
        self._entries = {entry.named: entry for entry in entries}
        self._select = Selector(tree).silent()
        self._first_pass: FirstPass | None = None
        self._guard: RemovableHandle | None = None
        self._refusal = ""  # once this is raised, so is every update

    def watch_first_pass(self, model: nn.Module) -> None:
        if self.status in ("pending", "unchecked"):
            self._first_pass = FirstPass(self._tree, self._on_first_pass, self._give_up)
            self._first_pass.wait(model)

    def guard_updates(self, optimizer: torch.optim.Optimizer) -> None:
        if self._first_pass:
            self._guard = optimizer.register_step_pre_hook(torch.compiler.disable(self._before_update))

    def hold_against(self, view: ModelView, origin: str) -> None:
        """Set the status from the view's flow, and object to a contradiction. `origin` says where the flow is from."""
        flow = view.flow
        assert flow is not None
        is_from_flow = origin == EXAMPLE and not self._source.layers
        numberings = [] if is_from_flow else self._read(view)
        traced = combine(self._tree, numberings, ()) if numberings else {}
        if doubts := [level.doubt for at, level in traced.items() if level.doubt and self._entries[at].uses_level]:
            self.status, self.detail = "unchecked", f"{origin} shows blocks that may be new or pretrained"
            self._object(doubts[0])
            return
        problem = self._describe(find_contradictions(flow, self._claims(traced)))
        is_whole = self._covers_trunks(flow)
        if self._source.layers and view.flow_clues:  # the user may well leave blocks in the head
            problem = problem or self._describe_stacked_towers(view.flow_clues, numberings)
        elif is_whole and not is_from_flow and not problem:
            problem = self._describe_differences(flow, numberings, traced)
            if problem and flow.has_gaps:
                self._give_up(f"its first pass was seen only in pieces, by which {problem}")
                return
        if problem:
            self.status, self.detail = "contradicted", f"in {origin}, {problem}"
            self._object(f"Layer decay's levels contradict the model's data flow: {problem}. {self._fix(view)}")
            return
        self.status = "checked" if is_whole else "unchecked"
        self.detail = f"{origin} reached {len(flow.uses):,} of {len(self._entries):,} parameters"

    def _on_first_pass(self, flow: Flow) -> None:
        self.hold_against(ModelView(self._tree, flow), "the first pass")
        if self._guard:
            self._guard.remove()

    def _before_update(self, *_: Any) -> None:
        """Trace the first batch, if its pass couldn't be watched."""
        if self._refusal:
            raise ConfigError(self._refusal)
        example = self._first_pass.take_example() if self._first_pass else None
        if example is None:
            return
        self._first_pass = None
        try:
            flow = self._trace(example)
        except (ConfigError, Untraceable) as error:
            self._give_up(f"its first batch can't be traced ({first_line(error.__cause__ or error)})")
        else:
            self.hold_against(ModelView(self._tree, flow), "the first batch")

    def _trace(self, example: Callable[[], Any]) -> Flow:
        try:
            return trace(self._tree, example)
        except ConfigError:  # the batch's dtype may suit the model only under autocast, which has ended by now
            with torch.autocast(self._tree.parameters[0].value.device.type, cache_enabled=False):
                return trace(self._tree, example)

    def _give_up(self, reason: str) -> None:
        """No flow will come. Levels that the user or a timm model stated can do without, and guessed ones can't."""
        self.status, self.detail = "unchecked", f"{reason}; pass example_inputs"
        if any(entry.level and entry.level.source == BY_NAMES for entry in self._entries.values()):
            self._object(
                f"Layer decay guessed its levels from names, and can't check them: {reason}. Pass example_inputs. "
                "Or read the plan, and set grouping.verify to off."
            )

    def _object(self, message: str) -> None:
        if self._raises:
            self._refusal = message
            raise ConfigError(message)
        warn(message)

    def _read(self, view: ModelView) -> list[Numbering]:
        try:
            return self._source.read(view, self._select, set())
        except ConfigError:  # the model has no blocks, so only its user can number it
            return []

    def _claims(self, traced: Levels) -> dict[NamedParameter, LevelClaim]:
        """The levels to check. What is new, outside `grouping.backbone` or set by a recipe or a rule is skipped."""
        tree = self._tree
        numbered = [parameter for root in self._source.roots(self._select) for parameter in tree.parameters_of(root)]
        # `grouping.layers` doesn't say which of its levels are one trunk, so the flow has to.
        trunks = traced if self._source.layers else {}
        claims = {}
        for parameter in numbered:
            entry = self._entries[parameter]
            level = entry.level
            is_new = level and not level.depth and traced.get(parameter, level).by_convention
            if level and not level.by_convention and not is_new and not entry.ignores_level:
                claims[parameter] = LevelClaim(
                    trunk=trunks.get(parameter, level).trunk if level.depth else None,
                    depth=level.depth,
                    is_stem=level.level == STEM_LEVEL,
                    is_frozen=bool(entry.frozen),
                    from_timm=level.source == BY_MATCHER,
                )
        return claims

    def _covers_trunks(self, flow: Flow) -> bool:
        """Whether the pass met more than half of the levels of each trunk that trains. LayerDrop skips a few."""
        levels: dict[str, set[int]] = defaultdict(set)
        met: dict[str, set[int]] = defaultdict(set)
        for parameter, entry in self._entries.items():
            if entry.level and entry.level.depth and not entry.frozen:
                levels[entry.level.trunk].add(entry.level.level)
                if parameter in flow.uses:
                    met[entry.level.trunk].add(entry.level.level)
        return all(2 * len(met[trunk]) > len(levels[trunk]) for trunk in levels)

    def _describe(self, contradictions: list[Contradiction]) -> str:
        def with_level(parameter: NamedParameter) -> str:
            level = self._entries[parameter].level
            return f"{parameter.name} (level {level.level})" if level else parameter.name

        fed_by = defaultdict(list)
        for contradiction in contradictions:
            fed_by[contradiction.feeder].append(with_level(contradiction.fed))
        return _first_few([f"{with_level(feeder)} feeds {some(fed, 2)}" for feeder, fed in fed_by.items()])

    def _describe_differences(self, flow: Flow, numberings: list[Numbering], traced: Levels) -> str:
        """A sentence, if the flow gives other levels to parameters that it met, and that train."""
        if not numberings:
            uses_levels = any(entry.place.depth and entry.uses_level for entry in self._entries.values())
            return "the flow shows no blocks that follow each other" if uses_levels else ""
        tree = self._tree
        blocks = [block for numbering in numberings if numbering.trunk for block in numbering.trunk.blocks]
        in_blocks = {parameter for block in blocks for parameter in tree.parameters_of(block)}
        blocks_are_frozen = bool(blocks) and all(self._entries[parameter].frozen for parameter in in_blocks)
        misplaced = defaultdict(list)
        for parameter in flow.uses:
            entry, right = self._entries[parameter], traced[parameter]
            is_new_input_layer = blocks_are_frozen and not entry.place.depth
            if not entry.uses_level or is_new_input_layer:
                continue
            is_beside_blocks = bool(blocks) and parameter not in in_blocks  # it may go with either neighbour
            if abs(entry.place.depth - right.depth) > is_beside_blocks:
                misplaced[entry.place.depth, right.depth].append(parameter.name)
        return _first_few(
            [
                f"the plan has {some(names, 2)} {_below_head(planned)}, and the flow {_below_head(right)}"
                for (planned, right), names in misplaced.items()
            ]
        )

    def _describe_stacked_towers(self, clues: FlowClues, numberings: list[Numbering]) -> str:
        """A sentence, if the levels put one trunk wholly below another that it doesn't feed."""
        trunks = [numbering.trunk for numbering in numberings if numbering.trunk]
        for lower, upper in permutations(trunks, 2):
            last, first = lower.blocks[-1], upper.blocks[0]
            entries = (self._entries[self._tree.parameters_of(block)[0]] for block in (last, first))
            last_depth, first_depth = (entry.place.depth for entry in entries)
            both_ran = clues.reached(last) and clues.reached(first)
            if last_depth > first_depth > 0 and both_ran and not clues.feeds(last, first):
                return f"{lower} is listed below {upper}, but doesn't feed it"
        return ""

    def _fix(self, view: ModelView) -> str:
        numberings = self._read(view)
        if not numberings:
            return f"List grouping.layers in the order in which they run. {_IF_MEANT}"
        example = "" if self._source.layers else "Or pass example_inputs, and the data flow decides. "
        line = self._source.line_for(view.tree, numberings)
        return f"To follow the data flow, add:\n  {line}\n{self._backbone_fix(numberings)}{example}{_IF_MEANT}"

    def _backbone_fix(self, numberings: list[Numbering]) -> str:
        """A sentence, if the flow only adds a stem or another trunk, outside the modules that hold the plan's."""
        if self._source.layers or self._source.backbone:
            return ""
        holders: dict[str, Part] = {}  # by trunk
        for parameter, entry in self._entries.items():
            if entry.level and entry.level.depth:
                owner = parameter.locations[0].owner
                so_far = holders.get(entry.level.trunk, owner)
                holders[entry.level.trunk] = next(part for part in so_far.lineage if part.holds(owner))
        inside = {parameter for part in holders.values() for parameter in self._tree.parameters_of(part)}
        traced = combine(self._tree, numberings, ())
        added = {at for at, level in traced.items() if level.depth and not self._entries[at].place.depth}
        trunks = {traced[at].trunk for at in inside if traced[at].depth}
        has_adapters = any(traced[at].trunk in trunks and traced[at].level != STEM_LEVEL for at in added)
        if not inside or not added or added & inside or has_adapters:
            return ""
        return f"If all outside {some(holders.values())} is new, set {backbone_override(list(holders.values()))}. "


def _below_head(depth: int) -> str:
    return f"{depth} level(s) below the head" if depth else "in the head"


def _first_few(sentences: list[str]) -> str:
    more = len(sentences) - _MAX_SENTENCES
    return "; ".join(sentences[:_MAX_SENTENCES] + ([f"and {more} more"] if more > 0 else []))
