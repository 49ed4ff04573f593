import copy
import json
import pickle
import pickletools

import pytest
import timm.optim
import timm.scheduler
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

from hydra_optim import ConfigError
from hydra_optim.errors import ConfigWarning
from hydra_optim.schedules import options as schedules
from tests.helpers import EXACT, Holder, advance, assert_same_weights, net, settings, small_vit
from tests.optimizers.support import build

pytestmark = pytest.mark.quick


def moments(optimizer):
    pairs = (pair for g in optimizer.param_groups for pair in zip(g["param_names"], g["params"], strict=True))
    return {name: optimizer.state[p]["exp_avg"] for name, p in pairs if p in optimizer.state}


def trained(model, *overrides, steps=3):
    optimizer, scheduler = build(model, *overrides)
    advance(model, optimizer, scheduler, range(steps))
    return optimizer, scheduler


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_either_order_of_loading(order):
    overrides = "optimizer=sgd", "optimizer.lr=1", "schedule.warmup=20"
    first = trained(model := net(), *overrides, steps=60)
    second = build(twin := copy.deepcopy(model), *overrides)
    for at in order:
        second[at].load_state_dict(first[at].state_dict())
    assert second[0].param_groups[0]["lr"] == pytest.approx(0.5)
    advance(model, *first, range(60, 70)), advance(twin, *second, range(60, 70))
    assert_same_weights(model, twin, **EXACT)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("change", ["optimizer.lr=1e-4", "grouping.layer_decay=0.5", "grouping.min_scale=0.9"])
def test_the_config_wins_and_one_warning_says_so(change, order):
    first = trained(small_vit(), "grouping=layer_decay", steps=50)
    second = build(small_vit(), "grouping=layer_decay", change)
    peaks = settings(second[0])
    with pytest.warns(ConfigWarning, match="config wins: lr 0.00") as caught:
        for at in order:
            second[at].load_state_dict(first[at].state_dict())
    assert len(caught) == 1
    assert {name: lr for name, (lr, _) in settings(second[0]).items()} == pytest.approx(
        {n: v[0] / 2 for n, v in peaks.items()}
    )
    torch.testing.assert_close(moments(second[0]), moments(first[0]), **EXACT)


def test_another_schedule_keeps_the_position_and_drops_what_the_old_one_moved():
    old = "schedule=cyclic", "schedule.cycle_momentum=true", "schedule.final_weight_decay=0.5"
    first, second = trained(net(), *old, steps=25), build(net(), "schedule=linear")
    second[0].load_state_dict(first[0].state_dict())
    with pytest.warns(ConfigWarning, match="schedule cyclic -> linear"):
        second[1].load_state_dict(first[1].state_dict())
    group = second[0].param_groups[0]
    assert (group["lr"], group["weight_decay"], group["betas"]) == (pytest.approx(7.5e-4), 0.05, (0.9, 0.999))


def test_plateau_remembers_its_drops():
    first, second = (build(net(), "schedule=plateau", "schedule.patience=1") for _ in range(2))
    for metric in (1, 1, 1, 1):
        first[1].step(metric=metric)
    second[1].load_state_dict(first[1].state_dict())
    second[1].step(metric=1)
    assert second[0].param_groups[0]["lr"] == pytest.approx(1e-5)


def test_another_order_of_declaration():
    first, _ = trained(Holder(a=nn.Linear(3, 3), b=nn.Linear(3, 3)))
    second, _ = build(Holder(b=nn.Linear(3, 3), a=nn.Linear(3, 3)))
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(moments(second), moments(first), **EXACT)
    assert not torch.equal(moments(second)["a.weight"], moments(second)["b.weight"])
    assert moments(second)["a.weight"].data_ptr() != moments(first)["a.weight"].data_ptr()


@pytest.mark.parametrize("wrap", [torch.compile, DistributedDataParallel])
def test_saved_wrapped_and_loaded_bare(wrap, one_rank):
    first, second = trained(wrap(net()))[0], build(net())[0]
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(moments(second), moments(first), **EXACT)


def test_newly_frozen_and_unfrozen_tensors():
    first, _ = trained(net(), "grouping.freeze='0'")
    second, scheduler = build(model := net(), "grouping.freeze=5.bias")
    with pytest.warns(ConfigWarning, match="0.weight, 0.bias start afresh; 5.bias no longer train"):
        second.load_state_dict(first.state_dict())
    advance(model, second, scheduler, [0])
    assert (second.state[model[0].weight]["step"], second.state[model[3].weight]["step"]) == (1, 4)


