"""Sweeps of a user's app, from the command line."""

import json
import multiprocessing
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from hydra_optim.report.summary import summarise
from hydra_optim.sweeps.setup import safe_name
from tests.commands import call, contents, python, result
from tests.report.sweeps import write_job
from tests.runs import apps
from tests.sweeps import mortal_app
from tests.sweeps.support import CONF, scripted, summary, sweep, with_checkpoints

LOSSES = {"lucky": [0.0, 1.0, 1.0], "steady": [0.4, 0.4, 0.4], "poor": [0.1, 2.0, 2.0]}
by_name_and_seed = scripted(lambda cfg, epoch: LOSSES[cfg.x][cfg.seed])


def jobs(folder):
    return [row["job"] for row in summary(folder)]


def test_a_sweep_is_ranked_and_its_command_repeats_the_best_job(tmp_path):
    said = apps.sweep(tmp_path / "sweep", "optimizer.lr=1e-3,5e-2", "epochs=2").out
    assert jobs(tmp_path / "sweep") == ["optimizer.lr=0.001", "optimizer.lr=0.05"]
    best = tmp_path / "sweep" / "optimizer.lr=0.05"
    assert f"Best: optimizer.lr=0.05, with val_loss {result(best)['val_loss']:.4f}" in said
    assert "Best: optimizer.lr=0.05" in call("report", tmp_path / "sweep").out
    command = shlex.split(said.split("To repeat it:\n")[1].splitlines()[0])
    apps.once(tmp_path / "alone", *command[2:])
    apps.assert_same_run(tmp_path / "alone", best)


def test_seeds_are_averaged_wherever_they_appear_and_the_winner_keeps_its_checkpoints(tmp_path):
    """The config has the seed in a list, and in the app's seed key, which only copies the swept one."""
    swept = "seed=0,1", "x=lucky,steady", "+name='run_${seed}'", "--keep-checkpoints=1"
    said = sweep(tmp_path, *swept, function=by_name_and_seed, seed="train.seed").out
    assert "Best: x=steady, with val_loss 0.4000" in said and "differ" not in said
    assert with_checkpoints(tmp_path) == {"seed=0,x=steady", "seed=1,x=steady"}


def test_only_this_sweeps_jobs_lose_their_checkpoints(tmp_path):
    """`poor` is the folder that the sweep wants for a job, and so that job is refused."""
    for name in ("old", "poor"):
        apps.once(tmp_path / name, "x=poor", "seed=1", function=by_name_and_seed, conf=CONF)
    swept = "x=poor,steady,lucky", "hydra.sweep.subdir=${x}", "--keep-checkpoints=1"
    assert "already holds a run" in sweep(tmp_path, *swept, function=by_name_and_seed, status=1).err
    assert jobs(tmp_path) == ["lucky", "steady"] and with_checkpoints(tmp_path) == {"lucky", "old", "poor"}


def test_no_job_is_trained_again_under_another_name(tmp_path):
    calls = []

    def function(cfg):
        calls.append((cfg.seed, cfg.epochs))
        return 1.0

    sweep(tmp_path, "epochs=2,3", function=function)
    sweep(tmp_path, "epochs=3", "seed=0,1", "workers=2", function=function)
    sweep(tmp_path, "seed=0", function=function)  # epochs=2 is the default
    assert calls == [(0, 2), (0, 3), (1, 3)] and jobs(tmp_path) == ["epochs=2", "epochs=3", "epochs=3,seed=1"]


def test_a_later_launch_tells_an_edited_file_apart(tmp_path):
    conf, folder = shutil.copytree(CONF, tmp_path / "conf"), tmp_path / "sweep"
    keys = {"function": lambda cfg: len(cfg.x), "conf": conf, "mode": "max"}
    sweep(folder, "epochs=1,3", **keys)
    (conf / "config.yaml").write_text((conf / "config.yaml").read_text().replace("x: a", "x: abc"))
    assert "x a -> abc" in sweep(folder, "epochs=3", status=1, **keys).err
    assert "Best: epochs=3 x=abc" in sweep(folder, "epochs=3", "seed=0", **keys).out


