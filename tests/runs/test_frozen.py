"""Checkpoints without their frozen weights."""

import hashlib
import importlib
import struct

import pytest
import torch
from torch import nn

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.runs import frozen
from tests.commands import checkpoint, contents
from tests.helpers import EXACT, Holder
from tests.runs.apps import assert_same_run, once, sweep

FROZEN = "grouping.freeze=[base,norm]", "+grouping.rules={late:{match:late,start:3}}"


def pretrained(seed=0):
    torch.manual_seed(seed)
    model = Holder(
        base=nn.Linear(4, 4),
        norm=nn.BatchNorm1d(4),
        late=nn.Linear(4, 4),
        head=nn.Linear(4, 1),
        teacher=nn.Linear(4, 1).requires_grad_(False),
        tied=nn.Linear(4, 4, bias=False),
    )
    model.tied.weight = model.base.weight
    return model


def app(*, save_frozen=False, seed=0, dies_in=None, teaches_from=0, models=None):
    """One update an epoch. The first epoch is the best."""

    def function(cfg, run):
        model = pretrained(seed if run.needs_starting_weights else 99)
        optimizer, scheduler = run.build(model, total_steps=cfg.epochs, save_frozen=save_frozen)
        points = torch.arange(32.0).view(8, 4).sin()
        for epoch in run.epochs(cfg.epochs, patience=cfg.patience):
            if epoch == dies_in:
                raise OSError("the app's own")
            model.head(model.late(model.norm(model.base(points)))).square().mean().backward()
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
            if epoch >= teaches_from:
                model.teacher.weight.data.lerp_(model.head.weight.data, 0.5)
            run.log(val_loss=epoch)
        if models is not None:
            models.append(model)

    return function


def interrupted(folder, *overrides, **keys):
    with pytest.raises(OSError, match="the app's own"):
        once(folder, *FROZEN, *overrides, function=app(dies_in=2, **keys))
    return folder


def test_a_run_resumes_on_the_same_frozen_weights_and_on_no_others(tmp_path):
    models = []
    once(tmp_path / "unbroken", *FROZEN, function=app(models=models))
    saved = checkpoint(folder := interrupted(tmp_path / "resumed"))
    left_out = {"base.weight", "base.bias", "norm.weight", "norm.bias", "teacher.bias", "tied.weight"}
    assert saved["run.frozen"]["model"].keys() == left_out
    assert saved["model"].keys() == models[0].state_dict().keys() - left_out  # buffers, a later stage, the teacher

    before = contents(folder)
    said = once(folder, *FROZEN, function=app(seed=1), status=1).err
    assert (
        "lacks 6 frozen weights" in said and "other values for 4 of them, another dtype, or none (base.weight" in said
    )
    assert contents(folder) == before
    once(folder, *FROZEN, function=app(models=models))
    assert_same_run(folder, tmp_path / "unbroken")
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), **EXACT)

    other = pretrained(1)
    with pytest.raises(ConfigError, match="other values for 4 of them"):
        hydra_optim.load_trained_weights(other, folder / "last.pt")
    torch.testing.assert_close(other.state_dict(), pretrained(1).state_dict(), **EXACT)
    hydra_optim.load_trained_weights(model := pretrained(), str(folder / "last.pt"))
    torch.testing.assert_close(model.state_dict(), models[0].state_dict(), **EXACT)


@pytest.mark.zoo
@pytest.mark.parametrize(("first", "then"), [(True, False), (False, True)])
def test_the_choice_may_change_on_resuming(first, then, tmp_path):
    models = []
    once(tmp_path / "unbroken", *FROZEN, function=app(models=models))
    once(folder := interrupted(tmp_path / "resumed", save_frozen=first), *FROZEN, function=app(save_frozen=then))
    hydra_optim.load_trained_weights(model := pretrained(), folder / "last.pt")
    torch.testing.assert_close(model.state_dict(), models[0].state_dict(), **EXACT)


