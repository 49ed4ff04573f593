"""One table of optimizers, and what holds for all of them."""

import copy
import functools
import io
import itertools
import math
import pickle

import pytest
import timm.optim
import torch
from timm.utils import adaptive_clip_grad
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import hydra_optim
from hydra_optim import ConfigError
from tests.helpers import (
    EXACT,
    advance,
    assert_same_weights,
    build,
    config,
    give_gradients,
    net,
    options,
    small_swin,
    small_vit,
)

pytestmark = pytest.mark.filterwarnings("ignore:A penalty comes on top", "ignore:Muon takes")

partial = functools.partial
ORACLES = {
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "sgd optimizer.nesterov=true optimizer.fused=false": partial(torch.optim.SGD, momentum=0.9, nesterov=True),
    "sgd optimizer.dampening=0.3": partial(torch.optim.SGD, momentum=0.9, dampening=0.3),
    "fused_sgd optimizer.momentum=0": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adamw optimizer.amsgrad=true": partial(torch.optim.AdamW, amsgrad=True),
    "adamw optimizer.fused=false": torch.optim.AdamW,
    "fused_adam": torch.optim.AdamW,
    "fused_adam optimizer.adam_w_mode=false": torch.optim.Adam,
    "lamb": timm.optim.Lamb,
    "lamb optimizer.fused=false optimizer.max_grad_norm=0.1": partial(timm.optim.Lamb, max_grad_norm=0.1),
    "fused_lamb optimizer.max_grad_norm=null": partial(timm.optim.Lamb, max_grad_norm=None),
    "rmsprop optimizer.momentum=0.5": partial(torch.optim.RMSprop, momentum=0.5),
    "radam": torch.optim.RAdam,
    "nadam": torch.optim.NAdam,
    "adafactor": torch.optim.Adafactor,
    "lion": timm.optim.Lion,
    "lars": partial(timm.optim.Lars, momentum=0.9),
    "muon": partial(timm.optim.Muon, nesterov=True, eps=1e-8),
    "timm optimizer.name=AdamP": partial(timm.optim.AdamP, wd_ratio=0.01, nesterov=True),
    "timm optimizer.name=lambc": partial(timm.optim.Lamb, trust_clip=True),
}
CLIPS = {
    "none": lambda params: None,
    "global_norm": lambda params: clip_grad_norm_(params, 1),
    "global_norm clip.norm_type=inf": lambda params: clip_grad_norm_(params, 1, math.inf),
    "norm": lambda params: [clip_grad_norm_(p, 1) for p in params],
    "value": lambda params: clip_grad_value_(params, 1),
    "adaptive": adaptive_clip_grad,
}
PENALTIES = {"none": torch.zeros_like, "l1": torch.sign, "l2": torch.clone}
every_optimizer = pytest.mark.parametrize("option", options("optimizer"))


def make(model, option, clip="none", penalty="none"):
    overrides = f"optimizer={option} optimizer.lr=0.01 optimizer.weight_decay=0.1 schedule=constant".split()
    cfg = config(*overrides)
    cfg["clip"] = config(*f"clip={clip}".split())["clip"]
    cfg["penalty"] = config(f"penalty={penalty}", *["penalty.coeff=0.05"] * (penalty != "none"))["penalty"]
    return hydra_optim.build(cfg, model)[0]


def reference(model, option, clip="none", penalty="none"):
    """The same step, written out with torch's and timm's own tools."""
    params = list(model.parameters())
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in params]
    for group in groups if option == "muon" else ():
        group.update({} if group["params"][0] is model[3].weight else {"use_fallback": True, "nesterov": False})
    optimizer = ORACLES[option](groups, lr=0.01)

    def step():
        live = [p for p in params if p.grad is not None]
        CLIPS[clip](live)
        for p in live:
            p.grad += 0.05 * PENALTIES[penalty](p.detach()) * (p.ndim > 1)
        optimizer.step()

    return step


def compare(option, clip="none", penalty="none", *, dtype=torch.float32, prepare=lambda model, step: None):
    ours, theirs = net(dtype=dtype), net(dtype=dtype).float()
    optimizer, step_theirs = make(ours, option, clip, penalty), reference(theirs, option, clip, penalty)
    for step in range(7):
        for model in (ours, theirs):
            give_gradients(model, step)
            prepare(model, step)
        optimizer.step(), step_theirs()
    saved = optimizer.state_dict()
    names = [name for group in saved["param_groups"] for name in group["param_names"]]
    found = {name: saved["state"].get(at, {}).get("master", ours.get_parameter(name)) for at, name in enumerate(names)}
    # Muon orthogonalises in bf16, which turns a last-digit difference into a third-digit one.
    tolerance = {"rtol": 1e-4, "atol": 1e-3 if option == "muon" else 2e-6}
    torch.testing.assert_close(found, dict(theirs.named_parameters()), **tolerance)
    assert all(torch.equal(value.to(dtype), ours.get_parameter(name)) for name, value in found.items())
    assert not torch.equal(theirs[3].weight, net(dtype=dtype).float()[3].weight)


