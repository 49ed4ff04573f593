"""Checkpoint files: their names, and reading and writing them. Reading never runs code from the file.

Importing this loads no torch.
"""

import argparse
import itertools
import os
import pickle
import pickletools
import shutil
import zipfile
import zlib
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from hydra_optim import environment, files
from hydra_optim.errors import ConfigError, require_version, some
from hydra_optim.upgrades import checkpoints

FORMAT, VERSION = "hydra_optim", checkpoints.VERSION

LAST, BEST = "last.pt", "best.pt"
FRAMEWORK = "framework_checkpoints"  # a folder, for the checkpoints that a framework writes beside those two
FRAMEWORKS_OWN = "checkpoints"  # a folder, for those that it writes by its user's settings

FROZEN = "run.frozen"  # an entry: for each model, the digests of the weights that `save_frozen=False` has left out

_BLOCK_BYTES = 2**20
_CHECKSUM_BYTES = 8


def delete_checkpoints(folder: Path) -> None:
    """Delete all of a job's checkpoints. last.pt goes last, so that a job that is left with one can still resume."""
    for name in (BEST, LAST):
        (folder / name).unlink(missing_ok=True)
    if (folder / FRAMEWORK).exists():
        own = folder / FRAMEWORKS_OWN  # logs may lie there too
        for path in (*own.glob("*.ckpt"), *own.glob("checkpoint-*"), folder / FRAMEWORK):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()


def write(path: Path, state: dict[str, Any]) -> None:
    import torch

    with files.atomically(path) as file:
        torch.save({"format": FORMAT, "version": VERSION, **state}, file)
        file.seek(-2, os.SEEK_END)  # a zip file ends with the length of its comment, and then the comment
        file.write(_CHECKSUM_BYTES.to_bytes(2, "little"))
        file.flush()
        file.write(_checksum(Path(file.name), file.tell()))


def _checksum(path: Path, length: int) -> bytes:
    """Of the file's first `length` bytes. Summing blocks is several times as fast as checking the zip file's CRCs."""
    import numpy

    crc, block = 0, numpy.empty(_BLOCK_BYTES, numpy.uint8)
    with path.open("rb", buffering=0) as file:
        for start in range(0, length, _BLOCK_BYTES):
            size = file.readinto(block[: length - start].data)
            block[size:] = 0
            crc = zlib.crc32(block.view("<u8").sum().tobytes(), crc)
    return b"%08x" % crc


def is_written_by_a_run(path: Path) -> bool:
    """Whether the file is a checkpoint of ours, by its first words. It may still be damaged further on."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open(archive.infolist()[0]) as pickled:
            words = (value for _, value, _ in pickletools.genops(pickled.read(256)) if isinstance(value, str))
            return list(itertools.islice(words, 2)) == ["format", FORMAT]
    except (FileNotFoundError, IsADirectoryError, zipfile.BadZipFile, IndexError, ValueError):
        return False


def find_damage(path: Path) -> str | None:
    """What is wrong with a file that should be a run's checkpoint, to follow its name in a message."""
    if not path.exists():
        return "is gone"
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.comment == _checksum(path, path.stat().st_size - _CHECKSUM_BYTES):
                return None
            is_whole = archive.testzip() is None  # a file that torch.save wrote again has only its CRCs
    except (zipfile.BadZipFile, EOFError):
        is_whole = False
    if not is_whole:
        return "is damaged"
    return None if is_written_by_a_run(path) else "was overwritten with another kind of file"


def read(path: Path, key: str | None = None, *, is_checked: bool = False) -> dict[str, Any]:
    """Load a checkpoint or a safetensors file, ours or not. Ours come in today's format.

    `key` is the config key that named the file, for messages. `is_checked` says that `find_damage` found none.
    """
    named = f"{key}={path}" if key else str(path)
    if not path.is_file():
        hint = f" Did you mean {path / LAST}?" if (path / LAST).is_file() else ""
        raise ConfigError(f"{named} is not a file.{hint}")
    content = _load(path, named)
    if not isinstance(content, dict):
        raise ConfigError(f"{named} is no checkpoint: it holds a {type(content).__name__}.")
    if not is_ours(content):
        return content
    require_version(named, content.get("version"), VERSION)
    if not is_checked and find_damage(path) == "is damaged":
        raise ConfigError(f"{named} is damaged: its content doesn't match its checksums. Copy it again.")
    return checkpoints.upgrade(content, path.parent)


def is_ours(content: dict[str, Any]) -> bool:
    return isinstance(content.get("format"), str) and content["format"] == FORMAT


def frozen_left_out(checkpoint: dict[str, Any], name: str = "model") -> dict[str, str]:
    """The digests of the weights that the checkpoint's model `name` lacks, by their keys."""
    return checkpoint.get(FROZEN, {}).get(name, {}) if is_ours(checkpoint) else {}


def lack_in_words(left_out: dict[str, str]) -> str:
    """What a checkpoint lacks, to follow its name in a message."""
    return f"was saved with save_frozen=False, and lacks {len(left_out)} frozen weights ({some(left_out, 2)})"


def _load(path: Path, named: str) -> Any:
    import torch

    with torch.serialization.safe_globals(_harmless_types()):
        try:
            if path.suffix.lower() == ".safetensors":
                from safetensors.torch import load_file

                return load_file(path)
            # Ranks share the pages of a mapped file, where each would otherwise hold the whole model and state.
            is_mapped = environment.world_size() > 1 and os.name == "posix" and is_written_by_a_run(path)
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_mapped)
        except Exception as error:  # a damaged file can raise anything
            if refused := refused_classes(path):
                raise ConfigError(
                    f"{named} holds Python objects ({some(refused)}), and loading them could run code. If you trust "
                    "the file, load it yourself and save its tensors alone."
                ) from error
            raise ConfigError(
                f"{named} is no checkpoint that loads safely, or is cut short. Copy or download it again."
            ) from error


def refused_classes(file: Path | IO[bytes]) -> list[str]:
    """The classes and functions in a file that `torch.load(weights_only=True)` refuses."""
    import torch

    with suppress(pickle.UnpicklingError, ValueError, RuntimeError, EOFError, OSError):  # it isn't a whole zip file
        return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))
    return []


class _YacsConfigStandIn:
    """Stands in for the config object in Microsoft's Swin checkpoints, and unpickles as a plain mapping."""

    def __new__(cls) -> Any:
        return OrderedDict()


def _harmless_types() -> list[Any]:
    """The data types that papers save beside their weights: arguments, configs and scores."""
    import numpy

    dtypes = [type(numpy.dtype(name)) for name in ("float32", "float64", "int64")]
    # A NumPy scalar is pickled as a call of this function, which NumPy 2 moved from `core` to `_core`.
    make_scalar = numpy.float64(0).__reduce__()[0]
    scalars = [(make_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    return [argparse.Namespace, (_YacsConfigStandIn, "yacs.config.CfgNode"), numpy.dtype, *dtypes, *scalars]
