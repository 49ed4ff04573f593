"""The options of the config group `grouping`, and a rule's keys. Importing this loads no torch."""

from dataclasses import dataclass, replace
from typing import Any

from hydra_optim.config import checks
from hydra_optim.config.schema import Settings, key, options_in, parse, targets_in
from hydra_optim.errors import ConfigError

option = options_in("grouping", __name__)
__getattr__ = targets_in(__name__)

# Keys that take one item or a list are typed `Any`: OmegaConf 2.3 has no union with a list.


@dataclass
class Rule(Settings):
    """Selects the tensors that meet all of its conditions, and changes their settings."""

    match: Any = key(None, checks.PATTERNS, "Patterns; a tensor must match one.")
    exclude: Any = key(None, checks.PATTERNS, "Patterns; a tensor must match none.")
    module_type: Any = key(None, checks.PATTERNS, "Class names, such as `Conv2d`; it must be inside such a module.")
    ndim: Any = key(None, checks.several(checks.whole()), "Numbers of dimensions; it must have one of them.")
    lr_mult: float | None = key(None, checks.optional(checks.NON_NEGATIVE), "Multiplies the rate.")
    lr: float | None = key(
        None, checks.optional(checks.NON_NEGATIVE), "Replaces the rate, layer decay included.", is_lr=True
    )
    weight_decay: float | None = key(None, checks.optional(checks.NON_NEGATIVE), "Wins over every exemption.")
    freeze: bool | None = key(None, checks.optional(checks.flag), "Freezes; false spares a tensor from `freeze`.")
    options: dict[str, Any] = key({}, checks.mapping, "Keys of the optimizer, such as `betas`.")

    def check(self, where: str) -> None:
        if not (self.match or self.exclude or self.module_type or self.ndim):
            raise ConfigError(f"{where} has no condition. Give it match, exclude, module_type or ndim.")
        if not self.options and {self.lr_mult, self.lr, self.weight_decay, self.freeze} == {None}:
            raise ConfigError(f"{where} sets nothing. Give it lr_mult, lr, weight_decay, freeze or options.")
        for name in {"lr", "weight_decay", "params", "name"}.intersection(self.options):
            raise ConfigError(f"{where}.options.{name} is no option. Set lr and weight_decay on the rule.")


def _rules(value: Any) -> dict[str, Rule]:
    rules = {name: rule for name, rule in sorted(checks.mapping(value).items()) if rule is not None}
    return {name: parse(Rule, checks.mapping(rule), f"grouping.rules.{name}") for name, rule in rules.items()}


@dataclass
class Grouping(Settings):
    exempt_1d: bool = key(
        True, checks.flag, "No decay for biases, normalisation layers and tensors of at most one dimension."
    )
    exempt_bias: bool | None = key(None, checks.optional(checks.flag), "Decides for biases; null follows `exempt_1d`.")
    exempt_norm: bool | None = key(
        None, checks.optional(checks.flag), "Decides for normalisation layers; null follows `exempt_1d`."
    )
    exempt_hinted: bool = key(
        True,
        checks.flag,
        "No decay for what a module's `no_weight_decay()` or `no_weight_decay_keywords()` names.",
    )
    exempt_keywords: Any = key(
        None,
        checks.keywords,
        "No decay where the name contains one of these: a list, or a string split at spaces.",
    )
    bn_weight_decay: float | None = key(
        None, checks.optional(checks.NON_NEGATIVE), "The decay of BatchNorm and InstanceNorm; wins over the exemptions."
    )
    freeze: Any = key(None, checks.PATTERNS, "Patterns of tensors to freeze.")
    rules: dict[str, Rule] = key({}, _rules, "Named rules.")
    strict: bool = key(True, checks.flag, "A pattern or keyword that matches nothing is an error; false warns.")

    def with_lr_times(self, factor: float) -> "Grouping":
        rules = {name: rule.with_lr_times(factor) for name, rule in self.rules.items()}
        return replace(super().with_lr_times(factor), rules=rules)

    def build(self, model: Any, lr: float, weight_decay: float) -> list[dict[str, Any]]:
        """Freeze what the config freezes, and give torch's parameter groups."""
        from hydra_optim.grouping.applying import apply_plan
        from hydra_optim.grouping.planning import make_plan

        try:
            lr, weight_decay = checks.NON_NEGATIVE(lr), checks.NON_NEGATIVE(weight_decay)
        except checks.Invalid as problem:
            raise ConfigError(f"Each of lr={lr} and weight_decay={weight_decay} {problem}") from None
        return apply_plan(make_plan(self, model, lr, weight_decay), model)


@option("none", exempt_1d=False, exempt_hinted=False)
class NoGrouping(Grouping):
    """One group, with no exemptions."""


@option("no_decay")
class NoDecay(Grouping):
    """One rate, with the exemptions from weight decay."""


@option("layer_decay")
class LayerDecay(Grouping):
    """The exemptions, and layer-wise decay for any model."""

    layer_decay: float = key(0.75, checks.DECAY, "Each level's rate over that of the level above.")
    min_scale: float = key(0.0, checks.UNIT, "The lowest share of `optimizer.lr` that a level gets.")
    backbone: Any = key(None, checks.PATTERNS, "Patterns of the trunks to number; the rest is head.")
    layers: Any = key(
        None,
        checks.several(checks.PATTERNS),
        "One pattern (or list) a level, from stem to last block; the rest is head.",
    )

    def check(self, where: str) -> None:
        if self.layers and self.backbone:
            raise ConfigError(f"{where}.layers and {where}.backbone are both set. Keep one of them.")
        if len(self.layers) == 1:
            raise ConfigError(f"{where}.layers={self.layers[0]} needs a stem and at least one block.")


@option("vit_layer_decay")
class VitLayerDecay(LayerDecay):
    """Layer-wise decay for ViTs, numbered as BEiT, MAE and ViTDet do."""


@option("swin_layer_decay")
class SwinLayerDecay(LayerDecay):
    """Layer-wise decay for Swins, numbered as SimMIM does."""


@option("backbone_head")
class BackboneHead(Grouping):
    """The exemptions, and separate rates for backbone and head."""

    backbone: Any = key(
        None,
        checks.PATTERNS,
        "Patterns. Null: the module called `backbone` or `encoder`, or a timm model but its classifier.",
    )
    backbone_lr_mult: float = key(0.1, checks.NON_NEGATIVE, "The backbone's rate over `optimizer.lr`.")
    head_lr: float | None = key(
        None, checks.optional(checks.NON_NEGATIVE), "The head's rate; null for `optimizer.lr`.", is_lr=True
    )
