"""What sets a parameter's learning rate. Each scaling gives factors with their reasons, and the plan applies all."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from hydra_optim.errors import ConfigError, some
from hydra_optim.grouping.depth import LevelSource
from hydra_optim.grouping.level_check import EXAMPLE, LevelCheck
from hydra_optim.grouping.levels import Level
from hydra_optim.grouping.patterns import Selector
from hydra_optim.grouping.plan import Place, PlanCheck, PlanEntry
from hydra_optim.grouping.rules import Rules, multipliers, setting
from hydra_optim.structure.placement import STEM_LEVEL
from hydra_optim.structure.tree import NamedParameter, Part, Tree, classifier_names
from hydra_optim.structure.trunks import looks_like_input
from hydra_optim.structure.view import ModelView
from hydra_optim.structure.vocabulary import STEM, has_word


@dataclass(frozen=True)
class Factor:
    """One change to a parameter's learning rate."""

    value: float
    reason: str
    place: Place | None = None  # where in the model the parameter is, if the scaling knows
    is_absolute: bool = False  # `value` replaces the learning rate so far

    def applied_to(self, lr: float) -> float:
        return self.value if self.is_absolute else lr * self.value


Factors = Iterator[tuple[NamedParameter, Factor]]


class LrScaling:
    def factors(self, view: ModelView, select: Selector, frozen: set[NamedParameter], lr: float) -> Factors:
        """Any number of factors for each parameter, in the order in which they apply. `lr` is the optimizer's."""
        raise NotImplementedError

    def notes(self, entries: list[PlanEntry]) -> list[str]:
        """What is right but surprising in the finished entries."""
        return []

    def check(self, view: ModelView, entries: list[PlanEntry]) -> PlanCheck | None:
        """The check of the finished entries against the data flow, if the scaling has guessed anything."""
        return None


class UniformScaling(LrScaling):
    """One learning rate."""

    def factors(self, view: ModelView, select: Selector, frozen: set[NamedParameter], lr: float) -> Factors:
        factor = Factor(1, "learning rate: optimizer.lr")
        return ((parameter, factor) for parameter in view.tree.parameters)


@dataclass(frozen=True)
class RuleScaling(LrScaling):
    """The rules' `lr`, and then each `lr_mult`."""

    matched: dict[NamedParameter, Rules]

    def factors(self, view: ModelView, select: Selector, frozen: set[NamedParameter], lr: float) -> Factors:
        for parameter, rules in self.matched.items():
            if parameter in frozen:
                continue
            if fixed := setting(parameter, rules, "lr"):
                reason = f"learning rate {fixed.value:g} by rule {fixed.rule}"
                yield parameter, Factor(fixed.value, reason, is_absolute=True)
            for rule, value in multipliers(rules, "lr_mult"):
                yield parameter, Factor(value, f"learning rate times {value:g} by rule {rule}")


@dataclass(frozen=True)
class DepthScaling(LrScaling):
    """Layer decay: each level has `decay` times the learning rate of the one above."""

    source: LevelSource
    decay: float
    min_scale: float
    verify: str

    def factors(self, view: ModelView, select: Selector, frozen: set[NamedParameter], lr: float) -> Factors:
        at_level = functools.cache(self._at_level)
        for parameter, level in self.source.levels(view, select, frozen).items():
            yield parameter, at_level(level)

    def notes(self, entries: list[PlanEntry]) -> list[str]:
        if len({entry.place.depth for entry in entries if not entry.frozen}) > 1:
            return []
        return ["All that trains is at one level, so layer decay gives it one learning rate."]

    def check(self, view: ModelView, entries: list[PlanEntry]) -> PlanCheck:
        for entry in entries:
            if entry.uses_level and entry.level and entry.level.doubt:
                raise ConfigError(entry.level.doubt)
        if self.verify == "off":
            return PlanCheck("unchecked", "grouping.verify is off")
        check = LevelCheck(view.tree, entries, self.source, raises=self.verify == "error")
        if view.flow:
            check.hold_against(view, EXAMPLE)
        return check

    def _at_level(self, level: Level) -> Factor:
        name = {STEM_LEVEL: "stem", level.top: "head"}.get(level.level, f"level_{level.level}")
        reason = f"level {level.level} of {level.top}"
        if level.trunk:
            name, reason = f"{level.trunk}.{name}", f"{reason} in {level.trunk}"
        reason += f" (by {level.source})"
        scale = self.decay**level.depth
        if scale < self.min_scale:
            scale, reason = self.min_scale, f"{reason}, raised to min_scale"
        return Factor(scale, reason, Place(name, level.depth, level))


