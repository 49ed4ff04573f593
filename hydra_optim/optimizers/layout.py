"""Where a tensor's elements lie: in memory, and across ranks."""

import sys
from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor, as FSDP2 makes. That module is slow to import, and needn't be."""
    module = sys.modules.get("torch.distributed.tensor") if type(tensor) is not Tensor else None
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's elements."""
    return tensor._local_tensor if hasattr(tensor, "_local_tensor") else tensor


def same_layout(one: Tensor, other: Tensor) -> bool:
    """Fused kernels walk memory, not indices: on the CPU they mix up elements if this is false."""
    return one.stride() == other.stride() or (one.is_contiguous() and other.is_contiguous())


def flat(tensor: Tensor) -> Tensor | None:
    """A one-dimensional view in memory order, or None if the elements have gaps or overlap."""
    if tensor.is_contiguous():
        return tensor.view(-1)
    ordered = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return ordered.view(-1) if ordered.is_contiguous() else None


def one_at_a_time(device: Any) -> bool:
    """The CPU gains from finishing a tensor while it is in cache; accelerators from few launches."""
    return bool(device.type == "cpu")
