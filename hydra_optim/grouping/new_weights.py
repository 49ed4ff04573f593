"""Which weights are new. Layer decay spares what was pretrained, so these train as head wherever they sit."""

import os
import re

from torch import nn

from hydra_optim.structure.placement import Numbering
from hydra_optim.structure.tree import Location, Part, Tree, class_names, is_embedding_layer
from hydra_optim.structure.vocabulary import has_word

# transformers sets this on each parameter that `from_pretrained` loads, and on each module that it has built.
_MARK = "_is_hf_initialized"
# Such as `soft_prompt` and peft's `prompt_encoder`, but not `prompt_norm`, which only works on a text.
_PROMPT = re.compile(r"(?<![a-z])(prompts?|prefix(es)?)(_(emb[a-z]*|tokens?|encoder|learner|keys?|values?))?$")


def find_new(tree: Tree, root: Part, numberings: list[Numbering]) -> dict[Location, str]:
    """The new weights under `root`, each with what says so."""
    prompts = [location for location in _prompts(tree, root, numberings) if not _was_loaded(location)]
    new = dict.fromkeys(prompts, "its name, as a new prompt")
    return new | dict.fromkeys(_not_in_checkpoint(tree, root), "from_pretrained, which didn't load it")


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


def _was_loaded(location: Location) -> bool:
    return vars(location.parameter.value).get(_MARK, False)


def _not_in_checkpoint(tree: Tree, root: Part) -> list[Location]:
    """What `from_pretrained` had to initialise itself: the missing keys, and those of another shape."""
    if os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING", "").lower() in ("true", "1"):
        return []  # only the first rank reads the checkpoint, and all ranks need one plan
    by_model: dict[Part | None, list[Location]] = {}
    for location in filter(_could_be_marked, tree.locations):
        models = (part for part in location.owner.lineage if "PreTrainedModel" in class_names(part.module))
        by_model.setdefault(next(models, None), []).append(location)
    # A model that was built from a config has no marks, and a copy of a model has lost them.
    loaded = [members for members in by_model.values() if 2 * sum(map(_was_loaded, members)) > len(members)]
    unmarked = [location for members in loaded for location in members if not _was_loaded(location)]
    return [location for location in unmarked if root.holds(location.owner)]


def _could_be_marked(location: Location) -> bool:
    """Whether transformers made this very parameter. Sharding, quantising and peft put their own in its place."""
    owner = location.owner
    if not vars(owner.module).get(_MARK) or type(location.parameter.value) is not nn.Parameter:
        return False
    if location.name != location.plain_name:  # pruned or parametrized
        return False
    is_in_adapter = any(part.is_layer and part.children for part in owner.lineage)
    return not is_in_adapter and ".modules_to_save." not in location.name
