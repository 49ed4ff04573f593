"""Where a tensor's elements lie: in memory, on which kind of device, and across ranks."""

from typing import Any

import torch
from torch import Tensor

from hydra_optim.distributed import is_sharded as is_sharded
from hydra_optim.distributed import local as local
from hydra_optim.distributed import sharded_like
from hydra_optim.torch_private import devices_with_fused_kernels, guard_of

HALF_DTYPES = (torch.float16, torch.bfloat16)


def sharding_of(tensor: Any) -> tuple[Any, Any] | None:
    """A DTensor's mesh and placements, or None."""
    return (tensor.device_mesh, tensor.placements) if is_sharded(tensor) else None


def split_dimension(placement: Any) -> int | None:
    """The dimension that a DTensor's placement splits. `is_shard()` misses FSDP2's split over tensor parallelism."""
    return getattr(placement, "dim", None)


def placed_like(value: Tensor, weight: Any) -> Tensor:
    """`value` on `weight`'s device, and split across ranks as `weight` is."""
    if not is_sharded(weight) or is_sharded(value):
        return value.to(weight.device)
    from torch.distributed.tensor import Replicate

    def splits_alike(placement: Any) -> bool:
        dimension = split_dimension(placement)
        if dimension is None or dimension >= value.ndim:
            return False
        return bool(value.shape[dimension] == weight.shape[dimension])

    placements = [placement if splits_alike(placement) else Replicate() for placement in weight.placements]
    return sharded_like(weight, value, placements)


def same_layout(one: Tensor, other: Tensor) -> bool:
    """Whether the elements lie in the same order in memory. Fused kernels walk memory, and mix them up otherwise."""
    return one.stride() == other.stride() or (one.is_contiguous() and other.is_contiguous())


class ExpectedLayouts:
    """All that a kernel assumes of some tensors: their shapes, strides, dtypes and devices, and their own memory."""

    def __init__(self, tensors: list[Tensor]):
        self._expected = list(map(_layout_of, tensors))
        self._is_like_last_match = guard_of(tensors)

    def mismatches(self, tensors: list[Tensor]) -> list[int]:
        """The indices of the tensors that aren't as expected."""
        if self._is_like_last_match(*tensors):
            return []
        pairs = zip(tensors, self._expected, strict=True)
        indices = [index for index, (tensor, expected) in enumerate(pairs) if _layout_of(tensor) != expected]
        if not indices:
            self._is_like_last_match = guard_of(tensors)
        return indices


def _layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, is_wrapper(tensor)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is a subclass that runs its own operations, as a collective's pending result is. Its address is 0."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def flat(tensor: Tensor) -> Tensor | None:
    """A one-dimensional view in memory order, or None if the elements have gaps or overlap."""
    if tensor.is_contiguous():
        return tensor.view(-1)
    ordered = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return ordered.view(-1) if ordered.is_contiguous() else None


def is_dense(tensor: Tensor) -> bool:
    """Whether this rank's elements fill one stretch of memory, in any order."""
    shard = local(tensor)
    return shard.is_contiguous() or flat(shard.detach()) is not None


def can_fuse(weight: Tensor) -> bool:
    """Whether torch has fused optimizer kernels for it."""
    has_kernels = weight.device.type in devices_with_fused_kernels()
    return has_kernels and weight.is_floating_point() and is_dense(weight)


def one_at_a_time(device: torch.device) -> bool:
    """Whether to work on tensors one by one, and not in batches.

    The CPU gains from finishing a tensor while it is in cache, and an accelerator from few launches.
    """
    return device.type == "cpu"
