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
# Such as `soft_prompt` and peft's `prompt_encoder`, but not `prompt_norm`, which only works on a text.
PROMPT = re.compile(r"(?<![a-z])(prompts?|prefix(es)?)(_(emb[a-z]*|tokens?|encoder|learner|keys?|values?))?$")


@functools.lru_cache(maxsize=8192)
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def has_word(name: str, *kinds: re.Pattern[str]) -> bool:
    """Whether an attribute's or a class's name has a word of one of `kinds`."""
    return any(kind.search(_snake_case(name)) for kind in kinds)


def split_number(name: str) -> tuple[str, int | None]:
    """`layer3` is ("layer", 3), `inception4a` is ("inception", 4), and `fc` is ("fc", None)."""
    found = re.match(r"(\D*)(\d+)", name)
    return (found[1], int(found[2])) if found else (name, None)
