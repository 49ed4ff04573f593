"""How two ranks divide Muon's orthogonalising. This counts multiplications, and times nothing."""

import argparse
import os
import socket
import tempfile
from typing import Any
from unittest import mock

import timm
import torch
import torch.distributed as dist
from timm.optim import muon as timm_muon
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import hydra_optim
from benchmarks.timing import MODELS

_RANKS = 2


def _multiplications_in_a_step(model: nn.Module) -> int:
    counts = []

    def count(matrices: Tensor, steps: int, *_: Any, **__: Any) -> Tensor:
        short, long = sorted(matrices.shape[-2:])
        counts.append(steps * matrices.shape[:-2].numel() * short * short * (2 * long + short))
        return matrices.bfloat16()  # the products would take minutes on a CPU

    optimizer, _ = hydra_optim.build(hydra_optim.compose(["optimizer=muon"]), model, total_steps=10)
    model(torch.ones(1, 3, 224, 224)).sum().backward()
    with mock.patch.object(timm_muon, "zeropower_via_newtonschulz", count):
        optimizer.step()
    return sum(counts)


def _count_on_rank(rank: int, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", world_size=_RANKS, rank=rank)
    mesh = init_device_mesh("cpu", (_RANKS,))
    for title, name in MODELS.items():
        model = timm.create_model(name)
        alone = _multiplications_in_a_step(model)
        for strategy in ("DDP", "FSDP2"):
            model.zero_grad()
            wrapped = DistributedDataParallel(model) if strategy == "DDP" else fully_shard(model, mesh=mesh)
            counts: list[Any] = [None] * _RANKS
            dist.all_gather_object(counts, _multiplications_in_a_step(wrapped))
            if rank == 0:
                shares = " and ".join(f"{count / alone:.1%}" for count in counts)
                print(f"  {title}, {strategy}: {shares} of one process's {alone / 1e9:.0f} billion", flush=True)
    dist.destroy_process_group()


def muon_ranks(args: argparse.Namespace) -> None:
    print("\nEach rank's share of the multiplications in Muon's orthogonalising")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_count_on_rank, (folder,), _RANKS)


PARTS = [muon_ranks]
