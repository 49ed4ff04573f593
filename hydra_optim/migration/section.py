"""Reading checked values from another project's config, and noticing the keys that nothing read."""

import ast
import difflib
import re
import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn

from hydra_optim.config import checks
from hydra_optim.errors import ConfigError, some, suggest

REQUIRED: Any = object()  # in place of a default

_OPTIMIZER_WORDS = re.compile(
    r"(^|_)(lr|learning|opt|optim|optimizer|solver|sched|scheduler|warmup|cooldown|decay|wd|clip|momentum"
    r"|nesterov|betas?|beta\d|grad_norm|freeze)(_|$)|^_?base_?$"
)
_MISSPELT = 0.8  # a key this similar to a known one is taken for a typo. It is difflib's ratio for TRIAN and TRAIN

_SHORT = reprlib.Repr()  # shortens a value for an error message
_SHORT.maxlevel, _SHORT.maxstring = 2, 60


class Section:
    """One mapping of a file, such as `SOLVER`. Errors name a key by its whole path, as the file spells it."""

    def __init__(self, values: Mapping[Any, Any], prefix: str = ""):
        self._values = {str(key): value for key, value in values.items()}
        self._prefix = prefix
        self._read: set[str] = set()

    def has(self, *keys: str) -> bool:
        """Whether any of these keys is there. A key may be a dotted path."""
        return any(self.peek(key) is not None for key in keys)

    def peek(self, path: str) -> Any:
        """The raw value at a dotted path, or None. It doesn't count as read."""
        value: Any = self._values
        for key in path.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        return value

    def section(self, key: str) -> "Section":
        return Section(self.get(key, {}, checks.mapping), f"{self._prefix}{key}.")

    def get(self, key: str, default: Any, check: checks.Check) -> Any:
        """The checked value of `key`, which now counts as read. With a `default` of None, the value may be None."""
        self._read.add(key)
        if key not in self._values and default is REQUIRED:
            raise ConfigError(f"{self._prefix}{key} is missing.")
        value = _as_literal(self._values.get(key, default))
        if value is None and default is None:
            return None
        try:
            return check(value)
        except checks.Invalid as problem:
            self.refuse(key, str(problem))

    def number(self, key: str, default: Any = REQUIRED) -> Any:
        return self.get(key, default, checks.NON_NEGATIVE)

    def numbers(self, key: str, default: Any = REQUIRED) -> Any:
        return self.get(key, default, checks.several(checks.NON_NEGATIVE))

    def count(self, key: str, default: Any = REQUIRED, least: int = 1) -> Any:
        return self.get(key, default, lambda value: checks.whole(least)(_as_int_if_whole(value)))

    def flag(self, key: str, default: bool) -> bool:
        return self.get(key, default, checks.flag)

    def choice(self, key: str, default: Any, *names: str) -> Any:
        """One of `names`, which the file may spell in any letter case."""
        spellings = {name.lower(): name for name in names}
        given = self.get(key, default, checks.text)
        if given is None:
            return None
        if given.lower() not in spellings:
            self.refuse(key, f"can't be imported. {suggest(given, names)}")
        return spellings[given.lower()]

    def ignore(self, *keys: str) -> None:
        """Accept keys that have no effect on the optimizer."""
        self._read.update(keys)

    def unread(self) -> list[str]:
        return [key for key in self._values if key not in self._read]

    def refuse_unread(self) -> None:
        """Refuse every key that nothing has read. This suits a section that is all about the optimizer."""
        self._refuse_unknown(self.unread())

    def refuse_suspicious(self) -> None:
        """For a section that is mostly about other things: refuse misspelt keys, and those of the optimizer."""
        known = [key.lower() for key in self._read]
        suspicious = []
        for key in self.unread():
            spelling = key.strip().lower().replace("-", "_")
            if _OPTIMIZER_WORDS.search(spelling) or difflib.get_close_matches(spelling, known, cutoff=_MISSPELT):
                suspicious.append(key)
        self._refuse_unknown(suspicious)

    def _refuse_unknown(self, keys: list[str]) -> None:
        if keys:
            raise ConfigError(
                f"{some(self._prefix + key for key in keys)} may affect the optimizer, and this format has no such "
                "key there. Correct it; or remove it, and check the result with hydra_optim.compare. "
                + suggest(keys[0], sorted(self._read))
            )

    def refuse(self, key: str, reason: str) -> NoReturn:
        shown = f"={_SHORT.repr(self._values[key])}" if key in self._values else ""
        raise ConfigError(f"{self._prefix}{key}{shown} {reason}")


def _as_literal(value: Any) -> Any:
    """PyYAML leaves `1e-4`, `None` and `(0.9, 0.95)` as text. The projects read them as Python literals."""
    if not isinstance(value, str):
        return value
    try:
        return ast.literal_eval(value)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return value


def _as_int_if_whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value
