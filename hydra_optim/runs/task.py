"""The function that Hydra calls for each job. A launcher may pickle it, and call it in another process."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from hydra_optim.errors import ConfigError, RunError
from hydra_optim.runs.app import App, Flags
from hydra_optim.runs.job import Job
from hydra_optim.sweeps.halving import CannotHalve

log = logging.getLogger(__name__)


class AppCrashed(Exception):
    """Carries an error of the app's own code past our short messages: it deserves its traceback."""


class Task:
    def __init__(self, function: Callable[..., Any], app: App, flags: Flags, failures_name: str):
        self.__wrapped__ = function  # Hydra looks for `config_path` beside the file that defines this
        self.app, self.flags = app, flags
        self._failures_name = failures_name
        self._cannot_halve: CannotHalve | None = None

    def __call__(self, cfg: DictConfig) -> Any:
        from hydra_optim.runs.executing import execute, reason_for  # these load torch, which `--help` doesn't need

        if self._cannot_halve:
            raise self._cannot_halve
        job = Job.current(self.app, self.flags, cfg)
        try:
            result = execute(self.__wrapped__, job)
        except CannotHalve as error:
            self._cannot_halve = error
            raise
        except Exception as error:
            expected = isinstance(error, ConfigError | RunError)
            if job.sweep:
                log.error("%s failed: %s", job.folder.name, reason_for(error), exc_info=not expected)
                self._note_failure(job.sweep, reason_for(error))
            if expected or job.sweep:
                raise
            raise AppCrashed from error
        if result is None:
            return None
        if job.rungs:  # our sweeper needs the whole result; any other takes the metric
            return {**result, "folder": str(job.folder)}
        return result[self.app.metric]

    def _note_failure(self, sweep: Path, reason: str) -> None:
        """Record the failure in a file: a job may run on another machine, and Optuna's sweeper drops its error."""
        try:
            with (sweep / self._failures_name).open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(f"{reason}\0")
        except OSError as error:
            log.error("The failure can't be noted (%s).", error)

    def take_failures(self, sweep: Path) -> list[str]:
        """The reason of each job of this launch that failed."""
        path = sweep / self._failures_name
        if not path.exists():
            return []
        reasons = path.read_text(encoding="utf-8").split("\0")[:-1]
        path.unlink()
        return reasons
