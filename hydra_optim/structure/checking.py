"""Checking levels against a data flow: no parameter may feed one of its trunk that is more than a level lower."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from hydra_optim.structure.flow import Flow

# The layers between two stages may go with either, so one level proves nothing.
_TOLERANCE = 1


@dataclass(frozen=True)
class Claim:
    """What a plan says of one parameter: it lies `depth` levels below the head, in `trunk` (None for the head)."""

    trunk: Hashable
    depth: int
    is_stem: bool
    is_frozen: bool  # then its level is of no consequence


@dataclass(frozen=True)
class Contradiction:
    feeder: str
    fed: str


@dataclass(frozen=True)
class _Highest:
    """The parameter nearest to the head, among those of one trunk that the data has met."""

    depth: int
    name: str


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
            feeder = _too_high(before, claim)
            if feeder and not claim.is_frozen:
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


def _too_high(met: dict[Hashable, _Highest], claim: Claim) -> _Highest | None:
    for highest in (met.get(claim.trunk), met.get(None)):
        if highest and highest.depth + _TOLERANCE < claim.depth:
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
    if claim.is_frozen:
        return
    for trunk in trunks:
        if trunk not in met or claim.depth < met[trunk].depth:
            met[trunk] = _Highest(claim.depth, name)
