"""The pace check: loops that it must stop, and loops that it must leave alone."""

import gc
import random
import types

import pytest
import torch
import torch.distributed.checkpoint.state_dict as dcp
from timm.scheduler import CosineLRScheduler
from torch import nn
from torch.optim import lr_scheduler as torchs
from torch.optim.swa_utils import SWALR

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.errors import ConfigWarning
from hydra_optim.runs.schedule_checks import ScheduleChecks
from hydra_optim.schedules import options
from tests.schedules.configs import config

pytestmark = pytest.mark.quick

NOT_STEPPED = r"updates without a scheduler\.step\(\)"
STAGE = "+grouping.rules.late={match:bias,start:50%}"


class Loop:
    """A tiny model, whose loop is written as a string: `u` updates, `s` steps, and `x` is a skipped update."""

    def __init__(self, *overrides, total=200, per_epoch=None, target=None):
        cfg = config("optimizer=sgd", "clip=global_norm", *overrides)
        if target:
            cfg["schedule"] = {**target, "_target_": f"torch.optim.lr_scheduler.{target['_target_']}"}
        self.model, self.updates = nn.Linear(1, 1), 0
        self.optimizer, self.scheduler = hydra_optim.build(
            cfg, self.model, total_steps=total, steps_per_epoch=per_epoch
        )

    def play(self, script):
        for action in script:
            if action == "s":
                self.scheduler.step()
                continue
            for parameter in self.model.parameters():
                parameter.grad = torch.full_like(parameter, 1.0 if action == "u" else torch.inf)
            self.optimizer.step()
            self.updates += action == "u"
        return self

    @property
    def lr(self):
        return self.optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize(
    ("overrides", "per_epoch", "period", "message"),
    [
        (["schedule.warmup=10%"], None, "u", NOT_STEPPED),
        (["schedule=multistep"], None, "u", NOT_STEPPED),
        (
            ["schedule=constant", "schedule.final_weight_decay=0.1", "optimizer.weight_decay=0.01"],
            None,
            "u",
            NOT_STEPPED,
        ),
        (["schedule=constant", STAGE], None, "u", "its stages stand at update 0"),
        (["schedule=plateau", "schedule.warmup=20"], None, "u", NOT_STEPPED),
        ([], None, "ux", NOT_STEPPED),
        ([], None, "u" * 25 + "s", NOT_STEPPED),
        ([], None, "u" * 8 + "s", NOT_STEPPED),
        (["schedule.interval=epoch"], 4, "uuuus", NOT_STEPPED),
        (["schedule=constant", STAGE], None, "uuuuus", NOT_STEPPED),
        ([], None, "ussss", "4 times for each update.*step_scheduler_with_optimizer=False"),
        (["schedule=constant", "schedule.warmup=5"], None, "uss", "2 times for each update"),
        (["schedule=plateau"], None, "uuuus", "once an epoch, but without a metric"),
    ],
)
def test_a_wrong_pace_is_an_error_within_about_ten_updates(overrides, per_epoch, period, message):
    loop = Loop(*overrides, per_epoch=per_epoch)
    with pytest.raises(ConfigError, match=message):
        loop.play(period * 30)
    assert loop.updates <= 13


@pytest.mark.parametrize(
    ("overrides", "script"),
    [
        pytest.param([], "us" * 200, id="after every update"),
        pytest.param([], "su" * 200, id="before every update"),
        pytest.param([], "uuuuus" * 30, id="a critic"),
        pytest.param([STAGE], "x" * 20 + "us" * 5 + "xus" * 20, id="held over skipped updates"),
        pytest.param([], "xs" * 20 + "us" * 20, id="stepped over skipped updates"),
        pytest.param([STAGE], ("us" * 9 + "u") * 15, id="an uncounted update at each epoch's end"),
        pytest.param([], "s" * 500, id="drawing"),
        pytest.param([], "s" * 100 + "us" * 30 + "s" * 20 + "us" * 30, id="fast-forwarding"),
        pytest.param(["schedule=constant"], "u" * 250, id="constant, never stepped"),
        pytest.param(["schedule=constant"], "ussss" * 70, id="constant, stepped too often"),
        pytest.param(["schedule=constant", "schedule.warmup=5"], "us" * 5 + "u" * 30, id="stepped while it changes"),
        pytest.param(["schedule=multistep"], "s" * 170 + "u" * 30, id="past the last milestone"),
        pytest.param([], "us" * 215, id="a longer last epoch"),
        pytest.param(["schedule.min_lr=1e-3"], "us" * 260, id="on at the floor"),
        pytest.param(["schedule.min_lr=1e-3", "schedule.duration=20"], "us" * 200, id="a curve that ends early"),
    ],
)
def test_a_right_loop_is_left_alone(overrides, script):
    assert Loop(*overrides).play(script).scheduler.last_epoch == script.count("s")


