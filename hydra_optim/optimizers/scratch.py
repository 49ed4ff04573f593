"""One reused buffer, so that a step on the CPU allocates nothing the size of a tensor."""

import torch
from torch import Tensor


class Scratch:
    def __init__(self) -> None:
        self._bytes: Tensor | None = None

    def like(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """An uninitialised tensor laid out as the dense `tensor`. It is valid until the next call."""
        dtype = dtype or tensor.dtype
        size = tensor.numel() * dtype.itemsize
        if self._bytes is None or self._bytes.numel() < size:
            self._bytes = None  # freed before the larger one is taken
            self._bytes = torch.empty(size, dtype=torch.uint8, device="cpu")
        return self._bytes[:size].view(dtype).as_strided(tensor.shape, tensor.stride())

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Scratch, ()
