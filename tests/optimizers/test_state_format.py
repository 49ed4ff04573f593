"""`optimizer.state_bits` and `optimizer.stochastic_rounding`, with torch's kernels."""

import copy
import json
import math

import pytest
import torch
from torch import nn

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.optimizers import block_codes, options
from hydra_optim.optimizers.backends import tiles
from hydra_optim.optimizers.noise import RandomBits, round_to_bf16_
from hydra_optim.optimizers.optimizer import Optimizer
from hydra_optim.optimizers.state_format import MEAN, SQUARE
from tests.helpers import EXACT, Holder, advance, assert_same_weights, give_gradients
from tests.optimizers.support import (
    CLIPS,
    PENALTIES,
    ROUNDED,
    SIX_BYTES,
    build,
    build_foreign,
    config,
    make,
    reference,
    sampled,
    through_a_file,
    wide_net,
)

pytestmark = pytest.mark.filterwarnings("ignore:A penalty comes on top")
BF16 = torch.bfloat16


def encoded(values, kind, bits=None):
    codes, scales = torch.empty_like(values, dtype=kind), torch.empty(block_codes.scales_shape(values.shape))
    block_codes.encode(values.clone(), codes, scales, bits)
    return codes, scales


def one_matrix(make=options.adam, dtype=torch.float32, **keys):
    weight = nn.Parameter(torch.ones(32, 128, dtype=dtype))
    return weight, make([weight], **keys)


def moment(optimizer, param, key):
    state = optimizer.state[param]
    return state[key].float() if key in state else block_codes.decode(state[f"{key}/codes"], state[f"{key}/scales"])


def test_the_codes_are_as_documented():
    values = torch.zeros(2, 130)
    values[0, :4], values[0, 128:], values[1, 0] = torch.tensor([6, -2, 0, -6]), torch.tensor([1, -3]), 5
    codes, scales = encoded(values, MEAN)
    assert scales.flatten().tolist() == pytest.approx([6, 3, 5, 1e-30], rel=1e-6, abs=0)
    assert codes[0, :4].tolist() == [127, -64, 0, -127] and codes[0, 128:].tolist() == [64, -127]
    assert block_codes.decode(codes, scales)[0, 1].item() == pytest.approx(-6 * 64 / 190)
    codes, scales = encoded(values.square(), SQUARE)
    assert scales[0].tolist() == [6, 3] and codes[0, :4].tolist() == [255, 84, 0, 255]
    assert block_codes.decode(codes, scales)[0, 1:3].tolist() == pytest.approx([(6 * 85 / 256) ** 2, (6 / 256) ** 2])


@pytest.mark.parametrize("scale", [1e-15, 1, 1e15])
def test_codes_are_near_unbiased_and_stay_as_they_are_when_encoded_again(scale):
    values = torch.randn(3, 5, 40, generator=torch.Generator().manual_seed(0))
    for kind, exact, power in ((MEAN, values, 1), (SQUARE, (values.abs() + 0.1).square(), 2)):
        all_bits = [RandomBits(step).like(values, 0) for step in range(100)]
        drawn = [encoded(exact * scale**power, kind, bits) for bits in all_bits]
        errors = torch.stack([block_codes.decode(*one) / scale**power for one in drawn]) - exact
        assert errors.abs().max() < exact.abs().max() / 60
        assert errors.mean(0).abs().mean() < errors.abs().mean() / 6  # a tenth, if the draws are independent
        assert torch.equal(encoded(block_codes.decode(*drawn[0]), kind, all_bits[1])[0], drawn[0][0])


def test_rounding_to_bf16_keeps_the_mean_and_special_values():
    values = torch.full((50, 1000), -1 - 2**-7 / 10)
    rounded = torch.stack([round_to_bf16_(row, RandomBits(at).like(row, 7)) for at, row in enumerate(values)])
    assert rounded.unique().tolist() == [-1 - 2**-7, -1]
    assert (rounded < -1).float().mean().item() == pytest.approx(0.1, abs=0.005)
    special = torch.tensor([0, 1.5, math.inf, -math.inf, math.nan, math.nan])
    special.view(torch.int32)[-1] = 0x7FFFFFFF
    for bits in (0, -1):
        found = round_to_bf16_(special.clone(), torch.full((6,), bits, dtype=torch.int32))
        torch.testing.assert_close(found, special, equal_nan=True, **EXACT)


