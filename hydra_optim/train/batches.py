"""Batches in a seeded order, split across ranks, from any point of an epoch."""

import math
import random
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from timm.data.mixup import cutmix_bbox_and_lam
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from hydra_optim import torch_private
from hydra_optim.errors import RunError
from hydra_optim.train import seeds
from hydra_optim.train.data import Read, Sample
from hydra_optim.train.keys import Train

_START_METHOD = "fork" if sys.platform == "linux" else "spawn"  # inside joblib, the default is another


class ImageBatch(NamedTuple):
    images: Tensor
    labels: Tensor
    weights: Tensor  # 0 for padding
    mixed_labels: Tensor  # of the images that Mixup or CutMix mixed in
    mix: float  # the share of `labels` in the target

    def losses(self, logits: Tensor, label_smoothing: float) -> Tensor:
        def against(labels: Tensor) -> Tensor:
            return cross_entropy(logits, labels, reduction="none", label_smoothing=label_smoothing)

        if self.mix == 1:
            return against(self.labels)
        return self.mix * against(self.labels) + (1 - self.mix) * against(self.mixed_labels)


@dataclass
class Epoch(torch.utils.data.Dataset[ImageBatch | RunError]):
    """This rank's part of each batch of one pass; of a validation pass if `epoch` is None.

    A short last batch is padded with samples of weight 0. So every sample counts once, and every rank makes
    the same number of forward passes, of one shape.
    """

    samples: list[Sample]
    read: Read
    train: Train
    epoch: int | None = None
    rank: int = 0
    world_size: int = 1

    def __post_init__(self) -> None:
        count = len(self.samples)
        generator = seeds.generator(self.train.seed, "order", self.epoch)
        self._order = torch.arange(count) if self.epoch is None else torch.randperm(count, generator=generator)

    def __len__(self) -> int:
        return math.ceil(len(self.samples) / self.train.batch_size)

    def samples_in(self, batches: range) -> int:
        """The samples in these batches over all ranks, without padding."""
        start = batches.start * self.train.batch_size
        stop = min(batches.stop * self.train.batch_size, len(self.samples))
        return stop - start

    def __getitem__(self, index: int) -> ImageBatch | RunError:
        try:
            return self._batch(index)
        except RunError as error:  # raised from a worker, it would arrive wrapped in a traceback
            return error

    def _batch(self, index: int) -> ImageBatch:
        count = len(self.samples)
        start = index * self.train.batch_size
        padded_size = min(self.train.batch_size, count)  # over all ranks
        unpadded_size = min(self.train.batch_size, count - start)
        # The ranks take the places of the whole batch in turn.
        size_per_rank = math.ceil(padded_size / self.world_size)
        places = [self.rank + self.world_size * turn for turn in range(size_per_rank)]
        weights = torch.tensor([float(place < unpadded_size) for place in places])
        images, labels = self._load(start, places)
        if self.epoch is None or not (self.train.mixup or self.train.cutmix):
            return ImageBatch(images, labels, weights, labels, 1.0)

        # Partners are chosen in the whole batch, so that the number of ranks changes nothing.
        partners = [(padded_size - 1 - place) % padded_size for place in places]
        if partners[::-1] == places:  # this rank has already loaded them
            others, mixed_labels = images.flip(0), labels.flip(0)
        else:
            others, mixed_labels = self._load(start, partners)
        seeds.reseed(self.train.seed, "mixup", self.epoch, index)
        mixed, mix = self._mix(images, others)
        return ImageBatch(mixed, labels, weights, mixed_labels, mix)

    def _mix(self, images: Tensor, others: Tensor) -> tuple[Tensor, float]:
        """Mixup or CutMix, and the share of `images` in the result."""
        uses_cutmix = bool(self.train.cutmix)
        if uses_cutmix and self.train.mixup:
            uses_cutmix = random.random() < 0.5
        alpha = self.train.cutmix if uses_cutmix else self.train.mixup
        mix = float(torch.distributions.Beta(alpha, alpha).sample())
        if not uses_cutmix:
            return torch.lerp(others, images, mix), mix
        (top, bottom, left, right), mix = cutmix_bbox_and_lam(images.shape, mix)
        images[..., top:bottom, left:right] = others[..., top:bottom, left:right]
        return images, float(mix)

    def _load(self, start: int, places: list[int]) -> tuple[Tensor, Tensor]:
        images, labels = [], []
        positions = [(start + place) % len(self.samples) for place in places]  # padding wraps round to the start
        for row in self._order[positions].tolist():
            if self.epoch is not None:
                seeds.reseed(self.train.seed, "augment", self.epoch, row)
            image, label = self.read(self.samples[row])
            images.append(image)
            labels.append(label)
        return torch.stack(images), torch.tensor(labels)


def _leave_signals_to_parent(worker: int) -> None:
    """A terminal or a cluster signals the whole process group. Workers must last until the run has saved."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def _no_collation(batch: Any) -> Any:
    return batch


@contextmanager
def stream(epoch: Epoch, start: int, workers: int, device: torch.device) -> Iterator[Iterator[ImageBatch]]:
    """The batches from `start` on, on `device`."""
    batches_left = len(epoch) - start
    workers = min(workers, torch.get_num_threads(), batches_left - 1)  # a single batch isn't worth a process
    loader = DataLoader(
        epoch,
        batch_size=None,
        sampler=range(start, len(epoch)),
        collate_fn=_no_collation,
        pin_memory=device.type == "cuda",
        worker_init_fn=_leave_signals_to_parent,
        num_workers=max(0, workers),
        multiprocessing_context=_START_METHOD if workers > 0 else None,
    )
    loaded = iter(loader)

    def moved() -> Iterator[ImageBatch]:
        for batch in loaded:
            if isinstance(batch, RunError):
                raise batch
            *tensors, mix = batch
            on_device = [tensor.to(device, non_blocking=device.type == "cuda") for tensor in tensors]
            yield ImageBatch._make([*on_device, mix])

    try:
        yield moved()
    finally:
        if workers > 0:  # they ignore the signal that Python ends them with at exit
            torch_private.shut_down_workers(loaded)
