"""One parameter's optimizer state, which follows the parameter to its device, dtype and memory layout.

Beside the algorithm's own keys, the state holds the parameter's fp32 master and its weight average.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hydra_optim.errors import ConfigError
from hydra_optim.optimizers import layout

State = dict[str, Any]

MASTER = "master"
AVERAGE = "weight_average"
# The average's count of updates and its running statistics lie in one parameter's state, under keys with this prefix.
SHARED_PREFIX = "weight_average/"
# A moment in 8 bits is two tensors, whose keys have these endings.
CODES, SCALES = "/codes", "/scales"

_SCALARS = ("step", "mu_product")  # torch keeps these on the CPU on purpose


@dataclass
class MadeFor:
    """The weight that a parameter's optimizer state was made for. A pickle has no `placement`."""

    shape: torch.Size
    dtype: str
    placement: tuple[torch.device, tuple[int, ...]] | None = None

    @classmethod
    def weight(cls, weight: Tensor) -> "MadeFor":
        return cls(weight.shape, str(weight.dtype), (weight.device, weight.stride()))


def is_master_or_average(key: Any) -> bool:
    """Whether a key of the state belongs to our step, and not to the algorithm."""
    return key in (MASTER, AVERAGE) or str(key).startswith(SHARED_PREFIX)


def plain_key(key: Any) -> Any:
    """The algorithm's own key for a key of the state, which differs for codes and scales."""
    return key.removesuffix(CODES).removesuffix(SCALES) if isinstance(key, str) else key


def pop_shared_average(state: State) -> State:
    """Remove the average's count of updates and running statistics from a parameter's state, and return them."""
    return {key: state.pop(key) for key in list(state) if str(key).startswith(SHARED_PREFIX)}


def laid_out_like(value: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`value` as `dtype`, on `weight`'s device and in its layout. It is the same object if it is all that already."""
    value = layout.placed_like(value, weight).to(dtype)
    if value.shape != weight.shape or layout.same_layout(layout.local(value), layout.local(weight)):
        return value
    if not layout.is_dense(weight):
        return value
    return torch.empty_like(weight, dtype=dtype, requires_grad=False).copy_(value)


def prepare_master(state: State, param: Tensor, wanted: bool) -> Tensor:
    """Make, move or drop the master of `param`. Returns the weight that the algorithm updates."""
    if not (wanted and param.dtype in layout.HALF_DTYPES):
        state.pop(MASTER, None)
        return param
    if MASTER in state:
        state[MASTER] = laid_out_like(state[MASTER], param, torch.float32)
    else:
        state[MASTER] = param.detach().float()
    return state[MASTER]


def prepare_average(state: State, param: Tensor) -> None:
    """Make or move the average of `param`. It starts as the weights."""
    dtype = torch.promote_types(param.dtype, torch.float32)
    if AVERAGE in state:
        state[AVERAGE] = laid_out_like(state[AVERAGE], param, dtype)
    else:
        state[AVERAGE] = param.detach().to(dtype, copy=True)


def move_algorithm_state(state: State, weight: Tensor, dtype: torch.dtype | None) -> None:
    """Bring the algorithm's state, but for codes and scales, to where `weight` now is, and to `dtype` if given."""
    for key, value in state.items():
        if is_master_or_average(key) or key in _SCALARS or key != plain_key(key):
            continue
        if isinstance(value, list):
            state[key] = [item.to(weight.device) if isinstance(item, Tensor) else item for item in value]
        elif isinstance(value, Tensor):
            state[key] = laid_out_like(value, weight, dtype if dtype and value.is_floating_point() else value.dtype)


def check_shapes(name: str, param: Tensor, state: State, full_size_keys: tuple[str, ...], made_for: MadeFor) -> None:
    """Refuse state that was made for another shape. A kernel would read and write past its end."""
    shapes = {key: value.shape for key, value in state.items() if isinstance(value, Tensor) and key not in _SCALARS}
    codes_keys = [key + CODES for key in full_size_keys]
    full_size_shapes = [shapes[key] for key in (*full_size_keys, *codes_keys, MASTER, AVERAGE) if key in shapes]
    wrong = [shape for shape in full_size_shapes if shape != param.shape]
    if made_for.shape != param.shape:
        # The state of an algorithm that isn't built in may have any shape. It fits only if the user resized it too.
        own_shapes = [shape for key, shape in shapes.items() if not is_master_or_average(key)]
        was_resized = param.shape in own_shapes and made_for.shape not in own_shapes
        if own_shapes and not was_resized:
            wrong.append(made_for.shape)
    if wrong:
        raise ConfigError(
            f"{name} now has the shape {tuple(param.shape)}, but its optimizer state was made for {tuple(wrong[0])}. "
            "Resize the model before build, or start this parameter afresh with `del optimizer.state[parameter]`."
        )
