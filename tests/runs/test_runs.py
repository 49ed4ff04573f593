"""One run of a user's app."""

import functools
import json
import math
import os
import shlex
import shutil
import signal
import time

import pytest
import torch
from PIL import Image

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.runs import signals
from tests.commands import checkpoint, contents, die_at, result, rows, start
from tests.runs import apps
from tests.runs.apps import Problem, assert_same_run, launch, once, scripted


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    once(folder := tmp_path_factory.mktemp("unbroken"))
    return folder


def fail_in_epoch(number):
    def function(cfg, run):
        problem = Problem(cfg, run)
        run.log(first_loss=problem.loss())
        for epoch in run.epochs(cfg.epochs):
            problem.train_epoch()
            run.log(val_loss=problem.loss(), lr=problem.scheduler.get_last_lr()[0])
            if epoch == number:
                raise OSError("the app's own")

    return function


@pytest.fixture(scope="module")
def _half_done(tmp_path_factory):
    with pytest.raises(OSError, match="the app's own"):  # with its traceback
        once(folder := tmp_path_factory.mktemp("half"), function=fail_in_epoch(2))
    return folder


@pytest.fixture
def half_done(_half_done, tmp_path):
    return shutil.copytree(_half_done, tmp_path / "half")


def test_the_files_of_a_run(unbroken):
    found, logged = result(unbroken), rows(unbroken)
    assert [(row["kind"], row["epoch"], row["update"]) for row in logged] == [
        ("train", None, 0),
        *(("epoch", epoch, 4 * epoch) for epoch in (1, 2, 3, 4)),
    ]
    assert found["status"] == "finished" and found["val_loss"] == logged[-1]["val_loss"] < logged[0]["first_loss"]
    assert found["best_val_loss"] == min(row["val_loss"] for row in logged[1:])
    assert checkpoint(unbroken, "best.pt")["run"]["done"] == found["best_epoch"]
    assert json.loads((unbroken / "plan.json").read_text())["tensors"]["0.bias"]["weight_decay"] == 0


def test_the_same_command_continues_and_then_does_nothing(half_done, unbroken):
    assert result(half_done)["status"] == "failed" and "the app's own" in result(half_done)["reason"]
    assert "at update 8" in once(half_done, "workers=3").out
    assert_same_run(half_done, unbroken)
    before = contents(half_done)
    assert "is finished" in once(half_done, function=lambda cfg, run: 1 / 0).out
    assert contents(half_done) == before


@pytest.mark.parametrize("count", [1, 7, 8, 9, 10, 13])
def test_killed_before_a_write(count, unbroken, tmp_path):
    kill = functools.partial(die_at, "replace", count)
    process = start([f"hydra.run.dir={tmp_path}/run"], tmp_path / "log", kill, apps.main)
    process.join()
    assert process.exitcode == -signal.SIGKILL, (tmp_path / "log").read_text()
    once(tmp_path / "run")
    assert_same_run(tmp_path / "run", unbroken)


def test_a_changed_config_is_refused_until_it_is_asked_for(half_done):
    before = contents(half_done)
    said = once(half_done, "optimizer.lr=0.5", "+extra=1", status=1).err
    assert "optimizer.lr 0.02 -> 0.5" in said and "extra None -> 1" in said and "add --resume" in said
    assert "seed 0 -> 1" in once(half_done, "seed=1", "--resume", status=1).err
    assert contents(half_done) == before
    assert "optimizer.lr 0.02 -> 0.002" in once(half_done, "optimizer.lr=0.002", "--resume", "schedule.min_lr=0").out
    assert rows(half_done)[3]["lr"] == pytest.approx(0.002 * (1 + math.cos(math.pi * 12 / 16)) / 2)


def test_a_value_from_the_environment_is_part_of_the_config(tmp_path, monkeypatch):
    monkeypatch.setenv("WIDTH", "1")
    once(tmp_path, "+width=${oc.env:WIDTH}", function=lambda cfg: 0.5)
    monkeypatch.setenv("WIDTH", "2")
    assert "width 1 -> 2" in once(tmp_path, "+width=${oc.env:WIDTH}", function=lambda cfg: 0.5, status=1).err


def signalled(number, sleep=0):
    def function(cfg, run):
        problem = Problem(cfg, run)
        run.log(first_loss=problem.loss())
        for epoch in run.epochs(cfg.epochs):
            if epoch == 1:
                os.kill(os.getpid(), number)
            problem.train_epoch()
            time.sleep(sleep * epoch)
            run.log(val_loss=problem.loss(), lr=problem.scheduler.get_last_lr()[0])

    return function


