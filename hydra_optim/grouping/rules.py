"""Which parameters a user's rules select, the values that they give together, and what is frozen."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from hydra_optim.errors import ConfigError, some, suggest
from hydra_optim.grouping.keys import GroupingKeys, Rule
from hydra_optim.grouping.patterns import Selector
from hydra_optim.structure.tree import NamedParameter, class_names

Rules = Mapping[str, Rule]  # by name

FROZEN_BY_HAND = "requires_grad is false"


class RuleValue(NamedTuple):
    """A setting's value, and the rule that gives it."""

    rule: str
    value: Any


def match_rules(keys: GroupingKeys, select: Selector, roles: dict[NamedParameter, str]) -> dict[NamedParameter, Rules]:
    """Each parameter's rules, sorted by name so that their order in the config can't matter."""
    matched: dict[NamedParameter, dict[str, Rule]] = defaultdict(dict)
    silent = select.silent()
    for name, rule in keys.rules.items():
        for parameter in _select(f"grouping.rules.{name}", rule, silent if rule.optional else select, roles):
            matched[parameter][name] = rule
    return dict(matched)


def _select(key: str, rule: Rule, select: Selector, roles: dict[NamedParameter, str]) -> set[NamedParameter]:
    excluded = select.parameters(f"{key}.exclude", rule.exclude)
    excluded |= _in_module_types(f"{key}.exclude_module_type", rule.exclude_module_type, select)
    chosen = select.parameters(f"{key}.match", rule.match) if rule.match else set(select.tree.parameters)
    already_reported = not chosen  # `select` reports a pattern that matches nothing
    if rule.module_type:
        inside = _in_module_types(f"{key}.module_type", rule.module_type, select)
        already_reported |= not inside
        chosen &= inside
    if rule.ndim:
        chosen = {parameter for parameter in chosen if parameter.value.ndim in rule.ndim}
    if rule.role:
        wanted = {*rule.role, "experts"} if "hidden" in rule.role else rule.role
        chosen = {parameter for parameter in chosen if roles[parameter] in wanted}
    chosen -= excluded
    if not chosen and not already_reported:
        select.complain(f"{key} selects no parameter: none meets all of its conditions.")
    return chosen


def _in_module_types(key: str, names: list[str], select: Selector) -> set[NamedParameter]:
    return {parameter for name in names for parameter in _in_module_type(key, name, select)}


def _in_module_type(key: str, class_name: str, select: Selector) -> list[NamedParameter]:
    wanted, tree = class_name.rpartition(".")[2].lower(), select.tree
    modules = [module for module in tree.root.module.modules() if wanted in map(str.lower, class_names(module))]
    inside = {id(value) for module in modules for value in module.parameters()}
    if not inside:
        hint = suggest(wanted, sorted({part.kind for part in tree.root.parts}))
        select.complain(f"{key}={class_name} matches no module that has parameters. {hint}")
    return [parameter for parameter in tree.parameters if id(parameter.value) in inside]


def agreed(parameter: NamedParameter, key: str, values: Mapping[str, Any]) -> RuleValue | None:
    """The value that the rules give an absolute setting, if any does. `values` are by rule, and must agree."""
    given = [RuleValue(rule, value) for rule, value in values.items() if value is not None]
    for other in given[1:]:
        if other.value != given[0].value:
            raise ConfigError(
                f"grouping.rules.{given[0].rule} sets {key}={given[0].value} and grouping.rules.{other.rule} sets "
                f"{key}={other.value}, both on {parameter.name}. Narrow one of them, with exclude for instance."
            )
    return given[0] if given else None


def setting(parameter: NamedParameter, rules: Rules, key: str) -> RuleValue | None:
    """The value that `rules` give `key`, such as `lr`, if any of them does. Different values are an error."""
    if not rules:
        return None
    return agreed(parameter, key, {name: getattr(rule, key) for name, rule in rules.items()})


def multipliers(rules: Rules, key: str) -> list[RuleValue]:
    """The multipliers that the rules give, in one order, so that equal products are equal floats."""
    given = [RuleValue(name, getattr(rule, key)) for name, rule in rules.items()]
    return sorted((factor for factor in given if factor.value is not None), key=lambda factor: factor.value)


def find_frozen(keys: GroupingKeys, select: Selector, rules: dict[NamedParameter, Rules]) -> dict[NamedParameter, str]:
    """Each frozen parameter, with the reason. Nothing is ever unfrozen."""
    frozen = {}
    for pattern in keys.freeze:
        frozen.update(dict.fromkeys(select.parameters("grouping.freeze", [pattern]), f"grouping.freeze={pattern}"))
    for parameter, matched in rules.items():
        if verdict := setting(parameter, matched, "freeze"):
            frozen.pop(parameter, None)
            if verdict.value:
                frozen[parameter] = f"rule {verdict.rule}"
    for parameter in select.tree.parameters:
        if not parameter.value.requires_grad:
            frozen.setdefault(parameter, FROZEN_BY_HAND)
    if len(frozen) == len(select.tree.parameters):
        raise ConfigError(
            f"Every parameter is frozen ({some(dict.fromkeys(frozen.values()))}), so nothing would train. "
            "Narrow grouping.freeze, or unfreeze part of the model."
        )
    _check_late_starts(rules, frozen)
    _check_rules_have_effect(keys, select, rules, frozen)
    return frozen


def _check_late_starts(rules: dict[NamedParameter, Rules], frozen: dict[NamedParameter, str]) -> None:
    """Refuse a rule's `start` on parameters that the user froze, since those would never start.

    Such freezing is a habit from loops without stages. Only peft's frozen base layers are meant to stay frozen.
    """
    by_hand: dict[str, list[str]] = defaultdict(list)  # by rule
    for parameter, reason in frozen.items():
        for name, rule in rules.get(parameter, {}).items():
            if rule.start and reason == FROZEN_BY_HAND:
                by_hand[name].append(parameter.name)
    for name, parameters in by_hand.items():
        if not any(".base_layer." in parameter for parameter in parameters):
            raise ConfigError(
                f"grouping.rules.{name} has a start, but {some(parameters)} would never start: {FROZEN_BY_HAND}. "
                "Remove your own freezing, since the rule holds them until its start; or exclude them from the rule."
            )


def _check_rules_have_effect(
    keys: GroupingKeys, select: Selector, rules: dict[NamedParameter, Rules], frozen: dict[NamedParameter, str]
) -> None:
    """Report a rule that selects only frozen parameters."""
    effective = {name for parameter, matched in rules.items() if parameter not in frozen for name in matched}
    examples = {name: parameter for parameter in reversed(select.tree.parameters) for name in rules.get(parameter, ())}
    for name in sorted(examples.keys() - effective):
        rule = keys.rules[name]
        if not rule.freeze and not rule.optional:
            select.complain(f"grouping.rules.{name} matches only frozen parameters, such as {examples[name].name}.")
