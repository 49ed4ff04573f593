"""What small state and stochastic rounding cost in quality, beside other packages. It runs only by name."""

import argparse
import copy
import os
import pkgutil
import statistics
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

import hydra_optim
from benchmarks.step import import_offline
from hydra_optim.config.node import plain

SEEDS = range(5)
FP32, BF16 = torch.float32, torch.bfloat16
_ROUNDED = {"master_weights": False, "stochastic_rounding": True}
CONTESTANTS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {  # the weights' dtype, and the keys of `optimizer`
    "fp32 weights and state": (FP32, {}),
    "ours, 16 bits": (FP32, {"state_bits": 16}),
    "ours, 8 bits": (FP32, {"state_bits": 8}),
    "bitsandbytes, 8 bits": (FP32, {"_target_": "bitsandbytes.optim.AdamW8bit"}),
    "ours, 8 bits, bf16 rounded stochastically": (BF16, {"state_bits": 8, **_ROUNDED}),
    "torchao, 8 bits, bf16 rounded stochastically": (
        BF16,
        {"_target_": "torchao.optim.AdamW8bit", "bf16_stochastic_round": True, "master_weights": False},
    ),
    "bf16 weights and state, rounded to nearest": (BF16, {"master_weights": False}),  # to show that harm would show
}

Scores = dict[str, float]


def _train(model: nn.Module, keys: dict[str, Any], lr: float, steps: int, losses: Iterator[Tensor]) -> None:
    cfg = plain(hydra_optim.compose(["optimizer=adamw", "schedule=cosine", "schedule.warmup=10%", "clip=global_norm"]))
    base = {} if "_target_" in keys else cfg["optimizer"]
    cfg["optimizer"] = {**base, **keys, "lr": lr, "weight_decay": 0.05}
    optimizer, scheduler = hydra_optim.build(cfg, model, total_steps=steps)
    with torch.compiler.set_stance("force_eager"):  # torchao would compile for longer than it trains
        for _, loss in zip(range(steps), losses, strict=False):
            loss.backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()


def _batches(count: int, size: int, seed: int) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield from torch.randperm(count, generator=generator)[: count // size * size].split(size)


def _compare(title: str, run: Callable[[int, torch.dtype, dict[str, Any]], Scores]) -> None:
    """A seed gives every contestant the same start and the same batches, so differences are taken seed by seed."""
    os.environ["HYDRA_OPTIM_ALLOW"] = "bitsandbytes.*,torchao.*"
    import_offline("bitsandbytes")
    print(f"\n{title}: the mean ± the standard deviation over {len(SEEDS)} seeds")
    first: list[Scores] = []
    for name, (dtype, keys) in CONTESTANTS.items():
        scores = [run(seed, dtype, keys) for seed in SEEDS]
        first = first or scores
        columns = {key: [one[key] for one in scores] for key in scores[0]}
        columns["loss over fp32's"] = [one["loss"] - base["loss"] for one, base in zip(scores, first, strict=True)]
        cells = [f"{key} {statistics.mean(all_):.4f} ± {statistics.stdev(all_):.4f}" for key, all_ in columns.items()]
        print(f"  {name:<46}{';  '.join(cells)}", flush=True)


def quality_language(args: argparse.Namespace) -> None:
    make_model = pkgutil.resolve_name("examples.language_model:LanguageModel")
    text = torch.tensor(list("".join(topics.values()).encode()))
    windows = text.unfold(0, 33, 32)
    train, val = windows[512:], windows[:512]

    def run(seed: int, dtype: torch.dtype, keys: dict[str, Any]) -> Scores:
        torch.manual_seed(seed)
        model = make_model(width=64, depth=2, context=32).to(dtype).eval()  # which turns dropout off
        _train(model, keys, 3e-3, 400, (model(train[batch]) for batch in _batches(len(train), 8, seed)))
        with torch.no_grad():
            return {"loss": model.float()(val).item()}

    _compare("A language model of 2 layers of width 64, 400 updates", run)


class _Top(nn.Module):
    """DINOv2's last block with a new head."""

    def __init__(self, block: nn.Module, norm: nn.LayerNorm):
        super().__init__()
        self.block, self.norm, self.head = block, norm, nn.Linear(norm.normalized_shape[0], 10)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.block(tokens.to(self.head.weight.dtype)))[:, 0]).float()


def quality_dinov2(args: argparse.Namespace) -> None:
    from sklearn.datasets import load_digits
    from transformers import AutoModel

    backbone, digits = AutoModel.from_pretrained("facebook/dinov2-small").eval(), load_digits()
    chosen = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))[:960]
    images, labels = torch.tensor(digits.images).float()[chosen, None] / 8 - 1, torch.tensor(digits.target)[chosen]
    images = nn.functional.interpolate(images, size=28, mode="bilinear").expand(-1, 3, -1, -1)
    blocks = list(backbone.encoder.layer)
    with torch.no_grad():
        tokens = nn.Sequential(backbone.embeddings, *blocks[:-1])(images)

    def run(seed: int, dtype: torch.dtype, keys: dict[str, Any]) -> Scores:
        torch.manual_seed(seed)
        model = _Top(*copy.deepcopy((blocks[-1], backbone.layernorm))).to(dtype)
        losses = (nn.functional.cross_entropy(model(tokens[at]), labels[at]) for at in _batches(320, 32, seed))
        _train(model, keys, 5e-4, 40, losses)
        with torch.no_grad():
            logits, expected = model.float()(tokens[320:]), labels[320:]
        accuracy = (logits.argmax(1) == expected).float().mean().item()
        return {"accuracy": accuracy, "loss": nn.functional.cross_entropy(logits, expected).item()}

    _compare("The last block of DINOv2-small on 320 digits, 40 updates", run)


PARTS_BY_NAME_ONLY = [quality_language, quality_dinov2]
