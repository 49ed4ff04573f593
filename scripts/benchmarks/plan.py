"""Planning a model."""

import argparse
import functools
from typing import Any

import timm
import torch
from omegaconf import OmegaConf
from torch import nn

import hydra_optim
from benchmarks.timing import MODELS, Run, medians, show


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.layers = nn.LayerNorm(4), nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.layers(self.norm(x))


def plan(args: argparse.Namespace) -> None:
    cfg, model = hydra_optim.compose(["grouping=layer_decay"]), timm.create_model(MODELS["ViT-B"])
    vit = hydra_optim.compose(["grouping=vit_layer_decay"])
    runs: dict[str, Run] = {
        "constructing": lambda: timm.create_model(MODELS["ViT-B"]),
        "planning, layer_decay": lambda: hydra_optim.plan(cfg, model),
        "planning, vit_layer_decay": lambda: hydra_optim.plan(vit, model),
    }
    show("Planning ViT-B", medians(runs, 7), "constructing")


def tracing(args: argparse.Namespace) -> None:
    import transformers

    cfg = hydra_optim.compose(["grouping=layer_decay"])
    with torch.device("meta"):
        vit, pixels = timm.create_model(MODELS["ViT-B"]), torch.zeros(1, 3, 224, 224)
        llama = transformers.LlamaForCausalLM(transformers.LlamaConfig())
    tokens = torch.zeros(1, 16, dtype=torch.long)
    runs: dict[str, Run] = {
        "ViT-B without an example": lambda: hydra_optim.plan(cfg, vit),
        "ViT-B with an example": lambda: hydra_optim.plan(cfg, vit, example_inputs=pixels),
        "Llama, 7 billion, with an example": lambda: hydra_optim.plan(cfg, llama, example_inputs=tokens),
    }
    show("Planning on the meta device", medians(runs, 7), "ViT-B without an example")


def plan_growth(args: argparse.Namespace) -> None:
    """Ten times as much of each should take about ten times as long."""
    for varied in ("parameters", "traced parameters", "levels", "rules"):
        runs = {f"{blocks:,} blocks": _planning(varied, blocks) for blocks in (100, 1000)}
        show(f"Planning more {varied}, at 10 parameters a block", medians(runs, 3), "100 blocks")


def _planning(varied: str, blocks: int) -> Run:
    model = nn.Sequential(*(_Block() for _ in range(blocks)))
    cfg: Any = OmegaConf.to_container(hydra_optim.compose(["grouping=layer_decay"]))
    if varied == "levels":
        cfg["grouping"]["layers"] = [f"{at}.*" for at in range(blocks)]
    if varied == "rules":
        cfg["grouping"]["rules"] = {f"rule{at}": {"match": f"{at}.norm", "lr_mult": 2} for at in range(blocks)}
    example = torch.zeros(1, 4) if varied == "traced parameters" else None
    return functools.partial(hydra_optim.plan, cfg, model, example_inputs=example)


PARTS = [plan, tracing, plan_growth]
