"""The step on four gloo ranks, against one process. test_ranks.py forks them, and each runs every check."""

import contextlib
import copy
import datetime
import math
import os
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional_collectives
from timm.optim import muon as timm_muon
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

from hydra_optim import LayerMonitor
from hydra_optim.distributed import local
from hydra_optim.optimizers import exchange, layout, self_check, triton_kernels
from hydra_optim.optimizers.backends import choice
from hydra_optim.runs.kept import gather_shards
from tests.helpers import EXACT, Holder
from tests.optimizers.support import build

MUON = "optimizer=muon", "optimizer.lr=0.1", "optimizer.weight_decay=0.1"


class Matrices(nn.Module):
    """Hidden matrices whose rows divide unevenly among four ranks, or leave some without any.

    The gradients depend only on the step and on `seed`, and have so few bits that averaging them is exact.
    """

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.seed, self.embed = seed, nn.Embedding(8, 8)
        self.blocks = nn.ModuleList(
            Holder(
                conv=nn.Conv2d(8, 6, 2),
                up=nn.Linear(8, 13),
                thin=nn.Linear(12, 5),
                moe=Holder(weight=nn.Parameter(torch.randn(3, 8, 8))),
            )
            for _ in range(4)
        )
        self.head = nn.Linear(8, 4)

    def forward(self, step):
        generator = torch.Generator().manual_seed(100 * self.seed + step)
        return sum((p * torch.randint(-8, 9, p.shape, generator=generator)).sum() for p in self.parameters()).float()


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 10), nn.Linear(10, 8), nn.Linear(8, 6), nn.Linear(6, 2))


