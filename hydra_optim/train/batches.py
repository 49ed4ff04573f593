"""Batches in a seeded order, split across ranks, from any point of an epoch."""

import math
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from hydra_optim.errors import RunError
from hydra_optim.train import seeds
from hydra_optim.train.data import Sample
from hydra_optim.train.machine import Ranks
from hydra_optim.train.options import Train


class Batch(NamedTuple):
    images: Tensor
    labels: Tensor
    weights: Tensor  # 0 for padding
    mixed_labels: Tensor
    mix: float  # the share of `labels` in the target


def updates_per_epoch(samples: int, train: Train) -> int:
    return math.ceil(samples / (train.batch_size * train.accumulate))


@dataclass
class Epoch(torch.utils.data.Dataset[Batch | RunError]):
    """This rank's part of each batch of one pass; of a validation pass if `epoch` is None.

    A short last batch is padded with samples of weight 0. So every sample counts once, and every rank makes
    the same number of forward passes, of one shape.
    """

    samples: list[Sample]
    read: Callable[[Any], Tensor]
    train: Train
    ranks: Ranks
    epoch: int | None = None

    def __post_init__(self) -> None:
        count, order = len(self.samples), seeds.generator(self.train.seed, "order", self.epoch)
        self._order = torch.arange(count) if self.epoch is None else torch.randperm(count, generator=order)

    def __len__(self) -> int:
        return math.ceil(len(self.samples) / self.train.batch_size)

    def samples_in(self, batches: range) -> int:
        return min(batches.stop * self.train.batch_size, len(self.samples)) - batches.start * self.train.batch_size

    def __getitem__(self, index: int) -> Batch | RunError:
        try:
            return self._batch(index)
        except RunError as error:  # raised from a worker, it would arrive wrapped in a traceback
            return error

    def _batch(self, index: int) -> Batch:
        size, count = self.train.batch_size, len(self.samples)
        start = index * size
        share = math.ceil(min(size, count) / self.ranks.size)
        places = [self.ranks.rank + self.ranks.size * at for at in range(share)]
        weights = torch.tensor([float(place < size and start + place < count) for place in places])
        images, labels = self._load(start, places)
        if self.epoch is None or not self.train.mixup:
            return Batch(images, labels, weights, labels, 1.0)

        # Partners are chosen in the whole batch, so that the number of ranks changes nothing.
        partners = [(min(size, count) - 1 - place) % min(size, count) for place in places]
        others, mixed_labels = (
            (images.flip(0), labels.flip(0)) if partners[::-1] == places else self._load(start, partners)
        )
        seeds.reseed(self.train.seed, "mixup", self.epoch, index)
        mix = float(torch.distributions.Beta(self.train.mixup, self.train.mixup).sample())
        return Batch(torch.lerp(others, images, mix), labels, weights, mixed_labels, mix)

    def _load(self, start: int, places: list[int]) -> tuple[Tensor, Tensor]:
        images, labels = [], []
        for row in self._order[[(start + place) % len(self.samples) for place in places]].tolist():
            if self.epoch is not None:
                seeds.reseed(self.train.seed, "augment", self.epoch, row)
            source, label = self.samples[row]
            images.append(self.read(source))
            labels.append(label)
        return torch.stack(images), torch.tensor(labels)


def _leave_signals_to_parent(worker: int) -> None:
    """A terminal or a cluster signals the whole process group. Workers must last until the run has saved."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def _same(batch: Any) -> Any:
    return batch


@contextmanager
def stream(epoch: Epoch, start: int, workers: int, device: torch.device) -> Iterator[Iterator[Batch]]:
    """The batches from `start` on, on `device`."""
    workers = min(workers, torch.get_num_threads(), len(epoch) - start - 1)
    context = "fork" if sys.platform == "linux" else "spawn"  # inside joblib, the default is another
    loader = DataLoader(
        epoch,
        batch_size=None,
        sampler=range(start, len(epoch)),
        collate_fn=_same,
        pin_memory=device.type == "cuda",
        worker_init_fn=_leave_signals_to_parent,
        **({"num_workers": workers, "multiprocessing_context": context} if workers > 0 else {}),  # type: ignore[arg-type]
    )
    loaded: Any = iter(loader)

    def moved() -> Iterator[Batch]:
        for batch in loaded:
            if isinstance(batch, RunError):
                raise batch
            yield Batch(*(tensor.to(device, non_blocking=True) for tensor in batch[:4]), batch.mix)  # type: ignore[call-arg]

    try:
        yield moved()
    finally:
        if workers > 0:  # they ignore the signal that Python ends them with at exit
            loaded._shutdown_workers()
