"""The trainer's device, and sums over its ranks."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from hydra_optim.errors import ConfigError


@dataclass
class Ranks:
    """The processes that train one model, over the default process group. With one process, nothing is sent."""

    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls) -> "Ranks":
        if "TORCHELASTIC_RUN_ID" not in os.environ and int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls()
        if not dist.is_initialized():  # it stays up for all the jobs of a sweep
            dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        return cls(dist.get_rank(), dist.get_world_size())

    @property
    def first(self) -> bool:
        return self.rank == 0

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """The sum over all ranks, in place. This doesn't wait for a GPU."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def on_first(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` on the first rank. Every rank gets its result, or its error."""
        if self.size == 1:
            return function(*args)
        outcome: list[Any] = [None, None]
        if self.first:
            try:
                outcome[0] = function(*args)
            except Exception as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, device=torch.device("cpu"))
        result, failure = outcome
        if failure is not None:
            raise failure
        return result


def destroy_process_group() -> None:
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()


def choose_device(name: str, job_device: torch.device, ranks: Ranks) -> torch.device:
    """`name` is `train.device`. `job_device` is `run.device`: this job's GPU, or the CPU."""
    name = name.strip().lower()
    if name == "cpu" or (name == "auto" and job_device.type == "cpu"):
        return torch.device("cpu")
    if name == "mps":
        if not torch.backends.mps.is_available() or ranks.size > 1:
            raise ConfigError("train.device=mps needs an Apple GPU, and one process. Set train.device=cpu.")
        return torch.device("mps")

    kind, _, index = name.partition(":")
    if kind not in ("auto", "cuda") or (index and not index.isdecimal()):
        raise ConfigError(f"train.device={name} is unknown. Choose from auto, cpu, cuda, cuda:N and mps.")
    count = torch.cuda.device_count() if job_device.type == "cuda" else 0
    if int(index or 0) >= count:
        raise ConfigError(f"train.device={name}, but torch sees {count} CUDA devices. Set train.device=cpu.")
    ranks_share_a_gpu = bool(index) or int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > count
    if ranks.size > 1 and ranks_share_a_gpu:
        raise ConfigError(f"train.device={name} leaves ranks sharing a GPU. Start one rank a GPU, with cuda.")
    device = torch.device("cuda", int(index)) if index else job_device
    torch.cuda.set_device(device)
    return device