def with_tensor_parallelism(model):
    """FSDP2 splits rows that tensor parallelism has split already: five of them between two ranks."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    parallelize_module(model, mesh["tensor"], {"1": ColwiseParallel(), "2": RowwiseParallel()})
    return fully_shard(model, mesh=mesh["data"])


def fsdp(*shape, **keys):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
    return lambda model: fully_shard(model, mesh=mesh, **keys)


def train(model, optimizer, steps, context=contextlib.nullcontext):
    for step in steps:
        is_mlp = isinstance(getattr(model, "module", model), nn.Sequential)
        with context():
            (model(torch.arange(4.0) - step).square().sum() if is_mlp else model(step)).backward()
        optimizer.step(), optimizer.zero_grad()


def weights(model):
    return gather_shards(getattr(model, "module", model).state_dict())


@contextlib.contextmanager
def counting_matrices():
    counts, real = [], timm_muon.zeropower_via_newtonschulz

    def counted(matrices, *args, **kwargs):
        counts.append(matrices.shape[:-2].numel())
        return real(matrices, *args, **kwargs)

    with mock.patch.object(timm_muon, "zeropower_via_newtonschulz", counted):
        yield counts


def against_one_process(wrap, make=Matrices, overrides=MUON, tolerance=EXACT, **keys):
    """Returns the matrices that one process has orthogonalised, and those that each rank has."""
    alone, spread = make(), wrap(make())
    with counting_matrices() as counts:
        train(alone, build(alone, *overrides)[0], range(3))
        total = sum(counts)
        train(spread, build(spread, *overrides)[0], range(3), **{key: get(spread) for key, get in keys.items()})
    torch.testing.assert_close(weights(spread), alone.state_dict(), **tolerance)
    by_rank = [None] * 4
    dist.all_gather_object(by_rank, sum(counts) - total)
    return total, by_rank


def check_muon_orthogonalises_each_matrix_once():
    def by_columns(param):
        return Shard(1) if param.ndim > 1 and param.shape[1] % 4 == 0 else None

    for wrap in (DDP, fsdp(4), fsdp(2, 2), fsdp(4, shard_placement_fn=by_columns)):
        total, by_rank = against_one_process(wrap)
        assert total == 3 * 4 * (3 + 3) and sum(by_rank) == total and max(by_rank) <= total / 3, by_rank
    for wrap in (DDP, fsdp(4)):
        with mock.patch.object(exchange, "_ELEMENTS_FOR_A_RANK", 1):  # many rounds
            total, by_rank = against_one_process(wrap, lambda: Matrices().bfloat16(), (*MUON, "optimizer.nesterov=no"))
            assert sum(by_rank) == total
        with mock.patch.object(layout, "one_at_a_time", lambda _: False):  # batches, as on an accelerator
            total, by_rank = against_one_process(wrap, tolerance={"rtol": 0, "atol": 2e-3})
            assert sum(by_rank) == total
    # One of the three matrices is outside tensor parallelism, so each of the two data meshes has it.
    overrides = "optimizer=muon", "optimizer.lr=0.01"
    total, by_rank = against_one_process(with_tensor_parallelism, mlp, overrides, {"rtol": 0, "atol": 2e-4})
    assert (total, sum(by_rank)) == (3 * 3, 3 * 4), by_rank


def check_muon_keeps_to_its_own_ranks():
    rank = dist.get_rank()
    pair, _ = dist.new_subgroups(2)
    total, by_rank = against_one_process(lambda model: DDP(model, process_group=pair), lambda: Matrices(rank // 2))
    assert sum(by_rank[:2]) == sum(by_rank[2:]) == total
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("jobs", "shards"))["shards"]
    total, by_rank = against_one_process(lambda model: fully_shard(model, mesh=mesh), lambda: Matrices(rank // 2))
    assert sum(by_rank[:2]) == sum(by_rank[2:]) == total

    def never_averaging(model):
        wrapped = DDP(model, init_sync=False)
        wrapped.register_comm_hook(None, noop_hook)
        return wrapped

    for wrap, keys in [
        (lambda model: model, {}),
        (never_averaging, {}),
        (lambda model: DDP(model, init_sync=False), {"context": lambda ddp: ddp.no_sync}),
    ]:
        total, by_rank = against_one_process(wrap, lambda: Matrices(rank), **keys)
        assert by_rank == [total] * 4


def check_muon_waits_for_no_rank_that_will_not_come():
    rank, model = dist.get_rank(), DDP(Matrices())
    optimizer, _ = build(model, *MUON, "clip=global_norm")
    train(model, optimizer, [0])
    if rank == 0:  # alone, past the wrapper, and with a copy
        train(*copy.deepcopy((model.module, optimizer)), [1])
        train(model.module, optimizer, [1])
    model(2).backward()
    if rank == 1:
        model.module.head.bias.grad[0] = math.nan
    optimizer.step(), optimizer.zero_grad()
    assert optimizer.skipped == (rank == 1)
    with model.join():
        train(model, optimizer, range(rank))


def check_muon_under_a_compiled_or_later_ddp():
    def compiled(model):
        return torch.compile(DDP(model), backend="eager")

    alone, model, late = mlp(), mlp(), mlp()
    wrapped, late_optimizer = compiled(model), build(late, *MUON)[0]
    late_optimizer.follow_ddp(late_ddp := DDP(late))
    for network, optimizer in (
        (alone, build(alone, *MUON)[0]),
        (wrapped, build(wrapped, *MUON)[0]),
        (late_ddp, late_optimizer),
    ):
        with counting_matrices() as counts:
            for step in range(3):
                network(torch.arange(4.0) - step).square().sum().backward()
                optimizer.step(), optimizer.zero_grad()
        assert sum(counts) == (9 if network is alone else 3 * (dist.get_rank() < 3))
    torch.testing.assert_close([model.state_dict(), late.state_dict()], [alone.state_dict()] * 2, **EXACT)


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4))


def check_ranks_agree_on_a_back_end():
    """The interpreter stands in for a GPU, and the last rank's kernels fail their check."""
    if os.environ.get("TRITON_INTERPRET") != "1" or not triton_kernels.HAS_TRITON:
        return
    for wrap, fails in [(DDP, True), (fsdp(2, 2), True), (DDP, False)]:
        fault = "it has no C compiler" if fails and dist.get_rank() == 3 else None
        with (
            mock.patch.object(choice, "is_on_gpu", lambda _: True),
            mock.patch.object(self_check, "find_fault", lambda _, fault=fault: fault),
        ):
            model = wrap(small())
            optimizer, _ = build(model, "clip=global_norm")
            if dist.get_rank() == 0:  # asking waits for no other rank
                assert optimizer.backend == "triton"
            train(model, optimizer, range(2))
            assert optimizer.backend == ("torch" if fails else "triton")
        assert wrap is not DDP or not model._forward_pre_hooks


