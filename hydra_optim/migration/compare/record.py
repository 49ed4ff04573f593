"""What an optimizer gives each parameter group over a run: its algorithm, its options, and its curves."""

import inspect
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Curve = NDArray[np.float64]  # one value for each recorded update
Group = dict[str, Any]

_CHUNK = 4096  # updates. Equal curves are merged after each chunk, since some builders make a group per parameter.

# By package and class. torch's own classes go by their name in lower case.
_SAME_AS_OURS = {
    ("hydra_optim", "Lamb"): "lamb",
    ("hydra_optim", "Lion"): "lion",
    ("hydra_optim", "MuonWithAdamW"): "muon",
    ("timm", "Lamb"): "lamb",
    ("timm", "Lars"): "lars",
    ("timm", "Lion"): "lion",
    ("timm", "AdamWLegacy"): "adamw",
    ("apex", "FusedSGD"): "sgd",
    ("apex", "FusedAdam"): "adam",
    ("apex", "FusedLAMB"): "lamb",
}

# These choose how the arithmetic is done, or are compared apart from the other options.
_NOT_OPTIONS = ("lr", "weight_decay", "foreach", "fused", "capturable", "differentiable")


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


def record_curves(groups: list[Group], move_to: Callable[[int], None], updates: Sequence[int]) -> list[Curves]:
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


def algorithm_class(optimizer: torch.optim.Optimizer) -> type:
    """The class that defines the algorithm. Projects subclass torch's to add such things as a clip."""
    classes = [cls for cls in type(optimizer).__mro__ if cls is not torch.optim.Optimizer]
    for cls in classes:
        package, class_name = _origin(cls)
        if (package, class_name) in _SAME_AS_OURS or package in ("torch", "timm"):
            return cls
    return type(optimizer)


def name_of(optimizer: torch.optim.Optimizer, group: Group) -> str:
    """The name of our option, if we have one for it."""
    package, class_name = _origin(algorithm_class(optimizer))
    if package == "torch":
        name = class_name.lower()
    else:
        name = _SAME_AS_OURS.get((package, class_name), f"{package}'s {class_name}")
    is_decoupled = group.get("decoupled_weight_decay") or getattr(optimizer, "adam_w_mode", False)
    return "adamw" if name == "adam" and is_decoupled else name


def options_of(optimizer: torch.optim.Optimizer, group: Group) -> dict[str, Any]:
    """The algorithm's options in `group`: the keys that the optimizer has a default for. It reads no others."""
    options = {key: _plain(group.get(key)) for key in optimizer.defaults if key not in _NOT_OPTIONS}
    if name_of(optimizer, group) in ("adam", "adamw"):
        options.pop("decoupled_weight_decay", None)  # `name_of` tells adam from adamw by it
    if not options.get("corrected_weight_decay"):
        options.pop("max_lr_snapshot", None)  # timm's copy of the learning rate, which only that option reads
    return options


def default_options_of(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    parameters = inspect.signature(algorithm_class(optimizer)).parameters
    return {name: _plain(parameter.default) for name, parameter in parameters.items()}


def _origin(cls: type) -> tuple[str, str]:
    """The class's top-level package, and its name."""
    return cls.__module__.partition(".")[0], cls.__name__


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value
