"""The multi-tensor paths that an accelerator takes, run on the CPU; and Muon."""

import json
import math

import pytest
import timm.optim
import torch
from torch import nn

import hydra_optim
from hydra_optim.optimizers.backends import foreach
from hydra_optim.torch_private import TorchDispatchMode
from tests.helpers import Holder, advance, give_gradients
from tests.optimizers.support import build, compare, skips_without_a_trace

pytestmark = pytest.mark.quick


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr("hydra_optim.optimizers.layout.one_at_a_time", lambda device: False)


class Launches(TorchDispatchMode):
    """Counts the operations that aren't views, allocations or reads of a step counter."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_free = operator.is_view or any(word in str(operator) for word in ("empty", "_local_scalar", "unsafe_view"))
        self.count += not is_free
        return operator(*args, **(kwargs or {}))


def launches_in_a_step(layers, dtype, *overrides):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers))).to(dtype)
    optimizer, _ = build(model, *overrides)
    advance(model, optimizer, None, [0])
    give_gradients(model, 1)
    with Launches() as launches:
        optimizer.step()
    return launches.count


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "overrides",
    ["clip=adaptive", "clip=norm penalty=l1 optimizer.weight_decay=0", "optimizer=lamb optimizer.ema_decay=0.9"],
)
def test_launches_do_not_grow_with_the_parameters(overrides, dtype, as_on_an_accelerator):
    assert launches_in_a_step(4, dtype, *overrides.split()) == launches_in_a_step(12, dtype, *overrides.split())


def test_muons_launches_do_not_grow_with_parameters_or_groups(as_on_an_accelerator):
    def count(layers):
        rules = json.dumps({f"r{index}": {"match": str(index), "lr_mult": index + 2} for index in range(layers)})
        return launches_in_a_step(layers, torch.float32, "optimizer=muon", f"grouping.rules={rules}")

    assert count(5) == count(12)


def test_kernels_of_other_devices_are_not_trusted_to_unscale_or_skip(as_on_an_accelerator, monkeypatch):
    def forgetful(*lists, grad_scale=None, found_inf=None, **options):
        torch._fused_adamw_(*lists, **options)

    monkeypatch.setattr("hydra_optim.optimizers.algorithms.adam.fused_adamw_", forgetful)
    monkeypatch.setattr(foreach, "DEVICES_THAT_UNSCALE", ())
    compare("adamw", "global_norm")
    skips_without_a_trace("adamw", "global_norm", "none", torch.float32, math.nan)


def test_unfused_step_counters_stay_on_the_cpu():
    """The meta device stands in for an accelerator, whose counters would each be waited for."""
    from hydra_optim.optimizers.table import ParameterTable, TableSettings

    with torch.device("meta"):
        optimizer, _ = build(model := nn.Linear(2, 2), "optimizer.fused=false")
        optimizer.state[model.weight].update(step=3, exp_avg=torch.zeros(2, 2))
    ParameterTable(optimizer.algorithm, TableSettings(True, False, False, False), (), {})
    assert optimizer.state[model.weight]["step"].is_cpu and optimizer.state[model.weight]["exp_avg_sq"].is_meta


@pytest.mark.parametrize("batched", [False, True])
def test_muon_with_a_learning_rate_for_each_group_equals_timms(batched, monkeypatch):
    monkeypatch.setattr("hydra_optim.optimizers.layout.one_at_a_time", lambda device: not batched)
    shapes = [(16, 8), (16, 8), (8, 16), (16, 2, 2, 2), (16,), (16,), (2, 16)]

    def train(make):
        torch.manual_seed(0)
        model = nn.ParameterList(torch.randn(shape) for shape in shapes)
        groups = [
            {"params": [p], "lr": 0.01 * (index + 1), "weight_decay": 0.1 * index, "use_fallback": False}
            for index, p in enumerate(model)
        ]
        advance(model, make(groups), None, range(3))
        return model.state_dict()

    ours = train(lambda groups: hydra_optim.optimizers.options.muon(groups, nesterov=False))
    torch.testing.assert_close(ours, train(lambda groups: timm.optim.Muon(groups, eps=1e-8)), rtol=0, atol=1e-3)


@pytest.mark.parametrize("overrides", ["optimizer=muon", "optimizer=timm optimizer.name=adamuon"])
def test_muon_orthogonalises_each_expert_alone(overrides):
    blocks = (Holder(moe=Holder(weight=nn.Parameter(torch.zeros(8, 16, 16))), mix=nn.Linear(16, 16)) for _ in range(2))
    model = Holder(embed=nn.Embedding(9, 16), blocks=nn.ModuleList(blocks), head=nn.Linear(16, 4))
    optimizer, _ = build(model, *overrides.split(), "optimizer.lr=1")
    experts = model.blocks[0].moe.weight
    torch.manual_seed(0)
    experts.grad = torch.randn(8, 16, 16)
    apart = [nn.Parameter(torch.zeros(16, 16)) for _ in range(8)]
    for expert, gradient in zip(apart, experts.grad, strict=True):
        expert.grad = gradient.clone()
    algorithm = "adamuon" if "adamuon" in overrides else "muon"
    nesterov = optimizer.defaults["nesterov"]
    timm.optim.Muon(apart, lr=1, nesterov=nesterov, algo=algorithm).step()
    optimizer.step()
    assert torch.cosine_similarity(experts.flatten(), torch.stack(apart).flatten(), dim=0) > 0.99
    assert experts.norm().item() == pytest.approx(torch.stack(apart).norm().item(), rel=0.01)
    assert optimizer.state[experts]["momentum_buffer"].shape == (8, 16, 16)
