"""Wrapping a model for DDP or FSDP2."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hydra_optim.errors import ConfigError
from hydra_optim.structure.queries import blocks_to_shard


def synchronise_batch_norm(model: nn.Module, device: torch.device) -> nn.Module:
    if not dist.is_initialized() or device.type != "cuda":  # torch has no synchronised BatchNorm for the CPU
        return model
    from timm.layers import convert_sync_batchnorm

    return convert_sync_batchnorm(model)


def wrap(model: nn.Module, strategy: str, device: torch.device) -> nn.Module:
    """The module to train through."""
    if not dist.is_initialized():
        if strategy != "auto":
            raise ConfigError(f"train.strategy={strategy} needs ranks. Start the command with torchrun.")
        return model
    if strategy != "fsdp2":
        return DistributedDataParallel(model, device_ids=[device] if device.type == "cuda" else None)

    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for block in blocks_to_shard(model):
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh, reshard_after_forward=True)
    return model


@contextmanager
def accumulating(model: nn.Module, more_to_come: bool) -> Iterator[None]:
    """DDP need only average the gradients after an update's last batch."""
    if more_to_come and isinstance(model, DistributedDataParallel):
        with model.no_sync():
            yield
    else:
        yield


def broadcast_buffers(model: nn.Module) -> None:
    """Take the first rank's running statistics, so that all ranks validate the model that is saved."""
    if not dist.is_initialized():
        return
    for buffer in model.buffers():
        if buffer.is_floating_point():
            values = buffer.contiguous()
            dist.broadcast(values, 0)
            buffer.copy_(values)
