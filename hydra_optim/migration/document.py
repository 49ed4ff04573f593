"""Another project's YAML or JSON file: loading it with its bases, and reading checked values from its sections."""

import ast
import difflib
import json
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import yaml

from hydra_optim.config import checks
from hydra_optim.config.yaml_files import MAX_BYTES
from hydra_optim.errors import ConfigError, some, suggest

_BASE_KEYS = ("_BASE_", "BASE")  # detectron2's and Swin's

REQUIRED: Any = object()  # in place of a default

_OPTIMIZER_WORDS = re.compile(
    r"(^|_)(lr|learning|opt|optim|optimizer|solver|sched|scheduler|warmup|cooldown|decay|wd|clip|momentum"
    r"|nesterov|betas?|beta\d|grad_norm|freeze)(_|$)|^_?base_?$"
)
_MISSPELT = 0.8  # a key this similar to a known one is taken for a typo. It is difflib's ratio for TRIAN and TRAIN

_SHORT = reprlib.Repr()  # shortens a value for an error message
_SHORT.maxlevel, _SHORT.maxstring = 2, 60


class _Loader(yaml.SafeLoader):
    """Builds plain data only. detectron2 tags the tuples in the configs that it saves."""


def _tuple_as_list(loader: _Loader, node: Any) -> list[Any]:
    return loader.construct_sequence(node)


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _tuple_as_list)


def load(path: Path, inherited_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The file's keys on top of its bases' keys. `inherited_by` is the chain of files that led to this one."""
    if path.resolve() in [child.resolve() for child in inherited_by]:
        raise ConfigError(f"The bases are circular: {' -> '.join(map(str, [*inherited_by, path]))}.")
    if not path.is_file():
        problem = "is not a file" if path.exists() else "doesn't exist"
        if inherited_by:
            raise ConfigError(f"{inherited_by[-1]} inherits from {path}, which {problem}.")
        raise ConfigError(f"{path} {problem}.")

    document = _parse(path)
    inherited: dict[str, Any] = {}
    for base in _pop_bases(document, path):
        inherited = _merge(inherited, load(path.parent / base, (*inherited_by, path)))
    return _merge(inherited, document)


def _parse(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise ConfigError(f"{path} is over the limit for a config, {MAX_BYTES:,} bytes (1 MB).")
    if path.suffix == ".py":
        raise ConfigError(f"{path} is Python code, which importing never runs. Use hydra_optim.compare instead.")
    language = "JSON" if path.suffix.lower() == ".json" else "YAML"
    try:
        text = path.read_text(encoding="utf-8-sig")
        document = json.loads(text) if language == "JSON" else yaml.load(text, _Loader)
    except OSError as error:
        raise ConfigError(f"{path} can't be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. If it is a config, save it as UTF-8.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid {language}: {_describe(error)}.") from None
    if not isinstance(document, dict) or not document:
        raise ConfigError(f"{path} is not a config: it holds no keys with values.")
    return document


def _describe(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1}: {error.problem}"
    return str(error).splitlines()[0]


def _pop_bases(document: dict[str, Any], path: Path) -> list[Path]:
    bases = []
    for key in _BASE_KEYS:
        value = document.pop(key, None) or []
        names = value if isinstance(value, list) else [value]
        if not all(isinstance(name, str) for name in names):
            raise ConfigError(f"{path}: {key} must be a path or a list of paths.")
        for name in filter(None, names):  # Swin's default is [""]
            if "://" in name:
                raise ConfigError(f"{path}: {key}={name} is not a local file. Give the path of a copy.")
            bases.append(Path(name))
    return bases


def _merge(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Mappings merge, and other values replace."""
    merged = dict(base)
    for key, value in own.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = _merge(base[key], value)
        else:
            merged[key] = value
    return merged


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
        written = self._values.get(key, default)
        if default is None and _as_literal(written) is None:
            return None
        return checks.checked(f"{self._prefix}{key}", written, lambda value: check(_as_literal(value)))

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
