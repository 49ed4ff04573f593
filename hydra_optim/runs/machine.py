"""This job's share of the machine, where parallel jobs or ranks divide it."""

import functools
import itertools
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import joblib
import torch
from filelock import BaseFileLock

from hydra_optim import environment, locks
from hydra_optim.runs.job import Job


def take_share(job: Job, stack: ExitStack) -> torch.device:
    """Set torch's threads and current GPU until `stack` closes, and give the job's device."""
    cores = joblib.cpu_count()  # within this process's affinity, and a container's quota
    parallel_jobs = job.parallel if job.parallel > 0 else max(1, cores + 1 + job.parallel)  # -1 is all cores
    processes = parallel_jobs * environment.local_world_size()
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    if processes > 1:
        torch.set_num_threads(max(1, cores // processes))

    if not torch.cuda.is_available():
        return torch.device("cpu")
    slot = environment.local_rank()
    if parallel_jobs > 1 and job.sweep is not None:
        slot, _ = _slot_of_this_process(job.sweep / ".slots" / socket.gethostname())
    device = torch.device("cuda", slot % torch.cuda.device_count())
    if processes > 1 or environment.is_launched_as_rank():
        torch.cuda.set_device(device)
    return device


@functools.cache
def _slot_of_this_process(folder: Path) -> tuple[int, BaseFileLock]:
    """The lowest number that no other worker holds, and its lock.

    A worker keeps it for life, since torch's context and cache stay on every GPU that a process has used.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for slot in itertools.count():
        with suppress(locks.Timeout):
            lock = locks.acquire(folder / str(slot), timeout=0)
            break
    return slot, lock
