"""What `torch.compile`, activation checkpointing, pruning and parametrizations add to parameters' names."""

import re

WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")


def without_wrappers(name: str) -> str:
    return ".".join(piece for piece in name.split(".") if piece not in WRAPPER_NAMES)


def plain_name(name: str) -> str:
    """A parameter's name without wrappers, and as it was before it was pruned or parametrized."""
    unparametrized = re.sub(r"(^|\.)parametrizations\.(\w+)\.original$", r"\1\2", without_wrappers(name))
    return unparametrized.removesuffix("_orig")
