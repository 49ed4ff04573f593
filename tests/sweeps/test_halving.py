import functools
import math
import signal

import pytest

from tests.commands import die_at, python, start
from tests.runs import apps
from tests.runs.apps import assert_same_run, once, scripted, sweep
from tests.sweeps.support import ends

HALVING = "hydra/sweeper=halving", "hydra.sweeper.rungs=[0.25,0.5]", "hydra.sweeper.keep=0.5"
GRID = *HALVING, "optimizer.lr=1e-4,1e-3,1e-2,3e-2"


EXPECTED = {
    "optimizer.lr=0.0001": ("stopped", 1),
    "optimizer.lr=0.001": ("stopped", 1),
    "optimizer.lr=0.01": ("stopped", 2),
    "optimizer.lr=0.03": ("finished", 4),
}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    once(folder := tmp_path_factory.mktemp("alone"), "optimizer.lr=3e-2")
    return folder


def test_the_survivor_ends_where_it_would_alone_and_a_plain_sweep_finishes_the_rest(alone, tmp_path):
    said = sweep(tmp_path, *GRID).out
    assert ends(tmp_path) == EXPECTED and "Best: optimizer.lr=0.03" in said and "50%" in said.split("Best:")[1]
    assert_same_run(tmp_path / "optimizer.lr=0.03", alone)
    sweep(tmp_path, *GRID, function=lambda cfg, run: 1 / 0)  # nothing is left to run
    sweep(tmp_path, GRID[-1])
    assert set(ends(tmp_path).values()) == {("finished", 4)}


def test_it_goes_on_after_a_kill_between_two_rungs(alone, tmp_path):
    kill = functools.partial(die_at, "replace", 58)
    process = start(["-m", *GRID, f"hydra.sweep.dir={tmp_path}/sweep"], tmp_path / "log", kill, apps.main)
    process.join()
    assert process.exitcode == -signal.SIGKILL, (tmp_path / "log").read_text()
    sweep(tmp_path / "sweep", *GRID)
    assert ends(tmp_path / "sweep") == EXPECTED
    assert_same_run(tmp_path / "sweep" / "optimizer.lr=0.03", alone)


def test_seeds_are_judged_together_and_a_diverged_job_only_loses(tmp_path):
    losses = {"lucky": [0.0, 1.0], "steady": [0.4, 0.4], "broken": [0.0, math.nan]}
    function = scripted(lambda cfg, epoch: losses[cfg.data.name][cfg.seed])
    swept = "data.name=lucky,steady,broken", "seed=0,1", "--keep-checkpoints=2"
    outcome = sweep(tmp_path, *HALVING, *swept, function=function, status=1)
    assert "Best: data.name=steady" in outcome.out and "diverged" in outcome.err
    statuses = {name: status for name, (status, _) in ends(tmp_path).items()}
    assert [statuses[f"data.name={name},seed=1"] for name in losses] == ["stopped", "finished", "diverged"]
    assert not list(tmp_path.glob("*lucky*/*.pt")) and len(list(tmp_path.glob("*steady*/last.pt"))) == 2


def own_length(cfg, run):
    problem = apps.Problem(cfg, run)
    for _ in run.epochs(4 + cfg.workers):
        run.log(val_loss=problem.loss())


def judged_at_the_end(cfg, run):
    problem = apps.Problem(cfg, run)
    list(run.epochs(cfg.epochs))
    return problem.loss()


@pytest.mark.parametrize(
    ("function", "overrides", "words"),
    [
        (apps.regression, "epochs=1 optimizer.lr=1,2", "is over at the first rung"),
        (apps.regression, "epochs=4,8", "different lengths (4, 8)"),
        (own_length, "workers=0,4", "different lengths (4, 8)"),
        (lambda cfg: 0.5, "optimizer.lr=1,2", "main takes no `run`"),
        (lambda cfg, run: 0.5, "optimizer.lr=1,2", "doesn't loop with run.epochs"),
        (judged_at_the_end, "optimizer.lr=1,2", "isn't logged before the run's end"),
        (apps.regression, "hydra.sweeper.rungs=[0.5,0.2] optimizer.lr=1,2", "rising shares"),
    ],
)
def test_what_cannot_be_halved(function, overrides, words, tmp_path):
    said = sweep(tmp_path, "hydra/sweeper=halving", *overrides.split(), function=function, status=1).err
    assert words in said and "Traceback" not in said
    assert not (tmp_path / "optimizer.lr=2" / "result.json").exists()


def test_under_submitit(alone, tmp_path):
    """tests/train/test_launchers.py has the parallel launcher."""
    swept = "hydra/sweeper=halving", "hydra.sweeper.rungs=[0.25]", "optimizer.lr=1e-4,3e-2", "hydra.sweep.dir=sweep"
    python(apps.__file__, "-m", "hydra/launcher=submitit_local", *swept, cwd=tmp_path)
    assert ends(tmp_path / "sweep") == {name: EXPECTED[name] for name in ("optimizer.lr=0.0001", "optimizer.lr=0.03")}
    assert_same_run(tmp_path / "sweep" / "optimizer.lr=0.03", alone)
