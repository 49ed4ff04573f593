"""The ranks of one job, and the tensors that they share."""

import datetime
import functools
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hydra_optim import environment
from hydra_optim.torch_private import local_shard

# The other ranks wait this long while the first one writes, or waits for the folder's lock.
_TIMEOUT = datetime.timedelta(hours=6)


local = local_shard


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor, as FSDP2 makes."""
    if type(tensor) is Tensor:
        return False
    # DTensor's module is slow to import, and no DTensor exists before something else has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def has_process_group() -> bool:
    """Whether the default process group has been started."""
    return dist.is_available() and dist.is_initialized()


def end_process_group() -> None:
    if has_process_group():
        dist.destroy_process_group()


def whole(tensor: Any) -> Tensor:
    """A DTensor's elements from all ranks, each of which must call this. Any other tensor as it is."""
    if not is_sharded(tensor):
        return tensor
    return tensor.to(tensor.device_mesh.device_type).full_tensor()  # FSDP2 may keep its shards on the CPU


def sharded_like(current: Any, value: Any, placements: Any = None) -> Any:
    """The whole tensor `value`, split across the ranks if `current` is: in the same way, or by `placements`."""
    if not isinstance(current, Tensor) or not is_sharded(current):
        return value
    from torch.distributed.tensor import distribute_tensor

    shard: Any = current
    on_mesh = distribute_tensor(value, shard.device_mesh, placements or shard.placements, src_data_rank=None)
    return on_mesh.to(shard.device)


class Ranks:
    """Collectives over a process group of our own, so that the default one stays the app's to start and end.

    Every rank must make the same calls in the same order. In a job of one process, they cost nothing.
    """

    def __init__(self) -> None:
        # A rank that the first rank has started is alone until `connect`, but never the first.
        self.rank, self.size = environment.local_rank() if environment.is_started_by_first_rank() else 0, 1
        if environment.is_launched_as_rank():
            self.connect(environment.rank(), environment.world_size())

    def connect(self, rank: int, size: int) -> None:
        """Meet the other ranks at `MASTER_ADDR`, unless that is done."""
        if self.size > 1 or size == 1:
            return
        store, self.rank, self.size = next(dist.rendezvous("env://", rank, size))
        self._store = dist.PrefixStore(f"hydra_optim/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        self._group: Any = dist.ProcessGroupGloo(self._store, self.rank, self.size, _TIMEOUT)

    @property
    def first(self) -> bool:
        return self.rank == 0

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether it is set on any rank."""
        if self.size == 1:
            return list(flags)
        counts = torch.tensor(flags, dtype=torch.int32, device="cpu")
        self._group.allreduce([counts]).wait()
        return counts.bool().tolist()

    def gather(self, value: Any) -> list[Any]:
        return [self._broadcast(value, source) for source in range(self.size)]

    def on_first(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` on the first rank. Every rank gets its result, or its error."""
        if self.size == 1:
            return function(*args) if self.first else None
        result, failure = None, None
        if self.first:
            try:
                result = function(*args)
            except Exception as error:
                failure = error
        result, failure = self._broadcast((result, failure), 0)
        if failure is not None:
            raise failure
        return result

    def all_arrive(self, place: str, seconds: float) -> bool:
        """Whether every rank calls this with `place` in time. Unlike a collective, it is safe if some never do."""
        if self.size == 1:
            return True
        keys = [f"{place}/{rank}" for rank in range(self.size)]
        try:
            self._store.set(keys[self.rank], "")
            self._store.wait(keys, datetime.timedelta(seconds=seconds))
        except dist.DistError:
            with suppress(dist.DistError):  # the store may have ended with the first rank
                self._store.delete_key(keys[self.rank])  # so that a latecomer doesn't count on this rank
            return False
        self.any(False)  # the store is the first rank's, which must not leave before the others have read it
        return True

    def _broadcast(self, value: Any, source: int) -> Any:
        if self.size == 1:
            return value
        is_source = self.rank == source
        payload = bytearray(pickle.dumps(value) if is_source else b"")
        length = torch.tensor([len(payload)], device="cpu")
        self._group.broadcast(length, source).wait()
        if not is_source:
            payload = bytearray(int(length))
        self._group.broadcast(torch.frombuffer(payload, dtype=torch.uint8), source).wait()
        return value if is_source else pickle.loads(payload)


def join_ranks() -> Ranks:
    """A launcher's ranks serve all the jobs of a sweep. Those that a job starts itself end with it."""
    return _launched_ranks() if environment.is_launched_as_rank() else Ranks()


@functools.cache
def _launched_ranks() -> Ranks:
    return Ranks()
