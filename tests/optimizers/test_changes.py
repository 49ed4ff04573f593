"""What users do to a model, or to the optimizer's groups, after `build`."""

import copy
import math
import sys
import types

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.optimizers import layout, step
from tests.helpers import EXACT, Holder, advance, assert_same_weights, give_gradients, net
from tests.optimizers.support import build, through_a_file


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [3, 500])
@pytest.mark.parametrize("option", ["sgd", "adamw", "lamb", "adafactor", "rmsprop"])
def test_a_resized_parameter_is_an_error_until_its_state_is_dropped(option, rows, dtype):
    model = Holder(head=nn.Linear(4, 4), embed=nn.Embedding(6, 4)).to(dtype)
    optimizer, _ = build(model, f"optimizer={option}", "schedule=constant")
    advance(model, optimizer, None, [0])
    model.embed.weight.data = torch.ones(rows, 4, dtype=dtype)
    before = copy.deepcopy(model)
    for _ in range(2):
        with pytest.raises(ConfigError, match=rf"embed.weight now has the shape \({rows}, 4\).* made for \(6, 4\)"):
            advance(model, optimizer, None, [1])
    assert_same_weights(model, before, **EXACT)
    del optimizer.state[model.embed.weight]
    advance(model, optimizer, None, range(40))
    assert not torch.equal(model.embed.weight, before.embed.weight)


def test_a_view_of_the_same_memory_in_another_shape_is_noticed():
    optimizer, _ = build(model := nn.Linear(4, 6))
    advance(model, optimizer, None, [0])
    model.weight.data = model.weight.data[:3]
    with pytest.raises(ConfigError, match="weight now has the shape"):
        advance(model, optimizer, None, [1])


@pytest.mark.parametrize("torch_has_guards", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        lambda tensor: tensor[:3],
        lambda tensor: tensor[None],
        lambda tensor: tensor.T,
        lambda tensor: tensor.view(torch.float16),
        lambda tensor: tensor.to("meta"),
        lambda tensor: tensor.to_sparse(),
    ],
    ids=["rows", "dimensions", "strides", "dtype", "device", "sparse"],
)
def test_each_change_of_layout_is_found_and_never_taken_as_usual(change, torch_has_guards, monkeypatch):
    if not torch_has_guards:
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards", raising=False)
    bias, weight = torch.ones(4), torch.ones(4, 4, dtype=torch.bfloat16)
    expected = layout.ExpectedLayouts([bias, weight])
    for _ in range(2):
        assert expected.mismatches([bias, change(weight)]) == [1]
        assert expected.mismatches([bias, change(weight)]) == [1]
        assert expected.mismatches([bias.clone(), nn.Parameter(weight)]) == []


def test_a_gradient_left_from_before_a_resize_is_an_error():
    optimizer, _ = build(model := nn.Linear(4, 6))
    give_gradients(model, 0)
    model.weight.data = torch.ones(600, 4)
    with pytest.raises(ConfigError, match=r"weight is \(600, 4\).* gradient is \(6, 4\)"):
        optimizer.step()


def test_state_that_the_user_resized_too_goes_on():
    optimizer, _ = build(model := nn.Linear(4, 6, bias=False))
    advance(model, optimizer, None, [0])
    model.weight.data = model.weight.data[:3].clone()
    state = optimizer.state[model.weight]
    state.update({key: state[key][:3].clone() for key in ("exp_avg", "exp_avg_sq")})
    advance(model, optimizer, None, [1])
    assert state["step"] == 2


def test_two_modules_with_the_same_names_keep_their_own_state():
    def start():
        both = Holder(own=nn.Linear(3, 3), other=nn.Linear(3, 3))
        optimizer, _ = build(both.own)
        optimizer.add_param_group({"params": both.other.named_parameters()})
        return both, optimizer

    (first, saved), (second, loaded) = start(), start()
    advance(first, saved, None, range(2))
    loaded.load_state_dict(through_a_file(saved.state_dict()))
    for one, other in zip(first.parameters(), second.parameters(), strict=True):
        torch.testing.assert_close(loaded.state[other], saved.state[one], **EXACT)