@pytest.mark.parametrize("plain", [False, True])
def test_an_added_group_follows_the_curve_and_resumes(plain):
    def start():
        model = Holder(net=net(), late=nn.Linear(2, 2).requires_grad_(False))
        optimizer, scheduler = build(model, "schedule=linear", total=10)
        if plain:
            optimizer = torch.optim.AdamW(model.net.parameters())
            scheduler = schedules.linear(optimizer, total_steps=10)
        return model, optimizer, scheduler

    def add(model, optimizer, _):
        optimizer.add_param_group({"params": model.late.requires_grad_().parameters(), "lr": 0.1})

    first, second = start(), start()
    advance(*first, range(5))
    add(*first), add(*second)
    first[1].step()  # a plain optimizer can't tell the scheduler sooner
    assert first[1].param_groups[-1]["lr"] == pytest.approx(0.05)
    advance(*first, range(5, 7))
    for theirs, mine in zip(first, second, strict=True):
        mine.load_state_dict(copy.deepcopy(theirs.state_dict()))
    assert second[1].param_groups[-1]["lr"] == pytest.approx(0.03)
    advance(*first, range(7, 9)), advance(*second, range(7, 9))
    assert_same_weights(first[0], second[0], **EXACT)


@pytest.mark.parametrize("kind", ["torch", "timm"])
def test_an_unchanged_config_resumes_exactly_under_other_schedulers(kind):
    def start():
        optimizer, _ = build(model := net(), "schedule=constant")
        make = torch.optim.lr_scheduler.CosineAnnealingLR if kind == "torch" else timm.scheduler.CosineLRScheduler
        return model, optimizer, make(optimizer, 10)

    def go(model, optimizer, scheduler, steps):
        for step in steps:
            advance(model, optimizer, None, [step])
            scheduler.step() if kind == "torch" else scheduler.step(step + 1)

    first, second = start(), start()
    go(*first, range(4))
    for theirs, mine in zip(first, second, strict=True):
        mine.load_state_dict(copy.deepcopy(theirs.state_dict()))
    go(*first, range(4, 8)), go(*second, range(4, 8))
    assert_same_weights(first[0], second[0], **EXACT)


@pytest.mark.parametrize("named", [False, True])
def test_checkpoints_go_to_and_from_plain_torch(named):
    model, twin = net(), net()
    theirs = torch.optim.AdamW(model.named_parameters() if named else model.parameters(), weight_decay=0.05)
    ours, _ = build(twin, "grouping=none", "schedule=constant")
    advance(model, theirs, None, range(3))
    twin.load_state_dict(model.state_dict()), ours.load_state_dict(theirs.state_dict())
    advance(twin, ours, None, range(3, 6))
    assert set(ours.state_dict()) == {"state", "param_groups"}
    theirs.load_state_dict(copy.deepcopy(ours.state_dict())), model.load_state_dict(twin.state_dict())
    advance(model, theirs, None, range(6, 9))
    unbroken = net()
    advance(unbroken, torch.optim.AdamW(unbroken.parameters(), weight_decay=0.05), None, range(9))
    assert_same_weights(model, unbroken)


def test_a_checkpoint_of_timms_with_lr_scale_keeps_the_layer_decay():
    theirs = timm.optim.create_optimizer_v2(model := small_vit(), "adamw", 1e-3, weight_decay=0.05, layer_decay=0.75)
    for group in theirs.param_groups:
        group["param_names"] = [name for name, p in model.named_parameters() if any(p is q for q in group["params"])]
    timm.scheduler.CosineLRScheduler(theirs, 10).step(0)
    advance(model, theirs, None, [0])
    ours, _scheduler = build(small_vit(), "grouping=layer_decay")
    expected = settings(ours)
    ours.load_state_dict(theirs.state_dict())
    assert settings(ours) == expected
    torch.testing.assert_close(moments(ours), moments(theirs), **EXACT)


def plain_state(cls, model):
    advance(model, optimizer := cls(model.parameters()), None, [0])
    return optimizer.state_dict()


def from_the_future():
    state = trained(net())[0].state_dict()
    group = state["param_groups"][0]
    group["hydra_optim"] = json.dumps({**json.loads(group["hydra_optim"]), "version": 3})
    return state


