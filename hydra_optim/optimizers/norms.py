"""Norms of whole tensors: quick, safe from overflow, and over all shards."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hydra_optim.optimizers import layout
from hydra_optim.torch_private import foreach

_LARGE = 1 << 15  # from this many elements on, summing by rows is quicker than one call
_ROW = 256  # elements in each of those rows
_STREAMS = 4  # places in memory that the rows are read from in turn
_LONGEST_DOT = 1 << 22  # a longer fp32 dot product loses digits


def norms(tensors: Sequence[Tensor], order: float = 2.0, sharded_like: Sequence[Tensor] | None = None) -> Tensor:
    """Each tensor's norm, in one vector on the first one's device. This never waits for an accelerator.

    `tensors` may be DTensors, or this rank's parts of the DTensors `sharded_like`.
    """
    shards = [tensor.coalesce().values() if tensor.is_sparse else layout.local(tensor) for tensor in tensors]
    if all(layout.one_at_a_time(shard.device) for shard in shards):
        values = torch.tensor([cpu_norm(shard, order) for shard in shards], dtype=torch.float64, device="cpu")
    else:
        values = _multi_tensor_norms(shards, order)
    return _join_shards(values, sharded_like or tensors, order)


def total_norm(tensors: Sequence[Tensor], order: float = 2.0) -> Tensor:
    return torch.linalg.vector_norm(norms(tensors, order), order)


def _multi_tensor_norms(shards: list[Tensor], order: float) -> Tensor:
    device = shards[0].device
    widest = torch.float32 if device.type == "mps" else torch.float64
    indices_by_kind = defaultdict(list)
    for index, shard in enumerate(shards):
        indices_by_kind[shard.device, shard.dtype].append(index)

    found: list[Any] = [None] * len(shards)
    for (shard_device, dtype), indices in indices_by_kind.items():
        batch = [shards[index] for index in indices]
        # An empty shard has no largest element, so a zero stands in for it.
        batch = [shard if shard.numel() else shard.new_zeros(1) for shard in batch]
        if dtype.is_complex:
            batch = [shard.abs() for shard in batch]
        for index, value in zip(indices, foreach.norm(batch, order, dtype=widest), strict=True):
            found[index] = value if shard_device == device else value.to(device)
    return torch.stack(found)


def cpu_norm(tensor: Tensor, order: float = 2.0) -> float:
    if not tensor.numel():
        return 0.0
    if tensor.dtype in layout.HALF_DTYPES:
        tensor = tensor.float()
    if tensor.numel() < _LARGE:
        norm = torch.linalg.vector_norm(tensor, order).item()
    else:
        values = layout.flat(tensor)
        norm = _norm_by_rows(tensor.flatten() if values is None else values, order)
    if norm == math.inf and tensor.dtype == torch.float32:  # perhaps only the squares overflowed
        pieces = [torch.linalg.vector_norm(piece.double(), order) for piece in tensor.flatten().split(_LARGE)]
        norm = torch.linalg.vector_norm(torch.stack(pieces), order).item()
    return float(norm)


def cached_cpu_norm(tensor: Tensor) -> float:
    """The 2-norm, by the way that is quickest for a tensor that is in the CPU's cache."""
    suits_dot = tensor.dtype == torch.float32 and tensor.numel() <= _LONGEST_DOT
    values = layout.flat(tensor) if suits_dot else None
    if values is None:
        return cpu_norm(tensor)
    square = torch.dot(values, values).item()
    if square == math.inf:  # perhaps only the squares overflowed
        return cpu_norm(tensor)
    return math.sqrt(square)


def _norm_by_rows(values: Tensor, order: float) -> float:
    """A long vector's norm. torch would sum it on one thread and lose digits; summing by rows avoids both.

    The rows are taken in turn from `_STREAMS` places, which keeps more memory reads in flight.
    """
    rows_in_stream, left_over = divmod(len(values), _STREAMS * _ROW)
    whole_rows = values[:-left_over] if left_over else values
    grid = whole_rows.view(_STREAMS, rows_in_stream, _ROW).transpose(0, 1)
    row_norms = torch.linalg.vector_norm(grid, order, dim=2).flatten()
    if left_over:
        row_norms = torch.cat([row_norms, torch.linalg.vector_norm(values[-left_over:], order, keepdim=True)])
    return float(torch.linalg.vector_norm(row_norms, order, dtype=torch.float64))


def reduce_over_ranks(values: Tensor, sharding: tuple[Any, Any], *, maximum: bool, by_row: bool = False) -> None:
    """Sum `values` in place, or take their maximum, over the ranks that hold the other shards.

    `by_row` leaves out the ranks that hold other rows.
    """
    mesh, placements = sharding
    operation = torch.distributed.ReduceOp.MAX if maximum else torch.distributed.ReduceOp.SUM
    on_mesh = values.to(mesh.device_type)  # FSDP2 may keep its shards on the CPU, which NCCL can't reach
    for index, placement in enumerate(placements):
        if placement.is_partial():
            raise RuntimeError("A gradient is still a partial sum across ranks, so it has no norm yet.")
        splits_rows = layout.split_dimension(placement) == 0
        if not placement.is_replicate() and not (by_row and splits_rows):
            torch.distributed.all_reduce(on_mesh, operation, mesh.get_group(index))
    if on_mesh is not values:
        values.copy_(on_mesh)


def _join_shards(values: Tensor, tensors: Sequence[Tensor], order: float) -> Tensor:
    """From the norms of this rank's shards to those of the whole tensors."""
    indices_by_sharding = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if sharding := layout.sharding_of(tensor):
            indices_by_sharding[sharding].append(index)
    if not indices_by_sharding:
        return values

    joined = list(values.unbind())
    for sharding, indices in indices_by_sharding.items():
        part = torch.stack([joined[index] for index in indices])
        if order == math.inf:
            part = part.nan_to_num(math.inf, math.inf)  # a maximum across ranks may drop a NaN
            reduce_over_ranks(part, sharding, maximum=True)
        else:
            part = part**order
            reduce_over_ranks(part, sharding, maximum=False)
            part = part ** (1 / order)
        for index, value in zip(indices, part.unbind(), strict=True):
            joined[index] = value
    return torch.stack(joined)
