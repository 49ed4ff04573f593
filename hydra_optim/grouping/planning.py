"""Deciding each parameter's settings: the option's learning rate, the exemptions, and the rules on top."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from hydra_optim.config.durations import Duration
from hydra_optim.config.option import keys_of
from hydra_optim.grouping.exemptions import find_exempt
from hydra_optim.grouping.freezing import find_frozen
from hydra_optim.grouping.options import Grouping, LayerDecay, PerGroupKeys
from hydra_optim.grouping.patterns import Selector
from hydra_optim.grouping.plan import Check, Entry, Plan, merge_into_groups
from hydra_optim.grouping.rates import find_learning_rates
from hydra_optim.grouping.rules import Rules, agreed, factors, match_rules, setting
from hydra_optim.grouping.verifying import verify
from hydra_optim.structure.roles import find_roles
from hydra_optim.structure.tracing import Trace, trace
from hydra_optim.structure.tree import NamedParameter, Tree, is_batch_norm


@contextmanager
def _garbage_collector_paused() -> Iterator[None]:
    """Planning makes many linked objects and frees none. Each full collection would walk all of torch."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_garbage_collector_paused()
def make_plan(settings: Grouping, model: nn.Module, lr: float, weight_decay: float, example_inputs: Any = None) -> Plan:
    """The plan that the grouping `settings` gives `model`. `lr` and `weight_decay` are the optimizer's."""
    tree = Tree(model)
    traced = trace(tree, example_inputs)
    select = Selector(tree, settings.strict)
    roles = find_roles(tree, traced.flow)
    rules = match_rules(settings, select, roles)
    frozen = find_frozen(settings, select, rules)
    exempt = find_exempt(settings, select)
    with traced.explaining_errors():
        learning_rates = find_learning_rates(settings, select, set(frozen), lr, traced.flow)

    entries = []
    for parameter, given in learning_rates.items():
        entry = Entry(parameter, given.lr, weight_decay, given.place, given.depth, given.level, roles[parameter])
        entry.frozen = frozen.get(parameter)
        if not entry.frozen:
            matched = rules.get(parameter, {})
            entry.rules = tuple(matched)
            entry.reasons.append(given.reason)
            _set_decay(entry, settings, exempt.get(parameter), matched)
            if matched:
                _set_learning_rate(entry, matched)
                _set_options(entry, matched)
                _set_group_settings(entry, matched)
        entries.append(entry)
    if settings.unfreeze_every:
        _unfreeze_by_level(entries, settings.unfreeze_every, rules)

    plan = Plan(tree, entries, merge_into_groups(entries), lr, weight_decay, settings)
    _set_notes_and_check(plan, settings, traced)
    return plan


def _set_notes_and_check(plan: Plan, settings: Grouping, traced: Trace) -> None:
    if traced.failure:
        plan.notes.append(traced.failure)
    if not isinstance(settings, LayerDecay):
        return
    trained_depths = {entry.depth for entry in plan.entries if not entry.frozen}
    if len(trained_depths) == 1:
        plan.notes.append("All that trains is at one level, so layer decay gives it one learning rate.")
    if settings.verify == "off":
        plan.check = Check("unchecked", "grouping.verify is off")
    elif traced.flow:
        verify(plan, settings, traced.flow, "the example")
    else:
        plan.check = Check("pending", "the first uncompiled forward pass after build will do it")


def _set_learning_rate(entry: Entry, rules: Rules) -> None:
    if fixed := setting(entry.named, rules, "lr"):
        entry.lr = fixed.value
        entry.reasons.append(f"learning rate {entry.lr:g} by rule {fixed.rule}")
    for factor in factors(rules, "lr_mult"):
        entry.lr *= factor.value
        entry.reasons.append(f"learning rate times {factor.value:g} by rule {factor.rule}")


def _set_decay(entry: Entry, settings: Grouping, exemption: str | None, rules: Rules) -> None:
    """From weakest to strongest: the optimizer's decay, an exemption, `bn_weight_decay`, a rule's `weight_decay`."""
    value: float | None = None  # None keeps the optimizer's, which `entry` has already
    reason = "optimizer.weight_decay"
    if exemption:
        value, reason = 0.0, exemption
    owners = (location.owner for location in entry.named.locations)
    if settings.bn_weight_decay is not None and any(map(is_batch_norm, owners)):
        value, reason = settings.bn_weight_decay, "grouping.bn_weight_decay"
    if fixed := setting(entry.named, rules, "weight_decay"):
        value, reason = fixed.value, f"rule {fixed.rule}"
    if value is not None:
        entry.weight_decay = value
    if value == 0:
        entry.exempt = True
        entry.reasons.append(f"no decay: {reason}")
        return
    entry.reasons.append(f"decay {entry.weight_decay:g}: {reason}")
    for factor in factors(rules, "wd_mult"):
        entry.weight_decay *= factor.value
        entry.exempt |= factor.value == 0
        entry.reasons.append(f"decay times {factor.value:g} by rule {factor.rule}")


def _set_options(entry: Entry, rules: Rules) -> None:
    for key in sorted({key for rule in rules.values() for key in rule.options}):
        values = {name: rule.options.get(key) for name, rule in rules.items()}
        if fixed := agreed(entry.named, f"options.{key}", values):
            entry.options[key] = fixed.value
            entry.reasons.append(f"{key} {fixed.value} by rule {fixed.rule}")


def _set_group_settings(entry: Entry, rules: Rules) -> None:
    for key in keys_of(PerGroupKeys):
        if fixed := setting(entry.named, rules, key):
            entry.reasons.append(f"{key} {fixed.value} by rule {fixed.rule}")
            is_default = key in ("start", "warmup") and fixed.value == 0
            if not is_default:
                entry.group_settings[key] = fixed.value


def _unfreeze_by_level(entries: list[Entry], every: Duration, rules: Mapping[NamedParameter, Rules]) -> None:
    """Start the levels one by one, from the head down. Frozen levels take no turn, and a rule's `start` wins."""
    trained = [entry for entry in entries if not entry.frozen]
    turns = {depth: turn for turn, depth in enumerate(sorted({entry.depth for entry in trained}))}
    for entry in trained:
        periods = turns[entry.depth]
        if periods and not setting(entry.named, rules.get(entry.named, {}), "start"):
            entry.group_settings.update(unfreeze_every=every, unfreeze_periods=periods)
            entry.reasons.append(f"starts after {periods} x {every} by grouping.unfreeze_every")
