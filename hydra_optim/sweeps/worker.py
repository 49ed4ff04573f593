"""A search's worker, which runs one trial after another in its own process. Importing this loads Optuna."""

import functools
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobStatus
from hydra.errors import ConfigCompositionException
from omegaconf import DictConfig

from hydra_optim.config.compat import BasicLauncher
from hydra_optim.config.messages import describe
from hydra_optim.sweeps.halving import CannotHalve, Rungs
from hydra_optim.sweeps.trials import Assignment, Search, Trials

if TYPE_CHECKING:
    from hydra_optim.runs.task import Task

log = logging.getLogger("hydra_optim")


@dataclass
class Worker:
    """To a launcher, this is the function of one job. Each trial is a Hydra job too, with its own config and folder.

    Every rank of a worker runs each trial, and only the first one knows the study.
    """

    search: Search
    rungs: Rungs
    max_failure_rate: float
    task: "Task"
    hydra_context: Any
    config: DictConfig  # the sweep's
    only_resumes: bool = False

    def __call__(self, cfg: DictConfig | None = None) -> None:
        replace(self)._work()  # submitit pickles this object again to requeue it, which an open study would prevent

    def _work(self) -> None:
        on_first = self.task.on_first_rank
        on_first(self._open)
        tried = failed = 0
        while assignment := on_first(lambda: self._trials.take(self.only_resumes)):
            try:
                outcome = self._run(assignment)
                on_first(self._end, outcome)
            finally:  # after a signal, the trial is left to be resumed
                if "_trials" in vars(self):
                    self._trials.release()
            if isinstance(outcome, CannotHalve):
                raise outcome
            tried, failed = tried + 1, failed + isinstance(outcome, Exception)
            if failed > self.max_failure_rate * tried:
                log.error("%d of %d trials failed, more than hydra.sweeper.max_failure_rate allows.", failed, tried)
                return

    def _open(self) -> None:
        self._trials = Trials(self.search)

    def _end(self, outcome: dict[str, Any] | Exception) -> None:
        self._trials.end(outcome)

    def _run(self, assignment: Assignment) -> dict[str, Any] | Exception:
        """The job's result, or its error."""
        function = functools.partial(self._job, replace(self.rungs, stop_at=assignment.stop_at))
        launcher = BasicLauncher()
        launcher.setup(hydra_context=self.hydra_context, task_function=function, config=self.config)
        try:
            (outcome,) = launcher.launch([assignment.overrides], initial_job_idx=assignment.number)
        except ConfigCompositionException as error:  # a value that the key's schema refuses
            self.task.note_failure(self.search.folder, describe(error))
            return error
        return outcome.return_value if outcome.status == JobStatus.COMPLETED else outcome._return_value

    def _job(self, rungs: Rungs, cfg: DictConfig) -> Any:
        folder = Path(HydraConfig.get().runtime.output_dir)
        note_failure = functools.partial(self.task.note_failure, self.search.folder)
        self.task.on_first_rank(lambda: self._trials.start(folder, note_failure))
        return self.task(cfg, rungs=rungs, is_pruned=lambda rung, value: self._trials.is_pruned(rung, value))
