"""The noise for rounding without bias, which keeps changes that are smaller than a number's last digit.

The random bits are a function of the step and of an element's position in the model. So replicas and resumed runs
draw the same, and no generator is touched. The back ends do too, for contiguous parameters and for those in 8 bits.
"""

import hashlib
import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor

# A weight is rounded with its element's bits. Each of its moments in turn multiplies them by this odd number first.
NEXT_BITS = 0x9E3779B9 - (1 << 32)
# Times this, the bits lie strictly between -1/2 and 1/2, so that a whole number is never rounded to another.
TO_DITHER = (1 - 2.0**-15) * 2.0**-32


class Noise(NamedTuple):
    """One step's random bits: `position * multiplier + offset`, in 32 bits.

    With both drawn anew each step, the high bits of any two elements are independent. That is all that the variance
    of a sum of rounding errors depends on.
    """

    multiplier: int
    offset: int

    @classmethod
    def of_step(cls, step: int) -> "Noise":
        multiplier, offset = struct.unpack("<ii", hashlib.blake2b(str(step).encode(), digest_size=8).digest())
        return cls(multiplier | 1, offset)


class RandomBits:
    """Draws one step's `Noise` for one tensor after another. They share the multiplication."""

    def __init__(self, step: int):
        self._noise = Noise.of_step(step)
        self._products = torch.empty(0)

    def like(self, values: Tensor, first_position: int) -> Tensor:
        (multiplier, offset), size = self._noise, values.numel()
        if len(self._products) <= size or self._products.device != values.device:
            self._products = torch.arange(size + 1, dtype=torch.int32, device=values.device).mul_(multiplier)
        return (self._products[:size] + _as_int32(first_position * multiplier + offset)).view(values.shape)


def _as_int32(number: int) -> int:
    return (number + (1 << 31)) % (1 << 32) - (1 << 31)


def round_to_bf16_(values: Tensor, bits: Tensor) -> Tensor:
    """Replace each fp32 value by one of its two neighbours in bf16, the nearer one more often."""
    values.nan_to_num_(math.nan, math.inf, -math.inf)  # CUDA's own NaN has all bits set, and would carry over into -0
    values.view(torch.int32).add_((bits >> 16).bitwise_and_(0xFFFF)).bitwise_and_(-0x10000)
    return values


def round_to_whole_(values: Tensor, bits: Tensor | None) -> Tensor:
    """The same for whole numbers. Without `bits`, this rounds to the nearest."""
    if bits is not None:
        values.add_(bits, alpha=TO_DITHER)
    return values.round_()
