"""The weight average, against timm's and torch's."""

import copy
import math
import pickle

import pytest
import torch
from timm.utils import ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.errors import ConfigWarning
from tests.helpers import EXACT, Holder, advance, assert_same_weights, give_gradients, net
from tests.optimizers.support import build, build_foreign, through_a_file

pytestmark = pytest.mark.quick

EMA = "optimizer.ema_decay=0.8", "optimizer.lr=0.05", "schedule=constant"


def with_batch_norm(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2)).to(dtype)


def train(model, optimizer, steps):
    for step in steps:
        inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(step)) + 3
        model(inputs.to(model[0].weight.dtype))
        advance(model, optimizer, None, [step])


def floats(model):
    return {name: value.clone() for name, value in model.state_dict().items() if value.is_floating_point()}


def averaged(model, optimizer):
    with optimizer.averaged():
        return floats(model)


@pytest.fixture(params=["cpu", "as on an accelerator"])
def both_back_ends(request, monkeypatch):
    if request.param != "cpu":
        monkeypatch.setattr("hydra_optim.optimizers.layout.one_at_a_time", lambda device: False)


@pytest.mark.parametrize("warmup", [False, True])
@pytest.mark.parametrize("option", ["sgd", "adamw", "lamb", "lion", "nadam"])
def test_it_is_timms_average_of_weights_and_statistics(option, warmup, both_back_ends):
    model = with_batch_norm()
    optimizer, _ = build(model, f"optimizer={option}", *EMA, f"optimizer.ema_warmup={warmup}", "clip=global_norm")
    oracle = ModelEmaV3(model, decay=0.8, use_warmup=warmup)
    for step in range(14):  # the warm-up ends in update 12
        train(model, optimizer, [step])
        oracle.update(model, step=step + 1 if warmup else None)
        torch.testing.assert_close(averaged(model, optimizer), floats(oracle.module))


def test_it_is_torchs_average_for_a_users_optimizer_and_for_missing_gradients():
    model = net()
    optimizer, _ = build_foreign(model, "torch.optim.Adamax", lr=0.05, ema_decay=0.8)
    oracle = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    oracle.update_parameters(model)
    for step in range(6):
        give_gradients(model, step)
        if step in (0, 3, 4):
            model[3].weight.grad = None
        optimizer.step()
        oracle.update_parameters(model)
    torch.testing.assert_close(averaged(model, optimizer), floats(oracle.module))


def test_it_is_fp32_and_reads_the_masters():
    model = Holder(w=nn.Parameter(torch.ones(1, dtype=torch.bfloat16)))
    overrides = "optimizer=sgd optimizer.momentum=0 optimizer.lr=1e-4 optimizer.ema_decay=0.5"
    optimizer, _ = build(model, *overrides.split())
    for _ in range(2):
        model.w.grad = torch.ones_like(model.w)
        optimizer.step()
    assert model.w.item() == 1
    assert optimizer.state[model.w]["weight_average"].item() == pytest.approx(1 - 1.25e-4, abs=2e-7)


def test_a_skipped_update_moves_and_counts_nothing(both_back_ends):
    models = with_batch_norm(), with_batch_norm()
    optimizers = [build(model, *EMA, "optimizer.ema_warmup=true", "clip=global_norm")[0] for model in models]
    for step in range(3):
        statistics = copy.deepcopy(models[0][1].state_dict())
        models[0][1].running_mean.fill_(math.nan)
        give_gradients(models[0], step, math.nan)
        optimizers[0].step()
        models[0][1].running_mean.copy_(statistics["running_mean"])
        for model, optimizer in zip(models, optimizers, strict=True):
            train(model, optimizer, [step])
    torch.testing.assert_close(*map(averaged, models, optimizers), **EXACT)


def test_it_starts_from_weights_that_were_loaded_after_build():
    loaded, pretrained = with_batch_norm(), with_batch_norm(1)
    pretrained[1].running_mean.fill_(100)
    optimizer, _ = build(loaded, *EMA)
    loaded.load_state_dict(pretrained.state_dict())
    torch.testing.assert_close(averaged(loaded, optimizer), floats(pretrained), **EXACT)
    advance(loaded, optimizer, None, [0])
    found = averaged(loaded, optimizer)
    torch.testing.assert_close(found["0.weight"], 0.8 * pretrained[0].weight + 0.2 * loaded[0].weight)
    assert found["1.running_mean"].tolist() == [100] * 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_weights_come_back_bit_for_bit_whatever_happens_inside(dtype):
    models = with_batch_norm(dtype=dtype), with_batch_norm(dtype=dtype)
    optimizers = [build(model, *EMA)[0] for model in models]
    for model, optimizer in zip(models, optimizers, strict=True):
        train(model, optimizer, range(3))
    model, optimizer = models[0], optimizers[0]
    with pytest.raises(KeyError), torch.inference_mode(), optimizer.averaged(), optimizer.averaged():
        assert optimizer.is_averaged and not torch.equal(model[0].weight, models[1][0].weight)
        raise KeyError
    assert not optimizer.is_averaged
    saved = optimizer.state_dict()
    for forbidden in (optimizer.step, optimizer.state_dict, lambda: optimizer.load_state_dict(saved)):
        with pytest.raises(RuntimeError, match=r"inside `with optimizer.averaged"), optimizer.averaged():
            forbidden()
    for model, optimizer in zip(models, optimizers, strict=True):
        train(model, optimizer, range(3, 5))
    assert_same_weights(*models, **EXACT)


