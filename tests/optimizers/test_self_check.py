"""The check at first use must find each kind of fault that is planted in Triton's kernels, and none without one."""

import inspect
import os
import sys

import pytest
import torch
from torch import nn

from hydra_optim import ConfigError
from hydra_optim.optimizers import self_check, triton_moments
from hydra_optim.optimizers import triton_kernels as kernels
from hydra_optim.optimizers.algorithms import adam, sgd
from hydra_optim.optimizers.backends import triton as triton_backend
from hydra_optim.optimizers.triton_kernels import tl
from tests.optimizers.support import ROUNDED, SIX_BYTES, build, speed_up_tritons_interpreter, zoo_except

pytestmark = [
    pytest.mark.filterwarnings("ignore:A penalty comes on top", "ignore::RuntimeWarning"),
    pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux"),
    pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="faults are planted in the interpreter"),
]
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


@pytest.fixture(autouse=True)
def _checked_anew(monkeypatch):
    speed_up_tritons_interpreter(monkeypatch)
    self_check._check.cache_clear()
    yield
    self_check._check.cache_clear()


def build_with_triton(overrides, dtypes):
    model = nn.Sequential(*(nn.Linear(2, 2).to(dtype) for dtype in dtypes))
    return build(model, "optimizer.backend=triton", *overrides.split())[0]


def at_launch(name, change):
    """A fault in the kernel `name`: it runs as if its arguments were what `change` makes of them."""

    def plant(monkeypatch):
        launch = triton_backend.launch

        def faulty(kernel, grid, *arguments, **constants):
            if kernel is not getattr(kernels, name):
                return launch(kernel, grid, *arguments, **constants)
            given = {**dict(zip(inspect.signature(kernel.fn).parameters, arguments, strict=False)), **constants}
            if (changed := change(given)) is not None:
                launch(kernel, grid, **{**given, **changed})

        monkeypatch.setattr(triton_backend, "launch", faulty)

    return plant


def in_cells(argument, width, column, change):
    """A fault in how `update` reads one column of its table or of its settings."""

    def changed(given):
        rows = given[argument].clone().view(-1, width.value)
        rows[:, column.value] = change(rows[:, column.value], rows)
        return {argument: rows.view(-1)}

    return at_launch("update", changed)


def in_table(column, change):
    return in_cells("table", kernels.COLUMNS, column, change)


def in_settings(column, change):
    return in_cells("settings", kernels.SETTINGS, column, change)


def in_helper(name, make):
    """A fault in a function that the kernels call. `make` gets the right one."""
    return lambda monkeypatch: monkeypatch.setattr(kernels, name, make(getattr(kernels, name)))


