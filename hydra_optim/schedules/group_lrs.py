"""Writing the parameter groups' learning rates, and noticing when someone else has."""

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from hydra_optim.torch_private import write_count

Group = dict[str, Any]

_FLOAT32_ROUNDING = 1e-6  # a learning rate in a tensor comes back rounded


def set_lr(group: Group, lr: float) -> None:
    """A tensor is filled, not replaced: a compiled or captured step holds on to it."""
    if isinstance(group["lr"], Tensor):
        group["lr"].fill_(lr)
    else:
        group["lr"] = lr


class WrittenLrs:
    """The learning rates that the scheduler last wrote or saw, for noticing those that someone else has set since.

    A learning rate in a tensor is read only if the tensor was changed, since reading it waits for the GPU.
    """

    def __init__(self, groups: list[Group], lrs: list[float], overwritten: Iterable[int] = ()):
        """The groups hold `lrs`, except those at the indices `overwritten`."""
        self.lrs = lrs
        self._objects: list[Any] = [group["lr"] for group in groups]
        self._write_counts = {
            index: write_count(lr) for index, lr in enumerate(self._objects) if isinstance(lr, Tensor)
        }
        for index in overwritten:
            self._objects[index] = None

    def rewrite_untouched(self, groups: list[Group], lrs: list[float]) -> bool:
        """The fast path of a step: write `lrs` if every group still holds the float object that we wrote.

        Returns False, and leaves the groups as they were, if one doesn't or if a learning rate is a tensor.
        """
        if self._write_counts or len(groups) != len(lrs):
            return False
        for group, before, lr in zip(groups, self._objects, lrs):  # noqa: B905  (a keyword slows the step)
            if group["lr"] is not before:
                self._undo_writes(groups, until=group)
                return False
            group["lr"] = lr
        self.lrs = self._objects = lrs
        return True

    def _undo_writes(self, groups: list[Group], until: Group) -> None:
        for group, before in zip(groups, self._objects, strict=True):
            if group is until:
                return
            group["lr"] = before

    def overwritten(self, groups: list[Group]) -> dict[int, float]:
        """The learning rates that someone else has set since, by the index of their group."""
        found = {}
        for index, (group, ours) in enumerate(zip(groups, self.lrs, strict=False)):  # there may be new groups
            lr = group["lr"]
            is_tensor = isinstance(lr, Tensor)
            if is_tensor and lr is self._objects[index] and write_count(lr) == self._write_counts[index]:
                continue
            if not math.isclose(float(lr), ours, rel_tol=_FLOAT32_ROUNDING if is_tensor else 0):
                found[index] = float(lr)
        return found