@pytest.mark.parametrize("seed", range(5))
def test_skips_and_jumps_at_random_raise_nothing(seed):
    draw, loop = random.Random(seed), Loop("schedule.warmup=10%", *[STAGE] * (seed % 2), total=2000, per_epoch=3)
    for _ in range(40):
        loop.play(draw.choice(["x", "xs", "s"]) * draw.randrange(15) + "us" * draw.randrange(2, 5))
    assert loop.updates >= 80


def test_the_error_comes_before_the_update_and_also_if_the_scheduler_was_thrown_away():
    loop = Loop()
    del loop.scheduler
    gc.collect(0)
    loop.optimizer.load_state_dict(loop.optimizer.state_dict())  # as Accelerate's `prepare` does
    before = loop.play("u" * 10).model.weight.clone()
    with pytest.raises(ConfigError, match="made 10 updates without"):
        loop.play("u")
    assert torch.equal(loop.model.weight, before)


@pytest.mark.parametrize(
    ("overrides", "total", "script"),
    [
        ([], 4, "us" * 80),
        (["schedule=one_cycle"], 4, "us" * 80),
        ([], 4, "us" * 4 + "u" * 76),
        (["schedule.duration=4"], None, "us" * 80),
    ],
)
def test_going_on_at_zero_well_past_the_end_is_an_error(overrides, total, script):
    loop = Loop(*overrides, total=total)
    with pytest.raises(ConfigError, match=r"ended after 4 updates.*at a learning rate of 0"):
        loop.play(script)
    assert loop.updates == 14


@pytest.mark.parametrize("override", ["schedule.min_lr=1e-3", "schedule=multistep"])
def test_a_loop_of_twice_the_length_is_an_error_at_a_floor_too(override):
    loop = Loop(override, total=20)
    with pytest.raises(ConfigError, match=r"ended after 20 updates.*at its last learning rate"):
        loop.play("us" * 100)
    assert loop.updates == 41


def test_drawing_past_the_end_with_an_optimizer_that_has_no_gradients():
    loop = Loop(total=10)
    for _ in range(50):
        loop.optimizer.step(), loop.scheduler.step()
    loop.scheduler.seek(0)
    assert loop.play("us" * 5).lr == pytest.approx(0.05)


def test_a_gan_with_two_optimizers():
    generator, critic = Loop(total=20), Loop(total=100)
    for _ in range(20):
        critic.play("us" * 5), generator.play("us")
    assert (generator.lr, critic.lr) == (0, 0)


@pytest.mark.parametrize("kind", ["ours", "plain", "fused"])
@pytest.mark.parametrize("holds", [False, True])
def test_a_grad_scalers_skipped_updates(kind, holds):
    loop = Loop()
    optimizer, scheduler, scaler = loop.optimizer, loop.scheduler, torch.amp.GradScaler("cpu")
    if kind != "ours":
        optimizer = torch.optim.Adam(loop.model.parameters(), fused=kind == "fused")
        scheduler = options.cosine(optimizer, total_steps=200)
    for update in range(30):
        scale = scaler.get_scale()
        scaler.scale(loop.model(torch.ones(1)).sum() * (torch.inf if update < 14 else 1)).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        if not holds or scaler.get_scale() >= scale:
            scheduler.step()
    assert scheduler.last_epoch == (16 if holds else 30)


def test_a_right_loop_never_asks_the_accelerator_what_was_skipped(monkeypatch):
    loops = {"us" * 30: Loop(), "uuuuus" * 9: Loop(), "u" * 40: Loop("schedule=constant")}
    unreadable = torch.zeros((), device="meta")
    monkeypatch.setattr(type(loops["us" * 30].optimizer), "skip_flag", unreadable)
    assert [loop.play(script).updates for script, loop in loops.items()] == [30, 45, 40]


