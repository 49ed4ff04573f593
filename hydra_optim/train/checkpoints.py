"""Reading and writing checkpoint files. Reading never runs code from the file."""

import argparse
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy
import torch

from hydra_optim.errors import ConfigError, require_version, some
from hydra_optim.records import atomically

FORMAT, VERSION = "hydra_optim", 1
LAST, BEST = "last.pt", "best.pt"


class _Settings:
    """Stands in for the config object in Microsoft's Swin checkpoints, and unpickles as a plain mapping."""

    def __new__(cls) -> Any:
        return OrderedDict()


def _harmless() -> list[Any]:
    """The data types that papers save beside their weights: arguments, configs and scores."""
    scalar = numpy.float64(0).__reduce__()[0]
    types = [type(numpy.dtype(name)) for name in ("float32", "float64", "int64")]
    scalars = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    return [argparse.Namespace, (_Settings, "yacs.config.CfgNode"), numpy.dtype, *types, *scalars]


def read(path: Path, key: str) -> dict[str, Any]:
    """Any file of weights. `key` is the config key that named it."""
    if not path.is_file():
        hint = f" Did you mean {path / LAST}?" if (path / LAST).is_file() else ""
        raise ConfigError(f"{key}={path} is not a file.{hint}")
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            content = load_file(path)
        else:
            with torch.serialization.safe_globals(_harmless()):
                content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can raise anything
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            culprit = str(error).split("GLOBAL ")[1].split()[0]
            raise ConfigError(
                f"{key}={path} holds Python objects ({culprit}), and loading them could run code. If you trust "
                "the file, load it yourself and save its tensors alone."
            ) from error
        raise ConfigError(f"{key}={path} is no checkpoint, or is cut short. Copy or download it again.") from error
    if not isinstance(content, dict):
        raise ConfigError(f"{key}={path} is no checkpoint: it holds a {type(content).__name__}.")
    if is_ours(content):
        require_version(f"{key}={path}", content.get("version"), VERSION)
    return content


def is_ours(content: dict[str, Any]) -> bool:
    return isinstance(content.get("format"), str) and content["format"] == FORMAT


def read_run(path: Path) -> dict[str, Any]:
    """One of our own checkpoints, to resume from."""
    content = read(path, "train.resume")
    if not is_ours(content):
        raise ConfigError(
            f"train.resume={path} is no checkpoint of this trainer: it holds {some(content)}. To start from "
            f"its weights, use model.checkpoint={path}."
        )
    return content


def write(path: Path, state: dict[str, Any]) -> None:
    with atomically(path) as file:
        torch.save({"format": FORMAT, "version": VERSION, **state}, file)
