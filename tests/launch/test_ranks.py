"""Ranks as `srun` and Lightning start them, and jobs that fail in a sweep."""

import functools
import gc
import os
import tempfile
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch

from hydra_optim import environment
from hydra_optim.runs import task
from tests.commands import free_port, python, result, start
from tests.launch import support
from tests.launch.support import as_app, conf_with, launch

STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}


def as_slurm_task(number, port, temporary):
    os.environ.update(STEP, SLURM_PROCID=str(number), SLURM_LOCALID=str(number), MASTER_PORT=str(port))
    tempfile.tempdir = str(temporary)
    task._SECONDS_FOR_ALL_TO_FAIL = 5


def run_app(function, conf):
    as_app(function, conf)()


def srun(folder, *arguments, function=support.train, conf=support.CONF):
    """Two tasks on this machine. Gives their statuses, and what they printed."""
    port = free_port()
    temporary = folder / "job[4] ~{x},y=z"  # none of these may reach Hydra's parser unquoted
    temporary.mkdir()
    program = functools.partial(run_app, function, conf)
    logs = [folder / f"task{number}" for number in range(2)]
    prepare = [functools.partial(as_slurm_task, number, port, temporary) for number in range(2)]
    tasks = [start(arguments, log, before, program) for log, before in zip(logs, prepare, strict=True)]
    for process in tasks:
        process.join(100)
        process.kill()
    return [process.exitcode for process in tasks], "".join(log.read_text() for log in logs)


def test_sruns_tasks_are_the_ranks_of_one_run(tmp_path):
    statuses, said = srun(tmp_path, f"hydra.run.dir={tmp_path}/run")
    assert statuses == [0, 0] and said.count("Finished") == 1, said
    assert result(tmp_path / "run")["status"] == "finished"


def test_tasks_with_different_configs_are_refused(tmp_path):
    conf = conf_with(tmp_path, "fold: ${oc.env:SLURM_PROCID}\n")
    statuses, said = srun(tmp_path, f"hydra.run.dir={tmp_path}/run", conf=conf)
    assert statuses == [1, 1] and "differ in fold" in said


def failing(cfg, run):
    """The first job fails on both ranks, and the third on the second rank alone."""
    if cfg.seed == 0 or (cfg.seed == 2 and environment.rank() == 1):
        raise OSError("no such sample")
    support.train(cfg, run)


@pytest.mark.zoo
def test_a_sweep_goes_on_after_all_ranks_fail_and_ends_when_one_does(tmp_path):
    statuses, said = srun(tmp_path, "-m", "seed=0,1,2,3", f"hydra.sweep.dir={tmp_path}/sweep", function=failing)
    assert statuses == [1, 1] and "failed on rank 1 alone: OSError: no such sample" in said, said
    ended = {folder.name: result(folder)["status"] for folder in (tmp_path / "sweep").glob("seed=*")}
    assert ended == {"seed=0": "failed", "seed=1": "finished", "seed=2": "failed"}


@pytest.mark.parametrize(
    ("variables", "address"),
    [
        ({"SLURM_STEP_NODELIST": "gpu[03-05,9],cpu1"}, "gpu03"),
        ({"SLURM_STEP_NODELIST": "a1,b[2-3]"}, "a1"),
        ({"SLURM_STEP_NODELIST": "r[1,2]n[07-08].x"}, "r1n07.x"),
        ({"SLURM_STEP_NUM_TASKS": "1"}, None),
        ({"SLURM_PTY_PORT": "1"}, None),
        ({"RANK": "0"}, None),
    ],
)
def test_which_steps_are_ranks_and_where_they_meet(variables, address):
    step = {**STEP, "SLURM_STEP_NUM_NODES": "2", "SLURM_PROCID": "1", "SLURM_LOCALID": "0", **variables}
    with mock.patch.dict(os.environ, step, clear=True):
        environment.adopt_slurm_tasks()
        assert os.environ.get("MASTER_ADDR") == address
        assert (environment.rank(), environment.world_size()) == ((1, 2) if address else (0, 1))


def test_a_rank_that_the_job_starts_runs_that_job_with_its_seed(tmp_path):
    seen, inherited = [], []

    def function(cfg):
        seen.append((cfg.optimizer.lr, cfg.folder, float(torch.rand(()))))
        inherited.append({**os.environ, "LOCAL_RANK": "1"})
        return 0.5

    keys = {"function": function, "conf": conf_with(tmp_path, "folder: ${hydra:runtime.output_dir}\n")}
    words = ["-m", "optimizer.lr=0.1,0.2", "seed=5", f"hydra.sweep.dir={tmp_path}/sweep"]
    launch(*words, **keys)
    with mock.patch.dict(os.environ, inherited[1]):
        launch(*words, **keys)
    assert len(seen) == 3 and seen[2] == seen[1] and seen[1][0] == 0.2


@pytest.mark.zoo
def test_lightnings_own_ranks_train_the_same_jobs_in_a_relaunched_sweep(tmp_path):
    script = Path(__file__).with_name("lightning_ranks.py")
    python(script, "-m", "optimizer.lr=0.1", "seed=3", "hydra.sweep.dir=sweep", cwd=tmp_path)
    python(script, "-m", "optimizer.lr=0.1,0.2,0.3", "seed=3", "hydra.sweep.dir=sweep", cwd=tmp_path)
    first, second = ((tmp_path / f"rank{rank}").read_text().splitlines() for rank in range(2))
    assert first == second and [line.split()[0] for line in first] == ["0.1", "0.2", "0.3"]


def test_every_job_starts_with_the_last_ones_model_freed(tmp_path):
    models, alive = [], []

    def function(cfg, run):
        alive.append(sum(model() is not None for model in models))
        model = torch.nn.Linear(2, 1)
        model.built = run.build(model, total_steps=2)
        models.append(weakref.ref(model))
        if cfg.seed == 0:
            return model.no_such_attribute
        run.log(val_loss=float("nan") if cfg.seed == 1 else 0.5)

    gc.disable()
    try:
        launch("-m", "seed=0,1,2,3", f"hydra.sweep.dir={tmp_path}", function=function, status=1)
    finally:
        gc.enable()
    assert alive == [0, 0, 0, 0]
