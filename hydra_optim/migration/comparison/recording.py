"""What an optimizer gives each parameter group at each update of a run."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Curve = NDArray[np.float64]  # one value for each recorded update
Group = dict[str, Any]

_CHUNK = 4096  # updates. Equal curves are merged after each chunk, since some builders make a group per parameter.


@dataclass(eq=False)
class Curves:
    """The settings of one parameter group that a scheduler may move."""

    lr: Curve
    weight_decay: Curve
    momentum: Curve  # or the first beta

    def at(self, positions: Sequence[int]) -> "Curves":
        return Curves(self.lr[positions], self.weight_decay[positions], self.momentum[positions])


@dataclass(eq=False)
class GroupRun:
    """One parameter group over the run."""

    algorithm: str
    options: dict[str, Any]  # the algorithm's arguments, but for the learning rate and the weight decay
    peak_lr: float
    curves: Curves
    plateau_floor: float  # the lowest learning rate that a plateau schedule may drop to


@dataclass
class OptimizerRun:
    """One side of a comparison."""

    updates: Sequence[int]
    groups: dict[int, GroupRun]  # by the `id` of each parameter that trains
    default_options: dict[str, Any] = field(default_factory=dict)  # of the algorithm's constructor
    plateau: dict[str, Any] = field(default_factory=dict)  # the settings of a scheduler that follows a metric


def record(groups: list[Group], move_to: Callable[[int], None], updates: Sequence[int]) -> list[Curves]:
    """Each group's curves. `move_to(update)` must write that update's settings into `groups`."""
    distinct_chunks: dict[bytes, bytes] = {}
    # A list of chunks for each curve: all groups' learning rates, then their weight decays, then their momenta.
    chunks: list[list[bytes]] = [[] for _ in range(3 * len(groups))]
    for first in range(0, len(updates), _CHUNK):
        rows = array("d")
        for update in updates[first : first + _CHUNK]:
            move_to(update)
            rows.extend([group["lr"] for group in groups])
            rows.extend([group.get("weight_decay") or 0 for group in groups])
            rows.extend([_momentum(group) for group in groups])
        columns = np.array(rows).reshape(-1, len(chunks)).T
        for curve_chunks, column in zip(chunks, columns, strict=True):
            chunk = column.tobytes()
            curve_chunks.append(distinct_chunks.setdefault(chunk, chunk))

    joined = {parts: np.frombuffer(b"".join(parts)) for parts in set(map(tuple, chunks))}
    curves = [joined[tuple(parts)] for parts in chunks]
    return [Curves(*curves[index :: len(groups)]) for index in range(len(groups))]


def stated_peak_lr(group: Group) -> float:
    """What a torch scheduler has noted as the group's peak. Only `OneCycleLR` notes a `max_lr`."""
    return float(group.get("max_lr") or group.get("initial_lr") or 0)


def _momentum(group: Group) -> float:
    if group.get("betas"):
        return group["betas"][0] or 0
    return group.get("momentum") or 0
