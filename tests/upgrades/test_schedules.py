"""Schedulers and staged models as 39c92b5 stored them after four updates. The oracle is how that release went on."""

import copy
import json
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from torch import nn

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.errors import ConfigWarning
from hydra_optim.schedules import options
from tests.schedules.configs import config

pytestmark = pytest.mark.quick

STORED = Path(__file__).parents[1] / "stored/39c92b5/schedules"
CASES = torch.load(STORED / "states.pt")


def pickled(name):
    return torch.load(STORED / "pickled.pt", weights_only=False)[name]


def built(name, model):
    cfg = config(*CASES[name]["overrides"])
    return model, *hydra_optim.build(cfg, model, total_steps=12, steps_per_epoch=4)


def assert_goes_on_as_in_the_release(name, model, optimizer, scheduler):
    for t, expected in enumerate(CASES[name]["settings"], 4):
        groups = optimizer.param_groups
        found = [[g["lr"], g["weight_decay"], g["betas"][0] if "betas" in g else g["momentum"]] for g in groups]
        torch.testing.assert_close(found, expected, rtol=1e-12, atol=0)
        inputs = torch.arange(12.0).reshape(4, 3).add(t).sin()
        model.train()(inputs).sub(inputs[:, :2]).square().mean().backward()
        optimizer.step(), scheduler.step(), scheduler.step(metric=1.0), optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), CASES[name]["weights"])


@pytest.mark.parametrize("name", CASES)
def test_state_dicts(name):
    run = built(name, nn.Sequential(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 2)))
    for part, state in zip(run, copy.deepcopy(CASES[name]["states"]), strict=True):
        part.load_state_dict(state)
    assert_goes_on_as_in_the_release(name, *run)


def test_whole_pickles_also_after_they_are_pickled_again():
    for name, run in torch.load(STORED / "pickled.pt", weights_only=False).items():
        assert_goes_on_as_in_the_release(name, *pickle.loads(pickle.dumps(run)))
        assert_goes_on_as_in_the_release(name, *run)


def test_a_new_build_knows_the_old_marks_on_a_model():
    run = built("stages", pickled("stages")[0])
    for part, state in zip(run, copy.deepcopy(CASES["stages"]["states"]), strict=True):
        part.load_state_dict(state)
    assert_goes_on_as_in_the_release("stages", *run)

    model = pickled("frozen norm")[0].requires_grad_()
    hydra_optim.build(config(), model, total_steps=12)
    model.train()(torch.randn(4, 3))
    assert model[1].num_batches_tracked == 1 and not model[1]._forward_hooks


def test_todays_pickle_names_no_class_of_the_schedules_but_the_scheduler():
    scheduler = options.cosine(torch.optim.SGD([nn.Parameter(torch.ones(1))]), total_steps=9)
    paths = {path for op, path, _ in pickletools.genops(pickle.dumps(scheduler, 2)) if op.name == "GLOBAL"}
    assert {path for path in paths if "hydra_optim" in path} == {"hydra_optim.schedules.scheduler Scheduler"}


def test_a_state_of_the_first_release_differs_only_where_later_keys_are_set():
    def cosine(**keys):
        return options.cosine(torch.optim.SGD([torch.ones(1)]), total_steps=100, warmup=20, **keys)

    keys = {"warmup": 20, "warmup_lr": None, "min_lr": 0.0, "interval": "step", "final_weight_decay": None}
    saved = {"schedule": "cosine", **{f"schedule.{name}": value for name, value in keys.items()}}
    saved.update(total_steps=100, steps_per_epoch=None)
    state = {**cosine().state_dict(), "version": 1, "config": json.dumps(saved)}
    cosine().load_state_dict(state)
    with pytest.warns(ConfigWarning, match="warmup_mode before -> jump"):
        cosine(warmup_mode="jump").load_state_dict(state)
    with pytest.raises(ConfigError, match="format version 3"):
        cosine().load_state_dict({**state, "version": 3})
