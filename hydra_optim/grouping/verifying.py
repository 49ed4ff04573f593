"""`grouping.verify`: checking a plan's levels against the data flow of an example, or of the first real pass."""

from collections import defaultdict
from itertools import permutations

from torch import nn

from hydra_optim.errors import ConfigError, some, warn
from hydra_optim.grouping.depth import Reading, find_roots, fix_by_layers, read_structure
from hydra_optim.grouping.levels import combine
from hydra_optim.grouping.options import LayerDecay
from hydra_optim.grouping.patterns import Selector
from hydra_optim.grouping.plan import Check, Entry, Plan
from hydra_optim.structure.checking import Claim, Contradiction, find_contradictions
from hydra_optim.structure.clues import FlowClues
from hydra_optim.structure.first_pass import FirstPass, stop_waiting_for
from hydra_optim.structure.flow import Flow
from hydra_optim.structure.numbering import STEM_LEVEL

_MAX_FEEDERS_SHOWN = 3  # in the message about a contradiction


def verify_on_first_pass(plan: Plan, model: nn.Module) -> None:
    """If the plan's check is pending, let the model's first forward pass make it."""
    stop_waiting_for(model)
    settings = plan.settings
    if plan.check.status != "pending" or not isinstance(settings, LayerDecay):
        return

    def on_flow(flow: Flow) -> None:
        verify(plan, settings, flow, "the first pass")

    def on_failure(reason: str) -> None:
        plan.check = Check("unchecked", f"{reason}; pass example_inputs")

    FirstPass(model, on_flow, on_failure).wait()


def verify(plan: Plan, settings: LayerDecay, flow: Flow, source: str) -> None:
    """Set `plan.check`, and warn or raise if the flow contradicts the plan. `source` says where the flow is from."""
    select = Selector(flow.tree, strict=False).silent()
    # `grouping.layers` doesn't say which of its levels are one trunk, so the flow has to.
    reading = _read_flow(settings, select, flow) if settings.layers else None
    contradictions = find_contradictions(flow, _claims(plan, settings, select, reading))
    problem = _describe_contradictions(plan, contradictions) or _describe_stacked_towers(plan, flow, reading)
    if problem:
        plan.check = Check("contradicted", f"in {source}, {problem}")
        fix = _suggest_fix(settings, select, flow)
        message = f"Layer decay's levels contradict the model's data flow: {problem}. {fix}"
        if settings.verify == "error":
            raise ConfigError(message)
        warn(message)
        return
    reached = {parameter.name for parameter in flow.uses}
    detail = f"{source} reached {len(reached):,} of {len(flow.tree.parameters):,} parameters"
    plan.check = Check("checked" if _covers_trunks(plan, reached) else "unchecked", detail)


def _claims(plan: Plan, settings: LayerDecay, select: Selector, reading: Reading | None) -> dict[str, Claim]:
    """The levels to check, by parameter name. What `grouping.backbone` leaves out or a recipe places is skipped."""
    tree = select.tree
    numbered = {parameter.name for root in find_roots(settings, select) for parameter in tree.parameters_of(root)}
    traced = combine(tree, reading.numberings, ()) if reading else {}
    trunks = {parameter.name: level.trunk for parameter, level in traced.items()}
    claims = {}
    for entry in plan.entries:
        level = entry.level
        if level and entry.name in numbered and not level.by_convention:
            claims[entry.name] = Claim(
                trunk=trunks.get(entry.name, level.trunk) if level.depth else None,
                depth=level.depth,
                is_stem=level.level == STEM_LEVEL,
                is_frozen=bool(entry.frozen),
                from_timm=level.source == "group_matcher",
            )
    return claims


def _describe_stacked_towers(plan: Plan, flow: Flow, reading: Reading | None) -> str:
    """A sentence, if the levels put one trunk wholly below another that it doesn't feed."""
    if reading is None or len(reading.numberings) < 2:
        return ""
    clues, depths = FlowClues(flow), {entry.name: entry.depth for entry in plan.entries}
    trunks = [numbering.trunk for numbering in reading.numberings if numbering.trunk]
    for lower, upper in permutations(trunks, 2):
        last, first = lower.blocks[-1], upper.blocks[0]
        last_depth, first_depth = (depths[flow.tree.parameters_of(block)[0].name] for block in (last, first))
        both_ran = clues.reached(last) and clues.reached(first)
        if last_depth > first_depth > 0 and both_ran and not clues.feeds(last, first):
            return f"{lower} is listed below {upper}, but doesn't feed it"
    return ""


def _read_flow(settings: LayerDecay, select: Selector, flow: Flow) -> Reading | None:
    try:
        return read_structure(settings, select, set(), flow)
    except ConfigError:  # the model has no blocks, so only its user can number it
        return None


def _covers_trunks(plan: Plan, reached: set[str]) -> bool:
    """Whether the pass met more than half of the levels of each trunk that trains. LayerDrop skips a few."""
    levels: dict[str, set[int]] = defaultdict(set)
    met: dict[str, set[int]] = defaultdict(set)
    for entry in plan.entries:
        if entry.level and entry.level.depth and not entry.frozen:
            levels[entry.level.trunk].add(entry.level.level)
            if entry.name in reached:
                met[entry.level.trunk].add(entry.level.level)
    return all(2 * len(met[trunk]) > len(levels[trunk]) for trunk in levels)


def _describe_contradictions(plan: Plan, contradictions: list[Contradiction]) -> str:
    entries = {entry.name: entry for entry in plan.entries}

    def with_level(entry: Entry) -> str:
        return f"{entry.name} (level {entry.level.level})" if entry.level else entry.name

    fed_by = defaultdict(list)
    for contradiction in contradictions:
        fed_by[contradiction.feeder].append(with_level(entries[contradiction.fed]))
    sentences = [f"{with_level(entries[feeder])} feeds {some(fed, 2)}" for feeder, fed in fed_by.items()]
    shown = sentences[:_MAX_FEEDERS_SHOWN]
    if len(sentences) > len(shown):
        shown.append(f"and {len(sentences) - len(shown)} more")
    return "; ".join(shown)


def _suggest_fix(settings: LayerDecay, select: Selector, flow: Flow) -> str:
    if_meant = "If the levels are meant, set grouping.verify to off."
    reading = _read_flow(settings, select, flow)
    if reading is None:
        return f"List grouping.layers in the order in which they run. {if_meant}"
    example = "" if settings.layers else "Or pass example_inputs, and the data flow decides. "
    return f"To follow the data flow, add:\n  {fix_by_layers(settings, select, reading)}\n{example}{if_meant}"