def check_gradients_that_a_collective_has_yet_to_deliver():
    if os.environ.get("TRITON_INTERPRET") != "1" or not triton_kernels.HAS_TRITON:
        return
    for wrap in (lambda model: model, fsdp(4)):
        model = wrap(small())
        with mock.patch.object(self_check, "find_fault", lambda _: None):
            optimizer, _ = build(model, "optimizer=sgd", "optimizer.momentum=0", "optimizer.backend=triton")
        weight = model[0].weight
        before = local(weight).detach().clone()
        for is_pending in (False, True):
            gradient = torch.ones_like(before)
            if is_pending:
                gradient = functional_collectives.all_reduce(gradient, "sum", dist.group.WORLD)
            is_plain = local(weight) is weight
            weight.grad = gradient if is_plain else DTensor.from_local(gradient, weight.device_mesh, weight.placements)
            assert isinstance(local(weight.grad), functional_collectives.AsyncCollectiveTensor) == is_pending
            optimizer.step()
        torch.testing.assert_close(local(weight), before - 0.1 * (1 + 4))


def check_resuming_from_whole_tensors():
    for overrides in (["optimizer.ema_decay=0.5"], ["optimizer=muon"]):
        unbroken, resumed = with_tensor_parallelism(mlp()), with_tensor_parallelism(mlp())
        first, second = (build(model, *overrides)[0] for model in (unbroken, resumed))
        train(unbroken, first, range(2))
        resumed.load_state_dict(unbroken.state_dict())
        second.load_state_dict(gather_shards(first.state_dict()))
        train(unbroken, first, [2]), train(resumed, second, [2])
        torch.testing.assert_close(weights(resumed), weights(unbroken), **EXACT)
        torch.testing.assert_close(*(gather_shards(one.state_dict())["state"] for one in (first, second)), **EXACT)


def check_clips_under_tensor_parallelism():
    for clip in ("adaptive", "norm", "global_norm"):
        overrides = "optimizer=sgd", f"clip={clip}"
        against_one_process(with_tensor_parallelism, mlp, overrides, {"rtol": 1e-5, "atol": 1e-6})


class OffloadedUnderNccl(torch.overrides.TorchFunctionMode):
    """Shards are on the CPU, and collectives take only what was moved to the mesh's device, which is named `gpu`."""

    def __init__(self):
        super().__init__()
        self.moved, self.collectives = [], 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to and isinstance(args[-1], str) and args[-1] == "gpu":
            self.moved.append(args[0].clone())
            return self.moved[-1]
        return function(*args, **(kwargs or {}))

    def guard(self, name, position):
        real = getattr(dist, name)

        def guarded(*args):
            assert any(args[position] is tensor for tensor in self.moved), f"{name} got a CPU tensor"
            self.collectives += 1
            return real(*args)

        return mock.patch.object(dist, name, guarded)


def check_offloaded_shards():
    class OnGpu:
        device_type = "gpu"

        def __init__(self, mesh):
            self.get_group, self.size = mesh.get_group, mesh.size

    meshes, sharding_of = {}, layout.sharding_of

    def on_gpu(tensor):
        sharding = sharding_of(tensor)
        return sharding and (meshes.setdefault(sharding[0], OnGpu(sharding[0])), sharding[1])

    for overrides in ("clip=global_norm", "clip=norm", "clip=adaptive", "optimizer=lamb", "optimizer=muon"):
        alone, spread, nccl = Matrices(), fsdp(4)(Matrices()), OffloadedUnderNccl()
        optimizers = [build(model, "optimizer=sgd", overrides)[0] for model in (alone, spread)]
        rows = []
        LayerMonitor(optimizers[1], rows.append, every=1)
        train(alone, optimizers[0], [0])
        spread(0).backward()
        guards = nccl.guard("all_reduce", 0), nccl.guard("all_to_all_single", 1)
        with mock.patch.object(layout, "sharding_of", on_gpu), nccl, guards[0], guards[1]:
            optimizers[1].step()
        assert nccl.collectives and rows
        torch.testing.assert_close(weights(spread), alone.state_dict(), rtol=1e-4, atol=1e-6)


def run(rank, folder):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", timeout, world_size=4, rank=rank)
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            print(name, flush=True)
            check()
            dist.barrier()
    dist.destroy_process_group()
