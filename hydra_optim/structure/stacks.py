"""Finding the repeated blocks of a model from its structure alone."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise

from torch import nn

from hydra_optim.structure.tree import Part, convolutions
from hydra_optim.structure.vocabulary import BLOCK, HEAD, OPERATION, PARALLEL, STEM, TRANSITION, numbered, says


@dataclass(eq=False)
class Stack:
    """Blocks that run one after another. `members` are the children of `home` that hold them."""

    blocks: list[Part]
    home: Part
    members: list[Part]

    @property
    def anchor(self) -> Part:
        """The smallest part that holds all the blocks."""
        return self.members[0] if len(self.members) == 1 else self.home

    def __str__(self) -> str:
        return f"{self.blocks[0]} to {self.blocks[-1]}"


def is_container(part: Part) -> bool:
    if isinstance(part.module, nn.Sequential | nn.ModuleList):
        return True
    return bool(part.children) and all(child.name.isdecimal() for child in part.children)


def sequences(part: Part) -> list[list[Part]]:
    """The sequences among a part's children: all of a container's, or `layer1`, `layer2` and so on."""
    if is_container(part):
        return [part.children]
    families = defaultdict(list)
    for child in part.children:
        stem, number = numbered(child.name)
        if number is not None:
            families[stem].append(child)
    return [sorted(found, key=lambda child: numbered(child.name)[1] or 0) for found in families.values()]


class Finder:
    """A block is a member of a sequence that has `least` matrices or more, and no blocks inside it.

    A member with blocks inside is a stage. Parts in `skipped` aren't looked at.
    """

    def __init__(self, root: Part, skipped: Collection[Part], least: int):
        self._skipped, self._least = skipped, least
        self._layouts: dict[Part, frozenset[str]] = {}
        # A stage of one block is known by its class, from the stages that have more.
        self._stage_kinds: set[str] = set()
        self._stages: set[Part] = set()
        self._doubtful: set[Part] = set()  # has a run inside, but mostly other layers
        self._note_stages(root)
        # Likewise, a block with too few matrices is known by its class, from a first search.
        self._block_kinds: set[str] = set()
        for _ in range(2):
            self.stacks = [stack for stack in map(_trim, self._search(root)) if stack.blocks]
            blocks = [block for stack in self.stacks if len(stack.blocks) > 1 for block in stack.blocks]
            self._block_kinds = {block.kind for block in blocks if not is_container(block)}

    def _could_be_block(self, part: Part) -> bool:
        if part.is_layer or part.matrices < self._least or part in self._skipped:
            return False
        if self._least > 1 and says(part.name, OPERATION):
            return False
        joins = says(part.kind, TRANSITION, STEM) and not says(part.kind, BLOCK)
        return not joins and not says(part.name, TRANSITION, STEM)

    def _alike(self, one: Part, other: Part) -> bool:
        """Of one class, and mostly of the same layers: a stage's first block often has a few more."""
        if one.kind != other.kind:
            return False
        for part in (one, other):
            if part not in self._layouts:
                paths = (f"{layer.path[len(part.path) :]}:{layer.matrices}" for layer in part.layers())
                self._layouts[part] = frozenset(paths)
        a, b = self._layouts[one], self._layouts[other]
        return 2 * len(a & b) >= len(a | b)

    def _note_stages(self, part: Part) -> list[list[Part]]:
        """Mark the parts that have a run of blocks inside. Returns the runs under `part`."""
        if part.is_layer or part in self._skipped or part.matrices < self._least:
            return []
        runs = [run for child in part.children for run in self._note_stages(child)]
        for family in sequences(part):
            run = [child for child in family if self._could_be_block(child)]
            # `window_attention` and `grid_attention` are steps of one block; `0` and `1` are two blocks.
            run = [child for child in run if numbered(child.name)[1] is not None]
            repeats = any(self._alike(*pair) for pair in pairwise(run))
            most = part.matrices - sum(child.matrices for child in run) <= 1
            if is_container(part):
                runs += [run] if repeats or (len(run) == 1 and most) else []
            elif repeats and most and (says(run[0].name, BLOCK) or not says(part.kind, BLOCK)):
                runs.append(run)
        runs = [run for run in runs if self._makes_stage(run, part)]
        inner = {layer for run in runs for block in run for layer in block.layers() if layer.matrices}
        if runs and 2 * len(inner) < part.matrices:
            self._doubtful.add(part)
        elif runs:
            self._stages.add(part)
            if not is_container(part) and any(len(run) > 1 for run in runs):
                self._stage_kinds.add(part.kind)
        return runs

    def _makes_stage(self, run: list[Part], part: Part) -> bool:
        """Experts and attention heads are alike too, but stand side by side inside one block."""
        home = run[0].parent
        if home is None or says(home.name, PARALLEL) or says(run[0].name, PARALLEL):
            return False
        normed = any(block.norms for block in run)
        if len(run) == 1:
            return home is part or (normed and part.matrices - run[0].matrices <= 1)
        return normed or not part.norms or home is part or self._least == 1

    def _search(self, part: Part) -> list[Stack]:
        """The stacks under `part`. Those in the members of one sequence are joined."""
        if part.is_layer or part in self._skipped:
            return []
        found: dict[Part, list[Stack]] = {}
        joined = []
        for family in sequences(part):
            for at, child in enumerate(family):
                block = self._is_block(child, family[max(0, at - 1) : at] + family[at + 1 : at + 2], part)
                found[child] = [Stack([child], part, [child])] if block else self._search(child)
                found[child] = _without_side_stacks(child, found[child]) if len(family) > 1 else found[child]
            members = [child for child in family if len(found[child]) == 1 and _continues(child, found, part)]
            if len(members) > 1:
                blocks = [block for member in members for block in found[member].pop().blocks]
                joined.append(Stack(blocks, part, members))
        for child in part.children:
            joined += found[child] if child in found else self._search(child)
        return joined

    def _is_block(self, part: Part, neighbours: list[Part], parent: Part) -> bool:
        if part.kind in self._block_kinds and part not in self._skipped:
            return is_container(parent) or bool(neighbours)
        if not self._could_be_block(part) or part in self._stages or part.kind in self._stage_kinds:
            return False
        if any(part.holds(skipped) for skipped in self._skipped):
            return False
        if is_container(part) or part in self._doubtful:  # a block only by its likeness to the next
            return any(self._alike(part, other) and other not in self._stages for other in neighbours)
        return is_container(parent) or bool(neighbours)


