"""Resuming a schedule in a run of other lengths: a longer one, or one with more devices and so fewer updates."""

import copy
import random
import warnings

import pytest
import torch
from torch import nn

from hydra_optim import ConfigError
from hydra_optim.errors import ConfigWarning
from hydra_optim.runs.schedule_checks import ScheduleChecks
from hydra_optim.schedules.timing import Stage
from tests.helpers import advance
from tests.schedules.configs import build

pytestmark = pytest.mark.quick

STAGES = "+grouping.rules={late:{match:'1.bias',start:20%,warmup:10%},early:{match:'0.weight',stop:40%}}"


def start(overrides, total, per_epoch):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1))
    return model, *build(model, "optimizer.lr=1", *overrides, total=total, per_epoch=per_epoch)


def state_at(position, overrides, total, per_epoch):
    scheduler = start(overrides, total, per_epoch)[2]
    scheduler.seek(position)
    return scheduler.state_dict()


def resume(state, overrides, total, per_epoch, message="config wins"):
    run = start(overrides, total, per_epoch)
    with pytest.warns(ConfigWarning, match=message):
        run[2].load_state_dict(state)
    return run


@pytest.mark.parametrize(
    ("overrides", "old", "new", "position"),
    [
        pytest.param([], (100, 10), (50, 5), 20, id="twice the devices"),
        pytest.param([], (100, 10), (200, 20), 80, id="half the devices"),
        pytest.param([], (100, 10), (150, 5), 20, id="twice the devices and more epochs"),
        pytest.param([], (100, 10), (200, 10), 40, id="more epochs"),
        pytest.param([], (100, 10), (100, 5), 40, id="a fixed number of updates"),
        pytest.param([], (105, 10), (203, 5), 40, id="more updates, in a run that counts them"),
        pytest.param(["schedule=exponential"], (None, 10), (None, 5), 20, id="endless, in epochs"),
        pytest.param(["schedule=inverse_sqrt"], (None, 10), (None, 5), 40, id="endless, in updates"),
    ],
)
def test_where_the_schedule_goes_on(overrides, old, new, position):
    assert resume(state_at(40, overrides, *old), overrides, *new)[2].last_epoch == position


def test_a_run_knows_its_share_without_steps_per_epoch():
    scheduler = resume(state_at(40, ["schedule=linear"], 100, None), ["schedule=linear"], 50, None)[2]
    with pytest.warns(ConfigWarning, match="done 40% of its length.*from update 20"):
        ScheduleChecks(None, scheduler, 50).resume(4, 10)
    assert scheduler.get_last_lr()[0] == pytest.approx(0.6)


@pytest.mark.parametrize(("total", "epochs"), [(100, 10), (200, 20)])
def test_a_run_whose_epochs_are_as_before_keeps_its_position(total, epochs):
    scheduler = start([], total, None)[2]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConfigWarning)
        scheduler.load_state_dict(state_at(37, [], 100, None))  # three updates were skipped
    ScheduleChecks(None, scheduler, total).resume(4, epochs)
    assert scheduler.last_epoch == 37


def test_a_position_past_the_new_end_is_refused_at_the_next_update():
    run = resume(state_at(60, ["schedule=linear"], 100, None), ["schedule=linear"], 50, None)
    with pytest.raises(ConfigError, match=r"the schedule is over.*scheduler.seek\(30\)"):
        advance(*run, [0])
    run[2].seek(30)
    advance(*run, range(5))
    assert run[2].get_last_lr()[0] == pytest.approx(0.3)


def test_a_finished_warmup_stays_finished_in_a_longer_run():
    wsd = ["schedule=wsd", "schedule.warmup=10%", "schedule.min_lr=0.05"]
    message = "finished warm-up stays finished. The learning rate was 0.05, and is now 1"
    scheduler = resume(state_at(100, wsd, 100, 10), wsd, 2000, 10, message)[2]
    assert [scheduler.factor(t) for t in (100, 150, 1600, 1800)] == pytest.approx([1, 1, 1, 0.525])


@pytest.mark.parametrize(
    ("position", "warmup", "factor"), [pytest.param(5, "10%", 0.025, id="unfinished"), (100, "20%", 0.25)]
)
def test_a_warmup_that_was_unfinished_or_was_changed_follows_the_config(position, warmup, factor):
    constant = ["schedule=constant", "schedule.warmup_lr=0"]
    state = state_at(position, [*constant, "schedule.warmup=10%"], 100, 10)
    scheduler = resume(state, [*constant, f"schedule.warmup={warmup}"], 2000, 10)[2]
    assert scheduler.get_last_lr()[0] == pytest.approx(factor)


def test_stages_that_have_passed_stay_passed_in_a_longer_run():
    model, _, scheduler = resume(state_at(50, [STAGES], 100, 10), [STAGES], 1000, 10)
    assert set(scheduler.stages) == {Stage(), Stage(20, None, 10), Stage(0, 40, 0)}
    assert [parameter.requires_grad for parameter in model.parameters()] == [False, True, True]


def test_times_in_updates_that_have_passed_stay_passed_on_more_devices():
    overrides = ["schedule=constant", "schedule.warmup=30", "+grouping.rules.late={match:'1.bias',start:30}"]
    scheduler = resume(state_at(40, overrides, 100, 10), overrides, 50, 5)[2]
    assert (scheduler.last_epoch, set(scheduler.get_last_lr())) == (20, {1})


@pytest.mark.parametrize("seed", range(8))
def test_a_run_of_other_lengths_resumes_again_exactly(seed):
    draw, overrides = random.Random(seed), ["schedule.warmup=15%", STAGES]
    per_epoch, epochs = draw.choice([5, 10, 20]), draw.randrange(25, 80)
    state = state_at(draw.randrange(100), overrides, 100, 10)
    first = resume(state, overrides, epochs * per_epoch, per_epoch)[2]
    first.seek(first.last_epoch + draw.randrange(60))
    second = start(overrides, epochs * per_epoch, per_epoch)[2]
    second.load_state_dict(first.state_dict())
    for other in (second, copy.deepcopy(first)):
        assert [other.lrs_at(t) for t in range(400)] == [first.lrs_at(t) for t in range(400)]


@pytest.mark.parametrize("steps", [3, 30])
def test_the_state_of_a_scheduler_that_counted_epochs_is_refused_at_the_next_update(steps):
    advance(*(run := start(["schedule=linear"], 100, 10)), range(30))
    theirs = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)]), 1)
    with pytest.warns(ConfigWarning, match=f"another scheduler's {steps} steps"):
        run[2].load_state_dict({**theirs.state_dict(), "last_epoch": steps})
    if steps == 3:
        with pytest.raises(ConfigError, match=r"counted epochs.*scheduler.seek\(30\)"):
            advance(*run, [0])
        run[2].seek(30)
    advance(*run, [0])
    assert run[2].get_last_lr()[0] == pytest.approx(0.69)
