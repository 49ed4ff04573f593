"""The `run` that `hydra_optim.main` gives to an app."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from hydra_optim import checkpoint_files
from hydra_optim.api import Builder
from hydra_optim.config import checks
from hydra_optim.config.reader import Options
from hydra_optim.errors import ConfigError, warn
from hydra_optim.grouping.plan import Plan
from hydra_optim.optimizers.optimizer import Optimizer
from hydra_optim.runs import explanation
from hydra_optim.runs.batches import Batches, BatchPosition
from hydra_optim.runs.changes import Change
from hydra_optim.runs.checkpointer import WRITTEN
from hydra_optim.runs.framework_loop import fit
from hydra_optim.runs.kept import BATCHES
from hydra_optim.runs.omissions import Omissions
from hydra_optim.runs.session import NothingToDo, Session
from hydra_optim.tuning.layer_monitor import LayerMonitor


class Run:
    """One job of an app: its folder, its checkpoints and its metrics.

    Under `torchrun` every rank makes the same calls, but for `log`, which only the first rank needs to call.
    """

    def __init__(self, session: Session, device: torch.device):
        self._session, self._device = session, device
        self._logbook, self._progress = session.logbook, session.progress
        self._builder: Builder | None = None
        self._layer_monitor: LayerMonitor | None = None
        self._batch_position = BatchPosition()
        self._omissions = Omissions(session)

    @property
    def folder(self) -> Path:
        """The job's folder. It is the same on every rank."""
        return self._session.claim.folder

    @property
    def device(self) -> torch.device:
        """This job's or this rank's GPU, or the CPU if there is none."""
        return self._device

    @property
    def shares_machine(self) -> bool:
        """Whether other jobs run beside this one. torch then has only this job's share of the threads."""
        return self._session.job.parallel != 1

    @property
    def command(self) -> list[str]:
        """The words of the command that repeats this job. The ranking prints it; an app may add to it."""
        return self._logbook.launch["command"]

    @property
    def plan(self) -> Plan | None:
        """The plan that `freeze` or `build` made."""
        return self._session.plan

    @property
    def explaining(self) -> bool:
        """Whether `--explain` was given. Nothing will be trained, so weights and data needn't be loaded."""
        return self._session.job.flags.explain

    @property
    def resuming(self) -> bool:
        """Whether a checkpoint will be restored."""
        return self._session.claim.checkpoint is not None

    @property
    def needs_starting_weights(self) -> bool:
        """Whether to load pretrained weights: in a new run, and for a checkpoint without its frozen ones."""
        return not self.resuming or checkpoint_files.FROZEN in (self._session.pending_checkpoint or {})

    @property
    def changes(self) -> list[Change]:
        """How the config differs from the checkpoint's. Each change has `key`, `old` and `new`."""
        return list(self._session.changes)

    @property
    def ended(self) -> bool:
        """Whether the loop should end: it has run its length, or early stopping or halving says so."""
        return self._progress.has_ended

    @property
    def paused(self) -> bool:
        """Whether halving ended the loop before its end. Skip a final test or export then."""
        return self._progress.is_paused

    @property
    def best_checkpoint(self) -> Path | None:
        """The checkpoint with the best metric so far: `best.pt`, or after `fit` one in the framework's own format."""
        path = self.folder / checkpoint_files.BEST
        if not path.exists():
            return None
        frameworks = self.folder / checkpoint_files.FRAMEWORK
        written = checkpoint_files.read(path).get(WRITTEN) if frameworks.exists() else None
        return path if written is None else frameworks / written

    def check_data(self, fingerprint: str, keys: Sequence[str] = ("data",)) -> None:
        """Refuse to resume, skip or rank a run whose data has changed behind the config's back.

        Args:
            fingerprint: Any text that changes when the data does, such as a hash of the file names.
            keys: The config keys that choose the data. Jobs of a sweep that differ in them may differ in data.
        """
        if not self.explaining:
            self._session.check_data(str(fingerprint), [keys] if isinstance(keys, str) else keys)

    def freeze(self, model: nn.Module, *, example_inputs: Any = None, batch_size: int | None = None) -> None:
        """Plan the model, and freeze what the config freezes. Call this before DDP or FSDP2 wraps the model.

        Args:
            model: The model, before it is wrapped. `build` then reuses its plan.
            example_inputs: As for `hydra_optim.build`.
            batch_size: As for `hydra_optim.build`.
        """
        self._builder = self._plan(model, example_inputs, batch_size)
        self._builder.freeze()

    def build(
        self,
        model: nn.Module,
        *,
        total_steps: int | None = None,
        steps_per_epoch: int | None = None,
        example_inputs: Any = None,
        batch_size: int | None = None,
        save_frozen: bool = True,
    ) -> tuple[Optimizer, LRScheduler]:
        """`hydra_optim.build` on the job's config. The model, the optimizer and the scheduler join the checkpoint.

        Args:
            model: The model, on its device, and wrapped if it is to be.
            total_steps: As for `hydra_optim.build`.
            steps_per_epoch: As for `hydra_optim.build`.
            example_inputs: As for `hydra_optim.build`. After `freeze`, give it there instead.
            batch_size: As for `hydra_optim.build`. After `freeze`, give it there instead.
            save_frozen: If false, checkpoints hold a digest of the frozen weights in place of them. To resume, the
                model must have the same ones when the loop starts.

        Returns:
            The optimizer and the scheduler.
        """
        if self._progress.started:
            raise ConfigError("run.build came after the loop had started. Call it first.")
        if self._session.kept.has("optimizer"):
            raise ConfigError(
                "run.build makes one optimizer. For more, call hydra_optim.build for each: the run keeps those too."
            )
        save_frozen = checks.checked("save_frozen", save_frozen, checks.flag)
        if self._builder is None:
            self._builder = self._plan(model, example_inputs, batch_size)
        elif example_inputs is not None or batch_size is not None:
            raise ConfigError("run.freeze has already planned the model. Give it example_inputs and batch_size.")
        optimizer, scheduler = self._builder.build(model, total_steps, steps_per_epoch)
        self.keep(model=model, optimizer=optimizer, scheduler=scheduler)
        if not save_frozen:
            self._session.kept.leave_out_frozen("model")
        self._layer_monitor = LayerMonitor(optimizer, self._logbook.add_layer_row, plan=self.plan)
        return optimizer, scheduler

    def _plan(self, model: nn.Module, example_inputs: Any, batch_size: int | None) -> Builder:
        self._raise_if_nothing_to_do()
        builder = Builder(Options.read(self._session.job.cfg), model, example_inputs, batch_size)
        self._session.plan = builder.plan
        return builder

    def fit(self, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """Train with a `Trainer` of transformers or of Lightning, in place of `build` and a loop of your own.

        The trainer gets the config's optimizer and schedule, and the run tells it when to save, resume and stop.

        Args:
            trainer: The trainer, or a subclass such as TRL's.
            args: The arguments of `trainer.train`, or of Lightning's `trainer.fit`.
            kwargs: Likewise.

        Returns:
            What that method returns, or None if the checkpoint was from the end of training.
        """
        return fit(self._session.job.cfg, trainer, *args, **kwargs)

    def explain(self, *, parameters: Sequence[str] = (), as_json: bool = False, plot: bool = True) -> None:
        """Choose what `--explain` shows when the optimizer is built. Without that flag, this does nothing.

        Args:
            parameters: Names or patterns of parameters to give the reasons for.
            as_json: Print one line of JSON in place of the table.
            plot: Draw `explain.png`.
        """
        self._session.explain_options = explanation.ExplainOptions(list(parameters), as_json, plot)

    def keep(self, **objects: Any) -> None:
        """Add objects to the checkpoint, before the loop starts. What `build` has made is there already.

        Args:
            objects: By name: a `torch.Generator`, or anything with `state_dict()` and `load_state_dict()`.
        """
        if self._progress.started:
            raise ConfigError(f"run.keep({', '.join(objects)}) came after the checkpoint was restored. Call it first.")
        for name, thing in objects.items():
            self._session.kept.add(name, thing)
            if isinstance(thing, torch.optim.Optimizer):
                self._session.optimizers.count(thing)
                self._omissions.listen()

    def attach(self, **values: Any) -> None:
        """Store values in every checkpoint, for whoever opens it. They are never restored.

        Args:
            values: By name: plain data such as the class names, or a function that gives it at each save.
        """
        for name, value in values.items():
            self._session.kept.attach(name, value)

    def epochs(self, count: int, *, patience: int | None = None) -> Iterator[int]:
        """Restore the checkpoint if there is one, yield the epochs that are left, and save after each.

        Args:
            count: The epochs in the whole run.
            patience: Stop early when the metric has had no new best this many times in a row, counted from the last
                stage's start. After the loop, the model then has the best epoch's weights.

        Returns:
            The epochs' numbers, from 0.
        """
        return self._loop(self.restore(epochs=count, patience=patience), save_every=1)

    def steps(self, count: int, *, save_every: int, patience: int | None = None) -> Iterator[int]:
        """As `epochs`, for a loop that counts steps. Draw each batch from a generator that the checkpoint holds.

        Args:
            count: The steps in the whole run.
            save_every: The steps between two checkpoints.
            patience: As for `epochs`.

        Returns:
            The steps' numbers, from 0.
        """
        save_every = checks.checked("save_every", save_every, checks.whole(1))
        return self._loop(self.restore(steps=count, patience=patience), save_every)

    def batches(self, loader: Iterable[Any], *, minutes: float | None = 30) -> Batches:
        """The training loader's batches for this epoch of `epochs`, so that the run can resume in the middle of it.

        It saves between two updates, calls `set_epoch`, and shows a progress bar on a terminal.

        Args:
            loader: A `DataLoader`, a `StatefulDataLoader`, or anything else that gives the same batches when it is
                started with the same random state.
            minutes: The time between two checkpoints. With None, only a signal makes it save.

        Returns:
            The batches that are left. Its `start` is the number of the first one, which is 0 unless the run resumes.
        """
        if not self._progress.goal.counts_epochs or self.ended:
            raise ConfigError("run.batches belongs inside the loop `for epoch in run.epochs(...)`.")
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise ConfigError(f"run.batches needs a loader to loop over, but got a {type(loader).__name__}.")
        minutes = math.inf if minutes in (None, math.inf) else checks.checked("minutes", minutes, checks.number(0))
        return Batches(self._session, self._batch_position, loader, 60 * minutes)

    def _loop(self, done: int, save_every: int) -> Iterator[int]:
        while not self.ended:
            yield done
            done += 1
            self.checkpoint(done, save=done % save_every == 0)
            is_first_save_of_run = done == save_every
            if is_first_save_of_run and self._session.ranks.first:
                self._warn_of_a_misspelt_metric()
        if self._progress.goal.patience is not None and not self.paused:
            self._session.restore_best()

    def _warn_of_a_misspelt_metric(self) -> None:
        """An app may evaluate seldom, so a missing metric is an error only at the run's end."""
        if self._session.job.app.metric not in self._progress.latest and self._progress.goal.counts_epochs:
            warn(f"{self._logbook.never_logged()} Unless that comes later, the run will fail at its end.")

    def restore(self, *, epochs: int | None = None, steps: int | None = None, patience: int | None = None) -> int:
        """Start a loop of your own: restore the checkpoint if there is one. `epochs` and `steps` call this.

        Args:
            epochs: The epochs in the whole run, for a loop that counts epochs.
            steps: The steps in the whole run, for a loop that counts steps.
            patience: As for `epochs`, but the model keeps its last weights.

        Returns:
            The epochs or steps that are already done.
        """
        self._raise_if_nothing_to_do()
        session, kept = self._session, self._session.kept
        if self.explaining:
            raise explanation.nothing_was_built()
        if not self._progress.started:
            kept.add(BATCHES, self._batch_position)
        done = session.start(kept, epochs=epochs, steps=steps, patience=patience)
        self._omissions.at_start()
        if self._layer_monitor is not None:
            self._layer_monitor.load_state_dict({"updates": self._progress.updates})
        return done

    def checkpoint(self, done: int, *, save: bool = True) -> None:
        """Mark a point from which the loop could resume. After SIGTERM or Ctrl-C, this saves and exits.

        Args:
            done: The epochs or steps that are done. In the middle of an epoch, `batches` keeps the position.
            save: If false, save only where that is needed: at a new best, at the end, or on a signal.
        """
        decision = self._session.report(done, save=save)
        if decision.save:
            self._session.save(decision)
            self._omissions.after_save()

    def interrupted(self) -> bool:
        """Whether a signal has asked the run to stop. Leave a long stretch of work then, and call `checkpoint`."""
        return self._session.is_interrupted()

    def log(self, **numbers: Any) -> None:
        """Record a row of `metrics.jsonl`. The metric's last value is what a sweep ranks.

        Args:
            numbers: By name: numbers, or tensors of one element. A metric that isn't finite ends the run as diverged.
        """
        self._raise_if_nothing_to_do()
        if self.explaining:
            return
        self._logbook.add_row(numbers)

    def note(self, **values: Any) -> None:
        """Put values into `result.json` and `summary.csv`, with no row.

        Args:
            values: By name: numbers or text.
        """
        self._logbook.note(values)

    def on_log(self, listener: Callable[[dict[str, Any]], Any]) -> None:
        """Pass every row on, to W&B or MLflow for instance. Only the first rank's listeners are called.

        Args:
            listener: Gets a dict of the logged numbers, with `kind`, `epoch` and `update`.
        """
        self._logbook.listeners.append(listener)

    def _raise_if_nothing_to_do(self) -> None:
        if self._session.claim.nothing_to_do:
            raise NothingToDo
