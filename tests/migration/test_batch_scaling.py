"""`optimizer.base_batch_size` and `optimizer.batch_scaling`."""

import copy

import numpy as np
import pytest

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.errors import ConfigWarning
from hydra_optim.migration.recipe import target_of
from tests.helpers import Tiny

pytestmark = pytest.mark.quick


def scaled(scaling, schedule=None, base=64):
    rules = {"bias": {"match": "fc.bias", "lr": 0.3}, "norm": {"match": "encoder.1", "lr_mult": 2}}
    cosine = {"_target_": target_of("schedule", "cosine"), "warmup": 4, "warmup_lr": 0.01, "min_lr": 0.02}
    return {
        "optimizer": {"_target_": target_of("optimizer", "sgd"), "base_batch_size": base, "batch_scaling": scaling},
        "grouping": {"_target_": target_of("grouping", "backbone_head"), "head_lr": 0.2, "rules": rules},
        "schedule": schedule or cosine,
    }


def curves(cfg, batch_size):
    _, scheduler = hydra_optim.build(cfg, Tiny(4), total_steps=10, batch_size=batch_size)
    return np.array([scheduler.lrs_at(update) for update in range(11)])


@pytest.mark.parametrize(
    "schedule",
    [
        None,
        {"_target_": target_of("schedule", "piecewise"), "steps": [[6, 0.05]], "warmup": 2, "warmup_end_lr": 0.2},
        {"_target_": target_of("schedule", "linear"), "warmup": 2, "min_lr": 0.005, "shared_limits": True},
    ],
)
@pytest.mark.parametrize(("scaling", "batch_size", "factor"), [("linear", 16, 0.25), ("sqrt", np.int64(256), 2)])
def test_every_group_is_scaled_at_every_update(schedule, scaling, batch_size, factor):
    cfg = scaled(scaling, schedule)
    before = copy.deepcopy(cfg)
    assert curves(cfg, batch_size) == pytest.approx(factor * curves(scaled("none", schedule), 64))
    assert cfg == before


def test_the_plan_shows_the_scaling():
    plan = hydra_optim.plan(scaled("linear"), Tiny(4), batch_size=128)
    assert plan.to_dict()["tensors"]["fc.bias"]["lr"] == 0.6
    assert (
        "times 2, by linear scaling from a batch of 64 to 128: optimizer.lr=0.2, schedule.warmup_lr=0.02, "
        "schedule.min_lr=0.04."
    ) in " ".join(str(plan).split())


def test_only_a_known_batch_that_differs_gets_a_warning():
    unscaled = curves(scaled("none"), None)
    assert (curves(scaled("none", base=None), 32) == unscaled).all()
    with pytest.warns(ConfigWarning, match="batch of 64, and the batch is 32") as caught:
        assert (curves(scaled("none"), 32) == unscaled).all()
    assert len(caught) == 1


def test_the_learning_rates_of_a_users_own_scheduler_cannot_be_scaled():
    schedule = {"_target_": "torch.optim.lr_scheduler.CosineAnnealingLR", "T_max": 9, "eta_min": 1e-3}
    with pytest.raises(ConfigError, match=r"scale schedule\.eta_min"):
        hydra_optim.build(scaled("linear", schedule), Tiny(4), batch_size=128)


@pytest.mark.parametrize(
    ("base", "batch_size", "message"),
    [(64, None, "Pass batch_size"), (None, 8, "needs optimizer.base_batch_size"), (64, 0, "=0"), (64, True, "=True")],
)
def test_scaling_needs_both_batches(base, batch_size, message):
    with pytest.raises(ConfigError, match=message):
        curves(scaled("linear", base=base), batch_size)
