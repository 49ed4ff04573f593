"""Image files: finding the splits and classes under `data.root`, and decoding one file."""

import functools
import logging
import os
import re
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
_SOUNDS_LIKE_A_SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev|eval)")
_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "Thumbs.db")

MAX_PIXELS = 150_000_000

_NEED_A_PLUGIN = {".heic", ".heif", ".avif"}  # listed even without one, to be reported and not skipped
_NOT_DECODED = ("EPS", "MPEG")  # Pillow would start Ghostscript for one, and only identifies the other
_FILES_AT_ONCE = 1024


def list_splits(keys: FolderKeys) -> dict[str, Listing]:
    """The files of `train`, and of `val` and `test` where those have folders of their own."""
    root = Path(keys.root).expanduser()
    if not root.is_dir():
        raise ConfigError(f"data.root={keys.root} is not a folder (looked for {root.absolute()}).")
    folders = {split: _find_split(keys, root, split) for split in _SPLIT_NAMES}
    train, val, test = folders.values()
    if train is None:
        _refuse_splits_without_train(keys, root, val, test)
        _refuse_splits_as_classes(root)
        return {"train": list_classes(root)}

    if train != root:
        used = [folder for folder in folders.values() if folder is not None]
        for folder in _subfolders(root):
            if not any(split.is_relative_to(folder) for split in used):
                log.warning("%s is not used. If it is a split, set data.val_folder or data.test_folder.", folder)
    listings = {"train": list_classes(train, other_splits=[split for split in (val, test) if split is not None])}
    if val is not None:
        listings["val"] = list_classes(val)
    if test is not None and any(_list_files(folder, Counter()) for folder in _subfolders(test)):
        listings["test"] = list_classes(test)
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
    classes = {folder.name for folder in _subfolders(root)}
    if val is not None and (keys.val_folder or _subfolders(val)):
        folder, override = val, f"data.val_folder={keys.val_folder or val.name}"
    elif test is not None and (keys.test_folder or any(inner.name in classes for inner in _subfolders(test))):
        folder, override = test, f"data.test_folder={keys.test_folder or test.name}"
    else:
        return
    raise ConfigError(
        f"data.root={keys.root} has {folder.name}/ but no train/ with class folders beside it. If that has "
        "another name, set data.train_folder. If the classes lie in data.root itself, set "
        f"data.train_folder=. {override}"
    )


def _refuse_splits_as_classes(root: Path) -> None:
    """Folders that hold folders of the same names are probably splits, such as `training_set/` and `test_set/`."""
    inner_names = {folder.name: {inner.name for inner in _subfolders(folder)} for folder in _subfolders(root)}
    counts = Counter(name for names in inner_names.values() for name in names)
    repeated = sorted(name for name, count in counts.items() if count > 1)
    if len(repeated) < 2:  # splits would share at least two classes
        return
    outer = [name for name, names in inner_names.items() if names.intersection(repeated)]
    first = next((name for name in outer if "train" in name.lower()), outer[0])
    second = next(name for name in outer if name != first)
    message = (
        f"In {root}, {some(outer)} each hold {some(repeated)}. If those are the classes, set "
        f"data.train_folder={first} data.val_folder={second}. If {some(outer)} are, set data.train_folder=."
    )
    if any(_SOUNDS_LIKE_A_SPLIT.search(name.lower()) for name in outer):
        raise ConfigError(message)
    log.warning(message)


def list_classes(parent: Path, other_splits: Collection[Path] = ()) -> Listing:
    """Each folder in `parent` is a class, unless it is one of `other_splits` or holds one."""
    if not parent.is_dir():
        raise ConfigError(f"{parent} is not a folder.")
    listing: Listing = {}
    left_out: Counter[str] = Counter()
    for folder in _subfolders(parent):
        if any(split.resolve().is_relative_to(folder.resolve()) for split in other_splits):
            continue
        if files := _list_files(folder, left_out):
            listing.setdefault(_normalised(folder.name), []).extend(sorted(files, key=_normalised))
        else:
            log.warning("%s has no images, and is not a class.", folder)
    if left_out:
        kinds = some(f"{count} {suffix}" for suffix, count in left_out.most_common())
        log.warning("%s: %d file(s) are left out, as Pillow doesn't read them (%s).", parent, left_out.total(), kinds)

    if loose := [path.name for path in parent.iterdir() if path.is_file() and _is_image(path.name)]:
        if not listing:
            raise ConfigError(f"{parent} has images but no classes. Put them in one folder a class.")
        log.warning("%s: %s belong to no class, and are left out.", parent, some(sorted(loose)))
    if not listing:
        raise ConfigError(f"{parent} has no folders with images. It needs one folder a class.")
    return listing


def _list_files(folder: Path, left_out: Counter[str]) -> list[str]:
    """The images at any depth under `folder`. Other files are counted in `left_out`, by their suffix."""
    files, visited = [], set()
    for place, subfolders, names in os.walk(folder, followlinks=True):
        if os.path.realpath(place) in visited:  # links may form a loop
            subfolders.clear()
            continue
        visited.add(os.path.realpath(place))
        subfolders[:] = filter(_is_content, subfolders)
        for name in filter(_is_content, names):
            if _is_image(name):
                files.append(os.path.join(place, name))
            else:
                left_out[os.path.splitext(name)[1].lower() or "without a suffix"] += 1
    return files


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


def _is_image(name: str) -> bool:
    return _is_content(name) and os.path.splitext(name)[1].lower() in readable_suffixes()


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
        image = _in_8_bits(stored.copy())
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _in_8_bits(image: Image.Image) -> Image.Image:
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
        return f"{path} ({error})"
    return None


def find_unreadable(paths: Sequence[str], threads: int) -> dict[str, str]:
    """The files that don't decode, each with a line that names it and the cause."""
    problems = {}
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(paths), _FILES_AT_ONCE):
            chunk = paths[start : start + _FILES_AT_ONCE]
            for path, problem in zip(chunk, pool.map(_problem_with, chunk), strict=True):
                if problem:
                    problems[path] = problem
    return problems


def only_readable(listing: dict[str, list[str]]) -> dict[str, list[str]]:
    problems = find_unreadable([path for paths in listing.values() for path in paths], torch.get_num_threads())
    for problem in problems.values():
        log.warning("Skipping %s", problem)
    return {name: [path for path in paths if path not in problems] for name, paths in listing.items()}
