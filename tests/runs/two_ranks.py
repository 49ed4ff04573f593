"""A user's DDP and FSDP2 apps, which start their own process group. One torchrun launches them all in turn."""

import contextlib
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

from tests.runs.apps import as_app


def train(cfg, run):
    """With `workers=1`, the second rank alone gets SIGTERM in the middle of the second epoch."""
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Linear(4, 1))
    data = torch.randn(16, 4)
    loader = DataLoader(data, 2, sampler=DistributedSampler(data))
    run.freeze(model)
    wrapped = fully_shard(model) if cfg.get("shard") else nn.parallel.DistributedDataParallel(model)
    optimizer, scheduler = run.build(wrapped, total_steps=cfg.epochs * len(loader), save_frozen=not cfg.get("shard"))
    noise = torch.Generator().manual_seed(dist.get_rank())
    run.keep(noise=noise)
    for epoch in run.epochs(cfg.epochs):
        batches = run.batches(loader)
        for number, batch in enumerate(batches, batches.start):
            if (epoch, number, dist.get_rank(), cfg.workers) == (1, 1, 1, 1):
                signal.raise_signal(signal.SIGTERM)
            loss = wrapped(batch + torch.randn(4, generator=noise)).square().mean()
            loss.backward()
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
        if dist.get_rank() == 0 or cfg.get("all_log"):
            run.log(val_loss=loss)
    held = run._session.kept.save(run.folder)
    whole = [held["model"]["0.weight"], held["optimizer"]["state"][0]["exp_avg"]]
    assert all((tensor is None) == bool(cfg.get("shard") and dist.get_rank()) for tensor in whole)
    (run.folder / f"rank{dist.get_rank()}").write_text(f"{data.sum()} {torch.rand(())}")


if __name__ == "__main__":
    launches = ["all_log +all_log=true"]
    for name, keys in (("ddp", ""), ("fsdp", "+shard=true")):
        launches += [f"{name} {keys}", f"{name}_resumed {keys} workers=1", f"{name}_resumed {keys}"]
    for folder, *overrides in map(str.split, launches):
        sys.argv[1:] = ["grouping.freeze=0.bias", "seed=null", "epochs=3", *overrides, f"hydra.run.dir={folder}"]
        torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)  # as if each had drawn its own
        with contextlib.suppress(SystemExit):
            as_app(train)()
    dist.destroy_process_group()
