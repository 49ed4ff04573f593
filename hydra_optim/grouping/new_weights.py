"""Which weights are new. Layer decay spares what was pretrained, so these train as head wherever they sit."""

import re

import torch

from hydra_optim.errors import some
from hydra_optim.grouping.patterns import as_pattern
from hydra_optim.grouping.provenance import (
    holders_of_loaded,
    is_in_library_network,
    keeps_marks,
    transformers_model,
    was_built_by_transformers,
    was_loaded,
)
from hydra_optim.structure.placement import STEM_LEVEL, Numbering
from hydra_optim.structure.tree import Location, Part, Tree, convolutions, is_embedding_layer
from hydra_optim.structure.trunks import scope_of
from hydra_optim.structure.vocabulary import has_word

_ADDED = "being added before a trunk that from_pretrained loaded"
_MAX_NEW_CONVOLUTIONS = 3  # more may be a pretrained network without blocks, such as VGG's `features`
_MIN_COPY_COSINE = 0.5
# Such as `soft_prompt` and peft's `prompt_encoder`, but not `prompt_norm`, which only works on a text.
_PROMPT = re.compile(r"(?<![a-z])(prompts?|prefix(es)?)(_(emb[a-z]*|tokens?|encoder|learner|keys?|values?))?$")


def find_new(tree: Tree, root: Part, numberings: list[Numbering]) -> dict[Location, str]:
    """The new weights under `root`, each with what says so."""
    prompts = [location for location in _prompts(tree, root, numberings) if not was_loaded(location)]
    new = dict.fromkeys(prompts, "its name, as a new prompt")
    loaded = holders_of_loaded(tree)
    if not loaded:
        return new
    added = [location for numbering in numberings for location in _added_before(tree, numbering, loaded)]
    missing = dict.fromkeys(_not_in_checkpoint(tree, root), "from_pretrained, which didn't load it")
    return dict.fromkeys(added, _ADDED) | new | missing


def _prompts(tree: Tree, root: Part, numberings: list[Numbering]) -> list[Location]:
    """The learned prompts and prefixes. A trunk of such a name, or a layer that only projects a text, is none."""
    trunks = [numbering.trunk.blocks[0] if numbering.trunk else numbering.scope for numbering in numberings]
    found = [location for location in tree.under(root) if has_word(location.attribute, _PROMPT)]
    for part in root.parts:
        if has_word(part.name, _PROMPT) and any(map(_has_table, part.parts)) and not any(map(part.holds, trunks)):
            found += tree.under(part)
    return found


def _has_table(part: Part) -> bool:
    return is_embedding_layer(part) or any(location.attribute not in ("weight", "bias") for location in part.own)


def _not_in_checkpoint(tree: Tree, root: Part) -> list[Location]:
    """What `from_pretrained` had to initialise itself: the missing keys, and those of another shape."""
    by_model: dict[Part | None, list[Location]] = {}
    for location in tree.locations:
        if was_built_by_transformers(location.owner) and keeps_marks(location):
            by_model.setdefault(transformers_model(location.owner), []).append(location)
    # A model that was built from a config has no marks, and a copy of a model has lost them.
    loaded = {model for model, members in by_model.items() if 2 * sum(map(was_loaded, members)) > len(members)}
    loaded |= {above for model in loaded if model for above in model.lineage}  # a task's own weights may all be new
    unmarked = [location for model in loaded for location in by_model.get(model, ()) if not was_loaded(location)]
    return [location for location in unmarked if root.holds(location.owner)]


def _added_before(tree: Tree, numbering: Numbering, loaded: set[Part]) -> list[Location]:
    """What the user has put before the blocks of a loaded trunk. `loaded` are the parts with loaded weights."""
    if not numbering.trunk or loaded.isdisjoint(numbering.trunk.blocks):
        return []
    first_block = numbering.trunk.blocks[0]
    first_level = max(numbering.levels.get(location, STEM_LEVEL) for location in tree.under(first_block))
    model = transformers_model(first_block)
    around_model = model.lineage[1:] if model else ()

    def is_added(location: Location) -> bool:
        owner = location.owner
        if was_loaded(location) or not keeps_marks(location) or is_in_library_network(owner):
            return False
        outside = [part for part in owner.lineage if part not in loaded]
        if outside and any(numbering.levels.get(other, STEM_LEVEL) >= first_level for other in tree.under(outside[-1])):
            return False  # the first of a list of adapters
        holder = owner.lineage[len(outside)]
        if not was_built_by_transformers(holder) and not holder.holds(first_block):
            # The user's wrapper around a loaded layer adds a prompt with one table, and an adapter with more.
            added = [other for other in tree.under(holder) if not was_loaded(other)]
            if sum(layer in loaded for layer in holder.layers) == 1:
                return len(added) == 1 and location.parameter.value.ndim > 1
        # Within the model, a layer that replaces another has often been filled with its weights.
        return not any(was_built_by_transformers(part) for part in owner.lineage if part not in around_model)

    return [location for location, level in numbering.levels.items() if level < first_level and is_added(location)]


