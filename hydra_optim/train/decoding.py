"""Reading one image file. Verification and training both go through `_decode`, so they agree."""

import functools
import logging
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from PIL import ExifTags, Image, ImageFile, ImageOps

from hydra_optim.errors import RunError

log = logging.getLogger(__name__)

MAX_PIXELS = 150_000_000

_NEED_A_PLUGIN = {".heic", ".heif", ".avif"}  # listed even without one, to be reported and not skipped
_NOT_DECODED = ("EPS", "MPEG")  # Pillow would start Ghostscript for one, and only identifies the other
_FILES_AT_ONCE = 1024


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
