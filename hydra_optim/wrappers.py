"""What `torch.compile` and activation checkpointing add to tensors' names."""

WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")


def without_wrappers(name: str) -> str:
    return ".".join(piece for piece in name.split(".") if piece not in WRAPPER_NAMES)
