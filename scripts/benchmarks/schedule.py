"""Stepping a scheduler."""

import argparse

import timm
import timm.optim
import torch

import hydra_optim
from benchmarks.timing import MODELS, Run, medians, show


def schedule(args: argparse.Namespace) -> None:
    with torch.device("meta"):
        model = timm.create_model(MODELS["ViT-B"])
    cfg = hydra_optim.compose(["grouping=layer_decay", "schedule=cosine", "schedule.warmup=10"])
    optimizer, ours = hydra_optim.build(cfg, model, total_steps=10**6)
    plain = torch.optim.SGD([{"params": group["params"]} for group in optimizer.param_groups])
    theirs = torch.optim.lr_scheduler.LambdaLR(plain, lambda t: 1 - t / 10**6)
    plain.step()
    runs: dict[str, Run] = {
        name: lambda scheduler=scheduler: [scheduler.step() for _ in range(1000)]  # type: ignore[misc]
        for name, scheduler in (("ours", ours), ("torch's LambdaLR, with a straight line", theirs))
    }
    show("1,000 scheduler steps on 28 groups", medians(runs, args.rounds))


PARTS = [schedule]
