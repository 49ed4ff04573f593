"""What `run.fit` gives under either framework."""

import json
from pathlib import Path

import pytest
import torch

from tests.commands import result, rows
from tests.frameworks.apps import APPS, Net, launch, val_loss
from tests.helpers import EXACT, assert_same_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(lightning|torch)")

RICH = [
    *("optimizer.ema_decay=0.5", "clip=global_norm", "grouping.unfreeze_every=2"),
    *("schedule=plateau", "schedule.patience=0", "schedule.threshold=0.5", "schedule.factor=0.5"),
]


@pytest.fixture(params=APPS)
def app(request):
    return APPS[request.param]


def scores(folder):
    return [(row["epoch"], row["update"], row["eval_loss"]) for row in rows(Path(folder)) if "eval_loss" in row]


@pytest.mark.parametrize("overrides", [pytest.param([], marks=pytest.mark.zoo), RICH], ids=["plain", "rich"])
def test_a_run_that_is_stopped_and_killed_ends_as_the_unbroken_one(app, overrides):
    nets = []
    launch(app(nets), *overrides, "hydra.run.dir=unbroken")
    function = app(nets, events={2: "sigterm", 8: "kill", 9: "sigterm", 11: "sigterm"})
    assert "Stopped at update 3, and saved" in launch(function, *overrides, "hydra.run.dir=run", status=143)
    assert result(Path("run"))["status"] == "interrupted"
    assert launch(function, *overrides, "hydra.run.dir=run") is None
    assert "at update 6" in launch(function, *overrides, "hydra.run.dir=run", status=143)
    assert "Stopped at update 12" in launch(function, *overrides, "hydra.run.dir=run", status=143)
    launch(function, *overrides, "hydra.run.dir=run")
    assert_same_weights(*nets, **EXACT)
    assert scores("run") == scores("unbroken")
    assert [score[:2] for score in scores("run")] == [(1, 6), (2, 12), (3, 18)]
    assert result(Path("run"))["eval_loss"] == pytest.approx(val_loss(nets[1]))
    assert len(list(Path("run/framework_checkpoints").iterdir())) <= 2
    assert "is finished" in launch(function, *overrides, "hydra.run.dir=run")


@pytest.mark.zoo
def test_state_in_8_bits_resumes_exactly(app, monkeypatch):
    monkeypatch.setattr("tests.frameworks.apps.Net", lambda: Net(width=64))
    nets = []
    launch(app(nets), "optimizer.state_bits=8", "hydra.run.dir=unbroken")
    function = app(nets, events={8: "kill"})
    for _ in range(2):
        launch(function, "optimizer.state_bits=8", "hydra.run.dir=run")
    assert_same_weights(*nets, **EXACT)
    launch(app(nets), "hydra.run.dir=fp32")
    assert not torch.equal(nets[0].head.weight, nets[2].head.weight)


def test_an_app_that_fails_after_training_gets_its_model_back_untrained_further(app):
    nets = []

    def failing(cfg, run):
        app(nets)(cfg, run)
        raise ValueError("in the test")

    with pytest.raises(ValueError, match="in the test"):
        launch(failing, "optimizer.ema_decay=0.5", "hydra.run.dir=run")
    launch(app(nets), "optimizer.ema_decay=0.5", "hydra.run.dir=run")
    assert_same_weights(*nets, **EXACT)


def test_a_finished_run_is_made_longer(app):
    launch(app(), "hydra.run.dir=run", "epochs=2")
    launch(app(), "hydra.run.dir=run", "epochs=4", "--resume")
    assert [score[1] for score in scores("run")] == [6, 12, 18, 24]
    assert json.loads(Path("run/layers.jsonl").read_text().splitlines()[0])["update"] == 20


