"""The trainer's keys. Importing this loads no torch."""

import math
from dataclasses import dataclass
from typing import Any

from hydra_optim.config import checks
from hydra_optim.config.durations import Duration, duration
from hydra_optim.config.option import Settings, key
from hydra_optim.errors import ConfigError

# These say how a run is carried out, not which run it is.
IGNORED_KEYS = (
    "explain",
    "train.checkpoint_every",
    "train.save_frozen",
    "train.log_every",
    "train.tensorboard",
    "train.device",
    "train.threads",
    "train.strategy",
    "train.compile",
    "data.workers",
    "data.verify",
)


@dataclass
class TimmKeys(Settings):
    name: str = key("???", checks.text, "Its name in timm, in any letter case.")
    pretrained: bool = key(False, checks.flag, "Start from timm's pretrained weights.")
    checkpoint: str | None = key(None, checks.optional(checks.text), "Start from the weights in this file instead.")
    args: dict[str, Any] = key({}, checks.mapping, "Further arguments of `timm.create_model`.")


@dataclass
class DataKeys(Settings):
    image_size: int | None = key(
        None,
        checks.optional(checks.whole(1, 8192)),
        "The input's side; null for the model's (digits: 32 if it has none).",
    )


@dataclass
class SplitKeys(DataKeys):
    val_fraction: float = key(
        0.2,
        checks.number(0, 1, above=True, below=True),
        "The share of each class held out, where data has no split.",
    )
    test_fraction: float = key(
        0.0, checks.BELOW_ONE, "The share of each class held out for `train.test`, where data has no test split."
    )
    split_seed: int = key(0, checks.whole(), "Seeds those splits, which `train.seed` leaves alone.")

    def check(self, where: str) -> None:
        if self.val_fraction + self.test_fraction >= 1:
            raise ConfigError(f"{where}.val_fraction and {where}.test_fraction leave nothing to train on. Lower them.")


@dataclass
class PictureKeys(DataKeys):
    augment: bool = key(True, checks.flag, "Augment training images; false switches off the next five keys.")
    min_crop: float = key(0.35, checks.number(0, 1, above=True), "The least share of the area in a random crop.")
    hflip: float = key(0.5, checks.UNIT, "The chance of a horizontal flip.")
    color_jitter: float = key(0.0, checks.UNIT, "The strength of colour jitter.")
    auto_augment: str | None = key(None, checks.optional(checks.text), "A policy of timm's, such as `rand-m9-mstd0.5`.")
    random_erase: float = key(0.0, checks.UNIT, "The chance of erasing a patch.")
    workers: int = key(4, checks.whole(), "Loader processes, at most one a thread; results don't depend on it.")


@dataclass
class OwnData(PictureKeys):
    """The keys of `data=custom` that are for the trainer. Tensors go to the model as they are, without augmentation."""

    group = "data"

    num_classes: int | None = key(None, checks.optional(checks.whole(2)), "Needed if the train split has no `classes`.")


@dataclass
class FolderKeys(PictureKeys, SplitKeys):
    root: str = key("???", checks.text, "The folder.")
    train_folder: str | None = key(
        None,
        checks.optional(checks.text),
        "The training split, under the root; null for `train` or `training`, `.` for the root itself.",
    )
    val_folder: str | None = key(
        None, checks.optional(checks.text), "The validation split; null for `val`, `valid` or `validation`."
    )
    test_folder: str | None = key(None, checks.optional(checks.text), "The test split; null for `test` or `testing`.")
    verify: bool = key(True, checks.flag, "Decode every image before training starts.")
    skip_unreadable: bool = key(False, checks.flag, "Leave out, and list, the images that don't decode.")


@dataclass
class Train(Settings):
    """The training loop."""

    group = "train"

    epochs: int = key(15, checks.whole(1), "Passes over the training data.")
    batch_size: int = key(32, checks.whole(1), "Samples in one forward pass, over all ranks together.")
    accumulate: int = key(1, checks.whole(1), "Batches in one update.")
    label_smoothing: float = key(0.1, checks.BELOW_ONE, "Of the training loss.")
    mixup: float = key(0.0, checks.NON_NEGATIVE, "Mixup's alpha; 0 for none.")
    cutmix: float = key(
        0.0, checks.NON_NEGATIVE, "CutMix's alpha; 0 for none. With Mixup too, each batch gets one of them."
    )
    patience: int | None = key(
        None, checks.optional(checks.whole(1)), "Stop after this many epochs without a better `val_accuracy`."
    )
    test: bool = key(False, checks.flag, "At the end, evaluate `best.pt` once on the test split.")
    export: bool = key(False, checks.flag, "At the end, write `best.pt`'s weights as `model.safetensors`.")
    precision: str = key(
        "fp32", checks.choice("fp32", "bf16", "fp16"), "`fp32`, or mixed `bf16` or `fp16` (with a GradScaler)."
    )
    device: str = key("auto", checks.text, "`auto` (CUDA if there is one), `cpu`, `cuda`, `cuda:N` or `mps`.")
    threads: int | None = key(
        None, checks.optional(checks.whole(1)), "CPU threads; null for this job's share of cores."
    )
    compile: bool = key(False, checks.flag, "Train under `torch.compile`.")
    strategy: str = key(
        "auto", checks.choice("auto", "ddp", "fsdp2"), "`ddp` or `fsdp2`; `auto` is DDP under `torchrun`."
    )
    seed: int = key(0, checks.whole(0, 2**32 - 1), "Seeds weights, data order, augmentation and dropout.")
    resume: str | None = key(None, checks.optional(checks.text), "A checkpoint, or `auto` for the run's own `last.pt`.")
    checkpoint_every: Duration = key("1ep", duration, "The time between two saves of `last.pt`.")
    save_frozen: bool = key(
        True,
        checks.flag,
        "With false, checkpoints leave out frozen weights, which are then loaded as at the start.",
    )
    log_every: Duration = key(50, duration, "The time between two training rows of `metrics.jsonl`.")
    tensorboard: bool = key(False, checks.flag, "Also log to TensorBoard, in the run's folder.")

    @property
    def samples_per_update(self) -> int:
        return self.batch_size * self.accumulate

    def updates_per_epoch(self, samples: int) -> int:
        return math.ceil(samples / self.samples_per_update)


@dataclass
class Explain(Settings):
    """What `hydra-optim-explain` shows."""

    group = "explain"

    tensors: Any = key(None, checks.PATTERNS, "Names or patterns of parameters to give the reasons for.")
    format: str = key("text", checks.choice("text", "json"), "`text`, or `json` for one line a job.")
    plot: bool = key(True, checks.flag, "Draw `explain.png`.")
    steps_per_epoch: int | None = key(
        None, checks.optional(checks.whole(1)), "Updates an epoch; null works them out from the number of samples."
    )
