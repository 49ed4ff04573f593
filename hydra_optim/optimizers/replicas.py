"""The ranks on which DDP keeps copies of an optimizer's parameters."""

import hashlib
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hydra_optim.footprint import add_mark, mark_on, undo
from hydra_optim.optimizers import multi_tensor
from hydra_optim.torch_private import concatenate, may_have_joined, never_compiled

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes
_CHECKSUM_BATCH = 1 << 23  # elements; a GPU sums a copy of them in 64 bits


def ddp_around(model: nn.Module, params: Iterable[Tensor]) -> DistributedDataParallel | None:
    """The first DDP in `model` that has some of `params`, and other ranks."""
    wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    wanted = set(params) if wrappers else set()
    for wrapper in wrappers:
        if wrapper.process_group.size() > 1 and not wanted.isdisjoint(wrapper.parameters()):
            return wrapper
    return None


def checksums(tensors: list[Tensor]) -> list[int]:
    """The sum of each tensor's bits. Unlike a sum of floats, it is the same in every order, so on every device."""
    sums = []
    for indices in multi_tensor.batches(tensors, Tensor.numel, _CHECKSUM_BATCH):
        vector = concatenate(multi_tensor.pick(tensors, indices))
        sums.append(vector.view(_INTEGERS[vector.element_size()]).view(len(indices), -1).sum(1))
    return [total for of_batch in sums for total in of_batch.tolist()]


class AveragedPasses:
    """On a DDP: marks each forward pass whose gradients it will average, with all its ranks taking part."""

    def __init__(self) -> None:
        self.latest = object()  # not a count, which `torch.compile` would take for a constant
        self.watchers = 0

    def put_on(self, ddp: DistributedDataParallel) -> None:
        add_mark(ddp, self)
        self._hook = ddp.register_forward_pre_hook(self.before_forward)

    def undo(self, _ddp: DistributedDataParallel) -> None:
        self._hook.remove()

    @never_compiled
    def before_forward(self, ddp: DistributedDataParallel, _inputs: Any) -> None:
        if torch.is_grad_enabled() and ddp.require_backward_grad_sync and not may_have_joined(ddp):
            self.latest = object()


class Replicas:
    """Tells an optimizer whether DDP's other ranks are in the same step, and with the same values.

    They are asked only after a pass that DDP has averaged, since only then are they sure to step too. Even so their
    gradients or state may differ, as after `no_sync` or under a communication hook. So they compare what they have.
    """

    def __init__(self, ddp: DistributedDataParallel):
        self.group, self.device, self._ddp = ddp.process_group, ddp.device, weakref.ref(ddp)
        if (passes := mark_on(ddp, AveragedPasses)) is None:
            passes = AveragedPasses()
            passes.put_on(ddp)
        passes.watchers += 1
        self._passes, self._answered = passes, passes.latest

    def detach(self) -> None:
        self._passes.watchers -= 1
        if not self._passes.watchers and (ddp := self._ddp()) is not None:
            undo(ddp, AveragedPasses)

    @property
    def are_stepping(self) -> bool:
        """Whether the other ranks are in this step too, and have yet to compare."""
        return self._answered is not self._passes.latest

    def agree_on(self, value: Any) -> bool:
        """Whether all ranks have a `value` of the same `repr`. Call it only if they `are_stepping`. It waits."""
        self._answered = self._passes.latest
        digest = int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7], "little")
        extremes = torch.tensor([digest, -digest], device="cpu").to(self.device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.group)
        return extremes.tolist() == [digest, -digest]

    def end_step(self) -> None:
        """If this rank has skipped its update, another one may be waiting to compare."""
        if self.are_stepping:
            self.agree_on(None)


class SharesWork:
    """An algorithm that can divide its work among DDP's ranks."""

    replicas: Replicas | None = None  # a copy of the optimizer has none
