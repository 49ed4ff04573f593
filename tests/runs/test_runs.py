"""One run of a user's app."""

import json
import math
import zlib

import pytest
import torch
from PIL import Image

import hydra_optim
from hydra_optim import ConfigError
from tests.commands import checkpoint, contents, result, rows
from tests.runs import apps
from tests.runs.apps import Problem, once, scripted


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


def test_patience_counts_from_the_last_stages_start(tmp_path):
    late = "+grouping.rules.late={match:'0.*',start:3ep}"
    once(tmp_path, "epochs=8", "patience=2", late, function=scripted(lambda cfg, epoch: 1.0))
    assert result(tmp_path)["epochs"] == 5


def test_with_patience_a_rung_has_the_best_value(tmp_path):
    function = scripted(lambda cfg, epoch: [0.1, 0.9][epoch > 0] if cfg.optimizer.lr == 0.01 else 0.5)
    halving = "hydra/sweeper=halving", "hydra.sweeper.rungs=[0.5]", "patience=9"
    apps.sweep(tmp_path, *halving, "optimizer.lr=0.01,0.02", function=function)
    winner = result(tmp_path / "optimizer.lr=0.01")
    assert winner["status"] == "finished" and winner["rungs"][0]["value"] == winner["val_loss"] == 0.1


def looping(total_steps, report=False):
    def function(cfg, run):
        model = torch.nn.Linear(1, 1)
        optimizer, scheduler = run.build(model, total_steps=total_steps)
        for epoch in run.epochs(4):
            for _ in range(10):
                model(torch.ones(1)).backward()
                optimizer.step(), scheduler.step()
            if report:
                scheduler.step(metric=1.0 + epoch)
            run.log(val_loss=1.0 + epoch)

    return function


@pytest.mark.parametrize(
    ("function", "override", "words"),
    [(looping(400), "seed=0", "total_steps=400"), (looping(40, report=True), "schedule=plateau", "schedule.mode=max")],
)
def test_a_schedule_that_does_not_fit_is_an_error_after_the_checkpoint(function, override, words, tmp_path):
    assert words in once(tmp_path, override, function=function, mode="max", status=1).err
    assert checkpoint(tmp_path)["run"]["done"] == 1


@pytest.mark.parametrize("has_run", [True, False])
def test_a_short_run_whose_every_update_was_skipped_has_diverged(has_run, tmp_path):
    def train(cfg, epochs):
        model = torch.nn.Linear(1, 1)
        optimizer, scheduler = hydra_optim.build(cfg, model, total_steps=3)
        for _ in epochs():
            model(torch.tensor([math.nan])).backward()
            optimizer.step(), scheduler.step()
        return 0.5

    function = (
        (lambda cfg, run: train(cfg, lambda: run.epochs(3))) if has_run else (lambda cfg: train(cfg, "abc".__iter__))
    )
    assert "every update was skipped" in once(tmp_path, "clip=global_norm", function=function, status=1).err
    assert result(tmp_path)["status"] == "diverged"


def evaluating(epochs, at_end=False):
    def function(cfg, run):
        problem = Problem(cfg, run)
        for epoch in run.epochs(cfg.epochs):
            problem.train_epoch()
            if epoch + 1 in epochs:
                run.log(val_loss=epoch + 1)
        if at_end:
            run.log(val_loss=0)

    return function


def test_a_metric_from_long_before_the_end_is_no_result_and_costs_no_training(tmp_path):
    assert "last logged in epoch 1" in once(tmp_path, "epochs=5", function=evaluating([1]), status=1).err
    assert "at update 20" in once(tmp_path, "epochs=5", function=evaluating([1], at_end=True)).out
    assert result(tmp_path)["val_loss"] == 0


def test_a_regular_evaluation_need_not_fall_on_the_last_epoch(tmp_path):
    once(tmp_path, "epochs=5", function=evaluating([2, 4]))
    assert result(tmp_path)["val_loss"] == 4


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


def test_patience_that_can_never_see_the_metric_is_an_error(tmp_path):
    def function(cfg, run):
        problem = Problem(cfg, run)
        for _ in run.epochs(cfg.epochs, patience=1):
            run.log(val_loss=1.0)
            problem.train_epoch()

    assert "Evaluate and log after the update" in once(tmp_path, function=function, status=1).err
    assert checkpoint(tmp_path)["run"]["done"] == 1


def test_any_value_of_the_seed_key_seeds(tmp_path, monkeypatch):
    monkeypatch.setenv("SEED", "7")
    for name, seed in (("text", "'${oc.env:SEED}'"), ("word", "first")):
        once(tmp_path / name, f"seed={seed}", function=lambda cfg: torch.initial_seed())
    assert [result(tmp_path / name)["val_loss"] for name in ("text", "word")] == [7, zlib.crc32(b"first")]


@pytest.mark.zoo
def test_listeners_get_every_row_and_each_job_has_its_own_mlflow_run(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    import mlflow

    from tests import manual

    mlflow.set_tracking_uri((tmp_path / "mlruns").as_uri())

    def function(cfg, run):
        exec(manual.blocks("your-app.md", "name")["mlflow"], {"run": run})
        apps.regression(cfg, run)

    apps.sweep(tmp_path / "sweep", "optimizer.lr=0.01,0.02", function=function)
    mlflow.end_run()
    tracked = {found.info.run_name: found.info.run_id for found in mlflow.search_runs(output_format="list")}
    assert sorted(tracked) == ["optimizer.lr=0.01", "optimizer.lr=0.02"]
    for job, run_id in tracked.items():
        stored = [(m.step, m.value) for m in mlflow.MlflowClient().get_metric_history(run_id, "val_loss")]
        assert stored == [(row["update"], row["val_loss"]) for row in rows(tmp_path / "sweep" / job)[1:]]


@pytest.mark.parametrize("code", [None, 0])
def test_an_exit_from_inside_main_is_no_success(code, tmp_path):
    def function(cfg, run):
        raise SystemExit(code)

    assert "before main returned" in once(tmp_path, function=function, status=1).out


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
        (lambda cfg: None, {"metric": "val/loss"}, "run.log(**{'val/loss': ...})"),
        (lambda cfg, run: run.batches([1]), {}, "run.batches belongs inside"),
        (keeps([1, 2]), {}, "run.keep(thing=...) got a list"),
        (keeps(Opaque(lambda: 0)), {}, "The state of thing can't go into a checkpoint"),
        (keeps(Opaque(Opaque(1))), {}, "Opaque"),
        (keeps_late, {}, "came after the checkpoint was restored"),
        (lambda cfg, run: run.epochs(3), {}, "would hold no model"),
        (lambda cfg, run: (Problem(cfg, run), run.epochs(0)), {}, "epochs=0"),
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