def test_sigterm_saves_at_the_end_of_the_epoch_and_says_how_to_go_on(unbroken, tmp_path):
    said = once(tmp_path, function=signalled(signal.SIGTERM), status=143).out
    assert result(tmp_path)["status"] == "interrupted" and checkpoint(tmp_path)["run"]["done"] == 2
    command = shlex.split(said.split("To go on:")[1])
    assert command[:2] == ["python", "app.py"]
    launch(apps.regression, *command[2:])
    assert_same_run(tmp_path, unbroken)


def test_an_epoch_that_outlasts_the_grace_period_is_given_up(unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.2)
    said = once(tmp_path, function=signalled(signal.SIGINT, sleep=100), status=130).out
    assert "no time to reach the next checkpoint" in said and checkpoint(tmp_path)["run"]["done"] == 1
    once(tmp_path)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("damage", [lambda text: text.replace(b"\n", b"\r\n"), lambda text: text + b'{"kin\0\0\0\0'])
def test_whole_rows_survive_crlf_and_a_power_cut(damage, half_done, unbroken):
    path = half_done / "metrics.jsonl"
    path.write_bytes(damage(path.read_bytes()))
    once(half_done)
    assert_same_run(half_done, unbroken)


def test_early_stopping_keeps_and_ranks_the_best_epoch(tmp_path):
    losses = [0.9, 0.5, 0.6, 0.4, 0.45, 0.4, 0.1, 0.1]

    def function(cfg, run):
        problem = Problem(cfg, run)
        for epoch in run.epochs(8, patience=2):
            problem.train_epoch()
            run.log(val_loss=losses[epoch], epoch=epoch)
        torch.testing.assert_close(problem.model.state_dict(), checkpoint(tmp_path, "best.pt")["model"])

    assert "best.pt's, from update 16" in once(tmp_path, "epochs=8", function=function).out
    found = result(tmp_path)
    assert [found[key] for key in ("status", "epochs", "best_epoch", "val_loss")] == ["finished", 6, 4, 0.4]
    assert checkpoint(tmp_path, "best.pt")["run"]["updates"] == 16


def looping(total_steps, scheduler_steps, report=False):
    def function(cfg, run):
        optimizer, scheduler = run.build(torch.nn.Linear(1, 1), total_steps=total_steps)
        for epoch in run.epochs(4):
            for update in range(10):
                optimizer.step()
                if update < scheduler_steps:
                    scheduler.step()
            if report:
                scheduler.step(metric=1.0 + epoch)
            run.log(val_loss=1.0 + epoch)

    return function


def never_loops(cfg, run):
    Problem(cfg, run).train_epoch()
    run.log(val_loss=1.0)


@pytest.mark.parametrize(
    ("function", "override", "words"),
    [
        (looping(4, 10), "seed=0", "is 4 steps long, and at this pace the run ends at its step 40"),
        (looping(40, 1), "seed=0", "the last 10 updates came with 1 calls"),
        (looping(4, 1), "seed=0", None),
        (looping(40, 10, report=True), "schedule=plateau", "Set schedule.mode=max"),
        (never_loops, "seed=0", "saves no checkpoint"),
    ],
)
def test_a_loop_that_does_not_fit_its_schedule_gets_a_warning(function, override, words, tmp_path):
    said = once(tmp_path, override, function=function, mode="max").out
    assert said.count("Warning") == bool(words) and (words or "") in said


def test_an_apps_own_files_of_our_names_are_set_aside(tmp_path):
    def function(cfg, run):
        apps.regression(cfg, run)
        (run.folder / "result.json").write_text("mine")

    assert "app_result.json" in once(tmp_path, "epochs=1", function=function).out
    assert (tmp_path / "app_result.json").read_text() == "mine" and result(tmp_path)["status"] == "finished"


def test_a_loop_that_is_left_by_break_is_saved(tmp_path):
    def function(cfg, run):
        problem = Problem(cfg, run)
        for epoch in run.epochs(cfg.epochs):
            problem.train_epoch()
            run.log(val_loss=-epoch)
            if epoch == 1:
                break

    once(tmp_path, function=function)
    assert result(tmp_path)["best_epoch"] == checkpoint(tmp_path)["run"]["done"] == 2


