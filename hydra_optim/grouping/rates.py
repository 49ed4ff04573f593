"""The learning rate that each grouping gives a parameter, before any rule."""

import functools
from dataclasses import dataclass

from hydra_optim.errors import ConfigError
from hydra_optim.grouping import depth, options
from hydra_optim.grouping.backbone import find_backbone
from hydra_optim.grouping.depth import Level
from hydra_optim.grouping.patterns import Selector
from hydra_optim.structure.tree import NamedTensor

_NUMBERING = {"layer_decay": depth.any_model, "vit_layer_decay": depth.vit, "swin_layer_decay": depth.swin}


@dataclass
class Rate:
    """What an option says of one tensor."""

    lr: float
    reason: str
    place: str = "all"  # names its group
    order: int = 0  # groups are listed from the head (0) down
    level: Level | None = None


def find_rates(s: options.Grouping, select: Selector, frozen: set[NamedTensor], lr: float) -> dict[NamedTensor, Rate]:
    if isinstance(s, options.LayerDecay):
        return _by_level(s, depth.find_levels(s, select, frozen, _NUMBERING[s.option]), lr)
    if isinstance(s, options.BackboneHead):
        return _backbone_and_head(s, select, lr)
    return dict.fromkeys(select.tree.tensors, Rate(lr, "rate: optimizer.lr"))


def _backbone_and_head(s: options.BackboneHead, select: Selector, lr: float) -> dict[NamedTensor, Rate]:
    slow = Rate(lr * s.backbone_lr_mult, f"backbone: rate times {s.backbone_lr_mult:g}", "backbone", 1)
    head = Rate(lr, "head: optimizer.lr", "head")
    if s.head_lr is not None:
        head = Rate(s.head_lr, "head: grouping.head_lr", "head")
    try:
        backbone = find_backbone(s, select)
    except ConfigError:
        if s.backbone or slow.lr != head.lr:
            raise
        return dict.fromkeys(select.tree.tensors, Rate(lr, "rate: optimizer.lr"))
    return {tensor: slow if tensor in backbone else head for tensor in select.tree.tensors}


def _by_level(s: options.LayerDecay, levels: dict[NamedTensor, depth.Level], lr: float) -> dict[NamedTensor, Rate]:
    @functools.cache
    def rate(at: depth.Level) -> Rate:
        scale = s.layer_decay**at.drop
        reason = f"level {at.level} of {at.top}" + (f" in {at.trunk}" if at.trunk else "")
        reason += f" (by {at.source})" + (", raised to min_scale" if scale < s.min_scale else "")
        place = "head" if not at.drop else f"level_{at.level}" if at.level else "stem"
        place = f"{at.trunk}.{place}" if at.trunk else place
        return Rate(lr * max(s.min_scale, scale), reason, place, at.drop, at)

    return {tensor: rate(at) for tensor, at in levels.items()}