def test_the_step_with_which_torch_distributed_checkpoint_makes_its_state():
    loop = Loop("schedule.warmup=10", STAGE, per_epoch=2)
    dcp.get_optimizer_state_dict(loop.model, loop.optimizer)
    assert loop.play("us" * 10).lr == pytest.approx(0.1)


def test_a_compiled_step_is_checked_and_not_recompiled():
    loop = Loop("schedule=constant", STAGE)
    torch.compiler.reset()  # all optimizers share the code of `step`, which earlier tests may have compiled too often
    loop.optimizer.step = torch.compile(loop.optimizer.step, backend="aot_eager")
    loop.play("us" * 3)
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(ConfigError, match="stand at update 8"):
        loop.play("us" * 5 + "u" * 11)


def by_hand(optimizer):
    return lambda _: optimizer.param_groups[0].update(lr=0.05)


def by_timm(optimizer):
    return CosineLRScheduler(optimizer, t_initial=3).step


def by_torch(make):
    def attach(optimizer):
        scheduler = make(optimizer)
        return lambda epoch: epoch and scheduler.step()

    return attach


@pytest.mark.parametrize("steps_before", [0, 30])
@pytest.mark.parametrize(
    "attach", [by_hand, by_timm, by_torch(lambda o: torchs.StepLR(o, 2)), by_torch(lambda o: SWALR(o, 0.01))]
)
def test_someone_else_writes_the_learning_rates_once_an_epoch(attach, steps_before):
    loop = Loop().play("us" * steps_before)
    start_epoch = attach(loop.optimizer)
    for epoch in range(3):
        start_epoch(epoch)
        loop.play("u" * 15)
    assert loop.scheduler.last_epoch == steps_before


def test_torchs_recipe_for_weight_averaging_makes_its_scheduler_long_before_it_takes_over():
    right, wrong = Loop(), Loop()
    for loop in (right, wrong):
        SWALR(loop.optimizer, 0.01)
    assert right.play("us" * 30 + "u" * 30).updates == 60
    with pytest.raises(ConfigError, match=NOT_STEPPED):
        wrong.play(("u" * 30 + "s") * 2)


def test_a_loop_that_overwrites_every_learning_rate_of_ours():
    loop = Loop("schedule.warmup=10", total=20)
    for _ in range(50):
        for group in loop.optimizer.param_groups:
            group["lr"] = 0.05
        loop.play("us")
    assert loop.updates == 50


def test_another_scheduler_that_would_scale_the_start_of_our_warmup_is_an_error():
    loop = Loop("schedule.warmup=10")
    torchs.StepLR(loop.optimizer, 30)
    with pytest.raises(ConfigError, match="use schedule=constant"):
        loop.play("u" * 11)


def test_a_second_scheduler_of_ours_takes_over_the_check():
    loop = Loop(total=10).play("us" * 10)
    loop.scheduler = options.linear(loop.optimizer, total_steps=100)
    assert loop.play("us" * 50).lr == pytest.approx(0.05)
    with pytest.raises(ConfigError, match="stands at update 50"):
        loop.play("u" * 11)


ONE_CYCLE = {"_target_": "OneCycleLR", "max_lr": 0.1}
STEP_LR = {"_target_": "StepLR", "step_size": 3}


