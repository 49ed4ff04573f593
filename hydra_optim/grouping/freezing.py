"""Which tensors don't train, and making it so."""

from collections.abc import Iterable

from hydra_optim.errors import ConfigError, some
from hydra_optim.grouping.options import Grouping, Rule
from hydra_optim.grouping.patterns import Selector
from hydra_optim.grouping.rules import setting
from hydra_optim.structure.tree import NamedTensor, Tree


def find_frozen(s: Grouping, select: Selector, rules: dict[NamedTensor, dict[str, Rule]]) -> dict[NamedTensor, str]:
    """Each frozen tensor, with the reason. Nothing is ever unfrozen."""
    frozen = {}
    for pattern in s.freeze:
        frozen.update(dict.fromkeys(select.tensors("grouping.freeze", [pattern]), f"grouping.freeze={pattern}"))
    for tensor, matched in rules.items():
        if verdict := setting(tensor, matched, "freeze"):
            frozen.pop(tensor, None)
            if verdict[1]:
                frozen[tensor] = f"rule {verdict[0]}"
    for tensor in select.tree.tensors:
        if not tensor.parameter.requires_grad:
            frozen.setdefault(tensor, "requires_grad is false")
    if len(frozen) == len(select.tree.tensors):
        raise ConfigError(
            f"Every tensor is frozen ({some(dict.fromkeys(frozen.values()))}), so nothing would train. "
            "Narrow grouping.freeze, or unfreeze part of the model."
        )
    for name, rule in s.rules.items():
        chosen = [tensor for tensor, matched in rules.items() if name in matched]
        if chosen and not rule.freeze and not rule.optional and all(tensor in frozen for tensor in chosen):
            select.complain(f"grouping.rules.{name} matches only frozen tensors, such as {chosen[0].name}.")
    return frozen


def freeze(tree: Tree, tensors: Iterable[NamedTensor]) -> None:
    """Switch off the gradients of `tensors`: of all, or, with an error, of none."""
    pending = {tensor for tensor in tensors if tensor.parameter.requires_grad}
    for part, wrapper in tree.parallel:
        if late := [use.name for use in tree.under(part) if use.tensor in pending]:
            raise ConfigError(
                f"The grouping freezes {some(late)}, but {wrapper} already expects their gradients. "
                "Call hydra_optim.freeze(cfg, model) before wrapping the model."
            )
    for tensor in pending:
        tensor.parameter.requires_grad_(False)
        tensor.parameter.grad = None
