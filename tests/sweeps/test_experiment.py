"""`--save-best`. The oracle is Hydra: the file must compose to the config that the winner ran with."""

import shlex
import shutil
from pathlib import Path

import pytest
from hydra._internal.hydra import Hydra

from hydra_optim import load_sweep
from tests.commands import ROOT, call, call_function, result
from tests.runs import apps

GET_MODE = Hydra.get_mode  # which the other tests skip
SECRET = "hunter2-in-the-environment"
FILES = {
    "config": """
defaults:
  - _self_
  - net: small
  - net/head: linear
  - net@teacher: small
  - solver: sgd
  - callbacks: null
  - override solver: adam
seed: 0
workers: 0
note: null
sizes: [1, '${oc.env:TOKEN}']
""",
    "net/small": "width: 1",
    "net/big": "width: 2\ndepth: 3",
    "net/head/linear": "hidden: 0",
    "net/head/mlp": "hidden: 4",
    "solver/sgd": "momentum: 0.9",
    "solver/adam": "eps: 0.1",
    "callbacks/a": "a: 1",
    "callbacks/b": "b: 1",
    "logger/csv": "path: here",
    "experiment/base": "# @package _global_\ndefaults: [{override /net: big}]\nnote: base\nown: 1",
    "search/grid": "# @package _global_\nhydra: {mode: MULTIRUN, sweeper: {params: {note: 'a,b'}}}",
}


@pytest.fixture
def conf(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKEN", SECRET)
    for name, text in FILES.items():
        Path("conf", name).parent.mkdir(parents=True, exist_ok=True)
        Path("conf", f"{name}.yaml").write_text(text)
    return tmp_path / "conf"


def function(cfg):
    return cfg.solver.get("eps", 0) - cfg.net.head.hidden


def save_and_run(conf, *more):
    said = call("report", "sweep", "--save-best", "conf/experiment/best.yaml").out
    command = shlex.split(said.split("To run it:\n")[1])
    apps.once("again", *command[2:], *more, function=function, conf=conf)
    return result(Path("again")), (conf / "experiment/best.yaml").read_text()


@pytest.mark.parametrize(
    "overrides",
    [
        ["solver=adam,sgd", "net=big", "net.depth=5", "net@teacher=big", "seed=3"],
        ["net/head=linear,mlp", "callbacks=[a,b]", "+logger=csv", "logger.path='1e-3'", "sizes.0=7"],
        ["+experiment=base", "own=2", "note=${oc.env:TOKEN}", "+more={a:{b:[1e-5,null]}}", "+text='no: é #x'"],
    ],
)
def test_the_file_gives_the_winners_config(overrides, conf):
    apps.sweep("sweep", *overrides, "workers=4", function=function, conf=conf)
    best, (again, text) = result(load_sweep("sweep").best.folder), save_and_run(conf)
    assert again["config"] == {**best["config"], "workers": 0}
    assert again["choices"] == {**best["choices"], "experiment": "best"}
    assert not [path for path in Path().rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
    assert "digest" not in text
    assert "builds on experiment=best" in call("report", "again", "--save-best", "conf/experiment/best.yaml").err


@pytest.mark.zoo
def test_a_choice_that_the_defaults_list_would_undo_is_kept_or_refused(conf):
    apps.sweep("sweep", "solver=adam,sgd", function=function, conf=conf)
    again, text = save_and_run(conf, "solver=adam")
    assert "override /solver: sgd" in text and again["choices"]["solver"] == "adam"  # what is typed still wins
    both = call_function(apps.as_app(function, conf), "app.py", "-m", "+experiment=best,base", "hydra.sweep.dir=both")
    if both.status:
        assert "chooses solver=sgd, but your defaults list wins with solver=adam" in both.err
    else:  # on Hydra 1.4 the experiment wins
        assert result(Path("both/experiment=best"))["choices"]["solver"] == "sgd"


@pytest.mark.zoo
def test_a_key_that_was_edited_between_launches_is_saved(conf):
    apps.sweep("sweep", "note=a", function=function, conf=conf)
    (conf / "solver/adam.yaml").write_text("eps: 0.5")
    apps.sweep("sweep", "note=b", function=function, conf=conf)
    assert save_and_run(conf)[0]["config"]["solver"] == {"eps": 0.1}


@pytest.mark.zoo
def test_after_a_sweep_that_its_config_starts_each_command_runs_one_job(conf, monkeypatch):
    monkeypatch.setattr(Hydra, "get_mode", GET_MODE)
    said = apps.sweep("sweep", "+search=grid", function=function, conf=conf).out
    apps.once("alone", *shlex.split(said.split("To repeat it:\n")[1].splitlines()[0])[2:], function=function, conf=conf)
    assert result(Path("alone"))["config"]["note"] == save_and_run(conf)[0]["config"]["note"] == "a"
    apps.launch(function, "--top", "1", "seed=0,1", "hydra.sweep.dir=sweep", conf=conf)
    assert [(job["note"], job["seed"]) for job in load_sweep("sweep").jobs] == [("a", 0), ("a", 1), ("b", 0)]


@pytest.mark.zoo
def test_a_deleted_key_is_refused(conf):
    apps.sweep("sweep", "~workers=0", function=function, conf=conf)
    assert "can't delete anything" in call("report", "sweep", "--save-best", "conf/experiment/best.yaml").err
    assert not (conf / "experiment/best.yaml").exists()


def test_an_earlier_releases_secret_is_not_passed_on(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/39c92b5/token", tmp_path / "sweep")
    said = call("report", folder, "--save-best", tmp_path / "experiment/best.yaml").out
    sweep = load_sweep(folder)
    shown = [said, (tmp_path / "experiment/best.yaml").read_text(), sweep.jobs, sweep.curves, vars(sweep.best), sweep]
    assert "made-up-token" not in repr(shown) and "typed: ${oc.env:API_TOKEN}" in shown[1]
