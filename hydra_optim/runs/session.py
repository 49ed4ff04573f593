"""One launch of one run, from claiming its folder to its final status. `Run` is the app's view of it."""

import logging
import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig

from hydra_optim import files
from hydra_optim.api import Built
from hydra_optim.checkpoint_files import BEST, FRAMEWORK, LAST, find_damage
from hydra_optim.config import checks
from hydra_optim.distributed import Ranks
from hydra_optim.errors import ConfigError, ConfigWarning, Diverged, RunError, diverged, some, warn
from hydra_optim.grouping.plan import Plan
from hydra_optim.random_state import seed_all
from hydra_optim.runs import explanation, seed
from hydra_optim.runs.changes import Change, find_changes
from hydra_optim.runs.checkpointer import WRITTEN, Checkpointer
from hydra_optim.runs.claim import Claim, check_data_against_sweep, claim_folder
from hydra_optim.runs.folder import RunFolder, best_row_in, overwritten
from hydra_optim.runs.job import HandedDownJob, Job
from hydra_optim.runs.kept import Kept
from hydra_optim.runs.logbook import Logbook
from hydra_optim.runs.optimizers import Optimizers, parts_of
from hydra_optim.runs.progress import Decision, Goal, Progress
from hydra_optim.runs.signals import Signals
from hydra_optim.schedules.scheduler import Scheduler
from hydra_optim.sweeps.halving import Rungs

log = logging.getLogger(__name__)

_SUBMITIT_NOTICE_SECONDS = 120  # the default of its launcher's `signal_delay_s`


class NothingToDo(BaseException):
    """Leaves the app's function when its run turns out to be finished. `except Exception` doesn't catch it."""