@pytest.mark.zoo
def test_a_weight_that_has_trained_is_still_saved_once_it_is_frozen(tmp_path):
    head = checkpoint(folder := interrupted(tmp_path / "run"))["model"]["head.weight"]
    once(folder, "grouping.freeze=[norm,head]", FROZEN[1], "--resume", function=app())
    saved = checkpoint(folder)["model"]
    assert torch.equal(saved["head.weight"], head) and not torch.equal(saved["base.weight"], pretrained().base.weight)


@pytest.mark.zoo
def test_patience_goes_back_to_the_best_or_says_why_it_cannot(tmp_path):
    models, keys = [], (*FROZEN, "epochs=9", "patience=2")
    once(tmp_path / "whole", *keys, function=app(save_frozen=True))
    once(tmp_path / "run", *keys, function=app(models=models))
    torch.testing.assert_close(models[0].state_dict(), checkpoint(tmp_path / "whole", "best.pt")["model"], **EXACT)
    said = once(tmp_path / "late", *keys, function=app(teaches_from=1), status=1).err
    assert "(teacher.weight). They have changed since" in said


@pytest.mark.zoo
def test_a_sweeps_best_weights_say_what_they_need_and_the_average_is_loaded(tmp_path):
    for name, save_frozen in (("whole", True), ("small", False)):
        keys = "optimizer.ema_decay=0.5", "optimizer.lr=0.1"
        sweep(tmp_path / name, *FROZEN, *keys, function=app(save_frozen=save_frozen))
    best = hydra_optim.load_sweep(tmp_path / "small").best
    with pytest.raises(ConfigError, match=r"lacks 6 frozen weights.*load_trained_weights\(model, '.*best.pt'\)"):
        best.weights()
    hydra_optim.load_trained_weights(model := pretrained(), best.folder / "best.pt")
    torch.testing.assert_close(model.state_dict(), hydra_optim.load_sweep(tmp_path / "whole").best.weights(), **EXACT)
    assert not torch.equal(model.head.weight, checkpoint(best.folder, "best.pt")["model"]["head.weight"])


def digests(weight):
    return frozen.digests_of_frozen(Holder(weight=nn.Parameter(weight, requires_grad=False)), ())


def test_a_digest_is_of_the_dtype_the_shape_and_the_values_in_any_layout():
    weight = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    expected = hashlib.sha256(b"torch.float32 [2, 2]" + struct.pack("4f", 1, 2, 3, 4)).hexdigest()[:16]
    assert digests(weight) == digests(weight.T.contiguous().T) == {"weight": expected}
    others = [weight, weight.T, weight.view(4), weight.bfloat16(), weight[:0], weight[0, 0], weight[:1, 1]]
    assert len({digests(other)["weight"] for other in others}) == len(others)


@pytest.mark.zoo
@pytest.mark.parametrize("package", ["torchao", "bitsandbytes"])
def test_a_quantised_base_resumes(package, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def quantised(seed):
        torch.manual_seed(seed)
        if package == "bitsandbytes":
            return importlib.import_module(package).nn.Linear4bit(64, 64, bias=False, quant_type="nf4").to("cpu")
        quantization, base = importlib.import_module("torchao.quantization"), nn.Linear(64, 64, bias=False)
        quantization.quantize_(base, quantization.Int8WeightOnlyConfig())
        return base

    def function(seed):
        def train(cfg, run):
            model = nn.Sequential(quantised(seed), nn.Linear(64, 1))
            optimizer, scheduler = run.build(model, total_steps=cfg.epochs, save_frozen=False)
            for _ in run.epochs(cfg.epochs):
                (loss := model(torch.ones(2, 64)).square().mean()).backward()
                optimizer.step(), scheduler.step(), optimizer.zero_grad()
                run.log(val_loss=loss)

        return train

    once(tmp_path, "epochs=1", function=function(0))
    assert list(checkpoint(tmp_path)["model"]) == ["1.weight", "1.bias"]
    assert "other values for" in once(tmp_path, "epochs=2", "--resume", function=function(1), status=1).err
    once(tmp_path, "epochs=2", "--resume", function=function(0))
