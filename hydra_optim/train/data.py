"""The data sets: which samples there are, and how one becomes a tensor."""

import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from hydra_optim.config.option import targets_in
from hydra_optim.errors import ConfigError, RunError, some
from hydra_optim.train import images, seeds
from hydra_optim.train.keys import FolderKeys, OwnData, PictureKeys, SplitKeys

__getattr__ = targets_in(__name__)

Sample = tuple[Any, Any]  # a file or a row, and its label; for a user's own data, the split and an index
Read = Callable[[Sample], tuple[Tensor, int]]

PREPROCESSING_KEYS = ("mean", "std", "interpolation", "crop_pct", "crop_mode")  # as timm names them


@dataclass
class ModelInput:
    """The images that a model takes: their size, normalisation and resizing. The defaults are ImageNet's."""

    size: tuple[int, int]
    channels: int = 3
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: str = "bicubic"
    crop_pct: float = 0.875
    crop_mode: str = "center"

    def __post_init__(self) -> None:
        if len(self.mean) != self.channels:
            self.mean = (sum(self.mean) / len(self.mean),) * self.channels
            self.std = (sum(self.std) / len(self.std),) * self.channels

    def preprocessing(self) -> dict[str, Any]:
        """As timm's transforms and its `pretrained_cfg` take it."""
        return {"input_size": [self.channels, *self.size], **{key: getattr(self, key) for key in PREPROCESSING_KEYS}}


@dataclass
class Dataset:
    classes: list[str]
    train: list[Sample]
    val: list[Sample]
    test: list[Sample]
    reader: Callable[[ModelInput, bool], Read]  # the bool says whether it reads for training, and so may augment
    workers: int = 0
    unverified: list[str] = field(default_factory=list)  # files to decode before training starts
    gives_tensors: bool = False  # a user's own data that does its own preprocessing

    def fingerprint(self) -> str:
        """A hash of the classes, and the samples' names and labels. Moving their folder doesn't change it."""
        digest = hashlib.blake2b(repr(self.classes).encode(), digest_size=8)
        for source, label in self.train + self.val:
            digest.update(ascii((os.path.basename(str(source)), label)).encode())
        return digest.hexdigest()

    def example(self, model_input: ModelInput) -> Tensor:
        """Two images as the model will get them."""
        image, _ = self.reader(model_input, False)(self.val[0])
        return torch.stack([image, image])

    def verify(self) -> None:
        if problems := images.find_unreadable(self.unverified, torch.get_num_threads()):
            lines = [f"{path} ({cause})" for path, cause in problems.items()]
            raise ConfigError(
                f"{len(problems)} image(s) can't be read: {some(lines, 3)}. Fix or remove them, or set "
                "data.skip_unreadable=true."
            )


def _hold_out(
    keys: SplitKeys, by_class: list[list[Any]], *, val: bool = True, test: bool = True
) -> tuple[list[Sample], list[Sample], list[Sample]]:
    """The training, validation and test samples. Each class keeps at least one for training."""
    train_samples: list[Sample] = []
    val_samples: list[Sample] = []
    test_samples: list[Sample] = []
    for label, sources in enumerate(by_class):
        count = len(sources)
        val_count = _held_out_count(count, keys.val_fraction, most=count - 1) if val else 0
        test_count = _held_out_count(count, keys.test_fraction, most=count - 1 - val_count) if test else 0
        held_out = val_count + test_count
        order = torch.randperm(count, generator=seeds.generator(keys.split_seed, "split", label)).tolist()
        val_samples += [(sources[at], label) for at in sorted(order[:val_count])]
        test_samples += [(sources[at], label) for at in sorted(order[val_count:held_out])]
        train_samples += [(sources[at], label) for at in sorted(order[held_out:])]
    if val and not val_samples:
        raise ConfigError("No class has two images, so none is left for validation. Add images.")
    return train_samples, val_samples, test_samples


