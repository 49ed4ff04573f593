"""The learning rate that each grouping gives a parameter, before any rule."""

import functools
from dataclasses import dataclass

from hydra_optim.errors import ConfigError
from hydra_optim.grouping.backbone import find_backbone
from hydra_optim.grouping.depth import find_levels
from hydra_optim.grouping.levels import Level
from hydra_optim.grouping.options import BackboneHead, Grouping, LayerDecay
from hydra_optim.grouping.patterns import Selector
from hydra_optim.structure.flow import Flow
from hydra_optim.structure.numbering import STEM_LEVEL
from hydra_optim.structure.tree import NamedParameter


@dataclass
class LearningRate:
    """What an option gives one parameter."""

    lr: float
    reason: str
    place: str = "all"  # names its group
    depth: int = 0  # groups are listed from the head (0) down
    level: Level | None = None


def find_learning_rates(
    settings: Grouping, select: Selector, frozen: set[NamedParameter], lr: float, flow: Flow | None
) -> dict[NamedParameter, LearningRate]:
    if isinstance(settings, LayerDecay):
        at_level = functools.cache(functools.partial(_at_level, settings, lr))
        return {parameter: at_level(level) for parameter, level in find_levels(settings, select, frozen, flow).items()}
    if isinstance(settings, BackboneHead):
        return _backbone_and_head(settings, select, lr)
    return dict.fromkeys(select.tree.parameters, LearningRate(lr, "learning rate: optimizer.lr"))


def _backbone_and_head(settings: BackboneHead, select: Selector, lr: float) -> dict[NamedParameter, LearningRate]:
    factor = settings.backbone_lr_mult
    slow = LearningRate(lr * factor, f"backbone: learning rate times {factor:g}", place="backbone", depth=1)
    head = LearningRate(lr, "head: optimizer.lr", place="head")
    if settings.head_lr is not None:
        head = LearningRate(settings.head_lr, "head: grouping.head_lr", place="head")
    try:
        backbone = find_backbone(settings, select)
    except ConfigError:
        if settings.backbone or slow.lr != head.lr:
            raise
        shared = LearningRate(head.lr, "learning rate: the same for the backbone and the head")
        return dict.fromkeys(select.tree.parameters, shared)  # so no backbone is needed
    return {parameter: slow if parameter in backbone else head for parameter in select.tree.parameters}


def _at_level(settings: LayerDecay, lr: float, level: Level) -> LearningRate:
    place = {STEM_LEVEL: "stem", level.top: "head"}.get(level.level, f"level_{level.level}")
    reason = f"level {level.level} of {level.top}"
    if level.trunk:
        place, reason = f"{level.trunk}.{place}", f"{reason} in {level.trunk}"
    reason += f" (by {level.source})"
    scale = settings.layer_decay**level.depth
    if scale < settings.min_scale:
        scale, reason = settings.min_scale, f"{reason}, raised to min_scale"
    return LearningRate(lr * scale, reason, place, level.depth, level)
