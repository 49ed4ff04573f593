"""The runs of repeated blocks in a model, and the clues to how modules follow each other."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise

from torch import nn

from hydra_optim.structure.flow import Flow
from hydra_optim.structure.tree import Part, has_twin, is_container, is_numbered
from hydra_optim.structure.vocabulary import BLOCK, HEAD, OPERATION, PARALLEL, STEM, TRANSITION, has_word, split_number

# The values of `min_matrices`. A real block has at least two matrices, as an MLP has. A convolution with its norm
# is a block only in a network that has nothing larger.
FULL_BLOCK, SMALL_BLOCK = 2, 1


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
        return [sorted(family, key=lambda child: split_number(child.name)[1] or 0) for family in families.values()]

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
        self._first_steps: dict[int, int] = {}  # by the parameter's place in `tree.locations`
        self._marks = [0] * len(flow.steps)
        for at, location in enumerate(flow.tree.locations):
            if flow.is_placed(location.parameter) and location is location.parameter.locations[0]:
                step = self._first_steps[at] = flow.uses[location.parameter][0]
                self._marks[step] |= 1 << at
        self._upstream = flow.upstream(self._marks)

    @cached_property
    def _upstream_with_gradient(self) -> list[int]:
        return self.flow.upstream(self._marks, with_gradient=True)

    def _steps(self, part: Part) -> list[int]:
        return [self._first_steps[at] for at in part.span if at in self._first_steps]

    def reached(self, part: Part) -> bool:
        return any(at in self._first_steps for at in part.span)

    def feeds(self, earlier: Part, later: Part, *, with_gradient: bool = False) -> bool:
        upstream = self._upstream_with_gradient if with_gradient else self._upstream
        mask = ((1 << len(earlier.span)) - 1) << earlier.span.start  # a bit for each parameter of `earlier`
        return any(upstream[step] & mask for step in self._steps(later))

    def share_stream(self, earlier: Part, later: Part) -> bool:
        """Whether data gets from `earlier` to `later` without meeting a parameter, as along a residual stream."""
        carriers = set(self._steps(earlier))
        for at, step in enumerate(self.flow.steps):
            if not step.parameters and not carriers.isdisjoint(step.inputs):
                carriers.add(at)
        return any(not carriers.isdisjoint(self.flow.steps[at].inputs) for at in self._steps(later))

    def position(self, part: Part) -> float:
        return min(self._steps(part), default=math.inf)

    def sequences(self, part: Part) -> list[list[Part]]:
        """The sequences that names give, and also siblings of one class, whatever their names. In running order."""
        families = super().sequences(part)
        # Within one of several numbered twins, modules of one class are the pieces of a block.
        if not is_container(part) and not any(map(_is_numbered_twin, part.lineage)):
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
        return not is_numbered(part)
    return not isinstance(part.module, nn.ModuleList)


def _child_names(part: Part) -> set[str]:
    return {child.name for child in part.children}


@dataclass(eq=False)
class BlockRun:
    """Blocks that run one after another. `members` are the children of `parent` that are, or hold, them."""

    blocks: list[Part]
    parent: Part
    members: list[Part]

    @property
    def enclosure(self) -> Part:
        """The smallest part that holds all the blocks."""
        return self.members[0] if len(self.members) == 1 else self.parent

    def __str__(self) -> str:
        return f"{self.blocks[0]} to {self.blocks[-1]}"


def find_runs(root: Part, clues: NameClues, skipped: Collection[Part], min_matrices: int) -> list[BlockRun]:
    """The runs of blocks under `root`.

    A block is a member of a sequence, with at least `min_matrices` matrices and no blocks inside it.
    A member with blocks inside is a stage, and the blocks of successive stages are one run. Parts in `skipped`
    aren't looked at.
    """
    finder = _RunFinder(clues, skipped, min_matrices)
    finder.note_stages(root)
    # A block with too few matrices is known by its class, which takes a first search.
    for run in finder.trimmed_runs(root):
        if len(run.blocks) > 1:
            finder.block_classes.update(block.kind for block in run.blocks if not is_container(block))
    return finder.trimmed_runs(root)


def nested_run(root: Part, clues: NameClues) -> BlockRun | None:
    """The way down, if most of `root` nests in itself, as MONAI's U-Nets do. The way back up is then head."""
    for outer in root.parts:
        if 2 * outer.matrices <= root.matrices or is_container(outer):
            continue
        names = _child_names(outer)
        nest = [part for part in outer.parts if part.kind == outer.kind and _child_names(part) == names]
        if len(nest) < 2 or not all(part.holds(nest[-1]) for part in nest):
            continue
        # The innermost has its bottom layers where each of the others has the next.
        way_in = next(child.name for child in nest[-2].children if child.holds(nest[-1]))
        bottom = next(child for child in nest[-1].children if child.name == way_in)
        beside = [child for part in outer.parts if part.holds(nest[-1]) for child in part.children]
        layers = sorted((part for part in beside if part.matrices and not part.holds(nest[-1])), key=clues.position)
        if bottom in layers[1:] and 2 * bottom.matrices < outer.matrices:
            way_down = layers[: layers.index(bottom) + 1]
            is_in_sequence = outer is not root and outer.parent and is_container(outer.parent)
            return BlockRun(way_down, outer.lineage[1] if is_in_sequence else outer, way_down)
    return None


