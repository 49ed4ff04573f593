"""Operations on many tensors in few launches, where torch has no multi-tensor operation that does it.

Tensors of one kind are copied into one vector, changed there, and copied back.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from hydra_optim.torch_private import concatenate, foreach, split_like

_LARGEST_BATCH = 1 << 25  # elements: this bounds the memory that copies take, at 128 MB each in fp32


def batches(
    tensors: Sequence[Tensor], kind: Callable[[Tensor], Hashable] = lambda _: None, largest: int = _LARGEST_BATCH
) -> list[list[int]]:
    """The indices of the tensors that aren't empty, in batches of one device, dtype and `kind`.

    A batch has at most `largest` elements, unless a single tensor has more.
    """
    found: list[list[int]] = []
    open_batches: dict[Hashable, list[int]] = {}
    sizes: dict[Hashable, int] = defaultdict(int)
    for index, tensor in enumerate(tensors):
        size = tensor.numel()
        if not size:
            continue
        key = tensor.device, tensor.dtype, kind(tensor)
        if key not in open_batches or sizes[key] + size > largest:
            open_batches[key], sizes[key] = [], 0
            found.append(open_batches[key])
        open_batches[key].append(index)
        sizes[key] += size
    return found


def pick(tensors: Sequence[Tensor], indices: list[int]) -> list[Tensor]:
    return [tensors[index] for index in indices]


@contextmanager
def as_one_vector(tensors: list[Tensor]) -> Iterator[Tensor]:
    """The tensors' elements as one vector, whose changes go back to them."""
    vector = concatenate(tensors)
    yield vector
    is_view = len(tensors) == 1 and tensors[0].is_contiguous()
    if not is_view:
        foreach.copy_(tensors, split_like(vector, tensors))


def scale_each(tensors: Sequence[Tensor], factors: Tensor) -> None:
    """Multiply each tensor by its own element of `factors`."""
    each_factor = factors.unbind()
    for indices in batches(tensors, Tensor.numel):
        column = torch.stack(pick(each_factor, indices)).unsqueeze(1)
        with as_one_vector(pick(tensors, indices)) as vector:
            column = column.to(vector.device, torch.promote_types(vector.dtype, torch.float32))
            vector.view(len(indices), -1).mul_(column)


def move_towards(averages: Sequence[Tensor], values: Sequence[Tensor], share: float | Tensor) -> None:
    """Move each average by `share` of its distance to its value. A share of 0 ignores values that aren't finite."""
    if isinstance(share, Tensor):
        for indices in batches(averages):
            target = concatenate(pick(values, indices))
            with as_one_vector(pick(averages, indices)) as vector:
                local_share = share.to(vector)
                torch.where(local_share != 0, vector.lerp(target.to(vector.dtype), local_share), vector, out=vector)
        return
    for indices in batches(averages):
        batch = pick(averages, indices)
        foreach.lerp_(batch, [value.to(batch[0].dtype) for value in pick(values, indices)], share)
