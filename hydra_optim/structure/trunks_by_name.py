"""Telling trunks from heads without a data flow: a run of blocks with an input layer of its own is a trunk."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from torch import nn

from hydra_optim.structure.blocks import Run
from hydra_optim.structure.clues import NameClues
from hydra_optim.structure.tree import NamedParameter, Part, Tree, is_embedding_layer
from hydra_optim.structure.trunks import (
    Trunk,
    candidate_runs,
    could_continue,
    inputs_beside,
    is_in_decoder,
    looks_like_input,
    parallel_lists,
    scope_of,
)
from hydra_optim.structure.vocabulary import HEAD, POSITION, STEM, TRUNK, has_word

# A task's decoder has tables too, with a row for each mask or feature level. SAM's and Mask2Former's have 1 to 4.
_MAX_FIXED_TOKENS = 4
_WAY_UP = re.compile(r"up(?!er|date)|dec(?![a-z])")  # of a U-Net: `up1`, `upsamplers`, `dec1`


@dataclass
class Guess:
    trunks: list[Trunk]
    unclear: list[Run]  # if there are any, the trunks are only the likeliest reading


def guess_trunks(tree: Tree, root: Part, known: Collection[Part], frozen: set[NamedParameter]) -> Guess:
    """The trunks under `root`, besides the `known` ones."""
    runs = candidate_runs(root, NameClues(), known)
    guess = _guess(root, runs, known)
    if not guess.unclear:
        return guess

    # Nothing depends on the levels of what is frozen, such as a teacher beside its student.
    def trains(part: Part) -> bool:
        return not frozen.issuperset(tree.parameters_of(part))

    trained_runs = [run for run in runs if any(map(trains, run.blocks))]
    without_frozen = _guess(root, trained_runs, list(filter(trains, known)))
    return guess if without_frozen.unclear else without_frozen


def _guess(root: Part, runs: list[Run], known: Collection[Part]) -> Guess:
    if len(runs) == 1 and not known:
        return Guess([Trunk(runs, root)], [])
    trunks, rest = [], []
    for run in runs:
        if trunk := self_contained_trunk(run, root, runs, known):
            trunks.append(trunk)
        else:
            rest.append(run)
    if not rest:
        return Guess(trunks, [])
    # Runs without an input of their own work on a trunk's output, and so are head. But an input layer that no trunk
    # has taken could be theirs.
    taken = [*known, *(trunk.scope for trunk in trunks)]
    if taken and not _has_stray_input(root, taken):
        return Guess(trunks, [])
    guessed = _likeliest_trunks(root, rest, taken)
    # All is clear if what is left over is called a decoder, as in MAE or a U-Net, and reads no tokens.
    left_over = list(rest)
    if not taken:
        left_over.remove(guessed[0].runs[0])
    if all(_is_task_decoder(run, root, taken) for run in left_over):
        return Guess(trunks if taken else guessed, [])
    return Guess([*trunks, *guessed], rest)


def _is_task_decoder(run: Run, root: Part, taken: Collection[Part]) -> bool:
    tables = filter(is_embedding_layer, inputs_beside(run, root, taken))
    return _is_named_decoder(run, root) and not any(map(_could_read_tokens, tables))


def _is_named_decoder(run: Run, root: Part) -> bool:
    is_way_up = any(_WAY_UP.match(part.name) for part in run.blocks[0].lineage())
    return is_way_up or is_in_decoder(run, root)


def self_contained_trunk(run: Run, root: Part, runs: list[Run], known: Collection[Part]) -> Trunk | None:
    """`run` as a trunk, if one module holds it and its input, and no other run."""
    others = [*known, *(other.enclosure for other in runs if other is not run)]
    scope = scope_of(run.enclosure, root, others)
    if any(scope.holds(other) for other in others):
        return None
    parent = scope.parent
    if parent and isinstance(parent.module, nn.Sequential) and scope is not parent.children[0]:
        return None  # it takes the output of the part before it
    inputs = inputs_beside(run, scope, others)
    if is_in_decoder(run, root):
        inputs = [part for part in inputs if _could_read_tokens(part)]
    # What is declared before all other runs, and called an encoder, has nothing else to work on.
    is_first = all(scope.span.start < other.span.start for other in others)
    is_first_encoder = is_first and has_word(scope.name, TRUNK) and not _has_stray_input(root, [scope, *others])
    return Trunk([run], scope) if inputs or is_first_encoder else None


def _could_read_tokens(part: Part) -> bool:
    """Whether a decoder's input layer could read a sequence, as T5's does."""
    if has_word(part.name, POSITION) or "class" in part.name:
        return False
    if is_embedding_layer(part):
        rows = next(part.module.parameters()).shape[0]
        return rows > _MAX_FIXED_TOKENS or "embed_tokens" in part.name
    return part.matrices == 1 or any(map(is_embedding_layer, part.walk()))


def _has_stray_input(part: Part, taken: Collection[Part]) -> bool:
    """Whether `part` has an input layer or a token outside its heads and the `taken` parts."""
    if any(has_word(location.attribute, STEM) for location in part.own):
        return True
    for child in part.children:
        if child in taken or has_word(child.name, HEAD):
            continue
        holds_trunk = any(child.holds(other) for other in taken)
        if not holds_trunk and looks_like_input(child):
            return True
        if not child.is_layer and _has_stray_input(child, taken):
            return True
    return False


def _likeliest_trunks(root: Part, runs: list[Run], taken: list[Part]) -> list[Trunk]:
    """At most one trunk, from `runs` that have no input layer of their own.

    The first run gets the stray input layer. Each later run is parallel to the trunk, continues it, or is head.
    """
    runs = sorted(runs, key=lambda run: run.blocks[0].span.start)
    if taken:
        runs = [run for run in runs if _has_input_before(run, root, taken)]
    if not runs:
        return []
    trunk = Trunk(runs[:1], root)
    for run in runs[1:]:
        if _is_named_decoder(run, root):
            trunk.decoders.append(run)
            continue
        last = trunk.runs[-1]
        is_parallel = run.parent in parallel_lists(last) and run.blocks[0].kind != last.blocks[0].kind
        if is_parallel:
            trunk.has_parallel_lists = True
        elif could_continue(trunk, run, root):
            trunk.extend(run)
    return [trunk]


def _has_input_before(run: Run, root: Part, taken: list[Part]) -> bool:
    """Whether a layer that could read tokens is declared before `run`.

    Beside another trunk, position tables and whatever follows the blocks belong to a task's head, so they don't count.
    """
    inputs = [part for part in inputs_beside(run, root, taken) if _could_read_tokens(part)]
    return any(part.span.start < run.blocks[0].span.start for part in inputs)
