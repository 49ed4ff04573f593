"""Reading a config, once, into typed objects."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hydra_optim.config import compat
from hydra_optim.config.messages import describe
from hydra_optim.config.schema import SCHEMAS, parse
from hydra_optim.errors import ConfigError, suggest

GROUPS = ("optimizer", "grouping", "schedule", "clip", "penalty")

_HYDRAS_KEYS = ("_target_", "_partial_", "_convert_", "_recursive_", "_args_")
_OPTION_IF_ABSENT = {"grouping": "none", "schedule": "constant", "clip": "none", "penalty": "none"}
# What other projects call each config group. A config that has one of these in its place is refused.
_OTHER_NAMES = {
    "optimizer": ("optim", "opt"),
    "grouping": ("param_groups", "parameter_groups", "param_group", "param_grouping", "layer_decay"),
    "schedule": ("scheduler", "lr_scheduler", "lr_schedule", "sched"),
    "clip": ("clip_grad", "grad_clip", "clipping", "gradient_clip", "gradient_clipping"),
    "penalty": ("regularizer",),
}
_TYPO_SIMILARITY = 0.85  # difflib's ratio for about one wrong letter in a group's name


def plain(value: Any) -> Any:
    """`value` as dicts and lists, with its interpolations resolved."""
    if OmegaConf.is_config(value):
        with _as_config_error():
            return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


@contextmanager
def _as_config_error() -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise ConfigError(describe(error)) from error


@dataclass
class Node:
    """One config group's part of a config. `settings` is our option, or None for a user's own `_target_`."""

    group: str
    config: dict[str, Any]
    settings: Any = None

    @classmethod
    def read(cls, group: str, value: Any) -> "Node":
        config = plain(value)
        if not isinstance(config, dict) or "_target_" not in config:
            raise ConfigError(
                f"{group}={config!r} is not a node with a _target_. Mount our group in your defaults list, "
                f"or make the config with hydra_optim.compose(['{group}=...'])."
            )
        node = cls(group, config)
        schema = SCHEMAS.get(config["_target_"])
        if schema is None:
            return node
        if schema.group != group:
            raise ConfigError(f"{group}._target_={config['_target_']} is an option of {schema.group}.")
        node.settings = parse(schema, node.keys)
        return node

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


def _takes_any_keyword(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


@dataclass
class ConfigGroups:
    """The five config groups of one optimizer, checked."""

    optimizer: Node
    grouping: Node
    schedule: Node
    clip: Node
    penalty: Node

    @classmethod
    def read(cls, cfg: Mapping[Any, Any]) -> "ConfigGroups":
        """A missing group becomes the option that does nothing. Other keys are the user's, and aren't resolved."""
        if not isinstance(cfg, Mapping):
            raise ConfigError(f"The config must be a DictConfig or a dict, not a {type(cfg).__name__}.")
        names = [str(name) for name in cfg]
        nodes = {}
        for group in GROUPS:
            with _as_config_error():
                value = cfg[group] if group in names else None
            if value is None:
                value = _node_if_absent(group, names)
            nodes[group] = Node.read(group, value)
        return cls(**nodes)


def _node_if_absent(group: str, names: list[str]) -> dict[str, str]:
    """The option that does nothing, for a config whose keys, `names`, lack `group`. Raises if one looks like it."""
    for name in names:
        lower = name.lower()
        looks_like_group = lower in _OTHER_NAMES[group] or get_close_matches(lower, [group], cutoff=_TYPO_SIMILARITY)
        if looks_like_group and name not in GROUPS:
            raise ConfigError(
                f"The config has '{name}' but no '{group}', so it would be ignored. Rename it to '{group}'; "
                f"or, if it is meant for something else, add a '{group}' as well."
            )
    if group not in _OPTION_IF_ABSENT:
        raise ConfigError(f"The config has no key 'optimizer', only {names}. Pass the node above it.")
    targets = {schema.option: path for path, schema in SCHEMAS.items() if schema.group == group}
    return {"_target_": targets[_OPTION_IF_ABSENT[group]]}
