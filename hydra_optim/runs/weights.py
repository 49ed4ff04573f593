"""A model's weights, from a run's checkpoint, whoever's loop wrote it. Reading them runs no code from a file."""

import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from hydra_optim import checkpoint_files
from hydra_optim.errors import ConfigError, some, suggest
from hydra_optim.modules import plain_name, unwrapped
from hydra_optim.optimizers.groups import UNNAMED
from hydra_optim.optimizers.state import AVERAGE, SHARED_PREFIX, pop_shared_average
from hydra_optim.runs import frozen
from hydra_optim.runs.checkpointer import WRITTEN
from hydra_optim.runs.kept import load_module

Weights = dict[str, Tensor]

_MODEL = "model"
# In a folder of transformers' Trainer, the first of these that is there holds the model.
_TRAINER_FILES = ("adapter_model.safetensors", "adapter_model.bin", "model.safetensors", "pytorch_model.bin")
_TENSOR_MAKERS = {
    "collections.OrderedDict",
    "torch.Size",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_tensor_v2",
    "torch._utils._rebuild_tensor_v3",
}


def checkpoint_with_model(path: Path) -> Path:
    """`path`, which is a last.pt or a best.pt; or, after `run.fit`, the framework's own checkpoint that it names."""
    if not (path.parent / checkpoint_files.FRAMEWORK).exists():
        return path
    return _frameworks_checkpoint(path, _read_ours(path)) or path


def read_weights(path: Path, name: str = _MODEL) -> Weights:
    """The state dict of the model `name` in a last.pt or a best.pt. Where the run kept an average, it is that."""
    checkpoint = _read_ours(path)
    if left_out := checkpoint_files.frozen_left_out(checkpoint, name):
        raise ConfigError(
            f"{path} {checkpoint_files.lack_in_words(left_out)}. Make the model with the weights that the run started "
            f"from, and call hydra_optim.load_trained_weights(model, {str(path)!r})."
        )
    return _stored_weights(checkpoint, name, path)


def load_trained_weights(model: nn.Module, path: str | os.PathLike[str], name: str = _MODEL) -> None:
    """Load a run's weights into `model`, or their average where the run kept one.

    This also reads a checkpoint from `save_frozen=False`. Then `model` must have the frozen weights that the run
    started from. Otherwise it raises `ConfigError`, and changes nothing.

    Args:
        model: The model, wrapped or not.
        path: A run's `best.pt` or `last.pt`.
        name: Which of the checkpoint's models to load.
    """
    path, model = Path(path).expanduser(), unwrapped(model)
    checkpoint = _read_ours(path)
    left_out = checkpoint_files.frozen_left_out(checkpoint, name)
    if others := frozen.other_than(left_out, model.state_dict()):
        raise ConfigError(
            f"{path} {checkpoint_files.lack_in_words(left_out)}. {frozen.differ_in_words(others)} It needs those "
            "that the run started from, in the same dtype."
        )
    load_module(name, model, _stored_weights(checkpoint, name, path), left_out)


def _stored_weights(checkpoint: dict[str, Any], name: str, path: Path) -> Weights:
    written = _frameworks_checkpoint(path, checkpoint)
    if written is None or (name != _MODEL and name in checkpoint):
        return _kept_weights(checkpoint, name, path)
    if written.is_dir():
        return _trainers_weights(written, name)
    if name != _MODEL:
        raise ConfigError(f"{path} has no {name!r}. Leave the name out, for the LightningModule's weights.")
    return _lightnings_weights(written)


def _read_ours(path: Path) -> dict[str, Any]:
    checkpoint = checkpoint_files.read(path)
    if not checkpoint_files.is_ours(checkpoint):
        raise ConfigError(f"{path} is a file of the app's own, and no checkpoint of a run. Load it as the app does.")
    return checkpoint


def _frameworks_checkpoint(path: Path, checkpoint: dict[str, Any]) -> Path | None:
    if WRITTEN not in checkpoint:
        return None
    written = Path(path.parent, checkpoint_files.FRAMEWORK, checkpoint[WRITTEN])
    if not written.exists():
        raise ConfigError(f"{written} is gone, and it held the weights of {path.name}. Put it back.")
    return written


def _kept_weights(checkpoint: dict[str, Any], name: str, path: Path) -> Weights:
    models = {key: state for key, state in checkpoint.items() if _is_a_models(key, state)}
    if name not in models:
        raise ConfigError(f"{path} has no model named {name!r}. {suggest(name, models)}")
    if f"averaged_{name}" in models:  # as the image trainer attaches it, perhaps without the frozen weights
        models[name].update(models[f"averaged_{name}"])
        return models[name]
    for optimizer in checkpoint:
        if not (average := _average_in(checkpoint, optimizer)):
            continue
        places = [(key, prefix) for key in models for prefix in _prefixes_that_fit(average, models[key])]
        built_together = (optimizer.replace("optimizer", _MODEL), "")
        if built_together in places:
            places = [built_together]
        if places and name not in dict(places):
            continue
        if len(places) != 1:
            raise ConfigError(
                f"In {path}, {optimizer} has a weight average, but its parameters' names don't tell of which model. "
                f"The weights that were being trained are torch.load(path)[{name!r}]."
            )
        _put_in(models[name], {places[0][1] + key: value for key, value in average.items()})
    return models[name]


