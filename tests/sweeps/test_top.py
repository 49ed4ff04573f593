"""`--top N`, from the command line."""

import json
import shlex
import shutil

import pytest

from hydra_optim import load_sweep
from tests.commands import ROOT, call, contents
from tests.runs import apps
from tests.sweeps.support import CONF, Kill, ends, scripted, sweep

LOSSES = {"lucky": [0.1, 0.9, 0.9], "good": [0.2, 0.2, 0.2], "fair": [0.3, 0.3, 0.3], "poor": [0.9, 0.9, 0.9]}
GRID = "x=poor,lucky,fair,good"


class App:
    """Notes each job that it runs. Those in `broken` fail, once."""

    def __init__(self, *broken):
        self.calls, self.broken = [], set(broken)

    def function(self, cfg):
        self.calls.append((cfg.x, cfg.seed))
        if self.calls[-1] in self.broken:
            self.broken.remove(self.calls[-1])
            raise MemoryError
        return LOSSES[cfg.x][cfg.seed]

    def launch(self, folder, *words, **keys):
        self.calls.clear()
        return sweep(folder, *words, function=self.function, **keys)


def test_the_leaders_get_more_seeds_and_nothing_runs_twice(tmp_path):
    app = App(("good", 2))
    assert "Launch with --top 3 seed=0,1,2" in app.launch(tmp_path, GRID, "hydra.sweep.subdir=first/${x}").out
    app.launch(tmp_path, "--top", "2", "seed=0,1,2", status=1)
    assert app.calls == [("lucky", 1), ("lucky", 2), ("good", 1), ("good", 2)]
    # Both have now fallen behind `fair`, but the same command finishes what it began.
    assert "Best: x=good, with val_loss 0.2000" in app.launch(tmp_path, "--top", "2", "seed=0,1,2", "workers=2").out
    assert app.calls == [("good", 2)]
    app.launch(tmp_path, "--top=2", "seed=0,1,2")
    assert app.calls == [("fair", 1), ("fair", 2)] and len(load_sweep(tmp_path).jobs) == 10


def test_a_killed_top_keeps_the_leader_and_names_the_command_that_settles_it(tmp_path):
    folder, saved, kills = tmp_path / "sweep", tmp_path / "experiment/best.yaml", [Kill]

    def function(cfg):
        if cfg.seed and kills:
            raise kills.pop()
        return LOSSES[cfg.x][cfg.seed]

    sweep(folder, "x=good,poor", function=function)
    with pytest.raises(Kill):
        sweep(folder, "--top", "2", "seed=0,1", function=function)
    said = call("report", folder).out
    command = f"python app.py -m --top 2 seed=0,1 hydra.sweep.dir={folder}"
    assert "Best: x=good" in said and command in said
    refused = call("report", folder, "--save-best", saved)
    assert refused.status == 1 and command in refused.err and not saved.exists()
    assert "settled" not in apps.launch(function, *shlex.split(command)[2:], conf=CONF).out
    assert call("report", folder, "--save-best", saved).status == 0 and "x: good" in saved.read_text()


@pytest.mark.zoo
def test_a_given_value_replaces_the_leaders_own(tmp_path):
    app = App()
    app.launch(tmp_path, "x=good,fair,poor", "+extra=1,2", "epochs=3", "seed=1")
    apps.launch(app.function, "--top", "2", "extra=7", "epochs=9", f"hydra.sweep.dir={tmp_path}", conf=CONF)  # no -m
    new = [(job["x"], job["extra"], job["seed"]) for job in load_sweep(tmp_path).jobs if job["epochs"] == 9]
    assert new == [("fair", 7, 1), ("good", 7, 1)]


@pytest.mark.zoo
def test_after_halving_the_stopped_settings_go_on(tmp_path):
    function = scripted(lambda cfg, epoch: LOSSES[cfg.x][cfg.seed])
    halving = "hydra/sweeper=halving", "hydra.sweeper.rungs=[0.5]"
    sweep(tmp_path, *halving, "x=poor,fair,good", function=function)
    sweep(tmp_path, *halving, "--top", "2", "seed=0,1", function=function)
    finished = dict.fromkeys(["x=fair", "x=good", "seed=1,x=fair", "seed=1,x=good"], ("finished", 2))
    assert ends(tmp_path) == {**finished, "x=poor": ("stopped", 1)}


