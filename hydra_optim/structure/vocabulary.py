"""The everyday words for a network's pieces.

Structure comes first. These settle what it leaves open, since a module's place in the declaration is not
always its place in the forward pass.
"""

import functools
import re


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({pattern})s?(?![a-z])")


STEM = _words(r"\w*embed\w*|emb|stem|patch\w*|token|tokenizer|pos|position|positional|wte|wpe|pe")
HEAD = _words(
    r"head|classifier|classif|neck|fpn|aux|auxiliary|pooler|logit|predictor|prediction|final|post|out|output"
    r"|(ln|norm)_f|fc_norm|decoder"
)
EMBEDDING = _words(r"\w*embed\w*|emb|token|pos")
CLASSIFIER = _words(r"head|classifier")
TRUNK = _words(r"trunk|backbone|encoder")
TRANSITION = _words(r"down|downsampl\w*|subsampl\w*|merg\w*|trans|transition|reduc\w*|pool|pooling")
POSITION = _words(r"pos|position|positional|pe|wpe")
NORM = _words(r"norm|ln|layernorm")
BLOCK = _words(r"\w*block|\w*layer|bottleneck|unit|cell")
QUERY = _words(r"query|queries")
OPERATION = _words(r"conv|fc|linear|proj")
PARALLEL = _words(r"expert|head|branch|branche")
RELATIVE = _words(r"rel|relative")


@functools.lru_cache(maxsize=8192)
def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def says(name: str, *kinds: re.Pattern[str]) -> bool:
    """Whether an attribute's or a class's name has a word of one of `kinds`."""
    return any(kind.search(_snake(name)) for kind in kinds)


def numbered(name: str) -> tuple[str, int | None]:
    """`layer3` is ("layer", 3), `inception4a` is ("inception", 4), and `fc` is ("fc", None)."""
    found = re.match(r"(\D*)(\d+)", name)
    return (found[1], int(found[2])) if found else (name, None)
