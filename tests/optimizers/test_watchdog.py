"""Training that has silently stopped is an error, and what only looks like it stays quiet."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks

from hydra_optim import ConfigError
from hydra_optim.errors import Diverged
from tests.helpers import Holder, advance, give_gradients, net
from tests.optimizers.support import build

pytestmark = pytest.mark.quick

CONSTANT = "schedule=constant"


def unfreeze(model):
    model[0].requires_grad_(True)
    return "0.weight, 0.bias", model[0]


def add_module(model):
    model[4].adapter = nn.Linear(2, 2)
    return "4.adapter.weight, 4.adapter.bias", model[4].adapter


def replace_head(model):
    model[5] = nn.Linear(16, 2)
    return "5.weight, 5.bias", model[5]


@pytest.mark.parametrize(("change", "steps_before"), [(unfreeze, 0), (add_module, 2), (replace_head, 1)])
def test_a_parameter_that_nothing_trains_is_an_error_until_it_is_added(change, steps_before):
    hooks = len(_global_optimizer_pre_hooks)
    optimizer, _ = build(model := net(), CONSTANT, "grouping.freeze='0'")
    advance(model, optimizer, None, range(steps_before))
    names, module = change(model)
    never_stepped = torch.optim.SGD(module.parameters())
    with pytest.raises(ConfigError, match=f"Nothing trains {names}: "):
        advance(model, optimizer, None, range(23))
    optimizer.add_param_group({"params": never_stepped.param_groups[0]["params"]})
    advance(model, optimizer, None, range(23))
    assert len(_global_optimizer_pre_hooks) == hooks


def test_lora_after_build_is_an_error():
    from peft import LoraConfig, get_peft_model

    optimizer, _ = build(model := net(), CONSTANT)
    wrapped = get_peft_model(model, LoraConfig(target_modules=["3"]))
    with pytest.raises(ConfigError, match=r"Nothing trains 3.lora_B.default.weight: "):
        for _ in range(21):
            wrapped(torch.ones(2, 3, 4, 4)).sum().backward()
            optimizer.step(), wrapped.zero_grad()


@pytest.mark.parametrize("has_optimizer", [False, True])
def test_freezing_all_that_we_hold_is_an_error_unless_something_else_trains(has_optimizer):
    """As prompt tuning does, whose new parameters are outside the model that we were given."""
    optimizer, _ = build(model := net(), CONSTANT)
    wrapped = Holder(base=model.requires_grad_(False), prompt=nn.Embedding(2, 2))
    other = torch.optim.SGD(wrapped.prompt.parameters())

    def train():
        for step in range(45):
            give_gradients(wrapped, step)
            optimizer.step()
            if has_optimizer and step % 5 == 4:
                other.step()

    if has_optimizer:
        train()
    else:
        with pytest.raises(ConfigError, match=r"All parameters of this optimizer were frozen.*peft_config"):
            train()


def by_torch(every=1, **keys):
    def make(module):
        other = torch.optim.AdamW(module.parameters(), **keys)
        return lambda step: other.step() if step % every == every - 1 else None

    return make


def by_ours(module):
    other, _ = build(module, CONSTANT, "optimizer.lr=0")
    return lambda step: other.step()


def as_a_teacher(module):
    student = copy.deepcopy(module)
    nn.init.ones_(student.weight), nn.init.ones_(student.bias)
    pairs = list(zip(module.parameters(), student.parameters(), strict=True))
    return lambda step: [teacher.data.lerp_(other.data, 1e-4) for teacher, other in pairs]


def with_its_loss_switched_off(module):
    return lambda step: module.zero_grad(set_to_none=False)


@pytest.mark.parametrize(
    "trainer",
    [by_torch(), by_torch(every=16), by_torch(lr=0.0, fused=True), by_ours, as_a_teacher, with_its_loss_switched_off],
    ids=["a GAN", "every few updates", "in its warm-up", "ours", "EMA", "no loss yet"],
)
def test_all_is_quiet_where_something_else_trains_it(trainer):
    optimizer, _ = build(model := net(), CONSTANT, "grouping.freeze='0'")
    step_other = trainer(model[0].requires_grad_(True))
    for step in range(45):
        give_gradients(model, step)
        step_other(step)
        optimizer.step()
    assert not torch.equal(model[3].weight, net()[3].weight)


@pytest.mark.parametrize("as_on_an_accelerator", [False, True])
@pytest.mark.parametrize("overrides", ["clip=global_norm", "optimizer=lamb", "optimizer=nadam clip=value"])
def test_the_25th_skipped_update_in_a_row_has_diverged(overrides, as_on_an_accelerator, monkeypatch):
    monkeypatch.setattr("hydra_optim.optimizers.layout.one_at_a_time", lambda device: not as_on_an_accelerator)
    first, _ = build(model := nn.Linear(2, 2), CONSTANT, *overrides.split())
    advance(model, first, None, range(3))
    optimizer, _ = build(model, CONSTANT, *overrides.split())
    optimizer.load_state_dict(first.state_dict())
    for scale in [*[math.nan] * 24, 1, *[math.inf] * 24]:
        give_gradients(model, 0, scale)
        optimizer.step()
    assert optimizer.skipped_in_a_row == 24
    with pytest.raises(Diverged, match="at update 53: 25 gradients in a row weren't finite"):
        optimizer.step()


@pytest.mark.parametrize("unscale", [False, True])
def test_a_grad_scaler_may_take_long_to_find_its_scale_but_not_for_ever(unscale):
    optimizer, _ = build(model := nn.Linear(1, 1, bias=False), CONSTANT)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**60)

    def update(factor):
        scaler.scale(model.weight.half().float().sum() * factor).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        return optimizer.skipped

    assert sum(update(1) for _ in range(50)) == 45
    with pytest.raises(Diverged, match="100 gradients in a row"):
        for _ in range(100):
            update(math.nan)


def test_a_healthy_run_reads_one_skip_flag_in_25(monkeypatch):
    monkeypatch.setattr("hydra_optim.optimizers.layout.one_at_a_time", lambda device: False)
    optimizer, _ = build(model := nn.Linear(2, 2), CONSTANT, "clip=global_norm")
    reads = []
    monkeypatch.setattr(torch.Tensor, "__bool__", lambda flag: reads.append(flag) or flag.item() != 0)
    advance(model, optimizer, None, range(60))
    assert len(reads) == 2
