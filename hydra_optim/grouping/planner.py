"""From a model to a plan: read the model, match the rules, and then decide each parameter's settings."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from hydra_optim.config.durations import Duration
from hydra_optim.config.option import keys_of
from hydra_optim.errors import ConfigError, some
from hydra_optim.grouping.exemptions import find_exempt
from hydra_optim.grouping.keys import GroupingKeys, PerGroupKeys
from hydra_optim.grouping.patterns import Selector
from hydra_optim.grouping.plan import Place, Plan, PlanCheck, PlanEntry, merge_into_groups, unused_name
from hydra_optim.grouping.rules import FROZEN_BY_HAND, Rules, agreed, find_frozen, match_rules, multipliers, setting
from hydra_optim.grouping.scalings import Factor, LrScaling, RuleScaling
from hydra_optim.structure.tree import NamedParameter, Part, class_names
from hydra_optim.structure.view import ModelView

# The keys of a user's group that the plan sets itself. Any other key is handed on to the optimizer.
_PLANNED_KEYS = {"params", "param_names", "param_exempt", "param_roles", "name", "lr", "lr_scale", "weight_decay"}


def make_plan(
    keys: GroupingKeys, scalings: list[LrScaling], model: nn.Module, lr: float, weight_decay: float, example_inputs: Any
) -> Plan:
    """The plan that a grouping's `keys` and `scalings` give `model`. `lr` and `weight_decay` are the optimizer's."""
    view = ModelView.read(model, example_inputs)
    select = Selector(view.tree, keys.strict)
    rules = match_rules(keys, select, view.roles)
    frozen = find_frozen(keys, select, rules)
    exempt = find_exempt(keys, select)
    factors = _collect_factors([*scalings, RuleScaling(rules)], view, select, set(frozen), lr)

    entries = []
    for parameter in view.tree.parameters:
        place = next((factor.place for factor in factors[parameter] if factor.place), Place())
        if parameter in frozen:
            entries.append(PlanEntry(parameter, 0, 0, place, view.roles[parameter], frozen[parameter]))
            continue
        matched = rules.get(parameter, {})
        own_lr = lr
        for factor in factors[parameter]:
            own_lr = factor.applied_to(own_lr)
        first_reason, *later_reasons = (factor.reason for factor in factors[parameter])
        decay, is_exempt, decay_reasons = _decay(parameter, keys, weight_decay, exempt.get(parameter), matched)
        options, group_settings, rule_reasons = _set_by_rules(parameter, matched)
        entry = PlanEntry(
            parameter,
            own_lr,
            decay,
            place,
            view.roles[parameter],
            exempt=is_exempt,
            rules=tuple(matched),
            options=options,
            group_settings=group_settings,
            reasons=(first_reason, *decay_reasons, *later_reasons, *rule_reasons),
            ignores_level=bool(setting(parameter, matched, "lr")) and not keys.unfreeze_every,
        )
        entries.append(entry)
    if keys.unfreeze_every:
        entries = list(_unfrozen_by_level(entries, keys.unfreeze_every, rules))

    notes = _tracing_notes(view) + [note for scaling in scalings for note in scaling.notes(entries)]
    checks = filter(None, (scaling.check(view, entries) for scaling in scalings))
    groups = merge_into_groups(entries)
    return Plan(view, entries, groups, lr, weight_decay, next(checks, PlanCheck()), notes, keys.freeze_norm_stats)


def _tracing_notes(view: ModelView) -> list[str]:
    return [view.tracing_failure] if view.tracing_failure else []


def _collect_factors(
    scalings: list[LrScaling], view: ModelView, select: Selector, frozen: set[NamedParameter], lr: float
) -> dict[NamedParameter, list[Factor]]:
    factors = defaultdict(list)
    try:
        for scaling in scalings:
            for parameter, factor in scaling.factors(view, select, frozen, lr):
                factors[parameter].append(factor)
    except ConfigError as error:
        if view.tracing_failure:  # or the error might only advise passing an example
            raise ConfigError(f"{error}\n{view.tracing_failure}") from None
        raise
    return factors


def _decay(
    parameter: NamedParameter, keys: GroupingKeys, weight_decay: float, exemption: str | None, rules: Rules
) -> tuple[float, bool, list[str]]:
    """The parameter's weight decay, whether it is exempt, and the reasons.

    From weakest to strongest: the optimizer's decay, an exemption, `bn_weight_decay`, a rule's `weight_decay`.
    """
    value: float | None = None  # None keeps the optimizer's, which exempts nothing even if it is 0
    reason = "optimizer.weight_decay"
    if exemption:
        value, reason = 0.0, exemption
    owners = (location.owner for location in parameter.locations)
    if keys.bn_weight_decay is not None and any(map(_is_batch_norm, owners)):
        value, reason = keys.bn_weight_decay, "grouping.bn_weight_decay"
    if fixed := setting(parameter, rules, "weight_decay"):
        value, reason = fixed.value, f"rule {fixed.rule}"
    if value == 0:
        return 0.0, True, [f"no decay: {reason}"]
    decay = weight_decay if value is None else value
    is_exempt, reasons = False, [f"decay {decay:g}: {reason}"]
    for rule, factor in multipliers(rules, "wd_mult"):
        decay *= factor
        is_exempt |= factor == 0
        reasons.append(f"decay times {factor:g} by rule {rule}")
    return decay, is_exempt, reasons


def _is_batch_norm(part: Part) -> bool:
    return part.is_norm and any("BatchNorm" in name or "InstanceNorm" in name for name in class_names(part.module))


def _set_by_rules(parameter: NamedParameter, rules: Rules) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """The optimizer's options and the `PerGroupKeys` that `rules` set, and the reasons."""
    if not rules:
        return {}, {}, []
    options, group_settings, reasons = {}, {}, []
    for key in sorted({key for rule in rules.values() for key in rule.options}):
        values = {name: rule.options.get(key) for name, rule in rules.items()}
        if fixed := agreed(parameter, f"options.{key}", values):
            options[key] = fixed.value
            reasons.append(f"{key} {fixed.value} by rule {fixed.rule}")
    for key in keys_of(PerGroupKeys):
        if fixed := setting(parameter, rules, key):
            reasons.append(f"{key} {fixed.value} by rule {fixed.rule}")
            is_default = key in ("start", "warmup") and fixed.value == 0
            if not is_default:
                group_settings[key] = fixed.value
    return options, group_settings, reasons


