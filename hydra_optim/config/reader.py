"""Reading a config, once, into typed objects."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from omegaconf import DictConfig

from hydra_optim.config.node import Node, as_config_error
from hydra_optim.config.option import SCHEMAS
from hydra_optim.errors import ConfigError

GROUPS = ("optimizer", "grouping", "schedule", "clip", "penalty")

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


@dataclass(frozen=True)
class Options:
    """The option of each of an optimizer's five config groups."""

    optimizer: Any
    grouping: Any
    schedule: Any
    clip: Any
    penalty: Any

    @classmethod
    def read(cls, cfg: Mapping[Any, Any]) -> "Options":
        return cls(**{group: node.option() for group, node in read_nodes(cfg).items()})


def read_nodes(cfg: Mapping[Any, Any]) -> dict[str, Node]:
    """A missing group becomes the option that does nothing. Other keys are the user's, and aren't resolved."""
    if not isinstance(cfg, Mapping):
        raise ConfigError(f"The config must be a DictConfig or a dict, not a {type(cfg).__name__}.")
    names = [str(name) for name in cfg]
    nodes = {}
    for group in GROUPS:
        with as_config_error():
            value = cfg[group] if group in names else None
        if value is None and group in names and isinstance(cfg, DictConfig):
            raise ConfigError(_empty_group(group))
        if value is None:
            value = _node_if_absent(group, names)
        nodes[group] = Node.read(group, value)
    return nodes


def _empty_group(group: str) -> str:
    instead = f" To do without, choose {group}={_OPTION_IF_ABSENT[group]}." if group in _OPTION_IF_ABSENT else ""
    return (
        f"The config's '{group}' is null. In YAML, a line '{group}:' with nothing under it erases the option that was "
        f"chosen. Remove that line.{instead}"
    )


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


def refuse_unused_groups(config: dict[str, Any], group: str, target: str, arguments: dict[str, Any]) -> None:
    """An `instantiation_observer`, for an app that makes its optimizer with `instantiate` and not with `build`."""
    if group != "optimizer":
        return
    params = arguments.get("params")
    is_grouped = isinstance(params, list | tuple) and any(isinstance(item, dict) for item in params)
    given = {"grouping": is_grouped, "clip": arguments.get("clip"), "penalty": arguments.get("penalty")}
    not_given = [name for name, is_given in given.items() if not is_given]
    places = [place for place in _mappings_in(config) if _has_optimizer(place, target)]
    unused_by_place = [[name for name in not_given if _has_effect(name, place.get(name))] for place in places]
    if unused_by_place and all(unused_by_place):  # with two optimizers of one kind, this may be either
        unused = unused_by_place[0]
        raise ConfigError(
            f"The app instantiates the optimizer alone, so the config's {' and '.join(unused)} would be ignored. Use "
            f"hydra_optim.build, configure_optimizers or run.fit; or set {' '.join(f'{name}=none' for name in unused)}."
        )


def _has_optimizer(place: dict[str, Any], target: str) -> bool:
    return isinstance(place.get("optimizer"), dict) and place["optimizer"].get("_target_") == target


def _has_effect(group: str, node: Any) -> bool:
    if not isinstance(node, dict) or node.get("_target_") not in SCHEMAS:
        return False
    option = Node(group, node).option()
    return bool(option.option != "none" or option != type(option)())


def _mappings_in(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield config
    for value in config.values():
        if isinstance(value, dict):
            yield from _mappings_in(value)