def _is_a_models(key: str, state: Any) -> bool:
    """Whether an entry of a checkpoint is the state dict of a module: torch gives those a `_metadata`."""
    if not isinstance(state, dict) or key == "random" or key.startswith("run."):
        return False
    return hasattr(state, "_metadata") or any(isinstance(value, Tensor) for value in state.values())


def _average_in(checkpoint: dict[str, Any], optimizer: str) -> Weights:
    """By name, the averaged parameters and running statistics, if the entry `optimizer` is an optimizer's state."""
    saved = checkpoint[optimizer]
    if not isinstance(saved, dict) or not {"param_groups", "state"} <= saved.keys():
        return {}
    states = {
        plain_name(name): saved["state"].get(number, {})
        for group in saved["param_groups"]
        for number, name in zip(group["params"], group.get("param_names", ()), strict=False)
    }
    unnamed = {name for name in states if name.startswith(UNNAMED)}  # from `add_param_group`
    in_no_model = [name for name in checkpoint.get("run.parameters", ()) if name.startswith(f"{optimizer}.")]
    average = {}
    for name, state in states.items():
        if AVERAGE in state and not (name in unnamed and len(unnamed) == len(in_no_model)):
            average[name] = state[AVERAGE]
        average |= {key.removeprefix(SHARED_PREFIX): value for key, value in pop_shared_average(state).items()}
    average.pop("updates", None)
    return average


def _prefixes_that_fit(average: Weights, model: Weights) -> Iterator[str]:
    """Where in `model` the optimizer's module may be. It is at "" unless the optimizer was built for a part."""
    shapes = {plain_name(key): getattr(value, "shape", None) for key, value in model.items()}
    first = next(iter(average))
    for prefix in [key.removesuffix(first) for key in shapes if f".{key}".endswith(f".{first}")]:
        if all(shapes.get(prefix + name) == value.shape for name, value in average.items()):
            yield prefix


def _put_in(model: Weights, average: Weights) -> None:
    """A tied weight has several keys, of which the optimizer knows one. The others have the same values."""
    tensors = {key: value for key, value in model.items() if isinstance(value, Tensor)}
    trained = {key: value for key, value in tensors.items() if plain_name(key) in average}
    for key, value in tensors.items():
        twins = (other for other, known in trained.items() if known.dtype == value.dtype and known.equal(value))
        if source := key if key in trained else next(twins, None):
            model[key] = average[plain_name(source)].to(value.dtype)


def _trainers_weights(folder: Path, name: str) -> Weights:
    adapters = {path.parent.name: path.parent for path in folder.glob("*/adapter_config.json")}  # those with a name
    if name in adapters:
        folder = adapters[name]
    elif name != _MODEL:
        raise ConfigError(f"{folder} has no model or adapter named {name!r}. {suggest(name, [_MODEL, *adapters])}")
    elif len(adapters) == 1 and not (folder / "adapter_config.json").exists():
        (folder,) = adapters.values()

    is_whole_model = (folder / "config.json").exists() and not (folder / "adapter_config.json").exists()
    if is_whole_model and (weights := _as_transformers_loads_them(folder)):
        return weights
    for pattern in (*_TRAINER_FILES, "model-*-of-*.safetensors"):
        if paths := sorted(folder.glob(pattern)):
            return {key: value for path in paths for key, value in checkpoint_files.read(path).items()}
    if adapters:
        raise ConfigError(f"{folder} has the adapters {some(adapters)}. Give the name of one.")
    raise ConfigError(
        f"{folder} has no whole model, as after a sharded save by DeepSpeed or FSDP. Join its shards with their tools."
    )


def _as_transformers_loads_them(folder: Path) -> Weights | None:
    """Its files leave tied weights out, and may use older names than the model. None for a class of the app's own."""
    import transformers

    config, _ = transformers.PretrainedConfig.get_config_dict(folder)
    kind = getattr(transformers, next(iter(config.get("architectures") or ()), ""), None)
    if kind is None:
        return None
    with torch.random.fork_rng(devices=()):
        model, found = kind.from_pretrained(folder, dtype="auto", output_loading_info=True)
    return None if found["missing_keys"] or found["unexpected_keys"] else model.state_dict()


def _lightnings_weights(path: Path) -> Weights:
    tensors_only = SimpleNamespace(__name__=__name__, Unpickler=_TensorUnpickler)
    try:
        weights = torch.load(path, "cpu", tensors_only, weights_only=False, mmap=True)["state_dict"]
    except Exception as error:  # a damaged file can raise anything
        raise ConfigError(f"{path} is damaged, or no checkpoint of Lightning's. Copy it again.") from error
    if objects := [key for key, value in weights.items() if isinstance(value, _Skipped)]:
        raise ConfigError(
            f"In {path}, {some(objects)} are Python objects, and loading them could run code. If you trust the file, "
            "use your module's load_from_checkpoint."
        )
    weights.update({key: value.clone() for key, value in weights.items() if isinstance(value, Tensor)})  # off the file
    return weights


class _Skipped:
    """Takes the place of every other class and function in a pickle, such as those of a module's `hparams`."""

    def __init__(self, *_: Any, **__: Any):
        pass

    def _ignore(self, *_: Any) -> "_Skipped":
        return self

    __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore


class _TensorUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        return super().find_class(module, name) if is_dtype or f"{module}.{name}" in _TENSOR_MAKERS else _Skipped
