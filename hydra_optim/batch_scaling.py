"""Scaling a config's learning rates from the batch size that they were meant for to the actual one."""

import dataclasses
import math

from hydra_optim.config import checks
from hydra_optim.config.nodes import ConfigGroups, Node
from hydra_optim.errors import ConfigError, warn


def scale_to_batch(groups: ConfigGroups, batch_size: int | None) -> tuple[ConfigGroups, str | None]:
    """The config with every absolute learning rate scaled, and a line for the plan if it was."""
    try:
        batch_size = checks.optional(checks.whole(1))(batch_size)
    except checks.Invalid as problem:
        raise ConfigError(f"batch_size={batch_size!r} {problem}") from None
    optimizer = groups.optimizer.settings
    if optimizer is None or optimizer.base_batch_size is None:
        return groups, None

    base, scaling = optimizer.base_batch_size, optimizer.batch_scaling
    if scaling == "none":
        if batch_size not in (None, base):
            warn(
                f"optimizer.lr={float(optimizer.lr):g} is meant for a batch of {base}, and the batch is {batch_size}. "
                "To scale it, set optimizer.batch_scaling=linear or sqrt. To keep it, set "
                "optimizer.base_batch_size=null."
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
    return scaled, f"Learning rates are times {factor:.4g}: {scaling} scaling from a batch of {base} to {batch_size}."


def _scale_node(node: Node, factor: float) -> Node:
    if node.settings is None:  # we can't know which of a user's own keys are learning rates
        return node
    return dataclasses.replace(node, settings=node.settings.with_lr_times(factor))