class Session:
    """Every rank calls these methods. Only the first rank writes files, and its errors are raised on all ranks."""

    def __init__(self, job: Job, ranks: Ranks, stack: ExitStack):
        self.job, self.ranks, self.stack = job, ranks, stack
        self._folder = RunFolder(job)
        self.progress = Progress(Goal(job.app, job.rungs))
        self.logbook = Logbook(job, ranks, self._folder, self.progress)
        self.optimizers = Optimizers(self.progress)
        self.kept = Kept(ranks, self.progress, reserved_names=self.logbook.identity)
        self.claim = Claim(job.folder)
        self.changes: list[Change] = []  # from the checkpoint's config
        self.plan: Plan | None = None
        self.explain_options = explanation.ExplainOptions()
        self.seed = seed.configured_seed(job)
        self.saved_at = time.monotonic()
        launcher: Any = HydraConfig.get().launcher
        self.signals = Signals(self._report_stop, launcher.get("signal_delay_s", _SUBMITIT_NOTICE_SECONDS))
        self._checkpointer: Checkpointer = self.kept
        self.pending_checkpoint: dict[str, Any] | None = None  # until it is restored
        self._saved_updates: int | None = None  # the updates in this launch's latest checkpoint
        self._reported_updates = 0  # the updates at the latest `report`
        self._mistake: Exception | None = None  # raised once the checkpoint is safe

    def on_build(self, built: Built) -> None:
        self.plan = self.plan or built.plan
        if self.pending_checkpoint and WRITTEN in self.pending_checkpoint and isinstance(built.scheduler, Scheduler):
            built.scheduler.expect_state(self.pending_checkpoint["run"]["updates"])  # the framework loads it next
        if self.job.flags.explain:
            self.ranks.on_first(explanation.explain, self.job, built, self.explain_options)
            raise explanation.Explained
        if not self.progress.started:
            self.optimizers.add_early_build(built)
        elif self._checkpointer is not self.kept:  # a framework builds once it has started
            self.optimizers.add_build(parts_of(built), built.total_steps)
        elif not self.progress.has_ended and self.kept.add_build_in_loop(parts_of(built)):
            self.optimizers.watch(built.optimizer)

    def open(self) -> None:
        """Claim the folder, read the checkpoint that the run goes on from, and settle the seed."""
        self.ranks.on_first(self._folder.lock, self.stack)
        self.claim = claim = self.ranks.on_first(claim_folder, self.job)
        if claim.checkpoint:
            self.pending_checkpoint = self._read_checkpoint(claim.checkpoint)
        if self.seed is None:
            drawn = self.pending_checkpoint["run"]["drawn_seed"] if self.pending_checkpoint else claim.drawn_seed
            self.seed = self.ranks.on_first(seed.draw_seed, self.job.sweep) if drawn is None else drawn
            self.progress.drawn_seed = self.seed
        if claim.nothing_to_do:
            return
        earlier = claim.earlier or {}
        origin = str(claim.checkpoint) if claim.resumes_another_folder else earlier.get("resumed_from")
        self.logbook.launch["resumed_from"] = origin
        if claim.checkpoint or earlier.get("share_done") is None:  # otherwise it starts again, with this code alone
            self.logbook.go_on_from(earlier)
        has_a_run_to_restore = claim.earlier is not None and claim.checkpoint is not None
        if not has_a_run_to_restore:  # otherwise the folder is taken over once that has worked
            self.ranks.on_first(self._folder.take_over, self.logbook.result("running"))

    def follow(self, handed_down: HandedDownJob) -> None:
        """In place of `open`, on a rank that the first rank has started after its own `open`."""
        self.seed = handed_down.seed
        if handed_down.checkpoint:
            self.claim = Claim(self.job.folder, Path(handed_down.checkpoint))
            self.pending_checkpoint = self._read_checkpoint(Path(handed_down.checkpoint))
        if seed.configured_seed(self.job) is None:
            self.progress.drawn_seed = self.seed

    def _read_checkpoint(self, path: Path) -> dict[str, Any]:
        checkpoint = self.claim.read_checkpoint(path, self.job.app.resume_key)
        self.changes = find_changes(checkpoint, self.job)
        if seed_changes := [change for change in self.changes if change.key == self.job.app.seed_key]:
            raise _another_runs_checkpoint(some(seed_changes))
        self.logbook.go_on_from(checkpoint)
        return checkpoint

    def check_data(self, fingerprint: str, keys: Sequence[str]) -> None:
        if self.claim.nothing_to_do:
            if (self.claim.earlier or {}).get("data") != fingerprint:
                raise ConfigError(
                    f"{self.claim.folder} holds a run with these settings on other data. Put the data back, or "
                    f"choose another {self.job.folder_key}."
                )
            raise NothingToDo
        if self.pending_checkpoint and self.pending_checkpoint.get("data") not in (None, fingerprint):
            raise _another_runs_checkpoint("the samples, or their split")
        self.ranks.on_first(check_data_against_sweep, self.job, fingerprint, keys)
        self.logbook.identity["data"] = fingerprint

    def start(
        self,
        checkpointer: Checkpointer,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        patience: int | None = None,
    ) -> int:
        """Start the loop, from the checkpoint if there is one. Returns the epochs or steps that are done."""
        progress = self.progress
        if progress.started:
            raise ConfigError("A run has one loop, and this one has already started. Count its phases together.")
        if (epochs is None) == (steps is None):
            raise ConfigError("run.restore needs the run's length, as either epochs or steps.")
        length = checks.checked(*(("steps", steps) if epochs is None else ("epochs", epochs)), checks.whole(1))
        patience = checks.checked("patience", patience, checks.optional(checks.whole(1)))
        if self.job.rungs:
            self.job.rungs.check_length(length)
        progress.goal = replace(progress.goal, length=length, counts_epochs=epochs is not None, patience=patience)
        self._checkpointer = checkpointer
        builds = self.optimizers.start()
        if checkpointer is self.kept:
            self.kept.start(builds)
        if progress.drawn_seed == torch.initial_seed() and not self.ranks.first:
            # The ranks have drawn the same split and weights. From here on, each needs its own batches and dropout.
            seed_all((torch.initial_seed() + self.ranks.rank) % 2**64)

        checkpoint, self.pending_checkpoint = self.pending_checkpoint, None
        if checkpoint:
            self._restore(checkpoint, length)
        self.optimizers.check_schedules()
        self.stack.enter_context(self.signals)
        progress.load_state_dict(self.ranks.on_first(self._prepare_folder))
        self._reported_updates, self.saved_at = progress.updates, time.monotonic()
        if progress.has_ended and self.claim.checkpoint != self.claim.folder / LAST:
            self._write_checkpoint(is_best=False)  # another checkpoint than last.pt, from the run's very end
        return progress.done

    def _restore(self, checkpoint: dict[str, Any], length: int) -> None:
        assert self.claim.checkpoint is not None
        progress, done = self.progress, checkpoint["run"]["done"]
        if done > length or (self.changes and done == length):
            raise ConfigError(
                f"A run of {length} {progress.goal.unit}s leaves nothing to train: the checkpoint has finished {done}. "
                "Make the run longer."
            )
        with warnings.catch_warnings(record=True) as effects:
            warnings.simplefilter("always", ConfigWarning)
            progress.load_state_dict({**checkpoint["run"], "drawn_seed": progress.drawn_seed})
            self._checkpointer.restore(checkpoint, self.claim.checkpoint.parent / FRAMEWORK)
            self.optimizers.resume_schedules()
        lines = [str(effect.message) for effect in effects]
        if self.changes:  # one warning, with the changed keys first and then their effects
            changes = "; ".join(map(str, self.changes))
            lines.insert(0, f"The config differs from the checkpoint's, and the new values are used: {changes}.")
            progress.stalled, progress.was_stopped = 0, False
        if lines:
            warn("\n  ".join(lines))
        log.info("Resuming %s at update %d.", self.claim.checkpoint, progress.updates)

    def _prepare_folder(self) -> dict[str, Any]:
        """Bring the folder's files to where the loop starts. Returns the progress for all ranks to start from."""
        if self.claim.checkpoint:
            self._folder.rewind_to(self.claim.checkpoint, self.progress)
            self._match_best_to_its_file()
        else:
            self._folder.replace_rows(files.METRICS, self.logbook.early_rows)
            self._folder.replace_rows(files.LAYERS, [])
        if self._folder.writable:
            self._folder.write_result(self.logbook.result("running"))
        else:
            self._folder.take_over(self.logbook.result("running"))
        self._write_plan()
        return self.progress.state_dict()

    def _match_best_to_its_file(self) -> None:
        progress, path = self.progress, self._folder.path / BEST
        if progress.best and self.changes:  # with another config, the run won't come again to a best.pt that is ahead
            stored = best_row_in(self._folder.path) or {}
            progress.best = stored if self.job.app.metric in stored else progress.best
        if progress.best and (damage := find_damage(path)):
            warn(f"{path} {damage}, so the best is counted from here on.")
            progress.forget_best()

    def _write_plan(self) -> None:
        if self.plan is not None:
            self._folder.write_plan(self.plan.to_dict())

    def is_interrupted(self) -> bool:
        return self.ranks.any(bool(self.signals.caught))[0]

    def report(self, done: int, metrics: dict[str, Any] | None = None, *, save: bool = False) -> Decision:
        """The loop has come to a point from which it could resume. If the decision says so, call `save` next.

        Args:
            done: The epochs or steps that are done.
            metrics: Numbers to log first.
            save: Whether a checkpoint is due in any case.
        """
        progress, goal = self.progress, self.progress.goal
        if not progress.started:
            raise ConfigError("run.checkpoint came before run.restore. Call that first.")
        if metrics:
            self.logbook.add_row(metrics)
        interrupted, has_news = self.ranks.any(bool(self.signals.caught), self.logbook.has_news)
        if has_news:
            self._mistake = self.logbook.agree()
        if goal.patience is not None and progress.has_stale_row:
            self._mistake = ConfigError(
                f"{goal.app.metric} was logged before the last update of its {goal.unit}, so no checkpoint has the "
                "weights that it measured, and patience can't count it. Evaluate and log after the update."
            )
        self._reported_updates = progress.updates
        has_no_stage_to_come = not self.optimizers.have_a_stage_to_come
        decision = progress.report(done, save=save, counts_for_patience=has_no_stage_to_come, is_pruned=self._is_pruned)
        self._check_schedules()
        return replace(decision, save=True) if interrupted or self._mistake else decision

    def _is_pruned(self, rung: float, value: float) -> bool:
        if self.optimizers.have_a_stage_to_come or self.optimizers.are_warming_up:  # the metric says little yet
            return False
        try:
            return self.ranks.on_first(self.job.is_pruned, rung, value)
        except Exception as error:  # the study's database may be out of reach
            self._mistake = error
            return False

    def _check_schedules(self) -> None:
        try:
            self.optimizers.check_schedules()
        except ConfigError as mistake:
            self._mistake = mistake

    def save(self, decision: Decision | None = None) -> None:
        """Write a checkpoint. Then raise the mistake that `report` found, or exit if a signal has asked for that."""
        self.signals.reached_checkpoint()
        self._write_checkpoint(is_best=decision is not None and decision.is_best)
        mistake, self._mistake = self._mistake, None
        if mistake:
            raise mistake
        if self.is_interrupted():
            self._report_stop()
            self.signals.deliver()

    def save_inside(self, share: float | None) -> None:
        """Save when `share` of an epoch is done. The metric isn't judged: the clock must not change the result."""
        self.progress.share_of_current = share
        self._check_schedules()
        self.save()

    def _write_checkpoint(self, *, is_best: bool) -> None:
        entries = self._checkpointer.save(self.claim.folder / FRAMEWORK)
        checkpoint = {**self.logbook.identity, **entries, "run": self.progress.state_dict()}
        if apps_own := self.ranks.on_first(self._write_files, checkpoint, is_best):
            self._mistake = self._mistake or ConfigError(overwritten(apps_own[0]))
        self._saved_updates, self.saved_at = self.progress.updates, time.monotonic()

    def _write_files(self, checkpoint: dict[str, Any], is_best: bool) -> list[str]:
        apps_own = self._folder.set_aside_apps_checkpoints()
        self._folder.save(checkpoint, is_best=is_best)
        self._folder.write_result(self.logbook.result("running"))
        if self._saved_updates is None:  # by now the first forward pass has checked the plan
            self._write_plan()
        return apps_own

    def restore_best(self) -> None:
        """With early stopping the result is the best row's, so the app gets the model that it measured."""
        best, updates = self.progress.best, self.progress.updates
        if best is not None and not self.progress.is_at_best:
            self.kept.go_back_to(self.claim.read_checkpoint(self.claim.folder / BEST, None))
            log.info("Ended at update %d. The model is now %s's, from update %s.", updates, BEST, best.get("update"))

    def _report_stop(self) -> None:
        self._folder.write_result(self.logbook.result("interrupted"))
        updates = self.progress.updates
        saved = "and saved" if self._saved_updates == updates else "with no time to reach the next checkpoint"
        log.warning("Stopped at update %d, %s. To go on:\n  %s", updates, saved, self.job.how_to_resume())

    def finish(self, returned: Any) -> dict[str, Any]:
        """The app's function has returned. Gives the result."""
        progress = self.progress
        status = "stopped" if progress.is_paused else "finished"
        if returned is not None:
            self.logbook.add_returned(returned)
        mistake = self.logbook.agree()
        metric_is_overdue = progress.metric_is_overdue
        if progress.started and not progress.has_ended:
            self._save_after_break()
        if mistake:
            raise mistake
        if progress.started:
            self._repair_checkpoints()
        if status == "finished" and self.optimizers.skipped_every_update:
            raise diverged(progress.updates, "every update was skipped, since its gradients weren't finite")
        self.logbook.check_metric(metric_is_overdue)
        if self.job.rungs:
            _check_that_it_could_pause(self.job.rungs, progress, has_resumed=self.claim.checkpoint is not None)
        result = self.ranks.on_first(self._write_final_result, status)
        if progress.started and self.job.sweep and self.is_interrupted():
            self.signals.deliver()  # the signal came too late to stop this job, but it ends the sweep
        return result

    def _save_after_break(self) -> None:
        """A `break` after the work of an epoch or step leaves that uncounted. One before the work leaves nothing."""
        progress = self.progress
        broke_before_work = 0 < progress.updates == self._reported_updates
        done = progress.done if broke_before_work else progress.done + 1
        if progress.has_stale_row:  # the loop is over, so patience has nothing left to count
            progress.unjudged = None
        self.save(progress.report(done, save=True))

    def _repair_checkpoints(self) -> None:
        """After its loop, an app may have saved a last.pt or a best.pt of its own over ours."""
        progress, apps_own = self.progress, self.ranks.on_first(self._folder.set_aside_apps_checkpoints)
        if not apps_own:
            return
        if BEST in apps_own and progress.best and not progress.is_at_best:
            raise ConfigError(f"{overwritten(BEST)} The run's best checkpoint is lost.")
        if self._checkpointer is not self.kept or not self.kept.is_as_saved():
            raise ConfigError(f"{overwritten(apps_own[0])} The run's checkpoint of that name is lost.")
        self._write_checkpoint(is_best=progress.is_at_best)
        warn(overwritten(apps_own[0]))

    def _write_final_result(self, status: str) -> dict[str, Any]:
        if not self._folder.writable:
            raise ConfigError("The folder has a checkpoint, but the app never restored it. Loop with run.epochs.")
        result = self.logbook.result(status)
        self._folder.write_result(result)
        if not self.progress.started:
            self._write_plan()
        return result

    def fail(self, error: BaseException, reason: str) -> None:
        status = "failed"
        if isinstance(error, Diverged):
            status = "diverged"
        elif isinstance(error, KeyboardInterrupt) or self.signals.caught:  # a signal also ends a loader's workers
            status = "interrupted"
        with suppress(RunError):  # the disk may be the cause
            self._folder.write_result(self.logbook.result(status, reason=reason))


def _check_that_it_could_pause(rungs: Rungs, progress: Progress, has_resumed: bool) -> None:
    if not progress.started:
        rungs.cannot_pause("the app doesn't loop with run.epochs, run.steps or run.restore, so it can't pause.")
    first_measured_share = progress.rungs[0]["share"] if progress.rungs else 1
    if first_measured_share == 1 and not has_resumed and progress.done == progress.goal.length:
        rungs.cannot_pause(
            f"{progress.goal.app.metric} isn't logged before the run's end, so there is nothing to compare."
        )


def _another_runs_checkpoint(difference: str) -> ConfigError:
    return ConfigError(
        f"The checkpoint is another run's; these differ: {difference}. Set them as they were, or start a new run."
    )
