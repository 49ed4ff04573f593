"""The update with torch's kernels for small state and stochastic rounding, on the CPU or an accelerator.

A tile is some rows of one parameter. Its weights, gradient and state are copied into fp32, the algorithm updates the
copies, and they are rounded back. So only one tile is in fp32 at a time.
"""

import dataclasses

import torch
from torch import Tensor

from hydra_optim.optimizers import block_codes, layout
from hydra_optim.optimizers.algorithms.base import BuiltIn
from hydra_optim.optimizers.backends.base import Backend, Gradients
from hydra_optim.optimizers.batch import Batch, GradientScaling
from hydra_optim.optimizers.noise import NEXT_BITS, RandomBits, round_to_bf16_
from hydra_optim.optimizers.norms import total_norm
from hydra_optim.optimizers.state import CODES, SCALES
from hydra_optim.optimizers.table import TableEntry

# A tile's elements: few enough for the CPU's cache, and on an accelerator enough to be worth some 50 launches.
_ON_THE_CPU, _ON_AN_ACCELERATOR = 1 << 18, 1 << 22


def update_in_tiles(backend: Backend, algorithm: BuiltIn, gradients: Gradients) -> None:
    """Update the active weights, their masters and their state. The caller knows that the update isn't skipped."""
    random_bits = RandomBits(gradients.step)
    rounds_weights = backend.table.settings.state_format.stochastic_rounding
    for entry in gradients.active:
        gradient = layout.local(_transformed_gradient(backend, entry, gradients))
        keys = [key for key in algorithm.state_keys(entry.group) if key != "step"]
        for rows in _tiles_of(entry) if algorithm.is_elementwise else [slice(0, None)]:
            tile = _Tile(entry, rows, gradient, keys)
            if gradients.divisor is not None:
                tile.gradient.div_(gradients.divisor.to(tile.device))
            algorithm.update(tile, GradientScaling())
            tile.round_back(random_bits, rounds_weights)


def norm_after_transforms(backend: Backend, gradients: Gradients, order: float) -> Tensor:
    """The global norm after the pending clip and penalty. They stay pending, since their result has no fp32 home."""
    norms = [total_norm([_transformed_gradient(backend, entry, gradients)], order) for entry in gradients.active]
    return torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]), order)


def _transformed_gradient(backend: Backend, entry: TableEntry, gradients: Gradients) -> Tensor:
    """A clip or a penalty needs the whole parameter, and gets a copy of its gradient in fp32."""
    if entry.has_master and not gradients.are_in_masters:
        backend.refresh_masters([entry])
    gradient = (entry.weight if gradients.are_in_masters else entry.param).grad
    assert gradient is not None
    if not gradients.transforms:
        return gradient
    dtype = torch.promote_types(entry.weight.dtype, torch.float32)
    weight = entry.weight.detach().to(dtype)
    weight.grad = gradient = gradient.to(dtype, copy=True)
    gradients.apply_transforms([dataclasses.replace(entry, weight=weight)])
    return gradient


def _tiles_of(entry: TableEntry) -> list[slice]:
    shard = torch.atleast_1d(layout.local(entry.param))
    size = _ON_THE_CPU if layout.one_at_a_time(shard.device) else _ON_AN_ACCELERATOR
    rows = max(1, size // max(1, shard.shape[1:].numel()))
    return [slice(start, start + rows) for start in range(0, len(shard), rows)]


def _widened(tensor: Tensor) -> Tensor:
    """Contiguous, and at least fp32. It is the same object if it is both already."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).contiguous()


class _Tile(Batch):
    def __init__(self, entry: TableEntry, rows: slice, gradient: Tensor, keys: list[str]):
        super().__init__([entry])
        self._entry, self._rows = entry, rows
        self.weights = [_widened(self._cut(entry.weight))]
        self.gradient = _widened(self._cut(gradient))
        if entry.state_bits == 8:
            self._moments = {key: block_codes.decode(*self._codes_and_scales(key)) for key in keys}
        else:
            self._moments = {key: _widened(self._cut(entry.state[key])) for key in keys}

    def _cut(self, tensor: Tensor) -> Tensor:
        shard = layout.local(tensor)
        return (shard if shard.ndim else shard[None])[self._rows]

    def _codes_and_scales(self, key: str) -> tuple[Tensor, Tensor]:
        return self._cut(self._entry.state[key + CODES]), self._cut(self._entry.state[key + SCALES])

    def gradients(self) -> list[Tensor]:
        return [self.gradient]

    def state(self, key: str) -> list[Tensor]:
        return [self._entry.state[key] if key == "step" else self._moments[key]]

    def round_back(self, random_bits: RandomBits, rounds_weights: bool) -> None:
        entry, (weight,) = self._entry, self.weights
        rounds_weight = rounds_weights and entry.weight.dtype == torch.bfloat16
        if rounds_weight or entry.state_bits != 32:
            bits = random_bits.like(weight, entry.first_position + self._rows.start * weight.shape[1:].numel())

        # Copying a tensor onto itself costs nothing.
        self._cut(entry.weight).copy_(round_to_bf16_(weight, bits) if rounds_weight else weight)
        if entry.has_master:
            self._cut(entry.param).copy_(weight)
        for key, moment in self._moments.items():
            if entry.state_bits == 8:
                block_codes.encode(moment, *self._codes_and_scales(key), bits.mul_(NEXT_BITS))
            elif entry.state_bits == 16:
                self._cut(entry.state[key]).copy_(round_to_bf16_(moment, bits.mul_(NEXT_BITS)))
            else:
                self._cut(entry.state[key]).copy_(moment)
