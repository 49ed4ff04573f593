"""The back end for the CPU. It finishes a few parameters at a time, while they are in cache.

Whatever a batch needs for a moment, such as fp32 gradients, lies in one scratch buffer that all batches share.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hydra_optim.optimizers import algorithms, batching, layout
from hydra_optim.optimizers.backends.torch_kernels import Batch, TorchKernels
from hydra_optim.optimizers.clip import PerParameter, gradients
from hydra_optim.optimizers.norms import cached_cpu_norm, cpu_norm
from hydra_optim.optimizers.table import Entry, Table
from hydra_optim.torch_private import foreach

# In elements. Parameters with masters are batched up to this size, and larger ones are cut into tiles of this size.
_FITS_CACHE = 1 << 19


@dataclass
class _Scratch:
    """The start of the scratch buffer as one vector, and as one view for each of some tensors."""

    vector: Tensor
    views: list[Tensor]


class _Tile(Batch):
    """A stretch of one large parameter with a master, which then stays in cache over all passes."""

    def __init__(self, entry: Entry, stretch: slice):
        super().__init__([entry])
        self._stretch = stretch
        self.params, self.weights = [self._cut(entry.param)], [self._cut(entry.weight)]

    def _cut(self, tensor: Any) -> Tensor:
        vector: Any = layout.flat(tensor.detach())
        return vector[self._stretch]

    def raw_gradients(self) -> list[Tensor]:
        return [self._cut(self.entries[0].param.grad)]

    def gradients(self) -> list[Tensor]:
        return gradients(self.weights)

    def state(self, key: str) -> list[Tensor]:
        value = self.entries[0].state[key]
        return [value if key == "step" else self._cut(value)]


def _cut_into_tiles(batch: Batch) -> list[Batch]:
    entry, size = batch.entries[0], batch.params[0].numel()
    if size <= _FITS_CACHE:
        return [batch]
    # Only for a fused kernel: torch's unfused Adam would count a step for every tile.
    can_cut = batch.has_masters and batch.fused and layout.is_dense(entry.param)
    if not can_cut:
        return [batch]
    return [_Tile(entry, slice(start, start + _FITS_CACHE)) for start in range(0, size, _FITS_CACHE)]


class Cpu(TorchKernels):
    def __init__(self, table: Table):
        super().__init__(table)
        is_lamb = isinstance(table.algorithm, algorithms.Lamb)
        bytes_needed = [entry.weight.nbytes for entry in table.started if entry.has_master or is_lamb]
        self._buffer = torch.empty(max(bytes_needed, default=0), dtype=torch.uint8, device="cpu")
        self._scratches: dict[tuple[Batch, torch.dtype], _Scratch] = {}
        self._tiles: list[Batch] = []  # the batches with large parameters cut up, for element-wise work
        self._batches_of_one: dict[Entry, Batch] = {}

    def _make_batches(self) -> None:
        super()._make_batches()
        largest = min(_FITS_CACHE, len(self._buffer) // torch.float32.itemsize)
        batches = []
        for batch in self.batches:
            if batch.has_masters:
                pieces = batching.batches(batch.params, largest=largest)
                batches += [Batch([batch.entries[index] for index in indices]) for indices in pieces]
            else:
                batches.append(batch)
        self.batches = batches
        self._tiles = [tile for batch in batches for tile in _cut_into_tiles(batch)]
        self._scratches.clear()

    def _batch_of_one(self, entry: Entry) -> Batch:
        if entry not in self._batches_of_one:
            self._batches_of_one[entry] = Batch([entry])
        return self._batches_of_one[entry]

    def _scratch(self, batch: Batch, dtype: torch.dtype) -> _Scratch:
        """Uninitialised tensors like the batch's dense weights. Any other scratch overwrites them."""
        if (batch, dtype) not in self._scratches:
            sizes = [weight.numel() for weight in batch.weights]
            vector = self._buffer[: sum(sizes) * dtype.itemsize].view(dtype)
            pairs = zip(vector.split(sizes), batch.weights, strict=True)
            views = [piece.as_strided(weight.shape, weight.stride()) for piece, weight in pairs]
            self._scratches[batch, dtype] = _Scratch(vector, views)
        return self._scratches[batch, dtype]

    def _gradient_norm(self, norm_type: float) -> Tensor:
        found = []
        batches = self.batches if self.masters_loaded else self._tiles
        for batch in reversed(batches):  # the update starts with what is then still in cache
            if batch.has_masters and not self.masters_loaded:
                vector = self._gradients_in_fp32(batch).vector
                found.append(cached_cpu_norm(vector) if norm_type == 2 else cpu_norm(vector, norm_type))
                continue
            for gradient in reversed(gradients(entry.weight for entry in batch.entries)):
                found.append(cpu_norm(gradient.coalesce().values() if gradient.is_sparse else gradient, norm_type))
        return torch.linalg.vector_norm(torch.tensor(found or [0], dtype=torch.float64, device="cpu"), norm_type)

    def _gradients_in_fp32(self, batch: Batch) -> _Scratch:
        scratch = self._scratch(batch, torch.float32)
        foreach.copy_(scratch.views, batch.raw_gradients())
        return scratch

    def is_known_to_skip(self) -> bool:
        if self.skip is not None and self.skip.item():
            return True
        self.skip = None
        if self.divisor is not None and self.divisor.item() == 1:
            self.divisor = None  # without one, the kernel needn't write the gradients back
        return False

    def refresh_masters(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._refresh_batch(self._batch_of_one(entry))

    def _refresh_batch(self, batch: Batch) -> None:
        """Where a weight differs from its rounded master, the user has written to it: copy it into the master."""
        rounded = self._scratch(batch, batch.params[0].dtype)
        if not len(rounded.vector):
            return
        foreach.copy_(rounded.views, batch.weights)
        # XOR the same scratch memory with the weights, which leaves zeros where they agree. This is several times as
        # fast as `torch.equal`, which isn't vectorised.
        for bits, param in zip(self._scratch(batch, torch.int16).views, batch.params, strict=True):
            bits.bitwise_xor_(param.view(torch.int16))
        if rounded.vector.view(torch.uint8).max().item():
            for master, param in zip(batch.weights, batch.params, strict=True):
                torch.where(master.to(param.dtype) == param, master, param, out=master)

    def update(self, average_share: float | Tensor | None) -> None:
        transforms = [transform for transform in (self.clip, self.penalty) if transform is not None]
        if not all(isinstance(transform, PerParameter) for transform in transforms):
            self.apply_pending()
        self._count_steps()
        is_lamb = isinstance(self.table.algorithm, algorithms.Lamb)
        needs_whole_parameters = is_lamb or transforms or self.masters_loaded
        batches = self.batches if needs_whole_parameters else self._tiles
        for batch in batches:
            if batch.has_masters and not self.masters_loaded:
                self._update_through_scratch(batch)
            else:
                self._update_batch(batch)
        self._move_averages(average_share)

    def _update_through_scratch(self, batch: Batch) -> None:
        self._refresh_batch(batch)
        for master, gradient in zip(batch.weights, self._gradients_in_fp32(batch).views, strict=True):
            master.grad = gradient
        try:
            self._update_batch(batch)
        finally:
            for master in batch.weights:
                master.grad = None

    def _update_batch(self, batch: Batch) -> None:
        self._apply_transforms(batch.entries)
        if self._needs_trust_ratio(batch.group):
            for entry in batch.entries:
                self._run_lamb(entry)
        else:
            self._run_sgd_or_adam(batch)
        if batch.has_masters:
            foreach.copy_(batch.params, batch.weights)

    def _run_lamb(self, entry: Entry) -> None:
        weight, weight_decay = entry.weight, entry.group["weight_decay"]
        weight_norm = cached_cpu_norm(weight)
        if entry.has_master:  # the fp32 gradient has the scratch buffer, so the direction takes its place
            direction = self._replace_gradient_with_direction(entry).add_(weight, alpha=weight_decay)
        else:
            batch = self._batch_of_one(entry)
            target = self._scratch(batch, weight.dtype).views[0] if layout.is_dense(weight) else None
            direction = torch.mul(weight, weight_decay, out=target)
            self._run_adam(batch, [direction], lr=-1.0)  # at -1, this adds Adam's direction to the weight decay
        direction_norm = cached_cpu_norm(direction)
        trust_ratio = weight_norm / direction_norm if weight_norm > 0 and direction_norm > 0 else 1.0
        weight.add_(direction, alpha=-float(entry.group["lr"]) * trust_ratio)

    def _replace_gradient_with_direction(self, entry: Entry) -> Tensor:
        """Advance Adam's state, and overwrite the master's gradient with Adam's direction."""
        (gradient,) = gradients([entry.weight])
        mean, square, step = (entry.state[key] for key in algorithms.ADAM_STATE)
        beta1, beta2 = entry.group["betas"]
        if self.divisor is not None:
            gradient.div_(self.divisor)
        if not entry.fused:  # `_count_steps` has left it to torch's Adam, which doesn't run here
            step.add_(1)
        mean.lerp_(gradient, 1 - beta1)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        mean_correction = 1 - beta1 ** step.item()
        root_correction = math.sqrt(1 - beta2 ** step.item())
        denominator = torch.sqrt(square, out=gradient).add_(entry.group["eps"] * root_correction)
        return torch.div(mean, denominator, out=gradient).mul_(root_correction / mean_correction)
