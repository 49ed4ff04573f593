"""Checks of single values. Each returns the value in its clean form, or raises `Invalid`.

Every config passes through these checks, however it was made. OmegaConf's types catch some mistakes earlier, but
know no ranges, and never see a plain dict, a key added with `+`, or the arguments of `instantiate`.
"""

import math
import numbers
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from hydra_optim.errors import ConfigError, suggest

Check = Callable[[Any], Any]

_LONGEST_SHOWN = 200  # characters of a wrong value


class Invalid(ValueError):
    """What is wrong with a value. The caller adds the key."""


def number(
    low: float = 0, high: float = math.inf, *, above: bool = False, below: bool = False, hint: str = ""
) -> Check:
    """A finite number from `low` to `high`. `above` and `below` leave out the ends."""
    bounds = []
    if low > -math.inf:
        bounds.append(f"above {low:g}" if above else f"at least {low:g}")
    if high < math.inf:
        bounds.append(f"below {high:g}" if below else f"at most {high:g}")
    demand = f"must be a finite number, {' and '.join(bounds)}".rstrip(", ")

    def check(value: Any) -> float:
        try:
            x = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError):
            x = math.nan
        high_enough = x > low if above else x >= low
        low_enough = x < high if below else x <= high
        if not (math.isfinite(x) and high_enough and low_enough):
            raise Invalid(f"{demand}. {hint}".strip())
        return x

    return check


REAL = number(-math.inf)
NON_NEGATIVE = number()
POSITIVE = number(above=True)
UNIT = number(0, 1)
BELOW_ONE = number(0, 1, below=True)
DECAY = number(0, 1, above=True, hint="It is a factor, such as 0.75, not a percentage.")


def rate(value: Any) -> Any:
    """A learning rate. A tensor stays a tensor."""
    clean = NON_NEGATIVE(value)
    is_tensor = hasattr(value, "fill_")  # this module must not import torch
    return value if is_tensor else clean


def norm_order(value: Any) -> float:
    if str(value).lower() in ("inf", ".inf"):
        return math.inf
    return float(number(1, hint="Or inf, for the largest element.")(value))


def whole(low: int = 0, high: float = math.inf) -> Check:
    def check(value: Any) -> int:
        if isinstance(value, str) and value.strip().isdecimal():
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
            limit = f" and at most {high}" if high < math.inf else ""
            raise Invalid(f"must be a whole number, at least {low}{limit}.")
        return int(value)

    return check


def flag(value: Any) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise Invalid("must be true or false.")
    return str(value).lower() == "true"


def text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        raise Invalid("must be text that isn't empty. Put it in quotes if it looks like something else.")
    return str(value)


def choice(*names: str) -> Check:
    def check(value: Any) -> str:
        name = str(value).strip().lower()
        if name not in names:
            raise Invalid(f"is unknown. {suggest(name, names)}")
        return name

    return check


def optional(inner: Check) -> Check:
    return lambda value: None if value is None else inner(value)


def several(inner: Check) -> Check:
    """A list, where one item alone also counts as a list."""

    def check(value: Any) -> list[Any]:
        if value is None:
            return []
        return [inner(item) for item in (value if isinstance(value, list | tuple) else [value])]

    return check


def pair(first: Check, second: Check) -> Check:
    def check(value: Any) -> tuple[Any, Any]:
        if not isinstance(value, list | tuple) or len(value) != 2:
            raise Invalid(f"needs a list of two values where it has {value!r}.")
        return first(value[0]), second(value[1])

    return check


def mapping(value: Any) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise Invalid("must be a mapping, such as {name:value}.")
    return {str(name): item for name, item in (value or {}).items()}


def keywords(value: Any) -> list[str]:
    return value.split() if isinstance(value, str) else list(PATTERNS(value))


PATTERNS = several(text)
BETAS = pair(BELOW_ONE, BELOW_ONE)


def checked(name: str, value: Any, check: Check) -> Any:
    """`value` in its clean form. A `ConfigError` names it as `name`."""
    try:
        return check(value)
    except Invalid as problem:
        raise ConfigError(f"{name}={_shown(value)} {problem}") from None


def _shown(value: Any) -> str:
    """A value for a message. A list that YAML aliases repeat can be all but endless."""
    if value is None:
        return "null"
    shortener = reprlib.Repr()
    shortener.maxlevel = 2
    text = shortener.repr(value) if isinstance(value, list | tuple | dict) else str(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."
