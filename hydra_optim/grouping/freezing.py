"""Which parameters don't train, and making it so."""

from collections import defaultdict
from collections.abc import Iterable

from hydra_optim.errors import ConfigError, some, warn
from hydra_optim.grouping.options import Grouping
from hydra_optim.grouping.patterns import Selector
from hydra_optim.grouping.rules import Rules, setting
from hydra_optim.structure.tree import NamedParameter, Tree


def find_frozen(settings: Grouping, select: Selector, rules: dict[NamedParameter, Rules]) -> dict[NamedParameter, str]:
    """Each frozen parameter, with the reason. Nothing is ever unfrozen."""
    frozen = {}
    for pattern in settings.freeze:
        frozen.update(dict.fromkeys(select.parameters("grouping.freeze", [pattern]), f"grouping.freeze={pattern}"))
    for parameter, matched in rules.items():
        if verdict := setting(parameter, matched, "freeze"):
            frozen.pop(parameter, None)
            if verdict.value:
                frozen[parameter] = f"rule {verdict.rule}"
    for parameter in select.tree.parameters:
        if not parameter.value.requires_grad:
            frozen.setdefault(parameter, "requires_grad is false")
    if len(frozen) == len(select.tree.parameters):
        raise ConfigError(
            f"Every parameter is frozen ({some(dict.fromkeys(frozen.values()))}), so nothing would train. "
            "Narrow grouping.freeze, or unfreeze part of the model."
        )
    _check_late_starts(select.tree, rules)
    _check_rules_have_effect(settings, select, rules, frozen)
    return frozen


def _check_late_starts(tree: Tree, rules: dict[NamedParameter, Rules]) -> None:
    """Object to a rule's `start` on parameters that the user froze, since those would never start.

    Such freezing is a habit from loops without stages. Only peft's frozen base layers are meant to stay frozen.
    """
    started: dict[str, list[NamedParameter]] = defaultdict(list)
    for parameter in tree.parameters:
        for name, rule in rules.get(parameter, {}).items():
            if rule.start:
                started[name].append(parameter)
    for name, parameters in started.items():
        by_hand = [parameter.name for parameter in parameters if not parameter.value.requires_grad]
        problem = (
            f"grouping.rules.{name} has a start, but {some(by_hand)} would never start: requires_grad is false. "
            "Remove your own freezing, since the rule holds them until its start; or exclude them from the rule."
        )
        if len(by_hand) == len(parameters):
            raise ConfigError(problem)
        if by_hand and not any(".base_layer." in frozen_name for frozen_name in by_hand):
            warn(problem)


def _check_rules_have_effect(
    settings: Grouping, select: Selector, rules: dict[NamedParameter, Rules], frozen: dict[NamedParameter, str]
) -> None:
    """Report a rule that selects only frozen parameters."""
    effective = {name for parameter, matched in rules.items() if parameter not in frozen for name in matched}
    examples = {name: parameter for parameter in reversed(select.tree.parameters) for name in rules.get(parameter, ())}
    for name in sorted(examples.keys() - effective):
        rule = settings.rules[name]
        if not rule.freeze and not rule.optional:
            select.complain(f"grouping.rules.{name} matches only frozen parameters, such as {examples[name].name}.")


def freeze(tree: Tree, parameters: Iterable[NamedParameter]) -> None:
    """Switch off the gradients of `parameters`. If DDP or FSDP2 already tracks one, raise and change nothing."""
    pending = {parameter for parameter in parameters if parameter.value.requires_grad}
    for part, wrapper in tree.parallel:
        if late := [location.name for location in tree.under(part) if location.parameter in pending]:
            raise ConfigError(
                f"The grouping freezes {some(late)}, but {wrapper} already expects their gradients. "
                "Call hydra_optim.freeze(cfg, model) before wrapping the model."
            )
    for parameter in pending:
        parameter.value.requires_grad_(False)
        parameter.value.grad = None
