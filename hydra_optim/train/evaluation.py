"""A classifier's loss and accuracy on one split."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from hydra_optim.train.batches import Batch
from hydra_optim.train.machine import Ranks
from hydra_optim.train.models import logits_of


@dataclass
class Scores:
    loss: float  # without label smoothing
    accuracy: float

    def named(self, split: str) -> dict[str, float]:
        return {f"{split}_loss": self.loss, f"{split}_accuracy": self.accuracy}


def autocast(precision: str, device: torch.device) -> torch.autocast:
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, dtype, enabled=precision != "fp32")


@torch.no_grad()
def score(model: nn.Module, batches: Iterable[Batch], precision: str, device: torch.device, ranks: Ranks) -> Scores:
    """The scores over all ranks' batches. The caller puts `model` in eval mode."""
    dtype = torch.float32 if device.type == "mps" else torch.float64  # MPS has no float64
    sums = torch.zeros(3, dtype=dtype, device=device)  # of the losses, the hits and the samples
    for batch in batches:
        with autocast(precision, device):
            logits = logits_of(model(batch.images)).float()
        losses = cross_entropy(logits, batch.labels, reduction="none")
        hits = logits.argmax(1) == batch.labels
        sums += (torch.stack([losses, hits, batch.weights]).to(sums.dtype) * batch.weights).sum(1)
    total_loss, total_hits, count = ranks.total(sums).tolist()
    return Scores(total_loss / count, total_hits / count)
