"""Wrapping a model for DDP or FSDP2, and getting whole tensors out of it and into it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from hydra_optim.errors import ConfigError
from hydra_optim.optimizers.layout import is_sharded
from hydra_optim.structure.stacks import Finder, is_container
from hydra_optim.structure.tree import Tree


def wrap(model: nn.Module, strategy: str, device: torch.device) -> tuple[nn.Module, nn.Module]:
    """The model to save and validate, and the one to train through."""
    if not dist.is_initialized():
        if strategy != "auto":
            raise ConfigError(f"train.strategy={strategy} needs ranks. Start the command with torchrun.")
        return model, model
    if device.type == "cuda":  # torch has no synchronised BatchNorm for the CPU
        from timm.layers import convert_sync_batchnorm

        model = convert_sync_batchnorm(model)
    if strategy != "fsdp2":
        return model, DistributedDataParallel(model, device_ids=[device] if device.type == "cuda" else None)

    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, tree = init_device_mesh(device.type, (dist.get_world_size(),)), Tree(model)
    for stack in Finder(tree.root, (), least=2).stacks:
        for block in stack.blocks:
            tied = any(len(use.tensor.uses) > 1 for use in tree.under(block))
            if not tied and not is_container(block):  # a list is never called, so it would never be gathered
                fully_shard(block.module, mesh=mesh)
    fully_shard(model, mesh=mesh, reshard_after_forward=True)
    return model, model


@contextmanager
def accumulating(model: nn.Module, more_to_come: bool) -> Iterator[None]:
    """DDP need only average the gradients after an update's last batch."""
    no_sync = getattr(model, "no_sync", None) if more_to_come else None
    with no_sync() if no_sync else nullcontext():
        yield


def agree_on_buffers(model: nn.Module) -> None:
    """Take the first rank's running statistics, so that all ranks validate the model that is saved."""
    if dist.is_initialized():
        for buffer in model.buffers():
            if buffer.is_floating_point():
                buffer.copy_(_from_first(buffer.contiguous()))


def _from_first(tensor: torch.Tensor) -> torch.Tensor:
    dist.broadcast(tensor, 0)
    return tensor


def whole(state: Any) -> Any:
    """`state` with its shards gathered. Every rank must call this."""

    def gather(tensor: Any) -> Any:
        return tensor.full_tensor().cpu() if is_sharded(tensor) else tensor

    return tree_map_only(torch.Tensor, gather, state) if dist.is_initialized() else state