@pytest.mark.parametrize(
    ("target", "period", "updates", "message"),
    [
        (ONE_CYCLE, "u" * 20 + "s", 10, NOT_STEPPED),
        ({"_target_": "CosineAnnealingLR", "T_max": 200}, "u", 10, NOT_STEPPED),
        ({"_target_": "PolynomialLR", "total_iters": 200}, "us", 221, "at a learning rate of 0"),
        (STEP_LR, "u", 50, NOT_STEPPED),
        (STEP_LR, "ussss", 9, "4 times for each update"),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_a_users_own_scheduler(target, period, updates, message):
    loop = Loop(target=target, per_epoch=20)
    if "s" not in period:
        del loop.scheduler
    with pytest.raises(ConfigError, match=message):
        loop.play(period * 250)
    assert loop.updates == updates


@pytest.mark.parametrize("per_epoch", [None, 20])
def test_a_users_own_scheduler_may_count_epochs(per_epoch):
    assert Loop(target=STEP_LR, per_epoch=per_epoch).play(("u" * 20 + "s") * 4).lr == pytest.approx(0.01)


@pytest.mark.parametrize("period", ["u", "us"])
def test_a_plateau_that_gets_no_metric(period):
    loop = Loop("schedule=plateau", total=40, per_epoch=10)
    with pytest.raises(ConfigError, match=r"no metric in 25 of the run's 40 updates.*on_evaluate"):
        loop.play(period * 40)


def test_a_plateau_that_gets_its_metric_seldom():
    loop = Loop("schedule=plateau", total=40, per_epoch=4)
    for _ in range(2):
        loop.play("us" * 20).scheduler.step(metric=1.0)
    assert loop.updates == 40


def test_a_plateau_in_a_run_of_one_epoch_only_warns():
    with pytest.warns(ConfigWarning, match="no metric before the run's last update"):
        Loop("schedule=plateau", total=40, per_epoch=40).play("us" * 40)


# What a run adds.

APP = types.SimpleNamespace(metric="accuracy", mode="max")


def run(loop, total, epochs, *, alone=True):
    checks = ScheduleChecks(APP, loop.scheduler, total)
    checks.check_pace(0, len(epochs), alone=alone)
    for done, script in enumerate(epochs, 1):
        loop.play(script)
        checks.check_pace(done, len(epochs), alone=alone)
    return loop


@pytest.mark.parametrize(
    ("overrides", "total", "epoch", "end"),
    [
        ([], 8, "us" * 5, 40),
        (["schedule.min_lr=0.01"], 16, "us" * 20, 160),
        (["schedule=inverse_sqrt"], 80, "us" * 20, 160),
        ([], 320, "us" * 10, 80),
        (["schedule=constant", "schedule.warmup=10%"], 320, "us" * 10, 80),
    ],
)
def test_a_run_refuses_a_length_that_does_not_fit_after_its_first_epoch(overrides, total, epoch, end):
    loop = Loop(*overrides, total=total)
    with pytest.raises(ConfigError, match=f"total_steps={total}, but at this pace the run ends at its step {end}"):
        run(loop, total, [epoch] * 8)
    assert loop.updates == epoch.count("u")


def test_a_run_tells_short_epochs_from_a_critic():
    with pytest.raises(ConfigError, match="ends at its step 10"):
        run(Loop(total=40), 40, ["uuuus"] * 10)
    assert run(Loop(total=10), 10, ["uuuus"] * 10).lr == 0


@pytest.mark.parametrize(
    ("overrides", "total", "epochs", "alone"),
    [
        pytest.param([], 80, ["x" * 14 + "us" * 6, *["us" * 20] * 3], True, id="skipped updates"),
        pytest.param([], 80, [*["us" * 20] * 3, "us" * 26], True, id="a longer last epoch"),
        pytest.param([], 20, ["us" * 3] * 10, False, id="one of several ends early"),
        pytest.param([], 70, ["us" * 8] * 10, True, id="updates an epoch were rounded down"),
        pytest.param([], 30, ["", "", "", "us"] * 30, True, id="steps that accumulate"),
        pytest.param([], 45, ["", "us" * 5, "us" * 20, "us" * 20], False, id="one of several starts late"),
        pytest.param(["schedule=constant", "schedule.warmup=2"], 4, ["us" * 20] * 4, True, id="no difference"),
        pytest.param(["schedule=constant", "schedule.warmup=5%"], 80, ["us" * 4 + "u" * 16] * 4, True, id="flat"),
        pytest.param(["schedule=inverse_sqrt"], 999, ["us" * 20] * 4, True, id="no use of the length"),
    ],
)
def test_a_run_that_fits_is_left_alone(overrides, total, epochs, alone):
    assert run(Loop(*overrides, total=total), total, epochs, alone=alone).updates == "".join(epochs).count("u")


@pytest.mark.parametrize("target", [None, {"_target_": "ReduceLROnPlateau"}])
def test_a_run_refuses_a_plateau_that_takes_its_score_for_a_loss(target):
    scheduler = Loop("schedule=plateau", "schedule.warmup=10", target=target).scheduler
    checks = ScheduleChecks(APP, scheduler, 200)
    scheduler.step(torch.tensor(0.3))
    checks.check_plateau_mode(0.7)  # it is given a loss
    with pytest.raises(ConfigError, match=r"Set schedule.mode=max"):
        checks.check_plateau_mode(0.3)
