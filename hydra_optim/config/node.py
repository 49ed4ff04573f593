"""One config group's part of a config, and the option that it names."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hydra_optim.config import compat
from hydra_optim.config.messages import describe
from hydra_optim.config.option import SCHEMAS, TARGET_OPTIONS, parse
from hydra_optim.errors import ConfigError, suggest

_HYDRAS_KEYS = ("_target_", "_partial_", "_convert_", "_recursive_", "_args_")


def plain(value: Any) -> Any:
    """`value` as dicts and lists, with its interpolations resolved."""
    if OmegaConf.is_config(value):
        with as_config_error():
            return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


@contextmanager
def as_config_error() -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise ConfigError(describe(error)) from error


@dataclass
class Node:
    """A mapping with a `_target_`, resolved."""

    group: str
    config: dict[str, Any]

    @classmethod
    def read(cls, group: str, value: Any) -> "Node":
        if group in ("clip", "penalty") and callable(value):
            return _InstantiatedNode(group, {"_target_": type(value).__name__}, value)
        config = plain(value)
        if isinstance(config, functools.partial):  # a node that Hydra has instantiated
            config = {"_target_": _path_or_self(config.func), **plain(config.keywords), "_partial_": True}
        if not isinstance(config, dict) or "_target_" not in config:
            raise ConfigError(
                f"{group}={config!r} is not a node with a _target_. Mount our group in your defaults list, "
                f"or make the config with hydra_optim.compose(['{group}=...'])."
            )
        return cls(group, config)

    def option(self) -> Any:
        """One of our options with its keys checked, or the group's `TargetOption` for a user's own `_target_`."""
        schema = SCHEMAS.get(self.config["_target_"])
        if schema is None:
            return TARGET_OPTIONS[self.group](self)
        if schema.group != self.group:
            raise ConfigError(f"{self.group}._target_={self.config['_target_']} is an option of {schema.group}.")
        return parse(schema, self.keys)

    @property
    def keys(self) -> dict[str, Any]:
        return {name: value for name, value in self.config.items() if name not in _HYDRAS_KEYS}

    # The rest is for a user's own `_target_`.

    @property
    def target(self) -> Callable[..., Any]:
        path = self.config["_target_"]
        try:
            return get_object(path) if isinstance(path, str) else path
        except (ImportError, ValueError) as error:
            cause = error.__cause__ or error
            raise ConfigError(f"{self.group}._target_={path} can't be imported: {cause}") from error

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.target).parameters

    def without(self, *names: str) -> "Node":
        """A copy without the keys `names`, which hydra_optim reads itself and the target must not get."""
        return Node(self.group, {name: value for name, value in self.config.items() if name not in names})

    def instantiate(self, *, partial: bool | None = None) -> Any:
        """Call the target with the node's keys, or give a `functools.partial` of it.

        `partial` decides, or else the node's `_partial_`, or else whether the target needs more arguments.
        """
        self._check_keys()
        if partial is None:
            partial = self.config.get("_partial_", self._needs_arguments())
        try:
            return compat.instantiate({**self.config, "_partial_": partial, "_convert_": "all"})
        except InstantiationException as error:
            raise ConfigError(f"{self.group} can't be instantiated. {error}") from error

    @contextmanager
    def reporting_bad_keys(self) -> Iterator[None]:
        """Turn the errors with which torch's, timm's and users' constructors refuse keys into a `ConfigError`."""
        try:
            yield
        except ConfigError:
            raise
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{self.group}={self.config['_target_']} refuses {self.keys}: {error}") from error

    def arguments_for(self, call: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
        """Those of the `offered` arguments that `call` takes, and that the node doesn't set itself."""
        known = inspect.signature(call).parameters
        arguments = {}
        for name, value in offered.items():
            required = name in known and known[name].default is inspect.Parameter.empty
            if value is None and required:
                raise ConfigError(f"{self.group}._target_={self.config['_target_']} needs {name}. Pass it.")
            accepted = name in known or _takes_any_keyword(known)
            if accepted and value is not None and name not in self.keys:
                arguments[name] = value
        return arguments

    def _needs_arguments(self) -> bool:
        try:
            inspect.signature(self.target).bind(*self.config.get("_args_", ()), **self.keys)
        except TypeError:
            return True
        return False

    def _check_keys(self) -> None:
        known = self.parameters
        if _takes_any_keyword(known):
            return
        for name in self.keys.keys() - known.keys():
            raise ConfigError(
                f"{self.group}.{name}={self.keys[name]!r} is not an argument of "
                f"{self.config['_target_']}. {suggest(name, known)}"
            )


@dataclass
class _InstantiatedNode(Node):
    """A clip or a penalty that Hydra has made already."""

    made: Any

    def instantiate(self, *, partial: bool | None = None) -> Any:
        return self.made


def _path_or_self(target: Callable[..., Any]) -> Any:
    """One of our options by its `_target_`, and any other function as it is."""
    path = f"{target.__module__}.{getattr(target, '__qualname__', '')}"
    return path if path in SCHEMAS else target


def _takes_any_keyword(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
