"""The real DeepSpeed on the CPU. Importing it changes torch, so its checks run in processes of their own."""

import subprocess
import sys

import pytest

from tests.commands import environment

pytestmark = pytest.mark.zoo


def run_on_ranks(module, size, folder):
    variables = {**environment(), "DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    variables.pop("ACCELERATE_USE_CPU", None)  # which would switch DeepSpeed off
    variables.update(WORLD_SIZE=str(size), CUDA_VISIBLE_DEVICES="", TRITON_CACHE_DIR=str(folder))
    logs, ranks = [folder / f"rank-{rank}.log" for rank in range(size)], []
    try:
        for rank, path in enumerate(logs):
            with path.open("w") as log:
                command = [sys.executable, "-m", f"tests.frameworks.{module}", str(folder), str(rank), str(size)]
                own = {**variables, "RANK": str(rank), "LOCAL_RANK": str(rank)}
                ranks.append(subprocess.Popen(command, env=own, stdout=log, stderr=log))
        for process, path in zip(ranks, logs, strict=True):
            assert process.wait(timeout=550) == 0, path.read_text()[-5000:]
            assert "passed check_" in path.read_text()
    finally:
        for process in ranks:
            process.kill()


def test_the_engine_on_two_ranks(tmp_path):
    run_on_ranks("zero_engine", 2, tmp_path)


def test_both_trainers(tmp_path):
    run_on_ranks("zero_trainers", 1, tmp_path)
