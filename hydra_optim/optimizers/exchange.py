"""Dividing work on whole tensors among the ranks that hold copies or shards of them.

Each tensor gets one owner, which assembles it, works on it, and hands the result out. Every rank works out the owners
and the sizes by itself, from the shapes. So nothing but elements travels, and shards may be uneven or empty.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hydra_optim.optimizers import layout
from hydra_optim.torch_private import concatenate

_ELEMENTS_FOR_A_RANK = 1 << 24  # a round ends once it has this many for each rank, which bounds its memory


@dataclass(frozen=True)
class RankAxis:
    """Ranks that hold the `torch.chunk`s of a tensor along `dim`, or copies of it if that is None."""

    group: Any
    device: torch.device | str  # where the group's collectives need their tensors
    dim: int | None = None

    @property
    def size(self) -> int:
        return self.group.size()

    @property
    def rank(self) -> int:
        return self.group.rank()

    def shard_shape(self, shape: torch.Size, rank: int) -> torch.Size:
        if self.dim is None:
            return shape
        longest = -(-shape[self.dim] // self.size)
        sizes = list(shape)
        sizes[self.dim] = max(0, min(longest, shape[self.dim] - rank * longest))
        return torch.Size(sizes)


def axes_of(sharding: tuple[Any, Any]) -> tuple[RankAxis, ...]:
    """A DTensor's axes, in the order in which they split it."""
    mesh, placements = sharding
    axes, strided = [], []
    for index, placement in enumerate(placements):
        if mesh.size(index) == 1:
            continue
        axis = RankAxis(mesh.get_group(index), mesh.device_type, layout.split_dimension(placement))
        if axis.dim is None or placement.is_shard():
            axes.append(axis)
        else:  # FSDP2 splits what tensor parallelism has split, though it comes first in the mesh
            strided.append(axis)
    return (*axes, *reversed(strided))


def rounds(sizes: list[int], ranks: int) -> list[list[int]]:
    """The indices of tensors of these sizes, in rounds that keep all ranks about equally busy."""
    found: list[list[int]] = [[]]
    elements = 0
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        if elements >= ranks * _ELEMENTS_FOR_A_RANK and len(found[-1]) % ranks == 0:
            found.append([])
            elements = 0
        found[-1].append(index)
        elements += sizes[index]
    return found


