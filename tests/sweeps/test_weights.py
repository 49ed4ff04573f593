"""`load_sweep(...).best.weights()` for an app's own loop and for the trainer. The oracle is what the app measured."""

import copy
import shutil

import pytest
import torch
from torch import nn

import hydra_optim
from hydra_optim import ConfigError, load_sweep
from tests.commands import ROOT, checkpoint, result
from tests.runs import apps
from tests.sweeps.support import scripted, sweep

AVERAGE = "optimizer.ema_decay=0.5", "schedule=constant"


def assert_same(weights, expected):
    torch.testing.assert_close(dict(weights), dict(expected), rtol=0, atol=0)


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


def update(model, *optimizers, extra=0):
    (model(torch.randn(8, 4)).sin().sum() + extra).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("overrides", [(), AVERAGE])
def test_the_weights_are_those_that_were_measured(overrides, tmp_path):
    measured = []

    def function(cfg, run):
        model, temperature = tied(), nn.Parameter(torch.ones(()))
        optimizer, scheduler = run.build(model, total_steps=3)
        optimizer.add_param_group({"params": [temperature]})
        for epoch in run.epochs(3):
            update(model, optimizer, extra=temperature)
            scheduler.step()
            with optimizer.averaged() if overrides else torch.no_grad():
                measured.append(copy.deepcopy(model.state_dict()))
            run.log(val_loss=[3, 1, 2][epoch])

    apps.once(tmp_path, *overrides, function=function)
    best = load_sweep(tmp_path).best
    assert_same(best.weights(), measured[1])
    assert_same(best.weights("last"), measured[2])
    assert best.checkpoint() == tmp_path / "best.pt"
    assert torch.equal(checkpoint(tmp_path)["model"]["2.weight"], measured[2]["2.weight"]) != bool(overrides)


def test_each_model_gets_its_own_average(tmp_path):
    """Two models of one shape; and a third, of which an optimizer trains only a part."""
    measured = {}

    def function(cfg, run):
        models = {"model": tied(), "model_2": tied(), "whole": nn.ModuleDict({"head": nn.Linear(4, 2)})}
        run.keep(whole=models["whole"])
        parts = [models["model"], models["model_2"], models["whole"].head]
        built = [hydra_optim.build(cfg, part, total_steps=2) for part in parts]
        for _ in run.epochs(2):
            for name, part, (optimizer, scheduler) in zip(models, parts, built, strict=True):
                update(part, optimizer)
                scheduler.step()
                with optimizer.averaged():
                    measured[name] = copy.deepcopy(models[name].state_dict())
        run.log(val_loss=1)  # after the loop, so there is no best.pt

    apps.once(tmp_path, *AVERAGE, function=function)
    best = load_sweep(tmp_path).best
    for name, expected in measured.items():
        assert_same(best.weights(name=name), expected)
    with pytest.raises(ConfigError, match=r"no model named 'hole'\. Did you mean whole"):
        best.weights(name="hole")


@pytest.mark.zoo
def test_seeds_and_missing_checkpoints(tmp_path):
    function = scripted(lambda cfg, epoch: {"a": 1, "b": 2}[cfg.x])
    sweep(tmp_path, "x=a,b", "seed=0,1", "--keep-checkpoints=1", function=function)
    best, second = load_sweep(tmp_path).settings
    assert_same(best.weights(seed=1), checkpoint(tmp_path / "seed=1,x=a", "best.pt")["model"])
    with pytest.raises(ConfigError, match=r"no seed 2, only \[0, 1\]"):
        best.weights(seed=2)
    with pytest.raises(ConfigError, match="has no checkpoints, as after --keep-checkpoints"):
        second.weights()
    (best.folder / "best.pt").unlink()
    with pytest.raises(ConfigError, match=r"best\.pt is gone"):
        best.weights()
    (best.folder / "last.pt").write_bytes((best.folder / "last.pt").read_bytes()[:-99])
    with pytest.raises(ConfigError, match="cut short"):
        best.weights("last")


def test_an_app_that_has_no_checkpoints(tmp_path):
    sweep(tmp_path, function=lambda cfg: 1.0)
    with pytest.raises(ConfigError, match=r"didn't train with run\.epochs or run\.fit"):
        load_sweep(tmp_path).best.weights()


@pytest.mark.parametrize("stored", ["version_1", "39c92b5/trainer", "39c92b5/sweeps/sweep"])
def test_the_weights_of_earlier_releases(stored, tmp_path):
    first = load_sweep(shutil.copytree(ROOT / "tests/stored" / stored, tmp_path / "sweep")).settings[0]
    saved = checkpoint(first.folder, "best.pt")
    assert_same(first.weights(), saved.get("averaged_model", saved["model"]))


def test_the_average_of_an_earlier_releases_own_loop(tmp_path):
    """Its app seeded torch with 0, and validated the average on the last 8 of 32 points."""
    folder = shutil.copytree(ROOT / "tests/stored/39c92b5/runs/finished", tmp_path / "run")
    points = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))[24:]
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.1), nn.Linear(4, 1)).eval()
    model.load_state_dict(load_sweep(folder).best.weights())
    loss = nn.functional.mse_loss(model(points), points.sum(1, keepdim=True)).item()
    assert loss == pytest.approx(result(folder)["best_val_loss"], rel=1e-6)
