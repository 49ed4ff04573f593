"""The monitor and the range test on two ranks, with half of each batch, against one whole model."""

import socket

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import hydra_optim
from hydra_optim.tuning.layer_monitor import LayerMonitor
from hydra_optim.tuning.range_test import find_lr
from tests.helpers import config

OVERRIDES = "optimizer=sgd", "schedule=constant", "grouping=layer_decay", "grouping.layers=[0,2]"


def fresh():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 5), nn.Linear(5, 1))  # one rank's head is empty


def measure(wrap, batch):
    model, cfg = fresh(), config(*OVERRIDES)
    plan = hydra_optim.plan(cfg, model)
    model = wrap(model)

    def loss_fn(x):
        return (model(x) - x[:, :1]).square().mean()

    found = find_lr(cfg, model, loss_fn, [batch], start_lr=1e-3, end_lr=100, steps=25, progress=False)
    optimizer, _ = hydra_optim.build(cfg, model)
    rows = []
    LayerMonitor(optimizer, rows.append, plan=plan, every=1)
    loss_fn(batch).backward()
    optimizer.step()
    numbers = ("level", "update_ratio", "grad_norm", "weight_norm")
    return found, [[layer[name] for name in numbers] for layer in rows[0]["layers"]]


def check(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
    batch = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
    expected, expected_layers = measure(lambda model: model, batch)
    assert expected.diverged and [layer[0] for layer in expected_layers] == [0, 1, 2]
    for wrap in (DistributedDataParallel, lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,)))):
        found, layers = measure(wrap, batch[rank::2])
        assert found.lrs == expected.lrs and found.losses[:12] == pytest.approx(expected.losses[:12], rel=1e-3)
        assert layers == [pytest.approx(layer, rel=1e-3) for layer in expected_layers]
    (folder / f"agrees_{rank}").touch()
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_ddp_and_fsdp2_agree_with_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    method = "spawn" if torch.accelerator.is_available() else "fork"  # forking saves the imports
    torch.multiprocessing.start_processes(check, args=(tmp_path,), nprocs=2, start_method=method)
    assert len(list(tmp_path.glob("agrees_*"))) == 2
