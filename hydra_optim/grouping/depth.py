"""Where layer decay gets its levels: from the user's list or the model's structure."""

from collections.abc import Iterator
from dataclasses import dataclass

from hydra_optim.errors import ConfigError, some
from hydra_optim.grouping.conventions import CONVENTIONS, fitting_option
from hydra_optim.grouping.levels import Levels, combine, number_trunks
from hydra_optim.grouping.new_weights import note_doubts
from hydra_optim.grouping.patterns import Selector, as_pattern
from hydra_optim.structure.placement import Numbering
from hydra_optim.structure.tree import Location, NamedParameter, Part, Tree
from hydra_optim.structure.view import ModelView


@dataclass(frozen=True)
class LevelSource:
    """The grouping's name, which chooses a convention, and its keys `backbone` and `layers`."""

    option: str
    backbone: list[str]
    layers: list[list[str]]

    def levels(self, view: ModelView, select: Selector, frozen: set[NamedParameter]) -> Levels:
        if self.layers:
            return combine(view.tree, [self._number_by_patterns(select)], frozen)
        numberings = self._keep_fitting(view.tree, self.read(view, select, frozen), frozen)
        if self.backbone:
            self._check_backbone_is_whole(view, select.silent(), numberings, frozen)
        return combine(view.tree, numberings, frozen)

    def roots(self, select: Selector) -> list[Part]:
        """The parts to number. The rest is head."""
        if not self.backbone:
            return [select.tree.root]
        return [part for pattern in self.backbone for part in select.parts("grouping.backbone", pattern)]

    def read(self, view: ModelView, select: Selector, frozen: set[NamedParameter]) -> list[Numbering]:
        """The levels that the model's structure gives."""
        roots = self.roots(select)
        if not roots:
            raise self._no_blocks(f"grouping.backbone={self.backbone}")
        numberings = []
        for root in roots:
            if not (found := number_trunks(view, root, CONVENTIONS[self.option], frozen)):
                raise self._no_blocks(f"{root} ({root.kind})")
            numberings += found
        if not self.backbone and not self.layers:  # either says what is pretrained
            note_doubts(view.tree, numberings)
        return numberings

    def line_for(self, tree: Tree, numberings: list[Numbering]) -> str:
        """The overrides that give the levels of `numberings`."""
        override = _layers_override(tree, combine(tree, numberings, ()))
        return f"grouping.backbone=null {override}" if self.backbone else override

    def _number_by_patterns(self, select: Selector) -> Numbering:
        levels: dict[Location, int] = {}
        for level, patterns in enumerate(self.layers):
            for pattern in patterns:
                for location in select.locations("grouping.layers", pattern):
                    if levels.setdefault(location, level) != level:
                        raise ConfigError(
                            f"grouping.layers puts {location.name} at level {levels[location]} and, by {pattern}, at "
                            f"level {level}. Narrow one of the patterns: a module's path needs no *."
                        )
        if not levels:
            raise self._no_blocks(f"grouping.layers={self.layers}")
        return Numbering(select.tree.root, len(self.layers), levels, "grouping.layers")

    def _keep_fitting(self, tree: Tree, numberings: list[Numbering], frozen: set[NamedParameter]) -> list[Numbering]:
        """The trunks of the option's kind. Any other is an error, unless it is frozen and beside one that fits."""
        kind = CONVENTIONS[self.option].model_kind
        if not kind:
            return numberings
        fitting = [numbering for numbering in numberings if fitting_option(tree, numbering) == self.option]
        for numbering in numberings:
            if numbering in fitting:
                continue
            if fitting and frozen.issuperset(tree.parameters_of(numbering.scope)):
                continue
            if fitting:
                fix = f"grouping=layer_decay, or name the {kind} alone with grouping.backbone={fitting[0].scope}"
            elif len(numberings) > 1:
                fix = "grouping=layer_decay"
            else:
                fix = f"grouping={fitting_option(tree, numbering)}"
            blocks = f"the blocks {numbering.trunk}" if numbering.trunk else "no blocks"
            raise ConfigError(
                f"grouping={self.option} needs a {kind}, and {numbering.scope} ({numbering.scope.kind}, with {blocks}) "
                f"isn't one. Use {fix}."
            )
        return fitting

    def _check_backbone_is_whole(
        self, view: ModelView, select: Selector, numberings: list[Numbering], frozen: set[NamedParameter]
    ) -> None:
        """Refuse a `grouping.backbone` by which a piece of the backbone would train at the head's learning rate."""
        numbered = {parameter for root in self.roots(select) for parameter in view.tree.parameters_of(root)}
        in_head = [parameter for parameter in view.tree.parameters if parameter not in numbered]
        in_head = [parameter for parameter in in_head if parameter not in frozen]
        selected = select.parameters("grouping.backbone", self.backbone)
        if loose := [parameter.name for parameter in in_head if parameter in selected]:
            raise ConfigError(
                f"grouping.backbone selects {some(loose)}, but only whole modules are numbered, so that would train at "
                "the head's learning rate. List the levels in grouping.layers."
            )
        stemless = [numbering.scope for numbering in numberings if not numbering.stem]
        inputs = [parameter.name for parameter in in_head if view.roles[parameter] == "embedding"]
        if stemless and inputs:
            raise ConfigError(
                f"grouping.backbone names {some(stemless)}, with blocks but no stem, so {some(inputs)} would train at "
                "the head's learning rate. Name a module that holds both, or list the levels in grouping.layers."
            )

    def _no_blocks(self, where: str) -> ConfigError:
        return ConfigError(
            f"grouping={self.option} found no repeated blocks in {where}. List the levels from stem to last block in "
            "grouping.layers, or do without depth: grouping=no_decay."
        )


def _layers_override(tree: Tree, levels: Levels) -> str:
    """`grouping.layers=...` with the same learning rates as `levels`, quoted for a shell."""
    by_depth: list[list[str]] = [[] for _ in range(max(level.depth for level in levels.values()) + 1)]
    for path, depth in _fewest_paths(tree, tree.root, levels):
        by_depth[depth].append(as_pattern(path))
    items = [paths[0] if len(paths) == 1 else f"[{','.join(paths)}]" for paths in reversed(by_depth[1:])]
    return f"'grouping.layers=[{','.join(items)}]'"


def _fewest_paths(tree: Tree, part: Part, levels: Levels) -> Iterator[tuple[str, int]]:
    """The outermost modules and parameters under `part` that lie at a single depth, each with that depth."""
    depths = {levels[parameter].depth for parameter in tree.parameters_of(part)}
    if len(depths) == 1:
        yield part.path, depths.pop()
        return
    for location in part.own:
        yield location.name, levels[location.parameter].depth
    for child in part.children:
        yield from _fewest_paths(tree, child, levels)
