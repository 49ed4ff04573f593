"""In how many bits a parameter's moments are kept, and how its weights are rounded. No algorithm knows of this.

In 16 bits a moment is a bf16 tensor under its usual key. In 8 bits it is two tensors, under that key with the endings
`CODES` and `SCALES`: see `block_codes.py`.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hydra_optim.distributed import sharded_like
from hydra_optim.errors import ConfigError
from hydra_optim.optimizers import block_codes, layout
from hydra_optim.optimizers.state import CODES, SCALES, State, laid_out_like, move_algorithm_state

MEAN, SQUARE = torch.int8, torch.uint8  # the two kinds of moment, as the dtypes of their codes
Moments = Mapping[str, torch.dtype]  # an algorithm's, by their keys in the state

_FEWEST_ELEMENTS = 4096  # smaller tensors have next to nothing to save
_SHORTEST_ROW = 16  # every row has a scale, and takes a whole block's time in the kernel


@dataclass(frozen=True)
class StateFormat:
    bits: int = 32
    stochastic_rounding: bool = False  # of bf16 weights

    @property
    def is_plain(self) -> bool:
        """Whether the state has its weight's dtype, so that torch's kernels can update both where they lie."""
        return self.bits == 32 and not self.stochastic_rounding

    def keys_in_words(self) -> str:
        keys = [f"optimizer.state_bits={self.bits}"] * (self.bits != 32)
        return " and ".join(keys + ["optimizer.stochastic_rounding=true"] * self.stochastic_rounding)

    def bits_for(self, param: Tensor, role: str | None) -> int:
        is_large_matrix = param.ndim > 1 and param.numel() >= _FEWEST_ELEMENTS
        if self.bits == 32 or not is_large_matrix or role == "embedding":
            return 32
        if param.dtype not in (torch.float32, *layout.HALF_DTYPES):
            return 32
        return self.bits if self.bits == 16 or _suits_blocks(param) else 32

    def dtype_for(self, weight_dtype: torch.dtype, bits: int) -> torch.dtype:
        """The dtype of the state that isn't in codes."""
        if self.is_plain:
            return weight_dtype
        return torch.bfloat16 if bits == 16 else torch.promote_types(weight_dtype, torch.float32)

    def check_algorithm(self, algorithm: Any, name: str, master_weights: bool) -> None:
        if self.bits not in (8, 16, 32):
            raise ConfigError(f"optimizer.state_bits={self.bits!r} must be 32, 16 or 8.")
        is_built_in = getattr(algorithm, "runs_on_back_ends", False)
        if self.bits != 32 and not (is_built_in and algorithm.moments):
            raise ConfigError(
                f"optimizer.state_bits={self.bits} is for sgd, adam, adamw and lamb, and not for {name}. "
                "Choose one of those, or set optimizer.state_bits=32."
            )
        if not self.stochastic_rounding:
            return
        if not is_built_in:
            raise ConfigError(
                f"optimizer.stochastic_rounding=true is for sgd, adam, adamw, lamb and lion, and not for {name}, "
                "which writes the weights itself. Remove it, and set optimizer.master_weights=true."
            )
        if master_weights:
            raise ConfigError(
                "optimizer.stochastic_rounding=true takes the place of master weights. "
                "Set optimizer.master_weights=false too."
            )

    def check_weights(self, params: Iterable[Tensor]) -> None:
        dtypes = {param.dtype for param in params}
        if self.stochastic_rounding and (torch.bfloat16 not in dtypes or torch.float16 in dtypes):
            raise not_bf16_error(dtypes)


def not_bf16_error(dtypes: Iterable[torch.dtype]) -> ConfigError:
    return ConfigError(
        f"optimizer.stochastic_rounding=true is for bf16 weights, but those that train are "
        f"{' and '.join(sorted(map(str, dtypes)))}. Call model.to(torch.bfloat16) before build, or remove the key."
    )


def _suits_blocks(param: Tensor) -> bool:
    return param.shape[1:].numel() >= _SHORTEST_ROW and _keeps_blocks_whole(param) and _has_three_strides(param)


def _keeps_blocks_whole(param: Tensor) -> bool:
    """Whether no block would be split across ranks. Tensor parallelism may split rows, and FSDP2 doesn't."""
    sharding = layout.sharding_of(param)
    if sharding is None:
        return True
    mesh, placements = sharding
    parts = 1
    for ranks, placement in zip(mesh.shape, placements, strict=True):
        dimension = layout.split_dimension(placement) or 0
        if dimension > 1 or (dimension == 1 and hasattr(placement, "split_factor")):
            return False
        parts *= ranks if dimension == 1 else 1
    return parts == 1 or (param.shape[1] % parts == 0 and param.shape[1:].numel() % (parts * block_codes.BLOCK) == 0)