@dataclass
class Exchange:
    """One round. Every rank on `axes` must `run` it, with the same `shapes` and `costs`.

    The two functions take the indices of some of the round's tensors, and give a tensor for each.
    """

    axes: Sequence[RankAxis]
    shapes: list[torch.Size]  # of the whole tensors, and of their results
    costs: list[int]
    dtype: torch.dtype  # in which both travel
    shards_of: Callable[[list[int]], list[Tensor]]  # this rank's part of the inputs
    work: Callable[[list[int], list[Tensor]], list[Tensor]]  # from whole inputs to whole results

    def run(self) -> list[Tensor]:
        """This rank's part of each result."""
        copies = [axis for axis in self.axes if axis.dim is None]
        splits = [axis for axis in self.axes if axis.dim is not None]
        return self._among_copies(copies, splits, list(range(len(self.shapes))))

    def _among_copies(self, copies: list[RankAxis], splits: list[RankAxis], indices: list[int]) -> list[Tensor]:
        if not indices:
            return []
        if not copies:
            return self._among_shards(splits, indices, self.shards_of(indices))
        axis, *other_copies = copies
        owned = self._divide(indices, axis.size)
        results = self._among_copies(other_copies, splits, owned[axis.rank])

        shapes = [[self._shape_after(splits, index) for index in of_rank] for of_rank in owned]
        longest = max(map(_elements_in, shapes))
        if not longest:  # the shards are empty, on all these ranks
            return self.shards_of(indices)
        sent = self._vector(results, axis)
        sent = torch.nn.functional.pad(sent, (0, longest - len(sent)))
        received = list(sent.new_empty(axis.size, longest))
        dist.all_gather(received, sent, axis.group)
        return _in_order(indices, owned, list(map(_views, received, shapes)))

    def _among_shards(self, splits: list[RankAxis], indices: list[int], shards: list[Tensor]) -> list[Tensor]:
        """Undo the last split: each rank gets all the shards of some of the tensors."""
        if not indices:
            return []
        if not splits:
            return self.work(indices, shards)
        *earlier_splits, axis = splits
        dim: Any = axis.dim
        owned = self._divide(indices, axis.size)
        own = owned[axis.rank]
        shard_of = dict(zip(indices, shards, strict=True))
        for_owners = [[shard_of[index] for index in of_rank] for of_rank in owned]
        shapes = [self._shape_after(earlier_splits, index) for index in own]
        shapes_by_rank = [[axis.shard_shape(shape, rank) for shape in shapes] for rank in range(axis.size)]

        received = self._all_to_all(axis, for_owners, shapes_by_rank)
        joined = [torch.cat(pieces, dim) for pieces in zip(*received, strict=True)]
        results = self._among_shards(earlier_splits, own, joined)

        for_ranks: list[list[Tensor]] = [[] for _ in range(axis.size)]
        for place, result in enumerate(results):
            lengths = [of_rank[place][dim] for of_rank in shapes_by_rank]
            for pieces, piece in zip(for_ranks, result.split(lengths, dim), strict=True):
                pieces.append(piece)
        expected = [[shard.shape for shard in of_rank] for of_rank in for_owners]
        return _in_order(indices, owned, self._all_to_all(axis, for_ranks, expected))

    def _divide(self, indices: list[int], ranks: int) -> list[list[int]]:
        """Each rank's tensors. From the dearest on, each goes to the rank that has the least work so far."""
        owned: list[list[int]] = [[] for _ in range(ranks)]
        loads = [0] * ranks
        for index in sorted(indices, key=lambda index: -self.costs[index]):
            rank = loads.index(min(loads))
            owned[rank].append(index)
            loads[rank] += self.costs[index]
        return owned

    def _shape_after(self, splits: list[RankAxis], index: int) -> torch.Size:
        shape = self.shapes[index]
        for axis in splits:
            shape = axis.shard_shape(shape, axis.rank)
        return shape

    def _vector(self, tensors: list[Tensor], axis: RankAxis) -> Tensor:
        vector = concatenate(tensors) if tensors else torch.empty(0, device="cpu")
        return vector.to(self.dtype).to(axis.device)

    def _all_to_all(
        self, axis: RankAxis, for_ranks: list[list[Tensor]], expected: list[list[torch.Size]]
    ) -> list[list[Tensor]]:
        """Send each rank its tensors. Returns those from each rank, which have the `expected` shapes."""
        sent = self._vector(list(itertools.chain.from_iterable(for_ranks)), axis)
        sent_sizes = [sum(tensor.numel() for tensor in tensors) for tensors in for_ranks]
        received_sizes = list(map(_elements_in, expected))
        received = sent.new_empty(sum(received_sizes))
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, axis.group)
        return list(map(_views, received.split(received_sizes), expected))


def _elements_in(shapes: list[torch.Size]) -> int:
    return sum(shape.numel() for shape in shapes)


def _views(vector: Tensor, shapes: list[torch.Size]) -> list[Tensor]:
    """The start of `vector`, as tensors of these shapes."""
    ends = itertools.accumulate(shape.numel() for shape in shapes)
    return [vector[end - shape.numel() : end].view(shape) for end, shape in zip(ends, shapes, strict=True)]


def _in_order(indices: list[int], owned: list[list[int]], by_owner: list[list[Tensor]]) -> list[Tensor]:
    found = dict(zip(itertools.chain(*owned), itertools.chain(*by_owner), strict=True))
    return [found[index] for index in indices]
