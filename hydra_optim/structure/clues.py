"""How a model's modules follow each other: guessed from their names, or known from the data flow."""

import math
from collections import defaultdict
from itertools import pairwise

from torch import nn

from hydra_optim.structure.flow import Flow
from hydra_optim.structure.tree import Part, has_twin, is_container
from hydra_optim.structure.vocabulary import PARALLEL, has_word, split_number


class NameClues:
    """Without a pass, modules are taken to run in the order of their declaration."""

    def position(self, part: Part) -> float:
        """A key that sorts parts in the order in which they run."""
        return part.span.start

    def sequences(self, part: Part) -> list[list[Part]]:
        """The sequences among a part's children: all of a container's, or `layer1`, `layer2` and so on."""
        if is_container(part):
            return [part.children]
        families = defaultdict(list)
        for child in part.children:
            prefix, number = split_number(child.name)
            if number is not None:
                families[prefix].append(child)
        return [sorted(family, key=_number) for family in families.values()]

    def side_by_side(self, members: list[Part]) -> bool:
        """Whether these siblings all work on the same input, as experts and attention heads do."""
        first = members[0]
        return has_word(first.name, PARALLEL) or bool(first.parent and has_word(first.parent.name, PARALLEL))

    def split_chains(self, members: list[Part]) -> list[list[Part]]:
        """`members`, cut wherever one doesn't feed the next."""
        return [members]


class FlowClues(NameClues):
    """With a pass, declaration and names give the order only of the modules that it didn't reach."""

    def __init__(self, flow: Flow):
        self.flow = flow
        # A tied parameter stands in several modules, so it tells nothing about any one of them.
        self._first_steps: dict[int, int] = {}  # by the parameter's place in `tree.locations`
        marks = [0] * len(flow.steps)
        for at, location in enumerate(flow.tree.locations):
            if location.parameter in flow.uses and len(location.parameter.locations) == 1:
                step = self._first_steps[at] = flow.uses[location.parameter][0]
                marks[step] |= 1 << at
        self._upstream = flow.upstream(marks)

    def _steps(self, part: Part) -> list[int]:
        return [self._first_steps[at] for at in part.span if at in self._first_steps]

    def reached(self, part: Part) -> bool:
        return any(at in self._first_steps for at in part.span)

    def feeds(self, earlier: Part, later: Part) -> bool:
        mask = ((1 << len(earlier.span)) - 1) << earlier.span.start  # a bit for each parameter of `earlier`
        return any(self._upstream[step] & mask for step in self._steps(later))

    def position(self, part: Part) -> float:
        return min(self._steps(part), default=math.inf)

    def sequences(self, part: Part) -> list[list[Part]]:
        """The sequences that names give, and also siblings of one class, whatever their names. In running order."""
        families = super().sequences(part)
        # Within one of several numbered twins, modules of one class are the pieces of a block.
        if not is_container(part) and not any(map(_is_numbered_twin, part.lineage())):
            families = [family for family in families if len(family) > 1]
            taken = {child for family in families for child in family}
            by_class = defaultdict(list)
            for child in part.children:
                if child not in taken and self.reached(child) and _could_be_unnumbered_block(child):
                    by_class[child.kind].append(child)
            families += by_class.values()
        return [self._in_running_order(family) for family in families]

    def _in_running_order(self, members: list[Part]) -> list[Part]:
        """`members`, sorted by when they ran. Those that weren't reached keep their places."""
        reached = iter(sorted(filter(self.reached, members), key=self.position))
        return [next(reached) if self.reached(member) else member for member in members]

    def side_by_side(self, members: list[Part]) -> bool:
        reached = list(filter(self.reached, members))
        if len(reached) < 2:
            return super().side_by_side(members)
        return not any(self.feeds(earlier, later) for earlier, later in pairwise(reached))

    def split_chains(self, members: list[Part]) -> list[list[Part]]:
        chains: list[list[Part]] = [[]]
        previous = None
        for member in members:
            if self.reached(member):
                if previous and not self.feeds(previous, member):
                    chains.append([])
                previous = member
            chains[-1].append(member)
        return chains


def _is_numbered_twin(part: Part) -> bool:
    return split_number(part.name)[1] is not None and has_twin(part)


def _could_be_unnumbered_block(part: Part) -> bool:
    """Whether `part` could be a block without a number in its name. A ModuleList can't, since it is never called."""
    if part.is_layer:
        # A layer within a list's member is a piece of that member, as ALBERT's `query` is.
        return not any(above.name.isdecimal() for above in part.lineage())
    return not isinstance(part.module, nn.ModuleList)


def _number(part: Part) -> int:
    return split_number(part.name)[1] or 0