def note_doubts(tree: Tree, numberings: list[Numbering]) -> None:
    """Beside a loaded trunk, note the networks that may as well be new as filled by `load_state_dict`."""
    loaded = holders_of_loaded(tree)
    runs = [(numbering, run) for numbering in numberings if numbering.trunk for run in numbering.trunk.runs]
    loaded_blocks = [block for _, run in runs for block in run.blocks if block in loaded]
    if not loaded_blocks:
        return
    unknown: dict[Part, tuple[Numbering, list[Location]]] = {}
    for numbering, run in runs:
        if loaded.isdisjoint(run.blocks) and not _seems_pretrained(tree, run.blocks[0], loaded_blocks):
            locations = [location for block in run.blocks for location in tree.under(block)]
            if numbering.trunk and loaded.isdisjoint(numbering.trunk.blocks):
                locations += [location for location in numbering.stem if not was_loaded(location)]
            if below_head := [location for location in locations if location in numbering.levels]:
                unknown[run.enclosure] = numbering, below_head
    for numbering in numberings:
        added = [location for location, source in numbering.by_convention.items() if source == _ADDED]
        layers = {location.owner for location in added if location.owner.is_layer and convolutions(location.owner)}
        if len(layers) > _MAX_NEW_CONVOLUTIONS:
            first = min(layers, key=lambda layer: layer.span.start)
            unknown[scope_of(first, tree.root, loaded_blocks)] = numbering, [at for at in added if at.owner in layers]
    if unknown:
        doubt = _describe_doubt(tree, numberings, list(unknown), loaded_blocks)
        for numbering, locations in unknown.values():
            numbering.doubts.update(dict.fromkeys(locations, doubt))


def _seems_pretrained(tree: Tree, block: Part, loaded_blocks: list[Part]) -> bool:
    """Whether a block without marks is a library's, is a loaded one's copy, or would have lost its marks anyway."""
    if is_in_library_network(block):
        return True
    if was_built_by_transformers(block) and not all(map(keeps_marks, tree.under(block))):
        return True
    return any(_is_copy(tree, block, other) for other in loaded_blocks if other.kind == block.kind)


def _is_copy(tree: Tree, block: Part, original: Part) -> bool:
    """Whether their largest weights point the same way. A copy's still do after training, and a new block's never."""
    own, other = (max((at.value for at in tree.parameters_of(part)), key=torch.numel) for part in (block, original))
    if own.shape != other.shape or own.is_meta or other.is_meta:
        return False
    own_values, other_values = (weight.detach().flatten().float().cpu() for weight in (own, other))
    return bool(torch.cosine_similarity(own_values, other_values, dim=0) > _MIN_COPY_COSINE)


def _describe_doubt(tree: Tree, numberings: list[Numbering], unknown: list[Part], loaded_blocks: list[Part]) -> str:
    """The error's text. It offers `grouping.backbone` only where whole modules hold the trunks with their stems."""
    doubted = [numbering for numbering in numberings if any(map(numbering.scope.holds, unknown))]
    with_loaded = [numbering for numbering in numberings if any(map(numbering.scope.holds, loaded_blocks))]
    known = [scope_of(block, tree.root, unknown) for block in loaded_blocks]
    known += [numbering.scope for numbering in numberings if numbering not in doubted + with_loaded]
    stems = [location.owner for numbering in with_loaded for location in numbering.stem if was_loaded(location)]
    if_new, if_pretrained = "list only the pretrained levels in grouping.layers", "list all levels in grouping.layers"
    if all(any(part.holds(stem) for part in known) for stem in stems):
        if_new = f"set {backbone_override(known)}"
        towers = [numbering.scope for numbering in doubted if numbering not in with_loaded]
        are_whole = all(numbering.scope.holds(location.owner) for numbering in doubted for location in numbering.stem)
        if are_whole and len(towers) == len(doubted) and all(numbering.stem for numbering in doubted):
            if_pretrained = f"set {backbone_override(known + towers)}"
    return (
        f"Layer decay can't tell whether {some(unknown)} is pretrained: from_pretrained loaded other blocks, but not "
        f"this. If it is new, {if_new}, and it trains at the head's learning rate. "
        f"If it is pretrained, {if_pretrained}."
    )


def backbone_override(parts: list[Part]) -> str:
    """`grouping.backbone=...` for `parts`, quoted for a shell."""
    paths = list(dict.fromkeys(as_pattern(part.path) for part in parts))
    return f"'grouping.backbone=[{','.join(paths)}]'"
