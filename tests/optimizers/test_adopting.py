"""Going on from the state of an optimizer that hydra_optim didn't build."""

import copy
import functools

import pytest
import schedulefree
import timm.optim
import torch
from torch import nn
from torch.nn.utils import prune

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.errors import ConfigWarning
from tests.helpers import EXACT, Holder, advance, assert_same_weights, net, settings
from tests.optimizers.support import build, build_foreign

pytestmark = pytest.mark.quick

SAME = "optimizer.lr=0.01", "optimizer.weight_decay=0.1", "grouping=none", "schedule=constant"


def reversed_groups(model):
    return [{"params": [p]} for p in reversed(list(model.parameters()))]


@pytest.mark.parametrize(
    ("option", "make_old"),
    [
        ("adamw", torch.optim.AdamW),
        ("adamw", timm.optim.AdamWLegacy),
        ("sgd", functools.partial(torch.optim.SGD, momentum=0.9)),
        ("lamb", timm.optim.Lamb),
        ("timm optimizer.name=lamb", timm.optim.Lamb),
        ("nadam", torch.optim.NAdam),
        ("lion", timm.optim.Lion),
    ],
)
def test_a_run_moves_over_whatever_its_groups_were(option, make_old):
    moved, unbroken = net(), net()
    old, oracle = (make_old(reversed_groups(model), lr=0.01, weight_decay=0.1) for model in (moved, unbroken))
    advance(moved, old, None, range(30)), advance(unbroken, oracle, None, range(33))
    before = copy.deepcopy(old.state_dict()["state"])
    optimizer, scheduler = build(moved, *f"optimizer={option}".split(), *SAME)
    optimizer.adopt(old)
    advance(moved, optimizer, scheduler, range(30, 33))
    assert_same_weights(moved, unbroken)
    torch.testing.assert_close(old.state_dict()["state"], before, **EXACT)


def test_timms_lamb_goes_on_counting_from_a_checkpoint_too():
    advance(model := net(), old := timm.optim.Lamb(model.parameters()), None, range(30))
    optimizer, _ = build(model, "optimizer=lamb", "grouping=none")
    optimizer.load_state_dict(old.state_dict())
    advance(model, optimizer, None, [30])
    assert {state["step"].item() for state in optimizer.state.values()} == {31}


def test_progress_that_an_optimizer_keeps_in_its_groups_moves_over():
    old = schedulefree.AdamWScheduleFree((model := net()).parameters())
    old.train(), advance(model, old, None, range(3))
    optimizer, _ = build_foreign(model, "schedulefree.AdamWScheduleFree")
    optimizer.adopt(old)
    assert {(group["k"], group["train_mode"]) for group in optimizer.param_groups} == {(3, True)}


def test_settings_stay_and_what_does_not_carry_over_is_named():
    model = net(dtype=torch.bfloat16)
    old = timm.optim.AdamWLegacy(list(model.named_parameters())[2:], lr=0.5, betas=(0.5, 0.5), caution=True)
    advance(model, old, None, [0])
    model.zero_grad()
    optimizer, _ = build(model, "grouping.freeze=5.bias")
    expected = settings(optimizer)
    message = "0.weight, 0.bias start afresh; 5.bias no longer train; caution=True no longer applies"
    with pytest.warns(ConfigWarning, match=message):
        optimizer.adopt(old)
    assert settings(optimizer) == expected and tuple(optimizer.param_groups[0]["betas"]) == (0.9, 0.999)
    name = "exp_avg"
    torch.testing.assert_close(optimizer.state[model[3].bias][name], old.state[model[3].bias][name].float(), **EXACT)


def test_an_optimizer_whose_checkpoint_was_never_loaded_is_refused():
    optimizer, _ = build(model := net())
    with pytest.raises(ConfigError, match="no state yet"):
        optimizer.adopt(torch.optim.AdamW(model.parameters()))
    build(model, "optimizer=sgd", "optimizer.momentum=0")[0].adopt(torch.optim.SGD(model.parameters()))


def test_a_copy_of_the_model_is_matched_by_name():
    advance(model := net(), old := torch.optim.AdamW(model.named_parameters()), None, [0])
    optimizer, _ = build(twin := net())
    optimizer.adopt(old)
    torch.testing.assert_close(optimizer.state[twin[3].weight], old.state[model[3].weight], **EXACT)


def stepped(make, model):
    advance(model, optimizer := make(model.parameters()), None, [0])
    return optimizer


