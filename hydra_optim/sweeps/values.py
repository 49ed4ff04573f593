"""Comparing, ordering and showing the values of keys and metrics."""

import math
from collections.abc import Iterable
from typing import Any

_LONGEST_EXACT = 8  # characters. A longer float was drawn by a search, and its first digits say enough


def is_number(value: Any) -> bool:
    """Whether `value` is a finite number, and not a bool."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return math.isfinite(value)


def without_noise(number: float) -> float:
    """Drop the last digits, which rounding decides: Hydra's ranges give 0.7999999999999999."""
    return float(f"{number:.12g}")


def as_cell(value: Any) -> Any:
    """A config's value as one number or text, which can be compared and hashed."""
    if isinstance(value, float):
        return without_noise(value) if is_number(value) else str(value)
    if value is None or isinstance(value, int | str):
        return value
    return str(value)


def sort_key(value: Any) -> tuple[int, float, str]:
    """Numbers by size, then all else by its text."""
    return (0, value, "") if is_number(value) else (1, 0, str(value))


def in_order(values: Iterable[Any]) -> list[Any]:
    return sorted(set(values), key=sort_key)


def show_value(value: Any) -> str:
    """A config's value."""
    if value is None:
        return "null"
    if isinstance(value, float) and len(repr(value)) > _LONGEST_EXACT:
        return f"{value:.4g}"
    return str(value)


def show_number(number: float | None, typical: float | None = None) -> str:
    """A measured number. Numbers that are read together share a `typical` one, which decides their notation."""
    if number is None:
        return "-"
    size = abs(typical or number)
    too_small = 0 < size < 0.01
    too_large = abs(number) >= 1e6
    return f"{number:.3e}" if too_small or too_large else f"{number:.4f}"