def test_jobs_on_other_data_are_never_ranked_together(tmp_path):
    def on(fingerprint):
        def function(cfg, run):
            run.check_data(f"{fingerprint} {cfg.data.name}")
            return 1.0

        return function

    sweep(tmp_path, "seed=0,1", function=on("two classes"))
    before = contents(tmp_path / "seed=0")
    said = sweep(tmp_path, "seed=0,2", function=on("ten classes"), status=1).out
    assert "these settings on other data" in said and "The data has changed since seed=" in said
    assert contents(tmp_path / "seed=0") == before and result(tmp_path / "seed=2")["status"] == "failed"
    said = sweep(tmp_path, "seed=0", "data.name=lines,curves", function=on("two classes")).out  # the config says so
    assert said.count("is finished") == 1 and "data.name=curves,seed=0" in jobs(tmp_path)


def test_a_result_that_lacks_a_key_is_a_short_error_for_a_relaunch_too(tmp_path):
    keys = {"function": lambda cfg: {"test_loss": cfg.epochs}, "metric": "test_loss"}
    assert "Best: epochs=1, with test_loss 1.0000" in sweep(tmp_path, "epochs=2,1", **keys).out
    path = tmp_path / "epochs=1" / "result.json"
    path.write_text(json.dumps({key: value for key, value in result(path.parent).items() if key != "config"}))
    outcome = sweep(tmp_path, "epochs=1", status=1, **keys)
    assert f"{path} is damaged: it has no config." in outcome.err and "Traceback" not in outcome.out + outcome.err
    assert "epochs=1: unreadable" in outcome.out and "Best: " in outcome.out


def summarise_often(folder):
    for _ in range(10):
        summarise(folder)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_launches_can_write_their_summaries_at_once(tmp_path):
    for x in range(20):
        write_job(tmp_path, x, {"x": x})
    launches = [multiprocessing.get_context("fork").Process(target=summarise_often, args=[tmp_path]) for _ in range(3)]
    for launch in launches:
        launch.start()
    for launch in launches:
        launch.join()
    assert [launch.exitcode for launch in launches] == [0, 0, 0]
    assert len(summary(tmp_path)) == 20 and not list(tmp_path.glob(".*"))


@pytest.mark.zoo
def test_two_launches_end_together(tmp_path):
    def launch(x):
        return python(mortal_app.__file__, "-m", f"x={x},3", "workers=2", "hydra.sweep.dir=sweep", cwd=tmp_path)

    with ThreadPoolExecutor() as pool:
        assert all("Best: x=1" in done.stdout for done in pool.map(launch, [1, 2]))
    assert jobs(tmp_path / "sweep") == ["x=1", "x=2", "x=3"]


@pytest.mark.zoo
def test_help_lists_our_flags_and_groups():
    said = apps.launch(lambda cfg: 0, "--help").out
    assert "--explain" in said and "\ngrouping: " in said and "\nmodel:" not in said


@pytest.mark.zoo
def test_a_sweep_needs_neither_scikit_learn_nor_pillow_nor_the_trainer(tmp_path):
    hidden = "import sys; sys.modules.update(dict.fromkeys(['sklearn', 'PIL', 'rich', 'hydra_optim.train.training']))"
    program = f"{hidden}; from tests.runs.apps import main; main()"
    assert "Best: " in python("-c", program, "-m", "optimizer.lr=0.1,0.2", "epochs=1", cwd=tmp_path).stdout


def test_names_are_kept_where_they_can_be():
    assert safe_name("grouping.layer_decay=0.65,train.seed=0") == "grouping.layer_decay=0.65,train.seed=0"
    assert safe_name("..") != ".." and safe_name("a/b") != safe_name("a_b") != safe_name("a:b")
