"""The options of the config group `grouping`, and a rule's keys. Importing this loads no torch."""

from abc import ABC
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from hydra_optim.config import checks, durations
from hydra_optim.config.durations import Duration
from hydra_optim.config.option import Settings, TargetOption, key, keys_of, options_in, parse, targets_in, values_of
from hydra_optim.errors import ConfigError

option = options_in("grouping", __name__)
__getattr__ = targets_in(__name__)

# Keys that take one item or a list are typed `Any`: OmegaConf 2.3 has no union with a list.


ROLES = ("embedding", "hidden", "experts", "head", "other")

_OPTIONAL_NUMBER = checks.optional(checks.NON_NEGATIVE)


def _duration(value: Any) -> Duration | None:
    """One spelling for each length, so that `2ep` and `2 epochs` agree and share a parameter group."""
    if value is None:
        return None
    amount, unit = durations.split(value)
    if unit == "updates" or amount == 0:
        return int(amount)
    if unit == "epochs":
        return f"{amount.normalize():f}ep"
    return f"{(100 * amount).normalize():f}%"


def _verify(value: Any) -> str:
    if str(value) == "False":  # YAML reads a bare `off` as false
        value = "off"
    return str(checks.choice("warn", "error", "off")(value))


@dataclass
class PerGroupKeys(Settings):
    """Keys of a rule that the plan hands on to its parameter groups, in `Entry.group_settings`.

    Declaring a key here is enough: rules must agree on it, it splits groups, and the plan shows and stores it.
    """

    # Not `Duration`: OmegaConf 2.3 fails on a union inside a mapping of dataclasses.
    start: Any = key(None, _duration, "When it starts to train; until then it is as if frozen.")
    stop: Any = key(None, _duration, "When it stops training.")
    warmup: Any = key(None, _duration, "A linear warm-up from its `start`, on top of the schedule.")


@dataclass
class Conditions(Settings):
    """Keys of a rule that select parameters."""

    match: Any = key(None, checks.PATTERNS, "Patterns; a parameter must match one.")
    exclude: Any = key(None, checks.PATTERNS, "Patterns; a parameter must match none.")
    module_type: Any = key(None, checks.PATTERNS, "Class names, such as `Conv2d`; it must be inside such a module.")
    ndim: Any = key(None, checks.several(checks.whole()), "Numbers of dimensions; it must have one of them.")
    role: Any = key(
        None,
        checks.several(checks.choice(*ROLES)),
        "Of `embedding`, `hidden`, `experts`, `head` and `other`; it must have one.",
    )


@dataclass
class Rule(PerGroupKeys, Conditions):
    """Selects the parameters that meet all of its conditions, and changes their settings."""

    lr_mult: float | None = key(None, _OPTIONAL_NUMBER, "Multiplies the learning rate.")
    lr: float | None = key(None, _OPTIONAL_NUMBER, "Replaces the learning rate, layer decay included.", is_lr=True)
    wd_mult: float | None = key(None, _OPTIONAL_NUMBER, "Multiplies the weight decay.")
    weight_decay: float | None = key(None, _OPTIONAL_NUMBER, "Wins over every exemption.")
    freeze: bool | None = key(None, checks.optional(checks.flag), "Freezes; false spares a parameter from `freeze`.")
    options: dict[str, Any] = key({}, checks.mapping, "Keys of the optimizer, such as `betas`.")
    optional: bool = key(False, checks.flag, "The rule may select nothing, without an error or a warning.")

    def check(self, where: str) -> None:
        given = {name for name, value in values_of(self).items() if value not in (None, [], {})}
        conditions = keys_of(Conditions)
        effects = [name for name in keys_of(Rule) if name not in (*conditions, "optional")]
        if given.isdisjoint(conditions):
            raise ConfigError(f"{where} has no condition. Give it one of {', '.join(conditions)}.")
        if given.isdisjoint(effects):
            raise ConfigError(f"{where} sets nothing. Give it one of {', '.join(effects)}.")
        if self.freeze:
            for name in given.intersection(keys_of(PerGroupKeys)):
                raise ConfigError(f"{where} has {name}, but freeze=true holds for the whole run. Keep one of them.")
        for name in {"lr", "weight_decay", "params", "name"}.intersection(self.options):
            raise ConfigError(f"{where}.options.{name} is no option. Set lr and weight_decay on the rule.")


