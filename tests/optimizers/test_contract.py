"""One table of optimizers, and what holds for all of them."""

import copy
import itertools
import math
import pickle

import pytest
import timm.optim
import torch
from torch import nn

import hydra_optim
from hydra_optim import ConfigError
from tests import helpers
from tests.helpers import (
    EXACT,
    advance,
    assert_same_weights,
    give_gradients,
    net,
    options,
    small_swin,
    small_vit,
)
from tests.optimizers.support import (
    CLIPS,
    ORACLES,
    PENALTIES,
    build,
    channels_last_midway,
    compare,
    config,
    make,
    missing,
    sampled,
    skips_without_a_trace,
    through_a_file,
    with_gaps,
    zeros,
    zoo_except,
)

pytestmark = pytest.mark.filterwarnings("ignore:A penalty comes on top")

every_optimizer = pytest.mark.parametrize("option", options("optimizer"))


def test_the_quick_config_is_the_composed_one():
    overrides = "optimizer=lamb", "optimizer.eps=1e-3", "clip=norm"
    quick, composed = (
        hydra_optim.build(make_config(*overrides), net(), total_steps=9) for make_config in (config, helpers.config)
    )
    assert quick[0].state_dict() == composed[0].state_dict()
    assert quick[1].state_dict() == composed[1].state_dict()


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


@pytest.mark.parametrize(
    ("option", "dtype"),
    sampled(["sgd", "sgd optimizer.dampening=0.3", "adamw", "lamb", "lion", "muon"], [torch.float32, torch.bfloat16]),
)
def test_the_path_that_accelerators_take(option, dtype, monkeypatch):
    """Multi-tensor batches, with the skip kept as a tensor, run here on the CPU."""
    monkeypatch.setattr("hydra_optim.optimizers.layout.one_at_a_time", lambda device: False)
    for clip, penalty in [("none", "none"), ("global_norm", "none"), ("norm", "l1"), ("adaptive", "l2")]:
        compare(option, clip, penalty, dtype=dtype)
        if clip != "none":
            skips_without_a_trace(option, clip, penalty, dtype, math.nan)


@pytest.mark.parametrize(
    ("option", "prepare", "dtype"),
    sampled(
        [option for option in ORACLES if not option.startswith("fused")],
        [missing, zeros, channels_last_midway, with_gaps],
        [torch.float32, torch.float16, torch.bfloat16],
    ),
)
def test_awkward_gradients_and_layouts(option, prepare, dtype):
    compare(option, "global_norm", dtype=dtype, prepare=prepare)


@pytest.mark.parametrize(("option", "poison"), sampled(options("optimizer"), [math.inf, math.nan]))
def test_a_gradient_that_is_not_finite_skips_the_step(option, poison):
    for clip in list(CLIPS)[1:]:
        skips_without_a_trace(option, clip, "l2", torch.float32, poison)


@pytest.mark.parametrize(("option", "unscale"), sampled(options("optimizer"), [False, True]))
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
        cfg = config(f"optimizer={option}", "grouping.rules={slow: {match: '0', lr_mult: 0.5}}")
        cfg["optimizer"]["lr"] = wrap(2**-7)
        optimizer, scheduler = hydra_optim.build(cfg, model, total_steps=5)
        rates = [group["lr"] for group in optimizer.param_groups]
        advance(model, optimizer, scheduler, range(3))
        optimizer.load_state_dict(optimizer.state_dict())
    assert all(group["lr"] is rate for group, rate in zip(optimizer.param_groups, rates, strict=True))
    assert all(isinstance(rate, torch.Tensor) for rate in rates)
    assert_same_weights(*models)


def by_state(model, optimizer, scheduler, fresh):
    saved = through_a_file([part.state_dict() for part in (model, optimizer, scheduler)])
    for part, state in zip(fresh, saved, strict=True):
        part.load_state_dict(state)
    return fresh


@pytest.mark.parametrize(
    ("option", "how", "dtype"),
    sampled(options("optimizer"), ["state", "deepcopy", "pickle"], [torch.float32, torch.bfloat16]),
)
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
    optimizer.add_param_group(
        {"params": model.extra.parameters(), **({"use_fallback": False} if option == "muon" else {})}
    )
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


@pytest.mark.parametrize("grouping", zoo_except(options("grouping"), ["layer_decay"]))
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
@pytest.mark.parametrize(
    "name", zoo_except(timm.optim.list_optimizers(), ["adahessian", "adamuon", "adan", "fusedadam", "madgrad"])
)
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


@pytest.mark.parametrize(
    ("option", "prepare"),
    sampled(
        ["sgd optimizer.dampening=0.3", "adamw optimizer.amsgrad=true", "lamb"],
        [missing, channels_last_midway, with_gaps],
    ),
)
def test_large_parameters_with_masters_are_updated_in_tiles(option, prepare, monkeypatch):
    monkeypatch.setattr("hydra_optim.optimizers.backends.cpu._FITS_CACHE", 50)
    compare(option, "global_norm", dtype=torch.bfloat16, prepare=prepare)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("option", ["lion", "adamw optimizer.fused=false"])
def test_so_are_those_without_a_fused_kernel(option, dtype, monkeypatch):
    monkeypatch.setattr("hydra_optim.optimizers.backends.cpu._FITS_CACHE", 50)
    compare(option, "global_norm", dtype=dtype, prepare=channels_last_midway)
