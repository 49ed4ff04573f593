"""The everyday words for a network's pieces. They are guesses, for questions that no data flow answers."""

import functools
import re


def _words(pattern: str) -> re.Pattern[str]:
    """Matches `pattern` or its plural as a whole word of a snake_case name."""
    return re.compile(rf"(?<![a-z])({pattern})s?(?![a-z])")


_EMBEDDING = r"(?!unembed)\w*embed\w*|emb|token"
_POSITION = r"pos|position|positional|pe|wpe"

EMBEDDING = _words(f"{_EMBEDDING}|pos")
STEM = _words(rf"{_EMBEDDING}|{_POSITION}|stem|patch\w*|tokenizer|wte")
HEAD = _words(
    r"head|classifier|classif|neck|fpn|aux|auxiliary|pooler|logit|predictor|prediction|final|post|out|output"
    r"|(ln|norm)_f|fc_norm|decoder|unembed\w*"
)
TRUNK = _words(r"trunk|backbone|encoder")
BLOCK = _words(r"\w*block|\w*layer|bottleneck|unit|cell")
TRANSITION = _words(r"downsampl\w*|subsampl\w*|merg\w*|trans|transition|reduc\w*|pool|pooling")
OPERATION = _words(r"conv|fc|linear|proj")
PARALLEL = _words(r"expert|head|branch|branche")
POSITION = _words(f"{_POSITION}|rel|relative")
QUERY = _words(r"query|queries")


@functools.lru_cache(maxsize=16384)
def has_word(name: str, *kinds: re.Pattern[str]) -> bool:
    """Whether an attribute's or a class's name has a word of one of `kinds`."""
    snake_case = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
    return any(kind.search(snake_case) for kind in kinds)


@functools.lru_cache(maxsize=4096)
def split_number(name: str) -> tuple[str, int | None]:
    """`layer3` is ("layer", 3), `inception4a` is ("inception", 4), and `fc` is ("fc", None)."""
    found = re.match(r"(\D*)(\d+)", name)
    return (found[1], int(found[2])) if found else (name, None)
