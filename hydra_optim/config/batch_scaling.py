"""Scaling a config's learning rates from the batch size that they were meant for to the actual one."""

import math

from hydra_optim.config import checks
from hydra_optim.config.reader import Options
from hydra_optim.errors import ConfigError, warn


def scale_to_batch(options: Options, batch_size: int | None) -> tuple[Options, str | None]:
    """The options with every absolute learning rate scaled, and a note for the plan, or None if nothing was scaled."""
    batch_size = checks.checked("batch_size", batch_size, checks.optional(checks.whole(1)))
    optimizer = options.optimizer
    if optimizer.base_batch_size is None:
        return options, None

    base, scaling = optimizer.base_batch_size, optimizer.batch_scaling
    if scaling == "none":
        if batch_size not in (None, base):
            warn(
                f"The config's learning rates are meant for a batch of {base}, and the batch is {batch_size}. To "
                f"scale them, set optimizer.batch_scaling=linear or sqrt. If optimizer.lr={float(optimizer.lr):g} is "
                f"right for this batch, set optimizer.base_batch_size={batch_size}."
            )
        return options, None
    if batch_size is None:
        raise ConfigError(
            f"optimizer.batch_scaling={scaling} needs the actual batch. Pass batch_size: the samples in one update, "
            "over all devices."
        )

    ratio = batch_size / base
    factor = ratio if scaling == "linear" else math.sqrt(ratio)
    scaled = Options(**{group: option.with_lr_times(factor) for group, option in vars(options).items()})
    # The learning rates are now meant for this batch, so the optimizer has no scaling left to ask for.
    scaled.optimizer.base_batch_size = batch_size
    scaled.optimizer.batch_scaling = "none"
    note = f"Learning rates are times {factor:.4g}, by {scaling} scaling from a batch of {base} to {batch_size}"
    return scaled, f"{note}: {_describe_lrs(scaled)}."


def _describe_lrs(options: Options) -> str:
    """The peak, the warm-up's start and the floor. A plan's table has only the first."""
    lrs = {"optimizer.lr": float(options.optimizer.lr)}
    lrs.update({f"schedule.{key}": getattr(options.schedule, key, 0) for key in ("warmup_lr", "min_lr")})
    return ", ".join(f"{key}={lr:.4g}" for key, lr in lrs.items() if lr)
