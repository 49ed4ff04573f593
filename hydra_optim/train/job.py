"""What Hydra asks of one job: its checked config, its overrides and its folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from hydra_optim.config.nodes import GROUPS, ConfigGroups, Node, plain
from hydra_optim.config.schema import parse
from hydra_optim.errors import ConfigError, suggest
from hydra_optim.train.options import Explain, Train

_SECTIONS = (*GROUPS, "model", "data", "train", "explain")


@dataclass
class Job:
    cfg: DictConfig
    folder: Path
    overrides: list[str]
    choices: dict[str, str]  # each group's option
    arguments: list[str]  # the command line's flags that say where configs are
    sweep: Path | None
    timestamped: bool  # its folder is new at every launch
    parallel: int  # jobs that share this machine; below 0, counted back from the cores as joblib does

    @classmethod
    def current(cls, cfg: DictConfig) -> "Job":
        hydra: Any = HydraConfig.get()
        sweeping = hydra.mode == RunMode.MULTIRUN
        unresolved: Any = OmegaConf.to_container(hydra.sweep if sweeping else hydra.run)
        joblib = sweeping and "joblib" in hydra.launcher._target_
        folders = [source.path for source in hydra.runtime.config_sources if source.provider == "command-line"]
        name = [] if hydra.job.config_name in ("train", "explain") else [f"--config-name={hydra.job.config_name}"]
        return cls(
            cfg,
            Path(hydra.runtime.output_dir),
            list(hydra.overrides.task),
            {group: option for group, option in hydra.runtime.choices.items() if "/" not in group},
            [f"--config-dir={folder}" for folder in folders] + name,
            Path(hydra.runtime.cwd, hydra.sweep.dir) if sweeping else None,
            "${now:" in str(unresolved["dir"]),
            int(hydra.launcher.n_jobs) if joblib else 1,
        )

    def record(self) -> dict[str, Any]:
        """The config as JSON's types. It is stored even if it is wrong."""
        try:
            config = plain(self.cfg)
        except ConfigError:
            config = OmegaConf.to_container(self.cfg)
        return dict(json.loads(json.dumps(config, default=str)))


@dataclass
class Setup:
    """A job's config, checked as far as it can be without the model and the data."""

    groups: dict[str, Node]
    model: Node
    data: Node
    train: Train
    explain: Explain

    @classmethod
    def read(cls, cfg: DictConfig) -> "Setup":
        config = plain(cfg)
        for name in config.keys() - {*_SECTIONS} - _interpolated(cfg):
            raise ConfigError(f"{name}={config[name]!r} is not a key here. {suggest(name, _SECTIONS)}")
        data = Node.read("data", config.get("data"))
        if data.settings is None:
            raise ConfigError(f"data._target_={data.config['_target_']} is unknown. Use data=digits or data=folder.")
        if OmegaConf.get_type(cfg.model) is not dict and not config["model"]["_target_"].startswith("hydra_optim."):
            raise ConfigError(f"model._target_={config['model']['_target_']} is your own model. Add model=custom.")
        return cls(
            vars(ConfigGroups.read(config)),
            Node.read("model", config.get("model")),
            data,
            parse(Train, config["train"]),
            parse(Explain, config.get("explain", {})),
        )


def _interpolated(cfg: DictConfig) -> set[str]:
    """A user's own top-level keys have a use if other keys refer to them."""
    text = OmegaConf.to_yaml(cfg)
    return {str(name) for name in cfg if f"${{{name!s}" in text}
