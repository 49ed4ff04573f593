"""Frozen weights that a checkpoint leaves out, and the digests that stand for them.

A digest is of the whole tensor, so it is the same on any number of ranks. Every rank must take it.
"""

import hashlib
import itertools
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hydra_optim.distributed import whole
from hydra_optim.errors import some

Digests = dict[str, str]  # by the key in a model's state dict

_DIGEST_DIGITS = 16


def digests_of_frozen(model: nn.Module, trained: Collection[Tensor]) -> Digests:
    """Of the parameters that need no gradient, but for those in `trained`, which only wait for their stage."""
    frozen = {
        key
        for key, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, nn.Parameter) and not value.requires_grad and value not in trained
    }

    def is_frozen(key: str) -> bool:
        """bitsandbytes stores a weight's scales under keys below the weight's."""
        return not frozen.isdisjoint(itertools.accumulate(key.split("."), "{}.{}".format))

    return {key: _digest(value) for key, value in model.state_dict().items() if is_frozen(key) and _has_bytes(value)}


def still_in(state: dict[str, Any], digests: Digests) -> Digests:
    """Those of the `digests` that the weights in the state dict have."""
    return {
        key: digest for key, digest in digests.items() if _has_bytes(state.get(key)) and _digest(state[key]) == digest
    }


def other_than(digests: Digests, state: dict[str, Any]) -> list[str]:
    """The keys under which the state dict has other weights than those of the `digests`, or none."""
    same = still_in(state, digests)
    return [key for key in digests if key not in same]


def differ_in_words(keys: list[str]) -> str:
    return f"The model has other values for {len(keys)} of them, another dtype, or none ({some(keys, 2)})."


def _has_bytes(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not (value.is_meta or value.is_quantized)


def _digest(tensor: Tensor) -> str:
    digest = hashlib.sha256()
    for part in _plain_parts(whole(tensor.detach())):
        digest.update(f"{part.dtype} {list(part.shape)}".encode())
        vector = part.cpu().contiguous().as_strided([part.numel()], [1])  # a single element may have any stride
        digest.update(vector.view(torch.uint8).numpy().data)
    return digest.hexdigest()[:_DIGEST_DIGITS]


def _plain_parts(tensor: Any) -> Iterator[Tensor]:
    """A quantised weight, such as torchao's, keeps its codes and scales in tensors inside it."""
    if not hasattr(tensor, "__tensor_flatten__"):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        yield from _plain_parts(getattr(tensor, name))
