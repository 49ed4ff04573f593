"""Checking levels against a data flow: within a trunk, levels must not fall along the way of the data."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from hydra_optim.structure.flow import Flow


@dataclass(frozen=True)
class Claim:
    """What a plan says of one parameter: it lies `depth` levels below the head, in `trunk` (None for the head)."""

    trunk: Hashable
    depth: int
    is_stem: bool
    is_frozen: bool
    is_timms: bool  # a matcher may give the layers between two stages to either


@dataclass(frozen=True)
class Contradiction:
    feeder: str
    fed: str


@dataclass(frozen=True)
class _Highest:
    """The parameter nearest to the head, among those of one trunk that the data has met."""

    depth: int
    name: str
    is_frozen: bool


def find_contradictions(flow: Flow, claims: Mapping[str, Claim]) -> list[Contradiction]:
    """`claims` are by name. A parameter is judged by its first use, so a tied output layer is no contradiction."""
    met: list[dict[Hashable, _Highest]] = []  # for each step, by trunk
    found = []
    for at, step in enumerate(flow.steps):
        before = _merge([met[earlier] for earlier in step.inputs])
        after = dict(before)
        for parameter in step.parameters:
            claim = claims.get(parameter.name)
            if claim is None or flow.uses[parameter][0] != at:
                continue
            if feeder := _too_high(before, claim, step.is_linear_map):
                found.append(Contradiction(feeder.name, parameter.name))
            _meet(after, claim, parameter.name)
        met.append(after)
    return found


def _merge(streams: list[dict[Hashable, _Highest]]) -> dict[Hashable, _Highest]:
    merged: dict[Hashable, _Highest] = {}
    for stream in streams:
        for trunk, highest in stream.items():
            if trunk not in merged or highest.depth < merged[trunk].depth:
                merged[trunk] = highest
    return merged


def _too_high(met: dict[Hashable, _Highest], claim: Claim, is_linear_map: bool) -> _Highest | None:
    if claim.is_frozen and claim.is_stem:  # only a guess, and of no consequence
        return None
    # A norm, a table or a stem that the first block uses may be one level lower than what feeds it.
    is_strict = is_linear_map and not claim.is_stem and not claim.is_timms
    allowed_fall = 0 if is_strict else 1
    for highest in filter(None, (met.get(claim.trunk), met.get(None))):
        both_frozen = highest.is_frozen and claim.is_frozen
        if claim.depth - highest.depth > allowed_fall and not both_frozen:
            return highest
    return None


def _meet(met: dict[Hashable, _Highest], claim: Claim, name: str) -> None:
    if claim.is_stem:  # nothing is lower, and two trunks may share it
        return
    trunks = [trunk for trunk in met if trunk is not None]
    if claim.trunk is None and trunks:
        # It is the head of the trunks before it, and may well feed another, as LLaVA's projector does.
        met.pop(None, None)
    else:
        trunks = [claim.trunk]
    if claim.is_frozen and claim.trunk is None:  # likewise a guess of no consequence
        return
    for trunk in trunks:
        if trunk not in met or claim.depth < met[trunk].depth:
            met[trunk] = _Highest(claim.depth, name, claim.is_frozen)