def _held_out_count(count: int, fraction: float, most: int) -> int:
    if not fraction:
        return 0
    at_least_one = max(1, round(count * fraction))
    return min(most, at_least_one)


@functools.cache
def _digits() -> tuple[Tensor, list[int]]:
    """The images, scaled from 0..16 to 0..1, and their labels."""
    from sklearn import datasets

    bunch = datasets.load_digits()
    return torch.tensor(bunch.images / 16, dtype=torch.float32), bunch.target.tolist()


def _read_digit(model_input: ModelInput, sample: Sample) -> tuple[Tensor, int]:
    row, label = sample
    pixels, _ = _digits()
    image = torch.nn.functional.interpolate(pixels[row, None, None], model_input.size, mode="bilinear")[0]
    mean, std = torch.tensor(model_input.mean).view(-1, 1, 1), torch.tensor(model_input.std).view(-1, 1, 1)
    return (image - mean) / std, label


def _digit_reader(model_input: ModelInput, training: bool) -> Read:
    return functools.partial(_read_digit, model_input)


def load_digits(keys: SplitKeys) -> Dataset:
    by_class: list[list[int]] = [[] for _ in range(10)]
    _, labels = _digits()
    for row, label in enumerate(labels):
        by_class[label].append(row)
    return Dataset(list("0123456789"), *_hold_out(keys, by_class), _digit_reader)


@dataclass
class _Transform:
    """From a Pillow image in any mode to the model's input, through timm's transforms."""

    keys: PictureKeys
    model_input: ModelInput
    training: bool

    def __post_init__(self) -> None:
        from timm.data import create_transform

        keys, model_input = self.keys, self.model_input
        if model_input.channels not in (1, 3):
            raise ConfigError(f"Images are read as grey or RGB, but the model takes {model_input.channels} channels.")
        policy = keys.auto_augment
        try:
            self._timm_transform = create_transform(
                is_training=self.training and keys.augment,
                scale=(keys.min_crop, 1.0),
                hflip=keys.hflip,
                color_jitter=keys.color_jitter or None,
                auto_augment=policy and policy.lower(),
                re_prob=keys.random_erase,
                re_mode="pixel",
                **model_input.preprocessing(),
            )
        except (AssertionError, ValueError, KeyError) as error:
            raise ConfigError(f"data.auto_augment={policy} is no policy of timm's. Try rand-m9.") from error

    def __call__(self, image: Image.Image) -> Tensor:
        return self._timm_transform(image.convert("RGB" if self.model_input.channels == 3 else "L"))


def _read_file(transform: _Transform, sample: Sample) -> tuple[Tensor, int]:
    path, label = sample
    return transform(images.read(path)), label


def _file_reader(keys: FolderKeys, model_input: ModelInput, training: bool) -> Read:
    return functools.partial(_read_file, _Transform(keys, model_input, training))


def folder_reader(keys: FolderKeys) -> Callable[[ModelInput, bool], Read]:
    return functools.partial(_file_reader, keys)


def load_folder(keys: FolderKeys, decode: bool, strict: bool) -> Dataset:
    listings = images.list_splits(keys, strict)
    if decode and keys.skip_unreadable:
        listings = {
            split: images.only_readable(listing, Path(keys.root).expanduser()) for split, listing in listings.items()
        }
    classes = list(listings["train"])  # labels come from the training folders alone, so they can't shift
    root = f"data.root={keys.root}"
    if len(classes) < 2:
        raise ConfigError(f"{root} has only the class {classes[0]}. Point it at the classes' parent.")
    if empty := [name for name in classes if not listings["train"][name]]:
        raise ConfigError(f"{root} has no readable training image of {some(empty)}.")
    if unknown := sorted(listings.get("val", {}).keys() - set(classes)):
        raise ConfigError(f"{root} validates on {some(unknown)}, which train/ lacks. Check the names.")

    by_class = list(listings["train"].values())
    train, val, test = _hold_out(keys, by_class, val="val" not in listings, test="test" not in listings)
    val = val or _labelled(listings["val"], classes)
    if not val:
        raise ConfigError(f"{root} has no readable validation image.")
    data = Dataset(classes, train, val, test, folder_reader(keys), keys.workers)
    if "test" in listings and listings["test"].keys() <= set(classes):  # a competition's test/ has no labels
        data.test = _labelled(listings["test"], classes)
    if decode and keys.verify and not keys.skip_unreadable:
        data.unverified = [path for path, _ in train + val]
    return data


