"""Run under torchrun by test_distributed.py: the library's step on shards against one whole model."""

import math
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from hydra_optim import ConfigError
from hydra_optim.train.parallel import whole
from tests.helpers import build, options, settings, small_vit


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
    found = whole(getattr(spread, "module", spread).state_dict())
    torch.testing.assert_close(found, alone.state_dict(), rtol=1e-4, atol=atol, msg=lambda text: f"{overrides}: {text}")
    if one[0].grad_norm is not None:
        torch.testing.assert_close(two[0].grad_norm, one[0].grad_norm, rtol=2e-3, atol=0)


def check_checkpoint(folder, dtype, *overrides):
    first, second = (sharded(fresh(seed).to(dtype)) for seed in (0, 1))
    one, two = build(first, *overrides), build(second, *overrides)
    go(first, *one, range(2))
    dcp.save(dict(zip("mo", get_state_dict(first, one[0]), strict=True)), checkpoint_id=folder)
    dcp.load(state := dict(zip("mo", get_state_dict(second, two[0]), strict=True)), checkpoint_id=folder)
    set_state_dict(second, two[0], model_state_dict=state["m"], optim_state_dict=state["o"])
    two[1].load_state_dict(one[1].state_dict())
    go(first, *one, range(2, 4)), go(second, *two, range(2, 4))
    torch.testing.assert_close(whole(second.state_dict()), whole(first.state_dict()), rtol=0, atol=0)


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
    check_checkpoint(f"{sys.argv[1]}/b", torch.bfloat16, "optimizer=lamb")
    check_refusals()
    print(f"rank {dist.get_rank()} agrees")
    dist.destroy_process_group()
