"""A user's DDP app, which starts its own process group. It stops once, so that the second job resumes the first."""

import os

import torch
import torch.distributed as dist
from torch import nn

from tests.runs.apps import as_app


def train(cfg, run):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Linear(4, 1))
    torch.manual_seed(dist.get_rank())
    run.freeze(model)
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer, scheduler = run.build(wrapped, total_steps=cfg.epochs)
    own_data = torch.Generator().manual_seed(dist.get_rank())
    run.keep(own_data=own_data)
    for epoch in run.epochs(cfg.epochs):
        if epoch == 2 and cfg.workers == 1:
            raise RuntimeError("on purpose")
        loss = wrapped(torch.randn(8, 4, generator=own_data)).square().mean()
        loss.backward()
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        if dist.get_rank() == 0:
            run.log(val_loss=loss)
    (run.folder / f"rank{os.environ['RANK']}").touch()


if __name__ == "__main__":
    import contextlib
    import sys

    for folder, workers in (("unbroken", 0), ("resumed", 1), ("resumed", 0)):
        sys.argv[1:] = ["grouping.freeze=0.bias", f"workers={workers}", f"hydra.run.dir={folder}"]
        with contextlib.suppress(RuntimeError) if workers else contextlib.nullcontext():
            as_app(train)()
    dist.destroy_process_group()