def test_a_break_before_an_epochs_work_does_not_count_it(tmp_path):
    def function(cfg, run):
        problem = Problem(cfg, run)
        for epoch in run.epochs(cfg.epochs):
            if epoch == 2:
                break
            problem.train_epoch()
            run.log(val_loss=-epoch)

    once(tmp_path, function=function)
    assert result(tmp_path)["epochs"] == checkpoint(tmp_path)["run"]["done"] == 2


@pytest.mark.parametrize("moved_by", ["a second optimizer", "no optimizer"])
def test_the_best_weights_survive_a_resume_whatever_moves_the_weights(moved_by, tmp_path):
    crashes, weights_at_end = [2], []

    def function(cfg, run):
        model = torch.nn.Linear(1, 1)
        torch.nn.init.zeros_(model.bias)
        idle, second = torch.optim.SGD([model.weight]), torch.optim.SGD([model.bias], lr=1)
        run.keep(model=model, idle=idle, second=second)
        for epoch in run.epochs(cfg.epochs, patience=9):
            if epoch in crashes:
                raise OSError(crashes.pop())
            if moved_by == "no optimizer":
                model.bias.data -= 1
            else:
                model.bias.grad = torch.ones(1)
                second.step()
            run.log(val_loss=epoch)
        weights_at_end.append(model.bias.item())

    with pytest.raises(OSError, match="2"):
        once(tmp_path, function=function)
    once(tmp_path, function=function)
    assert weights_at_end == [checkpoint(tmp_path, "best.pt")["model"]["bias"].item()] == [-1]


def test_patience_that_never_sees_the_metric_says_so(tmp_path):
    def function(cfg, run):
        problem = Problem(cfg, run)
        for _ in run.epochs(cfg.epochs, patience=1):
            run.log(val_loss=1.0)
            problem.train_epoch()

    outcome = once(tmp_path, function=function)
    assert (outcome.out + outcome.err).count("doesn't count towards patience") == 1


def test_a_seed_from_the_environment_seeds_and_one_that_cannot_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("SEED", "7")
    once(tmp_path / "number", "seed='${oc.env:SEED}'", function=lambda cfg: torch.initial_seed())
    assert result(tmp_path / "number")["val_loss"] == 7
    outcome = once(tmp_path / "word", "seed=first", function=lambda cfg: 0.0)
    assert "seed=first is not a whole number" in outcome.out + outcome.err


