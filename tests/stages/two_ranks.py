"""Trains in stages on two ranks under each wrapper, and saves the weights."""

import os
import socket
import warnings

import accelerate
import lightning
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import hydra_optim
from hydra_optim import api
from hydra_optim.config.reader import Options
from hydra_optim.errors import ConfigError, ConfigWarning
from tests.helpers import config
from tests.stages.models import OVERRIDES, PER_EPOCH, TOTAL, Net, loss_of, train

LENGTHS = {"total_steps": TOTAL, "steps_per_epoch": PER_EPOCH}


def my_rows():
    return slice(dist.get_rank(), None, 2)


def shard(model, **keys):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **keys)
    return model


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "ddp_unused": lambda model: DistributedDataParallel(model, find_unused_parameters=True),
    "fsdp2": shard,
    "fsdp2_bf16": lambda model: shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)),
}


def start(wrapper):
    """In the order of our own runs: plan, freeze, wrap, build."""
    model = Net(batch_norm=False)
    builder = api.Builder(Options.read(config(*OVERRIDES)), model, None, None)
    builder.freeze()
    wrapped = WRAPPERS[wrapper](model)
    return wrapped, *builder.build(wrapped, **LENGTHS)


def weights_of(model):
    return {
        name.removeprefix("module."): value.full_tensor() if isinstance(value, DTensor) else value
        for name, value in model.state_dict().items()
    }


def unbroken(wrapper):
    model, optimizer, scheduler = start(wrapper)
    train(model, optimizer, scheduler, range(3), my_rows())
    stem = next(model.parameters())
    facts = {"skips_backward": not stem.requires_grad, "has_state": bool(optimizer.state.get(stem))}
    train(model, optimizer, scheduler, range(3, TOTAL), my_rows())
    return {"weights": weights_of(model), **facts}


def resumed(wrapper, stop, folder, *, scheduler_first=True):
    """Through torch.distributed.checkpoint, as docs/stages.md has it."""
    model, optimizer, scheduler = start(wrapper)
    train(model, optimizer, scheduler, range(stop), my_rows())
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save({**state, "scheduler": scheduler}, checkpoint_id=folder)

    model, optimizer, scheduler = start(wrapper)
    if scheduler_first:
        dcp.load({"scheduler": scheduler}, checkpoint_id=folder)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model,
        optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=StateDictOptions(strict=False),
    )
    if not scheduler_first:
        dcp.load({"scheduler": scheduler}, checkpoint_id=folder)
    error = None
    try:
        train(model, optimizer, scheduler, range(stop, TOTAL), my_rows())
    except ConfigError as raised:
        error = str(raised)
    return {"weights": weights_of(model), "error": error}


def under_accelerate():
    """Accelerate wraps the model after `build`."""
    accelerator = accelerate.Accelerator(cpu=True, step_scheduler_with_optimizer=False)
    model = Net(batch_norm=False)
    prepared = accelerator.prepare(model, *hydra_optim.build(config(*OVERRIDES), model, **LENGTHS))
    assert isinstance(prepared[0], DistributedDataParallel)
    train(*prepared, range(TOTAL), my_rows())
    return {"weights": weights_of(model)}


class Module(lightning.LightningModule):
    def __init__(self, cfg):
        super().__init__()
        self.cfg, self.net = cfg, Net(batch_norm=False)

    def training_step(self, _batch):
        return loss_of(self.net, self.global_step, my_rows())

    def configure_optimizers(self):
        return hydra_optim.configure_optimizers(self.cfg, self, model=self.net)


def under_lightning():
    cfg = config(*OVERRIDES)
    cfg["grouping"]["freeze"] = ["stem"]
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=TOTAL // PER_EPOCH, barebones=True
    )
    trainer.fit(module := Module(cfg), torch.utils.data.DataLoader(range(2 * PER_EPOCH)))
    return {"weights": weights_of(module.net)}


def main(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(GLOO_SOCKET_IFNAME=socket.if_indextoname(1), MASTER_ADDR="127.0.0.1")
    os.environ["MASTER_PORT"] = "0"  # never used: the frameworks find the process group started
    warnings.simplefilter("error", ConfigWarning)
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
    results = {wrapper: unbroken(wrapper) for wrapper in WRAPPERS}
    if torch.__version__ >= "2.14":  # torch 2.9's set_state_dict demands state for every parameter
        for wrapper, stop in [("ddp", 3), ("ddp", 5), ("fsdp2", 3), ("fsdp2", 4), ("fsdp2", 10)]:
            results[wrapper, stop] = resumed(wrapper, stop, folder / f"{wrapper}_{stop}")
        results["scheduler_last"] = resumed("fsdp2", 5, folder / "scheduler_last", scheduler_first=False)
    results["accelerate"] = under_accelerate()
    results["lightning"] = under_lightning()
    torch.save(results, folder / f"rank_{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def launch(folder):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    config(*OVERRIDES)  # composed once, like the imports, before the ranks fork
    torch.multiprocessing.start_processes(main, (folder,), nprocs=2, start_method="fork")
