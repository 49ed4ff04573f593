"""The data sets: which samples there are, and how one becomes a tensor."""

import functools
import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hydra_optim.config.schema import targets_in
from hydra_optim.errors import ConfigError, some
from hydra_optim.train import images, seeds
from hydra_optim.train.options import Data, Digits, Folder

__getattr__ = targets_in(__name__)

Sample = tuple[Any, int]  # a file or a row, and its label


@dataclass
class Input:
    """What a model takes."""

    size: tuple[int, int]
    channels: int = 3
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = "bicubic"
    crop_pct: float = 0.875
    crop_mode: str = "center"

    def __post_init__(self) -> None:
        if len(self.mean) != self.channels:
            self.mean, self.std = ((sum(x) / len(x),) * self.channels for x in (self.mean, self.std))


@dataclass
class Dataset:
    classes: list[str]
    train: list[Sample]
    val: list[Sample]
    reader: Callable[[Input, bool], Callable[[Any], Tensor]]  # for training, or not
    workers: int = 0

    def fingerprint(self) -> str:
        """Changes with the samples, and not with the folder that holds them."""
        digest = hashlib.blake2b(repr(self.classes).encode(), digest_size=8)
        for source, label in self.train + self.val:
            digest.update(ascii((os.path.basename(str(source)), label)).encode())
        return digest.hexdigest()


def _split(s: Data, by_class: list[list[Any]]) -> tuple[list[Sample], list[Sample]]:
    train: list[Sample] = []
    val: list[Sample] = []
    for label, sources in enumerate(by_class):
        held = min(len(sources) - 1, max(1, round(len(sources) * s.val_fraction)))
        order = torch.randperm(len(sources), generator=seeds.generator(s.split_seed, "split", label)).tolist()
        val += [(sources[at], label) for at in sorted(order[:held])]
        train += [(sources[at], label) for at in sorted(order[held:])]
    if not val:
        raise ConfigError("No class has two images, so none is left for validation. Add images.")
    return train, val


@functools.cache
def _digits() -> tuple[Tensor, list[int]]:
    from sklearn import datasets

    bunch = datasets.load_digits()
    return torch.tensor(bunch.images / 16, dtype=torch.float32), bunch.target.tolist()


def _read_digit(wanted: Input, row: int) -> Tensor:
    image = torch.nn.functional.interpolate(_digits()[0][row, None, None], wanted.size, mode="bilinear")[0]
    return (image - torch.tensor(wanted.mean).view(-1, 1, 1)) / torch.tensor(wanted.std).view(-1, 1, 1)


def _digit_reader(wanted: Input, training: bool) -> Callable[[Any], Tensor]:
    return functools.partial(_read_digit, wanted)


def load_digits(s: Digits) -> Dataset:
    labels = _digits()[1]
    train, val = _split(s, [[row for row, label in enumerate(labels) if label == digit] for digit in range(10)])
    return Dataset(list("0123456789"), train, val, _digit_reader)


def _read_image(mode: str, transform: Callable[..., Tensor], path: str) -> Tensor:
    return transform(images.read(path, mode))


def _image_reader(s: Folder, wanted: Input, training: bool) -> Callable[[Any], Tensor]:
    from timm.data import create_transform

    if wanted.channels not in (1, 3):
        raise ConfigError(f"data=folder reads grey or RGB images, but the model takes {wanted.channels} channels.")
    try:
        transform = create_transform(
            input_size=(wanted.channels, *wanted.size),
            is_training=training and s.augment,
            scale=(s.min_crop, 1.0),
            hflip=s.hflip,
            color_jitter=s.color_jitter or None,
            auto_augment=s.auto_augment and s.auto_augment.lower(),
            re_prob=s.random_erase,
            re_mode="pixel",
            **{key: getattr(wanted, key) for key in ("mean", "std", "interpolation", "crop_pct", "crop_mode")},
        )
    except (AssertionError, ValueError, KeyError) as error:
        raise ConfigError(f"data.auto_augment={s.auto_augment} is no policy of timm's. Try rand-m9.") from error
    return functools.partial(_read_image, "RGB" if wanted.channels == 3 else "L", transform)


def load_folder(s: Folder, decode: bool = True) -> Dataset:
    """Without `decode`, files are only listed."""
    listed, held_out = images.list_images(s.root)
    if decode and (s.verify or s.skip_unreadable):
        listed = images.readable(listed, s.skip_unreadable, torch.get_num_threads())
        held_out = held_out and images.readable(held_out, s.skip_unreadable, torch.get_num_threads())
    classes = list(listed)  # labels come from the training folders alone, so they can't shift
    if len(classes) < 2:
        raise ConfigError(f"data.root={s.root} has only the class {classes[0]}. Point it at the classes' parent.")
    if empty := [name for name in classes if not listed[name]]:
        raise ConfigError(f"data.root={s.root} has no readable training image of {some(empty)}.")
    if held_out is None:
        train, val = _split(s, list(listed.values()))
    elif unknown := sorted(held_out.keys() - listed.keys()):
        raise ConfigError(f"data.root={s.root} validates on {some(unknown)}, which train/ lacks. Check the names.")
    else:
        train, val = (
            [(path, label) for label, name in enumerate(classes) for path in listing.get(name, ())]
            for listing in (listed, held_out)
        )
    if not val:
        raise ConfigError(f"data.root={s.root} has no readable validation image.")
    return Dataset(classes, train, val, functools.partial(_image_reader, s), s.workers)
