"""Refusing a user's YAML files that are too large to load, before Hydra tries."""

from collections.abc import Iterable
from pathlib import Path

from hydra_optim.errors import ConfigError

MAX_BYTES = 1_000_000


def check_config_folders(folders: Iterable[Path]) -> None:
    """Look at the configs, and the options of config groups, in each folder."""
    for folder in folders:
        for path in [*folder.glob("*.yaml"), *folder.glob("*/*.yaml")]:
            if path.stat().st_size > MAX_BYTES:
                raise ConfigError(
                    f"{path} is over the limit for a config, {MAX_BYTES:,} bytes. "
                    "Shorten it, or move it out of the config folder."
                )