def _has_three_strides(param: Tensor) -> bool:
    """Whether the dimensions after the second lie in memory as one, which the Triton kernel needs to find a block."""
    rest = [(size, stride) for size, stride in zip(param.shape[2:], param.stride()[2:], strict=True) if size > 1]
    return all(outer == size * stride for (_, outer), (size, stride) in itertools.pairwise(rest))


def first_position_in(param: Tensor) -> int:
    """How many of the parameter's elements lie in rows before this rank's first."""
    sharding = layout.sharding_of(param)
    if sharding is None or not param.ndim:
        return 0
    from torch.distributed.tensor import Replicate

    _, placements = sharding
    by_rows = [placement if layout.split_dimension(placement) == 0 else Replicate() for placement in placements]
    rows = layout.local(sharded_like(param, torch.arange(len(param)), by_rows))
    return int(rows[0]) * param.shape[1:].numel() if len(rows) else 0


def stored_keys(key: str, bits: int) -> tuple[str, ...]:
    """The keys under which the state keeps what the algorithm calls `key`."""
    return (key + CODES, key + SCALES) if bits == 8 and key != "step" else (key,)


def zero_codes(key: str, kind: torch.dtype, weight: Tensor) -> State:
    """A moment in 8 bits that is 0."""
    scales = torch.zeros(block_codes.scales_shape(weight.shape), dtype=torch.float32, device=weight.device)
    codes = torch.zeros_like(weight, dtype=kind, requires_grad=False)
    return {key + CODES: codes, key + SCALES: _placed_scales(scales, weight)}


def _placed_scales(scales: Tensor, weight: Tensor) -> Tensor:
    if not layout.is_sharded(scales):
        scales = sharded_like(weight, scales)
    return scales.to(weight.device, torch.float32).contiguous()


def convert_state(state: State, weight: Tensor, moments: Moments, bits: int, dtype: torch.dtype | None) -> None:
    """Bring the algorithm's state, in whichever format it is, to `weight`'s place and to `bits`.

    What isn't in codes is cast to `dtype`, unless that is None. If a moment is there in both forms, the one that has to
    be converted counts: the other is the placeholder that `torch.distributed.checkpoint` loaded beside it.
    """
    in_codes = [key.removesuffix(CODES) for key in state if isinstance(key, str) and key.endswith(CODES)]
    for key in in_codes:
        _check_scales(key, state)
        if bits != 8:
            state[key] = _decoded(state.pop(key + CODES), state.pop(key + SCALES))
        else:
            state[key + CODES] = laid_out_like(state[key + CODES], weight, state[key + CODES].dtype)
            state[key + SCALES] = _placed_scales(state[key + SCALES], weight)
    move_algorithm_state(state, weight, dtype)
    for key in moments if bits == 8 else ():
        if state.get(key) is not None:
            values = layout.local(state.pop(key)).clone(memory_format=torch.contiguous_format)
            state.update(zero_codes(key, moments[key], weight))
            block_codes.encode(values, layout.local(state[key + CODES]), layout.local(state[key + SCALES]), None)


def _check_scales(key: str, state: State) -> None:
    codes, scales = state[key + CODES], state.get(key + SCALES)
    if codes.dtype not in (MEAN, SQUARE) or scales is None or scales.shape != block_codes.scales_shape(codes.shape):
        raise ConfigError(
            f"The optimizer's state has {key + CODES} ({tuple(codes.shape)}, {codes.dtype}) that something has cast or "
            f"parted from its {key + SCALES}. Load the state as state_dict() gave it."
        )


def _decoded(codes: Tensor, scales: Tensor) -> Tensor:
    values = torch.empty_like(codes, dtype=torch.float32)  # sharded as the codes are
    layout.local(values).copy_(block_codes.decode(layout.local(codes), layout.local(scales)))
    return values


def bytes_of_moment(shape: torch.Size, bits: int, dtype: torch.dtype) -> int:
    if bits != 8:
        return shape.numel() * dtype.itemsize
    return shape.numel() + math.prod(block_codes.scales_shape(shape)) * torch.float32.itemsize