def truncating(right):
    def rounded(values, DTYPE):
        if tl.bfloat16 == DTYPE:
            values = (values.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
        return right(values, DTYPE)

    return rounded


def trusting_the_master(_):
    return lambda row, at, end, *constants: kernels.load(row + kernels.MASTER, at, end, tl.float32, constants[-1])


def stopping_after_one_load(right):
    return lambda values, count, MAXIMUM: right(values, tl.minimum(count, kernels.WIDE), MAXIMUM)


def zero_for_a_missing_gradient(given, zeros=torch.zeros(64)):  # noqa: B008  (it must outlive the launch)
    is_missing = given["gradients"] == 0
    return {"gradients": given["gradients"].masked_fill(is_missing, zeros.data_ptr())}


def aligned(addresses, *_):
    return addresses & -16


def in_moments(name, value):
    return lambda monkeypatch: monkeypatch.setattr(triton_moments, name, value)


CLIPPED = "optimizer=adamw clip=global_norm"
BITS_8, BITS_16 = "optimizer.state_bits=8", "optimizer.state_bits=16"
FAULTS = {
    "one learning rate for all groups": (in_settings(kernels.LR, lambda lrs, _: lrs[0].item()), "optimizer=sgd"),
    "no weight decay": (in_settings(adam.DECOUPLED_DECAY, lambda *_: 0), "optimizer=adamw"),
    "a chunk's tail is left out": (in_table(kernels.SIZE, lambda sizes, _: sizes & -4), "optimizer=lion"),
    "unaligned gradients": (at_launch("update", lambda given: {"gradients": aligned(given["gradients"])}), CLIPPED),
    "an ignored skip": (at_launch("update", lambda given: {"skip": given["skip"] * 0}), "optimizer=sgd"),
    "an ignored loss scale": (at_launch("update", lambda _: {"divisor": torch.ones(())}), "optimizer=adamw"),
    "a wrong norm": (at_launch("decide", lambda given: {"norm_out": given["norm_out"].fill_(1).clone()}), CLIPPED),
    "over 512 chunks": (in_helper("_reduce", stopping_after_one_load), CLIPPED),
    "mixed dtypes": (at_launch("update", lambda given: None if given["first_chunk"] else {}), CLIPPED, FP32, BF16),
    "missing gradients": (at_launch("update", zero_for_a_missing_gradient), "optimizer=adamw"),
    "unaligned weights": (in_table(kernels.WEIGHT, aligned), "optimizer=adamw"),
    "truncated bf16": (in_helper("_round", truncating), "optimizer=adamw", BF16),
    "truncated bf16 without masters": (in_helper("_round", truncating), "optimizer.master_weights=false", BF16),
    "weights written behind masters": (in_helper("_load_weight", trusting_the_master), "optimizer=adamw", BF16),
    "fp32 gradients": (at_launch("update", lambda _: {"in_fp32": 0}), "optimizer=sgd", BF16),
    "no AMSGrad": (in_table(adam._LARGEST_SQUARE, lambda *_: 0), "optimizer=adamw"),
    "no Nesterov": (in_settings(sgd._NESTEROV, lambda *_: 0), "optimizer=sgd"),
    "an average that never moves": (in_table(kernels.AVERAGE, lambda *_: 0), "optimizer.ema_decay=0.9"),
    "codes rounded to nearest": (in_moments("_TO_DITHER", tl.constexpr(0.0)), BITS_8),
    "16 bits rounded to nearest": (in_moments("round_to_bf16", lambda values, _: values), BITS_16),
    "weights rounded to nearest": (at_launch("update", lambda _: {"ROUNDS_WEIGHTS": False}), " ".join(ROUNDED), BF16),
    "the same bits in every step": (at_launch("update", lambda _: {"offset": 0}), " ".join(SIX_BYTES), BF16),
    "the same bits for every parameter": (in_table(kernels.FIRST_POSITION, lambda *_: 0), BITS_8),
    "scales that are never read": (in_moments("_load_scales", lambda *_: 0.0), BITS_8),
    "short blocks are left out": (in_table(kernels.PADDED_SIZE, lambda _, rows: rows[:, kernels.SIZE.value]), BITS_8),
    "blocks in the order of memory": (in_table(kernels.CHANNEL_LENGTH, lambda *_: 1), BITS_8),
}


@pytest.mark.parametrize("fault", zoo_except(FAULTS, ["an ignored loss scale", "no Nesterov"]))
def test_a_planted_fault_is_found(fault, monkeypatch):
    plant, overrides, *dtypes = FAULTS[fault]
    plant(monkeypatch)
    with pytest.raises(ConfigError, match="give different results"):  # so planting it has broken no launch
        build_with_triton(overrides, dtypes or [FP32])


@pytest.mark.zoo
def test_the_same_configs_pass_without_a_fault():
    for overrides, *dtypes in {case[1:] for case in FAULTS.values()}:
        assert build_with_triton(overrides, dtypes or [FP32]).backend == "triton"


@pytest.mark.zoo
@pytest.mark.parametrize("option", ["sgd", "adamw", "lamb", "lion"])
@pytest.mark.parametrize(
    ("overrides", "dtypes"),
    [
        ("clip=norm clip.norm_type=1 penalty=l2 optimizer.ema_decay=0.9", [FP32, BF16]),
        ("clip=global_norm penalty=l1 optimizer.master_weights=false optimizer.ema_decay=0.9", [BF16]),
        ("clip=global_norm clip.norm_type=inf optimizer.master_weights=false", [FP16]),
    ],
)
def test_sound_kernels_pass(option, overrides, dtypes):
    assert build_with_triton(f"optimizer={option} {overrides}", dtypes).backend == "triton"


@pytest.mark.zoo
@pytest.mark.parametrize(
    ("overrides", "dtype"),
    [
        (f"optimizer=lamb clip=norm penalty=l2 optimizer.ema_decay=0.9 {' '.join(SIX_BYTES)}", BF16),
        (f"optimizer=sgd clip=value penalty=l1 {BITS_8}", BF16),
        (f"optimizer=lamb clip=global_norm optimizer.master_weights=false {BITS_16}", FP16),
        (f"optimizer=lion clip=global_norm {' '.join(ROUNDED)}", BF16),
    ],
)
def test_sound_kernels_pass_with_small_state(overrides, dtype):
    assert build_with_triton(overrides, [dtype]).backend == "triton"
