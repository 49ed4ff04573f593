"""A classifier: making one of timm's, the input that it takes, and scoring it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import timm
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from hydra_optim.config.option import targets_in
from hydra_optim.errors import ConfigError, suggest
from hydra_optim.train.batches import ImageBatch
from hydra_optim.train.data import PREPROCESSING_KEYS, ModelInput
from hydra_optim.train.devices import sum_over_ranks
from hydra_optim.train.keys import TimmKeys

__getattr__ = targets_in(__name__)


def create_timm_model(keys: TimmKeys, num_classes: int, image_size: int | None = None) -> nn.Module:
    """`checkpoint` is loaded by `make_model`, as it is for every model."""
    name, args = _name_in_timm(keys.name), dict(keys.args)
    if args.setdefault("num_classes", num_classes) != num_classes:
        raise ConfigError(f"model.args.num_classes={args['num_classes']}, but the data has {num_classes}. Remove it.")
    timm_cfg = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    takes_img_size = "img_size" in args or (timm_cfg and timm_cfg.fixed_input_size)
    if image_size and takes_img_size:
        args["img_size"] = image_size
    if keys.pretrained and timm_cfg and not timm_cfg.has_weights:
        raise ConfigError(f"model.pretrained=true, but timm has no weights for {name}. Set it to false.")
    try:
        model = timm.create_model(name, pretrained=keys.pretrained, **args)
    except Exception as error:  # from the constructor, the network or the hub's client
        lines = str(error).strip().splitlines()
        cause = f"{type(error).__name__}: {lines[0] if lines else ''}"
        if keys.pretrained and not isinstance(error, TypeError):
            raise ConfigError(
                f"model.pretrained=true, but the weights of {name} can't be downloaded or loaded ({cause}). Check the "
                "connection, give a file as model.checkpoint, or set model.pretrained=false."
            ) from error
        raise ConfigError(f"timm can't build model.name={name} with model.args={args} ({cause}).") from error
    if size := args.get("img_size"):
        sides = (size, size) if isinstance(size, int) else tuple(size)
        model.pretrained_cfg = {**model.pretrained_cfg, "input_size": (3, *sides), "fixed_input_size": True}
    return model


def _name_in_timm(given: str) -> str:
    if ":" in given:  # hf-hub:owner/name and local-dir:path are case-sensitive, and not in the registry
        return given
    if given.lower().startswith("timm/"):  # the hub's name for one of timm's
        given = given.partition("/")[2]
    if "/" in given:
        raise ConfigError(
            f"model.name={given} is not in timm. For a transformers model, and data of 10 classes, use: model=custom "
            "model._target_=transformers.AutoModelForImageClassification.from_pretrained "
            f"+model.pretrained_model_name_or_path={given} +model.num_labels=10 +model.ignore_mismatched_sizes=true"
        )
    name, _, tag = given.strip().lower().partition(".")
    names = {known.lower(): known for known in timm.list_models()}
    if name not in names:
        raise ConfigError(f"model.name={given} is not in timm. {suggest(name, names)}")
    tagged = {known.lower(): known for known in timm.list_models(f"{names[name]}.*", include_tags=True)}
    if tag and f"{name}.{tag}" not in tagged:
        raise ConfigError(f"model.name={given} has an unknown tag. {suggest(given, tagged)}")
    return tagged[f"{name}.{tag}"] if tag else names[name]


def input_of(model: nn.Module, side: int | None, *, unless_fixed: int | None = None, **resizing: Any) -> ModelInput:
    """The input that a model takes: from its `pretrained_cfg` if it is timm's, and otherwise ImageNet's.

    `side` is `data.image_size`. Without it, a model that takes any size gets images of the side `unless_fixed`.
    """
    timm_cfg: dict[str, Any] = getattr(model, "pretrained_cfg", None) or {}
    if side is None and not timm_cfg.get("fixed_input_size"):
        side = unless_fixed
    height, width = (side, side) if side else timm_cfg.get("input_size", (3, 224, 224))[1:]

    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    takes_grey = bool(convolutions) and convolutions[0].in_channels == 1
    channels = getattr(model, "in_chans", 1 if takes_grey else 3)
    stated = {key: timm_cfg[key] for key in PREPROCESSING_KEYS if timm_cfg.get(key)}
    return ModelInput((height, width), channels, **{**stated, **resizing})


def logits_of(output: Any) -> torch.Tensor:
    """transformers' and torchvision's models may wrap their logits in an output object."""
    return getattr(output, "logits", output)


def check_fit(model: nn.Module, example: torch.Tensor, classes: int) -> None:
    """One forward pass, so that a model that doesn't fit the data fails before the run starts."""
    shape = tuple(example.shape)
    try:
        with torch.no_grad():
            logits = logits_of(model.eval()(example))
    except (RuntimeError, AssertionError, TypeError, ValueError) as error:
        raise ConfigError(f"The model fails on images of shape {shape}: {error} Check data.image_size.") from error
    if not isinstance(logits, torch.Tensor) or logits.shape != (2, classes):
        gave = tuple(logits.shape) if isinstance(logits, torch.Tensor) else f"a {type(logits).__name__}"
        raise ConfigError(
            f"For 2 images of {classes} classes the model gives {gave}. Make it a classifier of that many classes, "
            f"with +model.num_classes={classes} for instance."
        )


@dataclass
class Scores:
    loss: float  # without label smoothing
    accuracy: float

    def named(self, split: str) -> dict[str, float]:
        return {f"{split}_loss": self.loss, f"{split}_accuracy": self.accuracy}


def autocast(precision: str, device: torch.device) -> torch.autocast:
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, dtype, enabled=precision != "fp32")


@torch.no_grad()
def score(
    model: nn.Module, batches: Iterable[ImageBatch], precision: str, device: torch.device, *, over_ranks: bool
) -> Scores:
    """With `over_ranks`, every rank brings its part of the batches. The caller puts `model` in eval mode."""
    dtype = torch.float32 if device.type == "mps" else torch.float64  # MPS has no float64
    sums = torch.zeros(3, dtype=dtype, device=device)  # of the losses, the hits and the samples
    for batch in batches:
        with autocast(precision, device):
            logits = logits_of(model(batch.images)).float()
        losses = cross_entropy(logits, batch.labels, reduction="none")
        hits = logits.argmax(1) == batch.labels
        sums += (torch.stack([losses, hits, batch.weights]).to(sums.dtype) * batch.weights).sum(1)
    if over_ranks:
        sum_over_ranks(sums)
    total_loss, total_hits, count = sums.tolist()
    return Scores(total_loss / count, total_hits / count)
