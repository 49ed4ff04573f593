"""What hydra_optim leaves on a user's module, parameter or optimizer: one record, which can undo itself."""

from typing import Any, Protocol, TypeVar

_ATTRIBUTE = "_hydra_optim"


class Mark(Protocol):
    """One change to its owner, such as a pair of hooks."""

    def undo(self, owner: Any) -> None: ...


M = TypeVar("M", bound=Mark)


def add_mark(owner: Any, mark: Mark) -> None:
    """Record `mark`, in place of an earlier one of its type. The record is copied and pickled with its owner."""
    undo(owner, type(mark))
    vars(owner).setdefault(_ATTRIBUTE, {})[type(mark)] = mark


def marked(owners: list[Any]) -> list[Any]:
    """Those of `owners` that have any mark. Nearly all of a model's modules and parameters have none."""
    return [owner for owner in owners if _ATTRIBUTE in owner.__dict__]


def mark_on(owner: Any, kind: type[M]) -> M | None:
    return vars(owner).get(_ATTRIBUTE, {}).get(kind)


def undo(owner: Any, kind: type[Mark]) -> None:
    """Undo the owner's mark of this type, if it has one. The record goes with its last mark."""
    record = vars(owner).get(_ATTRIBUTE, {})
    if (mark := record.pop(kind, None)) is None:
        return
    if not record:
        del vars(owner)[_ATTRIBUTE]
    mark.undo(owner)
