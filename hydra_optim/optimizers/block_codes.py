"""A moment in 8 bits: a code for each element, and an fp32 scale for each block of `BLOCK` elements.

A row is all that has one index in the first dimension. Blocks lie within rows, in the order of the indices and not of
memory, and a row's last block may be short. So neither sharding by rows nor the memory layout changes the format.

- A mean is `scale * code / (254 - |code|)`, with an int8 code. Small values get finer steps than large ones.
- A mean square is `(scale * (code + 1) / 256) ** 2`, with a uint8 code. No code stands for 0, since a mean that is
  rounded up over a square that is rounded down to 0 would be a huge update.

`triton_moments.py` has the same arithmetic for the Triton kernel.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from hydra_optim.optimizers.noise import round_to_whole_

BLOCK = 128
SMALLEST_SCALE = 1e-30  # so that dividing by a scale can't overflow


def scales_shape(shape: torch.Size) -> tuple[int, int]:
    return shape[0], math.ceil(shape[1:].numel() / BLOCK)


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """The moment in fp32. The dtype of `codes` tells which kind it is."""
    values = torch.empty(codes.shape, dtype=torch.float32, device=codes.device).copy_(codes)
    if codes.dtype == torch.int8:
        values.div_(values.abs().neg_().add_(254))
        for blocks, scale in _blocks_of(values, scales):
            blocks.mul_(scale)
        return values
    values.add_(1)
    for blocks, scale in _blocks_of(values, scales):
        blocks.mul_(scale / 256)
    return values.mul_(values)


def encode(values: Tensor, codes: Tensor, scales: Tensor, bits: Tensor | None) -> None:
    """Write contiguous fp32 `values` into `codes` and `scales`, rounding with the random `bits`. This uses them up."""
    # A gradient that wasn't finite has reached its own weight by now, and mustn't reach the others through the scale.
    if codes.dtype == torch.int8:
        sizes = values.nan_to_num_(0, 0, 0).abs()
        for blocks, scale in _blocks_of(sizes, scales):
            blocks.add_(_fit_scale(scale, blocks))
        codes.copy_(round_to_whole_(values.div_(sizes).mul_(254), bits).clamp_(-127, 127))
        return
    # A square that overflowed stays infinite, which stops its block as it would stop one weight in fp32.
    roots = values.nan_to_num_(0, math.inf).sqrt_()
    for blocks, scale in _blocks_of(roots, scales):
        blocks.mul_(256 / _fit_scale(scale, blocks))
    # By way of int16, since the CPU takes ten times as long from fp32 straight to uint8.
    codes.copy_(round_to_whole_(roots, bits).short().sub_(1).clamp_(0, 255))


def _fit_scale(scale: Tensor, sizes: Tensor) -> Tensor:
    return scale.copy_(sizes.amax(dim=2, keepdim=True).clamp_(min=SMALLEST_SCALE))


def _blocks_of(values: Tensor, scales: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Views of rows by blocks by elements, with their scales: of all the full blocks, and of the short ones."""
    rows, length = len(values), values.shape[1:].numel()
    matrix, full = values.view(rows, length), length // BLOCK
    if full:
        yield matrix[:, : full * BLOCK].view(rows, full, BLOCK), scales[:, :full, None]
    if length % BLOCK:
        yield matrix[:, None, full * BLOCK :], scales[:, full:, None]
