"""`hydra/sweeper=halving`: Hydra's grid, launched one rung at a time."""

import importlib
import logging
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from hydra.plugins.sweeper import Sweeper
from omegaconf import OmegaConf

from hydra_optim.config import checks
from hydra_optim.config.compat import BasicSweeper
from hydra_optim.errors import ConfigError
from hydra_optim.runs.task import Task
from hydra_optim.sweeps import halving, pruning

log = logging.getLogger("hydra_optim")

Overrides = Sequence[str]
# Keys that probably set the length of a run, such as `train.epochs`, `num_epochs` and `max_steps`.
_LENGTH_KEY = re.compile(r"(^|[._])epochs$|(^|\.)((total|max|num|train)_)*steps$")


class HalvingSweeper(Sweeper):
    """The sweeper stores no state. Launched again, it makes the same choices from what the jobs have stored."""

    __module__ = "hydra_plugins.hydra_optim"  # see `register_halving_sweeper`

    def __init__(self, rungs: Sequence[float], keep: float, params: Any = None):
        self._params = params or {}
        self._given = {"rungs": list(rungs), "keep": keep}
        self._launched = 0

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.hydra_context, self.config = hydra_context, config
        self._task: Task = task_function
        self._launcher = Plugins.instance().instantiate_launcher(
            hydra_context=hydra_context, task_function=task_function, config=config
        )

    def sweep(self, arguments: list[str]) -> None:
        shares, keep = self._checked_rungs_and_keep()
        settings = self._grid(arguments)
        config: Any = self.config
        OmegaConf.save(config, Path(config.hydra.sweep.dir, "multirun.yaml"))
        if self._task.flags.explain:  # nothing trains, so there is nothing to compare
            shares = []
        for share in shares:
            results = self._run_until(share, settings)
            if not results:
                return
            survivors = halving.choose_survivors(results, share, keep, self._task.app)
            log.info("Settings that go on from the rung at %g: %d of %d.", share, len(survivors), len(settings))
            if self._task.flags.keep_checkpoints is not None:
                self._delete_checkpoints([results[setting] for setting in results if setting not in survivors])
            settings = {setting: settings[setting] for setting in survivors}
        self._run_until(1.0, settings)

    def _checked_rungs_and_keep(self) -> tuple[list[float], float]:
        check_share = checks.number(0, 1, above=True, below=True)
        try:
            shares = checks.several(check_share)(self._given["rungs"])
            keep = check_share(self._given["keep"])
        except checks.Invalid as problem:
            raise ConfigError(f"Each of hydra.sweeper.rungs and hydra.sweeper.keep {problem}") from None
        if not shares or any(later <= earlier for earlier, later in pairwise(shares)):
            raise ConfigError(f"hydra.sweeper.rungs={shares} must be rising shares of the run, such as [0.2,0.4].")
        return shares, keep

    def _grid(self, arguments: list[str]) -> dict[Any, list[Overrides]]:
        """Each setting's jobs, which differ only in their seed."""
        context: Any = self.hydra_context
        from_config = [f"{key}={value}" for key, value in self._params.items()]
        parser = OverridesParser.create(config_loader=context.config_loader)
        overrides = parser.parse_overrides([*from_config, *arguments])
        for override in overrides:
            if override.is_sweep_override() and _LENGTH_KEY.search(override.key_or_group):
                raise halving.CannotHalve(f"{override.input_line} sweeps the run's length. Do that in a plain grid.")
        (jobs,) = BasicSweeper.split_arguments(overrides, None)
        self.validate_batch_is_legal(jobs)

        settings: dict[Any, list[Overrides]] = defaultdict(list)
        for job in jobs:
            without_seed = [text for text in job if text.partition("=")[0].lstrip("+") != self._task.app.seed_key]
            settings[tuple(without_seed)].append(job)
        return dict(settings)

    def _run_until(self, share: float, settings: dict[Any, list[Overrides]]) -> dict[Any, list[dict[str, Any]]]:
        """The results of each setting's jobs. A setting with a job that failed is left out."""
        batch = [[*job, halving.Rungs.override_to_stop_at(share)] for jobs in settings.values() for job in jobs]
        outcomes = iter(self._launcher.launch(batch, initial_job_idx=self._launched))
        self._launched += len(batch)

        results = {}
        for setting, jobs in settings.items():
            own = [next(outcomes) for _ in jobs]
            failed = [outcome for outcome in own if outcome.status != JobStatus.COMPLETED]
            for outcome in failed:
                _raise_if_halving_cannot_work(outcome)
            if not failed:
                results[setting] = [outcome.return_value for outcome in own]
        return results

    def _delete_checkpoints(self, losers: list[list[dict[str, Any]]]) -> None:
        for results in losers:
            for result in results:
                if result["status"] == "stopped":
                    pruning.delete_checkpoints(Path(result["folder"]))


def register_halving_sweeper() -> None:
    """Register the sweeper with Hydra.

    Hydra 1.3 takes plugins only from `hydra_plugins`. A file there would be loaded into every Hydra app on the
    machine, so this module is aliased as `hydra_plugins.hydra_optim` in this process alone.
    """
    try:
        package = importlib.import_module("hydra_plugins")
    except ModuleNotFoundError:
        package = sys.modules["hydra_plugins"] = ModuleType("hydra_plugins")
        package.__path__ = []
    this_module = sys.modules[__name__]
    vars(package)["hydra_optim"] = this_module
    sys.modules[HalvingSweeper.__module__] = this_module
    Plugins.instance().register(HalvingSweeper)


def _raise_if_halving_cannot_work(outcome: Any) -> None:
    try:
        outcome.return_value  # noqa: B018  (Hydra raises the job's error here)
    except halving.CannotHalve:
        raise
    except Exception as error:
        log.debug("A job loses its rung: %s", error)
