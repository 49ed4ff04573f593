"""Optimizers that earlier releases stored go on as they did in those releases.

Each case was saved after three updates, and has the weights that its release reached three updates later.
"""

import copy
import functools
import pickle

import pytest
import torch

import hydra_optim
from tests.commands import ROOT

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore:A penalty comes on top")]

every_release = pytest.mark.parametrize(("release", "count"), [("9905816", 5), ("39c92b5", 9)])


def cases_of(release):
    return torch.load(ROOT / f"tests/stored/{release}/optimizers/cases.pt", weights_only=False)


def assert_goes_on(name, case, model, optimizer):
    for seed in range(3, 6):
        model(torch.linspace(-1, seed, 24).view(6, 4).to(model[0].weight.dtype))
        for parameter in model.parameters():
            parameter.grad = (parameter.detach().float() * 3 + seed).sin().to(parameter.dtype)
        optimizer.step()
    # Another processor may round a bf16 weight the other way.
    tolerances = {"rtol": 1e-2, "atol": 1e-3} if "bfloat16" in name else {"rtol": 1e-5, "atol": 1e-6}
    assert_close = functools.partial(torch.testing.assert_close, **tolerances, msg=lambda text: f"{name}: {text}")
    assert_close(model.state_dict(), case["weights"])
    if "average" in case:
        with optimizer.averaged():
            assert_close(model.state_dict(), case["average"])


@every_release
def test_pickles_go_on_and_can_be_pickled_again(release, count):
    cases = cases_of(release)
    assert len(cases) == count
    for name, case in cases.items():
        assert_goes_on(name, case, *pickle.loads(pickle.dumps(case["objects"])))
        assert_goes_on(name, case, *case["objects"])


@every_release
@pytest.mark.parametrize("source", ["state dict", "state dict of the pickle"])
def test_state_dicts_load_without_a_warning_and_go_on(release, count, source):
    for name, case in cases_of(release).items():
        model = copy.deepcopy(case["objects"][0])
        optimizer, _ = hydra_optim.build(case["config"], model, total_steps=10)
        optimizer.load_state_dict(case["state_dicts"][1] if source == "state dict" else case["objects"][1].state_dict())
        if case["paused"]:
            optimizer.set_paused(map(model.get_parameter, case["paused"]))
        assert_goes_on(name, case, model, optimizer)
