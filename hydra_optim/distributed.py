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


class Ranks:
    """Collectives over a process group of our own, so that the default one stays the app's to start and end.

    Every rank must make the same calls in the same order. In a job of one process, they cost nothing.
    """

    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        if environment.is_launched_as_rank() and environment.world_size() > 1:
            store, self.rank, self.size = next(dist.rendezvous("env://"))
            prefix = f"hydra_optim/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
            self._store = dist.PrefixStore(prefix, store)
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
            return function(*args)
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


@functools.cache
def join_ranks() -> Ranks:
    """The same ranks serve all the jobs of a sweep."""
    return Ranks()
