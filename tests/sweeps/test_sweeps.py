"""Sweeps of a user's app."""

import shlex
import shutil

import pytest
import yaml

from hydra_optim.sweeps.setup import safe_name
from tests.commands import call, contents, python, result
from tests.runs import apps
from tests.runs.apps import assert_same_run, launch, once, sweep
from tests.sweeps.support import summary


def parabola(cfg):
    return (cfg.optimizer.lr - 0.2) ** 2 + 0.001 * cfg.seed


def test_a_sweep_is_ranked_and_its_command_repeats_the_best_job(tmp_path):
    said = sweep(tmp_path / "sweep", "optimizer.lr=1e-3,5e-2", "seed=0,1").out
    names = [f"optimizer.lr={lr},seed={seed}" for lr in (0.001, 0.05) for seed in (0, 1)]
    assert [row["job"] for row in summary(tmp_path / "sweep")] == names
    mean = sum(result(tmp_path / "sweep" / name)["val_loss"] for name in names[2:]) / 2
    assert f"Best: optimizer.lr=0.05, with val_loss {mean:.4f}" in said
    assert "Best: optimizer.lr=0.05" in call("report", tmp_path / "sweep").out
    command = shlex.split(said.split("To repeat it:\n")[1].splitlines()[0])
    once(tmp_path / "alone", *command[2:])
    assert_same_run(tmp_path / "alone", tmp_path / "sweep" / names[2])


def test_a_second_launch_skips_and_adds_and_tells_an_edited_file_apart(tmp_path):
    conf, folder, calls = shutil.copytree(apps.CONF, tmp_path / "conf"), tmp_path / "sweep", []

    def function(cfg):
        calls.append(cfg.epochs)
        return -parabola(cfg)

    keys = {"function": function, "conf": conf, "mode": "max"}
    sweep(folder, "epochs=1,2", **keys)
    sweep(folder, "epochs=1,2,3", "workers=2", **keys)
    assert calls == [1, 2, 3] and [row["epochs"] for row in summary(folder)] == ["1", "2", "3"]
    (conf / "config.yaml").write_text((conf / "config.yaml").read_text().replace("0.02", "0.2"))
    outcome = sweep(folder, "epochs=3,4", status=1, **keys)
    assert "optimizer.lr 0.02 -> 0.2" in outcome.err
    assert "optimizer.lr=0.2" in outcome.out.split("Best:")[1].splitlines()[0]


def test_jobs_on_other_data_are_never_ranked_together(tmp_path):
    def on(fingerprint):
        def function(cfg, run):
            run.check_data(f"{fingerprint} {cfg.data.name}")
            return parabola(cfg)

        return function

    sweep(tmp_path, "seed=0,1", function=on("two classes"))
    before = contents(tmp_path / "seed=0")
    assert sweep(tmp_path, "seed=0,1", function=on("two classes")).out.count("is finished") == 2
    said = sweep(tmp_path, "seed=0,2", function=on("ten classes"), status=1).out
    assert "these settings on other data" in said and "The data has changed since seed=" in said
    assert contents(tmp_path / "seed=0") == before and result(tmp_path / "seed=2")["status"] == "failed"
    sweep(tmp_path, "seed=0", "data.name=curves", function=on("two classes"))  # here the config says so


def test_an_apps_own_job_names_stand(tmp_path):
    sweep(tmp_path, "seed=0,1", "hydra.sweep.subdir=seed_${seed}", function=parabola)
    assert [row["job"] for row in summary(tmp_path)] == ["seed_0", "seed_1"]


def test_only_the_best_jobs_keep_their_checkpoints(tmp_path):
    sweep(tmp_path, "optimizer.lr=1e-4,5e-2,1e-3", "--keep-checkpoints", "1", "epochs=1")
    assert {path.parent.name for path in tmp_path.glob("*/*.pt")} == {"optimizer.lr=0.05"}
    assert sweep(tmp_path, "optimizer.lr=1e-4,5e-2,1e-3", "epochs=1").out.count("is finished") == 3


SEARCH = "hydra/sweeper=search", "grouping=layer_decay", "hydra.sweeper.n_trials=3"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("mode", "best"), [("min", min), ("max", max)])
def test_optuna_follows_the_apps_mode(mode, best, tmp_path):
    sweep(tmp_path, *SEARCH, function=parabola, mode=mode)
    found = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert found["best_value"] == best(float(row["val_loss"]) for row in summary(tmp_path))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("values", [[1.0, "bad", 2.0], ["bad"] * 3])
def test_failed_optuna_trials_fail_the_command_as_in_a_grid(values, tmp_path):
    returned = iter(values)
    outcome = sweep(tmp_path, *SEARCH, function=lambda cfg: next(returned), status=1)
    assert "must be one number" in outcome.err and "Traceback" not in outcome.err
    assert [row["status"] for row in summary(tmp_path)].count("failed") == values.count("bad")
    assert not list(tmp_path.glob(".failures*"))


def test_help_lists_our_flags_and_groups():
    said = launch(parabola, "--help").out
    assert "--explain" in said and "\ngrouping: " in said and "\nmodel:" not in said


def test_a_sweep_needs_neither_scikit_learn_nor_pillow_nor_the_trainer(tmp_path):
    hidden = "import sys; sys.modules.update(dict.fromkeys(['sklearn', 'PIL', 'rich', 'hydra_optim.train.training']))"
    program = f"{hidden}; from tests.runs.apps import main; main()"
    assert "Best: " in python("-c", program, "-m", "optimizer.lr=0.1,0.2", "epochs=1", cwd=tmp_path).stdout


def test_names_are_kept_where_they_can_be():
    assert safe_name("grouping.layer_decay=0.65,train.seed=0") == "grouping.layer_decay=0.65,train.seed=0"
    assert safe_name("..") != ".." and safe_name("a/b") != safe_name("a_b") != safe_name("a:b")


@pytest.mark.parametrize("order", [1, -1])
def test_the_checkpoints_that_are_kept_are_the_rankings_winners(order, tmp_path):
    losses = {"lucky": [0.0, 1.0], "steady": [0.4, 0.4], "poor": [0.1, 2.0]}
    swept = ["data.name=lucky,steady,poor", "seed=0,1"][::order]
    function = apps.scripted(lambda cfg, epoch: losses[cfg.data.name][cfg.seed])
    sweep(tmp_path, *swept, "epochs=1", "--keep-checkpoints=1", function=function)
    kept = {path.parent.name for path in tmp_path.glob("*/*.pt")}
    assert kept == {"data.name=steady,seed=0", "data.name=steady,seed=1"}


@pytest.mark.parametrize("sweeper", ["basic", "halving"])
def test_a_tie_is_broken_as_in_the_ranking_when_losers_are_dropped(sweeper, tmp_path):
    def function(cfg, run):
        problem = apps.Problem(cfg, run)
        for _ in run.epochs(cfg.epochs):
            problem.train_epoch()
            run.log(val_loss=1.0, size={"a": 2, "b": 1, "c": 3}[cfg.data.name])

    arguments = f"hydra/sweeper={sweeper}", "data.name=a,b,c", "--keep-checkpoints=1"
    assert "Best: data.name=b" in sweep(tmp_path, *arguments, function=function, tie_break="size").out
    assert {path.parent.name for path in tmp_path.glob("*/*.pt")} == {"data.name=b"}
