"""One launch of one run, from claiming its folder to its final status. `Run` is the app's view of it."""

import logging
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from typing import Any

from hydra_optim import files
from hydra_optim.api import Built
from hydra_optim.distributed import Ranks
from hydra_optim.errors import ConfigError, ConfigWarning, Diverged, RunError, diverged, some, warn
from hydra_optim.grouping.plan import Plan
from hydra_optim.runs import data_checks, explaining
from hydra_optim.runs.changes import Change, find_changes
from hydra_optim.runs.claiming import Claim, read_run_checkpoint
from hydra_optim.runs.folder import RunFolder, best_row_in
from hydra_optim.runs.job import Job
from hydra_optim.runs.kept import Kept
from hydra_optim.runs.logbook import Logbook
from hydra_optim.runs.progress import Progress
from hydra_optim.runs.signals import Signals
from hydra_optim.sweeps.halving import CannotHalve

log = logging.getLogger(__name__)


class NothingToDo(BaseException):
    """Leaves the app's function when its run turns out to be finished. `except Exception` doesn't catch it."""


class Session:
    """Every rank calls these methods. Only the first rank writes files, and its errors are raised on all ranks."""

    def __init__(self, job: Job, ranks: Ranks, stack: ExitStack):
        self.job, self.ranks, self._stack = job, ranks, stack
        self._folder = RunFolder(job)
        self.logbook = Logbook(job, self._folder)
        self.kept = Kept(ranks)
        self.claim = Claim(job.folder)
        self.changes: list[Change] = []  # from the checkpoint's config
        self.plan: Plan | None = None
        self.explanation = explaining.Request()
        self.signals = Signals(self._report_stop)
        self._checkpoint: dict[str, Any] | None = None  # until it is restored
        self._saved_updates: int | None = None  # the updates in this launch's latest checkpoint
        self._updates_at_checkpoint = 0  # at the loop's latest call of `checkpoint`, whether that saved or not
        self._log_error: Exception | None = None  # see `log`

    @property
    def started(self) -> bool:
        return self.logbook.length is not None

    def on_build(self, built: Built) -> None:
        self.plan = self.plan or built.plan
        if self.job.flags.explain:
            self.ranks.on_first(explaining.explain, self.job, built, self.explanation)
            raise explaining.Explained

    def open(self) -> None:
        """Claim the folder, and read the checkpoint that the run goes on from."""
        self.claim = claim = self.ranks.on_first(self._folder.claim, self._stack)
        if claim.nothing_to_do:
            return
        if claim.earlier:
            self.logbook.facts["resumed_from"] = claim.earlier.get("resumed_from")
        if claim.checkpoint and claim.checkpoint.parent.resolve() != claim.folder.resolve():
            self.logbook.facts["resumed_from"] = str(claim.checkpoint)
        resumes_earlier_run = claim.earlier is not None and claim.checkpoint is not None
        if not resumes_earlier_run:  # otherwise the folder is taken over once the checkpoint has been restored
            self.ranks.on_first(self._folder.take_over, self.logbook.result("running"))
        if claim.checkpoint:
            self._checkpoint = read_run_checkpoint(claim.checkpoint, self.job)
            self.changes = find_changes(self._checkpoint, self.job)
            if seed_changes := [change for change in self.changes if change.key == self.job.app.seed_key]:
                raise _another_runs_checkpoint(some(seed_changes))

    def has_data_to_check(self) -> bool:
        """Whether the finished run in the folder noted its data, which only the app can compare."""
        return self.ranks.on_first(self._earlier_fingerprint) is not None

    def _earlier_fingerprint(self) -> str | None:
        return data_checks.stored_fingerprint(self.claim.folder, self.claim.earlier or {"data": None})

    def check_data(self, fingerprint: str, keys: Sequence[str]) -> None:
        if self.claim.nothing_to_do:
            if self.ranks.on_first(self._earlier_fingerprint) != fingerprint:
                raise ConfigError(
                    f"{self.claim.folder} holds a run with these settings on other data. Put the data back, or "
                    f"choose another {self.job.folder_key}."
                )
            raise NothingToDo
        if self._checkpoint and self._checkpoint.get("data") not in (None, fingerprint):
            raise _another_runs_checkpoint("the samples, or their split")
        self.ranks.on_first(data_checks.check_against_sweep, self.job, fingerprint, keys)
        self.logbook.facts["data"] = fingerprint

    def log(self, values: dict[str, Any]) -> None:
        """Apps often log on one rank alone. So with several ranks, an error is held until all can raise it together."""
        if self.ranks.size == 1:
            self.logbook.add(values)
        elif self.ranks.first:
            try:
                self.logbook.add(values)
            except (ConfigError, RunError) as error:
                self._log_error = self._log_error or error

    def start(self) -> None:
        """Restore the checkpoint, if there is one. The logbook already knows the loop's length."""
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint:
            self._restore(checkpoint)
        self._stack.enter_context(self.signals)
        self.logbook.progress = self.ranks.on_first(self._prepare_folder)
        self._updates_at_checkpoint = self.logbook.progress.updates
        if self.logbook.loop_has_ended() and self.claim.checkpoint != self.claim.folder / files.LAST:
            self._save(is_best=False)  # another folder's checkpoint, from its very end

    def restore_best(self) -> None:
        """With early stopping the result is the best row's, so the app gets the model that it measured."""
        progress = self.logbook.progress
        if progress.best is not None and not progress.is_at_best:
            self.kept.restore(read_run_checkpoint(self.claim.folder / files.BEST, self.job))
            log.info(
                "Ended at update %d. The model is now best.pt's, from update %s.",
                progress.updates,
                progress.best.get("update"),
            )

    def _restore(self, checkpoint: dict[str, Any]) -> None:
        progress = Progress.of_checkpoint(checkpoint)
        length = self.logbook.length or 0
        if progress.done > length or (self.changes and progress.done == length):
            unit = "epochs" if self.logbook.counts_epochs else "steps"
            raise ConfigError(
                f"A run of {length} {unit} leaves nothing to train: the checkpoint has finished {progress.done}. "
                "Make the run longer."
            )
        if self.changes:
            self._restore_with_changed_config(checkpoint)
            progress.stalled = 0
        else:
            self.kept.restore(checkpoint)
        if progress.best and self.job.app.metric not in progress.best:  # the app now ranks by another metric
            progress.best, progress.is_at_best = None, False
        self.logbook.progress = progress
        log.info("Resuming %s at update %d.", self.claim.checkpoint, progress.updates)

    def _restore_with_changed_config(self, checkpoint: dict[str, Any]) -> None:
        """Gives one warning, with the changed keys first and then their effects on the optimizer and the schedule."""
        with warnings.catch_warnings(record=True) as effects:
            warnings.simplefilter("always", ConfigWarning)
            self.kept.restore(checkpoint)
        changes = "; ".join(map(str, self.changes))
        headline = f"The config differs from the checkpoint's, and the new values are used: {changes}."
        warn("\n  ".join([headline, *(str(effect.message) for effect in effects)]))

    def _prepare_folder(self) -> Progress:
        """Bring the folder's files to where the loop starts. Returns the progress for all ranks to start from."""
        logbook, checkpoint = self.logbook, self.claim.checkpoint
        progress = logbook.progress
        is_from_first_release = progress.best and "update" not in progress.best
        if self.changes and is_from_first_release:
            # Its best.pt could be ahead of last.pt. With another config the run won't come to that best again.
            progress.best = best_row_in(self.claim.folder) or progress.best
        if self._folder.writable:
            self._folder.write_result(logbook.result("running"))
        else:
            self._folder.take_over(logbook.result("running"))
        self.write_plan()
        if checkpoint:
            self._folder.rewind_to(checkpoint, progress)
        else:
            self._folder.replace_rows(files.METRICS, logbook.early_rows)
            self._folder.replace_rows(files.LAYERS, [])
        return progress

    def write_plan(self) -> None:
        if self.plan is not None:
            self._folder.write_plan(self.plan.to_dict())

    def is_interrupted(self) -> bool:
        return self.ranks.any(bool(self.signals.caught))[0]

    def checkpoint(self, done: int, save: bool) -> None:
        logbook = self.logbook
        if done != logbook.progress.done:  # also for a loop that changes the weights without a torch optimizer
            logbook.leave_best()
        logbook.progress.done = done
        self._updates_at_checkpoint = logbook.progress.updates
        must_judge = logbook.unjudged is not None or self._log_error is not None
        interrupted, must_judge = self.ranks.any(bool(self.signals.caught), must_judge)
        is_best = False
        if must_judge:
            is_best, logbook.progress = self.ranks.on_first(self._judge)
        if interrupted:
            self.signals.reached_checkpoint()
        must_save = is_best or interrupted or logbook.loop_has_ended()
        if save or must_save:
            self._save(is_best)
        if interrupted:
            self._report_stop()
            self.signals.deliver()

    def _judge(self) -> tuple[bool, Progress]:
        if self._log_error:
            raise self._log_error
        return self.logbook.judge(), self.logbook.progress

    def _save(self, is_best: bool) -> None:
        progress, facts = self.logbook.progress, self.logbook.facts
        broken = self.kept.find_not_finite()
        if self.ranks.any(broken is not None)[0]:
            raise diverged(progress.updates, f"{broken or 'a weight'} isn't finite")
        identity = {key: facts[key] for key in ("config", "interpolations", "data")}
        checkpoint = {**identity, **self.kept.take_states(), "run": asdict(progress)}
        self.ranks.on_first(self._write_checkpoint, checkpoint, is_best)
        self._saved_updates = progress.updates

    def _write_checkpoint(self, checkpoint: dict[str, Any], is_best: bool) -> None:
        self._folder.save(checkpoint, is_best=is_best)
        self._folder.write_result(self.logbook.result("running"))
        if self._saved_updates is None:  # by now the first forward pass has checked the plan
            self.write_plan()

    def _report_stop(self) -> None:
        self._folder.write_result(self.logbook.result("interrupted"))
        updates = self.logbook.progress.updates
        saved = "and saved" if self._saved_updates == updates else "with no time to reach the next checkpoint"
        log.warning("Stopped at update %d, %s. To go on:\n  %s", updates, saved, self.job.how_to_resume())

    def finish(self, returned: Any) -> dict[str, Any]:
        """The app's function has returned. Gives the result."""
        logbook = self.logbook
        paused = logbook.is_at_rung() and not logbook.is_complete()
        if self.started and not logbook.loop_has_ended():
            self._save_after_break()
        result = self.ranks.on_first(self._write_final_result, returned, "stopped" if paused else "finished")
        if self.started and self.job.sweep and self.is_interrupted():
            self.signals.deliver()  # the signal came too late to stop this job, but it ends the sweep
        return result

    def _save_after_break(self) -> None:
        """A `break` after the work of an epoch or step leaves that uncounted. One before the work leaves nothing."""
        progress = self.logbook.progress
        counts_updates = progress.updates > 0
        broke_before_work = counts_updates and progress.updates == self._updates_at_checkpoint
        self.checkpoint(progress.done if broke_before_work else progress.done + 1, save=True)

    def _write_final_result(self, returned: Any, status: str) -> dict[str, Any]:
        logbook, metric = self.logbook, self.job.app.metric
        if self._log_error:
            raise self._log_error
        if returned is not None:
            logbook.set_final(returned if isinstance(returned, dict) else {metric: returned})
        if logbook.progress.latest.get(metric) is None:
            raise ConfigError(logbook.never_logged())
        if self.job.rungs:
            self._check_that_it_could_pause()
        result = logbook.result(status)
        if not self._folder.writable:
            raise ConfigError("The folder has a checkpoint, but the app never restored it. Loop with run.epochs.")
        self._folder.write_result(result)
        if not self.started:
            self.write_plan()
        return result

    def _check_that_it_could_pause(self) -> None:
        if not self.started:
            raise CannotHalve("the app doesn't loop with run.epochs, run.steps or run.restore, so it can't pause.")
        progress = self.logbook.progress
        first_measured_share = progress.rungs[0]["share"] if progress.rungs else 1
        ran_from_start_to_end = not self.claim.checkpoint and progress.done == self.logbook.length
        if first_measured_share == 1 and ran_from_start_to_end:
            raise CannotHalve(
                f"{self.job.app.metric} isn't logged before the run's end, so there is nothing to compare."
            )

    def fail(self, error: BaseException, reason: str) -> None:
        status = "failed"
        if isinstance(error, Diverged):
            status = "diverged"
        elif isinstance(error, KeyboardInterrupt) or self.signals.caught:  # a signal also ends a loader's workers
            status = "interrupted"
        with suppress(RunError):  # the disk may be the cause
            self._folder.write_result(self.logbook.result(status, reason=reason))


def _another_runs_checkpoint(difference: str) -> ConfigError:
    return ConfigError(
        f"The checkpoint is another run's; these differ: {difference}. Set them as they were, or start a new run."
    )
