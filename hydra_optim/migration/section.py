"""Reading checked values from another project's config, and keeping count of the defaults that were assumed."""

import ast
import difflib
import re
import reprlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NoReturn

from hydra_optim.config import checks
from hydra_optim.errors import ConfigError, some, suggest

REQUIRED: Any = object()  # in place of a default

OPTIMIZER_WORDS = re.compile(
    r"(^|_)(lr|learning|opt|optim|optimizer|solver|sched|scheduler|warmup|cooldown|decay|wd|clip|momentum"
    r"|nesterov|betas?|beta\d|grad_norm|freeze|lrs|llrd|wsd|adam|adamw|muon|galore|loraplus|max_norm)(_|$)|^_?base_?$"
    r"|^(eps|epsilon|epochs|(num|max|num_train)_epochs?|max_(iters?|steps))$"
)
_MISSPELT = 0.8  # a key this similar to a known one is taken for a typo. It is difflib's ratio for TRIAN and TRAIN

_SHORT = reprlib.Repr()  # shortens a value for an error message
_SHORT.maxlevel, _SHORT.maxstring = 2, 60


class UnknownKeys(ConfigError):
    """Keys that may affect the optimizer, and that the format doesn't have."""

    def __init__(self, message: str, keys: Collection[str] = ()):
        super().__init__(message)
        self.keys = keys


