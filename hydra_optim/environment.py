"""This process's place among the ranks of a job, as its launcher tells it. Importing this loads no torch."""

import os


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
