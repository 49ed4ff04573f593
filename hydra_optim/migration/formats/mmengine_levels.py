"""The levels that OpenMMLab's layer decay gives each backbone, as `grouping.layers`: from the stem to the last block.

They are written out, since the projects number by name. On a model with other names, planning stops with an error.
"""

from collections.abc import Mapping
from typing import Any

from hydra_optim.config import checks
from hydra_optim.migration.formats.mmengine_types import class_name
from hydra_optim.migration.section import REQUIRED, Section

Levels = list[list[str]]


def _by_name(*rows: tuple[str, Any]) -> dict[str, Any]:
    return {name: value for names, value in rows for name in names.split()}


_VIT_BLOCKS = _by_name(
    ("s small", 8),
    ("b base deit-t deit-tiny deit-s deit-small deit-b deit-base dinov2-s dinov2-small", 12),
    ("l large", 24),
    ("h huge", 32),
    ("eva-g eva-giant dinov2-g dinov2-giant", 40),
)
_VIT_BLOCKS_BY_CLASS = {
    **dict.fromkeys(("VisionTransformer", "DistilledVisionTransformer", "BEiTViT", "ViTSAM"), _VIT_BLOCKS),
    **dict.fromkeys(("DeiT3", "ViTEVA02"), _VIT_BLOCKS | _by_name(("t ti tiny s small m medium", 12))),
}
_SWIN_DEPTHS = _by_name(("t tiny", [2, 2, 6, 2]), ("s small b base l large", [2, 2, 18, 2]))
_CONVNEXT_DEPTHS = _by_name(
    ("atto femto pico", [2, 2, 6, 2]),
    ("nano", [2, 2, 8, 2]),
    ("tiny", [3, 3, 9, 3]),
    ("small base large xlarge huge", [3, 3, 27, 3]),
)
_BLOCKS_A_LEVEL = 3  # in ConvNeXt's third stage
_MOST_LEVELS = 1000


def of_mmpretrain(backbone: Section) -> Levels:
    """As each backbone's `get_layer_depth`."""
    name = _class_of(backbone, *_VIT_BLOCKS_BY_CLASS, "SwinTransformer", "ConvNeXt")
    if name == "SwinTransformer":
        return _swin(_size(backbone, "depths", _SWIN_DEPTHS, "tiny"))
    if name == "ConvNeXt":
        depths = _size(backbone, "depths", _CONVNEXT_DEPTHS, "tiny")
        return _convnext(backbone, depths, top=12 if depths[2] > 9 else 6)
    return _vit(_size(backbone, "num_layers", _VIT_BLOCKS_BY_CLASS[name], "base"), "cls_token|pos_embed")


def of_mmseg(backbone: Section, settings: Section, *, by_stage: bool) -> Levels:
    """mmdet's constructor is the same, for ConvNeXt alone. `num_layers` is the level below the head's."""
    top = settings.count("num_layers")
    if top > _MOST_LEVELS:
        settings.refuse("num_layers", f"is over the limit, {_MOST_LEVELS}.")
    if _class_of(backbone, "ConvNeXt", *(() if by_stage else ("BEiT", "MAE"))) != "ConvNeXt":
        levels = _vit(backbone.get("num_layers", 12, _check_depth), "cls_token|mask_token|pos_embed")
    elif by_stage:
        levels = [["backbone.downsample_layers"], *([f"backbone.stages.{stage}"] for stage in range(4))]
    else:
        return _convnext(backbone, _size(backbone, "depths", _CONVNEXT_DEPTHS, "tiny"), top)
    return _up_to(top, levels, backbone)


def _class_of(backbone: Section, *names: str) -> str:
    name = class_name(backbone.peek("type"))
    if name not in names:
        backbone.refuse(
            "type",
            f"is numbered by code that isn't imported; only {', '.join(names)} are. Import the rest with the "
            "override (--set) '~optim_wrapper.constructor', and set grouping=layer_decay.",
        )
    return name


def _size(backbone: Section, key: str, by_name: dict[str, Any], default: str) -> Any:
    """`arch` is the name of a size, or a mapping with `key`."""
    if not isinstance(backbone.peek("arch"), Mapping):
        return by_name[backbone.choice("arch", default, *by_name)]
    arch = backbone.section("arch")
    return arch.get(key, REQUIRED, _check_depth if key == "num_layers" else _check_stages)


def _check_depth(value: Any) -> int:
    return int(checks.whole(1, _MOST_LEVELS)(value))


def _check_stages(value: Any) -> list[int]:
    depths = list(checks.several(_check_depth)(value))
    if len(depths) != 4:
        raise checks.Invalid("must have four stages.")
    return depths


def _vit(blocks: int, tokens: str) -> Levels:
    stem = rf"re:^backbone\.(({tokens})$|patch_embed)"
    return [[stem], *([f"backbone.layers.{block}"] for block in range(blocks))]


def _swin(depths: list[int]) -> Levels:
    levels = [["backbone.patch_embed"]]
    for stage, depth in enumerate(depths):
        levels += [[f"backbone.stages.{stage}.blocks.{block}"] for block in range(depth)]
        if stage < len(depths) - 1:
            levels[-1].append(f"backbone.stages.{stage}.downsample")
    return levels


def _convnext(backbone: Section, depths: list[int], top: int) -> Levels:
    levels = [
        ["backbone.downsample_layers.0"],
        ["backbone.stages.0"],
        ["backbone.downsample_layers.1", "backbone.stages.1"],
    ]
    blocks = [f"backbone.stages.2.{block}" for block in range(depths[2])]
    levels += [blocks[first : first + _BLOCKS_A_LEVEL] for first in range(0, len(blocks), _BLOCKS_A_LEVEL)]
    levels[3].append("backbone.downsample_layers.2")
    levels = _up_to(top, levels, backbone)
    levels[top] += ["backbone.downsample_layers.3", "backbone.stages.3"]
    return levels


def _up_to(top: int, levels: Levels, backbone: Section) -> Levels:
    """With empty levels, so that the last is `top`."""
    if len(levels) > top + 1:
        backbone.refuse(
            "type",
            f"has blocks up to level {len(levels) - 1}, and paramwise_cfg.num_layers counts only {top}. The project "
            "trains those as fast as the head or faster, which layer decay can't. Raise num_layers.",
        )
    return levels + [[] for _ in range(top + 1 - len(levels))]
