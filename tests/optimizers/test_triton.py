"""The Triton back end. Without a GPU its kernels run in Triton's interpreter, and are compiled for GPUs too."""

import copy
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.errors import ConfigWarning
from hydra_optim.optimizers import self_check, triton_kernels
from hydra_optim.optimizers.backends import choice
from hydra_optim.optimizers.backends import triton as triton_backend
from hydra_optim.torch_private import TorchDispatchMode
from tests.helpers import EXACT, Holder, advance, assert_same_weights, give_gradients, net
from tests.optimizers import support
from tests.optimizers.support import (
    CLIPS,
    ORACLES,
    PENALTIES,
    ROUNDED,
    SIX_BYTES,
    build,
    compare,
    config,
    sampled,
    through_a_file,
    zoo_except,
)

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
pytestmark = [
    pytest.mark.filterwarnings("ignore:A penalty comes on top", "ignore::RuntimeWarning"),
    pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux"),
    pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a GPU or the interpreter"),
]
TRITON = "optimizer.backend=triton"
DTYPES = torch.float32, torch.bfloat16, torch.float16
OPTIONS = [
    option for option in ORACLES if option.split()[0].removeprefix("fused_") in ("sgd", "adam", "adamw", "lamb", "lion")
]
find_fault = self_check.find_fault


@pytest.fixture(autouse=True)
def on_the_device(monkeypatch):
    """The check at first use has its own tests, and would double the time of the others."""
    monkeypatch.setattr(self_check, "find_fault", lambda *_, **__: None)
    support.speed_up_tritons_interpreter(monkeypatch)
    monkeypatch.setattr(support, "net", lambda **keys: net(**keys).to(DEVICE))


@pytest.fixture
def launches(monkeypatch):
    """Records the kernels in place of running them."""
    found = []
    monkeypatch.setattr(triton_backend, "launch", lambda kernel, *_, **__: found.append(kernel))
    return found


def small(dtype=torch.float32, shape=(5, 7)):
    torch.manual_seed(0)
    return nn.Linear(*shape).to(DEVICE, dtype)


def side_by_side(*overrides, make=small, steps=3, prepare=None, keys=None, **tolerances):
    """Train under both back ends, and compare the weights, all the state, and the norm."""
    results = []
    for backend in ("triton", "torch"):
        model = make()
        cfg = config(*overrides, f"optimizer.backend={backend}")
        cfg.update(keys or {})
        optimizer, scheduler = hydra_optim.build(cfg, model, total_steps=10)
        for step in range(steps):
            give_gradients(model, step)
            if prepare:
                prepare(model, optimizer, step)
            optimizer.step(), scheduler.step()
        assert optimizer.backend == backend
        results.append((model.state_dict(), optimizer.state_dict()["state"], optimizer.grad_norm))
    torch.testing.assert_close(*results, **(tolerances or {"rtol": 1e-5, "atol": 1e-6}), check_device=False)