class Section:
    """One mapping of a file, such as `SOLVER`. Errors name a key by its whole path, as the file spells it.

    A reader gets only the keys that affect its result, since each missing one is shown to the user as an assumption.
    A file's sections share `assumed`, the defaults taken so far, and `used`, the values taken. Both are by path.
    """

    def __init__(self, values: Mapping[Any, Any], prefix: str = "", parent: "Section | None" = None):
        self._values = {str(key): value for key, value in values.items()}
        self._prefix = prefix
        self._read: set[str] = set()
        self.assumed: dict[str, Any] = parent.assumed if parent else {}
        self.used: dict[str, Any] = parent.used if parent else {}
        self._opened: dict[str, Section] = {}  # by key: the sections in this one that a reader has looked into

    def names(self) -> list[str]:
        return list(self._values)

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
        if key not in self._opened:
            self._opened[key] = Section(self.given(key, checks.mapping) or {}, f"{self._prefix}{key}.", self)
        return self._opened[key]

    def sections(self, key: str) -> list["Section"]:
        """The mappings in a list. One alone counts as a list too."""
        if isinstance(self._values.get(key), Mapping):
            return [self.section(key)]
        items = self.given(key, checks.several(checks.mapping)) or []
        return [Section(item, f"{self._prefix}{key}.{index}.", self) for index, item in enumerate(items)]

    def get(self, key: str, default: Any, check: checks.Check) -> Any:
        """The checked value of `key`, which now counts as read. With a `default` of None, the value may be None."""
        self._read.add(key)
        if key not in self._values:
            if default is REQUIRED:
                raise ConfigError(f"{self._prefix}{key} is missing. Add it with overrides (--set KEY=VALUE).")
            self.assumed[self._prefix + key] = default
        written = self._values.get(key, default)
        self.used[self._prefix + key] = as_literal(written)
        if default is None and as_literal(written) is None:
            return None
        return checks.checked(f"{self._prefix}{key}", written, lambda value: check(as_literal(value)))

    def given(self, key: str, check: checks.Check) -> Any:
        """The checked value, or None, for a key whose absence is no assumption about the optimizer."""
        self.ignore(key)
        self.used[self._prefix + key] = None
        return self.get(key, None, check) if key in self._values else None

    def number(self, key: str, default: Any = REQUIRED) -> Any:
        return self.get(key, default, checks.NON_NEGATIVE)

    def numbers(self, key: str, default: Any = REQUIRED) -> Any:
        return self.get(key, default, checks.several(checks.NON_NEGATIVE))

    def count(self, key: str, default: Any = REQUIRED, least: int = 1) -> Any:
        return self.get(key, default, whole(least))

    def flag(self, key: str, default: bool) -> bool:
        return self.get(key, default, checks.flag)

    def choice(self, key: str, default: Any, *names: str) -> Any:
        """One of `names`, which the file may spell in any letter case."""
        spellings = {name.lower(): name for name in names}
        given = self.get(key, default, checks.text)
        if given is None:
            return None
        if given.lower() not in spellings:
            self.refuse(key, f"can't be imported. Those that can are {some(names, 30)}.")
        return spellings[given.lower()]

    def ignore(self, *keys: str) -> None:
        """Accept keys that have no effect on the optimizer."""
        self._read.update(keys)

    def unread(self) -> list[str]:
        return [key for key in self._values if key not in self._read]

    def refuse_unread(self) -> None:
        """Refuse every key that nothing has read. This suits a section that is all about the optimizer."""
        self._refuse_unknown(self.unread())

    def refuse_suspicious(self, known: Collection[str]) -> None:
        """For a section that is mostly about other things: refuse keys that speak of the optimizer, or are misspelt.

        `known` are the project's own keys, which its reader has left unread for a reason.
        """
        unknown = [key for key in self.unread() if key not in known]
        self._refuse_unknown([key for key in unknown if OPTIMIZER_WORDS.search(_plain(key)) or self._is_typo(key)])

    def refuse_suspicious_inside(self, known: Collection[str]) -> None:
        """Refuse the unread keys that speak of the optimizer in the sections below, at any depth.

        `known` are the paths of the project's own keys. `*.NAME` may be anywhere in its own sections.
        """
        paths: list[str] = []
        for path in self._unread_paths():
            section, *inner = path.split(".")
            is_own = path in known or (section in known and inner and f"*.{inner[-1]}" in known)
            is_in_the_last = paths and path.startswith(f"{paths[-1]}.")
            if inner and not is_own and not is_in_the_last and OPTIMIZER_WORDS.search(_plain(inner[-1])):
                paths.append(path)
        self._refuse_unknown(paths)

    def _unread_paths(self) -> Iterator[str]:
        for key in self.unread():
            yield from _paths(self._prefix + key, self._values[key])
        for section in self._opened.values():
            yield from section._unread_paths()

    def refuse_misspelt(self) -> None:
        self._refuse_unknown([key for key in self.unread() if self._is_typo(key)])

    def _is_typo(self, key: str) -> bool:
        """Whether it is much like a key that the reader looked for and didn't find."""
        missed = [name.lower() for name in self._read if name not in self._values]
        return bool(difflib.get_close_matches(_plain(key), missed, cutoff=_MISSPELT))

    def _refuse_unknown(self, keys: list[str]) -> None:
        if not keys:
            return
        hint = suggest(keys[0], sorted(self._read)) if self._is_typo(keys[0]) else ""
        paths = [self._prefix + key for key in keys]
        drops = " ".join(f"'~{path}'" for path in paths[:4])
        raise UnknownKeys(
            f"{some(paths)} may affect the optimizer, and this format has no such key "
            f"there. {hint} If a fork's own code builds the optimizer from it, no importer can know the result: write "
            "the config yourself, and check it with hydra_optim.compare. If it has no effect, drop it: "
            f"--set {drops}.".replace("  ", " "),
            paths,
        )

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise ConfigError(f"{self.quote(key)} {reason}")

    def quote(self, key: str) -> str:
        """The key's path, with its value if the file has one."""
        return self._prefix + key + (f"={_SHORT.repr(self._values[key])}" if key in self._values else "")


def _paths(path: str, value: Any, holders: tuple[int, ...] = ()) -> Iterator[str]:
    """`path`, and that of each key and item inside its value."""
    yield path
    if isinstance(value, Mapping | list | tuple) and id(value) not in holders:  # a dict may hold itself
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _paths(f"{path}.{key}", item, (*holders, id(value)))


def _plain(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def as_literal(value: Any) -> Any:
    """PyYAML leaves `1e-4`, `None` and `(0.9, 0.95)` as text. The projects read them as Python literals."""
    if not isinstance(value, str):
        return value
    try:
        return ast.literal_eval(value)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return value


def whole(least: int = 1) -> checks.Check:
    """The check of a count, which these files may write as `3.0` or `1e4`."""
    check = checks.whole(least)
    return lambda value: check(int(value) if isinstance(value, float) and value.is_integer() else value)
