"""A half-finished halving sweep of commit 39c92b5. Its app.py says how it was made."""

import json
import runpy
import shutil

import pytest
import yaml
from hydra.utils import get_object

from hydra_optim.sweeps.folder import job_folders
from hydra_optim.sweeps.halving import HalvingSweeper
from hydra_optim.sweeps.ranking import Sweep
from hydra_optim.sweeps.setup import register_sweeper
from tests.commands import ROOT, call, result
from tests.runs import apps
from tests.sweeps.support import with_checkpoints

STORED = ROOT / "tests/stored/39c92b5/sweeps"
HALVING = "hydra/sweeper=halving", "hydra.sweeper.rungs=[0.25,0.5]", "hydra.sweeper.keep=0.5"
WINNER = "optimizer=adamw,optimizer.lr=0.2"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED / "sweep", tmp_path / "sweep")


def test_it_is_reported(stored):
    said = call("report", stored).out
    assert f"{WINNER},seed=1: killed" in said and "Halving hasn't finished" in said and "tags" not in said
    assert len(Sweep.read(stored).rankings[0].settings) == 4


def test_it_goes_on_to_the_releases_winner(stored):
    shutil.copytree(stored / f"{WINNER},seed=0", stored / "backup")
    swept = "epochs=8", "optimizer=sgd,adamw", "optimizer.lr=1e-2,0.2", "seed=0,1", "--keep-checkpoints=1"
    train = runpy.run_path(str(STORED / "app.py"))["train"]
    said = apps.sweep(stored, *HALVING, *swept, function=train, conf=STORED / "conf", ignore=[]).out
    assert "Best: optimizer=adamw optimizer.lr=0.2, with val_loss 0.0438" in said and "Warning" not in said
    expected = json.loads((STORED / "ends.json").read_text())
    assert [job.name for job in job_folders(stored)] == list(expected)
    for name, (status, epochs, loss) in expected.items():
        found = result(stored / name)
        assert (found["status"], found["epochs"], found["val_loss"]) == (status, epochs, pytest.approx(loss, rel=1e-4))
    assert with_checkpoints(stored) == {f"{WINNER},seed=0", f"{WINNER},seed=1", "backup"}


def test_jobs_with_names_of_the_apps_own_are_ranked_but_nothing_is_deleted_on_a_guess(stored):
    for number, job in enumerate(job_folders(stored)):
        path = job.rename(stored / f"job_{number}") / "result.json"
        path.write_text(path.read_text().replace('"stopped"', '"finished"'))
    shutil.copytree(STORED / "sweep", stored / "inner")
    sweep = Sweep.read(stored)
    sweep.keep_best_checkpoints(0, ())
    assert len(sweep.jobs) == 8 and len(with_checkpoints(stored)) == 16


@pytest.mark.zoo
def test_a_search_on_hydras_plugin_is_ranked_with_the_trials_that_are_added(tmp_path):
    origin = STORED.with_name("search")
    stored = shutil.copytree(origin / "sweep", tmp_path / "sweep")
    assert "Best: grouping.layer_decay=0.8014 optimizer.lr=0.00123," in call("report", stored).out
    words, app = ("hydra/sweeper=search", "hydra.sweeper.n_trials=1"), {"metric": "loss", "seed": None, "ignore": []}
    apps.sweep(stored, *words, function=lambda cfg: cfg.optimizer.lr, conf=origin / "conf", **app)
    (ranking,) = Sweep.read(stored).rankings
    assert len(ranking.ranked) == 3 and ranking.keys == ["grouping.layer_decay", "optimizer.lr"]


def test_its_targets_resolve():
    register_sweeper(HalvingSweeper)
    hydra = yaml.safe_load((STORED / "sweep/multirun.yaml").read_text())["hydra"]
    assert get_object(hydra["sweeper"]["_target_"]).__name__ == "HalvingSweeper"
    assert get_object(hydra["callbacks"]["hydra_optim"]["_target_"]).__name__ == "Setup"
