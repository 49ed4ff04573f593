"""Making the model that a config names."""

from dataclasses import replace
from typing import Any

import timm
import torch
from torch import nn

from hydra_optim.config.node import Node
from hydra_optim.config.option import targets_in
from hydra_optim.errors import ConfigError, suggest
from hydra_optim.train.data import Dataset, Input
from hydra_optim.train.options import Data, Digits, TimmModel
from hydra_optim.train.weights import load_weights

__getattr__ = targets_in(__name__)

_DIGIT_SIZE = 32  # the side that the 8 x 8 digits are resized to, unless the model or `data.image_size` fixes one


def create_timm_model(settings: TimmModel, num_classes: int, image_size: int | None = None) -> nn.Module:
    """`checkpoint` is loaded by `make_model`, as it is for every model."""
    name, args = _name_in_timm(settings.name), dict(settings.args)
    if args.setdefault("num_classes", num_classes) != num_classes:
        raise ConfigError(f"model.args.num_classes={args['num_classes']}, but the data has {num_classes}. Remove it.")
    timm_cfg = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    takes_img_size = "img_size" in args or (timm_cfg and timm_cfg.fixed_input_size)
    if image_size and takes_img_size:
        args["img_size"] = image_size
    pretrained = settings.pretrained and not settings.checkpoint
    if pretrained and timm_cfg and not timm_cfg.has_weights:
        raise ConfigError(f"model.pretrained=true, but timm has no weights for {name}. Set it to false.")
    try:
        model = timm.create_model(name, pretrained=pretrained, **args)
    except Exception as error:  # from the constructor, the network or the hub's client
        lines = str(error).strip().splitlines()
        cause = f"{type(error).__name__}: {lines[0] if lines else ''}"
        if pretrained and not isinstance(error, TypeError):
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


def make_model(node: Node, data: Data, classes: list[str], *, weights: bool = True) -> nn.Module:
    """Without `weights`, nothing is downloaded or read: they aren't needed, or come from elsewhere."""
    if node.settings is not None:
        settings = node.settings if weights else replace(node.settings, pretrained=False)
        model = create_timm_model(settings, len(classes), data.image_size)
    else:
        own = node.without("checkpoint")
        if "num_classes" in own.parameters:
            own.config.setdefault("num_classes", len(classes))
        model = own.instantiate(partial=False)
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model._target_={node.config['_target_']} gave a {type(model).__name__}, not a module.")
    if weights and node.keys.get("checkpoint"):
        load_weights(model, str(node.keys["checkpoint"]), classes)
    return model


def input_of(model: nn.Module, data: Data) -> Input:
    """The input that a model takes: from its `pretrained_cfg` if it is timm's, and otherwise ImageNet's."""
    timm_cfg: dict[str, Any] = getattr(model, "pretrained_cfg", None) or {}
    height, width = timm_cfg.get("input_size", (3, 224, 224))[1:]
    if data.image_size:
        height = width = data.image_size
    elif isinstance(data, Digits) and not timm_cfg.get("fixed_input_size"):
        height = width = _DIGIT_SIZE

    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    takes_grey = bool(convolutions) and convolutions[0].in_channels == 1
    channels = getattr(model, "in_chans", 1 if takes_grey else 3)
    given = {
        key: timm_cfg[key] for key in ("mean", "std", "interpolation", "crop_pct", "crop_mode") if timm_cfg.get(key)
    }
    if isinstance(data, Digits):  # they are only resized
        given.update(interpolation="bilinear", crop_pct=1.0)
    return Input((height, width), channels, **given)


def example_images(data: Dataset, model_input: Input) -> torch.Tensor:
    """Two images as the model will get them."""
    image, _ = data.reader(model_input, False)(data.val[0])
    return torch.stack([image, image])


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
