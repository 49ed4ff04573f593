"""Naming any torch optimizer's algorithm, so that equal algorithms from different packages get one name."""

import inspect
from typing import Any

import torch

from hydra_optim.migration.comparison.recording import Group

# By package and class. torch's own classes go by their name in lower case.
_SAME_AS_OURS = {
    ("hydra_optim", "Lamb"): "lamb",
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
