"""Run under torchrun by test_distributed.py: the library's step on shards against one whole model."""

import functools
import importlib.util
import math
import os
import pkgutil
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from hydra_optim import ConfigError
from hydra_optim.optimizers import self_check
from hydra_optim.optimizers.clip import GlobalNorm
from hydra_optim.runs.kept import gather_shards
from tests.helpers import options, settings, small_vit
from tests.optimizers.support import build, build_foreign, speed_up_tritons_interpreter


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    return model


def go(model, optimizer, scheduler, steps, split=True):
    for step in steps:
        x = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(step)).to(next(model.parameters()).dtype)
        model(x[dist.get_rank() :: 2] if split else x).float().sub(1).square().mean().backward()
        optimizer.step(), scheduler.step(), optimizer.zero_grad()


def fresh(seed=0):
    model = small_vit(seed)
    for block in model.blocks:  # the keys' bias has no true gradient, and Adam would magnify its rounding
        block.attn.qkv.bias = None
    return model


def check_updates(wrap, *overrides, atol=2e-5):
    alone, spread = fresh(), wrap(fresh())
    one, two = (build(model, "grouping=layer_decay", *overrides) for model in (alone, spread))
    assert settings(one[0]) == settings(two[0])
    go(alone, *one, range(3), split=False), go(spread, *two, range(3))
    found = gather_shards(getattr(spread, "module", spread).state_dict())
    torch.testing.assert_close(found, alone.state_dict(), rtol=1e-4, atol=atol, msg=lambda text: f"{overrides}: {text}")
    if one[0].grad_norm is not None:
        torch.testing.assert_close(two[0].grad_norm, one[0].grad_norm, rtol=2e-3, atol=0)


def check_average():
    """FSDP2 keeps the root's whole weights after a forward pass, on both sides of `averaged`."""
    outputs = []
    for model in (fresh(), sharded(fresh())):
        optimizer, scheduler = build(model, "optimizer=sgd", "optimizer.ema_decay=0.7")
        go(model, optimizer, scheduler, range(3), split=len(outputs) == 1)
        x = torch.ones(2, 3, 8, 8)
        with torch.no_grad():
            before = model(x)
            with optimizer.averaged():
                inside = model(x)
            assert torch.equal(model(x), before) and not torch.allclose(inside, before)
        outputs.append(inside)
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=2e-5)


def check_triton(wrap, dtype, *overrides):
    """In the interpreter, against torch's kernels. The second rank's shards of the last layer are empty."""
    results = []
    for backend in ("triton", "torch"):
        torch.manual_seed(0)
        model = wrap(nn.Sequential(nn.Linear(5, 3, bias=False), nn.Linear(3, 1)).to(dtype))
        optimizer, _ = build(model, f"optimizer.backend={backend}", "optimizer.ema_decay=0.5", *overrides)
        for step in range(2):
            model(torch.arange(5.0).to(dtype) + dist.get_rank() + step).float().square().sum().backward()
            optimizer.step(), optimizer.zero_grad()
        assert optimizer.backend == backend
        results.append(
            (gather_shards(optimizer.state_dict()["state"]), gather_shards(model.state_dict()), optimizer.grad_norm)
        )
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)


