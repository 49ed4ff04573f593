"""What Hydra asks of one job: its config, its overrides and its folder."""

import json
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hydra_optim.config import identity, yaml_files
from hydra_optim.config.messages import describe
from hydra_optim.errors import ConfigError, suggest
from hydra_optim.runs.app import App, Flags
from hydra_optim.sweeps.halving import Rungs
from hydra_optim.sweeps.setup import SEED_COUNT

# Any resolver but `now` and `hydra` may bring in a value that the config doesn't show, as `oc.env` does.
_OTHER_RESOLVER = re.compile(r"\$\{\s*(?!now:|hydra:)[\w.]+:")


@dataclass
class Job:
    app: App
    flags: Flags
    cfg: DictConfig
    folder: Path
    working_folder: Path  # where the command was typed
    overrides: list[str]
    choices: dict[str, str]  # each config group's option
    arguments: list[str]  # the command line's flags that say where configs are
    sweep: Path | None  # the sweep's folder; None for a single run
    timestamped: bool  # its folder is new at every launch
    parallel: int  # jobs that share this machine; below 0, counted back from the cores as joblib does
    rungs: Rungs | None  # under successive halving
    seeds: int  # how many this launch runs for each setting

    @classmethod
    def current(cls, app: App, flags: Flags, cfg: DictConfig) -> "Job":
        hydra: Any = HydraConfig.get()
        sweep, rungs = None, None
        parallel = 1
        folder_keys: Any = OmegaConf.to_container(hydra.run)
        if hydra.mode == RunMode.MULTIRUN:
            sweep = Path(hydra.runtime.cwd, hydra.sweep.dir)
            rungs = Rungs.read(hydra)
            folder_keys = OmegaConf.to_container(hydra.sweep)
            if "joblib" in hydra.launcher._target_:
                parallel = int(hydra.launcher.n_jobs)

        sources = hydra.runtime.config_sources
        _check_chosen_files(sources, hydra.runtime.choices)
        arguments = [f"--config-dir={source.path}" for source in sources if source.provider == "command-line"]
        if hydra.job.config_name != app.config_name:
            arguments.append(f"--config-name={hydra.job.config_name}")
        return cls(
            app=app,
            flags=flags,
            cfg=cfg,
            folder=Path(hydra.runtime.output_dir),
            working_folder=Path(hydra.runtime.cwd),
            overrides=list(hydra.overrides.task),
            choices={group: option for group, option in hydra.runtime.choices.items() if "/" not in group},
            arguments=arguments,
            sweep=sweep,
            timestamped="${now:" in str(folder_keys["dir"]),
            parallel=parallel,
            rungs=rungs,
            seeds=int(hydra.job.env_set.get(SEED_COUNT, 1)),
        )

    @property
    def folder_key(self) -> str:
        return "hydra.sweep.dir" if self.sweep else "hydra.run.dir"

    def value_of(self, key: str, argument: str) -> Any:
        """The value of the config key that `argument` of `hydra_optim.main` names."""
        absent = object()
        try:
            value = OmegaConf.select(self.cfg, key, default=absent, throw_on_missing=True)
        except OmegaConfBaseException as error:
            raise ConfigError(describe(error)) from error
        if value is absent:
            known = identity.flatten(self._container(resolve=False))
            raise ConfigError(f"hydra_optim.main has {argument}={key!r}, which isn't a key. {suggest(key, known)}")
        return value

    def describe_config(self) -> dict[str, Any]:
        """The keys of result.json and of a checkpoint that identify the run. A broken config is stored unresolved."""
        written = self._container(resolve=False)
        try:
            config = self._container(resolve=True)
        except OmegaConfBaseException:
            config = written
        interpolations = {key: value for key, value in identity.flatten(written).items() if _only_interpolates(value)}
        return {"config": config, "interpolations": interpolations, "ignored_keys": list(self.app.ignored_keys)}

    def _container(self, *, resolve: bool) -> dict[str, Any]:
        return dict(json.loads(json.dumps(OmegaConf.to_container(self.cfg, resolve=resolve), default=str)))

    def command_to_repeat(self) -> list[str]:
        overrides = [text for text in self.overrides if text != f"{self.app.resume_key}=auto"]
        return [*self.flags.program, *self.arguments, *overrides]

    def how_to_resume(self) -> str:
        if self.sweep:
            return f"run the same sweep again, with hydra.sweep.dir={shlex.quote(_as_override(self.sweep))}"
        program = list(self.flags.program)
        if ranks := os.environ.get("LOCAL_WORLD_SIZE"):
            program = ["torchrun", f"--nproc-per-node={ranks}", program[-1]]
        overrides = self.overrides
        if key := self.app.resume_key:
            overrides = [text for text in overrides if not text.startswith(f"{key}=")] + [f"{key}=auto"]
        return shlex.join([*program, *self.arguments, *overrides, f"hydra.run.dir={_as_override(self.folder)}"])


def _check_chosen_files(sources: Any, choices: Any) -> None:
    folders = [Path(source.path) for source in sources if source.schema == "file"]
    for group, option in choices.items():
        for folder in folders:
            path = folder / group.partition("@")[0] / f"{option}.yaml"
            if path.is_file():
                yaml_files.check_package_line(path)


def _only_interpolates(value: Any) -> bool:
    """Whether `value` is made of other keys, the time and Hydra's own values, and so is no setting itself."""
    return isinstance(value, str) and "${" in value and not _OTHER_RESOLVER.search(value)


def _as_override(path: Path) -> str:
    """A path as an override's value. Hydra's grammar gives `,`, `=` and most other signs a meaning."""
    text = str(path)
    if re.fullmatch(r"[A-Za-z0-9/._-]+", text):
        return text
    return '"' + text.replace('"', '\\"') + '"'