@pytest.mark.zoo
def test_after_a_search_the_verdict_and_the_leaders_are_one_job_each(tmp_path):
    """With this seed, the search draws 64 and 128, and never 32."""
    function = scripted(lambda cfg, epoch: cfg.x + cfg.train.seed)
    search = "hydra/sweeper=search", "~hydra.sweeper.params", "hydra.sweeper.n_trials=2", "hydra.sweeper.rungs=[0.5]"
    said = sweep(tmp_path, *search, "hydra.sweeper.sampler.seed=0", "x=choice(32,64,128)", function=function).out
    assert {job["x"] for job in load_sweep(tmp_path).jobs} == {64, 128}
    assert "Best: x=64" in said and "edge of" not in said and "To repeat it:\n  python app.py x=64\n" in said
    sweep(tmp_path, *search, "--top", "2", "seed=0,1", function=function)
    ranking = [(row["x"], row["val_loss"], row["seeds"]) for row in load_sweep(tmp_path).ranking]
    assert ranking == [(64, 64.5, 2), (128, 128.5, 2)] and len(ends(tmp_path)) == 4


@pytest.mark.zoo
def test_the_sweeps_config_files_are_found_again_and_an_edit_is_refused(tmp_path):
    app, conf, folder = App(), tmp_path / "mine", tmp_path / "sweep"
    conf.mkdir()
    (conf / "other.yaml").write_text("defaults: [config, _self_]\nepochs: 7\n")
    app.launch(folder, f"--config-dir={conf}", "--config-name=other", "x=good,fair")
    app.launch(folder, "--top", "1", "seed=1")
    (conf / "other.yaml").write_text("defaults: [config, _self_]\nepochs: 8\n")
    assert "has changed since x=good ran, in epochs" in app.launch(folder, "--top", "1", "seed=2", status=1).err
    app.launch(folder, "--top", "1", "seed=2", "epochs=7")
    assert [(row["x"], row["seeds"]) for row in load_sweep(folder).ranking] == [("good", 3), ("fair", 1)]


@pytest.mark.zoo
def test_bad_input_runs_nothing_and_changes_nothing(tmp_path):
    app, folder = App(), tmp_path / "sweep"
    app.launch(folder, "x=good,fair")
    App(("good", 0)).launch(tmp_path / "failed", "x=good", status=1)
    (tmp_path / "empty").mkdir()
    before = contents(tmp_path)
    cases = [
        (tmp_path / "empty", [], {}, "no sweep has run in"),
        (tmp_path / "mistyped", [], {}, "no sweep has run in"),
        (tmp_path / "failed", [], {}, "has a result yet"),
        (folder, ["x=good,fair"], {}, "--top takes x from the best settings"),
        (folder, [], {"mode": "max"}, "ranked by the lowest val_loss, and this app by the highest"),
        (folder, ["epochs=interval(1,9)"], {}, "--top doesn't search"),
        (folder / "x=good", [], {}, "quote it twice"),
        (folder, ["sede=0,1"], {}, "sede"),
    ]
    for where, words, keys, message in cases:
        assert message in app.launch(where, "--top", "2", *words, status=1, **keys).err and not app.calls
    assert "Add hydra.sweep.dir=FOLDER" in apps.launch(app.function, "-m", "--top", "2", conf=CONF, status=1).err
    assert "not a whole number of at least 1" in app.launch(folder, "--top", "seed=0,1", status=2).err
    assert "not a whole number of at least 1" in app.launch(folder, "--top", "0", status=2).err
    assert contents(tmp_path) == before and not (tmp_path / "mistyped").exists()


@pytest.mark.zoo
def test_a_sweep_of_the_first_release(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/version_1", tmp_path / "sweep")
    before = json.loads((folder / "optimizer.lr=0.01/result.json").read_text())
    outcome = call("train", "-m", "--top", "1", "train.seed=0,1", f"hydra.sweep.dir={folder}")
    assert outcome.status == 0, outcome.err
    jobs = [job for job in load_sweep(folder).jobs if job["optimizer.lr"] == 0.01]
    assert [job["train.seed"] for job in jobs] == [0, 1] and jobs[0]["val_loss"] == before["val_loss"]
