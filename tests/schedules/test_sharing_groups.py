"""Our scheduler beside others who write learning rates: the user, a callback, or another scheduler."""

import contextlib
import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as torchs

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.errors import ConfigWarning
from hydra_optim.schedules import options
from tests import manual
from tests.helpers import net
from tests.schedules.configs import build, config

pytestmark = pytest.mark.quick


def lr(optimizer, at=0):
    return float(optimizer.param_groups[at]["lr"])


def go(optimizer, scheduler, updates):
    for _ in range(updates):
        optimizer.step()
        scheduler.step()


def sgd(peak=1.0):
    return torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=peak)


def test_a_scheduler_that_is_set_aside_leaves_the_groups_alone():
    def start():
        optimizer, unused = build(net())
        return optimizer, torchs.StepLR(optimizer, 1, 0.5), unused

    first, second = start(), start()
    go(*first[:2], 3)
    second[0].load_state_dict(first[0].state_dict())
    second[1].load_state_dict(first[1].state_dict())
    assert lr(second[0]) == 1.25e-4
    for optimizer, own, _ in (first, second):
        optimizer.add_param_group({"params": nn.Linear(1, 1).parameters(), "lr": 0.1})
        assert (lr(optimizer), lr(optimizer, -1)) == (1.25e-4, 0.1)
        go(optimizer, own, 1)
        assert (lr(optimizer), lr(optimizer, -1)) == (6.25e-5, 0.05)


def test_a_scheduler_that_was_replaced_in_mid_run_leaves_the_groups_alone():
    optimizer, scheduler = build(net(), total=4)
    go(optimizer, scheduler, 4)
    optimizer.param_groups[0]["lr"] = 0.5
    optimizer.load_state_dict(optimizer.state_dict())
    assert lr(optimizer) == 0.5


def test_loading_only_the_optimizer_is_refused_unless_the_schedule_is_moved():
    first, second = (build(net(), "schedule=linear") for _ in range(2))
    go(*first, 50)
    second[0].load_state_dict(first[0].state_dict())
    with pytest.raises(ConfigError, match="load the scheduler's state too"):
        go(*second, 2)
    for position, move in [(0, lambda s: s.seek(0)), (50, lambda s: [s.step() for _ in range(50)])]:
        optimizer, scheduler = build(net(), "schedule=linear")
        optimizer.load_state_dict(first[0].state_dict())
        move(scheduler)
        go(optimizer, scheduler, 2)
        assert lr(optimizer) == pytest.approx(1e-5 * (98 - position))


def test_an_optimizer_that_loads_its_own_fresh_state_goes_on():
    optimizer, scheduler = build(net(), "schedule=linear")
    optimizer.load_state_dict(optimizer.state_dict())  # as Accelerate's `prepare` does
    go(optimizer, scheduler, 2)
    assert lr(optimizer) == pytest.approx(0.98e-3)


@pytest.mark.parametrize("peak", [1.0, torch.tensor(1.0)], ids=["float", "tensor"])
def test_a_learning_rate_set_by_hand_stands_as_with_torchs_step_lr(peak):
    ours, theirs = sgd(copy.deepcopy(peak)), sgd()
    schedulers = options.step(ours, every=3, gamma=0.5), torchs.StepLR(theirs, 3, 0.5)
    for t in range(12):
        for optimizer, scheduler in zip((ours, theirs), schedulers, strict=True):
            if t in (0, 4, 5):
                optimizer.param_groups[0]["lr"] *= 0.3  # in place, for a tensor
            go(optimizer, scheduler, 1)
        assert lr(ours) == pytest.approx(lr(theirs), rel=1e-6)
    assert type(ours.param_groups[0]["lr"]) is type(peak)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize(("before", "after"), [(0, 0), (50, 0), (50, 10)])
def test_a_learning_rate_set_by_hand_survives_a_checkpoint(before, after, order):
    first, second = (build(net(), "schedule=linear") for _ in range(2))
    go(*first, before)
    first[0].param_groups[0]["lr"] = 1e-4 * (1 - before / 100)
    go(*first, after)
    states = [copy.deepcopy(part.state_dict()) for part in first]
    for at in order:
        second[at].load_state_dict(states[at])
    assert lr(second[0]) == lr(first[0])
    assert second[1].lrs_at(80) == pytest.approx([2e-5, 2e-4])
    go(*second, 80 - before - after)
    assert (lr(second[0]), lr(second[0], 1)) == pytest.approx((2e-5, 2e-4))


def test_a_learning_rate_set_in_one_group_leaves_the_others_on_the_curve():
    optimizer, scheduler = build(net(), "schedule=linear")
    optimizer.param_groups[1]["lr"] = 1e-4
    go(optimizer, scheduler, 50)
    assert (lr(optimizer), lr(optimizer, 1)) == pytest.approx((5e-4, 5e-5))