class _RunFinder:
    """Searches in two passes: `note_stages` marks the stages, and `trimmed_runs` then collects their blocks."""

    def __init__(self, clues: NameClues, skipped: Collection[Part], min_matrices: int):
        self._clues, self._skipped, self._min_matrices = clues, skipped, min_matrices
        self._layout = cache(_layout)
        self._stages: set[Part] = set()
        self._stage_classes: set[str] = set()  # a stage of one block is known from the stages that have more
        self._mostly_layers: set[Part] = set()  # these have a run inside, but more layers outside it
        self.block_classes: set[str] = set()

    def _could_be_block(self, part: Part) -> bool:
        if part.is_layer or part.matrices < self._min_matrices or part in self._skipped:
            return False
        if self._min_matrices == FULL_BLOCK and has_word(part.name, OPERATION):
            # A U-Net's `conv2` is a block. A factorised convolution, or one within a numbered block, is none.
            return part.norms > 1 and not any(split_number(above.name)[1] is not None for above in part.lineage[1:])
        return not self._is_transition(part)

    def _is_transition(self, part: Part) -> bool:
        by_class = has_word(part.kind, TRANSITION, STEM) and not has_word(part.kind, BLOCK)
        return by_class or has_word(part.name, TRANSITION, STEM)

    def _alike(self, one: Part, other: Part) -> bool:
        """Whether both have one class and share half of their layers. A stage's first block often has a few more."""
        if one.kind != other.kind:
            return False
        first, second = self._layout(one), self._layout(other)
        return 2 * len(first & second) >= len(first | second)

    def note_stages(self, part: Part) -> list[list[Part]]:
        """Mark the parts that have repeated blocks inside. Returns each list of such blocks under `part`."""
        if part.is_layer or part in self._skipped or part.matrices < self._min_matrices:
            return []
        repeats = [found for child in part.children for found in self.note_stages(child)]
        for sequence in self._clues.sequences(part):
            members = [child for child in sequence if self._could_be_block(child)]
            if is_container(part):
                # `window_attention` and `grid_attention` are steps of one block; `0` and `1` are two blocks.
                members = [member for member in members if split_number(member.name)[1] is not None]
            if self._is_repeat(members, part):
                repeats.append(members)
        repeats = [members for members in repeats if self._makes_stage(members, part)]
        if not repeats:
            return []
        layers_in_blocks = {layer for blocks in repeats for block in blocks for layer in block.layers if layer.matrices}
        if 2 * len(layers_in_blocks) < part.matrices:
            self._mostly_layers.add(part)
        else:
            self._stages.add(part)
            if any(len(members) > 1 for members in repeats) and not is_container(part):
                self._stage_classes.add(part.kind)
        return repeats

    def _is_repeat(self, members: list[Part], parent: Part) -> bool:
        """Whether `members`, which are children of `parent`, are repeated blocks."""
        has_twins = any(self._alike(*pair) for pair in pairwise(members))
        if is_container(parent):
            return has_twins or (len(members) == 1 and _make_up(members, parent))
        if not has_twins or not _make_up(members, parent):
            return False
        # Twins in a module that is called a block are its own pieces, unless they are called blocks too.
        named_like_blocks = has_word(members[0].name, BLOCK) or members[0].kind.endswith("Layer")
        return named_like_blocks or not has_word(parent.kind, BLOCK)

    def _makes_stage(self, members: list[Part], part: Part) -> bool:
        """Whether a repeat somewhere under `part` makes it a stage, and isn't just a piece of one block."""
        if self._clues.side_by_side(members):
            return False
        if members[0].parent is part:
            return True
        has_norms = any(member.norms for member in members)
        if len(members) == 1:
            return has_norms and _make_up(members, part)
        # MLPs without norms, beside the norm that they share, are the inside of a block.
        return has_norms or not part.norms or self._min_matrices == SMALL_BLOCK

    def trimmed_runs(self, root: Part) -> list[BlockRun]:
        return [run for run in map(_trim_ends, self._search(root)) if run.blocks]

    def _search(self, part: Part) -> list[BlockRun]:
        """The runs under `part`. Those in successive members of one sequence are joined."""
        if part.is_layer or part in self._skipped:
            return []
        inside: dict[Part, list[BlockRun]] = {}
        runs = []
        for sequence in self._clues.sequences(part):
            for at, child in enumerate(sequence):
                neighbours = sequence[max(0, at - 1) : at] + sequence[at + 1 : at + 2]
                inside[child] = self._search_member(child, neighbours, part)
            joinable = [child for child in sequence if self._continues(child, inside[child], part)]
            for members in self._clues.split_chains(joinable):
                if len(members) > 1:
                    blocks = [block for member in members for block in inside[member].pop().blocks]
                    runs.append(BlockRun(blocks, part, members))
        for child in part.children:
            runs += inside[child] if child in inside else self._search(child)
        return runs

    def _search_member(self, member: Part, neighbours: list[Part], parent: Part) -> list[BlockRun]:
        """The runs in one member of a sequence. A member that is a block is a run of one."""
        itself = [BlockRun([member], parent, [member])]
        if (is_container(parent) or neighbours) and self._is_block(member, neighbours):
            return itself
        runs = self._search(member)
        if not runs and member.kind in self._stage_classes and self._could_be_block(member):
            return itself  # an early stage, whose pieces are too small to be blocks
        if len(runs) > 1 and neighbours:  # a stage's downsampling may have blocks of its own
            return [run for run in runs if not self._is_in_transition(run, member)] or runs
        return runs

    def _is_block(self, part: Part, neighbours: list[Part]) -> bool:
        if any(part.holds(skipped) for skipped in self._skipped):
            return False
        # A class that is a block in one stage is a block in all, even where its own pieces repeat.
        classes_above = {above.kind for above in part.lineage if above.name.isdecimal()} - {part.kind}
        is_in_stage = not classes_above.isdisjoint(self._stage_classes)
        if part.kind in self.block_classes and (is_in_stage or part.kind not in self._stage_classes):
            return True
        if not self._could_be_block(part) or part in self._stages or part.kind in self._stage_classes:
            return False
        if is_container(part) or part in self._mostly_layers:  # a block only by its likeness to the next
            return any(self._alike(part, other) and other not in self._stages for other in neighbours)
        return True

    def _is_in_transition(self, run: BlockRun, stage: Part) -> bool:
        between = [part for part in run.enclosure.lineage if stage in part.lineage[1:]]
        return any(map(self._is_transition, between))

    def _continues(self, member: Part, runs_inside: list[BlockRun], parent: Part) -> bool:
        """Whether `member` is a block or a stage of its parent's sequence, and not a head or a whole network."""
        if len(runs_inside) != 1:
            return False
        if has_word(member.name, HEAD) or member.kind.endswith(("Head", "Classifier")):
            return False
        if isinstance(parent.module, nn.Sequential) or runs_inside[0].blocks == [member]:
            return True
        if not is_container(parent) and split_number(member.name)[1] is None:
            # Two other modules of one class may be an encoder and a decoder.
            return isinstance(member.module, nn.Sequential) or member.kind.endswith("Stage")
        return not any(has_word(child.name, HEAD) and child.matrices for child in member.children)


def _layout(part: Part) -> set[tuple[str, int]]:
    """A label for each layer of `part`, by which to compare it with another part."""
    return {(part.relative(layer.path), layer.matrices) for layer in part.layers}


def _make_up(members: list[Part], part: Part) -> bool:
    """Whether `members` are all of `part`, but for one layer such as a downsampling."""
    return part.matrices - sum(member.matrices for member in members) <= 1


def _trim_ends(run: BlockRun) -> BlockRun:
    """Drop a stem or a head that shares the blocks' container: it stands at an end, and is one of a kind."""
    counts = Counter(block.kind for block in run.blocks)

    def belongs(block: Part) -> bool:
        is_whole_stage = block.parent is not None and is_container(block.parent) and len(block.parent.children) == 1
        return counts[block.kind] > 1 or has_word(block.kind, BLOCK) or is_whole_stage

    kept = [at for at, block in enumerate(run.blocks) if belongs(block)]
    blocks = run.blocks[kept[0] : kept[-1] + 1] if kept else []
    holders = {part for block in blocks for part in block.lineage}
    return BlockRun(blocks, run.parent, [member for member in run.members if member in holders])
