"""The classes that an mmengine config names in `type`."""

from typing import Any

from hydra_optim.migration.section import Section

# A class of any other package keeps its whole name, and so is never taken for theirs.
_KNOWN_PACKAGES = ("torch", "mmengine", "mmdet", "mmseg", "mmpretrain")


def class_name(value: Any) -> str:
    """`LinearLR` for that name, for `mmdet.LinearLR`, for its whole path, and for the class itself."""
    path = f"{value.__module__}.{value.__name__}" if isinstance(value, type) else str(value or "")
    return path.rpartition(".")[2] if path.partition(".")[0] in _KNOWN_PACKAGES else path


def read_type(section: Section, *names: str, key: str = "type", default: str | None = None) -> str:
    """The section's class, which must be one of `names`."""
    section.ignore(key, "_scope_")
    name = class_name(section.peek(key)) or default
    if name is None:
        section.refuse(key, "is missing.")
    if name not in names:
        section.refuse(key, f"can't be imported. Those that can are {', '.join(names)}.")
    return name