def _labelled(listing: images.Listing, classes: list[str]) -> list[Sample]:
    return [(path, label) for label, name in enumerate(classes) for path in listing.get(name, ())]


def load_own(splits: Any, keys: OwnData, path: str, decode: bool) -> Dataset:
    """`splits` is what the user's function gave, and `path` names that function in messages."""
    if not isinstance(splits, dict) or not {"train", "val"} <= splits.keys() <= {"train", "val", "test"}:
        raise ConfigError(f"{path} must give a dict of datasets: train, val, and perhaps test.")
    for name, split in splits.items():
        if not hasattr(split, "__getitem__") or not hasattr(split, "__len__") or not len(split):
            raise ConfigError(f"{path} gave a {name} split that is empty, or has no len() or indexing.")
    numbered_classes = range(keys.num_classes or 0)
    classes = [str(name) for name in getattr(splits["train"], "classes", numbered_classes)]
    if len(classes) < 2:
        raise ConfigError(f"{path} has no `classes` on its train split. Add them, or set data.num_classes.")
    for name, split in splits.items():
        _refuse_shifted_labels(split, classes, f"The {name} split of {path}")

    def samples(name: str) -> list[Sample]:
        return [(name, index) for index in range(len(splits.get(name, ())))]

    reader = functools.partial(_own_reader, keys, splits, len(classes))
    data = Dataset(classes, samples("train"), samples("val"), samples("test"), reader, keys.workers)
    data.gives_tensors = decode and isinstance(_item(splits, ("val", 0))[0], Tensor)
    return data


def _refuse_shifted_labels(split: Any, classes: list[str], where: str) -> None:
    """An `ImageFolder` numbers the folders that it finds, so one that is missing moves the labels after it."""
    for label, (theirs, ours) in enumerate(zip(getattr(split, "classes", ()), classes, strict=False)):
        if str(theirs) != ours and str(theirs) in classes:
            raise ConfigError(
                f"{where} gives {theirs} the label {label}, and the train split gives it {classes.index(str(theirs))}. "
                "Give every split the same classes, in the same order."
            )


def _own_reader(keys: OwnData, splits: dict[str, Any], classes: int, model_input: ModelInput, training: bool) -> Read:
    return functools.partial(_read_own, splits, classes, _Transform(keys, model_input, training))


def _read_own(
    splits: dict[str, Sequence[Any]], classes: int, transform: _Transform, sample: Sample
) -> tuple[Tensor, int]:
    image, label = _item(splits, sample)
    where = f"Item {sample[1]} of the {sample[0]} split"
    if not (float(label).is_integer() and 0 <= int(label) < classes):
        raise RunError(f"{where} has the label {label}, and the labels are the whole numbers below {classes}.")
    if isinstance(image, Tensor):
        return image, int(label)
    try:
        return transform(images.in_8_bits(image)), int(label)
    except ValueError as error:
        raise RunError(f"{where} can't be read ({error}).") from error


def _item(splits: dict[str, Sequence[Any]], sample: Sample) -> tuple[Tensor | Image.Image, Any]:
    split, index = sample
    item = splits[split][index]
    is_pair = isinstance(item, tuple | list) and len(item) == 2
    if not is_pair or not isinstance(item[0], Tensor | Image.Image):
        raise RunError(f"Item {index} of the {split} split must be (image, label), with a tensor or a Pillow image.")
    return item[0], item[1]
