"""Real architectures, shallow and on the meta device, each with an example of its input."""

import inspect
import re

import peft
import segmentation_models_pytorch as smp
import torch
import torchvision
import transformers
from torch.utils._pytree import tree_map_only

from hydra_optim.structure.tracer import _MetaRunner, _Tracer
from tests.helpers import meta

_DEPTH = re.compile(r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(encoder|decoder)_layers|depth")
_LAYERS = 3
_VARIANTS = {
    "large": {"do_stable_layer_norm": True, "feat_extract_norm": "layer"},
    "bf16": {"dtype": torch.bfloat16},
    "letters": {"vocab_size": 32},
    "shallow": {"backbone_out_indices": [0, 1, 2], "neck_hidden_sizes": [8] * 3, "reassemble_factors": [2, 1, 0.5]},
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
    config = cls.config_class(**_VARIANTS.get(variant, {}))
    if variant != "whole":
        _shallow(config)
    config._attn_implementation = "eager"  # which gives the attentions
    model = meta(cls, config).to(config.dtype)
    makers = {
        "input_ids": _ids,
        "decoder_input_ids": _ids,
        "pixel_values": lambda: _pixels(config),
        "input_values": lambda: torch.zeros((1, 1024, 128) if name.startswith("AST") else (1, 4000)),
        "past_values": lambda: torch.zeros(1, config.context_length, config.num_input_channels),
        "input_features": lambda: _features(config),
    }
    arguments = inspect.signature(model.forward).parameters
    example = {argument: make() for argument, make in makers.items() if argument in arguments}
    return model, example | {"output_hidden_states": True, "output_attentions": True}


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


def _zeros(*shape, dtype=None):
    return torch.zeros(shape, dtype=dtype, device="meta")


def _denoising(latents, text, **more):
    return {"hidden_states": _zeros(*latents), "encoder_hidden_states": _zeros(*text), "timestep": _zeros(1), **more}


_POSITIONS = {"img_ids": _zeros(16, 3), "txt_ids": _zeros(8, 3)}
# For each class, the keys that make it shallow, and its example.
_DIFFUSERS = {
    "FluxTransformer2DModel": (
        {"num_layers": 3, "num_single_layers": 4},
        _denoising((1, 16, 64), (1, 8, 4096), pooled_projections=_zeros(1, 768), **_POSITIONS),
    ),
    "SD3Transformer2DModel": (
        {"num_layers": 3},
        _denoising((1, 16, 8, 8), (1, 8, 4096), pooled_projections=_zeros(1, 2048)),
    ),
    "AuraFlowTransformer2DModel": (
        {"num_mmdit_layers": 2, "num_single_dit_layers": 3},
        _denoising((1, 4, 8, 8), (1, 8, 2048)),
    ),
    "UNet2DConditionModel": (
        {},
        {"sample": _zeros(1, 4, 16, 16), "timestep": _zeros(1), "encoder_hidden_states": _zeros(1, 8, 1280)},
    ),
    "ChromaTransformer2DModel": (
        {"num_layers": 3, "num_single_layers": 4},
        _denoising((1, 16, 64), (1, 8, 4096), **_POSITIONS),
    ),
    "WanTransformer3DModel": ({"num_layers": 3}, _denoising((1, 16, 2, 8, 8), (1, 8, 4096))),
    "SanaTransformer2DModel": ({"num_layers": 3}, _denoising((1, 32, 32, 32), (1, 8, 2304))),
    "LTXVideoTransformer3DModel": (
        {"num_layers": 3},
        _denoising((1, 8, 128), (1, 8, 4096), encoder_attention_mask=None, num_frames=2, height=2, width=2),
    ),
    "PriorTransformer": (
        {"num_layers": 3},
        _denoising((1, 768), (1, 77, 768), proj_embedding=_zeros(1, 768)),
    ),
    "HunyuanDiT2DModel": (
        {"num_layers": 4, "in_channels": 4, "patch_size": 2, "activation_fn": "gelu-approximate", "hidden_size": 1408},
        _denoising(
            (1, 4, 32, 32),
            (1, 77, 1024),
            text_embedding_mask=_zeros(1, 77),
            encoder_hidden_states_t5=_zeros(1, 256, 2048),
            text_embedding_mask_t5=_zeros(1, 256),
            image_meta_size=_zeros(1, 6),
            style=_zeros(1, dtype=torch.long),
        ),
    ),
    "PixArtTransformer2DModel": (
        {"num_layers": 3, "sample_size": 8, "caption_channels": 16},
        _denoising((1, 4, 8, 8), (1, 8, 16)),
    ),
    "MochiTransformer3DModel": (
        {"num_layers": 3, "num_attention_heads": 2, "attention_head_dim": 8, "pooled_projection_dim": 8},
        _denoising((1, 12, 2, 8, 8), (1, 8, 4096), encoder_attention_mask=_zeros(1, 8)),
    ),
    "CogView3PlusTransformer2DModel": (
        {"num_layers": 3},
        _denoising(
            (1, 16, 8, 8), (1, 8, 4096), **dict.fromkeys(["original_size", "target_size", "crop_coords"], _zeros(1, 2))
        ),
    ),
    "LatteTransformer3DModel": (
        {"num_layers": 3, "in_channels": 4, "out_channels": 4, "patch_size": 2, "sample_size": 8, "video_length": 2}
        | {"norm_type": "ada_norm_single", "caption_channels": 16, "cross_attention_dim": 1408},
        _denoising((1, 4, 2, 8, 8), (1, 8, 16)),
    ),
    "OvisImageTransformer2DModel": (
        {"num_layers": 3, "num_single_layers": 4},
        _denoising((1, 16, 64), (1, 8, 2048), **_POSITIONS),
    ),
    "StableAudioDiTModel": (
        {"num_layers": 3},
        _denoising((1, 64, 16), (1, 8, 768), global_hidden_states=_zeros(1, 1, 1536)),
    ),
    "CogView4Transformer2DModel": (
        {"num_layers": 3},
        _denoising(
            (1, 16, 8, 8), (1, 8, 4096), **dict.fromkeys(["original_size", "target_size", "crop_coords"], _zeros(1, 2))
        ),
    ),
    "Lumina2Transformer2DModel": (
        {"num_layers": 3, "hidden_size": 24, "num_attention_heads": 2, "num_kv_heads": 1, "axes_dim_rope": (4, 4, 4)},
        _denoising((1, 16, 8, 8), (1, 8, 1024), encoder_attention_mask=_zeros(1, 8, dtype=torch.bool)),
    ),
    "HunyuanVideoTransformer3DModel": (
        {"num_layers": 2, "num_single_layers": 3, "num_attention_heads": 1, "guidance_embeds": False},
        _denoising(
            (1, 16, 1, 8, 8),
            (1, 8, 4096),
            encoder_attention_mask=_zeros(1, 8, dtype=torch.bool),
            pooled_projections=_zeros(1, 768),
        ),
    ),
    "AllegroTransformer3DModel": ({"num_layers": 3}, _denoising((1, 4, 2, 8, 8), (1, 8, 4096))),
    "QwenImageTransformer2DModel": (
        {"num_layers": 3, "num_attention_heads": 1},
        _denoising((1, 16, 64), (1, 8, 3584), img_shapes=[(1, 4, 4)]),
    ),
    "DiTTransformer2DModel": (
        {"num_layers": 3},
        {"hidden_states": _zeros(1, 4, 32, 32), "timestep": _zeros(1), "class_labels": _zeros(1, dtype=torch.long)},
    ),
    "AutoencoderKL": (
        {"block_out_channels": (32, 64), "layers_per_block": 2}
        | {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2},
        {"sample": _zeros(1, 3, 32, 32)},
    ),
    "CosmosTransformer3DModel": (
        {"num_layers": 3, "num_attention_heads": 1, "concat_padding_mask": False},
        _denoising((1, 16, 1, 8, 8), (1, 8, 1024)),
    ),
    "SkyReelsV2Transformer3DModel": ({"num_layers": 3}, _denoising((1, 16, 2, 8, 8), (1, 8, 4096))),
    "BriaTransformer2DModel": (
        {"num_layers": 2, "num_single_layers": 3, "axes_dims_rope": [16, 56, 56]},
        _denoising((1, 16, 64), (1, 8, 4096), **_POSITIONS),
    ),
    "LuminaNextDiT2DModel": (
        {"num_layers": 3, "num_kv_heads": 8},
        _denoising(
            (1, 4, 8, 8),
            (1, 8, 2048),
            encoder_mask=_zeros(1, 8),
            image_rotary_emb=_zeros(8, 8, 36, dtype=torch.complex64),
            cross_attention_kwargs={},
        ),
    ),
    "AutoencoderTiny": ({}, {"sample": _zeros(1, 3, 32, 32)}),
    "UNet1DModel": (
        {"block_out_channels": (32, 32, 64), "extra_in_channels": 16, "time_embedding_dim": 16},
        {"sample": _zeros(1, 2, 64), "timestep": _zeros(1)},
    ),
    "ControlNetModel": (
        {},
        {"sample": _zeros(1, 4, 16, 16), "timestep": _zeros(1), "encoder_hidden_states": _zeros(1, 8, 1280)}
        | {"controlnet_cond": _zeros(1, 3, 128, 128)},
    ),
}


def from_diffusers(name):
    import diffusers

    keys, example = _DIFFUSERS[name]
    if name.startswith(("Mochi", "Lumina", "HunyuanVideo", "Qwen")):  # these need values, or autocast
        ones = tree_map_only(torch.Tensor, lambda tensor: torch.ones_like(tensor, device="cpu"), example)
        return getattr(diffusers, name)(**keys), ones
    return meta(getattr(diffusers, name), **keys), example


def from_open_clip(name):
    import open_clip

    config = open_clip.get_model_config(name)
    for tower in config.values():
        if isinstance(tower, dict) and isinstance(tower.get("layers", 0), int) and "timm_model_name" not in tower:
            tower["layers"] = _LAYERS
    kind = open_clip.CustomTextCLIP if config.pop("custom_text", False) else open_clip.CLIP
    model = meta(open_clip.CoCa if "multimodal_cfg" in config else kind, **config)
    text = _zeros(1, config["text_cfg"]["context_length"], dtype=torch.long)
    return model, {"image": _zeros(1, 3, 224, 224), "text": text}


_VOLUME = {"spatial_dims": 3, "in_channels": 1}
_MONAI = {
    "UNETR": {**_VOLUME, "out_channels": 2, "img_size": 64},
    "SwinUNETR": {**_VOLUME, "out_channels": 2},
    "SegResNet": _VOLUME,
    "BasicUNet": _VOLUME,
    "DynUNet": {
        **_VOLUME,
        "out_channels": 2,
        "kernel_size": [3] * 5,
        "strides": [1, 2, 2, 2, 2],
        "upsample_kernel_size": [2] * 4,
    },
    "VNet": _VOLUME,
    "HighResNet": _VOLUME,
    "resnet10": {"n_input_channels": 1},
    "EfficientNetBN": {**_VOLUME, "model_name": "efficientnet-b0", "pretrained": False},
    "SEResNet50": {**_VOLUME, "layers": (2, 2, 2, 2)},
    "ViTAutoEnc": {**_VOLUME, "img_size": 64, "patch_size": 16, "num_layers": 3},
    "AttentionUnet": {**_VOLUME, "out_channels": 2, "channels": (4, 8, 16, 32), "strides": (2, 2, 2)},
    "UNet": {**_VOLUME, "out_channels": 2, "channels": (4, 8, 16, 32), "strides": (2, 2, 2), "num_res_units": 2},
    "SegResNetDS": _VOLUME,
    "Regressor": {"in_shape": (1, 64, 64, 64), "out_shape": (1,), "channels": (4, 8, 16, 32), "strides": (2,) * 4},
    "FlexibleUNet": {**_VOLUME, "out_channels": 2, "backbone": "efficientnet-b0"},
    "SEResNext50": {**_VOLUME, "layers": (2, 2, 2, 2)},
    "AHNet": {**_VOLUME, "layers": (2, 2, 2, 2), "psp_block_num": 1},
    "AutoEncoder": {**_VOLUME, "out_channels": 1, "channels": (4, 8, 16), "strides": (2, 2, 2), "num_res_units": 2},
    "BasicUNetPlusPlus": _VOLUME,
    "MedNeXt": {**_VOLUME, "blocks_down": (2, 2), "blocks_up": (2, 2)},
    "RegUNet": {**_VOLUME, "num_channel_initial": 4, "depth": 3},
    "Discriminator": {"in_shape": (1, 64, 64, 64), "channels": (4, 8, 16, 32), "strides": (2,) * 4},
    "SegResNetVAE": {**_VOLUME, "input_image_size": (64, 64, 64)},
    "LocalNet": {**_VOLUME, "num_channel_initial": 4, "extract_levels": (0, 1, 2, 3)},
    "VoxelMorphUNet": {
        **_VOLUME,
        "in_channels": 2,
        "unet_out_channels": 4,
        "channels": (4, 8) * 3,
        "final_conv_channels": (4, 4),
    },
    "MaskedAutoEncoderViT": {
        "in_channels": 1,
        "img_size": 64,
        "patch_size": 16,
        "num_layers": 3,
        "decoder_num_layers": 2,
    },
    "PatchDiscriminator": {**_VOLUME, "channels": 4},
    "VQVAE": {**_VOLUME, "out_channels": 1},
}


def from_monai(name):
    from monai.networks import nets

    with torch.device("cpu" if "Swin" in name else "meta"):  # Swin's constructor needs values
        model = getattr(nets, name)(**_MONAI[name])
    return model.to("meta"), _zeros(1, 2 if "Morph" in name else 1, 64, 64, 64)


def run(model, example):
    if isinstance(example, dict):
        return model(**example)
    return example(model) if callable(example) else model(example)


class _Logging(_MetaRunner):
    known_results = {}  # shared, since a model and its twin need the same shapes

    def __init__(self, log):
        super().__init__()
        self._log, self._results = log, self.known_results

    def run(self, func, args, kwargs, inputs):
        if any(tensor.requires_grad for tensor in inputs):  # constants may come from a cache that twins share
            self._log.append((func, [tensor.shape for tensor in inputs]))
        return super().run(func, args, kwargs, inputs)


def first_pass(model, example, log):
    """Run with gradients, as training does, and note each operation in `log`.

    The tracer's own mode lets real inputs meet a model on the meta device.
    """
    outputs, runner = [], _Logging(log)
    error = _Tracer([], meta=runner).attempt(lambda: outputs.append(run(model.eval(), example)))
    if error:
        raise error
    return outputs[0]


def make(name):
    """`name` is such as `torchvision:resnet18`. Gives the model and its example."""
    library, _, architecture = name.partition(":")
    return globals()[f"from_{library}"](architecture)
