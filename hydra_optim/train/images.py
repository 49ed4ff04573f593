"""Image files: finding the splits and classes under `data.root`, and decoding one file."""

import functools
import logging
import os
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from PIL import ExifTags, Image, ImageFile, ImageOps

from hydra_optim.errors import ConfigError, RunError, some
from hydra_optim.train.keys import FolderKeys

log = logging.getLogger(__name__)

Listing = dict[str, list[str]]  # each class's files

_SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "Thumbs.db")

MAX_PIXELS = 150_000_000

_NEED_A_PLUGIN = {".heic", ".heif", ".avif"}  # listed even without one, to be reported and not skipped
_OTHER_IMAGES = {".arw", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".jxl", ".nef", ".orf", ".raf", ".rw2", ".svg"}
_NOT_DECODED = ("EPS", "MPEG")  # Pillow would start Ghostscript for one, and only identifies the other
_FILES_AT_ONCE = 1024


def list_splits(keys: FolderKeys, strict: bool) -> dict[str, Listing]:
    """The files of `train`, and of `val` and `test` where those have folders of their own.

    With `strict`, a layout that may be misread is an error.
    """
    root = Path(keys.root).expanduser()
    if not root.is_dir():
        raise ConfigError(f"data.root={keys.root} is not a folder (looked for {root.absolute()}).")
    folders = {split: _find_split(keys, root, split) for split in _SPLIT_NAMES}
    train, val, test = folders.values()
    if strict and train is None:
        _refuse_splits_without_train(keys, root, val, test)
    if strict and not keys.train_folder:  # a user who names the training split has said where the classes are
        _refuse_splits_as_classes(root, train or root)

    skip_unreadable = keys.skip_unreadable or not strict
    other_splits = [split for split in (val, test) if split is not None and train is not None]
    listings = {"train": list_classes(train or root, other_splits, skip_unreadable)}
    if train is None:
        return listings
    if strict and train != root:
        _check_unused_folders(keys, root, [train, *other_splits], listings["train"].keys())
    if val is not None:
        listings["val"] = list_classes(val, skip_unreadable=skip_unreadable)
    if test is not None and any(_is_image(path) for folder in _subfolders(test) for path in _list_files(folder)):
        listings["test"] = list_classes(test, skip_unreadable=skip_unreadable)
    return listings


def _find_split(keys: FolderKeys, root: Path, split: str) -> Path | None:
    if given := getattr(keys, f"{split}_folder"):
        folder = root / Path(given).expanduser()
        if not folder.is_dir():
            names = some((folder.name for folder in _subfolders(root)), 8)
            raise ConfigError(f"data.{split}_folder={given} is not a folder. data.root has {names}.")
        return folder
    if keys.train_folder == ".":  # every folder is a class, whatever its name
        return None
    matches = [folder for folder in _subfolders(root) if folder.name.lower() in _SPLIT_NAMES[split]]
    if len(matches) > 1:
        raise ConfigError(
            f"data.root={keys.root} has both {matches[0].name} and {matches[1].name}. Choose one with "
            f"data.{split}_folder."
        )
    if not matches:
        return None
    if split == "train" and not _subfolders(matches[0]):  # it is a class that is called "train"
        return None
    return matches[0]


def _refuse_splits_without_train(keys: FolderKeys, root: Path, val: Path | None, test: Path | None) -> None:
    """Without a training folder, every folder in `root` is a class. A split among them would be trained on."""
    names = [folder.name.lower() for folder in _subfolders(root)]
    tells_valid_from_invalid = "valid" in names and sum("valid" in name for name in names) > 1
    if val is not None and (keys.val_folder or _subfolders(val) or not tells_valid_from_invalid):
        folder, override = val, f"data.val_folder={keys.val_folder or val.name}"
    elif test is not None:
        folder, override = test, f"data.test_folder={keys.test_folder or test.name}"
    else:
        return
    raise ConfigError(
        f"data.root={keys.root} has {folder.name}/ but no train/ with class folders beside it. If that has "
        "another name, set data.train_folder. If the classes lie in data.root itself, set "
        f"data.train_folder=. {override} (or data.train_folder=. alone, if {folder.name} is a class)."
    )


