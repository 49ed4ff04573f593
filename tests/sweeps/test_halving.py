"""Halving from the command line. test_race.py has its choices."""

import functools
import math
import signal

import pytest
import torch

from tests.commands import die_at, python, result, start, torchrun
from tests.runs import apps
from tests.runs.apps import assert_same_run, once
from tests.sweeps import mortal_app
from tests.sweeps.support import ends, scripted, sweep, with_checkpoints

HALVING = "hydra/sweeper=halving", "hydra.sweeper.rungs=[0.5]"
GRID = *HALVING, "optimizer.lr=1e-4,3e-2"
EXPECTED = {"optimizer.lr=0.0001": ("stopped", 2), "optimizer.lr=0.03": ("finished", 4)}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    once(folder := tmp_path_factory.mktemp("alone"), "optimizer.lr=3e-2")
    return folder


def test_the_survivor_ends_where_it_would_alone_and_a_plain_sweep_finishes_the_rest(alone, tmp_path):
    said = apps.sweep(tmp_path, *GRID).out
    assert ends(tmp_path) == EXPECTED and "Best: optimizer.lr=0.03" in said and "a saving of 25%" in said
    assert_same_run(tmp_path / "optimizer.lr=0.03", alone)
    apps.sweep(tmp_path, "optimizer.lr=1e-4")
    assert set(ends(tmp_path).values()) == {("finished", 4)}


def test_a_job_keeps_its_number_at_every_rung_and_at_every_launch(tmp_path):
    swept = *HALVING, "x=3,1", "seed='${hydra:job.num}'", "hydra.sweep.subdir=job_${hydra:job.num}"
    sweep(tmp_path, *swept, function=scripted(lambda cfg, epoch: cfg.x + cfg.seed / 10))
    assert ends(tmp_path) == {"job_0": ("stopped", 1), "job_1": ("finished", 2)}
    assert result(tmp_path / "job_1")["val_loss"] == 1.1
    sweep(tmp_path, *swept, function=lambda cfg, run: 1 / 0)  # nothing is left to run


def test_the_runner_up_wins_though_its_checkpoints_were_deleted_and_an_unreadable_job_only_loses(tmp_path):
    losses = {"fast": [0.0, math.nan], "slow": [0.5, 0.4], "poor": [0.9, 0.9], "broken": [0.0, 0.0]}
    (tmp_path / "x=broken").mkdir()
    (tmp_path / "x=broken" / "result.json").write_text("{")
    function = scripted(lambda cfg, epoch: losses[cfg.x][epoch])
    outcome = sweep(tmp_path, *HALVING, f"x={','.join(losses)}", "--keep-checkpoints=1", function=function, status=1)
    assert "Best: x=slow" in outcome.out and "x=fast: diverged" in outcome.out and "is not JSON" in outcome.err
    assert with_checkpoints(tmp_path) == {"x=fast", "x=slow"}


def test_a_tie_is_broken_as_in_the_ranking(tmp_path):
    def function(cfg, run):
        run.keep(model=torch.nn.Linear(1, 1))
        for _ in run.epochs(cfg.epochs):
            run.log(val_loss=1.0, size=cfg.x)

    assert "Best: x=1" in sweep(tmp_path, *HALVING, "x=2,1", function=function, tie_break="size").out
    assert ends(tmp_path)["x=2"] == ("stopped", 1)


def judged_at_the_end(cfg, run):
    run.keep(model=torch.nn.Linear(1, 1))
    list(run.epochs(cfg.epochs))
    return 0.5


@pytest.mark.parametrize(
    ("function", "overrides", "words"),
    [
        (scripted(lambda *_: 0.5), "epochs=1 x=1,2", "is over at the first rung"),
        (scripted(lambda *_: 0.5), "epochs=4,8", "different lengths (4, 8)"),
        (lambda cfg: 0.5, "x=1,2", "main takes no `run`"),
        (lambda cfg, run: 0.5, "x=1,2", "doesn't loop with run.epochs"),
        (judged_at_the_end, "x=1,2", "isn't logged before the run's end"),
        (judged_at_the_end, "hydra.sweeper.rungs=[0.5,0.2] x=1,2", "rising shares"),
    ],
)
def test_what_cannot_be_halved(function, overrides, words, tmp_path):
    said = sweep(tmp_path, "hydra/sweeper=halving", *overrides.split(), function=function, status=1).err
    assert words in said and "Traceback" not in said
    assert not (tmp_path / "x=2" / "result.json").exists()


@pytest.mark.zoo
def test_it_goes_on_after_a_kill(alone, tmp_path):
    """tests/upgrades/test_sweeps.py has one that was killed between two rungs."""
    kill = functools.partial(die_at, "replace", 24)
    process = start(["-m", *GRID, f"hydra.sweep.dir={tmp_path}/sweep"], tmp_path / "log", kill, apps.main)
    process.join()
    assert process.exitcode == -signal.SIGKILL, (tmp_path / "log").read_text()
    apps.sweep(tmp_path / "sweep", *GRID)
    assert ends(tmp_path / "sweep") == EXPECTED
    assert_same_run(tmp_path / "sweep" / "optimizer.lr=0.03", alone)


@pytest.mark.zoo
@pytest.mark.parametrize("launcher", ["submitit_local", "parallel"])
def test_a_killed_job_only_loses(launcher, tmp_path):
    swept = *HALVING, f"hydra/launcher={launcher}", "x=0,1,2", "--keep-checkpoints=1", "hydra.sweep.dir=sweep"
    done = python(mortal_app.__file__, "-m", *swept, cwd=tmp_path, status=1)
    assert "Best: x=1" in done.stdout and "killed, and so lost: x=0" in done.stderr
    assert ends(tmp_path / "sweep") == {"x=0": ("running", 0), "x=1": ("finished", 2), "x=2": ("stopped", 1)}
    assert with_checkpoints(tmp_path / "sweep") == {"x=1"}


@pytest.mark.zoo
def test_two_ranks_make_the_same_choices(tmp_path):
    swept = *HALVING, "x=2,1", "--keep-checkpoints=1", "hydra.sweep.dir=sweep"
    assert torchrun(mortal_app.__file__, "-m", *swept, cwd=tmp_path).stdout.count("Best: x=1") == 1
    assert ends(tmp_path / "sweep") == {"x=1": ("finished", 2), "x=2": ("stopped", 1)}
    assert with_checkpoints(tmp_path / "sweep") == {"x=1"}