def check_zero_redundancy():
    def start(model, inner="torch.optim.AdamW"):
        optimizer_class = {"_target_": inner, "_partial_": True}
        zero = "torch.distributed.optim.ZeroRedundancyOptimizer"
        return build_foreign(model, zero, *overrides, optimizer_class=optimizer_class, **keys)

    overrides, keys = ("clip=global_norm", "clip.max_norm=0.1"), {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-3}
    alone, spread = fresh(), DistributedDataParallel(fresh())
    one, two = build_foreign(alone, "torch.optim.AdamW", *overrides, **keys), start(spread)
    go(alone, *one, range(3), split=False), go(spread, *two, range(2))
    for rank in range(2):
        two[0].consolidate_state_dict(to=rank)
        if rank == dist.get_rank():
            saved = two[0].state_dict()
    resumed = start(spread)
    resumed[0].load_state_dict(saved)
    go(spread, *resumed, [2])
    torch.testing.assert_close(spread.module.state_dict(), alone.state_dict(), rtol=1e-4, atol=2e-6)
    torch.testing.assert_close(resumed[0].grad_norm, one[0].grad_norm, rtol=2e-3, atol=0)

    with pytest.raises(ConfigError, match="ZeroRedundancyOptimizer updates a list"):
        start(fresh().bfloat16())
    ours = "hydra_optim.optimizers.options.adamw"
    with pytest.raises(ConfigError, match="If ZeroRedundancyOptimizer has split it"):
        start(fresh(), ours)
    with_clip = functools.partial(pkgutil.resolve_name(ours), clip=GlobalNorm(1.0, 2.0))
    with pytest.raises(ConfigError, match="norm of one rank's parameters"):
        ZeroRedundancyOptimizer(fresh().parameters(), with_clip).step()


def check_checkpoint(folder, dtype, *overrides):
    first, second = (sharded(fresh(seed).to(dtype)) for seed in (0, 1))
    one, two = build(first, *overrides), build(second, *overrides)
    go(first, *one, range(2))
    dcp.save(dict(zip("mo", get_state_dict(first, one[0]), strict=True)), checkpoint_id=folder)
    dcp.load(state := dict(zip("mo", get_state_dict(second, two[0]), strict=True)), checkpoint_id=folder)
    set_state_dict(second, two[0], model_state_dict=state["m"], optim_state_dict=state["o"])
    two[1].load_state_dict(one[1].state_dict())
    go(first, *one, range(2, 4)), go(second, *two, range(2, 4))
    torch.testing.assert_close(gather_shards(second.state_dict()), gather_shards(first.state_dict()), rtol=0, atol=0)


def check_refusals():
    model = sharded(fresh())
    for clip in ("clip.norm_type=2", "clip.norm_type=inf"):
        optimizer, _ = build(model, "clip=global_norm", clip)
        model(torch.ones(2, 3, 8, 8)).sum().backward()
        model.head.weight.grad.to_local()[0, 0] = math.nan if dist.get_rank() else 0
        optimizer.step(), optimizer.zero_grad()
        assert optimizer.skipped
    for override, words in [
        ("grouping.freeze=head", "FSDP already expects"),
        ("optimizer=adafactor", "sharded"),
    ]:
        with pytest.raises(ConfigError, match=words):
            build(model, override)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for option in sorted(set(options("optimizer")) - {"adafactor"}):
        check_updates(
            sharded,
            f"optimizer={option}",
            "clip=global_norm",
            "clip.max_norm=0.1",
            atol=1e-3 if option == "muon" else 2e-5,
        )
    for clip in ("norm", "value", "adaptive"):
        check_updates(
            sharded, "optimizer=sgd", f"clip={clip}", "penalty=l1", *["clip.max_norm=0.01"] * (clip == "norm")
        )
    check_updates(DistributedDataParallel, "optimizer=lamb", "clip=global_norm")
    check_checkpoint(f"{sys.argv[1]}/a", torch.float32, "grouping=layer_decay")
    check_checkpoint(f"{sys.argv[1]}/b", torch.bfloat16, "optimizer=lamb", "optimizer.ema_decay=0.9")
    check_refusals()
    check_average()
    check_zero_redundancy()
    if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
        self_check.find_fault = lambda *_, **__: None  # it has its own tests, and is slow in the interpreter
        speed_up_tritons_interpreter(pytest.MonkeyPatch())
        shard = functools.partial(fully_shard, mesh=init_device_mesh("cpu", (2,)))
        check_triton(shard, torch.bfloat16, "optimizer=lamb", "clip=norm")
        check_triton(shard, torch.float32, "clip=global_norm", "clip.norm_type=inf")
        in_buckets = functools.partial(DistributedDataParallel, gradient_as_bucket_view=True)
        check_triton(in_buckets, torch.float32, "optimizer=sgd", "clip=global_norm")
    print(f"rank {dist.get_rank()} agrees")
    dist.destroy_process_group()
