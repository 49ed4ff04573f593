"""Real architectures, shallow and on the meta device, each with an example of its input."""

import inspect
import re

import peft
import segmentation_models_pytorch as smp
import torch
import torchvision
import transformers

from hydra_optim.structure.tracer import _MetaRunner, _Tracer
from tests.helpers import meta

_DEPTH = re.compile(r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(encoder|decoder)_layers|depth")
_LAYERS = 3
_VARIANTS = {
    "large": {"do_stable_layer_norm": True, "feat_extract_norm": "layer"},
    "v3": {"relative_attention": True, "norm_rel_ebd": "layer_norm", "pos_att_type": ["p2c", "c2p"]},
}


def _shallow(config):
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            _shallow(value)
        elif _DEPTH.fullmatch(name) and isinstance(value, int) and value > _LAYERS:
            setattr(config, name, _LAYERS)
    return config


def _ids(length=8):
    return torch.full((1, length), 5)


def _pixels(config):
    vision = getattr(config, "vision_config", config)
    size = getattr(vision, "image_size", None) or 224
    height, width = (size, size) if isinstance(size, int) else size
    frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
    return torch.zeros(1, *frames, getattr(vision, "num_channels", 3), height, width, device="meta")


def _features(config):
    if hasattr(config, "num_mel_bins"):
        return torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions)
    return torch.zeros(1, 32, getattr(config, "input_feat_per_channel", 160))


def from_transformers(name):
    name, _, variant = name.partition("/")
    cls = getattr(transformers, name)
    config = _shallow(cls.config_class(**_VARIANTS.get(variant, {})))
    model = meta(cls, config)
    makers = {
        "input_ids": _ids,
        "decoder_input_ids": _ids,
        "pixel_values": lambda: _pixels(config),
        "input_values": lambda: torch.zeros(1, 4000),
        "input_features": lambda: _features(config),
    }
    arguments = inspect.signature(model.forward).parameters
    return model, {argument: make() for argument, make in makers.items() if argument in arguments}


def from_torchvision(name):
    keys = {"weights_backbone": None} if re.match("deeplab|fcn|lraspp|.*rcnn|ssd|retina|fcos", name) else {}
    if name in ("googlenet", "inception_v3"):
        keys = {"init_weights": False}
    make = torchvision.models.get_model
    model = make(name).to("meta") if "regnet" in name else meta(make, name, **keys)
    if "video" in type(model).__module__:
        return model, torch.zeros(1, 3, 16, 224, 224, device="meta")
    if "detection" in type(model).__module__:  # its boxes need values, so the example stops short of them
        return model, _detect
    return model, torch.zeros(1, 3, *[299 if name == "inception_v3" else 224] * 2, device="meta")


def _detect(model):
    features = list(model.backbone(torch.zeros(1, 3, 320, 320)).values())
    if not hasattr(model, "rpn"):
        return model.head(features)
    model.rpn.head(features)
    return model.roi_heads.box_predictor(model.roi_heads.box_head(features[0][..., :7, :7]))


def from_smp(name):
    decoder, encoder = name.split("/")
    with torch.device("cpu" if "mit" in encoder else "meta"):
        model = getattr(smp, decoder)(encoder, encoder_weights=None)
    return model.to("meta"), torch.zeros(1, 3, 256, 256, device="meta")


def from_peft(name):
    method, base = name.split("/")
    model, example = from_transformers(base)
    configs = {
        "lora": lambda: peft.LoraConfig(target_modules="all-linear"),
        "ia3": lambda: peft.IA3Config(),
    }
    return meta(peft.get_peft_model, model, configs[method]()), example


def run(model, example):
    if isinstance(example, dict):
        return model(**example)
    return example(model) if callable(example) else model(example)


def first_pass(model, example):
    """Run with gradients, as training does. The tracer's own mode lets real inputs meet a model on the meta device."""
    outputs = []
    error = _Tracer([], meta=_MetaRunner()).attempt(lambda: outputs.append(run(model.eval(), example)))
    if error:
        raise error
    return outputs[0]


def make(name):
    """`name` is such as `torchvision:resnet18`. Gives the model and its example."""
    library, _, architecture = name.partition(":")
    return globals()[f"from_{library}"](architecture)