@pytest.mark.parametrize("how", ["copied group", "copied group of equal length", "append", "insert"])
@pytest.mark.parametrize("option", ["adamw", "timm optimizer.name=lion"])
def test_parameters_that_join_an_existing_groups_settings(option, how):
    def start():
        model = Holder(net=net(), late=nn.Parameter(torch.ones(4, 4)), also=nn.Parameter(torch.ones(4, 4)))
        optimizer, _ = build(
            model.net, *f"optimizer={option}".split(), "optimizer.lr=0.1", "optimizer.weight_decay=0.5"
        )
        advance(model, optimizer, None, [0])
        group = optimizer.param_groups[0]
        if how == "append":
            group["params"].append(model.late)
        elif how == "insert":
            group["params"].insert(0, model.late)
        else:
            more = [model.also, nn.Parameter(torch.ones(2))] if "equal" in how else []
            optimizer.add_param_group({**group, "params": [model.late, *more]})
        return model, optimizer

    (model, optimizer), (twin, loaded) = start(), start()
    advance(model, optimizer, None, [1])
    give_gradients(model, 1)
    torch.testing.assert_close(model.late.data, 0.95 - 0.1 * model.late.grad.sign())
    names = {id(p): name for g in optimizer.param_groups for name, p in zip(g["param_names"], g["params"], strict=True)}
    assert (names[id(model.late)], names[id(model.net[3].weight)]) == ("unnamed.0", "3.weight")
    loaded.load_state_dict(through_a_file(optimizer.state_dict()))
    torch.testing.assert_close(loaded.state[twin.late], optimizer.state[model.late], **EXACT)


def test_a_copied_group_keeps_a_learning_rate_of_its_own():
    optimizer, scheduler = build(net(), "schedule=constant")
    optimizer.add_param_group({**optimizer.param_groups[0], "params": [nn.Parameter(torch.ones(2))], "lr": 0.5})
    scheduler.step()
    assert optimizer.param_groups[-1]["lr"] == 0.5


@pytest.mark.parametrize("option", ["adamw", "lamb", "lion", "nadam"])
def test_a_paused_parameter_is_as_if_frozen(option):
    overrides = f"optimizer={option}", "optimizer.weight_decay=0.1", "clip=global_norm", "optimizer.ema_decay=0.9"
    paused, frozen = net(dtype=torch.bfloat16), net(dtype=torch.bfloat16)
    optimizer, other = build(paused, *overrides)[0], build(frozen, *overrides, "grouping.freeze='0'")[0]
    optimizer.set_paused(paused[0].parameters())
    advance(paused, optimizer, None, range(3)), advance(frozen, other, None, range(3))
    assert_same_weights(paused, frozen, **EXACT)
    assert paused[0].weight not in optimizer.state and optimizer.grad_norm == other.grad_norm
    optimizer.set_paused([])
    advance(paused, optimizer, None, [3])
    assert optimizer.state[paused[0].weight].get("step", 1) == 1
    assert not torch.equal(optimizer.master_weight(paused[0].weight), frozen[0].weight.float())


@pytest.mark.parametrize("batched", [False, True])
def test_good_weights_win_over_masters_that_are_not_finite(batched, monkeypatch):
    monkeypatch.setattr("hydra_optim.optimizers.layout.one_at_a_time", lambda device: not batched)
    model = net(dtype=torch.bfloat16)
    optimizer, _ = build(model, "optimizer=sgd", "optimizer.momentum=0")
    give_gradients(model, 0, math.nan)
    optimizer.step()
    model.load_state_dict(net(1).state_dict())
    give_gradients(model, 0, 0)
    optimizer.step()
    assert_same_weights(model, net(1, torch.bfloat16), **EXACT)


