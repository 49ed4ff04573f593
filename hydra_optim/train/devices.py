"""The trainer's device, and spreading a model over the ranks with DDP or FSDP2."""

import atexit
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hydra_optim import environment
from hydra_optim.distributed import end_process_group, has_process_group
from hydra_optim.errors import ConfigError
from hydra_optim.structure.queries import blocks_to_shard


def choose_device(name: str, job_device: torch.device) -> torch.device:
    """`name` is `train.device`. `job_device` is `run.device`: this job's GPU, or the CPU."""
    name = name.strip().lower()
    if name == "cpu" or (name == "auto" and job_device.type == "cpu"):
        return torch.device("cpu")
    if name == "mps":
        if not torch.backends.mps.is_available() or environment.world_size() > 1:
            raise ConfigError("train.device=mps needs an Apple GPU, and one process. Set train.device=cpu.")
        return torch.device("mps")

    kind, _, index = name.partition(":")
    if kind not in ("auto", "cuda") or (index and not index.isdecimal()):
        raise ConfigError(f"train.device={name} is unknown. Choose from auto, cpu, cuda, cuda:N and mps.")
    count = torch.cuda.device_count() if job_device.type == "cuda" else 0
    if int(index or 0) >= count:
        raise ConfigError(f"train.device={name}, but torch sees {count} CUDA devices. Set train.device=cpu.")
    ranks_share_a_gpu = bool(index) or environment.local_world_size() > count
    if environment.world_size() > 1 and ranks_share_a_gpu:
        raise ConfigError(f"train.device={name} leaves ranks sharing a GPU. Start one rank a GPU, with cuda.")
    device = torch.device("cuda", int(index)) if index else job_device
    torch.cuda.set_device(device)
    return device


def start_process_group() -> None:
    """The default process group, for DDP and FSDP2. It stays up for all the jobs of a sweep."""
    if environment.is_launched_as_rank() and not has_process_group():
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        atexit.register(end_process_group)


def sum_over_ranks(values: torch.Tensor) -> torch.Tensor:
    """In place. This doesn't wait for a GPU."""
    if has_process_group():
        dist.all_reduce(values)
    return values


def synchronise_batch_norm(model: nn.Module, device: torch.device) -> nn.Module:
    if not has_process_group() or device.type != "cuda":  # torch has no synchronised BatchNorm for the CPU
        return model
    from timm.layers import convert_sync_batchnorm

    return convert_sync_batchnorm(model)


def wrap(model: nn.Module, strategy: str, device: torch.device) -> nn.Module:
    """The module to train through."""
    if not has_process_group():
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


def accumulating(model: nn.Module, more_to_come: bool) -> AbstractContextManager[None]:
    """DDP need only average the gradients after an update's last batch."""
    return model.no_sync() if more_to_come and isinstance(model, DistributedDataParallel) else nullcontext()


def broadcast_buffers(model: nn.Module) -> None:
    """Take the first rank's running statistics, so that all ranks validate the model that is saved."""
    if not has_process_group():
        return
    for buffer in model.buffers():
        if buffer.is_floating_point():
            values = buffer.contiguous()
            dist.broadcast(values, 0)
            buffer.copy_(values)
