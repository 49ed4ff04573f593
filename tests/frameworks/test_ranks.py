"""`run.fit` on two CPU ranks, as each launcher starts them, against one process."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.commands import call_function, environment, free_port, result
from tests.frameworks import ranks

pytestmark = [pytest.mark.zoo, pytest.mark.filterwarnings("ignore::UserWarning:(lightning|torch)")]

SETTINGS = ["epochs=6", "clip=global_norm", "clip.max_norm=0.1", "optimizer.ema_decay=0.5", "grouping.unfreeze_every=1"]
HALVING = ["-m", "hydra/sweeper=halving", "hydra.sweeper.rungs=[0.33]", "optimizer.lr=1e-4,0.02"]


def start(launcher, words, **variables):
    """Gives the statuses of the processes that it started, and what they printed."""
    port, script = str(free_port()), [ranks.__file__, *words]
    variables = {**environment(), "CUDA_VISIBLE_DEVICES": "", "MASTER_ADDR": "127.0.0.1", **variables}
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    accelerate = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2", f"--main_process_port={port}"]
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"}
    step |= {"SLURM_STEP_NUM_NODES": "1", "SLURM_NODEID": "0", "SLURM_JOB_NAME": "test", "MASTER_PORT": port}
    step["SLURM_NTASKS_PER_NODE"] = "2"
    commands = {
        "python": [(script, {})],
        "torchrun": [([*torchrun, *script], {})],
        "accelerate": [([*accelerate, *script], {})],
        "srun": [(script, {**step, "SLURM_PROCID": task, "SLURM_LOCALID": task}) for task in "01"],
    }[launcher]
    with Path("log").open("w") as log:
        run = functools.partial(subprocess.Popen, stdout=log, stderr=log, start_new_session=True)
        processes = [run([sys.executable, *command], env={**variables, **more}) for command, more in commands]
        try:
            return [process.wait(400) for process in processes], Path("log").read_text()
        finally:
            for process in processes:
                if process.poll() is None:
                    os.killpg(process.pid, 9)


@pytest.mark.parametrize(
    ("framework", "launcher", "strategy"),
    [
        ("lightning", "python", "ddp"),
        ("lightning", "srun", "fsdp2"),
        ("trainer", "accelerate", "ddp"),
        ("trainer", "torchrun", "fsdp2"),
    ],
)
def test_a_halving_sweep_that_is_stopped_and_launched_again_equals_one_process(framework, launcher, strategy):
    words = [*SETTINGS, f"+framework={framework}"]
    alone = call_function(ranks.main, "ranks.py", *words, "+strategy=auto", "hydra.run.dir=alone")
    assert alone.status == 0, alone.err

    sweep = [*HALVING, *words, f"+strategy={strategy}", "hydra.sweep.dir=sweep"]
    winner = Path("sweep/optimizer.lr=0.02")
    statuses, said = start(launcher, sweep, STOP_AT="3")
    assert all(statuses) and (result(winner)["status"], result(winner)["updates"]) == ("interrupted", 4), said
    statuses, said = start(launcher, sweep)
    assert not any(statuses) and "Best: optimizer.lr=0.02" in said, said

    assert result(Path("sweep/optimizer.lr=0.0001"))["updates"] == 2
    assert result(winner)["eval_loss"] == pytest.approx(result(Path("alone"))["eval_loss"], rel=1e-4)
    for rank in range(2):
        weights = torch.load(winner / f"rank{rank}.weights")
        torch.testing.assert_close(weights, torch.load("alone/rank0.weights"), rtol=1e-3, atol=1e-5)
