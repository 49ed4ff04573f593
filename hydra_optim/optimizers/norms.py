"""Norms of whole tensors: quick, safe from overflow, and over all shards."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hydra_optim.optimizers import layout
from hydra_optim.optimizers.scratch import Scratch

_LARGE, _STREAMS, _ROW = 1 << 15, 4, 256
_HALF = (torch.float16, torch.bfloat16)


def norms(tensors: Sequence[Tensor], order: float = 2.0, scratch: Scratch | None = None) -> Tensor:
    """Each tensor's norm, in one vector on the first one's device. Accelerators aren't waited for."""
    shards = [layout.local(t.coalesce().values() if t.is_sparse else t) for t in tensors]
    device = shards[0].device
    wide = torch.float32 if device.type == "mps" else torch.float64
    batches = defaultdict(list)
    for at, shard in enumerate(shards):
        batches[shard.device, shard.dtype].append(at)

    found: list[Any] = [None] * len(shards)
    on_host = all(layout.one_at_a_time(where) for where, _ in batches)
    for (where, dtype), indices in batches.items():
        if on_host:
            for at in reversed(indices):  # the update starts with what is then still in cache
                found[at] = host_norm(shards[at], order, scratch)
            continue
        # An empty shard has no largest element.
        batch = [shards[at] if shards[at].numel() else shards[at].new_zeros(1) for at in indices]
        batch = [shard.abs() for shard in batch] if dtype.is_complex else batch
        for at, value in zip(indices, torch._foreach_norm(batch, order, dtype=wide), strict=True):
            found[at] = value if where == device else value.to(device)
    values = torch.tensor(found, dtype=wide, device=device) if on_host else torch.stack(found)
    return _join_shards(values, tensors, order)


def host_norm(tensor: Tensor, order: float = 2.0, scratch: Scratch | None = None) -> float:
    size = tensor.numel()
    if not size:
        return 0.0
    if size < _LARGE and tensor.dtype not in _HALF:
        values, norm = tensor, torch.linalg.vector_norm(tensor, order).item()
    else:
        view = layout.flat(tensor)
        values = tensor.flatten() if view is None else view
        if values.dtype in _HALF:
            values = scratch.like(values, torch.float32).copy_(values) if scratch else values.float()
        norm = _by_rows(values, order)
    if norm == math.inf and values.dtype == torch.float32:  # perhaps only the squares overflowed
        pieces = [torch.linalg.vector_norm(piece.double(), order) for piece in values.flatten().split(_LARGE)]
        norm = torch.linalg.vector_norm(torch.stack(pieces), order).item()
    return float(norm)


def dot_norm(tensor: Tensor) -> float:
    """The 2-norm, by the way that is quickest for a tensor in cache. A very long dot product loses digits."""
    values = layout.flat(tensor) if tensor.dtype == torch.float32 and tensor.numel() <= 1 << 22 else None
    square = math.inf if values is None else torch.dot(values, values).item()
    return host_norm(tensor) if square == math.inf else math.sqrt(square)


def _by_rows(values: Tensor, order: float) -> float:
    """torch sums a flat tensor on one thread, and loses digits. By rows it does neither.

    The rows are taken in turn from `_STREAMS` places, which keeps more memory reads in flight.
    """
    rest = len(values) % (_STREAMS * _ROW)
    grid = (values[:-rest] if rest else values).view(_STREAMS, len(values) // (_STREAMS * _ROW), _ROW).transpose(0, 1)
    rows = torch.linalg.vector_norm(grid, order, dim=2).flatten()
    if rest:
        rows = torch.cat([rows, torch.linalg.vector_norm(values[-rest:], order, keepdim=True)])
    return float(torch.linalg.vector_norm(rows, order, dtype=torch.float64))


def _join_shards(values: Tensor, tensors: Sequence[Any], order: float) -> Tensor:
    spread = defaultdict(list)
    for at, tensor in enumerate(tensors):
        if layout.is_sharded(tensor):
            spread[tensor.device_mesh, tensor.placements].append(at)
    for (mesh, placements), indices in spread.items():
        part = values if len(indices) == len(values) else torch.stack([values[at] for at in indices])
        # A maximum across ranks may drop a NaN.
        part = part.nan_to_num(math.inf, math.inf) if order == math.inf else part**order
        operation = torch.distributed.ReduceOp.MAX if order == math.inf else torch.distributed.ReduceOp.SUM
        for dimension, placement in enumerate(placements):
            if placement.is_partial():
                raise RuntimeError("A gradient is still a partial sum across ranks, so it has no norm yet.")
            if not placement.is_replicate():
                torch.distributed.all_reduce(part, operation, mesh.get_group(dimension))
        part = part if order == math.inf else part ** (1 / order)
        if len(indices) == len(values):
            return part
        for at, value in zip(indices, part, strict=True):
            values[at] = value
    return values


def total_norm(tensors: Sequence[Tensor], order: float = 2.0, scratch: Scratch | None = None) -> Tensor:
    return torch.linalg.vector_norm(norms(tensors, order, scratch), order)
