"""DeepSpeed puts tensors of its own into an optimizer's groups, which stand in for the model's parameters.

ZeRO gives a group flat *partitions*, each with this rank's share of many parameters, and calls `step` once for each.
Without ZeRO, a half-precision model's parameters are replaced by fp32 *copies*. Neither kind is an `nn.Parameter`.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hydra_optim.errors import ConfigError

_first_partitions: weakref.WeakKeyDictionary[torch.optim.Optimizer, Tensor] = weakref.WeakKeyDictionary()


def inner_optimizer(optimizer: Any) -> Any:
    """DeepSpeed and Accelerate wrap an optimizer."""
    while "optimizer" in vars(optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def is_stand_in(tensor: Tensor) -> bool:
    """Whether it could be one. Users may train plain tensors too."""
    return type(tensor) is Tensor and tensor.requires_grad and not isinstance(tensor, nn.Parameter)


def continues_update(optimizer: torch.optim.Optimizer) -> bool:
    """For whatever counts steps: whether this one is for a further partition, in an update that has begun."""
    held: list[Tensor] = []
    for group in optimizer.param_groups:
        held += group["params"][:2]
        if len(held) > 1:
            return False
    if not held or not is_stand_in(held[0]) or held[0].ndim != 1:
        return False
    return _first_partitions.setdefault(optimizer, held[0]) is not held[0]


def stages_error() -> ConfigError:
    return ConfigError(
        "DeepSpeed has put tensors of its own into the optimizer, so a rule's start and stop would not reach the "
        "model's parameters. Remove them, or use DDP or FSDP2."
    )


@contextmanager
def whole_shapes(model: nn.Module) -> Iterator[None]:
    """Under `deepspeed.zero.Init` every parameter is an empty vector. Show zeros in its real shape, in no memory."""
    partitioned: list[Any] = [param for param in model.parameters() if hasattr(param, "ds_shape")]
    emptied = [(param, param.data) for param in partitioned if param.shape != param.ds_shape]
    try:
        for param, data in emptied:
            param.data = data.new_zeros(()).expand(param.ds_shape)
        yield
    finally:
        for param, data in emptied:
            param.data = data
