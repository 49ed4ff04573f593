"""This job's share of the hardware: its device, its threads, and the other ranks."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from filelock import FileLock, Timeout

from hydra_optim.errors import ConfigError
from hydra_optim.train.job import Job
from hydra_optim.train.options import Train


@dataclass
class Ranks:
    """The processes of one job. Their collectives do nothing in a job of one."""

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

    def total(self, *numbers: float) -> list[float]:
        if self.size == 1:
            return list(numbers)
        values = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(values)
        return values.tolist()

    def on_first(self, function: Any, *args: Any) -> Any:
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
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]


def leave() -> None:
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def share(train: Train, job: Job, ranks: Ranks) -> Iterator[torch.device]:
    """Take this job's device and threads, and give them back for the next job of a sweep."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    parallel = job.parallel if job.parallel > 0 else max(1, cores + 1 + job.parallel)
    sharers = parallel * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    before = torch.get_num_threads()
    with ExitStack() as stack:
        slot = int(os.environ.get("LOCAL_RANK", 0)) if dist.is_initialized() else 0
        if parallel > 1 and job.sweep is not None:
            slot = take_slot(job.sweep / ".slots", stack)
        device = choose_device(train.device, slot, ranks)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        torch.set_num_threads(train.threads or (before if sharers == 1 else max(1, cores // sharers)))
        stack.callback(torch.set_num_threads, before)
        yield device


def take_slot(folder: Path, stack: ExitStack) -> int:
    """The lowest number that no running job of this sweep holds. A killed job's lock goes with it."""
    folder.mkdir(exist_ok=True)
    slot = 0
    while True:
        with suppress(Timeout):
            stack.enter_context(FileLock(folder / str(slot), timeout=0))
            return slot
        slot += 1


def choose_device(name: str, slot: int, ranks: Ranks) -> torch.device:
    name, count = name.strip().lower(), torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if kind not in ("auto", "cuda") or (index and not index.isdecimal()):
        raise ConfigError(f"train.device={name} is unknown. Choose from auto, cpu, cuda and cuda:N.")
    if int(index or 0) >= count:
        raise ConfigError(f"train.device={name}, but torch sees {count} CUDA devices. Set train.device=cpu.")
    if ranks.size > 1 and (index or slot >= count):
        raise ConfigError(f"train.device={name} leaves ranks sharing a GPU. Start one rank a GPU, with cuda.")
    return torch.device("cuda", int(index) if index else slot % count)
