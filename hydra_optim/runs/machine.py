"""This job's share of the machine, where parallel jobs or ranks divide it."""

import itertools
import os
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from hydra_optim import environment
from hydra_optim.runs.job import Job


def take_share(job: Job, stack: ExitStack) -> torch.device:
    """Set torch's threads and current GPU until `stack` closes, and give the job's device."""
    cores = _count_cores()
    parallel_jobs = job.parallel if job.parallel > 0 else max(1, cores + 1 + job.parallel)  # -1 is all cores
    processes = parallel_jobs * environment.local_world_size()
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    if processes > 1:
        torch.set_num_threads(max(1, cores // processes))

    if not torch.cuda.is_available():
        return torch.device("cpu")
    slot = environment.local_rank()
    if parallel_jobs > 1 and job.sweep is not None:
        slot = _take_slot(job.sweep / ".slots", stack)
    device = torch.device("cuda", slot % torch.cuda.device_count())
    if processes > 1 or environment.is_launched_as_rank():
        torch.cuda.set_device(device)
    return device


def _count_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _take_slot(folder: Path, stack: ExitStack) -> int:
    """The lowest number that no running job of this sweep holds. A killed job's lock goes with it."""
    folder.mkdir(exist_ok=True)
    for slot in itertools.count():
        with suppress(Timeout):
            stack.enter_context(FileLock(folder / str(slot), timeout=0))
            break
    return slot