@dataclass(frozen=True)
class BackboneScaling(LrScaling):
    """One learning rate for the backbone, and one for the head."""

    patterns: list[str]
    lr_mult: float
    head_lr: float | None

    def factors(self, view: ModelView, select: Selector, frozen: set[NamedParameter], lr: float) -> Factors:
        slow = Factor(self.lr_mult, f"backbone: learning rate times {self.lr_mult:g}", Place("backbone", 1))
        head = Factor(1, "head: optimizer.lr", Place("head"))
        if self.head_lr is not None:
            head = Factor(self.head_lr, "head: grouping.head_lr", Place("head"), is_absolute=True)
        try:
            backbone = self._find_backbone(view, select, frozen)
        except ConfigError:
            if self.patterns or slow.applied_to(lr) != head.applied_to(lr):
                raise
            backbone = set()  # with one learning rate for both, none is needed
            head = Factor(head.value, "learning rate: the same for the backbone and the head", None, head.is_absolute)
        return ((parameter, slow if parameter in backbone else head) for parameter in view.tree.parameters)

    def _find_backbone(self, view: ModelView, select: Selector, frozen: set[NamedParameter]) -> set[NamedParameter]:
        if self.patterns:
            found = select.parameters("grouping.backbone", self.patterns)
        else:
            found = _backbone_by_name(view, frozen)
        if len(found) == len(view.tree.parameters):
            select.complain(f"grouping.backbone={self.patterns or 'null'} takes every parameter and leaves no head.")
        return found


def _backbone_by_name(view: ModelView, frozen: set[NamedParameter]) -> set[NamedParameter]:
    """The outermost modules that are called `backbone`, are called `encoder`, or are timm models."""
    tree = view.tree
    tier = [tree.root]  # all parts at one depth of nesting
    while tier:
        if named := [part for part in tier if part.name == "backbone"]:
            return {parameter for part in named for parameter in tree.parameters_of(part)}
        if named := [part for part in tier if part.name == "encoder"]:
            stems = {parameter for part in named for parameter in _stem_outside(view, part, frozen)}
            return stems | {parameter for part in named for parameter in tree.parameters_of(part)}
        if models := [part for part in tier if part.method("get_classifier")]:
            return {parameter for part in models for parameter in _parameters_without_classifier(tree, part)}
        tier = [child for part in tier for child in part.children]
    raise ConfigError(
        "grouping=backbone_head found no timm model, and no module called backbone or encoder. Set "
        f"grouping.backbone to patterns; the model has {some((part.name for part in tree.root.children), 12)}."
    )


def _parameters_without_classifier(tree: Tree, model: Part) -> set[NamedParameter]:
    prefix = f"{model.path}." if model.path else ""
    heads = tuple(f"{prefix}{name}." for name in classifier_names(model))
    return {location.parameter for location in tree.under(model) if not location.name.startswith(heads)}


def _stem_outside(view: ModelView, encoder: Part, frozen: set[NamedParameter]) -> list[NamedParameter]:
    """The embeddings beside an `encoder` that is only the blocks, as BERT's is. Without a flow, they are an error."""
    parent, tree = encoder.parent, view.tree
    if parent is None or looks_like_input(encoder):
        return []
    earlier = [part for part in parent.children[: parent.children.index(encoder)] if looks_like_input(part)]
    # These are less certain: a projection head may be called `embedding`, too.
    layers = [part for part in parent.children if part.is_layer and looks_like_input(part)]
    tables = {location.name: [location.parameter] for location in parent.own if has_word(location.attribute, STEM)}
    candidates = tables | {part.path: tree.parameters_of(part) for part in (*earlier, *layers)}
    feeds = {path: _feeds(view, members, encoder) for path, members in candidates.items()}

    unknown = [path for path, members in candidates.items() if feeds[path] is None]
    if stems := [part for part in earlier if part.path in unknown]:
        names = [location.name for location in parent.own] + [part.path for part in (*earlier, encoder)]
        raise ConfigError(
            f"grouping=backbone_head would take {encoder} for the backbone, and train {stems[0]} as a head. "
            f"Name the whole backbone: 'grouping.backbone=[{parent.path or ','.join(names)}]'."
        )
    if likely_stems := [path for path in unknown if not frozen.issuperset(candidates[path])]:
        backbone = [*(path for path in candidates if feeds[path]), *likely_stems, encoder.path]
        raise ConfigError(
            f"grouping=backbone_head would take {encoder} for the backbone, and train {some(likely_stems)} as a head. "
            f"If that feeds the encoder, set 'grouping.backbone=[{','.join(backbone)}]'. If not, "
            f"set grouping.backbone={encoder.path}."
        )
    return [parameter for path, members in candidates.items() if feeds[path] for parameter in members]


def _feeds(view: ModelView, parameters: list[NamedParameter], part: Part) -> bool | None:
    """Whether the data goes from `parameters` into `part`. None unless a pass met both."""
    flow = view.flow
    if flow is None:
        return None
    sources = {step for parameter in parameters for step in flow.uses.get(parameter, ())}
    targets = flow.steps_of(view.tree.parameters_of(part))
    if not sources or not targets:
        return None
    is_fed = flow.upstream([step in sources for step in range(len(flow.steps))])
    return any(is_fed[step] for step in targets)
