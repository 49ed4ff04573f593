"""This process's place among the ranks of a job, as its launcher tells it. Importing this loads no torch."""

import os
import re

HANDED_DOWN_JOB = "HYDRA_OPTIM_JOB"  # the variable in which the first rank gives its job to the ranks that it starts
_FROM_SLURM = "HYDRA_OPTIM_SLURM_TASK"
_PORTS = range(15_000, 29_983)  # below those that the system hands out; a prime count spreads the jobs over all


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def local_rank() -> int:
    """The rank among those on this machine."""
    return int(os.environ.get("LOCAL_RANK", 0))


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def is_launched_as_rank() -> bool:
    """Whether a launcher such as `torchrun` started this process, even as a job's only rank."""
    return "TORCHELASTIC_RUN_ID" in os.environ or ("RANK" in os.environ and world_size() > 1)


def is_started_by_first_rank() -> bool:
    """Whether a job's first rank started this process from inside the job, as Lightning does for DDP."""
    return HANDED_DOWN_JOB in os.environ and "RANK" not in os.environ and local_rank() != 0


def is_slurm_task() -> bool:
    """Whether this process is a rank only because `srun` started several tasks."""
    return _FROM_SLURM in os.environ


def adopt_slurm_tasks() -> None:
    """Under `srun` with several tasks, set the variables that `torchrun` would, so that the tasks are ranks."""
    slurm = os.environ
    # Only a job step has SLURM_STEP_NUM_TASKS: a batch script's own commands run once. So does a `--pty` shell's.
    tasks = int(slurm.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks == 1 or "SLURM_PTY_PORT" in slurm or "RANK" in slurm or "LOCAL_RANK" in slurm:
        return
    os.environ.update(RANK=slurm["SLURM_PROCID"], LOCAL_RANK=slurm["SLURM_LOCALID"], WORLD_SIZE=str(tasks))
    os.environ[_FROM_SLURM] = "1"
    has_one_node = slurm.get("SLURM_STEP_NUM_NODES") == "1"
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1" if has_one_node else _first_host(slurm["SLURM_STEP_NODELIST"]))
    step = int(slurm["SLURM_JOB_ID"]) * 100 + int(slurm["SLURM_STEP_ID"])  # steps that share a node need their own port
    os.environ.setdefault("MASTER_PORT", str(_PORTS[step % len(_PORTS)]))


def _first_host(nodes: str) -> str:
    """The first of a list as Slurm writes it: `gpu[03-05,9],cpu1` begins with `gpu03`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).partition(",")[0]