def test_a_learning_rate_set_by_hand_keeps_a_shared_floor():
    scheduler = options.linear(optimizer := sgd(), total_steps=10, min_lr=0.1, shared_limits=True)
    go(optimizer, scheduler, 5)
    optimizer.param_groups[0]["lr"] = 0.3
    go(optimizer, scheduler, 1)
    assert (lr(optimizer), scheduler.lrs_at(10)[0]) == pytest.approx((0.26, 0.1))


def test_questions_change_nothing_and_agree_with_stepping():
    optimizer, scheduler = build(net(), "schedule.warmup=10", "schedule.final_weight_decay=0.4")
    answers = [(scheduler.lrs_at(t), scheduler.weight_decays_at(t)) for t in range(110)]
    for lrs, decays in answers:
        assert [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups] == list(
            zip(lrs, decays, strict=True)
        )
        scheduler.step()
    scheduler.seek(7)
    assert scheduler.get_last_lr() == answers[7][0]
    with pytest.raises(ConfigError, match="whole number"):
        scheduler.seek(2.5)


def test_a_pickled_scheduler_goes_on():
    optimizer, scheduler = pickle.loads(pickle.dumps(build(net(), "schedule=linear")))
    gc.collect()
    go(optimizer, scheduler, 50)
    assert lr(optimizer) == pytest.approx(5e-4)


def test_plateau_takes_a_positional_metric_and_other_schedules_do_not():
    scheduler = options.plateau(optimizer := sgd(), patience=0)
    scheduler.step(1.0), scheduler.step(1.0)
    assert lr(optimizer) == pytest.approx(0.1)
    with pytest.raises(TypeError):  # torch's old `step(epoch)` must not pass for a metric
        options.constant(sgd()).step(3)


def test_the_manuals_example():
    made = manual.run("schedules.md", "looking")
    assert (made["lrs"], made["decays"], lr(made["optimizer"])) == ([0.005, 0.005], [0.05, 0.0], 0.005)


def test_plateau_goes_on_from_the_state_of_torchs():
    theirs = torchs.ReduceLROnPlateau(sgd(), patience=1, factor=0.5)
    for metric in [3, 3, 3, 2, 2, 2, 2]:
        theirs.step(metric)
    optimizer = sgd()
    ours = options.plateau(optimizer, patience=1, factor=0.5)
    with pytest.warns(ConfigWarning, match="another scheduler's"):
        ours.load_state_dict(theirs.state_dict())
    assert lr(optimizer) == 0.25
    for metric in [2, 2, 1, 1, 1]:
        theirs.step(metric)
        ours.step(metric=metric)
        assert lr(optimizer) == lr(theirs.optimizer)


def test_an_lr_scale_in_a_group_that_is_added_to_a_plain_optimizer_is_refused():
    optimizer = sgd()
    scheduler = options.constant(optimizer)
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], "lr_scale": 0.1})
    with pytest.raises(ConfigError, match="lr_scale"):
        go(optimizer, scheduler, 1)


def test_a_cycle_that_would_overwrite_a_groups_own_momentum_is_refused():
    groups = [{"params": [nn.Parameter(torch.ones(1))], "momentum": momentum} for momentum in (0.0, 0.9)]
    with pytest.raises(ConfigError, match="gives all groups one momentum"):
        options.one_cycle(torch.optim.SGD(groups, lr=1.0), total_steps=9, cycle_momentum=True)


def test_a_learning_rate_set_where_the_warmup_is_zero_is_the_peak():
    scheduler = options.constant(optimizer := sgd(), warmup=4, warmup_lr=0)
    optimizer.param_groups[0]["lr"] = 0.4
    go(optimizer, scheduler, 2)
    assert (lr(optimizer), scheduler.lrs_at(4)) == (0.2, [0.4])


def test_the_warmup_may_be_lowered_by_hand_and_raised_back():
    scheduler = options.constant(optimizer := sgd(), warmup=4)
    for factor, peak in ((0.5, 0.5), (2, 1)):
        optimizer.param_groups[0]["lr"] *= factor
        go(optimizer, scheduler, 2)
        assert scheduler.lrs_at(4) == pytest.approx([peak])


@pytest.mark.parametrize(
    ("option", "keys", "at", "message"),
    [
        ("cosine", {"warmup": 20}, 0, "rise to 50, where the planned peak is 1"),
        ("one_cycle", {}, 0, "rise to 12.5"),
        ("cosine_restarts", {}, 23, "rise to"),
        ("cyclic", {}, 19, "rise to 5"),
        ("linear", {"duration": 50}, 60, "fall back to 0"),
    ],
)
def test_a_learning_rate_by_hand_that_the_curve_cannot_follow_is_refused_before_it_does_harm(option, keys, at, message):
    scheduler = getattr(options, option)(optimizer := sgd(), total_steps=100, **keys)
    scheduler.seek(at)
    optimizer.param_groups[0]["lr"] = 0.5
    go(optimizer, scheduler, 1)
    assert max(scheduler.lrs_at(t)[0] for t in range(100)) <= 1
    with pytest.raises(ConfigError, match=f"set to 0.5 by hand at update {at}.*{message}"):
        optimizer.step()


