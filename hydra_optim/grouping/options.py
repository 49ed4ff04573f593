"""The groupings. Each gives every tensor a rate; exemptions, rules and freezing are common to all."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from hydra_optim.config import checks
from hydra_optim.config.schema import factory
from hydra_optim.config.schemas import grouping as schemas
from hydra_optim.errors import ConfigError
from hydra_optim.grouping import depth
from hydra_optim.grouping.backbone import find_backbone
from hydra_optim.grouping.decide import Rate, Rates, decide
from hydra_optim.grouping.patterns import Selector
from hydra_optim.grouping.tree import NamedTensor

Frozen = set[NamedTensor]
Decided = dict[NamedTensor, Rate]


def _grouping(schema: type[schemas.Grouping]) -> Callable[[Rates], Callable[..., Any]]:
    """Make rates a `_target_`, called as `(model, lr, weight_decay)`. It freezes, and gives torch's groups."""

    def decorate(rates: Rates) -> Callable[..., Any]:
        @factory(schema, "model", "lr", "weight_decay")
        @functools.wraps(rates)
        def target(settings: Any, model: nn.Module, lr: float, weight_decay: float) -> list[dict[str, Any]]:
            try:
                lr, weight_decay = checks.NON_NEGATIVE(lr), checks.NON_NEGATIVE(weight_decay)
            except checks.Invalid as problem:
                raise ConfigError(f"Each of lr={lr} and weight_decay={weight_decay} {problem}") from None
            return decide(settings, rates, model, lr, weight_decay)._carry_out()

        target.rates = rates  # type: ignore[attr-defined]
        return target

    return decorate


def _one_rate(select: Selector, lr: float) -> Decided:
    return dict.fromkeys(select.tree.tensors, Rate(lr, "rate: optimizer.lr"))


@_grouping(schemas.NoGrouping)
def none(s: schemas.NoGrouping, select: Selector, frozen: Frozen, lr: float) -> Decided:
    return _one_rate(select, lr)


@_grouping(schemas.NoDecay)
def no_decay(s: schemas.NoDecay, select: Selector, frozen: Frozen, lr: float) -> Decided:
    return _one_rate(select, lr)


@_grouping(schemas.BackboneHead)
def backbone_head(s: schemas.BackboneHead, select: Selector, frozen: Frozen, lr: float) -> Decided:
    slow = Rate(lr * s.backbone_lr_mult, f"backbone: rate times {s.backbone_lr_mult:g}", "backbone", 1)
    head = Rate(lr, "head: optimizer.lr", "head")
    if s.head_lr is not None:
        head = Rate(s.head_lr, "head: grouping.head_lr", "head")
    backbone = find_backbone(s, select)
    return {tensor: slow if tensor in backbone else head for tensor in select.tree.tensors}


def _by_level(s: schemas.LayerDecay, levels: dict[NamedTensor, depth.Level], lr: float) -> Decided:
    @functools.cache
    def rate(at: depth.Level) -> Rate:
        scale = s.layer_decay**at.drop
        reason = f"level {at.level} of {at.top}" + (f" in {at.trunk}" if at.trunk else "")
        reason += f" (by {at.source})" + (", raised to min_scale" if scale < s.min_scale else "")
        place = "head" if not at.drop else f"level_{at.level}" if at.level else "stem"
        place = f"{at.trunk}.{place}" if at.trunk else place
        return Rate(lr * max(s.min_scale, scale), reason, place, at.drop, at)

    return {tensor: rate(at) for tensor, at in levels.items()}


@_grouping(schemas.LayerDecay)
def layer_decay(s: schemas.LayerDecay, select: Selector, frozen: Frozen, lr: float) -> Decided:
    return _by_level(s, depth.find_levels(s, select, frozen, depth.any_model), lr)


@_grouping(schemas.VitLayerDecay)
def vit_layer_decay(s: schemas.VitLayerDecay, select: Selector, frozen: Frozen, lr: float) -> Decided:
    return _by_level(s, depth.find_levels(s, select, frozen, depth.vit), lr)


@_grouping(schemas.SwinLayerDecay)
def swin_layer_decay(s: schemas.SwinLayerDecay, select: Selector, frozen: Frozen, lr: float) -> Decided:
    return _by_level(s, depth.find_levels(s, select, frozen, depth.swin), lr)