def test_listeners_get_every_row_and_mlflow_stores_them(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    mlflow = pytest.importorskip("mlflow")
    from tests import manual

    mlflow.set_tracking_uri((tmp_path / "mlruns").as_uri())

    def function(cfg, run):
        exec(manual.blocks("your-app.md", "name")["mlflow"], {"run": run})
        apps.regression(cfg, run)

    with mlflow.start_run() as tracked:
        once(tmp_path / "run", function=function)
    stored = mlflow.MlflowClient().get_metric_history(tracked.info.run_id, "val_loss")
    assert [(m.step, m.value) for m in stored] == [(r["update"], r["val_loss"]) for r in rows(tmp_path / "run")[1:]]


def test_explain_shows_the_apps_own_model_and_leaves_its_run_alone(half_done):
    before = contents(half_done)
    said = once(half_done, "optimizer.lr=0.5", "--explain", "schedule=linear").out
    assert "all.no_decay" in said and Image.open(half_done / "explain.png").width > 1000
    lrs = json.loads((half_done / "explain.json").read_text())["schedule"]["lr"]["all"]
    assert lrs == pytest.approx([0.5 * (1 - step / 16) for step in range(17)])
    assert before.items() <= contents(half_done).items()
    assert "no plan to show" in once(half_done, "--explain", function=lambda cfg: 0.5, status=1).err


def test_an_app_without_run_is_explained_ranked_and_skipped(tmp_path):
    calls = []

    def function(cfg):
        hydra_optim.build(cfg, torch.nn.Linear(2, 2), total_steps=3)
        calls.append(cfg.seed)
        return torch.tensor(0.25)

    assert "all.no_decay" in once(tmp_path, "--explain", function=function).out and not calls
    once(tmp_path, function=function), once(tmp_path, function=function)
    assert calls == [0] and result(tmp_path)["val_loss"] == 0.25 and (tmp_path / "plan.json").exists()
    assert "epochs 4 -> 9" in once(tmp_path, "epochs=9", function=function, status=1).err
    once(tmp_path, "epochs=9", "--resume", function=function)
    assert calls == [0, 0]


class Opaque:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return {"value": self.state}

    def load_state_dict(self, state):
        self.state = state["value"]


def keeps(thing):
    return lambda cfg, run: run.keep(thing=thing)


def keeps_late(cfg, run):
    Problem(cfg, run)
    for _ in run.epochs(2):
        run.keep(late=Opaque(1))


@pytest.mark.parametrize(
    ("function", "keys", "words"),
    [
        (apps.regression, {"seed": "sed"}, "seed='sed', which isn't a key. Did you mean seed?"),
        (lambda cfg: None, {}, "val_loss hasn't been logged"),
        (lambda cfg: "good", {}, "val_loss must be one number, but is a str"),
        (lambda cfg, run: run.log(val_loss=torch.ones(3)), {}, "a Tensor of shape (3,)"),
        (lambda cfg, run: run.log(status=1), {}, "status is a key of result.json"),
        (lambda cfg: math.nan, {}, "diverged at update 0: val_loss is nan"),
        (keeps([1, 2]), {}, "run.keep(thing=...) got a list"),
        (keeps(Opaque(lambda: 0)), {}, "The state of thing can't go into a checkpoint"),
        (keeps(Opaque(Opaque(1))), {}, "Opaque"),
        (keeps_late, {}, "came after the checkpoint was restored"),
        (lambda cfg, run: run.epochs(3), {}, "would hold no model"),
        (lambda cfg, run: (Problem(cfg, run), run.epochs(0)), {}, "length is 0"),
        (lambda cfg, run: (Problem(cfg, run), Problem(cfg, run)), {}, "run.build makes one optimizer"),
    ],
)
def test_a_mistake_is_named_in_a_few_lines(function, keys, words, tmp_path):
    said = once(tmp_path, function=function, status=1, **keys).err
    assert words in said and len(said.splitlines()) <= 3
    assert not (tmp_path / "last.pt").exists()


def test_a_wrong_mode_is_refused_at_once():
    with pytest.raises(ConfigError, match="must be 'min'"):
        hydra_optim.main(metric="val_loss", mode="lowest")


def test_a_misspelt_metric_is_announced_and_costs_no_training(tmp_path):
    outcome = once(tmp_path, metric="val_los", status=1)
    assert "Did you mean val_loss" in outcome.out and "val_los hasn't been logged" in outcome.err
    assert "at update 16" in once(tmp_path).out and result(tmp_path)["val_loss"] == rows(tmp_path)[-1]["val_loss"]


def test_a_metric_that_turns_nan_keeps_the_last_good_checkpoint(tmp_path):
    function = scripted(lambda cfg, epoch: [0.5, math.nan][epoch])
    once(tmp_path, function=function, status=1)
    assert result(tmp_path)["status"] == "diverged" and checkpoint(tmp_path)["run"]["done"] == 1
    assert "isn't repeated" in once(tmp_path, function=function, status=1).err


def test_statistics_that_turn_nan_never_reach_the_checkpoint(tmp_path):
    def function(cfg, run):
        problem = Problem(cfg, run)
        for epoch in run.epochs(cfg.epochs):
            problem.model(torch.full((2, 4), math.nan if epoch else 1.0))

    assert "running_mean isn't finite" in once(tmp_path, function=function, status=1).err
    assert all(tensor.isfinite().all() for tensor in checkpoint(tmp_path)["model"].values())


def test_a_plain_hydra_apps_folder_is_left_alone(tmp_path):
    (tmp_path / ".hydra").mkdir()
    (tmp_path / ".hydra" / "config.yaml").write_text("theirs: 1\n")
    before = contents(tmp_path)
    assert "a run of another program" in once(tmp_path, status=1).err and contents(tmp_path) == before


RECIPE = "# @package _global_\ndefaults:\n  - override /optimizer: sgd\n"


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("mine.yaml", ("\ufeff" + RECIPE).encode(), "mine.yaml has a byte-order mark"),
        ("mine.yaml", ("# Ours.\n" + RECIPE).encode(), "mine.yaml has another line before `# @package`"),
        ("mine.yaml", "\ufeff# @package _global_\nepochs: 9\n".encode(), "mine.yaml has a byte-order mark"),
        ("mine.yml", RECIPE.encode(), "mine.yml ends in .yml"),
        ("mine.yaml", RECIPE.encode("utf-16"), "mine.yaml is not UTF-8"),
    ],
)
def test_a_file_that_hydra_misreads_is_named(name, content, words, tmp_path):
    conf = shutil.copytree(apps.CONF, tmp_path / "conf")
    (conf / "recipe").mkdir()
    (conf / "recipe" / name).write_bytes(content)
    assert words in once(tmp_path / "run", "recipe=mine", conf=conf, status=1).err
