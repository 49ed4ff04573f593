import io
import math

import pytest
import torch
from torch import nn

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.errors import ConfigWarning
from hydra_optim.optimizers.norms import norms
from tests.helpers import Holder, advance, assert_same_weights, give_gradients, meta, net
from tests.optimizers.support import build

pytestmark = pytest.mark.quick

PLAIN = "optimizer=sgd", "optimizer.momentum=0", "schedule=constant"
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def one(*values, dtype=torch.float32):
    return Holder(w=nn.Parameter(torch.tensor(values, dtype=dtype)))


@pytest.mark.parametrize("fused", ["true", "false"])
@pytest.mark.parametrize("how", ["scaler", "unscaled by the user", "closure"])
def test_the_clip_sees_the_true_gradient(fused, how):
    model, scaler = one(0, 0), torch.amp.GradScaler("cpu", init_scale=1024, enabled=how != "closure")
    optimizer, _ = build(model, *PLAIN, "optimizer.lr=1", f"optimizer.fused={fused}", "clip=global_norm")

    def closure():
        loss = model.w @ torch.tensor([3.0, 4.0]) + 7
        scaler.scale(loss).backward()
        return loss

    if how == "closure":
        assert optimizer.step(closure) == 7
    else:
        closure()
        if how != "scaler":
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
    assert model.w.tolist() == pytest.approx([-0.6, -0.8])
    assert optimizer.grad_norm.item() == pytest.approx(5)


def test_fp16_gradients_are_unscaled_in_fp32():
    model, scaler = one(0, dtype=torch.float16), torch.amp.GradScaler("cpu", init_scale=2.0**15)
    optimizer, _ = build(model, *PLAIN, "optimizer.lr=1e6")
    scaler.scale(model.w.float().sum() * 1e-8).backward()  # unscaled, fp16 would hold 0
    scaler.step(optimizer)
    assert model.w.item() == pytest.approx(-0.01, rel=1e-2)


def test_paddles_numbers():
    model = nn.Linear(2, 2)
    model.load_state_dict({"weight": torch.tensor([[0.5, -1], [0, 2]]), "bias": torch.tensor([0.25, -0.75])})
    overrides = "optimizer=sgd grouping=none schedule=constant clip=global_norm penalty=l1 penalty.coeff=0.01"
    optimizer, _ = build(model, *overrides.split())
    for weight, bias in [
        ([[3, -4], [1, 0.5]], [2, -1]),
        ([[0.1, 0.2], [-0.3, 0.1]], [0.05, 0]),
        ([[-6, 1], [2, 2]], [1, 3]),
    ]:
        model.weight.grad, model.bias.grad = torch.tensor(weight).float(), torch.tensor(bias).float()
        optimizer.step()
    assert model.weight.flatten().tolist() == pytest.approx([0.410860, -0.851962, -0.015546, 1.924183], abs=1e-6)
    assert model.bias.tolist() == pytest.approx([0.124450, -0.736364], abs=1e-6)


def test_a_penalty_spares_exempt_tensors_without_any_weight_decay():
    optimizer, _ = build(model := net(), *PLAIN, "penalty=l2", "penalty.coeff=1")
    give_gradients(model, 0, scale=0)
    optimizer.step()
    torch.testing.assert_close(model[3].weight, 0.9 * net()[3].weight)
    assert torch.equal(model[3].bias, net()[3].bias)


def test_a_penalty_on_top_of_weight_decay_warns():
    with pytest.warns(ConfigWarning, match="on top of weight decay"):
        build(net(), "penalty=l2")


@pytest.mark.parametrize("resume_at", [None, 50])
def test_masters_keep_updates_that_bf16_would_lose(resume_at):
    model = one(1.0, dtype=torch.bfloat16)
    optimizer, _ = build(model, *PLAIN, "optimizer.lr=1e-4")
    for step in range(100):
        if step == resume_at:
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            optimizer, _ = build(model, *PLAIN, "optimizer.lr=1e-4")
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        model.w.grad = torch.ones_like(model.w)
        optimizer.step()
    assert optimizer.state_dict()["state"][0]["master"].item() == pytest.approx(0.99, abs=1e-5)
    assert model.w.item() == 0.98828125