@pytest.mark.parametrize(
    ("option", "old", "message"),
    [
        ("adamw", lambda model: stepped(timm.optim.AdaBelief, model), "keeps exp_avg_var, and the config has adamw"),
        ("adamw", lambda model: stepped(torch.optim.Adam, model), "decoupled_weight_decay=False"),
        ("lion", lambda model: stepped(timm.optim.AdamWLegacy, model), "keeps exp_avg_sq"),
        ("radam", lambda model: stepped(torch.optim.NAdam, model), "keeps mu_product"),
        ("adamw", lambda model: stepped(torch.optim.AdamW, net()), "Build both on the same model"),
        ("adamw", lambda model: stepped(torch.optim.AdamW, model).state_dict(), "takes an optimizer, not a dict"),
    ],
)
def test_what_cannot_be_adopted_is_refused(option, old, message):
    optimizer, _ = build(model := net(), f"optimizer={option}", "grouping=none")
    with pytest.raises(ConfigError, match=message):
        optimizer.adopt(old(model))
    assert not optimizer.state


def test_adabeliefs_checkpoint_is_refused_too():
    with pytest.raises(ConfigError, match="keeps exp_avg_var"):
        build(net(), "grouping=none")[0].load_state_dict(stepped(timm.optim.AdaBelief, net()).state_dict())


def twins(order, rates):
    """Our groups are b at 2e-3, then a at 1e-3. The old optimizer's have no names."""
    model = Holder(a=nn.Linear(3, 3), b=nn.Linear(3, 3))
    groups = [
        {"params": model.get_submodule(name).parameters(), "lr": lr} for name, lr in zip(order, rates, strict=True)
    ]
    advance(model, old := torch.optim.AdamW(groups, weight_decay=0.05), None, [0])
    return model, old, build(model, "grouping=none", "grouping.rules={b: {match: b, lr_mult: 2}}")[0]


@pytest.mark.parametrize("rates", [(1e-3, 2e-3), (1e-3, 1e-3), (5e-4, 7e-4)])
def test_unnamed_groups_of_equal_shapes_are_never_swapped_in_silence(rates):
    model, old, optimizer = twins("ab", rates)
    with pytest.raises(ConfigError, match=r"could get each other's state.*optimizer.adopt\(old\)"):
        optimizer.load_state_dict(old.state_dict())
    assert not optimizer.state
    optimizer.adopt(old)
    torch.testing.assert_close(optimizer.state[model.a.weight], old.state[model.a.weight], **EXACT)


def test_such_groups_load_where_their_settings_confirm_the_order():
    model, old, optimizer = twins("ba", (2e-3, 1e-3))
    optimizer.load_state_dict(old.state_dict())
    torch.testing.assert_close(optimizer.state[model.b.weight], old.state[model.b.weight], **EXACT)


def test_our_own_unnamed_checkpoint_loads_unless_its_groups_changed_places():
    def make(*rates):
        model = nn.ParameterList(torch.ones(2) for _ in rates)
        groups = [{"params": [p], "lr": lr} for p, lr in zip(model, rates, strict=True)]
        advance(model, optimizer := hydra_optim.optimizers.options.adamw(groups), None, [0])
        return optimizer

    make(0.1, 0.1).load_state_dict(make(0.1, 0.1).state_dict())
    with pytest.raises(ConfigError, match="could get each other's state"):
        make(0.1, 0.2).load_state_dict(make(0.2, 0.1).state_dict())


@pytest.mark.parametrize(
    "rename",
    [
        lambda layer: prune.identity(layer, "weight"),
        lambda layer: nn.utils.parametrize.register_parametrization(layer, "weight", nn.Identity()),
    ],
)
def test_state_follows_a_parameter_that_torch_renames(rename):
    first, _ = build(model := net())
    advance(model, first, None, [0])
    weight = (twin := net())[3].weight
    rename(twin[3])
    second, _ = build(twin)
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(second.state[weight], first.state[model[3].weight], **EXACT)


def test_the_plan_decides_what_muon_takes_after_timms_state_is_adopted():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    old = timm.optim.Muon(model.parameters())
    advance(model, old, None, [0])
    optimizer, _ = hydra_optim.build(hydra_optim.compose(["optimizer=muon"]), model, total_steps=9)
    optimizer.adopt(old)
    with pytest.warns(ConfigWarning, match=r"fresh optimizer state: 0.weight and 2.weight|0.weight, 2.weight"):
        advance(model, optimizer, None, [1])
    advance(model, optimizer, None, [2])
    assert ["momentum_buffer" in optimizer.state[layer.weight] for layer in model] == [False, True, False]
    assert int(optimizer.state[model[0].weight]["step"]) == 2
