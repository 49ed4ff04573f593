"""Stepping a scheduler, checking its pace, and training in a probe stage."""

import argparse
from typing import Any

import timm
import torch

import hydra_optim
from benchmarks.timing import MODELS, Run, medians, show
from hydra_optim.schedules import options
from hydra_optim.schedules.pace import pace_of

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


class _IdleOptimizer(torch.optim.Optimizer):
    """Its step runs only the hooks."""

    def step(self, closure: Any = None) -> Any:
        return None


def pace(args: argparse.Namespace) -> None:
    """The check takes microseconds, far below the noise of a real step. So it is timed on an optimizer that idles."""

    def looping(*, checked: bool) -> Run:
        optimizer = _IdleOptimizer([torch.ones(1)], {"lr": 1.0})
        scheduler = options.cosine(optimizer, total_steps=_LONG_RUN)
        if not checked and (check := pace_of(optimizer)):
            check.undo(optimizer)

        def loop() -> None:
            for _ in range(_STEPS):
                optimizer.step()
                scheduler.step()

        return loop

    loops = medians({"checked": looping(checked=True), "unchecked": looping(checked=False)}, 3 * args.rounds)
    model = timm.create_model(MODELS["ViT-B"])
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, 1e-3)
    optimizer, _ = hydra_optim.build(hydra_optim.compose(["grouping=layer_decay", "schedule=constant"]), model)
    seconds = medians({"the step": optimizer.step}, args.rounds)
    seconds["the pace check"] = (loops["checked"] - loops["unchecked"]) / _STEPS
    show("The pace check beside AdamW's step on ViT-B", seconds, base="the step")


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


PARTS = [schedule, pace, stages]
