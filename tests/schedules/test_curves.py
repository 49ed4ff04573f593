import math
import random

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as torchs

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.errors import ConfigWarning
from tests.helpers import net, options, settings, vit_tiny
from tests.schedules.configs import build, config


def trace(optimizer, scheduler, steps, key="lr"):
    values = []
    for _ in range(steps):
        values.append(optimizer.param_groups[0][key])
        optimizer.step(), scheduler.step()
    return values


def rates(option, count=151, **keys):
    """At the peak rate 1, in a run of 10 epochs of 10 updates."""
    cfg = config("optimizer=sgd", "optimizer.lr=1", f"schedule={option}")
    cfg["schedule"].update(keys)
    return trace(*hydra_optim.build(cfg, nn.Linear(1, 1), total_steps=100, steps_per_epoch=10), count)


@pytest.mark.parametrize(
    ("option", "keys", "expected"),
    [
        ("cosine", {"warmup": 20}, {0: 0.01, 10: 0.505, 20: 1, 60: 0.5, 100: 0, 150: 0}),
        ("cosine", {"duration": "5ep", "min_lr": 0.2, "warmup": 10}, {30: 0.6, 50: 0.2, 70: 0.2}),
        ("cosine", {"interval": "EPOCH"}, {9: 1, 50: 0.5, 59: 0.5, 100: 0}),
        ("poly", {}, {50: 0.535887, 100: 0, 101: 0, 150: 0}),
        ("poly", {"min_lr": 0.1, "power": 2}, {50: 0.325, 150: 0.1}),
        ("constant", {"warmup": "1ep", "warmup_lr": 0}, {0: 0, 5: 0.5, 10: 1, 150: 1}),
        (
            "linear",
            {"alpha": -0.1, "beta": 0.9, "interval": "epoch", "min_lr": 0.15},
            {9: 0.9, 25: 0.7, 90: 0.15},
        ),
        ("linear", {"alpha": -0.01, "warmup": 10}, {10: 1, 60: 0.5}),
        ("step", {"every": "2ep", "warmup": 10, "min_lr": 0.005}, {29: 1, 30: 0.1, 50: 0.01, 70: 0.005}),
        ("multistep", {"milestones": ["3ep", "50%"], "warmup": 10}, {29: 1, 30: 0.1, 50: 0.01}),
        ("multistep", {"milestones": 30}, {29: 1, 30: 0.1}),
        ("piecewise", {"steps": [[20, 0.5], ["5ep", 2]], "warmup": 10}, {19: 1, 20: 0.5, 50: 2, 150: 2}),
        ("exponential", {"gamma": 0.25}, {5: 0.5, 20: 0.0625, 150: 0.25**10}),
        ("wsd", {"warmup": 10}, {10: 1, 80: 1, 90: 0.5, 100: 0}),
        ("wsd", {"shape": "sqrt", "min_lr": 0.2}, {85: 0.6, 150: 0.2}),
        ("inverse_sqrt", {"warmup": 10}, {10: 1, 40: 0.5, 90: 1 / 3}),
        ("cosine_restarts", {"gamma": 0.5}, {25: 0.5, 75: 0.125, 100: 0, 150: 0}),
        ("cyclic", {"warmup": 5}, {5: 1, 10: 0.5, 15: 0, 25: 1}),
    ],
)
def test_literal_values(option, keys, expected):
    found = rates(option, **keys)
    assert {t: found[t] for t in expected} == pytest.approx(expected, abs=1e-6)
    assert all(type(rate) is float for rate in found)


CYCLE = {"base_lr": 0.1, "max_lr": 1, "step_size_up": 7, "step_size_down": 12}
OURS = {"min_lr": 0.1, "up": 7, "down": 12}


@pytest.mark.parametrize(
    ("option", "keys", "cls", "theirs"),
    [
        ("cosine", {"min_lr": 0.1}, torchs.CosineAnnealingLR, {"T_max": 100, "eta_min": 0.1}),
        ("poly", {}, torchs.PolynomialLR, {"total_iters": 100, "power": 0.9}),
        ("linear", {}, torchs.LinearLR, {"start_factor": 1, "end_factor": 0, "total_iters": 100}),
        ("step", {"every": 7, "gamma": 0.5}, torchs.StepLR, {"step_size": 7, "gamma": 0.5}),
        ("multistep", {}, torchs.MultiStepLR, {"milestones": [60, 85]}),
        ("exponential", {"every": 1}, torchs.ExponentialLR, {"gamma": 0.9}),
        (
            "cosine_restarts",
            {"period": 9, "period_mult": 2},
            torchs.CosineAnnealingWarmRestarts,
            {"T_0": 9, "T_mult": 2},
        ),
        ("cyclic", OURS, torchs.CyclicLR, CYCLE),
        ("cyclic", {**OURS, "mode": "Triangular2"}, torchs.CyclicLR, {**CYCLE, "mode": "triangular2"}),
        (
            "cyclic",
            {**OURS, "mode": "exp_range", "gamma": 0.98},
            torchs.CyclicLR,
            {**CYCLE, "mode": "exp_range", "gamma": 0.98},
        ),
        ("one_cycle", {}, torchs.OneCycleLR, {"max_lr": 1, "total_steps": 100}),
        (
            "one_cycle",
            {"anneal_strategy": "linear"},
            torchs.OneCycleLR,
            {"max_lr": 1, "total_steps": 100, "anneal_strategy": "linear"},
        ),
    ],
)
def test_against_torch(option, keys, cls, theirs):
    plain = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1, momentum=0.9)
    assert rates(option, 99, **keys) == pytest.approx(trace(plain, cls(plain, **theirs), 99), abs=1e-9)


