"""The training loop: when to log, validate, save and stop."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from hydra_optim import environment
from hydra_optim.errors import Diverged, diverged
from hydra_optim.schedules.clock import Clock
from hydra_optim.train.batches import Epoch, ImageBatch, stream
from hydra_optim.train.data import Dataset, ModelInput, Read, Sample
from hydra_optim.train.devices import broadcast_buffers
from hydra_optim.train.keys import Train
from hydra_optim.train.learner import Learner, UpdateReport
from hydra_optim.train.models import Scores, score
from hydra_optim.train.monitor import Monitor
from hydra_optim.upgrades.trainer import upgrade_progress

if TYPE_CHECKING:
    from hydra_optim import Run


class _Interrupted(Exception):
    """A signal came during validation, which may outlast the time that a cluster grants for saving."""


@dataclass
class TrainerProgress:
    """The entry `progress` of a checkpoint. With the seed, it fixes the data order and every random draw to come."""

    epochs: int = 0  # finished and validated
    updates: int = 0  # attempted, the skipped ones included
    skipped: int = 0
    # The sum and the count of the losses since the last row of each kind.
    losses: dict[str, list[float]] = field(default_factory=lambda: {"train": [0.0, 0], "epoch": [0.0, 0]})
    lr: float | None = None
    grad_norm: float | None = None

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade_progress(state))

    def count_update(self, update: UpdateReport) -> None:
        self.updates += 1
        self.lr, self.grad_norm = update.lr, update.grad_norm
        if update.skipped:
            self.skipped += 1
            return
        for kind, (total, count) in self.losses.items():
            self.losses[kind] = [total + update.loss, count + 1]

    def next_row(self, kind: str, measures: dict[str, float]) -> dict[str, Any]:
        """`kind` is `train` or `epoch`. The row has the mean training loss since the last one of that kind."""
        total, count = self.losses[kind]
        self.losses[kind] = [0.0, 0]
        train_loss = total / count if count else None
        return {
            "train_loss": train_loss,
            **measures,
            "lr": self.lr,
            "grad_norm": self.grad_norm,
            "skipped": self.skipped,
        }


@dataclass
class Loop:
    run: "Run"
    train: Train
    data: Dataset
    model_input: ModelInput
    device: torch.device
    learner: Learner

    def __post_init__(self) -> None:
        self.per_epoch = self.train.updates_per_epoch(len(self.data.train))
        self.total = self.per_epoch * self.train.epochs
        clock = Clock(self.total, self.per_epoch)
        self._save_every = clock.length("train.checkpoint_every", self.train.checkpoint_every)
        self._log_every = clock.length("train.log_every", self.train.log_every)
        self._read_train = self.data.reader(self.model_input, True)
        self._read_val = self.data.reader(self.model_input, False)
        self.progress = TrainerProgress()

    def train_to_end(self, monitor: Monitor) -> None:
        self._monitor = monitor
        while not self.run.ended:
            self._train_epoch()
            try:
                self._end_epoch()
            except _Interrupted:
                self._checkpoint(save=True)

    def _this_ranks_part(self, samples: list[Sample], read: Read, epoch: int | None) -> Epoch:
        return Epoch(samples, read, self.train, epoch, environment.rank(), environment.world_size())

    def _train_epoch(self) -> None:
        progress, accumulate, learner = self.progress, self.train.accumulate, self.learner
        epoch = self._this_ranks_part(self.data.train, self._read_train, progress.epochs)
        updates_in_epoch = progress.updates - progress.epochs * self.per_epoch  # not 0 after resuming in mid-epoch
        start = updates_in_epoch * accumulate
        if start >= len(epoch):  # only the validation is left
            return
        learner.set_training(True)
        finish_is_pending = False
        with stream(epoch, start, self.data.workers, self.device) as batches:
            for first in range(start, len(epoch), accumulate):
                indices = range(first, min(first + accumulate, len(epoch)))
                loss = learner.backward(batches, indices, epoch.samples_in(indices), progress.epochs)
                if finish_is_pending:  # the device has this backward pass to work on while we wait for the last step
                    self._finish_update()
                learner.step(loss)

                is_last = indices.stop == len(epoch)
                save_is_due = not is_last and (progress.updates + 1) % self._save_every == 0  # or `_end_epoch` saves
                must_save = self.run.interrupted() or save_is_due
                finish_is_pending = learner.can_finish_late and not (is_last or must_save)
                if not finish_is_pending:
                    self._finish_update()
                if must_save:
                    self._checkpoint(save=True)

    def _finish_update(self) -> None:
        progress, update = self.progress, self.learner.finish()
        progress.count_update(update)
        if progress.skipped == self.total:  # the run would say so too, but only after the test and the export
            raise self._diverged("no gradient was finite")
        if not update.skipped and not math.isfinite(update.loss):
            raise self._diverged(f"the loss is {update.loss}")
        self._monitor.update(progress.epochs + 1, progress.updates, update)
        if progress.updates % self._log_every == 0:
            self.run.log(**progress.next_row("train", {}))

    def _end_epoch(self) -> None:
        progress, learner = self.progress, self.learner
        learner.set_training(False)
        broadcast_buffers(learner.model)
        raw = self._validate()
        measures = raw.named("val")
        if learner.optimizer.keeps_average:
            with learner.averaged():
                averaged = self._validate()
            measures = {**averaged.named("val"), **raw.named("raw_val")}
        learner.report_to_plateau(raw)
        self.run.log(**progress.next_row("epoch", measures))
        progress.epochs += 1
        self._checkpoint(save=progress.updates % self._save_every == 0)

    def _validate(self) -> Scores:
        split = self._this_ranks_part(self.data.val, self._read_val, None)
        with stream(split, 0, self.data.workers, self.device) as batches:
            batches = self._until_interrupted(batches)
            scores = score(self.learner.model, batches, self.train.precision, self.device, over_ranks=True)
        if not math.isfinite(scores.loss):
            raise self._diverged(f"the validation loss is {scores.loss}")
        return scores

    def _until_interrupted(self, batches: Iterator[ImageBatch]) -> Iterator[ImageBatch]:
        for batch in batches:
            if self.run.interrupted():
                raise _Interrupted
            yield batch

    def _checkpoint(self, *, save: bool) -> None:
        self.run.note(skipped_updates=self.progress.skipped)
        self.run.checkpoint(self.progress.epochs, save=save)

    def _diverged(self, sign: str) -> Diverged:
        return diverged(self.progress.updates, sign)