def _refuse_splits_as_classes(root: Path, train: Path) -> None:
    """Folders that hold folders of the same names may be splits, such as `fold_a/` and `fold_b/`."""
    inner_names = {folder.name: _class_names(folder) for folder in _subfolders(train)}
    counts = Counter(name for names in inner_names.values() for name in names)
    repeated = sorted(name for name, count in counts.items() if count > 1)
    if len(repeated) < 2:  # splits would share at least two classes
        return
    outer = [name for name, names in inner_names.items() if names.intersection(repeated)]
    first = next((name for name in outer if "train" in name.lower()), outer[0])
    second = next(name for name in outer if name != first)
    place = train.relative_to(root)
    raise ConfigError(
        f"In {train}, {some(outer)} each hold {some(repeated)}. If those are the classes, set "
        f"data.train_folder={place / first} data.val_folder={place / second}. If {some(outer)} are, set "
        f"data.train_folder={place}"
    )


def _check_unused_folders(keys: FolderKeys, root: Path, splits: list[Path], classes: Collection[str]) -> None:
    """A folder that holds the classes is a split. Passing over it would lose samples, or the user's own validation."""
    folded_classes = {name.casefold() for name in classes}
    for folder in _subfolders(root):
        if any(split.is_relative_to(folder) for split in splits):
            continue
        if not keys.train_folder and _class_names(folder) & folded_classes:
            raise ConfigError(
                f"{folder} holds the classes too, and would not be used. Set data.val_folder={folder.name} or "
                f"data.test_folder={folder.name}. To leave it out, set data.train_folder={splits[0].name}"
            )
        log.info("%s/ in data.root is not used.", folder.name)


def _class_names(parent: Path) -> set[str]:
    """The names of the folders in `parent`, in one spelling."""
    return {_normalised(folder.name).casefold() for folder in _subfolders(parent)}


def list_classes(parent: Path, other_splits: Collection[Path] = (), skip_unreadable: bool = False) -> Listing:
    """Each folder in `parent` is a class, unless it is one of `other_splits` or holds one."""
    if not parent.is_dir():
        raise ConfigError(f"{parent} is not a folder.")
    listing: Listing = {}
    left_out = []
    for folder in _subfolders(parent):
        if any(split.resolve().is_relative_to(folder.resolve()) for split in other_splits):
            continue
        paths = _list_files(folder)
        images = sorted(filter(_is_image, paths), key=_normalised)
        if not skip_unreadable:
            _refuse_images_in_other_formats(paths, images)
        left_out += [path for path in paths if not _is_image(path)]
        if images:
            listing.setdefault(_normalised(folder.name), []).extend(images)
        else:
            log.warning("%s/ has no images, and is not a class.", folder.name)
    if left_out:
        counts = Counter(_suffix(path) or "without a suffix" for path in left_out)
        kinds = some(f"{count} {suffix}" for suffix, count in counts.most_common())
        log.warning("%d file(s) are left out, as Pillow doesn't read them (%s).", len(left_out), kinds)

    if loose := [path.name for path in parent.iterdir() if path.is_file() and _is_image(path.name)]:
        if not listing:
            raise ConfigError(f"{parent} has images but no classes. Put them in one folder a class.")
        log.warning("%s belong to no class, and are left out.", some(sorted(loose)))
    if not listing:
        raise ConfigError(f"{parent} has no folders with images. It needs one folder a class.")
    return listing


def _refuse_images_in_other_formats(paths: list[str], images: list[str]) -> None:
    """A camera's raw file beside its JPEG is no loss."""
    stems = {os.path.splitext(path)[0] for path in images}
    if lost := [path for path in paths if _suffix(path) in _OTHER_IMAGES and os.path.splitext(path)[0] not in stems]:
        raise ConfigError(
            f"{len(lost)} image(s) are in a format that Pillow doesn't read: {some(sorted(lost), 2)}. Convert or "
            "remove them, or train with data.skip_unreadable=true."
        )


def _list_files(folder: Path) -> list[str]:
    """The files at any depth under `folder`."""
    files, visited = [], set()
    for place, subfolders, names in os.walk(folder, onerror=_raise, followlinks=True):
        if os.path.realpath(place) in visited:  # links may form a loop
            subfolders.clear()
            continue
        visited.add(os.path.realpath(place))
        subfolders[:] = filter(_is_content, subfolders)
        files += [os.path.join(place, name) for name in filter(_is_content, names)]
    return files


