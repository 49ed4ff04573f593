"""Keeping up with each tensor: its fp32 master, and state on its device, in its dtype and its layout."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices

from hydra_optim.optimizers import layout
from hydra_optim.optimizers.kernels import Batch
from hydra_optim.optimizers.scratch import Scratch

HALF = (torch.float16, torch.bfloat16)
_COUNTERS = ("step", "mu_product")


@dataclass
class Slot:
    """What the step knows of a tensor, for as long as its `signature` holds."""

    signature: tuple[Any, ...]
    master: Tensor | None
    dtype: torch.dtype  # that it is updated in
    fusable: bool
    sharded: bool


def signature(param: Tensor) -> tuple[Any, ...]:
    return param.device, param.dtype, param.stride()


def can_fuse(weight: Tensor) -> bool:
    if weight.device.type not in _get_fused_kernels_supported_devices() or not weight.is_floating_point():
        return False
    return layout.flat(layout.local(weight).detach()) is not None


def make_slot(param: Tensor, master: Tensor | None, wants_master: bool) -> Slot:
    """`master` is the one that `param` had before it moved or was loaded, if any."""
    if wants_master and param.dtype in HALF:
        fresh = param.detach().float()
        master = fresh if master is None else fresh.copy_(_placed(master, fresh))
    else:
        master = None
    weight = param if master is None else master
    return Slot(signature(param), master, weight.dtype, can_fuse(weight), layout.is_sharded(param))


def conform(state: dict[str, Any], weight: Tensor, *, counter_follows: bool, cast: bool) -> None:
    """Bring a tensor's state to where the tensor now is. With `cast`, also to its dtype."""
    for name, value in state.items():
        if name == "step" and counter_follows:
            state[name] = torch.as_tensor(value).to(weight.device, torch.float32)
        elif isinstance(value, list):
            state[name] = [item.to(weight.device) if isinstance(item, Tensor) else item for item in value]
        elif isinstance(value, Tensor) and name not in _COUNTERS:
            dtype = weight.dtype if cast and value.is_floating_point() else value.dtype
            value = _placed(value, weight).to(dtype)
            if value.shape == weight.shape and not layout.same_layout(value, weight):
                value = torch.empty_like(weight, dtype=dtype, requires_grad=False).copy_(value)
            state[name] = value


def _placed(value: Any, weight: Any) -> Tensor:
    """`value` on `weight`'s device, and split across ranks as `weight` is."""
    if layout.is_sharded(weight) and not layout.is_sharded(value):
        from torch.distributed.tensor import Replicate, distribute_tensor

        placements = [
            at if at.is_shard() and value.shape[at.dim :][:1] == weight.shape[at.dim :][:1] else Replicate()
            for at in weight.placements
        ]
        return distribute_tensor(value.to(weight.device), weight.device_mesh, placements, src_data_rank=None)
    return value.to(weight.device)


def take_in(batch: Batch, scratch: Scratch, *, alone: bool) -> None:
    """Give masters fp32 gradients, and whatever was written to the weights since the last step.

    Writes through `.data` leave no trace but the values, so those are compared. A batch that is `alone`
    is finished before the next one starts, and may keep its gradient in the scratch buffer.
    """
    params, masters = batch.shards(batch.params), batch.shards(batch.weights)
    on_host = layout.one_at_a_time(masters[0].device)
    if on_host:
        for param, master in zip(params, masters, strict=True):
            rounded = scratch.like(master, param.dtype).copy_(master)
            if not _same_bits(rounded, param):
                torch.where(master.to(param.dtype) == param, master, param, out=master)
    else:
        changed = [torch.empty_like(master) for master in masters]
        rounded_all = [torch.empty_like(param) for param in params]
        torch._foreach_copy_(rounded_all, masters)
        torch._foreach_sub_(rounded_all, params)
        torch._foreach_abs_(rounded_all)
        torch._foreach_sign_(rounded_all)
        torch._foreach_copy_(changed, rounded_all)
        current = [torch.empty_like(master) for master in masters]
        torch._foreach_copy_(current, params)
        torch._foreach_lerp_(masters, current, changed)
        del changed, rounded_all, current

    for master in batch.weights:
        borrow = alone and on_host and not batch.sharded and len(masters) == 1
        master.grad = scratch.like(master) if borrow else torch.empty_like(master)
    torch._foreach_copy_(batch.grads, batch.shards([param.grad for param in batch.params]))  # type: ignore[misc]


def _same_bits(rounded: Tensor, param: Tensor) -> bool:
    """Overwrites `rounded`. This is several times as fast as `torch.equal`, which isn't vectorised."""
    if not rounded.numel():
        return True
    bits = layout.flat(rounded.view(torch.int16).bitwise_xor_(param.detach().view(torch.int16)))
    return bits is not None and not bits.view(torch.uint8).max().item()


def give_back(batch: Batch) -> None:
    torch._foreach_copy_(batch.shards(batch.params), batch.shards(batch.weights))
    for master in batch.weights:
        master.grad = None
