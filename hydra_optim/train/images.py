"""Finding and reading a user's images, as they really come."""

import logging
import os
import unicodedata
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image, ImageOps

from hydra_optim.errors import ConfigError, RunError, some

log = logging.getLogger(__name__)

MAX_PIXELS = 150_000_000

_EXTENSIONS = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".ppm",
    ".pgm",
}
_EXTENSIONS |= {
    ".heic",
    ".heif",
}  # Pillow needs a plugin for these: better named as unreadable than passed over
_SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}

Listing = dict[str, list[str]]  # each class's files


def _name(path: Path | str) -> str:
    """macOS spells accents with combining marks, and other systems don't."""
    return unicodedata.normalize("NFC", str(path))


def _counts(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "__pycache__", "@eaDir")


def _folders(parent: Path) -> list[Path]:
    return sorted((path for path in parent.iterdir() if path.is_dir() and _counts(path.name)), key=_name)


def _is_image(name: str) -> bool:
    return _counts(name) and os.path.splitext(name)[1].lower() in _EXTENSIONS


def _list(parent: Path) -> Listing:
    listing: Listing = {}
    for folder in _folders(parent):
        files, seen = [], set()
        for place, inner, names in os.walk(folder, followlinks=True):
            real = os.path.realpath(place)
            inner[:] = [] if real in seen else filter(_counts, inner)
            files += [] if real in seen else [os.path.join(place, name) for name in names if _is_image(name)]
            seen.add(real)
        if files:
            listing.setdefault(_name(folder.name), []).extend(sorted(files, key=_name))
        else:
            log.warning("%s has no images, and is not a class.", folder)
    if loose := [path.name for path in parent.iterdir() if path.is_file() and _is_image(path.name)]:
        if not listing:
            raise ConfigError(f"{parent} has images but no classes. Put them in one folder a class.")
        log.warning("%s: %s belong to no class, and are left out.", parent, some(sorted(loose)))
    if not listing:
        raise ConfigError(f"{parent} has no folders with images. data.root needs one folder a class.")
    return listing


def list_images(root: str) -> tuple[Listing, Listing | None]:
    """The training files, and the validation files if the folder has a split of its own."""
    top = Path(root).expanduser()
    if not top.is_dir():
        raise ConfigError(f"data.root={root} is not a folder (looked for {top.absolute()}).")
    folders = _folders(top)
    found = {split: [f for f in folders if f.name.lower() in names] for split, names in _SPLITS.items()}
    for matches in found.values():
        if len(matches) > 1:
            raise ConfigError(f"data.root={root} has both {matches[0].name} and {matches[1].name}. Keep one.")
    # A class may be called "train", too. A split has folders in it.
    train, val = ([folder for folder in found[split] if _folders(folder)] for split in ("train", "val"))
    if not train:
        if val:
            raise ConfigError(f"data.root={root} has {val[0].name}/ but no train/ with class folders beside it.")
        return _list(top), None
    return _list(train[0]), _list(found["val"][0]) if found["val"] else None


def _open(path: str) -> Image.Image:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # the limit here is the one below
        image = Image.open(path)
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise ValueError(f"{image.width} x {image.height} is over the limit of {MAX_PIXELS:,} pixels")
    return image


def read(path: str, mode: str) -> Image.Image:
    """The image upright, in `mode`, with what is transparent shown on white."""
    try:
        with _open(path) as stored:
            image = ImageOps.exif_transpose(stored)
    except Exception as error:  # Pillow's decoders raise all kinds
        raise RunError(f"{path} can't be read ({error}). data.verify=true finds such files at the start.") from error
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def _problem(path: str) -> str | None:
    try:
        with _open(path) as image:
            image.draft(None, (32, 32))  # a JPEG is read to its end, at an eighth of its size
            image.load()
    except Exception as error:
        return f"{path} ({error})"
    return None


def readable(listing: Listing, skip: bool, threads: int) -> Listing:
    """`listing` without the files that don't decode, which are an error unless they may be skipped."""
    kept: Listing = {}
    problems = []
    with ThreadPoolExecutor(threads) as pool:
        for name, files in listing.items():
            kept[name] = []
            for start in range(0, len(files), 1024):
                batch = files[start : start + 1024]
                for path, problem in zip(batch, pool.map(_problem, batch), strict=True):
                    problems += [problem] if problem else []
                    kept[name] += [] if problem else [path]
    if problems and not skip:
        raise ConfigError(
            f"{len(problems)} image(s) can't be read: {some(problems, 3)}. Mend or remove them, or set "
            "data.skip_unreadable=true."
        )
    for problem in problems:
        log.warning("Skipping %s", problem)
    return kept
