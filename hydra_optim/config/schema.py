"""How a schema is declared, and how a node's keys become checked settings."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

from hydra_optim.config.checks import Check, Invalid
from hydra_optim.errors import ConfigError, suggest

SCHEMAS: dict[str, type["Settings"]] = {}  # by `_target_`

S = TypeVar("S", bound="Settings")


@dataclasses.dataclass
class Settings:
    """The keys of one config node."""

    group: ClassVar[str]
    option: ClassVar[str]

    def check(self, where: str) -> None:
        """Refuse values that are fine alone and wrong together."""


def key(default: Any, check: Check, doc: str) -> Any:
    """Declare a key. Its default, its check and its line in the reference stand here and nowhere else."""
    metadata = {"check": check, "doc": doc}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def keys_of(schema: type[Settings]) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(schema) if field.metadata}


def values_of(settings: Settings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in keys_of(type(settings))}


def options_in(group: str, module: str, *, partial: bool = True) -> Callable[..., Callable[[type], type]]:
    """A class decorator for the options of `group`, whose factories are `module`'s functions.

    `@option("adamw", lr=0.1)` names the option and its factory, and changes inherited defaults.
    """

    def option(name: str, **defaults: Any) -> Callable[[type], type]:
        def declare(cls: Any) -> Any:
            annotations = dict(cls.__annotations__)
            for changed, default in defaults.items():
                inherited = next(keys[changed] for keys in map(keys_of, cls.__bases__) if changed in keys)
                annotations[changed] = inherited.type
                setattr(cls, changed, key(default, **inherited.metadata))
            cls.__annotations__ = {**annotations, "_target_": str, "_partial_": bool, "_convert_": str}
            cls._target_, cls._partial_, cls._convert_ = f"{module}.{name}", partial, "all"
            cls.group, cls.option = group, name
            SCHEMAS[cls._target_] = dataclasses.dataclass(cls)
            return cls

        return declare

    return option


def parse(schema: type[S], given: Mapping[str, Any], where: str | None = None) -> S:
    """Check a node's keys and fill in its defaults. `where` is the node's path, for messages."""
    where = where or schema.group
    known = keys_of(schema)
    for name, value in given.items():
        if name not in known:
            raise ConfigError(f"{where}.{name}={value!r} is not a key here. {suggest(str(name), known)}")
    settings = schema()
    for name, field in known.items():
        value = given.get(name, getattr(settings, name))
        try:
            setattr(settings, name, field.metadata["check"](value))
        except Invalid as problem:
            raise ConfigError(f"{where}.{name}={'null' if value is None else value} {problem}") from None
    settings.check(where)
    return settings


def factory(schema: type[S], *run_time: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make `function(settings, ...)` a `_target_`, which takes its schema's keys by name.

    `run_time` names the arguments that are objects, not config.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def target(*args: Any, **keys: Any) -> Any:
            objects = {name: keys.pop(name) for name in run_time if name in keys}
            return function(parse(schema, keys), *args, **objects)

        del target.__wrapped__  # its signature is not the function's
        return target

    return decorate