@pytest.mark.parametrize(
    ("option", "clip"),
    sampled(["adamw", "lamb", "sgd optimizer.dampening=0.3", "adamw optimizer.amsgrad=true", "adam"], CLIPS),
)
def test_every_algorithm_clip_and_penalty_follows_torch_and_timm(option, clip, monkeypatch):
    turn = len(option) + len(clip)
    monkeypatch.setattr("hydra_optim.optimizers.layout.one_at_a_time", lambda device: turn % 2 == 0)
    for bits, dtype, tolerance in ((8, BF16, 0.03), (16, torch.float32, 0.005)):
        penalty = list(PENALTIES)[(turn + bits) % 3]
        ours, theirs, start = wide_net(dtype), wide_net(dtype).float(), wide_net(dtype).float()
        optimizer = make(ours, f"{option} optimizer.state_bits={bits}", clip, penalty)
        step_theirs = reference(theirs, option, clip, penalty)
        for step in range(4):
            give_gradients(ours, step), give_gradients(theirs, step)
            optimizer.step(), step_theirs()
        for found, expected, first in zip(ours.parameters(), theirs.parameters(), start.parameters(), strict=True):
            error = (optimizer.master_weight(found) - expected).norm() / (expected - first).norm()
            assert error < (tolerance if found.ndim > 1 else 1e-3) * (3 if penalty == "l1" else 1)  # signs flip near 0
            assert torch.equal(found, optimizer.master_weight(found).to(dtype))


@pytest.mark.parametrize("option", ["adamw", "lamb", "sgd", "lion"])
def test_with_stochastic_rounding_one_update_lands_next_to_the_exact_one(option):
    ours, theirs = wide_net(BF16), wide_net(BF16).float()
    optimizer = make(ours, " ".join([option, *ROUNDED]), "norm", "l2")
    give_gradients(ours, 0), give_gradients(theirs, 0)
    optimizer.step(), reference(theirs, option, "norm", "l2")()
    torch.testing.assert_close(copy.deepcopy(ours).float().state_dict(), theirs.state_dict(), rtol=2**-6, atol=1e-5)
    assert {value.dtype for state in optimizer.state.values() for value in state.values()} == {torch.float32}


def test_updates_below_the_last_digit_add_up():
    for rounds, expected in ((True, 0.99), (False, 1)):
        keys = {"lr": 1e-4, "momentum": 0, "master_weights": False, "stochastic_rounding": rounds}
        weight, optimizer = one_matrix(options.sgd, BF16, **keys)
        for _ in range(100):
            weight.grad = torch.ones_like(weight)
            optimizer.step()
        assert weight.float().mean().item() == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("bits", [8, 16])
def test_the_variance_decays_though_a_step_changes_less_than_a_code(bits):
    weight, optimizer = one_matrix(state_bits=bits)
    weight.grad = torch.zeros_like(weight)
    optimizer.step()
    start = torch.full_like(weight, 0.25).index_fill_(1, torch.tensor(0), 1)
    optimizer.state[weight]["exp_avg_sq"] = start
    optimizer.load_state_dict(optimizer.state_dict())
    for _ in range(200):
        weight.grad = torch.zeros_like(weight).index_fill_(1, torch.tensor(0), 1)  # which holds the scales at 1
        optimizer.step()
    assert moment(optimizer, weight, "exp_avg_sq")[:, 1:].mean().item() == pytest.approx(0.25 * 0.999**200, rel=0.005)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("outlier", [0, 1e-42, 1e-25, 1, 1e12, 1e30, math.inf, math.nan])
def test_no_gradient_makes_another_weight_explode(outlier, bits):
    weight, optimizer = one_matrix(state_bits=bits, lr=1)
    sizes = torch.tensor([0, 1e-44, 1e-30, 1e-22, 1e-12, 1e-6, 1e-3, 1]).repeat(4)[:, None]
    generator = torch.Generator().manual_seed(0)
    for step in range(12):
        weight.grad = torch.randn(32, 128, generator=generator) * sizes * (step < 9)
        weight.grad[:16, 0] = outlier if step == 2 else 0
        weight.data.zero_()
        optimizer.step()
        assert weight[:, 1:].abs().max() < 2  # Adam's updates are about lr
        assert not weight[::8, 1:].any()
        assert step != 2 or weight[:16, 0].isnan().all() != math.isfinite(outlier)


def test_what_is_small_takes_six_bytes_and_the_rest_keeps_fp32_state():
    layers = {"tokens": nn.Embedding(64, 128), "big": nn.Linear(256, 64), "small": nn.Linear(64, 8)}
    model = Holder(**layers, narrow=nn.Linear(8, 512), scalar=nn.Parameter(torch.ones(()))).to(BF16)
    optimizer, _ = build(model, *SIX_BYTES)
    advance(model, optimizer, None, [0])
    for name, param in model.named_parameters():
        size = sum(value.nbytes for key, value in optimizer.state[param].items() if key != "step")
        assert size / param.numel() == (2 + 8 / 128 if name == "big.weight" else 8), name


