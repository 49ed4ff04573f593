"""The keys that all groupings share, and those of a rule. Importing this loads no torch."""

from abc import ABC
from dataclasses import dataclass
from typing import Any

from hydra_optim.config import checks, durations
from hydra_optim.config.durations import Duration
from hydra_optim.config.option import Settings, key, keys_of, parse, values_of
from hydra_optim.errors import ConfigError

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
    """Keys of a rule that the plan hands on to its parameter groups, in `PlanEntry.group_settings`.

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
    exclude_module_type: Any = key(None, checks.PATTERNS, "Class names; it must be inside no such module.")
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
class GroupingKeys(Settings):
    """The keys that every option has."""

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
        "error", _verify, "If the model's data flow contradicts its levels: `error`, `warn`, or `off` for no check."
    )
    unfreeze_every: Duration | None = key(
        None, _duration, "With layer decay: the head trains at once, and one more level after each such time."
    )
    freeze_norm_stats: bool = key(
        False, checks.flag, "BatchNorm layers that are frozen, or haven't started, keep their running statistics."
    )
