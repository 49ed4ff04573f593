"""Telling trunks from heads with a data flow: a run of blocks that reads the model's input is a trunk."""

from collections.abc import Collection

from torch import nn

from hydra_optim.structure.blocks import BlockRun, FlowClues
from hydra_optim.structure.flow import lowest_bit
from hydra_optim.structure.tree import Part, is_container, is_embedding_layer
from hydra_optim.structure.trunks import Trunk, is_in_decoder, scope_of, self_contained_trunk, size_of

# A further stage's blocks against the last ones. A ResNet's only grow, and a new decoder's shrink.
_MIN_STAGE_SIZE = 0.5


def trace_trunks(root: Part, runs: list[BlockRun], known: Collection[Part], clues: FlowClues) -> list[Trunk]:
    """The trunks among the `runs` under `root`, besides the `known` ones."""
    runs = sorted(runs, key=lambda run: min(map(clues.position, run.blocks)))
    if len(runs) == 1 and not known:
        return [Trunk(runs, root)]
    builder = _TrunkBuilder(root, known, runs, clues)
    for run in runs:
        builder.add(run)
    return builder.finish()


class _TrunkBuilder:
    """Takes the runs in the order in which they ran. Each starts a trunk, continues one, or is no trunk."""

    def __init__(self, root: Part, known: Collection[Part], runs: list[BlockRun], clues: FlowClues):
        self._root, self._known, self._runs, self._clues = root, known, runs, clues
        self._trunks: list[Trunk] = []
        self._heads: list[BlockRun] = []
        self._inputs = _input_layers(known, runs, clues)

    def add(self, run: BlockRun) -> None:
        clues = self._clues
        blocks = list(filter(clues.reached, run.blocks))
        if not blocks:  # the pass missed this run, so names decide
            if trunk := self_contained_trunk(run, self._root, self._runs, self._known):
                self._trunks.append(trunk)
            return
        sources = [trunk for trunk in self._trunks if any(clues.feeds(block, blocks[0]) for block in trunk.blocks)]
        follows_known = any(clues.feeds(part, blocks[0]) for part in self._known)
        scope = self._scope([run])
        if self._has_own_input(run, scope, sources):
            self._trunks.append(Trunk([run], scope))
        elif interleaved := self._interleaved_trunk(blocks):
            self._add_interleaved(interleaved, run)
        elif any(clues.feeds(part, blocks[-1]) and clues.feeds(blocks[0], part) for part in self._known):
            pass  # layers between a timm model's blocks
        elif not (sources or follows_known):
            self._trunks.append(Trunk([run], scope))
        elif not follows_known and self._continues(sources, run, blocks[0]):
            sources[-1].extend(run)
            for tower in self._towers_beside(sources):
                tower.blocks_after += len(run.blocks)
        else:
            self._heads.append(run)

    def _interleaved_trunk(self, blocks: list[Part]) -> Trunk | None:
        """The trunk with which these blocks take turns: each feeds the other."""
        feeds = self._clues.feeds
        for trunk in self._trunks:
            blocks_feed_trunk = any(feeds(blocks[0], block) for block in trunk.blocks)
            if blocks_feed_trunk and any(feeds(block, blocks[-1]) for block in trunk.blocks):
                return trunk
        return None

    def _add_interleaved(self, trunk: Trunk, run: BlockRun) -> None:
        """Add a run that takes turns with `trunk`.

        Blocks of the trunk's class fill a gap in it. Otherwise the longer of the two gives the levels.
        """
        partners = [other for other in trunk.runs if self._clues.feeds(run.blocks[0], other.blocks[-1])]
        if any(len(run.blocks) == len(other.blocks) for other in partners):
            return  # one member a block, as `mlps` beside `attentions`: `place_by_flow` pairs them
        if run.blocks[0].kind == trunk.blocks[0].kind:
            trunk.extend(run)
            trunk.blocks.sort(key=self._clues.position)
        elif len(run.blocks) > len(trunk.blocks):
            self._trunks[self._trunks.index(trunk)] = Trunk([run], trunk.scope)

    def _continues(self, sources: list[Trunk], run: BlockRun, first_block: Part) -> bool:
        """Whether `run` is more of the last of its `sources`: in its list, on its residual stream, or a next stage."""
        trunk = sources[-1]
        follows_head = any(self._clues.feeds(head.blocks[0], first_block) for head in self._heads)
        towers = [trunk, *self._towers_beside(sources)]
        if follows_head or not all(self._is_same_network(tower, run) for tower in towers):
            return False
        if is_in_decoder(run, self._root) and not is_in_decoder(trunk.runs[-1], self._root):
            return False
        last = trunk.blocks[-1]
        holder_of_both = next(part for part in last.lineage if part.holds(run.enclosure))
        shares_stream = any(self._clues.share_stream(block, run.blocks[-1]) for block in trunk.blocks[-2:-1])
        if shares_stream or isinstance(holder_of_both.module, nn.ModuleList):
            return True
        return max(map(size_of, run.blocks)) >= _MIN_STAGE_SIZE * size_of(last)

    def _towers_beside(self, sources: list[Trunk]) -> list[Trunk]:
        """The `sources` that run beside the last one, and don't feed it."""
        return [other for other in sources[:-1] if not self._clues.feeds(other.blocks[-1], sources[-1].blocks[0])]

    def _has_own_input(self, run: BlockRun, scope: Part, sources: list[Trunk]) -> bool:
        """Whether `run` reads an input of its own, and so starts a trunk.

        An embedding table counts wherever it is. Other input layers, such as those for SAM's prompts, count only
        within the run's own module, `scope`, or if the run is larger than the `sources` that condition it.
        """
        inputs = self._inputs[run]
        if any(map(is_embedding_layer, inputs)):
            return True
        size_of_sources = sum(size_of(block) for trunk in sources for block in trunk.blocks)
        if inputs and 0 < size_of_sources < sum(map(size_of, run.blocks)):
            return True
        has_own_module = not any(scope.holds(trunk.blocks[0]) for trunk in self._trunks)
        return has_own_module and any(map(scope.holds, inputs))

    def _is_same_network(self, trunk: Trunk, run: BlockRun) -> bool:
        """Whether `run` belongs to the same network as `trunk`.

        A module that holds a trunk and its stem is a whole backbone. A run outside it belongs to another network,
        unless that run is in a sibling of the same class.
        """
        scope, next_scope = self._scope(trunk.runs), self._scope([run])
        are_twins = scope.parent is next_scope.parent and scope.kind == next_scope.kind
        is_bottleneck = len(run.blocks) == 1 and isinstance(scope.module, nn.ModuleList)  # after a U-Net's way down
        if is_bottleneck or (are_twins and not is_container(scope)) or scope.holds(run.blocks[0]):
            return True
        inputs = self._inputs[trunk.runs[0]]
        is_whole_backbone = bool(inputs) and all(map(scope.holds, inputs))
        return not is_whole_backbone

    def _scope(self, runs: list[BlockRun]) -> Part:
        others = [*self._known, *(other.enclosure for other in self._runs if other not in runs)]
        return scope_of(runs[0].enclosure, self._root, others)

    def finish(self) -> list[Trunk]:
        """The trunks, each with the largest scope that holds no other trunk and no head."""
        for trunk in self._trunks:
            others = [run.enclosure for other in self._trunks if other is not trunk for run in other.runs]
            others += [*self._known, *(head.enclosure for head in self._heads)]
            trunk.scope = scope_of(trunk.runs[0].enclosure, self._root, others)
            is_alone = len(self._trunks) == 1 and not self._known
            if is_alone and not all(map(trunk.scope.holds, self._inputs[trunk.runs[0]])):
                trunk.scope = self._root  # so that its stem lies within
        return self._trunks


def _input_layers(known: Collection[Part], runs: list[BlockRun], clues: FlowClues) -> dict[BlockRun, list[Part]]:
    """For each run, the layers that read the model's input, and feed its first block before any other run."""
    flow = clues.flow
    blocks = [block for run in runs for block in run.blocks if clues.reached(block)]
    parts = sorted([*blocks, *known], key=clues.position)
    run_by_first_block = {next(filter(clues.reached, run.blocks), None): run for run in runs}
    marks = [0] * len(flow.steps)
    for bit, part in enumerate(parts):
        for at in flow.steps_of(flow.tree.parameters_of(part)):
            marks[at] |= 1 << bit
    fed_by, feeds = flow.upstream(marks), flow.downstream(marks)

    layers: dict[BlockRun, list[Part]] = {run: [] for run in runs}
    for at, step in enumerate(flow.steps):
        reads_input = step.is_linear_map and not fed_by[at] and not marks[at]
        if not reads_input or not feeds[at]:
            continue
        first_fed = parts[lowest_bit(feeds[at])]
        if run := run_by_first_block.get(first_fed):
            layers[run] += [parameter.locations[0].owner for parameter in step.parameters]
    return layers