def test_masters_can_be_declined():
    model = one(1.0, dtype=torch.bfloat16)
    optimizer, _ = build(model, "optimizer.master_weights=false")
    advance(model, optimizer, None, [0])
    state = optimizer.state_dict()["state"][0]
    assert "master" not in state and state["exp_avg"].dtype == torch.bfloat16


@pytest.mark.parametrize("option", ["sgd", "adamw", "lamb"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_without_masters_follows_fp32(option, dtype):
    models = net(dtype=dtype), net(dtype=dtype).float()
    for model in models:
        keys = f"optimizer={option}", "optimizer.lr=0.05", "optimizer.master_weights=false"
        advance(model, *build(model, *keys, *["optimizer.eps=1e-3"] * (option != "sgd")), range(2))
    assert_same_weights(models[0].float(), models[1], rtol=0, atol=0.03)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("through_data", [False, True])
def test_weights_written_after_build_are_not_overwritten(steps_before, through_data, batched, monkeypatch):
    monkeypatch.setattr("hydra_optim.optimizers.layout.one_at_a_time", lambda device: not batched)
    model = one(1.0, 3.0, dtype=torch.bfloat16)
    optimizer, _ = build(model, *PLAIN, "optimizer.lr=1e-3")
    advance(model, optimizer, None, range(steps_before))
    new = torch.tensor([0.0, -8.0], dtype=torch.bfloat16)
    model.w.data.copy_(new) if through_data else model.load_state_dict({"w": new})
    give_gradients(model, 0, scale=0)
    optimizer.step()
    assert model.w.tolist() == [0, -8]


@pytest.mark.parametrize("option", ["sgd", "adamw", "lamb", "lion", "nadam"])
def test_mixed_dtypes_and_a_cast_after_build(option):
    mixed, plain = net(dtype=torch.bfloat16), net(dtype=torch.bfloat16).float()
    mixed[1].float(), mixed[5].double()
    pairs = [(model, *build(model, f"optimizer={option}", "clip=global_norm")) for model in (mixed, plain)]
    for pair in pairs:
        advance(*pair, range(3))
    torch.testing.assert_close(mixed[5].weight.float(), plain[5].weight)
    mixed.double().load_state_dict(plain.state_dict())
    for pair in pairs:
        advance(*pair, range(3, 6))
    assert_same_weights(mixed.float(), plain)


@pytest.mark.parametrize("option", ["sgd", "adamw", "lamb", "rmsprop"])
def test_sparse_gradients_act_as_dense_ones(option):
    models = []
    for sparse in (True, False):
        torch.manual_seed(0)
        models.append(model := nn.Embedding(6, 3, sparse=sparse))
        optimizer, _ = build(model, f"optimizer={option}", "optimizer.weight_decay=0.1", "clip=global_norm")
        for rows in ([1, 1, 4], [0, 4]):
            model(torch.tensor(rows)).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()
    assert_same_weights(*models)


@pytest.mark.parametrize("size", [2, 40_000])
@pytest.mark.parametrize("clip", ["global_norm", "norm", "adaptive"])
def test_very_large_gradients_are_clipped_not_lost(clip, size):
    model = one(100.0, *[0.0] * (size - 1))
    optimizer, _ = build(model, *PLAIN, "optimizer.lr=1", f"clip={clip}")
    model.w.grad = torch.zeros(size)
    model.w.grad[:2] = torch.tensor([3e30, 4e30])
    optimizer.step()
    assert model.w[:2].tolist() == pytest.approx([99.4, -0.8], rel=1e-5)


@pytest.mark.parametrize("order", [1, 2, 3, math.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_norms_against_float64(order, dtype):
    torch.manual_seed(0)
    tensors = [torch.randn(shape).to(dtype) for shape in [(), (5,), (257, 129), (1024, 1024), (3, 40_000)]]
    tensors += [tensors[2].T, tensors[3][:, ::2]]
    expected = torch.stack([torch.linalg.vector_norm(tensor.double(), order) for tensor in tensors])
    torch.testing.assert_close(norms(tensors, order), expected, rtol=2e-6, atol=0)


def test_complex_tensors_take_the_plain_path():
    models = one(1 + 2j, dtype=torch.complex64), one(1 + 2j, dtype=torch.complex64)
    optimizers = (
        build(models[0], "grouping=none")[0],
        torch.optim.AdamW(models[1].parameters(), weight_decay=0.05),
    )
    for model, optimizer in zip(models, optimizers, strict=True):
        model.w.abs().sum().backward()
        optimizer.step()
    assert_same_weights(*models)
    with pytest.raises(ConfigError, match="no fused kernel"):
        build(models[0], "optimizer.fused=true")


def operations(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        step(), step()
    return profile.profiler.kineto_results.events()


@pytest.mark.parametrize("fused", ["null", "false"])
@pytest.mark.parametrize("option", ["sgd", "adam", "adamw", "lamb"])
def test_fused_by_default_unless_declined(option, fused):
    optimizer, _ = build(model := net(), f"optimizer={option}", f"optimizer.fused={fused}")
    give_gradients(model, 0)
    assert any("_fused_" in event.name() for event in operations(optimizer.step)) == (fused == "null")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("option", ["sgd", "adamw", "lamb"])
def test_a_step_takes_at_most_a_tensor_or_two_beyond_its_state(option, dtype):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(6))).to(dtype)
    optimizer, _ = build(model, f"optimizer={option}", "clip=global_norm")
    give_gradients(model, 0)
    held = peak = 0
    for event in sorted(operations(optimizer.step), key=lambda event: event.start_ns()):
        held += event.nbytes() if event.name() == "[memory]" else 0
        peak = max(peak, held)
    state = sum(value.nbytes for entry in optimizer.state_dict()["state"].values() for value in entry.values())
    buffers = (option == "lamb") + (dtype != torch.float32)
    assert 0 <= peak - state <= (buffers + 0.05) * 4 * 512**2


@pytest.mark.parametrize("change", ["to_empty", "assign", "head"])
def test_tensors_replaced_after_build_are_an_error(change):
    model = meta(net) if change == "to_empty" else net()
    optimizer, _ = build(model)
    if change == "head":
        model[5] = nn.Linear(16, 2)
    else:
        model.to_empty(device="cpu").load_state_dict(net().state_dict(), assign=change == "assign")
    with pytest.raises(ConfigError, match="replaced tensors after build"):
        advance(model, optimizer, None, [0])


def test_muon_refuses_to_guess_roles():
    with pytest.raises(ConfigError, match="Give it groups"):
        hydra_optim.optimizers.options.muon(net().parameters())
    optimizer, _ = build(model := net(), "optimizer=muon")
    head = nn.Linear(4, 4)
    with pytest.raises(ConfigError, match="use_fallback"):
        optimizer.add_param_group({"params": head.parameters()})
    optimizer.add_param_group({"params": [head.bias]})
    optimizer.param_groups[0]["params"].append(head.weight)
    give_gradients(head, 0)
    with pytest.raises(ConfigError, match="use_fallback"):
        advance(model, optimizer, None, [0])
    assert_same_weights(model, net())


@cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("option", ["sgd", "adamw", "lamb"])
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_fused_step_on_cuda_never_waits_for_the_device(option, dtype, backend):
    overrides = f"optimizer={option}", "clip=global_norm", f"optimizer.backend={backend}"
    optimizer, scheduler = build(model := net(dtype=dtype).cuda(), *overrides)
    advance(model, optimizer, scheduler, range(2))
    give_gradients(model, 2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step(), scheduler.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.backend == backend


@cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("option", ["sgd", "adamw", "lamb", "rmsprop"])
def test_a_model_moved_to_cuda_after_build_goes_on(option, dtype):
    models = net(dtype=dtype), net(dtype=dtype)
    for model, device in zip(models, ("cuda", "cpu"), strict=True):
        optimizer, scheduler = build(model, f"optimizer={option}", "clip=global_norm")
        advance(model, optimizer, scheduler, range(2))
        advance(model.to(device), optimizer, scheduler, range(2, 5))
    assert_same_weights(*models, check_device=False)