@pytest.mark.parametrize(("name", "key"), [("SGD", "momentum"), ("Adam", "betas")])
@pytest.mark.parametrize("option", ["cyclic", "one_cycle"])
def test_momentum_cycles_as_in_torch_and_only_on_request(option, name, key):
    plain = getattr(torch.optim, name)([nn.Parameter(torch.ones(1))])
    theirs = torchs.CyclicLR(plain, 0, 1, 10) if option == "cyclic" else torchs.OneCycleLR(plain, 1, 100)
    chosen = f"optimizer={name.lower()}", f"schedule={option}"
    found = trace(*build(net(), *chosen, "schedule.cycle_momentum=true"), 99, key)
    torch.testing.assert_close(found, trace(plain, theirs, 99, key))
    assert len(set(trace(*build(net(), *chosen), 99, key))) == 1


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("seed", range(3))
def test_plateau_against_torch(mode, seed):
    keys = {"mode": mode, "factor": 0.5, "patience": 2, "cooldown": seed, "threshold": 0.05, "min_lr": 1e-3}
    optimizer, ours = build(net(), "optimizer=sgd", "schedule=plateau", *(f"schedule.{k}={v}" for k, v in keys.items()))
    plain = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.1)
    theirs, draw = torchs.ReduceLROnPlateau(plain, **keys), random.Random(seed)
    for _ in range(60):
        metric = draw.random()
        ours.step(metric=torch.tensor(metric)), theirs.step(metric)
        assert optimizer.param_groups[0]["lr"] == pytest.approx(plain.param_groups[0]["lr"])
    assert ours.last_epoch == 0
    assert optimizer.param_groups[0]["lr"] == pytest.approx(1e-3)


@pytest.mark.parametrize(
    "spelling", [50, "50", 0.5, "50%", "50 %", "5ep", "5 epochs", "5EP", "50 steps", 5e1, "4.95ep"]
)
def test_spellings_of_one_duration(spelling):
    assert rates("constant", 60, warmup=spelling) == rates("constant", 60, warmup=50)


@pytest.mark.parametrize(
    ("overrides", "needed"),
    [((), "total_steps"), (("schedule=constant", "schedule.warmup=1ep"), "steps_per_epoch")],
)
def test_a_missing_length_is_named(overrides, needed):
    with pytest.raises(ConfigError, match=f"Pass {needed}"):
        build(net(), *overrides, total=None, per_epoch=None)


@pytest.mark.parametrize("total", [0, -1, 2.5, math.inf, "100", True])
def test_a_bad_length_is_refused(total):
    with pytest.raises(ConfigError, match="total_steps"):
        build(net(), total=total)


def test_a_milestone_after_the_end_warns():
    with pytest.warns(ConfigWarning, match="the run ends at update 100"):
        build(net(), "schedule=multistep", "schedule.milestones=[30ep]")


def test_the_floor_scales_with_each_group():
    optimizer, scheduler = build(
        vit_tiny(), "grouping=layer_decay", "grouping.layer_decay=0.65", "schedule.min_lr=1e-5"
    )
    stem = []
    for _ in range(120):
        stem.append(settings(optimizer)["cls_token"][0])
        scheduler.step()
    assert (max(stem), stem[0], stem[-1]) == pytest.approx((3.697e-6, 3.697e-6, 3.697e-8), rel=1e-3)


@pytest.mark.parametrize("option", options("schedule"))
def test_ratios_hold_and_rates_stay_in_bounds(option):
    draw = random.Random(option)
    for _ in range(5):
        cfg = config(f"schedule={option}", "+grouping.rules={slow:{match:'0',lr_mult:0.125}}")
        floor, warmup, total = draw.choice([0, 1e-5]), draw.randrange(10), draw.randrange(40, 80)
        cfg["schedule"].update(min_lr=floor, warmup=warmup, interval=draw.choice(["step", "epoch"]))
        cfg["schedule"].update({"steps": [["50%", 1e-4]]} if option == "piecewise" else {})
        optimizer, scheduler = hydra_optim.build(cfg, net(), total_steps=total, steps_per_epoch=5)
        head = []
        for _ in range(total + 10):
            found = settings(optimizer)
            head.append(found["5.weight"][0])
            assert found["0.weight"][0] == head[-1] / 8
            scheduler.step(metric=1.0), scheduler.step()
        assert all(floor * 0.999 <= rate <= 1.0001e-3 for rate in head[warmup + 5 :])
        assert option == "plateau" or len(set(head[total:])) == 1


def test_weight_decay_moves_as_in_dino_and_exempt_groups_stay_at_zero():
    optimizer, scheduler = build(net(), "optimizer.weight_decay=0.04", "schedule.final_weight_decay=0.4")
    for t in range(110):
        found = settings(optimizer)
        assert found["3.weight"][1] == pytest.approx(0.4 - 0.18 * (1 + math.cos(math.pi * min(t, 100) / 100)))
        assert found["3.bias"][1] == 0
        scheduler.step()
