"""Planning a model."""

import argparse
import functools

import timm
import timm.optim
from torch import nn

import hydra_optim
from benchmarks.timing import MODELS, Run, medians, show


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.layers = nn.LayerNorm(4), nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))


def plan(args: argparse.Namespace) -> None:
    cfg, model = hydra_optim.compose(["grouping=layer_decay"]), timm.create_model(MODELS["ViT-B"])
    vit = hydra_optim.compose(["grouping=vit_layer_decay"])
    runs: dict[str, Run] = {
        "constructing": lambda: timm.create_model(MODELS["ViT-B"]),
        "planning, layer_decay": lambda: hydra_optim.plan(cfg, model),
        "planning, vit_layer_decay": lambda: hydra_optim.plan(vit, model),
    }
    show("Planning ViT-B", medians(runs, 7), "constructing")
    sizes = {f"{10 * n:,} tensors": nn.Sequential(*(_Block() for _ in range(n))) for n in (100, 1000)}
    runs = {name: functools.partial(hydra_optim.plan, cfg, net) for name, net in sizes.items()}
    show("Planning by size", medians(runs, args.rounds), "1,000 tensors")


PARTS = [plan]
