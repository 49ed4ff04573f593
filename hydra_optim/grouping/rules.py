"""Which tensors a user's rules select, and what they say together."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from hydra_optim.errors import ConfigError, suggest
from hydra_optim.grouping.options import Grouping, Rule
from hydra_optim.grouping.patterns import Selector
from hydra_optim.structure.tree import NamedTensor, class_names


def match_rules(s: Grouping, select: Selector, roles: dict[NamedTensor, str]) -> dict[NamedTensor, dict[str, Rule]]:
    """Each tensor's rules, sorted by name so that their order in the config can't matter."""
    matched: dict[NamedTensor, dict[str, Rule]] = defaultdict(dict)
    for name, rule in s.rules.items():
        selector = select.silent() if rule.optional else select
        for tensor in _select(f"grouping.rules.{name}", rule, selector, roles):
            matched[tensor][name] = rule
    return matched


def _select(key: str, rule: Rule, select: Selector, roles: dict[NamedTensor, str]) -> set[NamedTensor]:
    conditions = [set(select.tree.tensors) - select.tensors(f"{key}.exclude", rule.exclude)]
    if rule.match:
        conditions.append(select.tensors(f"{key}.match", rule.match))
    if rule.module_type:
        conditions.append({tensor for name in rule.module_type for tensor in _inside(key, name, select)})
    if rule.ndim:
        conditions.append({tensor for tensor in select.tree.tensors if tensor.parameter.ndim in rule.ndim})
    if rule.role:
        conditions.append({tensor for tensor, role in roles.items() if role in rule.role})
    chosen = set.intersection(*conditions)
    if not chosen and (all(conditions) or rule.ndim or rule.role or not conditions[0]):
        select.complain(f"{key} selects no tensor: none meets all of its conditions.")
    return chosen


def _inside(key: str, name: str, select: Selector) -> set[NamedTensor]:
    wanted = name.rpartition(".")[2].lower()
    kinds = {part: class_names(part.module) for part in select.tree.root.walk()}
    parts = [part for part, names in kinds.items() if any(known.lower() == wanted for known in names)]
    if not parts:
        hint = suggest(wanted, sorted({part.kind for part in kinds}))
        select.complain(f"{key}.module_type={name} matches no module that has tensors. {hint}")
    return {use.tensor for part in parts for use in select.tree.under(part)}


def agreed(tensor: NamedTensor, setting: str, values: Iterable[tuple[str, Any]]) -> tuple[str, Any] | None:
    """The (rule, value) that the rules give an absolute setting, if any does. They must agree."""
    given = [(rule, value) for rule, value in values if value is not None]
    for rule, value in given[1:]:
        if value != given[0][1]:
            raise ConfigError(
                f"grouping.rules.{given[0][0]} sets {setting}={given[0][1]} and grouping.rules.{rule} sets "
                f"{setting}={value}, both on {tensor.name}. Narrow one of them, with exclude for instance."
            )
    return given[0] if given else None


def setting(tensor: NamedTensor, rules: dict[str, Rule], key: str) -> tuple[str, Any] | None:
    return agreed(tensor, key, ((name, getattr(rule, key)) for name, rule in rules.items())) if rules else None
