"""Which parameters get no weight decay, and why."""

import fnmatch
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch import nn

from hydra_optim import footprint
from hydra_optim.errors import ConfigError
from hydra_optim.grouping.keys import GroupingKeys
from hydra_optim.grouping.patterns import Selector, is_glob, paths_to
from hydra_optim.modules import without_wrappers
from hydra_optim.structure.tree import Location, NamedParameter, Part, Tree, is_embedding_layer
from hydra_optim.structure.vocabulary import EMBEDDING, POSITION, has_word

_MARK = "_no_weight_decay"


@dataclass
class NoDecayNames:
    """The names of a module's own parameters that have the mark. FSDP2 replaces a parameter, and drops its marks."""

    names: set[str]

    def undo(self, module: nn.Module) -> None:
        pass


def find_exempt(keys: GroupingKeys, select: Selector) -> dict[NamedParameter, str]:
    """Each exempt parameter, with the first reason that holds."""
    reasons: dict[NamedParameter, str] = {}
    for location, reason in _exemptions(keys, select):
        reasons.setdefault(location.parameter, reason)
    return reasons


def _exemptions(keys: GroupingKeys, select: Selector) -> Iterator[tuple[Location, str]]:
    tree = select.tree
    for location in tree.locations:
        if reason := _by_kind(keys, location):
            yield location, reason
    if keys.exempt_hinted:
        for part in tree.root.parts:
            yield from _named_by_methods(tree, part)
        _refuse_lost_marks(tree)
        for location in filter(_is_marked, tree.locations):
            yield location, f"marked with {_MARK}"
    if keys.exempt_tokens:
        for location in filter(_is_token_or_position_table, tree.locations):
            yield location, "a token or a position table"
    for word in keys.exempt_keywords:
        for location in select.containing("grouping.exempt_keywords", word):
            yield location, f"its name has the keyword {word}"


def _by_kind(keys: GroupingKeys, location: Location) -> str | None:
    """The reason, if the parameter is exempt as a bias, as part of a norm, or as a vector."""

    def is_on(key: bool | None) -> bool:
        return keys.exempt_1d if key is None else key

    is_bias = _is_bias(location)
    if is_bias and keys.exempt_bias:
        return "a bias"
    if location.owner.is_norm:
        return "in a normalisation layer" if is_on(keys.exempt_norm) else None
    if is_bias:
        return "a bias" if is_on(keys.exempt_bias) else None
    if location.parameter.value.ndim <= 1 and keys.exempt_1d:
        return "at most one dimension"
    return None


def _is_bias(location: Location) -> bool:
    """Whether the parameter is a bias, or a matrix of stacked biases as experts and attention heads have."""
    name = location.attribute
    if "bias" not in name:
        return False
    if location.parameter.value.ndim <= 1:
        return True
    return name.split("_")[-1] == "bias" and not has_word(name, POSITION)  # a `position_bias` is a table


def _is_token_or_position_table(location: Location) -> bool:
    """Judged by names. A layer's `weight` counts only in a position table: not a vocabulary or a patch projection."""
    name = location.attribute
    if "weight" in name or name.endswith("proj"):
        return is_embedding_layer(location.owner) and has_word(location.owner.name, POSITION)
    return has_word(name, EMBEDDING, POSITION)


def _named_by_methods(tree: Tree, part: Part) -> Iterator[tuple[Location, str]]:
    """The parameters that `part`'s `no_weight_decay` and `no_weight_decay_keywords` name, relative to `part`."""
    hints = set(_call_hint_method(part, "no_weight_decay"))
    words = _call_hint_method(part, "no_weight_decay_keywords")
    if not hints and not words:
        return
    globs = [re.compile(fnmatch.translate(hint)) for hint in hints if is_glob(hint)]
    for location in tree.under(part):
        name = part.relative(location.name)
        paths = {*paths_to(name), part.relative(location.plain_name)}
        if paths & hints or any(glob.match(path) for glob in globs for path in paths):
            yield location, f"named by {part}'s no_weight_decay"
        elif any(word in name for word in words):
            yield location, f"named by {part}'s no_weight_decay_keywords"


def _call_hint_method(part: Part, name: str) -> list[str]:
    method = part.method(name)
    answer: Any = method() if method else None
    hints = [answer] if isinstance(answer, str) else answer or ()
    return list(map(without_wrappers, hints))


def _is_marked(location: Location) -> bool:
    remembered = footprint.mark_on(location.owner.module, NoDecayNames)
    was_marked = remembered is not None and location.attribute in remembered.names
    return bool(getattr(location.parameter.value, _MARK, was_marked))


def remember_marks(tree: Tree) -> None:
    """Note the marked parameters on their modules, before a wrapper replaces them."""
    for part in tree.root.parts:
        names = {location.attribute for location in part.own if _is_marked(location)}
        if names or _sets_marks(part.module):
            footprint.add_mark(part.module, NoDecayNames(names))


def _refuse_lost_marks(tree: Tree) -> None:
    """Refuse a module that marks its parameters, if FSDP2 has replaced them and nothing remembers which."""
    sharded = [part for top, wrapper in tree.parallel if wrapper == "FSDP" for part in top.parts]
    for part in sharded:
        is_unknown = _sets_marks(part.module) and not footprint.mark_on(part.module, NoDecayNames)
        if is_unknown and not any(map(_is_marked, tree.under(part))):
            raise ConfigError(
                f"{part} ({part.kind}) marks parameters with {_MARK}, and fully_shard has dropped the marks. "
                "Call hydra_optim.freeze(cfg, model) before sharding the model."
            )


def _sets_marks(module: nn.Module) -> bool:
    """Whether the module's constructor names the mark, as Mamba's does."""
    constructors = (vars(base).get("__init__") for base in type(module).__mro__)
    return any(_MARK in function.__code__.co_names for function in constructors if isinstance(function, FunctionType))
