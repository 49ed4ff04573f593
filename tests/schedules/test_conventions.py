"""The ways in which other projects join a warm-up, a curve and a floor."""

import math

import pytest
import torch
from timm.scheduler import CosineLRScheduler, PolyLRScheduler
from torch import nn

from hydra_optim import ConfigError
from hydra_optim.errors import ConfigWarning
from hydra_optim.schedules import options

pytestmark = pytest.mark.quick


def sgd(*lrs):
    return torch.optim.SGD([{"params": [nn.Parameter(torch.ones(1))], "lr": lr} for lr in lrs], lr=lrs[0])


def scheduler_of(option, *lrs, total=100, per_epoch=10, **keys):
    return getattr(options, option)(sgd(*lrs or [1.0]), total_steps=total, steps_per_epoch=per_epoch, **keys)


def cosine(progress):
    return (1 + math.cos(math.pi * progress)) / 2


@pytest.mark.parametrize(
    ("option", "keys", "expected"),
    [
        ("cosine", {"warmup_mode": "inside"}, {0: 0.1, 10: (0.1 + cosine(0.2)) / 2, 20: cosine(0.2), 50: 0.5}),
        ("cosine", {"warmup_mode": "jump"}, {0: 0.1, 10: 0.55, 19: 0.955, 20: cosine(0.2), 50: 0.5}),
        ("cosine", {"warmup_mode": "multiply"}, {0: 0.1, 10: 0.55 * cosine(0.1), 20: cosine(0.2)}),
        ("cosine", {"warmup_shape": "constant"}, {0: 0.1, 19: 0.1, 20: 1, 60: 0.5}),
        ("linear", {"interval": "epoch"}, {5: 0.1, 15: 0.55, 29: 1, 30: 0.875}),
        ("linear", {"interval": "epoch", "warmup_interval": "step"}, {5: 0.325, 15: 0.775, 29: 1, 30: 0.875}),
        (
            "linear",
            {"interval": "epoch", "warmup_interval": "step", "warmup_mode": "multiply"},
            {5: 0.325, 15: 0.775 * 0.9, 29: 0.8},
        ),
        (
            "linear",
            {"interval": "epoch", "warmup_interval": "step", "warmup_mode": "inside", "warmup": 25},
            {5: 0.24, 25: 0.8, 29: 0.8, 30: 0.7},
        ),
        ("constant", {"warmup_lr": None, "warmup_factor": 0.2}, {0: 0.2, 10: 0.6, 20: 1}),
        ("step", {"warmup_mode": "jump", "every": 30}, {29: 1, 30: 0.1, 60: 0.01}),
        ("multistep", {"warmup_end_lr": 1.1}, {10: 0.6, 19: 1.05, 20: 1, 60: 0.1}),
        ("wsd", {"warmup_mode": "inside"}, {20: 1, 80: 1, 90: 0.5, 100: 0}),
        ("poly", {"warmup_mode": "inside", "power": 1, "duration": 200}, {20: 0.9, 99: 0.505}),
    ],
)
def test_literal_values(option, keys, expected):
    scheduler = scheduler_of(option, **{"warmup": 20, "warmup_lr": 0.1, **keys})
    assert {t: scheduler.factor(t) for t in expected} == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(("mode", "prefix"), [("jump", False), ("before", True)])
@pytest.mark.parametrize(("option", "timms"), [("cosine", CosineLRScheduler), ("poly", PolyLRScheduler)])
def test_shared_limits_equal_timm_in_every_group(option, timms, mode, prefix):
    lrs = 1.0, 0.1, 0.001  # the last lies below both limits
    power = {"power": 2} if option == "poly" else {}
    ours = scheduler_of(
        option, *lrs, warmup=20, warmup_lr=0.02, min_lr=0.01, warmup_mode=mode, shared_limits=True, **power
    )
    length = 80 if prefix else 100
    theirs = timms(sgd(*lrs), length, lr_min=0.01, warmup_t=20, warmup_lr_init=0.02, warmup_prefix=prefix, **power)
    for t in range(110):
        theirs.step(t)
        assert ours.get_last_lr() == pytest.approx([group["lr"] for group in theirs.optimizer.param_groups], rel=1e-9)
        ours.step()


def test_shared_limits_leave_a_learning_rate_of_zero_alone():
    assert scheduler_of("cosine", 1.0, 0.0, warmup=5, warmup_lr=0.1, shared_limits=True).get_last_lr() == [0.1, 0]