def _unfrozen_by_level(
    entries: list[PlanEntry], every: Duration, rules: dict[NamedParameter, Rules]
) -> Iterator[PlanEntry]:
    """Start the levels one by one, from the head down. Frozen levels take no turn, and a rule's `start` wins."""
    trained_depths = sorted({entry.place.depth for entry in entries if not entry.frozen})
    turns = {depth: turn for turn, depth in enumerate(trained_depths)}
    for entry in entries:
        periods = 0 if entry.frozen else turns[entry.place.depth]
        if not periods or setting(entry.named, rules.get(entry.named, {}), "start"):
            yield entry
            continue
        yield replace(
            entry,
            group_settings={**entry.group_settings, "unfreeze_every": every, "unfreeze_periods": periods},
            reasons=(*entry.reasons, f"starts after {periods} x {every} by grouping.unfreeze_every"),
        )


def plan_from_groups(
    model: nn.Module, groups: Iterable[Any], lr: float, weight_decay: float, example_inputs: Any
) -> Plan:
    """A plan that keeps the `groups` of a user's own grouping as they are, in their order."""
    view = ModelView.read(model, example_inputs)
    tree = view.tree
    by_id = {id(parameter.value): parameter for parameter in tree.parameters}
    groups = list(groups)
    if groups and not isinstance(groups[0], dict):
        groups = [{"params": groups}]

    entries: dict[NamedParameter, PlanEntry] = {}
    by_group: dict[str, list[PlanEntry]] = {}
    for at, group in enumerate(groups):
        name = unused_name(str(group.get("name", f"group_{at}")), by_group, first_suffix=at)
        group_lr = float(group.get("lr", lr)) * group.get("lr_scale", 1)
        decay = group.get("weight_decay", weight_decay)
        for value in _members(group):
            parameter = by_id.get(id(value))
            if parameter is None:
                raise ConfigError(f"grouping._target_ gave group {name} a parameter that isn't the model's.")
            if parameter in entries:
                raise ConfigError(f"grouping._target_ gave group {name} {parameter.name} a second time.")
            if value.requires_grad:
                entry = entries[parameter] = PlanEntry(
                    parameter,
                    group_lr,
                    decay,
                    Place(name, depth=at),
                    view.roles[parameter],
                    exempt=decay == 0 and weight_decay != 0,
                    options={key: option for key, option in group.items() if key not in _PLANNED_KEYS},
                    reasons=("set by your own grouping",),
                )
                by_group.setdefault(name, []).append(entry)

    left_out = [parameter for parameter in tree.parameters if parameter not in entries]
    if missed := [parameter.name for parameter in left_out if parameter.value.requires_grad]:
        raise ConfigError(f"grouping._target_ left out {some(missed)}. Put them in a group, or freeze them.")
    if not entries:
        raise ConfigError("Every parameter is frozen, so nothing would train. Unfreeze part of the model.")
    for parameter in left_out:
        entries[parameter] = PlanEntry(parameter, 0, 0, Place(), view.roles[parameter], FROZEN_BY_HAND)
    in_order = [entries[parameter] for parameter in tree.parameters]
    return Plan(view, in_order, by_group, lr, weight_decay, notes=_tracing_notes(view))


def _members(group: dict[str, Any]) -> Iterator[Tensor]:
    """`params` may be one parameter, or several, or pairs of a name and a parameter."""
    items = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
    for item in items:
        yield item[1] if isinstance(item, tuple) else item
