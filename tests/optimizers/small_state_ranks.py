"""Small state on four gloo ranks, against one process. test_ranks.py forks them, and each runs every check."""

import datetime
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

from hydra_optim.distributed import sharded_like
from hydra_optim.optimizers import self_check, triton_kernels
from hydra_optim.runs.kept import gather_shards
from tests.helpers import EXACT, give_gradients
from tests.optimizers.four_ranks import fsdp
from tests.optimizers.support import SIX_BYTES, build

KEYS = *SIX_BYTES, "optimizer.lr=0.01", "optimizer.fused=false"  # a fused kernel rounds a shard's tail otherwise


def uneven():
    """Rows that divide unevenly or leave a rank without any, with short blocks and without."""
    torch.manual_seed(0)
    sizes = (4, 4), (200, 30), (2100, 2), (512, 9), (384, 16)
    return nn.Sequential(*(nn.Linear(*size, bias=False) for size in sizes)).bfloat16()


def with_tensor_parallelism(model):
    """Layer 3's rows are split between two blocks, and layer 4's within one."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    plan = {"1": ColwiseParallel(), "3": RowwiseParallel(), "4": RowwiseParallel()}
    return fully_shard(parallelize_module(model, mesh["tensor"], plan), mesh=mesh["data"])


def start(wrap=lambda model: model, *overrides):
    model = wrap(uneven())
    return model, build(model, *KEYS, *overrides)[0]


def train(model, optimizer, steps):
    whole = uneven()
    for step in steps:
        give_gradients(whole, step)
        for param, source in zip(model.parameters(), whole.parameters(), strict=True):
            param.grad = sharded_like(param, source.grad)
        optimizer.step(), optimizer.zero_grad()
    return model, optimizer


def result(model, optimizer):
    return gather_shards([list(model.parameters()), optimizer.state_dict()["state"]])


def shards_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def check_replicas_and_shards_equal_one_process():
    for overrides in ([], ["optimizer=sgd", "clip=value", "penalty=l1"], ["optimizer.state_bits=16"]):
        expected = result(*train(*start(lambda model: model, *overrides), range(3)))
        for wrap in (DDP, fsdp(4), fsdp(2, 2)):
            run = start(wrap, *overrides)
            torch.manual_seed(dist.get_rank())
            torch.testing.assert_close(result(*train(*run, range(3))), expected, **EXACT)


def check_norms_span_the_shards_on_both_back_ends():
    overrides = "optimizer=lamb", "clip=norm"
    expected, _ = result(*train(*start(lambda model: model, *overrides), range(2)))
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1" and triton_kernels.HAS_TRITON
    for backend in ["torch", "triton"][: 1 + is_interpreted]:
        with mock.patch.object(self_check, "find_fault", lambda _: None):
            found, _ = result(*train(*start(fsdp(4), *overrides, f"optimizer.backend={backend}"), range(2)))
        for ours, theirs, first in zip(found, expected, uneven().parameters(), strict=True):
            assert (ours != theirs).float().mean() < 0.01 < (ours != first).float().mean()


def check_resuming_on_other_ranks(folder):
    expected = result(*train(*start(), range(3)))
    saved_model, saved_optimizer = train(*start(fsdp(4)), range(2))
    dcp.save(shards_of(saved_model, saved_optimizer), checkpoint_id=folder / "shards")
    whole_weights, whole_state = gather_shards([saved_model.state_dict(), saved_optimizer.state_dict()])
    for wrap in (fsdp(4), fsdp(2, 2), lambda model: model):
        model, optimizer = start(wrap)
        loaded = shards_of(model, optimizer)
        dcp.load(loaded, checkpoint_id=folder / "shards")
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
        torch.testing.assert_close(result(*train(model, optimizer, [2])), expected, **EXACT)

        model, optimizer = start(wrap)
        current = model.state_dict()
        model.load_state_dict({key: sharded_like(current[key], value) for key, value in whole_weights.items()})
        optimizer.load_state_dict(whole_state)
        torch.testing.assert_close(result(*train(model, optimizer, [2])), expected, **EXACT)

    # Sharded files fill in the tensors that the loader has. Codes must never be read as numbers.
    model, optimizer = start(fsdp(4), "optimizer.state_bits=32")
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load(shards_of(model, optimizer), checkpoint_id=folder / "shards")


def check_whole_state_of_other_bits_goes_through_torchs_helper():
    options = StateDictOptions(full_state_dict=True)
    for saved_bits, bits in ((8, 32), (32, 8)):
        old = train(*start(fsdp(4), f"optimizer.state_bits={saved_bits}"), range(2))
        (model, optimizer), (_, direct) = (start(fsdp(2, 2), f"optimizer.state_bits={bits}") for _ in range(2))
        weights, state = get_state_dict(*old, options=options)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state, options=options)
        direct.load_state_dict(gather_shards(old[1].state_dict()))
        torch.testing.assert_close(result(model, optimizer), result(model, direct), **EXACT)


def check_tensor_parallelism():
    alone, spread = train(*start(), range(2)), train(*start(with_tensor_parallelism), range(2))
    assert ["exp_avg/codes" in spread[1].state[param] for param in spread[0].parameters()] == [0, 1, 1, 1, 0]
    resumed = start(with_tensor_parallelism)
    resumed[0].load_state_dict(spread[0].state_dict())
    resumed[1].load_state_dict(gather_shards(spread[1].state_dict()))
    torch.testing.assert_close(result(*train(*resumed, [2])), result(*train(*spread, [2])), **EXACT)

    resumed[1].load_state_dict(alone[1].state_dict())
    found, saved = (result(*run)[1] for run in (resumed, alone))
    torch.testing.assert_close([found[index] for index in range(4)], [saved[index] for index in range(4)], **EXACT)
    # Split rows draw other random bits.
    weights = result(*spread)[0], result(*train(*alone, [2]))[0], uneven().parameters()
    for ours, theirs, first in zip(*weights, strict=True):
        assert (ours - theirs).norm() < 0.15 * (theirs - first).norm()


def run(rank, folder):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", timeout, world_size=4, rank=rank)
    check_replicas_and_shards_equal_one_process()
    check_norms_span_the_shards_on_both_back_ends()
    check_resuming_on_other_ranks(folder)
    check_whole_state_of_other_bits_goes_through_torchs_helper()
    check_tensor_parallelism()
    dist.destroy_process_group()
