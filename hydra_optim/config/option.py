"""How an option is declared: one dataclass that has its keys, and builds what they describe."""

import copy
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, ClassVar, TypeVar

from hydra_optim.config import checks
from hydra_optim.errors import ConfigError, some, suggest

SCHEMAS: dict[str, type["Settings"]] = {}  # by `_target_`
TARGET_OPTIONS: dict[str, type["TargetOption"]] = {}  # by config group

# We know the keys of a user's own `_target_` only by name: `max_lr` is a learning rate, and `lr_mult` is none.
_LEARNING_RATE_KEY = re.compile(r"((min|max|base|start|end)_)?(lrs?|eta|learning_rate)(_(min|max|start|end))?|.*_lrs?")

# Gets the config group, the `_target_` and the run-time arguments of each option that is called through Hydra.
instantiation_observer: ContextVar[Callable[[str, str, dict[str, Any]], None] | None] = ContextVar(
    "instantiation_observer", default=None
)

S = TypeVar("S", bound="Settings")


@dataclasses.dataclass
class Settings:
    """The keys of one config node. An option's class also has `build`, whose arguments are run-time objects."""

    group: ClassVar[str]
    option: ClassVar[str]

    def check(self, where: str) -> None:
        """Refuse values that are fine alone and wrong together. `where` is the node's path, for messages."""

    def with_lr_times(self: S, factor: float) -> S:
        """A copy in which every key that holds a learning rate is multiplied by `factor`."""
        scaled = copy.copy(self)
        for name, field in keys_of(type(self)).items():
            value = getattr(self, name)
            if field.metadata["is_lr"] and value is not None:
                setattr(scaled, name, value * factor)
        return scaled


class TargetOption:
    """A user's own `_target_` as an option. Each config group has a subclass, with the methods of its other options.

    `node` is a `config.node.Node`.
    """

    def __init__(self, node: Any):
        self.node = node

    def __init_subclass__(cls, group: str) -> None:
        TARGET_OPTIONS[group] = cls

    @property
    def option(self) -> str:
        """Its name in messages."""
        return str(self.node.config["_target_"])

    def with_lr_times(self, factor: float) -> "TargetOption":
        group = self.node.group
        lrs = [f"{group}.{name}" for name, lr in self.node.keys.items() if lr and _LEARNING_RATE_KEY.fullmatch(name)]
        if lrs and factor != 1:
            raise ConfigError(
                f"optimizer.batch_scaling can't scale {some(lrs)}, since {group} is your own _target_. Multiply these "
                f"and optimizer.lr by {factor:.4g} yourself, and set optimizer.base_batch_size to the actual batch."
            )
        return self


def key(default: Any, check: checks.Check, doc: str, *, is_lr: bool = False) -> Any:
    """Declare a key. Its default, its check and its line in the reference stand here and nowhere else.

    `is_lr` marks an absolute learning rate, which batch scaling multiplies.
    """
    metadata = {"check": check, "doc": doc, "is_lr": is_lr}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def keys_of(schema: type[Settings]) -> dict[str, dataclasses.Field[Any]]:
    """The fields that `key` declared, by name. Hydra's own, such as `_target_`, are left out."""
    return {field.name: field for field in dataclasses.fields(schema) if field.metadata}


def values_of(settings: Settings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in keys_of(type(settings))}


def options_in(group: str, module: str, *, partial: bool = True) -> Callable[..., Callable[[type[S]], type[S]]]:
    """A class decorator for the options of the config group `group`, whose `_target_` paths lie in `module`.

    `@option("adamw", lr=0.1)` names the option, and changes inherited defaults.
    """

    def option(name: str, **defaults: Any) -> Callable[[type[S]], type[S]]:
        def declare(cls: Any) -> Any:
            annotations = dict(cls.__annotations__)
            for changed, default in defaults.items():
                inherited = next(keys[changed] for keys in map(keys_of, cls.__bases__) if changed in keys)
                annotations[changed] = inherited.type
                setattr(cls, changed, key(default, **inherited.metadata))
            # Hydra's own keys become fields too, so that a composed config can be instantiated.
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
            raise ConfigError(f"{where}.{name}={value!r} is not a key here. {suggest_key(str(name), schema)}")
    settings = schema()
    for name, field in known.items():
        value = given.get(name, getattr(settings, name))
        setattr(settings, name, checks.checked(f"{where}.{name}", value, field.metadata["check"]))
    settings.check(where)
    return settings


def suggest_key(name: str, schema: type[Settings]) -> str:
    """A sentence for a key that `schema` lacks: the options of its group that have it, or the nearest keys."""
    if hasattr(schema, "option"):
        siblings = [other for other in SCHEMAS.values() if other.group == schema.group]
        if options := [f"{other.group}={other.option}" for other in siblings if name in keys_of(other)]:
            return f"{schema.group}={schema.option} doesn't have it. Choose an option that does: {some(options)}."
    return suggest(name, keys_of(schema))


def targets_in(module: str) -> Callable[[str], Callable[..., Any]]:
    """A `__getattr__` for `module`, which gives each of its options the function that its `_target_` names.

    That function is what `hydra.utils.instantiate` calls: it takes the option's keys, and the arguments of `build`.
    """

    @functools.cache
    def find_target(name: str) -> Callable[..., Any]:
        schema: Any = SCHEMAS.get(f"{module}.{name}")
        if schema is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        run_time_names = list(inspect.signature(schema.build).parameters)[1:]

        def target(*args: Any, **keys: Any) -> Any:
            objects = {argument: keys.pop(argument) for argument in run_time_names if argument in keys}
            if observer := instantiation_observer.get():
                observer(schema.group, f"{module}.{name}", {**dict(zip(run_time_names, args, strict=False)), **objects})
            return parse(schema, keys).build(*args, **objects)

        target.__module__, target.__doc__ = module, schema.__doc__
        target.__name__ = target.__qualname__ = name
        return target

    return find_target