@dataclass
class RuleNode(Rule, ABC):
    """A rule's type in a Hydra config.

    For `+grouping.rules.head.match=...`, OmegaConf first assigns `{}` to `head`, and accepts only a subclass of the
    declared type. Typing rules as `Any` would allow that too, but lose their defaults, and with them overrides
    without `+`.
    """


RuleNode.register(dict)


def _rules(value: Any) -> dict[str, RuleNode]:
    rules = {name: rule for name, rule in sorted(checks.mapping(value).items()) if rule is not None}
    return {name: parse(RuleNode, checks.mapping(rule), f"grouping.rules.{name}") for name, rule in rules.items()}


@dataclass
class Grouping(Settings):
    exempt_1d: bool = key(
        True, checks.flag, "No decay for biases, normalisation layers and parameters of at most one dimension."
    )
    exempt_bias: bool | None = key(None, checks.optional(checks.flag), "Decides for biases; null follows `exempt_1d`.")
    exempt_norm: bool | None = key(
        None, checks.optional(checks.flag), "Decides for normalisation layers; null follows `exempt_1d`."
    )
    exempt_hinted: bool = key(
        True,
        checks.flag,
        "No decay for what `no_weight_decay()` or `no_weight_decay_keywords()` names, or `_no_weight_decay` marks.",
    )
    exempt_tokens: bool = key(
        False, checks.flag, "No decay for class, mask and register tokens and position tables, known by their names."
    )
    exempt_keywords: Any = key(
        None,
        checks.keywords,
        "No decay where the name contains one of these: a list, or a string split at spaces.",
    )
    bn_weight_decay: float | None = key(
        None, checks.optional(checks.NON_NEGATIVE), "The decay of BatchNorm and InstanceNorm; wins over the exemptions."
    )
    freeze: Any = key(None, checks.PATTERNS, "Patterns of parameters to freeze.")
    rules: dict[str, RuleNode] = key({}, _rules, "Named rules.")
    strict: bool = key(True, checks.flag, "A pattern or keyword that matches nothing is an error; false warns.")
    verify: str = key(
        "warn", _verify, "If the model's data flow contradicts its levels: `warn`, `error`, or `off` for no check."
    )
    unfreeze_every: Duration | None = key(
        None, _duration, "With layer decay: the head trains at once, and one more level after each such time."
    )
    freeze_norm_stats: bool = key(
        False, checks.flag, "BatchNorm layers that are frozen, or haven't started, keep their running statistics."
    )

    def check(self, where: str) -> None:
        if self.unfreeze_every is not None and not isinstance(self, LayerDecay):
            raise ConfigError(
                f"{where}.unfreeze_every needs levels, and grouping={self.option} has none. Use grouping=layer_decay; "
                f"with {where}.layer_decay=1, all levels keep one learning rate."
            )

    def with_lr_times(self, factor: float) -> "Grouping":
        rules = {name: rule.with_lr_times(factor) for name, rule in self.rules.items()}
        return replace(super().with_lr_times(factor), rules=rules)

    def plan(self, model: Any, lr: float, weight_decay: float, example_inputs: Any = None) -> Any:
        from hydra_optim.grouping.planning import make_plan

        return make_plan(self, model, lr, weight_decay, example_inputs)

    def build(self, model: Any, lr: float, weight_decay: float) -> list[dict[str, Any]]:
        """Freeze what the config freezes, and give torch's parameter groups."""
        from hydra_optim.grouping.applying import apply_plan

        try:
            lr, weight_decay = checks.NON_NEGATIVE(lr), checks.NON_NEGATIVE(weight_decay)
        except checks.Invalid as problem:
            raise ConfigError(f"Each of lr={lr} and weight_decay={weight_decay} {problem}") from None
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


class Target(TargetOption, group="grouping"):
    """A user's own function that gives parameter groups."""

    rules: ClassVar[dict[str, Rule]] = {}

    def plan(self, model: Any, lr: float, weight_decay: float, example_inputs: Any = None) -> Any:
        from hydra_optim.grouping.foreign import plan_from_groups

        groups = self.node.instantiate()(model, lr=lr, weight_decay=weight_decay)
        return plan_from_groups(model, groups, lr, weight_decay, example_inputs)
