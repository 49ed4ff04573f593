"""Stepping a scheduler, and training in a probe stage."""

import argparse
from typing import Any

import timm
import torch

import hydra_optim
from benchmarks.timing import MODELS, Run, medians, show

_STEPS = 1000
_LONG_RUN = 10**6


def schedule(args: argparse.Namespace) -> None:
    def build(*overrides: str) -> Any:
        with torch.device("meta"):
            model = timm.create_model(MODELS["ViT-B"])
        cfg = hydra_optim.compose(["grouping=layer_decay", "schedule=cosine", "schedule.warmup=10", *overrides])
        return hydra_optim.build(cfg, model, total_steps=_LONG_RUN)

    def stepping(scheduler: Any) -> Run:
        return lambda: [scheduler.step() for _ in range(_STEPS)]

    optimizer, ours = build()
    plain = torch.optim.SGD([{"params": group["params"]} for group in optimizer.param_groups])
    theirs = torch.optim.lr_scheduler.LambdaLR(plain, lambda t: 1 - t / _LONG_RUN)
    plain.step()
    runs = {
        "ours": stepping(ours),
        "ours, with unfreeze_every": stepping(build("grouping.unfreeze_every=2000")[1]),
        "torch's LambdaLR, with a straight line": stepping(theirs),
    }
    show(f"{_STEPS:,} scheduler steps on {len(optimizer.param_groups)} groups", medians(runs, args.rounds))


def stages(args: argparse.Namespace) -> None:
    images, labels = torch.randn(16, 3, 32, 32), torch.randint(10, (16,))

    def updating(*overrides: str) -> Run:
        model = timm.create_model("resnet18", num_classes=10)
        cfg = hydra_optim.compose(["grouping.freeze_norm_stats=true", "clip=global_norm", *overrides])
        optimizer, scheduler = hydra_optim.build(cfg, model, total_steps=_LONG_RUN)

        def update() -> None:
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

        return update

    backbone = "[conv1,bn1,layer*]"
    runs = {
        "grouping.freeze": updating(f"grouping.freeze={backbone}"),
        "a probe stage": updating(f"+grouping.rules.backbone={{match:{backbone},start:50%}}"),
        "fine-tuning everything": updating(),
    }
    title = "A whole update of ResNet-18's head, on 16 images of 32 x 32"
    show(title, medians(runs, 3 * args.rounds), base="grouping.freeze")


PARTS = [schedule, stages]
