"""Telling the stacks that are trunks from those in stems and heads, and refusing where that is unclear."""

from collections.abc import Collection
from dataclasses import dataclass

from torch import nn

from hydra_optim.errors import ConfigError, some
from hydra_optim.structure.stacks import Finder, Stack, chains
from hydra_optim.structure.tree import NamedTensor, Part, Tree, convolutions, is_embedding
from hydra_optim.structure.vocabulary import HEAD, QUERY, STEM, TRUNK, says


@dataclass
class Trunk:
    """A stack, and `scope`, the part within which to look for its stem."""

    stack: Stack
    scope: Part


def reads_input(part: Part) -> bool:
    """Whether `part` looks like the first layer of a network: it takes tokens, patches or pixels."""
    if says(part.name, HEAD, QUERY):
        return False
    if says(part.name, STEM) or (part.is_layer and is_embedding(part)):
        return True
    if part.is_layer:
        return any(convolution.in_channels <= 4 for convolution in convolutions(part))
    return reads_input(part.children[0])


def _has_input(scope: Part, stack: Stack, others: Collection[Part]) -> bool:
    """Whether an input layer stands beside the way from `scope` down to the blocks."""
    way = [part for part in stack.blocks[0].lineage() if scope.holds(part)]
    beside = [child for part in way[1:] for child in part.children if child not in way]
    free = [child for child in beside if not any(child.holds(other) for other in others)]
    return reads_input(stack.blocks[0]) or any(reads_input(child) for child in free)


def _branches(part: Part, root: Part) -> list[Part]:
    """The way down to `part`, without the prefix that the whole of `root` shares."""
    return [above for above in part.lineage() if root.holds(above) and len(above.span) < len(root.span)]


def _is_in_head(stack: Stack, root: Part) -> bool:
    for part in _branches(stack.anchor, root):
        if "decoder" in part.name.lower() and not says(part.name.lower().replace("decoder", ""), HEAD):
            # A convolutional decoder is a segmentation head; a transformer's may be a trunk.
            if convolutions(stack.blocks[0]):
                return True
        elif says(part.name, HEAD) and not says(part.name, TRUNK) and not _has_input(part, stack, ()):
            return True
    return False


def _is_in_stem(stack: Stack, root: Part, stacks: list[Stack]) -> bool:
    """As the convolutions of a hybrid ViT are: in a part named as stems are, of a model with more blocks."""
    stems = [part for part in _branches(stack.anchor, root) if says(part.name, STEM) and part.parent]
    later = [other.anchor for other in stacks if other.anchor.span.start > stack.anchor.span.start]
    return any(stem.parent.holds(anchor) for stem in stems for anchor in later if stem.parent)


def _candidates(root: Part, known: Collection[Part]) -> list[Stack]:
    """The best stacks that `root` has: real blocks before small ones before bare layers."""
    reserve: list[Stack] = []
    for least in (2, 1, 0):
        found = Finder(root, known, least).stacks if least else chains(root, known)
        stacks = [stack for stack in found if len(stack.blocks) > 1]
        outside_head = [stack for stack in stacks if not _is_in_head(stack, root)]
        if best := [stack for stack in outside_head if not _is_in_stem(stack, root, outside_head)]:
            return best
        if known:
            return []
        reserve = reserve or stacks
        if least == 2 and not stacks and len(found) == 1 and 2 * found[0].blocks[0].matrices > root.matrices:
            return found  # a model of one block
    return reserve


def _scope(stack: Stack, root: Part, others: Collection[Part]) -> Part:
    """The largest part that holds `stack` and none of `others`."""
    free = [
        part for part in stack.anchor.lineage() if root.holds(part) and not any(part.holds(other) for other in others)
    ]
    return free[-1] if free else stack.anchor


def find_trunks(tree: Tree, root: Part, known: Collection[Part], frozen: set[NamedTensor]) -> list[Trunk]:
    """The trunks under `root`, besides the `known` ones. Each stack with an input of its own is one."""
    stacks = _candidates(root, known)
    trunks, unclear = _sort_out(tree, root, stacks, known)
    if unclear:  # such as a frozen teacher beside its student: nothing depends on its levels

        def trains(part: Part) -> bool:
            return any(use.tensor not in frozen for use in tree.under(part))

        idle = [stack for stack in stacks if not any(trains(block) for block in stack.blocks)]
        if idle or not all(map(trains, known)):
            live = [stack for stack in stacks if stack not in idle]
            trunks, unclear = _sort_out(tree, root, live, [part for part in known if trains(part)])
    if unclear:
        raise ConfigError(_ambiguity(root, stacks, known))
    return trunks


def _sort_out(tree: Tree, root: Part, stacks: list[Stack], known: Collection[Part]) -> tuple[list[Trunk], bool]:
    if len(stacks) == 1 and not known:
        return [Trunk(stacks[0], root)], False
    trunks, rest = [], []
    for stack in stacks:
        others = [*known, *(other.anchor for other in stacks if other is not stack)]
        scope = _scope(stack, root, others)
        chained = scope.parent is not None and isinstance(scope.parent.module, nn.Sequential)
        apart = not any(scope.holds(other) for other in others)
        if chained and scope.parent and scope is not scope.parent.children[0]:
            apart = False  # it takes the output of the part before it
        if apart and _has_input(scope, stack, others):
            trunks.append(Trunk(stack, scope))
        else:
            rest.append(stack)
    if not rest:
        return trunks, False
    # Stacks without an input of their own work on a trunk's output, and so are head; unless an input lies
    # about that could be theirs.
    taken = [*known, *(trunk.scope for trunk in trunks)]
    return trunks, not taken or _has_stray_input(root, taken)


def _has_stray_input(part: Part, taken: Collection[Part]) -> bool:
    if any(says(use.local, STEM) for use in part.uses):
        return True
    for child in part.children:
        if child in taken or says(child.name, HEAD):
            continue
        opened = any(child.holds(other) for other in taken)
        if (not opened and reads_input(child)) or (not child.is_layer and _has_stray_input(child, taken)):
            return True
    return False


def _ambiguity(root: Part, stacks: list[Stack], known: Collection[Part]) -> str:
    anchors = [*known, *(stack.anchor for stack in stacks)]
    scopes = [
        *known,
        *(_scope(stack, root, [a for a in anchors if a is not stack.anchor]) for stack in stacks),
    ]
    names = [part.path for part in scopes if part.path]
    message = f"Layer decay found several runs of blocks ({some([*known, *stacks])}) and can't tell how they join."
    if len(names) == len(scopes):
        message += (
            f" Name the trunks: grouping.backbone={names[0]} for one, or 'grouping.backbone=[{','.join(names)}]' "
            "to number each alone. Whatever lies outside them, embeddings too, is then head."
        )
    return f"{message} To set every level yourself, list them from stem to last block in grouping.layers."
