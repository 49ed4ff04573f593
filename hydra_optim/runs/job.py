"""What Hydra asks of one job: its config, its overrides and its folder."""

import functools
import hashlib
import json
import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, astuple, dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hydra_optim import environment, files
from hydra_optim.config import identity
from hydra_optim.config.messages import describe
from hydra_optim.errors import ConfigError, suggest
from hydra_optim.runs.app import App, Flags
from hydra_optim.sweeps.experiment import check_saved_choices
from hydra_optim.sweeps.halving import Rungs, never_pruned
from hydra_optim.sweeps.result import ONE_JOB, is_hydras_own

CALLBACK_KEY = "hydra.callbacks.hydra_optim"


@dataclass
class Job:
    app: App
    flags: Flags
    cfg: DictConfig
    written: dict[str, Any]  # the config at the job's start, with its interpolations
    resolved: dict[str, Any]  # the same, with their values
    folder: Path
    working_folder: Path  # where the command was typed
    overrides: list[str]
    choices: dict[str, str]  # each config group's option
    arguments: list[str]  # the command line's flags that say where configs are
    sweep: Path | None  # the sweep's folder; None for a single run
    timestamped: bool  # its folder is new at every launch
    parallel: int  # jobs that share this machine; below 0, counted back from the cores as joblib does
    rungs: Rungs | None  # under successive halving, or in a search
    is_pruned: Callable[[float, float], bool] = never_pruned  # only the first rank asks

    @classmethod
    def current(cls, app: App, flags: Flags, cfg: DictConfig) -> "Job":
        hydra: Any = HydraConfig.get()
        check_saved_choices(hydra)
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
        arguments = [f"--config-dir={source.path}" for source in sources if source.provider == "command-line"]
        if hydra.job.config_name != app.config_name:
            arguments.append(f"--config-name={hydra.job.config_name}")
        return cls(
            app=app,
            flags=flags,
            cfg=cfg,
            written=_as_json(OmegaConf.to_container(cfg)),
            resolved=_as_json(_resolved(cfg)),
            folder=Path(hydra.runtime.output_dir),
            working_folder=Path(hydra.runtime.cwd),
            overrides=_as_json(OmegaConf.to_container(hydra.overrides.task)),
            choices={group: option for group, option in hydra.runtime.choices.items() if not is_hydras_own(group)},
            arguments=arguments,
            sweep=sweep,
            timestamped="${now:" in str(folder_keys["dir"]),
            parallel=parallel,
            rungs=rungs,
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
            known = identity.flatten(self.written)
            raise ConfigError(f"hydra_optim.main has {argument}={key!r}, which isn't a key. {suggest(key, known)}")
        return value

    def describe_config(self, salt: str | None = None) -> dict[str, Any]:
        """The keys of result.json and of a checkpoint that identify the run. `salt` is that of a record to compare."""
        described = identity.describe(self.written, self.resolved, salt or self._salt, self.app.seed_key)
        return {**described, "ignored_keys": list(self.app.ignored_keys), "code": [self.flags.code]}

    @functools.cached_property
    def _salt(self) -> str:
        """Runs from one working folder share a salt, so that they can be ranked together. A sweep keeps its first."""
        salt = hashlib.sha256(os.fsencode(self.working_folder)).hexdigest()[:16]
        if self.sweep is None:
            return salt
        path = self.sweep / files.SALT
        if not path.exists():
            files.write_text(path, salt)
        return path.read_text()

    @contextmanager
    def shared_with_new_ranks(self, seed: int | None, checkpoint: Path | None) -> Iterator[None]:
        """Hand this job down to ranks that the app starts, and let the next job start its own."""
        hydra: Any = HydraConfig.get()
        alone = ["hydra.mode=RUN", f"hydra.run.dir={as_override(self.folder)}", "hydra.output_subdir=null"]
        if self.sweep:
            alone += [f"hydra.job.num={hydra.job.num}", f"hydra.job.id='{hydra.job.id}'"]
        hydras_own = [
            text for text in _as_json(OmegaConf.to_container(hydra.overrides.hydra)) if CALLBACK_KEY not in text
        ]
        words = [*self.arguments, *self.overrides, *hydras_own, *alone]
        rungs = self.rungs and astuple(self.rungs)
        resume_from, sweep = (None if path is None else str(path) for path in (checkpoint, self.sweep))
        handed_down = HandedDownJob(words, seed, resume_from, sweep, rungs, self.flags.explain)
        before = dict(os.environ)
        os.environ[environment.HANDED_DOWN_JOB] = json.dumps(asdict(handed_down))
        try:
            yield
        finally:
            del os.environ[environment.HANDED_DOWN_JOB]
            has_started_ranks = "LOCAL_RANK" in os.environ and "LOCAL_RANK" not in before
            if has_started_ranks:  # they end with this job
                from hydra_optim.distributed import end_process_group

                end_process_group()
                os.environ.clear()
                os.environ.update(before)

    def command_to_repeat(self) -> list[str]:
        overrides = [text for text in self.overrides if text != f"{self.app.resume_key}=auto"]
        if self.sweep and _config_may_start_a_sweep(HydraConfig.get()):
            overrides.append(ONE_JOB)
        return [*self.flags.program, *self.arguments, *overrides]

    def how_to_resume(self) -> str:
        if self.sweep:
            return f"run the same command again, with hydra.sweep.dir={shlex.quote(as_override(self.sweep))}"
        program = list(self.flags.program)
        if environment.is_slurm_task():
            program = ["srun", f"--ntasks={environment.world_size()}", *program]
        elif environment.is_launched_as_rank():
            program = ["torchrun", f"--nproc-per-node={environment.local_world_size()}", program[-1]]
        overrides = self.overrides
        if key := self.app.resume_key:
            overrides = [text for text in overrides if not text.startswith(f"{key}=")] + [f"{key}=auto"]
        return shlex.join([*program, *self.arguments, *overrides, f"hydra.run.dir={as_override(self.folder)}"])


@dataclass
class HandedDownJob:
    """The job of a rank that the first rank has started. Such a rank gets the whole command line, `-m` included."""

    hydra_words: list[str]  # a command line that runs this job alone
    seed: int | None
    checkpoint: str | None
    sweep: str | None
    rungs: Any
    explain: bool

    def applied_to(self, job: Job) -> Job:
        """`job` is what `hydra_words` give: a single run, with none of our flags."""
        sweep = Path(self.sweep) if self.sweep else None
        rungs = Rungs(tuple(self.rungs[0]), *self.rungs[1:]) if self.rungs else None
        return replace(job, sweep=sweep, rungs=rungs, flags=replace(job.flags, explain=self.explain))

    @classmethod
    def read(cls) -> "HandedDownJob | None":
        if environment.is_started_by_first_rank():
            return cls(**json.loads(os.environ[environment.HANDED_DOWN_JOB]))
        return None


def _config_may_start_a_sweep(hydra: Any) -> bool:
    """Whether a config file may have set `hydra.mode`, as one that describes a search often does."""
    typed = _as_json(OmegaConf.to_container(hydra.overrides.hydra))
    if "hydra.mode=MULTIRUN" not in typed:  # Hydra adds that for `-m`, unless it finds the mode set
        return True
    # Hydra 1.4 looks only in the primary config, and then refuses a single run whose other files set it.
    has_typed_sweeper = any("hydra/sweeper=" in text or "hydra.sweeper.params" in text for text in typed)
    return bool(hydra.sweeper.get("params")) and not has_typed_sweeper


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def _resolved(node: Any) -> Any:
    """`node` as dicts and lists. A leaf that can't be resolved stays as it is written: the app may never read it."""
    if not OmegaConf.is_config(node):
        return node
    values: Any = OmegaConf.to_container(node)
    for key in values if isinstance(values, dict) else range(len(values)):
        with suppress(OmegaConfBaseException, RecursionError):
            values[key] = _resolved(node[key])
    return values


def as_override(path: Path) -> str:
    """A path as an override's value. Hydra's grammar gives `,`, `=` and most other signs a meaning."""
    text = str(path)
    if re.fullmatch(r"[A-Za-z0-9/._-]+", text):
        return text
    return QuotedString(text, Quote.double).with_quotes()
