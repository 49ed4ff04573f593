"""Reading and writing checkpoint files. Reading never runs code from the file."""

import argparse
import pickle
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy
import torch

from hydra_optim import files
from hydra_optim.errors import ConfigError, require_version

FORMAT, VERSION = "hydra_optim", 1


class _YacsConfigStandIn:
    """Stands in for the config object in Microsoft's Swin checkpoints, and unpickles as a plain mapping."""

    def __new__(cls) -> Any:
        return OrderedDict()


def _harmless_types() -> list[Any]:
    """The data types that papers save beside their weights: arguments, configs and scores."""
    dtypes = [type(numpy.dtype(name)) for name in ("float32", "float64", "int64")]
    # A NumPy scalar is pickled as a call of this function, which NumPy 2 moved from `core` to `_core`.
    make_scalar = numpy.float64(0).__reduce__()[0]
    scalars = [(make_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    return [argparse.Namespace, (_YacsConfigStandIn, "yacs.config.CfgNode"), numpy.dtype, *dtypes, *scalars]


def read(path: Path, key: str | None = None) -> dict[str, Any]:
    """Load a checkpoint or a safetensors file, ours or not. `key` is the config key that named it, for messages."""
    named = f"{key}={path}" if key else str(path)
    if not path.is_file():
        hint = f" Did you mean {path / files.LAST}?" if (path / files.LAST).is_file() else ""
        raise ConfigError(f"{named} is not a file.{hint}")
    try:
        content = _load(path)
    except Exception as error:  # a damaged file can raise anything
        if culprit := refused_class(error):
            raise ConfigError(
                f"{named} holds Python objects ({culprit}), and loading them could run code. If you trust "
                "the file, load it yourself and save its tensors alone."
            ) from error
        raise ConfigError(f"{named} is no checkpoint, or is cut short. Copy or download it again.") from error
    if not isinstance(content, dict):
        raise ConfigError(f"{named} is no checkpoint: it holds a {type(content).__name__}.")
    if is_ours(content):
        require_version(named, content.get("version"), VERSION)
    return content


def _load(path: Path) -> Any:
    if path.suffix.lower() == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    with torch.serialization.safe_globals(_harmless_types()):
        return torch.load(path, map_location="cpu", weights_only=True)


def refused_class(error: Exception) -> str | None:
    """The class or function that `torch.load(weights_only=True)` refused, if that is what `error` says."""
    found = re.search(r"GLOBAL (\S+)", str(error))
    return found[1] if found and isinstance(error, pickle.UnpicklingError) else None


def is_ours(content: dict[str, Any]) -> bool:
    return isinstance(content.get("format"), str) and content["format"] == FORMAT


def write(path: Path, state: dict[str, Any]) -> None:
    with files.atomically(path) as file:
        torch.save({"format": FORMAT, "version": VERSION, **state}, file)
