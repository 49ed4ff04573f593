"""What a built-in algorithm has to give, and what it then gets; and Lion, which was added that way."""

import subprocess
import sys

import pytest
import timm.optim
import torch
from torch import nn

from hydra_optim import ConfigError
from hydra_optim.optimizers.algorithms.adam import Adam
from hydra_optim.optimizers.algorithms.base import BuiltIn
from hydra_optim.optimizers.clip import GlobalNorm
from hydra_optim.optimizers.optimizer import Optimizer
from tests.commands import ROOT
from tests.helpers import EXACT, Holder, advance, assert_same_weights, give_gradients, net
from tests.optimizers.support import build

pytestmark = pytest.mark.quick


class MeanGradient(BuiltIn):
    """Steps by the mean of all gradients so far."""

    all_state_keys = ("sum", "step")

    def __init__(self, params):
        super().__init__(params, {"lr": 1.0})

    def update(self, batch, scaling):
        for weight, gradient, total, step in zip(
            batch.weights, batch.gradients(), batch.state("sum"), batch.state("step"), strict=True
        ):
            weight -= batch.lr * total.add_(gradient) / step


@pytest.mark.parametrize("as_on_an_accelerator", [False, True])
def test_state_keys_and_an_update_get_clipping_skipping_counting_and_masters(as_on_an_accelerator, monkeypatch):
    monkeypatch.setattr("hydra_optim.optimizers.layout.one_at_a_time", lambda device: not as_on_an_accelerator)
    weight = nn.Parameter(torch.zeros(2, dtype=torch.bfloat16))
    optimizer = Optimizer(MeanGradient, [weight], name="mean", clip=GlobalNorm(1.0, 2.0))
    for gradient in ([3, 4], [torch.nan, 0], [0, -2]):
        weight.grad = torch.tensor(gradient, dtype=torch.bfloat16)
        optimizer.step()
    assert optimizer.master_weight(weight).tolist() == pytest.approx([-0.6 - 0.3, -0.8 + 0.1], abs=1e-5)


def test_an_algorithm_that_lacks_something_never_runs_as_another():
    class WithoutUpdate(BuiltIn):
        all_state_keys = ("exp_avg", "exp_avg_sq", "step")

    class Variant(Adam):
        def update(self, batch, scaling): ...

    with pytest.raises(TypeError, match=r"abstract method.*update"):
        WithoutUpdate(net().parameters(), {"lr": 1})
    with pytest.raises(ConfigError, match="Variant has no Triton kernel"):
        Optimizer(Variant, net().parameters(), name="variant", backend="triton")
    with pytest.raises(ConfigError, match=r"not optimizer.algorithm.step\(\)"):
        build(net())[0].algorithm.step()


def test_every_algorithm_trains_without_triton():
    program = """
import sys; sys.modules["triton"] = None
import torch
from hydra_optim.optimizers import options, triton_kernels
assert not triton_kernels.HAS_TRITON
for make in (options.sgd, options.adamw, options.lamb, options.lion):
    weight = torch.ones(2, requires_grad=True)
    weight.sum().backward(); make([weight]).step()
    assert weight[0] < 1
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_lion_maximises_and_takes_complex_weights_as_timms_does():
    models = [Holder(w=nn.Parameter(torch.tensor([1 + 2j, -3j])), v=nn.Parameter(torch.ones(3))) for _ in range(2)]
    ours, _ = build(models[0], "optimizer=lion", "optimizer.lr=0.1", "optimizer.weight_decay=0.5", "grouping=none")
    theirs = timm.optim.Lion(models[1].parameters(), lr=0.1, weight_decay=0.5)
    for model, optimizer in zip(models, (ours, theirs), strict=True):
        optimizer.param_groups[0]["maximize"] = True
        for step in range(3):
            give_gradients(model, step)
            model.w.grad *= 1 - 2j
            optimizer.step()
    assert_same_weights(*models)


def test_lions_state_goes_to_timms_and_back():
    model, unbroken = net(), net()
    advance(unbroken, timm.optim.Lion(unbroken.parameters()), None, range(6))
    ours, theirs = build(model, "optimizer=lion", "grouping=none")[0], timm.optim.Lion(model.parameters())
    advance(model, ours, None, range(2))
    theirs.load_state_dict(ours.state_dict())
    advance(model, theirs, None, range(2, 4))
    ours.load_state_dict(theirs.state_dict())
    advance(model, ours, None, range(4, 6))
    assert_same_weights(model, unbroken, **EXACT)
    assert "caution" not in ours.param_groups[0]
