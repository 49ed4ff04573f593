"""Deciding each tensor's settings: the option's rate, the exemptions, and the rules on top."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from hydra_optim.config.durations import Duration
from hydra_optim.config.schema import keys_of
from hydra_optim.grouping.exemptions import find_exempt
from hydra_optim.grouping.freezing import find_frozen
from hydra_optim.grouping.options import Grouping, PerGroupKeys, Rule
from hydra_optim.grouping.patterns import Selector
from hydra_optim.grouping.plan import Entry, Plan, merge_into_groups
from hydra_optim.grouping.rates import Rate, find_rates
from hydra_optim.grouping.rules import agreed, match_rules, setting
from hydra_optim.structure.roles import find_roles
from hydra_optim.structure.tree import Tree, is_batch_norm


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Planning makes many linked objects and frees none. Each full collection would walk all of torch."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_collector_paused()
def make_plan(s: Grouping, model: nn.Module, lr: float, weight_decay: float, example_inputs: Any = None) -> Plan:
    tree = Tree(model)
    select = Selector(tree, s.strict)
    roles = find_roles(tree)
    rules = match_rules(s, select, roles)
    frozen = find_frozen(s, select, rules)
    exempt = find_exempt(s, select)
    entries = []
    for tensor, rate in find_rates(s, select, set(frozen), lr).items():
        entry = Entry(tensor, rate.lr, weight_decay, rate.place, rate.order, rate.level, roles[tensor])
        entry.frozen = frozen.get(tensor)
        if not entry.frozen:
            matched = rules.get(tensor, {})
            entry.rules = tuple(matched)
            _set_rate(entry, rate, matched)
            _set_decay(entry, s, exempt.get(tensor), matched)
            _set_options(entry, matched)
            _set_group_settings(entry, matched)
        entries.append(entry)
    if s.unfreeze_every:
        _unfreeze_by_level(entries, s.unfreeze_every, rules)
    return Plan(tree, entries, merge_into_groups(entries), lr, weight_decay, freeze_norm_stats=s.freeze_norm_stats)


def _set_rate(entry: Entry, rate: Rate, rules: dict[str, Rule]) -> None:
    entry.reasons.append(rate.reason)
    if fixed := setting(entry.tensor, rules, "lr"):
        entry.lr = fixed[1]
        entry.reasons.append(f"rate {entry.lr:g} by rule {fixed[0]}")
    factors = [(rule.lr_mult, name) for name, rule in rules.items() if rule.lr_mult is not None]
    for factor, name in sorted(factors):  # one order, so that equal products are equal floats
        entry.lr *= factor
        entry.reasons.append(f"rate times {factor:g} by rule {name}")


def _set_decay(entry: Entry, s: Grouping, exemption: str | None, rules: dict[str, Rule]) -> None:
    value, reason = (0.0, exemption) if exemption else (None, "optimizer.weight_decay")
    if s.bn_weight_decay is not None and any(is_batch_norm(use.owner) for use in entry.tensor.uses):
        value, reason = s.bn_weight_decay, "grouping.bn_weight_decay"
    if fixed := setting(entry.tensor, rules, "weight_decay"):
        value, reason = fixed[1], f"rule {fixed[0]}"
    entry.exempt = value == 0
    entry.weight_decay = entry.weight_decay if value is None else value
    entry.reasons.append(f"no decay: {reason}" if entry.exempt else f"decay {entry.weight_decay:g}: {reason}")
    if entry.exempt:
        return
    factors = [(rule.wd_mult, name) for name, rule in rules.items() if rule.wd_mult is not None]
    for factor, name in sorted(factors):
        entry.weight_decay *= factor
        entry.exempt |= factor == 0
        entry.reasons.append(f"decay times {factor:g} by rule {name}")


def _set_group_settings(entry: Entry, rules: dict[str, Rule]) -> None:
    if not rules:
        return
    for key in keys_of(PerGroupKeys):
        if fixed := setting(entry.tensor, rules, key):
            entry.reasons.append(f"{key} {fixed[1]} by rule {fixed[0]}")
            if fixed[1] != 0 or key not in ("start", "warmup"):  # for these two, 0 is the default
                entry.group_settings[key] = fixed[1]


def _unfreeze_by_level(entries: list[Entry], every: Duration, rules: dict[Any, dict[str, Rule]]) -> None:
    """Levels with nothing to train take no turn. A rule's `start` wins."""
    trained = [entry for entry in entries if not entry.frozen]
    turns = {order: turn for turn, order in enumerate(sorted({entry.order for entry in trained}))}
    for entry in trained:
        periods = turns[entry.order]
        if periods and not setting(entry.tensor, rules.get(entry.tensor, {}), "start"):
            entry.group_settings.update(unfreeze_every=every, unfreeze_periods=periods)
            entry.reasons.append(f"starts after {periods} x {every} by grouping.unfreeze_every")


def _set_options(entry: Entry, rules: dict[str, Rule]) -> None:
    for key in sorted({key for rule in rules.values() for key in rule.options}):
        given = ((name, rule.options.get(key)) for name, rule in rules.items())
        if fixed := agreed(entry.tensor, f"options.{key}", given):
            entry.options[key] = fixed[1]
            entry.reasons.append(f"{key} {fixed[1]} by rule {fixed[0]}")
