"""The levels of one trunk, and reading them from a timm model's own `group_matcher`."""

from dataclasses import dataclass, field
from typing import Any

from hydra_optim.structure.tree import Location, Part, Tree
from hydra_optim.structure.trunks import Trunk

STEM_LEVEL = 0

_UNMATCHABLE_NAME = "\0"  # stands in for a missing classifier: timm puts a name that nothing matches in the head
_MIN_HEAD_LEVEL = 2  # above a stem and one block


@dataclass(eq=False)
class Numbering:
    """The stem is level 0, the blocks are 1 to N, and `top` is N + 1. What `levels` doesn't list is head."""

    scope: Part  # the module that holds the trunk
    top: int
    levels: dict[Location, int]
    source: str  # what gave the levels, as a plan shows it
    trunk: Trunk | None = None  # None if the levels were given, and not found
    by_convention: set[Location] = field(default_factory=set)  # placed as a published recipe does, not as data flows


def number_by_matchers(tree: Tree, part: Part) -> list[Numbering]:
    """A numbering for each outermost timm model under `part`."""
    if numbering := _number_by_matcher(tree, part):
        return [numbering]
    return [numbering for child in part.children for numbering in number_by_matchers(tree, child)]


def _number_by_matcher(tree: Tree, part: Part) -> Numbering | None:
    """A timm model's levels as its `group_matcher` gives them, whether or not it has its classifier."""
    group_matcher = part.method("group_matcher")
    try:
        matcher = group_matcher(coarse=False) if group_matcher else None
    except NotImplementedError:
        matcher = None
    if not matcher:
        return None
    from timm.models._manipulate import group_with_matcher

    names = {location: part.relative(location.plain_name) for location in tree.under(part)}
    head_names = [f"{name}.weight" for name in classifier_names(part)] or [_UNMATCHABLE_NAME]
    named = ((name, None) for name in [*names.values(), *head_names])
    found: dict[str, int] = group_with_matcher(named, matcher, reverse=True)
    top = max(found[name] for name in head_names)
    if top < _MIN_HEAD_LEVEL:  # the matcher doesn't describe this module, which may be a subclass that renamed things
        return None
    levels = {location: found[name] for location, name in names.items() if found[name] < top}
    # timm counts tokens as stem even where they join late, as CaiT's class token does.
    tokens = {location for location, level in levels.items() if level == STEM_LEVEL and location.owner is part}
    return Numbering(part, top, levels, "group_matcher", by_convention=tokens)


def classifier_names(part: Part) -> list[str]:
    """The paths of a timm model's classifiers, relative to the model."""
    names: Any = vars(part.module).get("pretrained_cfg", {}).get("classifier")
    if names:
        return [names] if isinstance(names, str) else list(names)
    get_classifier = part.method("get_classifier")
    try:
        modules = get_classifier() if get_classifier else ()
    except AttributeError:  # a subclass has deleted it
        return []
    modules = modules if isinstance(modules, tuple) else (modules,)
    return [part.relative(inner.path) for inner in part.walk() if inner.module in modules]
