"""The training loop: when to log, validate, save and stop."""

import math
from collections.abc import Iterator

import torch

from hydra_optim.errors import RunError
from hydra_optim.schedules.clock import Clock
from hydra_optim.train.batches import Batch, Epoch, stream, updates_per_epoch
from hydra_optim.train.checkpoints import BEST, LAST
from hydra_optim.train.data import Dataset, Input
from hydra_optim.train.learner import Learner, Update
from hydra_optim.train.machine import Ranks
from hydra_optim.train.options import Train
from hydra_optim.train.recorder import Progress, Recorder
from hydra_optim.train.stopping import Signals

_MOST_SKIPS = 25  # in a row. A GradScaler comes down from 65536 to 1 in 16.


class Diverged(RunError):
    pass


class Loop:
    def __init__(self, train: Train, data: Dataset, wanted: Input, device: torch.device, ranks: Ranks):
        self._train, self._data, self._device, self._ranks = train, data, device, ranks
        self._read, self._read_val = data.reader(wanted, True), data.reader(wanted, False)
        self.per_epoch = updates_per_epoch(len(data.train), train)
        self.total = self.per_epoch * train.epochs
        clock = Clock(self.total, self.per_epoch)
        self._save_every = clock.length("train.checkpoint_every", train.checkpoint_every)
        self._log_every = clock.length("train.log_every", train.log_every)

    def run(self, learner: Learner, progress: Progress, recorder: Recorder, signals: Signals) -> None:
        self._learner, self._progress, self._recorder, self._signals = learner, progress, recorder, signals
        learner.model.train()
        while progress.epochs < self._train.epochs:
            self._train_epoch()
            self._end_epoch()

    def _train_epoch(self) -> None:
        progress, accumulate = self._progress, self._train.accumulate
        epoch = Epoch(self._data.train, self._read, self._train, self._ranks, progress.epochs)
        start = min(len(epoch), (progress.updates - progress.epochs * self.per_epoch) * accumulate)
        with stream(epoch, start, self._data.workers, self._device) as batches:
            for first in range(start, len(epoch), accumulate):
                indices = range(first, min(first + accumulate, len(epoch)))
                update = self._learner.update(batches, indices, epoch.samples_in(indices), progress.epochs)
                update.loss, signalled = self._ranks.total(update.loss, len(self._signals.caught))
                self._count(update)
                if signalled:
                    self._stop()
                elif progress.updates % self._save_every == 0 and indices.stop < len(epoch):
                    self.save([LAST])

    def _count(self, update: Update) -> None:
        progress = self._progress
        progress.updates += 1
        progress.lr, progress.grad_norm = update.lr, update.grad_norm
        progress.skipped += update.skipped
        progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if update.skipped else 0
        if progress.skipped_in_a_row >= min(_MOST_SKIPS, self.total):
            raise self._diverged(f"{progress.skipped_in_a_row} gradients in a row weren't finite")
        if not update.skipped:
            if not math.isfinite(update.loss):
                raise self._diverged(f"the loss is {update.loss}")
            for sums in progress.losses.values():
                sums[:] = sums[0] + update.loss, sums[1] + 1
        self._recorder.update(None if update.skipped else update.loss, update.lr)
        if progress.updates % self._log_every == 0:
            self._row("train")

    def _end_epoch(self) -> None:
        progress = self._progress
        split = Epoch(self._data.val, self._read_val, self._train, self._ranks)
        with stream(split, 0, self._data.workers, self._device) as batches:
            loss, accuracy = self._learner.validate(self._until_signalled(batches))
        if not math.isfinite(loss):
            raise self._diverged(f"the validation loss is {loss}")
        self._row("epoch", val_loss=loss, val_accuracy=accuracy)
        progress.epochs += 1
        progress.latest = {"epoch": progress.epochs, "val_loss": loss, "val_accuracy": accuracy}
        names = []
        if progress.best is None or accuracy > progress.best["val_accuracy"]:
            progress.best = progress.latest
            names.append(BEST)  # first: if only this is written, resuming writes it again
        if progress.updates % self._save_every == 0 or progress.epochs == self._train.epochs:
            names.append(LAST)
        if names:
            self.save(names)

    def _until_signalled(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """A long validation mustn't outlast the time that a cluster grants for saving."""
        for batch in batches:
            if self._ranks.total(len(self._signals.caught))[0]:
                self._stop()
            yield batch

    def _row(self, kind: str, **measures: float) -> None:
        progress = self._progress
        loss, count = progress.losses[kind]
        progress.losses[kind] = [0.0, 0]
        progress.rows += 1
        position = {"kind": kind, "epoch": progress.epochs + 1, "update": progress.updates}
        state = {"lr": progress.lr, "grad_norm": progress.grad_norm, "skipped": progress.skipped}
        self._recorder.row({**position, "train_loss": loss / count if count else None, **measures, **state})

    def save(self, names: list[str]) -> None:
        if not self._learner.is_finite():
            raise self._diverged("the weights aren't finite")
        self._recorder.save(self._learner.state_dict(), names)

    def _stop(self) -> None:
        self.save([LAST])
        self._recorder.stopped()
        self._signals.obey()

    def _diverged(self, sign: str) -> Diverged:
        return Diverged(
            f"The run diverged at update {self._progress.updates}: {sign}. Lower optimizer.lr, lengthen "
            "schedule.warmup or add clip=global_norm."
        )
