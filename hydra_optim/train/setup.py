"""The trainer's config, checked as far as it can be without the model and the data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from hydra_optim.config.node import Node, plain
from hydra_optim.config.option import keys_of, parse
from hydra_optim.config.reader import GROUPS
from hydra_optim.errors import ConfigError, suggest
from hydra_optim.train.options import Data, Explain, OwnData, Train

_SECTIONS = (*GROUPS, "model", "data", "train", "explain")


@dataclass
class Setup:
    model: Node
    data: Node
    data_settings: Data  # for a user's own data, those of its keys that are ours
    train: Train
    explain: Explain

    @classmethod
    def read(cls, cfg: Mapping[Any, Any]) -> "Setup":
        """`cfg` is a job's config, or the one that a checkpoint stores."""
        config = plain(cfg)
        if isinstance(cfg, DictConfig):
            _refuse_unused_keys(cfg, config)
        data = Node.read("data", config.get("data"))
        data_settings = data.settings
        if data_settings is None:
            our_keys = data.keys.keys() & keys_of(OwnData)
            data_settings = parse(OwnData, {key: data.keys[key] for key in our_keys})
        model = Node.read("model", config.get("model"))
        return cls(model, data, data_settings, parse(Train, config["train"]), parse(Explain, config.get("explain", {})))

    @property
    def samples_per_update(self) -> int:
        return self.train.batch_size * self.train.accumulate


def _refuse_unused_keys(cfg: DictConfig, config: dict[str, Any]) -> None:
    written = OmegaConf.to_yaml(cfg)
    for name in config.keys() - set(_SECTIONS):
        is_referred_to = f"${{{name}" in written
        if not is_referred_to:
            raise ConfigError(f"{name}={config[name]!r} is not a key here. {suggest(name, _SECTIONS)}")
    for group in ("model", "data"):
        target = str(config[group]["_target_"])
        has_our_keys = OmegaConf.get_type(cfg[group]) is not dict
        if has_our_keys and not target.startswith("hydra_optim."):
            raise ConfigError(f"{group}._target_={target} is your own {group}. Add {group}=custom.")
