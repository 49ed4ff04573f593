"""Where a data flow contradicts levels: within a trunk, levels must not fall along the way of the data."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from hydra_optim.structure.flow import Flow
from hydra_optim.structure.tree import NamedParameter


@dataclass(frozen=True)
class LevelClaim:
    """Where a plan puts one parameter: `depth` levels below the head, in `trunk` (None for the head)."""

    trunk: Hashable
    depth: int
    is_stem: bool
    is_frozen: bool
    from_timm: bool  # timm's `group_matcher` may give the layers between two stages to either stage


@dataclass(frozen=True)
class Contradiction:
    """`feeder` comes first in the data flow, but has the higher level."""

    feeder: NamedParameter
    fed: NamedParameter


@dataclass(frozen=True)
class _Highest:
    """The parameter nearest to the head, among those of one trunk that the data has met."""

    depth: int
    parameter: NamedParameter
    is_frozen: bool


def find_contradictions(flow: Flow, claims: Mapping[NamedParameter, LevelClaim]) -> list[Contradiction]:
    """The places where the data flows from a higher level into a lower one.

    A parameter is judged by its first use, so a block that runs again is no contradiction.
    """
    met: list[dict[Hashable, _Highest]] = []  # for each step, by trunk
    found = []
    for at, step in enumerate(flow.steps):
        before = _merge([met[earlier] for earlier in step.inputs])
        after = dict(before)
        for parameter in step.parameters:
            claim = claims.get(parameter)
            if claim is None or flow.uses[parameter][0] != at:
                continue
            is_shared = len(parameter.locations) > 1  # so it has the lowest level of its places, whenever it runs
            if not is_shared and (feeder := _contradicting_feeder(before, claim, step.is_linear_map)):
                found.append(Contradiction(feeder.parameter, parameter))
            _update_highest(after, claim, parameter)
        met.append(after)
    return found


def _merge(streams: list[dict[Hashable, _Highest]]) -> dict[Hashable, _Highest]:
    """For each trunk, the highest parameter that any of the joining streams has met."""
    merged: dict[Hashable, _Highest] = {}
    for stream in streams:
        for trunk, highest in stream.items():
            if trunk not in merged or highest.depth < merged[trunk].depth:
                merged[trunk] = highest
    return merged


def _contradicting_feeder(met: dict[Hashable, _Highest], claim: LevelClaim, is_linear_map: bool) -> _Highest | None:
    """A parameter that the data has already `met`, and whose level is too high to feed that of `claim`."""
    if claim.is_frozen and claim.is_stem:  # a frozen stem's level is only a guess, and sets no learning rate
        return None
    # A head that comes before all blocks is fine if they are frozen: it is then a new input layer, or a prompt.
    feeders = [met.get(claim.trunk)] if claim.is_frozen else [met.get(claim.trunk), met.get(None)]
    # A norm, a table or a stem that the first block uses may be one level lower than what feeds it.
    is_strict = is_linear_map and not claim.is_stem and not claim.from_timm
    allowed_fall = 0 if is_strict else 1
    for highest in filter(None, feeders):
        both_frozen = highest.is_frozen and claim.is_frozen
        if claim.depth - highest.depth > allowed_fall and not both_frozen:
            return highest
    return None


def _update_highest(met: dict[Hashable, _Highest], claim: LevelClaim, parameter: NamedParameter) -> None:
    """Note in `met` that the data has now passed `parameter`."""
    if claim.is_stem:  # nothing is lower than a stem, and two trunks may share one
        return
    trunks = [trunk for trunk in met if trunk is not None]
    if claim.trunk is None and trunks:
        # A head counts only for the trunks before it. It may well feed another, as LLaVA's projector does.
        met.pop(None, None)
    else:
        trunks = [claim.trunk]
    if claim.is_frozen and claim.trunk is None:  # a frozen head's level is only a guess, too
        return
    for trunk in trunks:
        if trunk not in met or claim.depth < met[trunk].depth:
            met[trunk] = _Highest(claim.depth, parameter, claim.is_frozen)
