"""Scaling a config's learning rates from the batch size that they were meant for to the actual one."""

import dataclasses
import math
import numbers
import re
from typing import Any

from hydra_optim.config import checks
from hydra_optim.config.nodes import ConfigGroups, Node
from hydra_optim.errors import ConfigError, some, warn

# For a user's own `_target_`, whose keys we know only by name: `max_lr`, `eta_min` and the like.
_LEARNING_RATE_KEY = re.compile(r"(^|_)(lrs?|eta|learning_rate)(_|$)")


def check_count(name: str, value: Any) -> int | None:
    """An optional argument that counts something, such as `batch_size`. It may be one of NumPy's integers."""
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    try:
        return checks.optional(checks.whole(1))(int(value) if is_integer else value)
    except checks.Invalid as problem:
        raise ConfigError(f"{name}={value!r} {problem}") from None


def scale_to_batch(groups: ConfigGroups, batch_size: int | None) -> tuple[ConfigGroups, str | None]:
    """The config with every absolute learning rate scaled, and a note for the plan, or None if nothing was scaled."""
    batch_size = check_count("batch_size", batch_size)
    optimizer = groups.optimizer.settings
    if optimizer is None or optimizer.base_batch_size is None:
        return groups, None

    base, scaling = optimizer.base_batch_size, optimizer.batch_scaling
    if scaling == "none":
        if batch_size not in (None, base):
            warn(
                f"The config's learning rates are meant for a batch of {base}, and the batch is {batch_size}. To "
                f"scale them, set optimizer.batch_scaling=linear or sqrt. If optimizer.lr={float(optimizer.lr):g} is "
                f"right for this batch, set optimizer.base_batch_size={batch_size}."
            )
        return groups, None
    if batch_size is None:
        raise ConfigError(
            f"optimizer.batch_scaling={scaling} needs the actual batch. Pass batch_size: the samples in one update, "
            "over all devices."
        )

    ratio = batch_size / base
    factor = ratio if scaling == "linear" else math.sqrt(ratio)
    scaled = ConfigGroups(**{group: _scale_node(node, factor) for group, node in vars(groups).items()})
    # The learning rates are now meant for this batch, so the optimizer has no scaling left to ask for.
    scaled.optimizer.settings.base_batch_size = batch_size
    scaled.optimizer.settings.batch_scaling = "none"
    note = f"Learning rates are times {factor:.4g}, by {scaling} scaling from a batch of {base} to {batch_size}"
    return scaled, f"{note}: {_describe_lrs(scaled)}."


def _scale_node(node: Node, factor: float) -> Node:
    if node.settings is not None:
        return dataclasses.replace(node, settings=node.settings.with_lr_times(factor))
    unscaled = [f"{node.group}.{key}" for key, value in node.keys.items() if value and _LEARNING_RATE_KEY.search(key)]
    if unscaled and factor != 1:
        warn(
            f"optimizer.batch_scaling leaves {some(unscaled)} alone, since {node.group} is your own _target_. Multiply "
            f"its learning rates by {factor:.4g} yourself."
        )
    return node


def _describe_lrs(groups: ConfigGroups) -> str:
    """The peak, the warm-up's start and the floor. A plan's table has only the first."""
    lrs = {"optimizer.lr": float(groups.optimizer.settings.lr)}
    if schedule := groups.schedule.settings:
        lrs.update({"schedule.warmup_lr": schedule.warmup_lr, "schedule.min_lr": schedule.min_lr})
    return ", ".join(f"{key}={lr:.4g}" for key, lr in lrs.items() if lr)
