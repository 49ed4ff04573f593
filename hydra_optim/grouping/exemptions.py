"""Which tensors get no weight decay, and why."""

import fnmatch
import re
from collections.abc import Iterator
from typing import Any

from hydra_optim.grouping.options import Grouping
from hydra_optim.grouping.patterns import Selector
from hydra_optim.structure.tree import NamedTensor, Part, Tree, Use, is_norm
from hydra_optim.wrappers import without_wrappers


def find_exempt(s: Grouping, select: Selector) -> dict[NamedTensor, str]:
    reasons: dict[NamedTensor, str] = {}
    for use in select.tree.uses:
        if reason := _by_kind(s, use):
            reasons.setdefault(use.tensor, reason)
    if s.exempt_hinted:
        for part in select.tree.root.walk():
            for use, hook in _hinted(select.tree, part):
                reasons.setdefault(use.tensor, f"named by {part}'s {hook}")
    for word in s.exempt_keywords:
        for use in select.uses("grouping.exempt_keywords", word, re.compile(re.escape(word)).search):
            reasons.setdefault(use.tensor, f"its name has the keyword {word}")
    return reasons


def _by_kind(s: Grouping, use: Use) -> str | None:
    flat = use.tensor.parameter.ndim <= 1
    bias = use.local == "bias" or (flat and "bias" in use.local)
    if bias and s.exempt_bias:
        return "a bias"
    if is_norm(use.owner):
        return "in a normalisation layer" if (s.exempt_1d if s.exempt_norm is None else s.exempt_norm) else None
    if bias:
        return "a bias" if s.exempt_1d and s.exempt_bias is None else None
    return "at most one dimension" if flat and s.exempt_1d else None


def _asked(part: Part, name: str) -> list[str]:
    hook = part.hook(name)
    answer: Any = hook() if hook else None
    return [without_wrappers(hint) for hint in ([answer] if isinstance(answer, str) else answer or ())]


def _hinted(tree: Tree, part: Part) -> Iterator[tuple[Use, str]]:
    """What `part`'s hooks name. Their names are relative to it."""
    hints, words = set(_asked(part, "no_weight_decay")), _asked(part, "no_weight_decay_keywords")
    if not hints and not words:
        return
    globs = [hint for hint in hints if re.search(r"[*?\[]", hint)]
    glob = re.compile("|".join(map(fnmatch.translate, globs))) if globs else None
    start = len(part.path) + bool(part.path)
    for use in tree.under(part):
        name = use.name[start:]
        paths = [name, *(above.path[start:] for above in use.owner.lineage() if len(above.path) > start)]
        if not hints.isdisjoint(paths) or (glob and any(map(glob.match, paths))):
            yield use, "no_weight_decay"
        elif any(word in name for word in words):
            yield use, "no_weight_decay_keywords"