@pytest.mark.parametrize("option", zoo_except(OPTIONS, ["sgd optimizer.dampening=0.3", "adam", "lamb", "lion"]))
def test_every_option_against_torch_and_timm(option):
    turn = OPTIONS.index(option)
    clip, penalty = list(CLIPS)[turn % len(CLIPS)], list(PENALTIES)[turn // 2 % 3]
    compare(option, clip, penalty, dtype=DTYPES[(turn + turn // 6) % 3], backend="triton", steps=3)


@pytest.mark.parametrize(
    ("option", "clip"),
    sampled(["sgd", "adamw", "lamb", "lion"], [*CLIPS, "global_norm clip.norm_type=3", "norm clip.norm_type=inf"]),
)
def test_every_clip_with_every_algorithm(option, clip):
    turn = len(option) + len(clip)
    overrides = f"optimizer={option} optimizer.weight_decay=0.1 clip={clip} penalty={list(PENALTIES)[turn % 3]}"
    side_by_side(*overrides.split(), make=lambda: small(DTYPES[turn % 2]), steps=2)


@pytest.mark.parametrize(
    ("option", "prepare"),
    [
        ("sgd optimizer.dampening=0.3", support.missing),
        pytest.param("lamb", support.missing, marks=pytest.mark.zoo),
        pytest.param("lamb", support.zeros, marks=pytest.mark.zoo),
        pytest.param("lion", support.zeros, marks=pytest.mark.zoo),
        pytest.param("adamw", support.channels_last_midway, marks=pytest.mark.zoo),
    ],
)
def test_awkward_gradients_and_layouts(option, prepare):
    compare(option, dtype=torch.bfloat16, prepare=prepare, backend="triton", steps=4)


@pytest.mark.parametrize(
    ("option", "dtype"), [("adamw", torch.float32), pytest.param("lamb", torch.bfloat16, marks=pytest.mark.zoo)]
)
def test_full_chunks_tails_and_unaligned_views(option, dtype):
    def in_flat_buffers(model, optimizer, step):
        """As DDP's buckets and shards may be."""
        if step == 1:
            model.weight.grad = torch.cat([model.bias.grad[:1], model.weight.grad.flatten()])[1:].view_as(model.weight)
        if step == 2:
            model.weight.data = torch.cat([model.bias[:1], model.weight.flatten()])[1:].view_as(model.weight)

    overrides = f"optimizer={option}", "clip=global_norm", "optimizer.ema_decay=0.5"
    side_by_side(*overrides, make=lambda: small(dtype, (67, 71)), prepare=in_flat_buffers, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("option", "options"),
    [
        ("sgd", {"momentum": 0}),
        ("sgd", {"nesterov": True, "momentum": 0.5}),
        ("lion", {"betas": [0.5, 0.8]}),
        ("adamw", {"amsgrad": True, "betas": [0, 0.5], "eps": 0.1}),
    ],
)
def test_options_of_one_group_and_a_changing_schedule(option, options):
    def maximise_biases(model, optimizer, step):
        optimizer.param_groups[-1]["maximize"] = True

    rules = json.dumps({"own": {"match": "weight", "lr_mult": 3, "options": options}})
    overrides = f"optimizer={option} optimizer.weight_decay=0.1 schedule.final_weight_decay=0.5".split()
    side_by_side(*overrides, f"grouping.rules={rules}", prepare=maximise_biases)


def test_mixed_dtypes_and_an_empty_parameter():
    def mixed():
        empty = nn.Parameter(torch.zeros(0, 3, device=DEVICE))
        return Holder(
            a=nn.Parameter(small().weight),
            b=small(torch.bfloat16),
            empty=empty,
            c=nn.Parameter(small(torch.float16).weight),
        )

    side_by_side("optimizer=lamb", make=mixed, steps=2)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_half_precision_without_masters(dtype):
    overrides = "optimizer.master_weights=false", "optimizer.lr=0.05", "optimizer.eps=1e-3", "optimizer.ema_decay=0.5"
    side_by_side(*overrides, make=lambda: small(dtype), steps=2, rtol=0.02, atol=0.005)


def wide(dtype=torch.bfloat16, memory_format=torch.contiguous_format):
    return support.wide_net(dtype).to(DEVICE, memory_format=memory_format)


@pytest.mark.parametrize(
    ("overrides", "make"),
    [
        (f"optimizer=adamw clip=global_norm optimizer.ema_decay=0.5 {' '.join(SIX_BYTES)}", wide),
        *(
            pytest.param(*case, marks=pytest.mark.zoo)
            for case in [
                ("optimizer=lamb optimizer.state_bits=8", lambda: wide(memory_format=torch.channels_last)),
                ("optimizer=sgd optimizer.dampening=0.3 optimizer.state_bits=8 clip=norm penalty=l2", wide),
                ("optimizer=adam optimizer.amsgrad=true optimizer.state_bits=8", lambda: wide(torch.float32)),
                ("optimizer=lamb optimizer.state_bits=16 clip=adaptive", lambda: wide(torch.float16)),
                (f"optimizer=lion clip=value penalty=l1 {' '.join(ROUNDED)}", wide),
            ]
        ),
    ],
)
def test_small_state_has_the_same_codes_as_with_torchs_kernels_and_loads_there(overrides, make):
    """Both draw the same random bits, so only a value that lies on a threshold may round the other way."""
    models = make(), make()
    triton, torchs = (
        build(model, *overrides.split(), f"optimizer.backend={backend}")[0]
        for model, backend in zip(models, ("triton", "torch"), strict=True)
    )
    for step in range(2):
        advance(models[0], triton, None, [step]), advance(models[1], torchs, None, [step])
        for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
            for key, found in {"weight": ours, **triton.state[ours]}.items():
                expected = theirs if key == "weight" else torchs.state[theirs][key]
                differs = ~torch.isclose(found.float(), expected.to(found.device).float(), rtol=1e-4, atol=1e-9)
                assert found.dtype == expected.dtype and differs.sum() <= 1 + found.numel() / 500, key
        models[1].load_state_dict(models[0].state_dict()), torchs.load_state_dict(triton.state_dict())


@pytest.mark.skipif(DEVICE != "cuda", reason="the interpreter would take minutes")
@pytest.mark.parametrize("keys", [(), SIX_BYTES], ids=["masters", "six_bytes"])
@pytest.mark.parametrize("option", ["adamw", "lamb"])
def test_thousands_of_chunks_agree_with_torchs_kernels_and_repeat(option, keys):
    found = []
    for backend in ("triton", "triton", "torch"):
        model = small(torch.bfloat16, (4096, 2049))
        optimizer, _ = build(model, f"optimizer={option}", "clip=global_norm", f"optimizer.backend={backend}", *keys)
        advance(model, optimizer, None, range(3))
        found.append(model.weight)
    assert torch.equal(found[0], found[1])
    assert (found[0] != found[2]).float().mean() < 0.01


def test_small_state_takes_no_more_launches_and_nothing_waits(launches):
    for option in ("sgd", "adamw", "lamb"):
        counts = []
        for keys in ((), SIX_BYTES):
            optimizer, _ = build(model := wide(), TRITON, f"optimizer={option}", "clip=global_norm", *keys)
            advance(model, optimizer, None, [0])
            give_gradients(model, 1)
            launches.clear()
            with Operations() as seen:
                optimizer.step()
            counts.append((len(launches), seen.names))
        assert counts[0] == counts[1]


def test_the_average_moves_without_a_gradient_and_not_in_a_skipped_update():
    def trouble(model, optimizer, step):
        if step == 1:
            model.bias.grad[0] = math.nan
        if step == 2:
            model.weight.grad = None

    overrides = "clip=global_norm", "optimizer.lr=0.1", "optimizer.ema_decay=0.9", "optimizer.ema_warmup=true"
    side_by_side(*overrides, make=lambda: small(torch.bfloat16), steps=4, prepare=trouble)


def halve_by_replacing(params):
    for param in params:
        param.grad = (param.grad.T.contiguous().T if param.ndim == 2 else param.grad) / 2


def test_a_users_clip_runs_on_fp32_gradients_before_the_kernels():
    keys = {"clip": {"_target_": f"{__name__}.halve_by_replacing"}}
    side_by_side("optimizer=lamb", "penalty=l2", make=lambda: small(torch.bfloat16), steps=2, keys=keys)


@pytest.mark.parametrize(
    ("overrides", "poison"),
    [
        ("optimizer=sgd optimizer.dampening=0.3 clip=value", math.nan),
        ("optimizer=adamw clip=global_norm clip.norm_type=inf", math.nan),
        ("optimizer=lamb penalty=l2", math.inf),
    ],
)
def test_a_skipped_step_leaves_no_trace(overrides, poison):
    models = small(torch.bfloat16), small(torch.bfloat16)
    optimizers = [build(model, TRITON, *overrides.split())[0] for model in models]
    for step in range(2):
        give_gradients(models[0], 99)
        models[0].bias.grad[1] = poison
        optimizers[0].step()
        flag = optimizers[0].skip_flag
        for model, optimizer in zip(models, optimizers, strict=True):
            advance(model, optimizer, None, [step])
        assert flag == 1 and not optimizers[0].skipped
    torch.testing.assert_close(*(optimizer.state_dict()["state"] for optimizer in optimizers), **EXACT)


@pytest.mark.parametrize("overrides", ["optimizer=sgd", "optimizer=lamb clip=norm penalty=l1"])
def test_a_grad_scaler_changes_nothing(overrides):
    scaled, plain = small(), small()
    optimizer, _ = build(scaled, TRITON, *overrides.split())
    scaler = torch.amp.GradScaler(DEVICE, init_scale=1024)
    scaler.scale(torch.ones((), device=DEVICE))
    for step in range(3):
        give_gradients(scaled, step, math.inf if step == 1 else scaler.get_scale())
        scaler.step(optimizer), scaler.update()
        assert optimizer.skipped == (step == 1)
    advance(plain, build(plain, "optimizer.backend=torch", *overrides.split())[0], None, [0, 2])
    assert_same_weights(scaled, plain)


def test_gradients_whose_squares_overflow_are_clipped():
    model = Holder(w=nn.Parameter(torch.zeros(2, device=DEVICE)))
    optimizer, _ = build(model, TRITON, "optimizer=sgd", "optimizer.lr=1", "clip=global_norm")
    model.w.grad = torch.tensor([3e30, 4e30], device=DEVICE)
    optimizer.step()
    assert model.w.tolist() == pytest.approx([-0.6, -0.8])
    assert optimizer.grad_norm.item() == pytest.approx(5e30)


def test_what_changes_between_steps_is_followed():
    def meddle(model, optimizer, step):
        if step == 1:  # offloaded and brought back, and weights that are written behind the masters' back
            for state in optimizer.state.values():
                state.update({key: value.clone() for key, value in state.items()})
            optimizer.state[model.bias]["master"].fill_(math.nan)
            model.bias.data.fill_(2)
        if step == 2:
            optimizer.state[model.weight]["exp_avg"].data = torch.ones(7, 5, device=DEVICE)
            del optimizer.state[model.bias]
        if step == 3:
            model.float()

    side_by_side(make=lambda: small(torch.bfloat16), steps=4, prepare=meddle)


@pytest.mark.parametrize(
    "backends", zoo_except([("triton", "torch"), ("torch", "triton"), ("triton", "triton")], [("torch", "triton")])
)
def test_checkpoints_load_across_back_ends(backends):
    def start(backend):
        model = small(torch.bfloat16)
        return model, *build(model, f"optimizer.backend={backend}", "optimizer.ema_decay=0.5")

    first, second = map(start, backends)
    advance(*first, range(1))
    for saved, fresh in zip(first, second, strict=True):
        fresh.load_state_dict(through_a_file(saved.state_dict()))
    second = copy.deepcopy(second)
    advance(*first, range(1, 2)), advance(*second, range(1, 2))
    states = [optimizer.state_dict() for _, optimizer, _ in (first, second)]
    assert states[0]["param_groups"] == states[1]["param_groups"]
    torch.testing.assert_close(states[0]["state"], states[1]["state"], **(EXACT if len(set(backends)) == 1 else {}))


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_without_a_clip_lion_shows_a_nan_and_does_not_stall(backend):
    optimizer, _ = build(model := small(), "optimizer=lion", f"optimizer.backend={backend}")
    give_gradients(model, 0)
    model.bias.grad[1] = math.nan
    optimizer.step()
    assert model.bias.isnan().nonzero().tolist() == [[1]]


def test_autograd_sees_the_writes():
    optimizer, _ = build(model := small(), TRITON)
    loss = model.weight.square().sum()
    advance(model, optimizer, None, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(str(operator))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("overrides", "count"),
    [
        ("optimizer=sgd", 1),
        ("optimizer=sgd clip=value", 4),
        ("optimizer=adamw clip=global_norm optimizer.ema_decay=0.9", 5),
        ("optimizer=adamw clip=norm penalty=l1", 5),
        ("optimizer=lion clip=global_norm", 4),
        ("optimizer=lamb", 7),
        ("optimizer=lamb clip=global_norm penalty=l2", 10),
    ],
)
def test_launches_do_not_grow_with_the_model_and_nothing_waits(overrides, count, launches):
    operations = []
    for layers in (2, 20):
        model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(layers))).to(DEVICE, torch.bfloat16)
        rules = json.dumps({f"r{index}": {"match": str(index), "lr_mult": index + 2} for index in range(layers)})
        optimizer, _ = build(model, TRITON, *overrides.split(), f"grouping.rules={rules}")
        assert len(optimizer.param_groups) >= layers
        advance(model, optimizer, None, [0])
        give_gradients(model, 1)
        launches.clear()
        with Operations() as seen:
            optimizer.step()
        assert len(launches) == count
        operations.append(seen.names)
    assert operations[0] == operations[1]
    assert not any("_local_scalar_dense" in name for name in operations[0])  # what `.item()` and `bool` call


@pytest.fixture
def as_if_on_a_gpu(monkeypatch):
    monkeypatch.setattr(choice, "is_on_gpu", lambda param: True)


def with_gaps():
    model = small()
    model.weight.data = model.weight.data.repeat_interleave(2, dim=1)[:, ::2]
    return model


@pytest.mark.parametrize(
    ("make", "override", "reason"),
    [
        (with_gaps, "optimizer=adamw", "the elements of weight have gaps"),
        (lambda: small(torch.float64), "optimizer=adamw", "weight is torch.float64"),
        (small, "optimizer=nadam", "NAdam has no Triton kernel"),
    ],
)
def test_where_triton_cannot_run_auto_says_why_and_triton_refuses(make, override, reason, as_if_on_a_gpu):
    optimizer, _ = build(make(), override)
    assert optimizer.backend == "torch" and f"backend=torch since {reason}" in repr(optimizer)
    with pytest.raises(ConfigError, match=f"optimizer.backend=triton, but {reason}"):
        build(make(), override, TRITON)


def test_auto_takes_triton_only_on_a_gpu_and_unless_fused_is_false(monkeypatch):
    assert build(nn.Linear(2, 2))[0].backend == "torch"
    monkeypatch.setattr(choice, "is_on_gpu", lambda param: True)
    assert "backend=triton" in repr(build(small())[0])
    assert build(small(), "optimizer.fused=false")[0].backend == "torch"
    monkeypatch.setattr(triton_kernels, "HAS_TRITON", False)
    assert "Triton is not installed" in repr(build(small())[0])


def test_the_cpu_needs_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ConfigError, match="on cpu, and not on a CUDA device"):
        build(nn.Linear(2, 2), TRITON)


@pytest.fixture
def checked(monkeypatch, as_if_on_a_gpu):
    monkeypatch.setattr(self_check, "find_fault", find_fault)
    self_check._check.cache_clear()
    yield
    self_check._check.cache_clear()


@pytest.mark.parametrize(
    ("overrides", "dtype"),
    [
        ("optimizer=sgd clip=norm penalty=l1", torch.float32),
        ("optimizer=adamw clip=global_norm optimizer.ema_decay=0.9", torch.bfloat16),
        pytest.param("optimizer=lamb optimizer.master_weights=false", torch.bfloat16, marks=pytest.mark.zoo),
        ("optimizer=lion clip=global_norm penalty=l1 optimizer.master_weights=false", torch.bfloat16),
        pytest.param(f"optimizer=adamw clip=global_norm {' '.join(SIX_BYTES)}", torch.bfloat16, marks=pytest.mark.zoo),
        pytest.param(
            "optimizer=adam clip=global_norm optimizer.master_weights=false", torch.float16, marks=pytest.mark.zoo
        ),
    ],
)
def test_the_check_at_first_use_passes_and_draws_no_random_number(overrides, dtype, checked):
    model = small(dtype)
    random_state = torch.get_rng_state()
    assert build(model, *overrides.split())[0].backend == "triton"
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("fault", ["give different results", r"failed .*no C compiler"])
def test_faulty_kernels_never_train(fault, checked, monkeypatch):
    def launch(*_, **__):
        if "failed" in fault:
            raise RuntimeError("no C compiler")

    monkeypatch.setattr(triton_backend, "launch", launch)
    model, twin = small(), small()
    optimizer, _ = build(model)
    with pytest.warns(ConfigWarning, match=f"in place of Triton's, since .*{fault}"):
        advance(model, optimizer, None, range(2))
    advance(twin, build(twin, "optimizer.backend=torch")[0], None, range(2))
    assert optimizer.backend == "torch"
    assert_same_weights(model, twin, **EXACT)
    with pytest.raises(ConfigError, match=fault):
        build(small(), TRITON)


@pytest.mark.parametrize(
    ("arguments", "count"), [(["--sample", "90"], 2), pytest.param(["80", "90"], 94, marks=pytest.mark.zoo)]
)
def test_the_variants_compile_for_a100_and_h100_with_vector_loads(arguments, count):
    """Triton keeps what it has compiled, so this is slow only after a kernel has changed."""
    root = Path(__file__).parents[2]
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": str(root)}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    variants = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(variants) == count
    for variant in variants:
        assert variant["vector_loads"] or variant["kernel"] not in ("measure", "update"), variant
        assert variant["vector_stores"] or not variant["writes"], variant
        assert not variant["layout_changes"], variant
