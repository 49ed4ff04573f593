"""Refusing a user's YAML files that are too large to load, before Hydra tries."""

import functools
from itertools import pairwise
from pathlib import Path

import yaml

from hydra_optim.errors import ConfigError

MAX_BYTES, MAX_VALUES = 1_000_000, 100_000

_FLAGS = ("--config-dir", "-cd", "--config-path", "-cp")


def check_config_folders(arguments: list[str]) -> None:
    """Look at the configs and options in the folders that a command line names."""
    words = [piece for word in arguments for piece in (word.split("=", 1) if word.startswith("-") else [word])]
    for folder in (Path(value) for flag, value in pairwise(words) if flag in _FLAGS):
        for path in [*folder.glob("*.yaml"), *folder.glob("*/*.yaml")]:
            if path.stat().st_size > MAX_BYTES or _values_in(path) > MAX_VALUES:
                raise ConfigError(
                    f"{path} is over the limit for a config, {MAX_BYTES:,} bytes or {MAX_VALUES:,} values. "
                    "Shorten it, or move it out of the config folder."
                )


def _values_in(path: Path) -> int:
    """With its aliases expanded, as OmegaConf would. A few lines of them can stand for billions."""

    @functools.cache
    def count(node: yaml.Node) -> int:
        if isinstance(node, yaml.MappingNode):
            return 1 + sum(count(value) for _, value in node.value)
        return 1 + (sum(map(count, node.value)) if isinstance(node, yaml.SequenceNode) else 0)

    try:
        return count(yaml.compose(path.read_bytes(), yaml.SafeLoader))
    except yaml.YAMLError:  # Hydra will say so, if the file is used
        return 0
    except RecursionError:  # an alias inside itself
        return MAX_VALUES + 1
