"""What a built-in algorithm's update with torch's operations is given."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hydra_optim.optimizers.layout import is_sharded, local
from hydra_optim.optimizers.table import TableEntry
from hydra_optim.torch_private import foreach


class Batch:
    """Parameters that one call of a kernel updates: they have gradients, and share a group, device and dtype.

    All its tensors are this rank's shards.
    """

    def __init__(self, entries: list[TableEntry]):
        self.entries = entries
        self.group, self.fused, self.has_masters = entries[0].group, entries[0].fused, entries[0].has_master
        self.params = [local(entry.param) for entry in entries]
        self.weights = [local(entry.weight) for entry in entries]  # the masters, or else the parameters
        self.device = self.weights[0].device
        self._has_shards = any(is_sharded(entry.param) for entry in entries)

    def _shards(self, tensors: list[Any]) -> list[Tensor]:
        return list(map(local, tensors)) if self._has_shards else tensors

    def raw_gradients(self) -> list[Tensor]:
        """The parameters' gradients, as the backward pass left them."""
        return self._shards([entry.param.grad for entry in self.entries])

    def gradients(self) -> list[Tensor]:
        """The gradients of `weights`. A master's is in fp32."""
        return self._shards([entry.weight.grad for entry in self.entries])

    def state(self, key: str) -> list[Tensor]:
        return self._shards([entry.state[key] for entry in self.entries])

    @functools.cached_property
    def singles(self) -> list["Batch"]:
        """Each parameter as a batch of its own."""
        return [Batch([entry]) for entry in self.entries]

    @property
    def lr(self) -> Any:
        """The learning rate as a float, or as a tensor where a fused kernel takes one and reading it would wait."""
        lr = self.group["lr"]
        stays_tensor = type(lr) is not float and isinstance(lr, Tensor) and self.fused and not lr.is_cpu
        return lr.to(self.device, non_blocking=True) if stays_tensor else float(lr)

    def descend(self, directions: list[Tensor]) -> None:
        """Subtract `lr` times the directions from the weights. This may overwrite the directions."""
        lr = self.lr
        if isinstance(lr, Tensor):
            foreach.mul_(directions, lr)
            lr = 1.0
        foreach.add_(self.weights, directions, alpha=-lr)


class GradientScaling(NamedTuple):
    """What the gradients are still to be divided by, and whether to skip the update.

    Both are tensors of one element, so that an accelerator needn't be waited for.
    """

    divisor: Tensor | None = None
    skip: Tensor | None = None  # 1 or 0

    def for_kernel(self, batch: Batch) -> dict[str, Any]:
        """The arguments that make one of torch's fused kernels divide and skip."""
        arguments = {}
        for key, value in (("grad_scale", self.divisor), ("found_inf", self.skip)):
            if value is not None and batch.fused:
                # A copy to the CPU has to be waited for.
                is_there = value.device == batch.device
                arguments[key] = value if is_there else value.to(batch.device, non_blocking=batch.device.type != "cpu")
        return arguments


@dataclass
class ScratchViews:
    """The start of a scratch buffer as one vector, and as one view for each of some tensors."""

    vector: Tensor
    views: list[Tensor]


class Scratch:
    """One buffer on the CPU, which batches use in turn. It is allocated at its first use."""

    def __init__(self, size_in_bytes: int):
        self.size_in_bytes = size_in_bytes
        self._views: dict[tuple[Batch, torch.dtype], ScratchViews] = {}

    @functools.cached_property
    def _buffer(self) -> Tensor:
        with torch.inference_mode(False):
            return torch.empty(self.size_in_bytes, dtype=torch.uint8, device="cpu")

    def like(self, batch: Batch, dtype: torch.dtype) -> ScratchViews:
        """Uninitialised tensors like the batch's dense weights. The next call's tensors overwrite them."""
        if (batch, dtype) not in self._views:
            sizes = [weight.numel() for weight in batch.weights]
            vector = self._buffer[: sum(sizes) * dtype.itemsize].view(dtype)
            pairs = zip(vector.split(sizes), batch.weights, strict=True)
            views = [piece.as_strided(weight.shape, weight.stride()) for piece, weight in pairs]
            self._views[batch, dtype] = ScratchViews(vector, views)
        return self._views[batch, dtype]

    def forget_batches(self) -> None:
        self._views.clear()