def _without_side_stacks(stage: Part, stacks: list[Stack]) -> list[Stack]:
    """A stage's downsampling may have blocks of its own. They don't count beside the stage's blocks."""

    def aside(stack: Stack) -> bool:
        way = [part for part in stack.anchor.lineage() if part is not stage and stage.holds(part)]
        return any(says(part.name, TRANSITION, STEM) for part in way)

    return [stack for stack in stacks if not aside(stack)] or stacks if len(stacks) > 1 else stacks


def _continues(member: Part, found: dict[Part, list[Stack]], parent: Part) -> bool:
    """Whether `member` is a block or a stage of its parent's sequence, and not a head or a tower in it."""
    if says(member.name, HEAD) or member.kind.endswith(("Head", "Classifier")):
        return False
    if isinstance(parent.module, nn.Sequential) or found[member][0].blocks == [member]:
        return True
    return not any(says(child.name, HEAD) and child.matrices for child in member.children)


def _trim(stack: Stack) -> Stack:
    """Drop a stem or a head that shares the blocks' container: it stands at an end, and is one of a kind."""
    counts = Counter(block.kind for block in stack.blocks)

    def belongs(block: Part) -> bool:
        alone = block.parent is not None and len(block.parent.children) == 1 and is_container(block.parent)
        return counts[block.kind] > 1 or says(block.kind, BLOCK) or alone

    kept = [at for at, block in enumerate(stack.blocks) if belongs(block)]
    blocks = stack.blocks[kept[0] : kept[-1] + 1] if kept else []
    holders = {part for block in blocks for part in block.lineage()}
    return Stack(blocks, stack.home, [member for member in stack.members if member in holders])


def chains(root: Part, skipped: Collection[Part]) -> list[Stack]:
    """For a network without blocks, such as VGG: sequences of bare layers, each of which is a level."""
    layers = [layer for layer in root.layers() if layer.matrices]
    # The first layer of all is the stem. The last is the head, unless it is one more convolution.
    inner = set(layers[1:] if layers and convolutions(layers[-1]) else layers[1:-1])
    stacks = []
    for part in root.walk():
        if part.is_layer or any(above in skipped for above in part.lineage()):
            continue
        for family in sequences(part):
            blocks = [child for child in family if child in inner]
            if len(blocks) > 1:
                stacks.append(Stack(blocks, part, blocks))
    return stacks