def test_a_learning_rate_may_be_raised_by_hand_where_the_curve_only_falls():
    scheduler = options.linear(optimizer := sgd(), total_steps=10, warmup=2)
    go(optimizer, scheduler, 6)
    optimizer.param_groups[0]["lr"] = 2.0
    go(optimizer, scheduler, 2)
    assert lr(optimizer) == pytest.approx(1)


def test_a_learning_rate_set_between_the_two_loads_belongs_to_the_checkpoints_position():
    first, second = (build(net(), "schedule=linear", "schedule.warmup=20") for _ in range(2))
    go(*first, 60)
    second[0].load_state_dict(first[0].state_dict())
    second[0].param_groups[0]["lr"] = 1e-4
    second[1].load_state_dict(first[1].state_dict())
    go(*second, 20)
    assert (lr(second[0]), lr(second[0], 1)) == pytest.approx((5e-5, 2.5e-4))


@pytest.mark.parametrize(("scaled", "late_factor"), [("every group", 0.1), ("those that train", 1)])
def test_scaling_by_hand_reaches_groups_that_have_not_started(scaled, late_factor):
    overrides = "schedule=constant", "+grouping.rules.late.match='0'", "+grouping.rules.late.start=5"
    go(*(first := build(net(), *overrides)), 2)
    for group in first[0].param_groups:
        if group["lr"] or scaled == "every group":
            group["lr"] *= 0.1
    for optimizer, scheduler in (copy.deepcopy(first), first):
        go(optimizer, scheduler, 3)
        for group in optimizer.param_groups:
            assert group["lr"] == pytest.approx(1e-3 * (late_factor if "late" in group["name"] else 0.1))


def test_torchs_ways_to_move_a_scheduler_work():
    scheduler = options.linear(optimizer := sgd(), total_steps=10)
    for last_epoch, expected in ((4, 0.5), (-1, 1)):
        scheduler.last_epoch = last_epoch
        scheduler.step()
        assert lr(optimizer) == expected
    scheduler.base_lrs = [2.0]
    scheduler.step()
    assert lr(optimizer) == 1.8


def test_the_schedulers_hooks_do_not_keep_the_optimizer_alive():
    scheduler = options.cosine(optimizer := sgd(), total_steps=10)
    go(optimizer, scheduler, 2)
    alive = weakref.ref(optimizer)
    del optimizer, scheduler
    assert alive() is None


@pytest.mark.parametrize(
    ("name", "keys"), [("OneCycleLR", {}), ("CyclicLR", {"base_lr": 0.0, "step_size_up": 29})], ids=["one", "cyclic"]
)
def test_a_users_scheduler_must_keep_the_groupings_ratios(name, keys):
    cfg = config("grouping=none", "+grouping.rules={slow:{match:'0',lr_mult:0.125}}")
    cfg["schedule"] = {"_target_": f"torch.optim.lr_scheduler.{name}", "max_lr": 1e-3, **keys}
    with pytest.raises(ConfigError, match="gives every parameter group the same learning rate"):
        hydra_optim.build(cfg, net(), total_steps=100)
    cfg["schedule"]["max_lr"] = [1e-3, 1.25e-4]
    go(*(built := hydra_optim.build(cfg, net(), total_steps=100)), 29)
    assert built[1].get_last_lr() == pytest.approx([1e-3, 1.25e-4])


@pytest.mark.parametrize(
    ("optimizer_lr", "length", "message"),
    [(1e-3, 100, None), (1e-4, 100, "base_lrs="), (1e-3, 200, "T_max=100 from its checkpoint")],
)
@pytest.mark.filterwarnings("ignore:The optimizer differs")
def test_a_users_scheduler_must_not_undo_a_changed_config_on_loading(optimizer_lr, length, message):
    def start(optimizer_lr, length):
        cfg = config(f"optimizer.lr={optimizer_lr}")
        cfg["schedule"] = {"_target_": "torch.optim.lr_scheduler.CosineAnnealingLR", "T_max": length}
        return hydra_optim.build(cfg, net(), total_steps=length)

    first, second = start(1e-3, 100), start(optimizer_lr, length)
    go(*first, 48)
    for theirs, mine in zip(first, second, strict=True):
        mine.load_state_dict(theirs.state_dict())
    with pytest.raises(ConfigError, match=message) if message else contextlib.nullcontext():
        go(*second, 2)
        assert lr(second[0]) == pytest.approx(5e-4)
