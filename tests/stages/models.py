"""A small model with BatchNorm, and the hand-written loop that stages must equal."""

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn


class Block(nn.Module):
    def __init__(self, batch_norm):
        super().__init__()
        self.fc = nn.Linear(6, 6)
        self.norm = nn.BatchNorm1d(6) if batch_norm else nn.LayerNorm(6)

    def forward(self, x):
        return x + self.norm(self.fc(x).tanh())


class Net(nn.Module):
    def __init__(self, batch_norm=True):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Linear(4, 6)
        self.blocks = nn.Sequential(Block(batch_norm), Block(batch_norm))
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def batch(t):
    generator = torch.Generator().manual_seed(t)
    return torch.randn(8, 4, generator=generator), torch.randint(3, (8,), generator=generator)


def loss_of(model, t, rows=slice(None)):
    inputs, labels = batch(t)
    return nn.functional.cross_entropy(model(inputs[rows]).float(), labels[rows])


def train(model, optimizer, scheduler, updates, rows=slice(None)):
    for t in updates:
        model.train()
        loss_of(model, t, rows).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


TOTAL = 12
MAX_NORM = 0.5
# The stem and the first block start late with a warm-up, and the second block stops early.
OVERRIDES = (
    "optimizer.lr=0.01",
    "grouping=none",
    "schedule=linear",
    "clip=global_norm",
    f"clip.max_norm={MAX_NORM}",
    "grouping.freeze_norm_stats=true",
    "+grouping.rules={late:{match:[stem,blocks.0],start:1ep,warmup:2},early:{match:blocks.1,stop:75%}}",
)
PER_EPOCH = 4
SPANS = {"stem": (4, TOTAL, 2), "blocks.0": (4, TOTAL, 2), "blocks.1": (0, 9, 0), "head": (0, TOTAL, 0)}


EMA_DECAY = 0.8
AVERAGED = (*OVERRIDES, f"optimizer.ema_decay={EMA_DECAY}")


def average_by_hand(model):
    """torch's average of the weights and statistics, over `train_by_hand`."""
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(EMA_DECAY), use_buffers=True)
    average.update_parameters(model)  # the first call only copies
    train_by_hand(model, after_update=lambda: average.update_parameters(model))
    return floats_of(average.module)


def floats_of(model):
    """Its state without BatchNorm's counters, which aren't averaged."""
    return {name: value.clone() for name, value in model.state_dict().items() if value.is_floating_point()}


def train_by_hand(model, spans=SPANS, *, keep_stats=True, after_update=lambda: None):
    """`spans` has each module's start, stop and warm-up. This shares none of our code."""
    parts = [model.get_submodule(name) for name in spans]
    optimizer = torch.optim.AdamW([{"params": part.parameters()} for part in parts], weight_decay=0.05)
    for t in range(TOTAL):
        for part, group, (start, stop, warmup) in zip(parts, optimizer.param_groups, spans.values(), strict=True):
            trains = start <= t < stop
            part.requires_grad_(trains)
            part.train(trains or not keep_stats)
            group["lr"] = 0.01 * (1 - t / TOTAL) * (min(1, (t - start) / warmup) if warmup else 1)
        loss_of(model, t).backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        after_update()
    return model