@pytest.mark.parametrize(
    "overrides",
    [SIX_BYTES, ROUNDED, ("optimizer.state_bits=16", "optimizer.amsgrad=true", "optimizer.ema_decay=0.9")],
)
def test_the_plan_tells_what_the_state_will_take(overrides):
    model = Holder(tokens=nn.Embedding(512, 128), body=nn.Linear(300, 2000), head=nn.Linear(50, 90)).to(BF16)
    model.head.requires_grad_(False)
    shown = str(hydra_optim.plan(config(*overrides), model))
    optimizer, _ = build(model, *overrides)
    advance(model, optimizer, None, [0])
    size = sum(value.nbytes for state in optimizer.state.values() for value in state.values())
    assert f"Optimizer state: {size / 1e6:.1f} MB, or {size / (512 * 128 + 301 * 2000):.2f} bytes an element" in shown
    assert "Optimizer state" not in str(hydra_optim.plan(config(), model))


def test_the_result_depends_on_no_tile_size_layout_or_generator(monkeypatch):
    models = wide_net(BF16), wide_net(BF16).to(memory_format=torch.channels_last)
    models[1][2].weight.data = models[1][2].weight.data.T.contiguous().T
    for seed, model in enumerate(models):
        torch.manual_seed(seed)
        random_state = torch.get_rng_state()
        advance(model, build(model, *SIX_BYTES, "optimizer.fused=false")[0], None, range(3))
        assert torch.equal(torch.get_rng_state(), random_state)
        monkeypatch.setattr(tiles, "_ON_THE_CPU", 1000)
    assert_same_weights(*models, **EXACT)


@pytest.mark.parametrize("option", ["sgd optimizer.dampening=0.5", "adamw optimizer.ema_decay=0.5", "lamb"])
def test_a_loss_scale_changes_nothing_and_a_skip_changes_no_state(option):
    overrides = *f"optimizer={option}".split(), *SIX_BYTES
    scaled, plain = wide_net(BF16), wide_net(BF16)
    optimizers = build(scaled, *overrides)[0], build(plain, *overrides, "clip=global_norm", "clip.max_norm=1e9")[0]
    for step in range(5):
        is_skipped = step in (0, 3)
        before = copy.deepcopy(optimizers[0].state_dict()["state"])
        give_gradients(scaled, step, math.inf if is_skipped else 1024)
        give_gradients(plain, step, math.inf if is_skipped else 1)
        optimizers[0].grad_scale, optimizers[0].found_inf = torch.tensor(1024.0), torch.tensor(float(is_skipped))
        optimizers[0].step(), optimizers[1].step()
        if is_skipped:
            torch.testing.assert_close(optimizers[0].state_dict()["state"], before, **EXACT)
    assert_same_weights(scaled, plain, **EXACT)


def test_stages_and_the_average():
    model, start = wide_net(BF16), wide_net(BF16)
    rules = "grouping.rules=" + json.dumps({"late": {"match": "2.*", "start": 2}})
    optimizer, scheduler = build(model, *SIX_BYTES, rules, "optimizer.ema_decay=0.5", "optimizer.lr=0.1")
    advance(model, optimizer, scheduler, range(2))
    assert torch.equal(model[2].weight, start[2].weight) and model[2].weight not in optimizer.state
    advance(model, optimizer, scheduler, [2])
    state = optimizer.state[model[2].weight]
    assert state["step"] == 1 and state["exp_avg/codes"].any()
    torch.testing.assert_close(state["weight_average"], (start[2].weight.float() + model[2].weight.float()) / 2)


@pytest.mark.parametrize("overrides", [SIX_BYTES, ("optimizer=sgd", "optimizer.state_bits=16"), ROUNDED])
def test_a_resume_and_a_copy_are_bit_for_bit(overrides):
    def start():
        model = wide_net(BF16)
        return model, *build(model, *overrides)

    first, resumed = start(), start()
    advance(*first, range(2))
    for saved, fresh in zip(first, resumed, strict=True):
        fresh.load_state_dict(through_a_file(saved.state_dict()))
    copied = copy.deepcopy(first)
    for run in (first, resumed, copied):
        advance(*run, range(2, 4))
        assert_same_weights(run[0], first[0], **EXACT)
        torch.testing.assert_close(run[1].state_dict()["state"], first[1].state_dict()["state"], **EXACT)