def test_the_table_has_every_option():
    assert {option.split()[0] for option in ORACLES} == set(options("optimizer"))
    assert {option.split()[0] for option in CLIPS} == set(options("clip"))
    assert set(PENALTIES) == set(options("penalty"))


@pytest.mark.parametrize("option", ORACLES)
def test_updates_with_every_clip_and_penalty(option):
    """Each optimizer meets every clip, penalty and dtype, and over the optimizers so does each of those."""
    turn, penalties = list(ORACLES).index(option), list(PENALTIES)
    for index, clip in enumerate(CLIPS):
        dtype = (torch.float32, torch.bfloat16)[(turn + index) % 2]
        compare(option, clip, penalties[(turn // 2 + index) % 3], dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("option", ["sgd", "sgd optimizer.dampening=0.3", "adamw", "lamb"])
def test_the_path_that_accelerators_take(option, dtype, monkeypatch):
    """Multi-tensor batches, with the skip kept as a tensor, run here on the CPU."""
    monkeypatch.setattr("hydra_optim.optimizers.layout.one_at_a_time", lambda device: False)
    for clip, penalty in [("none", "none"), ("global_norm", "none"), ("norm", "l1")]:
        compare(option, clip, penalty, dtype=dtype)
        if clip != "none":
            skips_without_a_trace(option, clip, penalty, dtype, math.nan)


def missing(model, step):
    model[5].weight.grad = None if step in (0, 1, 4) else model[5].weight.grad


def zeros(model, step):
    for p in model.parameters() if step in (0, 3) else ():
        p.grad.zero_()


def channels_last_midway(model, step):
    if step == 2:
        model.to(memory_format=torch.channels_last)
    weight = model[0].weight  # and a gradient that is laid out otherwise
    weight.grad = weight.grad.contiguous(memory_format=torch.contiguous_format if step % 2 else torch.channels_last)


def with_gaps(model, step):
    if step == 1:
        model[3].weight.data = model[3].weight.data.repeat_interleave(2, dim=1)[:, ::2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("prepare", [missing, zeros, channels_last_midway, with_gaps])
@pytest.mark.parametrize("option", [option for option in ORACLES if not option.startswith("fused")])
def test_awkward_gradients_and_layouts(option, prepare, dtype):
    compare(option, "global_norm", dtype=dtype, prepare=prepare)


def skips_without_a_trace(option, clip, penalty, dtype, poison):
    models = net(dtype=dtype), net(dtype=dtype)
    optimizers = [make(model, option, clip, penalty) for model in models]
    for step in range(3):
        give_gradients(models[0], 99)
        models[0][3].bias.grad[1] = poison
        optimizers[0].step()
        assert optimizers[0].skipped
        for model, optimizer in zip(models, optimizers, strict=True):
            advance(model, optimizer, None, [step])
            assert not optimizer.skipped
    assert_same_weights(*models, **EXACT)


@pytest.mark.parametrize("poison", [math.inf, math.nan])
@every_optimizer
def test_a_gradient_that_is_not_finite_skips_the_step(option, poison):
    for clip in list(CLIPS)[1:]:
        skips_without_a_trace(option, clip, "l2", torch.float32, poison)


@pytest.mark.parametrize("unscale", [False, True])
@every_optimizer
def test_a_grad_scaler_changes_nothing(option, unscale):
    scaled, plain = net(), net()
    optimizer, other = make(scaled, option, "global_norm", "l1"), make(plain, option, "global_norm", "l1")
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    scaler.scale(torch.ones(()))
    for step in range(4):
        give_gradients(scaled, step, math.inf if step == 1 else scaler.get_scale())
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer), scaler.update()
        assert optimizer.skipped == (step == 1)
    advance(plain, other, None, [0, 2, 3])
    assert scaler.get_scale() == 512
    assert_same_weights(scaled, plain)


@every_optimizer
def test_tensor_rates(option):
    models = net(), net()
    for model, wrap in zip(models, (float, torch.tensor), strict=True):
        cfg = config(f"optimizer={option}", "+grouping.rules={slow:{match:'0',lr_mult:0.5}}")
        cfg["optimizer"]["lr"] = wrap(2**-7)
        optimizer, scheduler = hydra_optim.build(cfg, model, total_steps=5)
        rates = [group["lr"] for group in optimizer.param_groups]
        advance(model, optimizer, scheduler, range(3))
        optimizer.load_state_dict(optimizer.state_dict())
    assert all(group["lr"] is rate for group, rate in zip(optimizer.param_groups, rates, strict=True))
    assert all(isinstance(rate, torch.Tensor) for rate in rates)
    assert_same_weights(*models)


def through_a_file(state):
    torch.save(state, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def by_state(model, optimizer, scheduler, fresh):
    saved = through_a_file([part.state_dict() for part in (model, optimizer, scheduler)])
    for part, state in zip(fresh, saved, strict=True):
        part.load_state_dict(state)
    return fresh


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("how", ["state", "deepcopy", "pickle"])
@every_optimizer
def test_a_copy_goes_on_bit_for_bit(option, how, dtype):
    def start(seed):
        model = net(seed, dtype)
        return model, *build(
            model, f"optimizer={option}", "clip=global_norm", "penalty=l2", "schedule.warmup=2", total=8
        )

    first = start(0)
    advance(*first, range(3))
    second = {
        "state": lambda: by_state(*first, start(1)),
        "deepcopy": lambda: copy.deepcopy(first),
        "pickle": lambda: pickle.loads(pickle.dumps(first)),
    }[how]()
    advance(*first, range(3, 7)), advance(*second, range(3, 7))
    assert_same_weights(first[0], second[0], **EXACT)


@every_optimizer
def test_a_plain_group_can_be_added(option):
    optimizer, scheduler = build(model := net(), f"optimizer={option}")
    advance(model, optimizer, scheduler, range(2))
    model.extra = nn.Linear(4, 4)
    before = model.extra.weight.detach().clone()
    optimizer.add_param_group({"params": model.extra.parameters()})
    advance(model, optimizer, scheduler, range(2))
    assert not torch.equal(model.extra.weight, before)


def pairs_of_optimizer_grouping_and_schedule():
    """Every pair of options from two of the three groups is in one of these triples."""
    optimizers, groupings, schedules = options("optimizer"), options("grouping"), options("schedule")
    longest = max(len(optimizers), len(schedules))
    return [
        (optimizers[i % len(optimizers)], groupings[(i + j) % len(groupings)], schedules[j % len(schedules)])
        for i in range(longest)
        for j in range(longest)
    ]


def test_the_triples_cover_every_pair():
    triples, groups = pairs_of_optimizer_grouping_and_schedule(), ("optimizer", "grouping", "schedule")
    for one, other in itertools.combinations(range(3), 2):
        expected = set(itertools.product(options(groups[one]), options(groups[other])))
        assert {(triple[one], triple[other]) for triple in triples} == expected


@pytest.mark.parametrize("grouping", options("grouping"))
def test_every_optimizer_grouping_and_schedule_steps(grouping):
    model = small_swin() if "swin" in grouping else small_vit()
    for option, paired_grouping, schedule in pairs_of_optimizer_grouping_and_schedule():
        if paired_grouping != grouping:
            continue
        steps = ["schedule.steps=[[5,1e-5]]"] if schedule == "piecewise" else []
        cfg = {
            "optimizer": config(f"optimizer={option}")["optimizer"],
            "grouping": config(f"grouping={grouping}")["grouping"],
            "schedule": config(f"schedule={schedule}", *steps)["schedule"],
        }
        give_gradients(model, 0)
        before = model.patch_embed.proj.weight.detach().clone()
        optimizer, scheduler = hydra_optim.build(cfg, model, total_steps=20, steps_per_epoch=5)
        for _ in range(2):
            optimizer.step(), scheduler.step()
        assert all(p.isfinite().all() for p in model.parameters()), (option, schedule)
        assert not torch.equal(model.patch_embed.proj.weight, before), (option, schedule)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", timm.optim.list_optimizers())
def test_every_name_of_timm_trains_or_is_refused_with_the_reason(name):
    cfg, model, x, y = (
        config("optimizer=timm", "schedule=constant"),
        net(),
        torch.randn(8, 3, 4, 4),
        torch.arange(8) % 4,
    )
    cfg["optimizer"].update(name=name, lr=1.0 if name == "adadelta" else 0.01)
    if name == "adahessian" or name.startswith(("bnb", "fused")):
        with pytest.raises(ConfigError, match=r"second derivatives|needs the package (apex|bitsandbytes)"):
            hydra_optim.build(cfg, model)
        return
    optimizer, losses = hydra_optim.build(cfg, model)[0], []
    with torch.compiler.set_stance("force_eager"):  # Kron would compile its helpers
        for _ in range(30):
            losses.append(nn.functional.cross_entropy(model(x), y))
            losses[-1].backward()
            optimizer.step(), optimizer.zero_grad()
    assert losses[-1] < 0.9 * losses[0]
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
