"""A user's own optimizer, named by `_target_`, inside our step."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hydra_optim.config.schema import parse
from hydra_optim.errors import ConfigError
from hydra_optim.optimizers import options
from hydra_optim.optimizers.backends.base import GradientTransform
from hydra_optim.optimizers.optimizer import Optimizer

STEP_KEYS = options.STEP_KEYS  # the keys of the user's node that are for our step


def wrap(
    target: Callable[..., Any],
    make: Callable[..., torch.optim.Optimizer],
    step_keys: dict[str, Any],
    groups: list[dict[str, Any]],
    clip: GradientTransform | None,
    penalty: GradientTransform | None,
    model: nn.Module,
) -> Optimizer:
    """`make` is `target` with its keys bound. `step_keys` has those of `STEP_KEYS` that the node sets."""
    name = getattr(target, "__name__", "your own optimizer").lower()
    if getattr(target, "step", None) is torch.optim.LBFGS.step:
        raise ConfigError(f"optimizer._target_ is {name}, which evaluates the loss many times a step.")
    keeps_own_masters = "master_weights" in inspect.signature(target).parameters
    settings = parse(options.Optimizer, {"master_weights": not keeps_own_masters, **step_keys}, "optimizer")
    return Optimizer(make, groups, name=name, clip=clip, penalty=penalty, model=model, **settings.step_arguments())