@pytest.mark.parametrize(("saved_bits", "bits"), [(8, 32), (8, 16), (16, 8), (16, 32), (32, 8), (32, 16)])
def test_a_checkpoint_loads_under_other_bits_and_another_layout(saved_bits, bits):
    model = wide_net().to(memory_format=torch.channels_last)
    old, _ = build(model, f"optimizer.state_bits={saved_bits}")
    advance(model, old, None, range(2))
    new, _ = build(model.to(memory_format=torch.contiguous_format), f"optimizer.state_bits={bits}")
    new.load_state_dict(through_a_file(old.state_dict()))
    weight = model[1].weight
    assert new.state[weight]["exp_avg/codes" if bits == 8 else "exp_avg"].element_size() == bits // 8
    assert len(new.state[weight]) == (5 if bits == 8 else 3)
    for key in ("exp_avg", "exp_avg_sq"):
        expected = moment(old, weight, key)
        error = (moment(new, weight, key) - expected).norm() / expected.norm()
        assert error <= {32: 0, 16: 0.003, 8: 0.01}[bits]
    advance(model, new, None, [2])
    assert new.state[weight]["step"] == 3


@pytest.mark.parametrize("bits", [8, 16])
def test_state_comes_from_torchs_own_adamw_and_goes_to_a_wrapped_one(bits):
    model = wide_net()
    advance(model, plain := torch.optim.AdamW(model.parameters()), None, range(2))
    ours, _ = build(model, f"optimizer.state_bits={bits}")
    ours.adopt(plain)
    wrapped, _ = build_foreign(model, "torch.optim.AdamW", weight_decay=0.05)
    wrapped.adopt(ours)
    found, expected = wrapped.state[model[2].weight], plain.state[model[2].weight]
    torch.testing.assert_close(dict(found), expected, rtol=0.01, atol=0.004)


def test_damaged_or_outgrown_codes_are_errors():
    optimizer, _ = build(model := wide_net(), "optimizer.state_bits=8")
    advance(model, optimizer, None, [0])
    for change in ({"exp_avg/scales": torch.ones(1)}, {"exp_avg/codes": model[1].weight.detach()}):
        saved = optimizer.state_dict()
        next(state for state in saved["state"].values() if "exp_avg/codes" in state).update(change)
        with pytest.raises(ConfigError, match="cast or parted from its exp_avg/scales"):
            optimizer.load_state_dict(saved)
    model[2].weight.data = torch.zeros(50, 256)
    with pytest.raises(ConfigError, match=r"2.weight now has the shape \(50, 256\)"):
        advance(model, optimizer, None, [1])


@pytest.mark.parametrize(
    ("overrides", "dtype", "message"),
    [
        (["optimizer.state_bits=4"], BF16, "state_bits.* must be 32, 16 or 8"),
        (["optimizer.state_bits=true"], BF16, "state_bits.* must be 32, 16 or 8"),
        (["optimizer=lion", "optimizer.state_bits=8"], BF16, "is for sgd, adam, adamw and lamb, and not for lion"),
        (["optimizer=muon", "optimizer.state_bits=16"], BF16, "and not for muon"),
        (["optimizer=rmsprop", *ROUNDED], BF16, "not for rmsprop, which writes the weights itself"),
        (["optimizer.stochastic_rounding=true"], BF16, "Set optimizer.master_weights=false too"),
        (ROUNDED, torch.float32, "is for bf16 weights, but those that train are torch.float32"),
        (ROUNDED, torch.float16, "is for bf16 weights, but those that train are torch.float16"),
    ],
)
def test_keys_that_would_do_nothing_are_errors_at_build(overrides, dtype, message):
    with pytest.raises(ConfigError, match=message):
        build(wide_net(dtype), *overrides)


def test_a_target_and_a_later_cast_are_refused_too():
    with pytest.raises(ConfigError, match="state_bits=8 is for sgd"):
        build_foreign(wide_net(), "torch.optim.AdamW", state_bits=8)
    with pytest.raises(ConfigError, match="must be 32, 16 or 8"):
        Optimizer(torch.optim.SGD, wide_net().parameters(), name="sgd", state_bits=12)
    optimizer, _ = build(model := wide_net(BF16), *ROUNDED)
    with pytest.raises(ConfigError, match="is for bf16 weights"):
        advance(model.half(), optimizer, None, [0])


def test_deepspeeds_partitions_and_copies_are_refused_by_name():
    optimizer, _ = build(wide_net(BF16), *SIX_BYTES)
    with pytest.raises(ConfigError, match=r"ZeRO.*optimizer.state_bits=8.*optimizer.stochastic_rounding=true"):
        optimizer.check_can_be_partitioned()
    for group in optimizer.param_groups:
        group["params"] = [param.detach().float().requires_grad_() for param in group["params"]]
    with pytest.raises(ConfigError, match=r"fp32 copies.*optimizer.stochastic_rounding=true"):
        optimizer.step()