def test_an_end_of_warmup_that_nothing_aims_at_is_refused():
    with pytest.raises(ConfigError, match="warmup_end_lr has no effect"):
        scheduler_of("linear", warmup_shape="constant", warmup_end_lr=1)


def test_a_period_grows_by_less_than_an_update_a_cycle():
    scheduler = scheduler_of("cosine_restarts", period=4, period_mult=1.1)
    assert [t for t in range(45) if scheduler.factor(t) == 1] == [0, 4, 8, 13, 18, 24, 30, 37]


@pytest.mark.parametrize("mode", ["before", "inside", "jump", "multiply"])
@pytest.mark.parametrize(("option", "keys"), [("multistep", {"milestones": [10]}), ("piecewise", {"steps": [[10, 1]]})])
def test_a_milestone_inside_the_warmup_is_refused(option, keys, mode):
    with pytest.raises(ConfigError, match=r"the warm-up lasts until update 20.*write 30ep"):
        scheduler_of(option, warmup=20, warmup_mode=mode, **keys)


@pytest.mark.parametrize(
    ("option", "key", "value"),
    [
        ("multistep", "milestones", lambda time: [30, time]),
        ("piecewise", "steps", lambda time: [[time, 0.9]]),
        ("step", "every", lambda time: time),
    ],
)
def test_epochs_without_their_unit_are_refused(option, key, value):
    lengths = {"total": 90 * 500, "per_epoch": 500}
    with pytest.raises(ConfigError, match=r"write 60ep. If you do mean updates, write 60steps"):
        scheduler_of(option, **lengths, **{key: value(60)})
    for meant in ("60steps", "60ep", 6000):
        assert scheduler_of(option, **lengths, **{key: value(meant)}).factor(0) == 1


@pytest.mark.parametrize(
    ("option", "keys"),
    [
        ("cyclic", {"interval": "epoch", "total": 50}),
        ("cyclic", {"interval": "epoch", "total": 5 * 10**8, "per_epoch": 10**8}),
        ("constant", {"warmup": "100%", "warmup_shape": "constant"}),
    ],
)
def test_a_schedule_that_stays_far_from_its_peak_is_refused(option, keys):
    with pytest.raises(ConfigError, match=r"never nears optimizer.lr=1"):
        scheduler_of(option, **keys)


@pytest.mark.parametrize(
    ("option", "keys"), [("cyclic", {"up": "300%"}), ("piecewise", {"steps": [[0, 0.01]]}), ("one_cycle", {"total": 1})]
)
def test_one_that_is_low_on_purpose_or_in_a_smoke_test_only_warns(option, keys):
    with pytest.warns(ConfigWarning, match=r"never nears optimizer.lr=1"):
        scheduler_of(option, **keys)


@pytest.mark.parametrize(
    ("keys", "lrs"),
    [
        ({"warmup": 5}, [0.2, 0.4, 0.6, 0.8, 1, 1]),
        ({"warmup": 3, "warmup_shape": "constant"}, [0.2, 0.2, 1, 1, 1, 1]),
        ({"warmup": "3ep", "interval": "epoch"}, [0.2, 0.2, 0.6, 0.6, 1, 1]),
        ({"warmup": 1}, [1, 1, 1, 1, 1, 1]),
    ],
)
def test_an_inclusive_warmup_arrives_on_its_last_update(keys, lrs):
    scheduler = options.constant(sgd(1.0), steps_per_epoch=2, warmup_factor=0.2, warmup_inclusive=True, **keys)
    assert [scheduler.factor(t) for t in range(6)] == pytest.approx(lrs)


@pytest.mark.parametrize(("rounding", "updates"), [("nearest", 10), ("up", 11)])
def test_a_share_of_the_run_can_be_rounded_up(rounding, updates):
    scheduler = options.constant(sgd(1.0), total_steps=102, warmup="10%", warmup_rounding=rounding)
    assert scheduler.factor(updates - 1) < scheduler.factor(updates) == 1


def test_a_shared_min_lr_leaves_each_group_its_own_start():
    keys = {"warmup": 2, "warmup_factor": 0.5, "min_lr": 0.01, "shared_min_lr": True}
    scheduler = options.cosine(sgd(1.0, 0.1), total_steps=12, **keys)
    lrs = [lr for t in (0, 7, 12) for lr in scheduler.lrs_at(t)]
    assert lrs == pytest.approx([0.5, 0.05, 0.505, 0.055, 0.01, 0.01])
