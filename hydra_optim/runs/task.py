"""The function that Hydra calls for each job. A launcher may pickle it, and call it in another process."""

import gc
import itertools
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from hydra_optim import environment
from hydra_optim.config import identity
from hydra_optim.errors import ConfigError, RunError, some
from hydra_optim.runs.app import App, Flags
from hydra_optim.runs.job import HandedDownJob, Job
from hydra_optim.sweeps.halving import CannotHalve

log = logging.getLogger(__name__)

_SECONDS_FOR_ALL_TO_FAIL = 20  # after one rank has failed
_job_numbers = itertools.count()  # in this process


class AppCrashed(Exception):
    """Carries an error of the app's own code past our short messages: it deserves its traceback."""


class Task:
    def __init__(self, function: Callable[..., Any], app: App, flags: Flags, failures_name: str):
        self.__wrapped__ = function  # Hydra looks for `config_path` beside the file that defines this
        self.app, self.flags = app, flags
        self._failures_name = failures_name
        self._cannot_halve: CannotHalve | None = None

    def __call__(self, cfg: DictConfig, **as_trial: Any) -> Any:
        """A search gives the `rungs` and `is_pruned` of `Job`."""
        if self._cannot_halve:
            raise self._cannot_halve
        environment.adopt_slurm_tasks()  # a launcher's worker may have been started by `srun`
        job = replace(Job.current(self.app, self.flags, cfg), **as_trial)
        if job.sweep:
            return self._run_in_sweep(job, job.sweep)
        try:
            return self._run(job)
        except (ConfigError, RunError):
            raise
        except Exception as error:
            raise AppCrashed from error

    def on_first_rank(self, function: Callable[..., Any], *args: Any) -> Any:
        """For a sweeper, which every rank of a launch runs. All get the result, or the error."""
        environment.adopt_slurm_tasks()
        if not environment.is_launched_as_rank():
            return function(*args)
        from hydra_optim.distributed import join_ranks

        return join_ranks().on_first(function, *args)

    def _run(self, job: Job) -> Any:
        from hydra_optim.distributed import join_ranks  # these load torch, which `--help` doesn't need
        from hydra_optim.runs.execution import execute

        if environment.is_slurm_task():
            _check_that_tasks_agree(join_ranks().gather(job.describe_config(salt="for this check")))
        result = execute(self.__wrapped__, job)
        if result is None:
            return None
        return result if job.rungs else result[self.app.metric]  # only our own sweepers take more than a number

    def _run_in_sweep(self, job: Job, sweep: Path) -> Any:
        from hydra_optim.distributed import join_ranks
        from hydra_optim.runs.execution import reason_for

        number = next(_job_numbers)
        if number:
            gc.collect()  # a model and its optimizer refer to each other, so the last job's are still in memory
        try:
            return self._run(job)
        except Exception as error:
            reason = identity.without_environment(reason_for(error), job.written)
            is_expected = isinstance(error, ConfigError | RunError)
            log.error("%s failed: %s", job.folder.name, reason, exc_info=not is_expected)
            # Hydra keeps a job's error until the sweep ends, and the traceback of this one holds the model.
            failure = type(error)(*error.args) if is_expected else RunError(reason)

        self.note_failure(sweep, reason)
        if isinstance(failure, CannotHalve):
            self._cannot_halve = failure
        if not join_ranks().all_arrive(f"failure of job {number}", _SECONDS_FOR_ALL_TO_FAIL):
            # The others are waiting for this rank in the middle of the job, so none can go on to the next.
            raise SystemExit(f"Error: The sweep ends, since a job failed on rank {environment.rank()} alone: {reason}")
        raise failure

    def note_failure(self, sweep: Path, reason: str) -> None:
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


def _check_that_tasks_agree(records: list[dict[str, Any]]) -> None:
    """`srun` may also be meant to start independent runs, of which we would keep only the first."""
    if differing := {key for record in records for key in identity.differing_keys(records[0], record)}:
        raise ConfigError(
            f"srun's tasks are the ranks of one job, but differ in {some(sorted(differing))}. List such keys in "
            "hydra_optim.main's `ignore`; or, for independent runs, start each with RANK=0 WORLD_SIZE=1."
        )


class StartedRankTask:
    """The task of a rank that the first rank has started, from inside its job."""

    def __init__(self, function: Callable[..., Any], app: App, flags: Flags, handed_down: HandedDownJob):
        self.__wrapped__, self._app, self._flags, self._handed_down = function, app, flags, handed_down

    def __call__(self, cfg: DictConfig) -> None:
        from hydra_optim.runs.execution import follow

        job = self._handed_down.applied_to(Job.current(self._app, self._flags, cfg))
        try:
            follow(self.__wrapped__, job, self._handed_down)
        except Exception as error:
            raise AppCrashed from error
