"""Giving each tensor of one trunk its level."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch import nn

from hydra_optim.structure.stacks import is_container, sequences
from hydra_optim.structure.tree import Part, Tree, Use, is_embedding, is_norm
from hydra_optim.structure.trunks import Trunk, reads_input
from hydra_optim.structure.vocabulary import EMBEDDING, HEAD, NORM, POSITION, STEM, TRANSITION, numbered, says


@dataclass
class Numbering:
    """The levels in one trunk. A use that isn't listed is the head's, at `top`."""

    trunk: Part
    top: int
    levels: dict[Use, int]
    source: str


def by_matcher(tree: Tree, part: Part) -> Numbering | None:
    """A timm model's levels as its `group_matcher` gives them, whether or not it has its classifier."""
    hook = part.hook("group_matcher")
    try:
        matcher = hook(coarse=False) if hook else None
    except NotImplementedError:
        matcher = None
    if not matcher:
        return None
    from timm.models._manipulate import group_with_matcher

    uses = {use.name[len(part.path) :].lstrip("."): use for use in tree.under(part)}
    probes = [f"{name}.weight" for name in classifier_names(part)] or ["\0"]
    levels: dict[str, int] = group_with_matcher(((name, None) for name in [*uses, *probes]), matcher, reverse=True)
    top = max(levels[name] for name in probes)
    if top < 2:  # it doesn't describe this module, which may be a subclass that renamed things
        return None
    return Numbering(part, top, {use: min(levels[name], top) for name, use in uses.items()}, "group_matcher")


def classifier_names(part: Part) -> list[str]:
    """The paths of a timm model's classifiers, relative to the model."""
    names: Any = vars(part.module).get("pretrained_cfg", {}).get("classifier")
    if names:
        return [names] if isinstance(names, str) else list(names)
    found = part.hook("get_classifier")
    try:
        modules = found() if found else ()
    except AttributeError:  # a subclass has deleted it
        return []
    modules = modules if isinstance(modules, tuple) else (modules,)
    return [inner.path[len(part.path) :].lstrip(".") for inner in part.walk() if inner.module in modules]


def by_structure(tree: Tree, trunk: Trunk, *, join_earlier: bool = False) -> Numbering:
    """Blocks are 1..N, what comes before them 0, and what lies between two takes the level of one of them.

    That is the one in its own stage, or the earlier one with `join_earlier`.
    """
    placer = _Placer(trunk, join_earlier)
    above_blocks = {part for block in trunk.stack.blocks for part in block.lineage()}
    levels: dict[Use, int] = {}

    def visit(part: Part, parent: Part) -> None:
        if part in placer.level_of or part not in above_blocks:
            levels.update(dict.fromkeys(tree.under(part), placer.place_part(part, parent)))
            return
        levels.update({use: placer.place_tensor(use) for use in part.uses})
        for child in part.children:
            visit(child, part)

    visit(trunk.scope, trunk.scope)
    for part, level in placer.companions().items():
        levels.update(dict.fromkeys(tree.under(part), level))
    return Numbering(trunk.scope, placer.top, levels, "structure")


class _Placer:
    """Decides the level of whatever in a trunk is not a block."""

    def __init__(self, trunk: Trunk, join_earlier: bool):
        self._stack, self._join_earlier = trunk.stack, join_earlier
        self.level_of = {block: level for level, block in enumerate(trunk.stack.blocks, 1)}
        self.top = len(self.level_of) + 1
        self._declared = sorted(self.level_of, key=lambda block: block.span.start)
        self._starts = [block.span.start for block in self._declared]
        self._core = _core(trunk)

    def place_part(self, part: Part, parent: Part) -> int:
        if part in self.level_of:
            return self.level_of[part]
        passed = bisect_right(self._starts, part.span.start)
        if says(part.name, HEAD) and (part.matrices or not 0 < passed < len(self._starts)):
            return self.top
        last = self._declared[-1]
        if last.is_layer and is_norm(part) and parent is last.parent and part.span.start == last.span.stop:
            return self.level_of[last]  # where bare layers are the blocks, the norm belongs to its layer
        looks_stem = says(part.name, STEM) or (part.is_layer and is_embedding(part))
        return self._place(parent, passed, looks_stem)

    def place_tensor(self, use: Use) -> int:
        """A module's own tensors have no order among its children. Those with a shape are taken for tokens."""
        passed = bisect_left(self._starts, use.owner.span.start)
        shaped = use.tensor.parameter.ndim > 1 and "proj" not in use.local
        if not passed and (says(use.local, HEAD) or not (shaped or says(use.local, STEM))):
            return self.top
        return self._place(use.owner, passed, says(use.local, STEM))

    def _place(self, parent: Part, passed: int, looks_stem: bool) -> int:
        """`passed` counts the blocks that are declared before it."""
        if 0 < passed < len(self._declared):
            before, after = self._declared[passed - 1 : passed + 1]
            own_stage = parent.holds(before) and not parent.holds(after)
            return self.level_of[before if self._join_earlier or own_stage else after]
        inside = self._core.holds(parent)
        return 0 if (inside and (looks_stem or not passed)) or (looks_stem and not passed) else self.top

    def companions(self) -> dict[Part, int]:
        """Layers declared apart from the stages that they go with: `downsample_layers.2`, `patch_embed3`."""
        home, stages = self._stack.home, self._stack.members
        if is_container(home) and home.parent is not None:
            lists = [other for other in home.parent.children if other is not home and _is_list(other)]
            families = {other.name: other.children for other in lists}
        else:
            numbers = {numbered(stage.name)[1] for stage in stages}
            families = {
                numbered(family[0].name)[0]: family
                for family in sequences(home)
                if all(part not in stages and numbered(part.name)[1] in numbers for part in family)
            }
        found = {}
        for name, family in families.items():
            follows = says(name, NORM)
            missing = len(stages) - len(family)
            if not (follows or says(name, EMBEDDING, TRANSITION)) or says(name, HEAD):
                continue
            if missing not in (0, 1) or (len(family) < 2 and not is_container(home)):
                continue
            for at, part in enumerate(family, 0 if follows else missing):
                first = self._first_level(stages[at])
                if follows:
                    found[part] = self._first_level(stages[at + 1]) - 1 if at + 1 < len(stages) else self.top
                else:
                    found[part] = first - 1 if first == 1 or self._join_earlier else first
        return found

    def _first_level(self, stage: Part) -> int:
        return self.level_of[self._declared[bisect_left(self._starts, stage.span.start)]]


def _is_list(part: Part) -> bool:
    """A Sequential runs its members itself, so they can't be spread over the stages."""
    return isinstance(part.module, nn.ModuleList)


def _core(trunk: Trunk) -> Part:
    """The network proper: the smallest part with the blocks and an input. Wrappers add only heads to it."""
    way = [part for part in trunk.stack.blocks[0].lineage() if trunk.scope.holds(part)]
    for inner, part in pairwise(way):
        before = part.children[: part.children.index(inner)]
        if any(reads_input(child) and not says(child.name, POSITION) for child in before):
            return part
    return trunk.scope