def test_a_first_step_that_is_skipped_makes_no_state():
    optimizer, _ = build(model := net(dtype=torch.bfloat16), "clip=global_norm", "optimizer.ema_decay=0.9")
    give_gradients(model, 0, math.inf)
    optimizer.step()
    assert optimizer.skipped and optimizer.skip_flag == 1 and not optimizer.state


@pytest.mark.parametrize("option", ["adamw", "rmsprop", "lion", "muon"])
def test_global_step_hooks_fire_once(option):
    optimizer, _ = build(model := net(), f"optimizer={option}")
    calls = []
    with (
        register_optimizer_step_pre_hook(lambda stepped, *_: calls.append(stepped)),
        register_optimizer_step_post_hook(lambda stepped, *_: calls.append(stepped)),
    ):
        advance(model, optimizer, None, range(2))
    assert calls == [optimizer] * 4


def test_a_compiled_step_equals_the_plain_one():
    models = net(), net()
    for model, wrap in zip(models, (lambda step: torch.compile(step, backend="aot_eager"), None), strict=True):
        optimizer, scheduler = build(model, "clip=global_norm")
        step = wrap(optimizer.step) if wrap else optimizer.step
        for seed in range(3):
            give_gradients(model, seed)
            step(), scheduler.step()
    assert_same_weights(*models, **EXACT)


def test_a_copy_of_adafactor_steps_on_a_machine_with_a_gpu(monkeypatch):
    model, optimizer = copy.deepcopy(((model := net()), build(model, "optimizer=adafactor")[0]))
    stream = types.SimpleNamespace(is_capturing=lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda: stream)
    advance(model, optimizer, None, [0])
    assert not torch.equal(model[3].weight, net()[3].weight)


@pytest.mark.parametrize(
    ("overrides", "lr_on_device", "message"),
    [
        ("optimizer=adamw", False, "keep today's learning rate"),
        ("optimizer=lion", False, "keep today's learning rate"),
        ("optimizer=lion", True, "reads the learning rate in Python"),
        ("optimizer=muon", True, "reads the learning rate in Python"),
        ("optimizer=rmsprop", True, "reads the learning rate in Python"),
        ("optimizer.fused=false", True, "reads the learning rate in Python"),
        ("schedule.final_weight_decay=0.5", True, "keep today's weight_decay"),
        ("schedule=one_cycle schedule.cycle_momentum=true", True, "keep today's betas"),
    ],
)
def test_capture_in_a_cuda_graph_is_refused_unless_replays_follow_the_schedule(
    overrides, lr_on_device, message, monkeypatch
):
    optimizer, _ = build(model := net(), *overrides.split())
    monkeypatch.setattr(step, "is_capturing", lambda: True)
    monkeypatch.setattr(step, "has_learning_rates_on_device", lambda _: lr_on_device)
    with pytest.raises(ConfigError, match=f"can't be captured in a CUDA graph.*{message}"):
        advance(model, optimizer, None, [0])
    assert_same_weights(model, net(), **EXACT)


def test_building_takes_work_in_proportion_to_the_groups():
    def calls(count):
        groups = [{"params": [nn.Parameter(torch.ones(1))]} for _ in range(count)]
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            hydra_optim.optimizers.options.adamw(groups)
        finally:
            sys.setprofile(None)
        return len(events)

    calls(2)  # which imports
    assert calls(400) < 10.5 * calls(40)


def test_labels_follow_their_parameters_when_a_group_keeps_its_length():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    optimizer, _ = hydra_optim.build(hydra_optim.compose(), model, total_steps=9)
    weights, biases = optimizer.param_groups
    weights["params"].reverse()
    biases["params"].pop(0)
    biases["params"].append(nn.Parameter(torch.zeros(2)))
    weights, biases = optimizer.state_dict()["param_groups"]
    assert weights["param_names"] == ["2.weight", "1.weight", "0.weight"]
    assert weights["param_roles"] == ["head", "hidden", "embedding"]
    assert biases["param_names"] == ["1.bias", "2.bias", "unnamed.0"] and biases["param_exempt"] == [True] * 3
