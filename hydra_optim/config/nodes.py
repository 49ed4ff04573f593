"""Reading a config: plain values, the five nodes, and what each instantiates to."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hydra_optim.config import compat
from hydra_optim.config.files import MAX_VALUES
from hydra_optim.config.messages import describe
from hydra_optim.config.registration import GROUPS
from hydra_optim.config.schema import SCHEMAS, parse
from hydra_optim.errors import ConfigError, suggest

_ABSENT = {"grouping": "none", "schedule": "constant", "clip": "none", "penalty": "none"}
_OTHER_NAMES = {
    "optimizer": ("optim", "opt"),
    "grouping": ("param_groups", "parameter_groups", "param_group", "param_grouping", "layer_decay"),
    "schedule": ("scheduler", "lr_scheduler", "lr_schedule", "sched"),
    "clip": ("clip_grad", "grad_clip", "clipping", "gradient_clip", "gradient_clipping"),
    "penalty": ("regularizer",),
}


def plain(value: Any, where: str) -> Any:
    """`value` as dicts and lists, with its interpolations resolved."""
    budget = MAX_VALUES

    def convert(item: Any) -> Any:
        nonlocal budget
        budget -= 1
        if budget < 0:
            raise ConfigError(f"{where} has more than {MAX_VALUES:,} values. Use patterns, not long lists.")
        if isinstance(item, Mapping):
            return {name: convert(item[name]) for name in item}
        if isinstance(item, list | tuple) or OmegaConf.is_list(item):
            return [convert(entry) for entry in item]
        return item

    try:
        return convert(value)
    except OmegaConfBaseException as error:
        raise ConfigError(describe(error)) from error


@dataclass
class Node:
    """One group's config. `settings` is its checked schema, or None for a user's own `_target_`."""

    group: str
    config: dict[str, Any]
    settings: Any = None

    @classmethod
    def read(cls, group: str, value: Any) -> "Node":
        config = plain(value, group)
        if not isinstance(config, dict) or "_target_" not in config:
            raise ConfigError(
                f"{group}={config!r} is not a node with a _target_. Mount our group in your defaults list, "
                f"or make the config with hydra_optim.compose(['{group}=...'])."
            )
        node = cls(group, config)
        schema = SCHEMAS.get(config["_target_"])
        if schema is not None and schema.group != group:
            raise ConfigError(f"{group}._target_={config['_target_']} is an option of {schema.group}.")
        if schema is not None:
            node.settings = parse(schema, node.keys)
        return node

    @property
    def keys(self) -> dict[str, Any]:
        return {name: value for name, value in self.config.items() if not _is_hydras(name)}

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

    def instantiate(self, *, partial: bool | None = None) -> Any:
        """What the node stands for. Unless it says, it is partial if its target needs more arguments."""
        if self.settings is not None:  # ours need no Hydra, whose 1.4 would refuse a tensor as a rate
            bound = functools.partial(self.target, **self.keys)
            return bound if self.settings._partial_ else bound()
        self._check_own_keys()
        if partial is None:
            partial = self.config.get("_partial_", self._needs_arguments())
        try:
            return compat.instantiate({**self.config, "_partial_": partial, "_convert_": "all"})
        except InstantiationException as error:
            raise ConfigError(f"{self.group} can't be instantiated. {error}") from error

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """torch's, timm's and users' constructors refuse their keys with these errors."""
        try:
            yield
        except ConfigError:
            raise
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{self.group}={self.config['_target_']} refuses {self.keys}: {error}") from error

    def wanted(self, call: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
        """Those of the `offered` arguments that `call` takes, and that the node doesn't set itself."""
        known = inspect.signature(call).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
        for name, value in offered.items():
            if value is None and name in known and known[name].default is inspect.Parameter.empty:
                raise ConfigError(f"{self.group}._target_={self.config['_target_']} needs {name}. Pass it.")
        given = {name: value for name, value in offered.items() if value is not None and name not in self.keys}
        return {name: value for name, value in given.items() if takes_all or name in known}

    def _needs_arguments(self) -> bool:
        try:
            inspect.signature(self.target).bind(*self.config.get("_args_", ()), **self.keys)
        except TypeError:
            return True
        return False

    def _check_own_keys(self) -> None:
        known = self.parameters
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in known.values()):
            for name in self.keys.keys() - known.keys():
                raise ConfigError(
                    f"{self.group}.{name}={self.keys[name]!r} is not an argument of "
                    f"{self.config['_target_']}. {suggest(name, known)}"
                )


def _is_hydras(name: str) -> bool:
    return name in ("_target_", "_partial_", "_convert_", "_recursive_", "_args_")


def read_groups(cfg: DictConfig | Mapping[str, Any]) -> dict[str, Node]:
    """The five nodes of `cfg`, checked. A missing one becomes the option that does nothing."""
    if not isinstance(cfg, Mapping):
        raise ConfigError(f"The config must be a DictConfig or a dict, not a {type(cfg).__name__}.")
    names = [str(name) for name in cfg]
    given = plain(_pick(cfg), "The config")
    nodes = {}
    for group in GROUPS:
        value = given.get(group)
        if value is None:
            _refuse_near_miss(group, [name for name in names if name not in GROUPS])
            if group not in _ABSENT:
                raise ConfigError(f"The config has no key 'optimizer', only {names}. Pass the node above it.")
            value = {"_target_": _target_of(group, _ABSENT[group])}
        nodes[group] = Node.read(group, value)
    return nodes


def _pick(cfg: Mapping[Any, Any]) -> dict[str, Any]:
    """Our keys alone: the others are the user's, and may not even resolve."""
    try:
        return {name: cfg[name] for name in cfg if name in GROUPS}
    except OmegaConfBaseException as error:
        raise ConfigError(describe(error)) from error


def _target_of(group: str, option: str) -> str:
    return next(path for path, schema in SCHEMAS.items() if (schema.group, schema.option) == (group, option))


def _refuse_near_miss(group: str, names: list[str]) -> None:
    for name in names:
        if name.lower() in _OTHER_NAMES[group] or get_close_matches(name.lower(), [group], cutoff=0.85):
            raise ConfigError(
                f"The config has '{name}' but no '{group}', so it would be ignored. Rename it to '{group}'; "
                f"or, if it is meant for something else, add a '{group}' as well."
            )