def test_autocast_does_not_keep_the_other_weights():
    optimizer, _ = build(model := nn.Linear(4, 4), "optimizer.ema_decay=0.8", "optimizer.lr=1")
    advance(model, optimizer, None, [0])
    with torch.autocast("cpu"):
        raw = model(torch.ones(1, 4))
        with optimizer.averaged():
            assert not torch.equal(model(torch.ones(1, 4)), raw)
        assert torch.equal(model(torch.ones(1, 4)), raw)


@pytest.mark.parametrize("how", ["model first", "optimizer first", "deepcopy", "pickle"])
@pytest.mark.parametrize("option", ["adamw", "rmsprop"])
def test_it_resumes_by_name_bit_for_bit(option, how):
    overrides = f"optimizer={option}", *EMA, "optimizer.ema_warmup=true"
    first = (model := with_batch_norm(dtype=torch.bfloat16)), build(model, *overrides)[0]
    train(*first, range(3))
    if how in ("deepcopy", "pickle"):
        second = copy.deepcopy(first) if how == "deepcopy" else pickle.loads(pickle.dumps(first))
    else:
        twin = with_batch_norm(1, torch.bfloat16)
        second = twin, build(twin, *overrides, "grouping=none", "optimizer.weight_decay=0")[0]
        first = model, build(model, *overrides, "optimizer.weight_decay=0")[0]
        train(*first, range(3))
        for index in (0, 1) if how == "model first" else (1, 0):
            second[index].load_state_dict(through_a_file(first[index].state_dict()))
    torch.testing.assert_close(averaged(*second), averaged(*first), **EXACT)
    train(*first, range(3, 6)), train(*second, range(3, 6))
    torch.testing.assert_close(averaged(*second), averaged(*first), **EXACT)


def test_switching_it_on_or_off_when_resuming_warns():
    model = with_batch_norm()
    without, with_average = build(model, *EMA[1:])[0], build(model, *EMA)[0]
    train(model, without, range(2))
    with pytest.warns(ConfigWarning, match="the weight average starts afresh"):
        with_average.load_state_dict(without.state_dict())
    torch.testing.assert_close(averaged(model, with_average), floats(model), **EXACT)
    train(model, with_average, range(2))
    with pytest.warns(ConfigWarning, match="the weight average is dropped"):
        without.load_state_dict(with_average.state_dict())
    assert {key for state in without.state.values() for key in state} == {"step", "exp_avg", "exp_avg_sq"}
    assert with_average.keeps_average and not without.keeps_average


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.ema_decay=1", "below 1"),
        ("optimizer.ema_decay=99.98", "such as 0.9998"),
        ("optimizer.ema_decay=-0.1", "at least 0"),
        ("optimizer.ema_warmup=true", "needs optimizer.ema_decay"),
        ("optimizer.backend=cuda", "Choose from auto, triton, torch"),
        ("optimizer.lr=0.1", "keeps no weight average. Set optimizer.ema_decay"),
    ],
)
def test_bad_keys_are_named(override, message):
    with pytest.raises(ConfigError, match=message):
        build(net(), override)[0].averaged()


def test_its_count_is_saved_after_a_skipped_update_in_which_a_parameter_began():
    model = with_batch_norm()
    optimizer, _ = hydra_optim.build(hydra_optim.compose([*EMA, "clip=global_norm"]), model, total_steps=9)
    last = optimizer.param_groups[-1]["params"][-1].requires_grad_(False)
    train(model, optimizer, range(3))
    last.requires_grad_(True)
    give_gradients(model, 3, scale=math.inf)
    optimizer.step()
    states = optimizer.state_dict()["state"].values()
    assert optimizer.skipped
    assert [int(state["weight_average/updates"]) for state in states if "weight_average/updates" in state] == [3]


def test_a_decay_that_is_too_slow_for_the_run_is_named():
    optimizer, _ = build(net(), "optimizer.ema_decay=0.999")
    with pytest.raises(ConfigError, match=r"91% of the weight average .* 90 updates.*ema_warmup=true"):
        optimizer.check_average(90)
    optimizer.check_average(1400)
    build(net(), "optimizer.ema_decay=0.999", "optimizer.ema_warmup=true")[0].check_average(90)
    build(net())[0].check_average(90)
