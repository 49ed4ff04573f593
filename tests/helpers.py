"""Models and shorthands that several test files share."""

import copy
import functools
import zlib

import timm
import torch
from torch import nn

import hydra_optim
from hydra_optim import registration  # noqa: F401  (fills SCHEMAS)
from hydra_optim.config.node import plain
from hydra_optim.config.option import SCHEMAS


@functools.cache
def _composed(overrides):
    return plain(hydra_optim.compose(overrides))


def config(*overrides):
    """A composed config as a plain dict. Composing is the slow part of most tests, so it is cached."""
    return copy.deepcopy(_composed(overrides))


def options(group):
    return [schema.option for schema in SCHEMAS.values() if schema.group == group]


def build(model, *overrides, total=100, per_epoch=10):
    return hydra_optim.build(config(*overrides), model, total_steps=total, steps_per_epoch=per_epoch)


def tensors(model, *overrides):
    return hydra_optim.plan(config(*overrides), model).to_dict()["tensors"]


def levels(model, *overrides):
    return {name: t["level"] for name, t in tensors(model, *(overrides or ["grouping=layer_decay"])).items()}


def settings(optimizer):
    """Each tensor's (rate, weight decay), as the optimizer has them."""
    groups = optimizer.param_groups
    return {name: (float(g["lr"]), g["weight_decay"]) for g in groups for name in g["param_names"]}


class _NoInitialising(torch.overrides.TorchFunctionMode):
    """Meta tensors have no values, yet initialising them takes most of the time of building a model."""

    SKIPPED = {"uniform_", "normal_", "kaiming_uniform_", "erfinv_", "mul_", "add_", "clamp_", "fill_", "zero_"}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in self.SKIPPED and (target := args[0] if args else kwargs["tensor"]).is_meta:
            return target
        return func(*args, **(kwargs or {}))


def meta(make, *args, **kwargs):
    with torch.device("meta"), _NoInitialising():
        return make(*args, **kwargs)


def vit_tiny(**kwargs):
    return meta(timm.create_model, "vit_tiny_patch16_224", **kwargs)


def small_vit(seed=0):
    torch.manual_seed(seed)
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 4}
    return timm.create_model("vit_tiny_patch16_224", **sizes)


def small_swin():
    torch.manual_seed(0)
    sizes = {"img_size": 8, "patch_size": 2, "window_size": 2, "embed_dim": 8, "num_classes": 4}
    return timm.create_model("swin_tiny_patch4_window7_224", depths=(2, 2), num_heads=(1, 2), **sizes)


def net(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    layers = [
        nn.Conv2d(3, 6, 3),
        nn.GroupNorm(2, 6),
        nn.Flatten(),
        nn.Linear(24, 16),
        nn.Tanh(),
        nn.Linear(16, 4),
    ]
    return nn.Sequential(*layers).to(dtype)


def give_gradients(model, seed, scale=1.0):
    """The same values for a name, whatever the model's order, layout or dtype (bf16 holds them exactly)."""
    for name, p in model.named_parameters():
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        if p.requires_grad:
            p.grad = (torch.randn(p.shape, generator=generator).bfloat16().to(p) * scale).to(p)


def advance(model, optimizer, scheduler, steps):
    for step in steps:
        give_gradients(model, step)
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
        optimizer.zero_grad()


def assert_same_weights(one, other, **tolerances):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), **tolerances)


EXACT = {"rtol": 0, "atol": 0}


class Holder(nn.Module):
    """A user's module: it holds whatever it is given, in that order."""

    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)


class Block(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.norm, self.up, self.back = nn.LayerNorm(width), nn.Linear(width, width), nn.Linear(width, width)


def blocks(count):
    return nn.ModuleList(Block() for _ in range(count))


class Tiny(nn.Module):
    """A classifier for the trainer's tests, with dropout, and with BatchNorm on request."""

    def __init__(self, num_classes, batch_norm=False, dropout=0.1):
        super().__init__()
        norm = nn.BatchNorm2d(8) if batch_norm else nn.GroupNorm(1, 8)
        pool = nn.AdaptiveAvgPool2d(4)
        self.encoder = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), norm, nn.ReLU(), pool, nn.Flatten())
        self.dropout, self.fc = nn.Dropout(dropout), nn.Linear(128, num_classes)

    def forward(self, x):
        return self.fc(self.dropout(self.encoder(x)))
