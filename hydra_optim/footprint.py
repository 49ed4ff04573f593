"""What hydra_optim leaves on a user's module: one record, which can undo itself."""

from typing import Protocol, TypeVar

from torch import nn

_ATTRIBUTE = "_hydra_optim"


class Mark(Protocol):
    """One change to a module, such as a pair of hooks."""

    def undo(self, module: nn.Module) -> None: ...


M = TypeVar("M", bound=Mark)


def add_mark(module: nn.Module, mark: Mark) -> None:
    """Record `mark`, in place of an earlier one of its type. The record is copied and pickled with the module."""
    undo(module, type(mark))
    vars(module).setdefault(_ATTRIBUTE, {})[type(mark)] = mark


def mark_on(module: nn.Module, kind: type[M]) -> M | None:
    return vars(module).get(_ATTRIBUTE, {}).get(kind)


def undo(module: nn.Module, kind: type[Mark]) -> None:
    """Undo the module's mark of this type, if it has one. The record goes with its last mark."""
    record = vars(module).get(_ATTRIBUTE, {})
    if (mark := record.pop(kind, None)) is None:
        return
    if not record:
        del vars(module)[_ATTRIBUTE]
    mark.undo(module)