def wider():
    model = net()
    model[5] = nn.Linear(16, 9)
    return model


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: trained(net(), "optimizer=sgd")[0].state_dict(), "state of sgd, and the config has adamw"),
        (lambda: trained(net(), "optimizer=adam")[0].state_dict(), "state of adam, and"),
        (lambda: trained(wider())[0].state_dict(), r"5.weight has the shape \(4, 16\), but had \(9, 16\)"),
        (lambda: trained(small_vit())[0].state_dict(), "another model's"),
        (lambda: plain_state(torch.optim.SGD, net()), "an optimizer without amsgrad, betas"),
        (lambda: plain_state(torch.optim.Adam, net()), "decoupled_weight_decay=False"),
        (lambda: plain_state(torch.optim.AdamW, wider()), "5.weight has the shape"),
        (lambda: plain_state(torch.optim.AdamW, nn.Linear(2, 2)), "groups must line up"),
        (lambda: net().state_dict(), "no optimizer's state"),
        (from_the_future, "format version 3"),
    ],
)
def test_state_that_does_not_fit_is_refused_and_changes_nothing(state, message):
    optimizer, _ = trained(net(), "grouping=none")
    before = copy.deepcopy(moments(optimizer))
    with pytest.raises(ConfigError, match=message):
        optimizer.load_state_dict(state())
    torch.testing.assert_close(moments(optimizer), before, **EXACT)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("option", ["adamw", "rmsprop"])
def test_distributed_checkpoint_keeps_masters_and_the_average(option, flatten, tmp_path):
    def start(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).bfloat16()
        model[1].running_mean.normal_()
        overrides = "schedule=constant", "optimizer.ema_decay=0.9", "optimizer.ema_warmup=true"
        return model, build(model, f"optimizer={option}", *overrides)[0]

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=options), strict=True))

    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    first, second = start(0), start(1)
    advance(*first, None, range(3))
    dcp.save(state_of(*first), checkpoint_id=tmp_path)
    dcp.load(state := state_of(*second), checkpoint_id=tmp_path)
    set_state_dict(*second, model_state_dict=state["model"], optim_state_dict=state["optimizer"], options=options)
    advance(*first, None, range(3, 5)), advance(*second, None, range(3, 5))
    found = second[1].state_dict()["state"]
    assert {"master", "weight_average"} <= found[0].keys()
    torch.testing.assert_close(found, first[1].state_dict()["state"], **EXACT)


@pytest.mark.parametrize("how", ["named", "unnamed", "appended"])
def test_parameters_that_were_added_must_be_added_again_before_loading(how):
    def start(adds):
        model = Holder(net=net(), late=nn.Linear(2, 2).requires_grad_(False))
        optimizer, scheduler = build(model)
        if adds and how == "appended":
            optimizer.param_groups[0]["params"].extend(model.late.requires_grad_().parameters())
        elif adds:
            named = list(model.late.requires_grad_().named_parameters("late"))
            optimizer.add_param_group({"params": named if how == "named" else [p for _, p in named], "name": "mine"})
        return model, optimizer, scheduler

    advance(*(first := start(adds=True)), range(2))
    _, optimizer, _ = start(adds=False)
    with pytest.raises(ConfigError, match=r"would stop training. Add them with add_param_group"):
        optimizer.load_state_dict(first[1].state_dict())
    assert not optimizer.state
    start(adds=True)[1].load_state_dict(first[1].state_dict())


def test_a_renamed_layer_does_not_lose_its_state_in_silence():
    saved = trained(Holder(body=nn.Linear(2, 3), head=nn.Linear(3, 3)))[0].state_dict()
    renamed, _ = build(Holder(body=nn.Linear(2, 3), classifier=nn.Linear(3, 3)))
    with pytest.raises(ConfigError, match=r"state for head.weight, which the model lacks, and none for classifier.w"):
        renamed.load_state_dict(saved)


def test_freezing_another_layer_of_the_same_shape_is_no_renaming():
    def model():
        return Holder(a=nn.Linear(3, 3), b=nn.Linear(3, 3), c=nn.Linear(3, 3))

    saved = trained(model(), "grouping.freeze=a")[0].state_dict()
    optimizer, _ = build(kept := model(), "grouping.freeze=b")
    with pytest.warns(ConfigWarning, match="a.weight, a.bias start afresh; b.bias, b.weight no longer train"):
        optimizer.load_state_dict(saved)
    assert optimizer.state[kept.c.weight]["step"] == 3


@pytest.mark.parametrize("option", ["adamw", "nadam"])
def test_a_pickle_names_no_private_class(option):
    optimizer, _ = trained(net(dtype=torch.bfloat16), f"optimizer={option}", "optimizer.ema_decay=0.9")
    opcodes = pickletools.genops(pickle.dumps(optimizer, protocol=2))
    ours = {path for opcode, path, _ in opcodes if opcode.name == "GLOBAL" and path.startswith("hydra_optim")}
    assert ours - {"hydra_optim.optimizers.algorithms.adam Adam"} == {"hydra_optim.optimizers.optimizer Optimizer"}