def test_explain_shows_the_levels_of_the_data_flow_and_trains_nothing(app):
    launch(app(events={0: "kill"}), "--explain", "hydra.run.dir=run")
    plan = json.loads(Path("run/explain.json").read_text())
    lrs = {name.removeprefix("net."): tensor["lr"] for name, tensor in plan["tensors"].items()}
    assert [lrs[f"{part}.weight"] for part in ("head", "blocks.0.0", "blocks.1.0", "stem")] == [
        0.02,
        0.01,
        0.005,
        0.0025,
    ]
    assert plan["schedule"]["total_steps"] == 18 and not Path("run/result.json").exists()


@pytest.mark.zoo
def test_a_killed_halving_sweep_ends_as_the_unbroken_one_and_keeps_one_checkpoint(app):
    sweep = ["-m", "hydra/sweeper=halving", "hydra.sweeper.rungs=[0.33]", "optimizer.lr=1e-4,1e-3,0.03"]
    launch(app(), *sweep, "hydra.sweep.dir=unbroken")
    function = app(events={4: "kill", 15: "kill"})
    for _ in range(2):
        assert launch(function, *sweep, "--keep-checkpoints=1", "hydra.sweep.dir=sweep") is None
    assert "Best: optimizer.lr=0.03" in launch(function, *sweep, "--keep-checkpoints=1", "hydra.sweep.dir=sweep")
    for job, updates in {"0.0001": 6, "0.001": 6, "0.03": 18}.items():
        folder = Path(f"sweep/optimizer.lr={job}")
        assert scores(folder) == scores(f"unbroken/optimizer.lr={job}") and result(folder)["updates"] == updates
        weights = [path for path in folder.rglob("*") if path.suffix in (".pt", ".ckpt", ".safetensors")]
        assert bool(weights) == (job == "0.03")


@pytest.mark.zoo
def test_a_killed_search_resumes_its_trial_and_prunes_the_next(app):
    search = ["-m", "hydra/sweeper=search", "~hydra.sweeper.params", "hydra.sweeper.rungs=[0.33]", "hydra.sweep.dir=s"]
    words, function = [*search, "optimizer.lr=0.03,1e-5", "schedule.warmup=0"], app(events={15: "kill"})
    assert launch(function, *words) is None
    assert "Best: optimizer.lr=0.03" in launch(function, *words)
    ends = {lr: result(Path(f"s/optimizer.lr={lr}")) for lr in (1e-5, 0.03)}  # the sampler draws 0.03 first
    assert [(end["status"], end["updates"]) for end in ends.values()] == [("stopped", 6), ("finished", 18)]


def test_a_metric_that_is_never_logged_is_named_after_one_epoch_which_is_kept(app):
    said = launch(app(), "hydra.run.dir=run", metric="eval_los", status=1)
    assert "Did you mean eval_loss?" in said and result(Path("run"))["updates"] == 6
    assert "at update 6" in launch(app(), "hydra.run.dir=run")


def test_a_plateau_in_the_wrong_direction_is_refused_before_training(app):
    said = launch(app(events={0: "kill"}), "schedule=plateau", "hydra.run.dir=run", mode="max", status=1)
    assert "Set schedule.mode=max" in said


def test_a_run_whose_weights_stop_being_finite_has_diverged(app):
    launch(app(), "optimizer=sgd", "optimizer.lr=1e20", "hydra.run.dir=run", status=1)
    assert result(Path("run"))["status"] == "diverged"


def test_what_the_app_keeps_is_restored(app):
    drawn = []

    def function(cfg, run):
        run.keep(noise=(generator := torch.Generator().manual_seed(0)))
        if not run.resuming:
            drawn.append(torch.rand((), generator=generator))
        app(events={} if run.resuming else {7: "kill"})(cfg, run)
        drawn.append(torch.rand((), generator=generator))

    launch(function, "hydra.run.dir=run"), launch(function, "hydra.run.dir=run")
    assert drawn == list(torch.rand(2, generator=torch.Generator().manual_seed(0)))


def test_an_unknown_trainer_is_named():
    assert "but got a Net" in launch(lambda cfg, run: run.fit(Net()), "hydra.run.dir=run", status=1)
