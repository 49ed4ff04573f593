"""The options of the config group `grouping`. Importing this loads no torch."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from hydra_optim.config import checks
from hydra_optim.config.option import TargetOption, key, options_in, targets_in
from hydra_optim.errors import ConfigError
from hydra_optim.grouping.keys import GroupingKeys, Rule

if TYPE_CHECKING:
    from hydra_optim.grouping.plan import Plan
    from hydra_optim.grouping.scalings import LrScaling

option = options_in("grouping", __name__)
__getattr__ = targets_in(__name__)


@dataclass
class Grouping(GroupingKeys):
    has_levels: ClassVar[bool] = False

    def check(self, where: str) -> None:
        if self.unfreeze_every is not None and not self.has_levels:
            raise ConfigError(
                f"{where}.unfreeze_every needs levels, and grouping={self.option} has none. Use grouping=layer_decay; "
                f"with {where}.layer_decay=1, all levels keep one learning rate."
            )

    def with_lr_times(self, factor: float) -> "Grouping":
        rules = {name: rule.with_lr_times(factor) for name, rule in self.rules.items()}
        return replace(super().with_lr_times(factor), rules=rules)

    def scalings(self) -> list["LrScaling"]:
        """What sets each parameter's learning rate, before the rules."""
        from hydra_optim.grouping.scalings import UniformScaling

        return [UniformScaling()]

    def plan(self, model: Any, lr: float, weight_decay: float, example_inputs: Any = None) -> "Plan":
        from hydra_optim.grouping.planner import make_plan

        return make_plan(self, self.scalings(), model, lr, weight_decay, example_inputs)

    def build(self, model: Any, lr: float, weight_decay: float) -> list[dict[str, Any]]:
        """Freeze what the config freezes, and give torch's parameter groups."""
        from hydra_optim.grouping.groups import apply_plan

        lr = checks.checked("lr", lr, checks.NON_NEGATIVE)
        weight_decay = checks.checked("weight_decay", weight_decay, checks.NON_NEGATIVE)
        plan = self.plan(model, lr, weight_decay)
        if plan.has_stages or plan.freeze_norm_stats:
            raise ConfigError(
                "A grouping alone gives only parameter groups, so it can't carry out start, stop, warmup, "
                "unfreeze_every or freeze_norm_stats. Use hydra_optim.build(cfg, model), or leave those keys out."
            )
        return apply_plan(plan, model)


@option("none", exempt_1d=False, exempt_hinted=False)
class NoGrouping(Grouping):
    """One group, with no exemptions."""


@option("no_decay")
class NoDecay(Grouping):
    """One learning rate, with the exemptions from weight decay."""


@option("layer_decay")
class LayerDecay(Grouping):
    """The exemptions, and layer-wise decay for any model."""

    has_levels: ClassVar[bool] = True

    layer_decay: float = key(0.75, checks.DECAY, "Each level's learning rate over that of the level above.")
    min_scale: float = key(0.0, checks.UNIT, "The lowest share of `optimizer.lr` that a level gets.")
    backbone: Any = key(None, checks.PATTERNS, "Patterns of the trunks to number; the rest is head.")
    layers: Any = key(
        None,
        checks.several(checks.PATTERNS),
        "One pattern (or list) a level, from stem to last block; the rest is head.",
    )

    def check(self, where: str) -> None:
        super().check(where)
        if self.layers and self.backbone:
            raise ConfigError(f"{where}.layers and {where}.backbone are both set. Keep one of them.")
        if len(self.layers) == 1:
            raise ConfigError(f"{where}.layers={self.layers[0]} needs a stem and at least one block.")

    def scalings(self) -> list["LrScaling"]:
        from hydra_optim.grouping.depth import LevelSource
        from hydra_optim.grouping.scalings import DepthScaling

        source = LevelSource(self.option, self.backbone, self.layers)
        return [DepthScaling(source, self.layer_decay, self.min_scale, self.verify)]


@option("vit_layer_decay")
class VitLayerDecay(LayerDecay):
    """Layer-wise decay for ViTs, numbered as BEiT, MAE and ViTDet do."""


@option("swin_layer_decay")
class SwinLayerDecay(LayerDecay):
    """Layer-wise decay for Swins, numbered as SimMIM does."""


@option("backbone_head")
class BackboneHead(Grouping):
    """The exemptions, and separate learning rates for backbone and head."""

    backbone: Any = key(
        None,
        checks.PATTERNS,
        "Patterns. Null: the module called `backbone` or `encoder`, or a timm model but its classifier.",
    )
    backbone_lr_mult: float = key(0.1, checks.NON_NEGATIVE, "The backbone's learning rate over `optimizer.lr`.")
    head_lr: float | None = key(
        None, checks.optional(checks.NON_NEGATIVE), "The head's learning rate; null for `optimizer.lr`.", is_lr=True
    )

    def scalings(self) -> list["LrScaling"]:
        from hydra_optim.grouping.scalings import BackboneScaling

        return [BackboneScaling(self.backbone, self.backbone_lr_mult, self.head_lr)]


class GroupingTarget(TargetOption, group="grouping"):
    """A user's own function that gives parameter groups."""

    rules: ClassVar[dict[str, Rule]] = {}

    def plan(self, model: Any, lr: float, weight_decay: float, example_inputs: Any = None) -> "Plan":
        from hydra_optim.grouping.planner import plan_from_groups

        groups = self.node.instantiate()(model, lr=lr, weight_decay=weight_decay)
        return plan_from_groups(model, groups, lr, weight_decay, example_inputs)