def _raise(error: OSError) -> None:
    """By default, `os.walk` passes over a folder that it may not read."""
    raise error


def _subfolders(parent: Path) -> list[Path]:
    entries = [path for path in parent.iterdir() if _is_content(path.name)]
    for path in entries:
        if path.is_symlink() and not path.exists() and not _is_image(path.name):
            raise ConfigError(f"{path} is a link to {path.readlink()}, which doesn't exist. Fix or remove it.")
    return sorted((path for path in entries if path.is_dir()), key=_normalised)


def _normalised(path: Path | str) -> str:
    """macOS spells accents with combining marks, and other systems don't."""
    return unicodedata.normalize("NFC", str(path))


def _is_content(name: str) -> bool:
    return not name.startswith(".") and name not in _CLUTTER


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _is_image(path: str) -> bool:
    return _is_content(os.path.basename(path)) and _suffix(path) in readable_suffixes()


@functools.cache
def readable_suffixes() -> frozenset[str]:
    suffixes = set(_NEED_A_PLUGIN)
    for suffix, name in Image.registered_extensions().items():
        opener = Image.OPEN.get(name, [None])[0]
        is_stub = isinstance(opener, type) and issubclass(opener, ImageFile.StubImageFile)
        if opener is not None and not is_stub and name not in _NOT_DECODED:
            suffixes.add(suffix)
    return frozenset(suffixes)


def read(path: str) -> Image.Image:
    """The image upright, in 8 bits, with what is transparent shown on white."""
    try:
        return _decode(path)
    except Exception as error:  # Pillow's decoders raise all kinds
        raise RunError(f"{path} can't be read ({error}). data.verify=true finds such files at the start.") from error


def _decode(path: str, *, small: bool = False) -> Image.Image:
    """Verification and training both go through this, so they agree."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # the limit here is the one below
        opened = Image.open(path)
    with opened as stored:
        if stored.width * stored.height > MAX_PIXELS:
            raise ValueError(f"{stored.width} x {stored.height} is over the limit of {MAX_PIXELS:,} pixels")
        if small:
            stored.draft(None, (32, 32))  # a JPEG is read to its end, at an eighth of its size
        stored.load()
        exif = stored.getexif()
        for tag in exif.keys() - {ExifTags.Base.Orientation}:  # Pillow would write them again, and fail on odd ones
            del exif[tag]
        ImageOps.exif_transpose(stored, in_place=True)
        image = in_8_bits(stored.copy())
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def in_8_bits(image: Image.Image) -> Image.Image:
    """A file doesn't say what its white is. Values that would come out nearly black, or clipped, are refused."""
    if image.mode == "F":
        white = 255
        too_dark = 1  # the floats probably run from 0 to 1
    elif image.mode.startswith("I"):
        white = 65535
        too_dark = 4095  # probably 12 bits in a 16-bit file
        image = image.convert("I")
    else:
        return image
    extrema: Any = image.getextrema()
    darkest, brightest = extrema
    nearly_black = 0 < brightest <= too_dark
    if nearly_black or not 0 <= darkest <= brightest <= white:
        raise ValueError(f"its values run from {darkest:g} to {brightest:g} where white is {white}: save it in 8 bits")
    if image.mode == "I":
        image = image.point(lambda value: value / 257 + 0.5)  # 65535 / 257 is 255
    return image.convert("L")


def _problem_with(path: str) -> str | None:
    try:
        _decode(path, small=True)
    except Exception as error:
        return str(error).replace(path, os.path.basename(path))
    return None


def find_unreadable(paths: Sequence[str], threads: int) -> dict[str, str]:
    """The files that don't decode, each with the cause."""
    problems = {}
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(paths), _FILES_AT_ONCE):
            chunk = paths[start : start + _FILES_AT_ONCE]
            for path, problem in zip(chunk, pool.map(_problem_with, chunk), strict=True):
                if problem:
                    problems[path] = problem
    return problems


def only_readable(listing: Listing, root: Path) -> Listing:
    problems = find_unreadable([path for paths in listing.values() for path in paths], torch.get_num_threads())
    for path, problem in problems.items():
        log.warning("Skipping %s (%s)", os.path.relpath(path, root), problem)
    return {name: [path for path in paths if path not in problems] for name, paths in listing.items()}
