"""Small models that run, with the shapes on which names and the order of declaration mislead."""

import pytest
import torch
from torch import nn

WIDTH = 8
TOKENS = torch.arange(6).view(2, 3)
VECTORS = torch.linspace(-1, 1, 2 * 3 * WIDTH).view(2, 3, WIDTH)


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm, self.wide, self.back = nn.LayerNorm(width), nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.back(self.wide(self.norm(x)).relu())


class Mixer(Block):
    pass


class Model(nn.Module):
    """Holds `parts` in the order given, and runs `steps`: paths of modules to call and of parameters to add."""

    def __init__(self, steps, **parts):
        super().__init__()
        self.steps = steps.split()
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        for step in self.steps:
            part = self
            for name in step.split("."):
                part = getattr(part, name)
            for member in part if isinstance(part, nn.ModuleList) else [part]:
                x = member(x) if isinstance(member, nn.Module) else x + member
        return x


def blocks(count=3, width=WIDTH, kind=Block):
    return nn.ModuleList(kind(width) for _ in range(count))


def linear():
    return nn.Linear(WIDTH, WIDTH)


def table():
    return nn.Embedding(10, WIDTH)


def token(width=WIDTH):
    return nn.Parameter(torch.zeros(1, 1, width))


def in_order():
    torch.manual_seed(0)
    return Model("embed blocks fc", embed=table(), blocks=blocks(), fc=linear())


def head_first():
    torch.manual_seed(0)
    return Model("embed blocks fc", fc=linear(), embed=table(), blocks=blocks())


def unembed():
    return Model("embed blocks unembed", embed=table(), blocks=blocks(), unembed=linear())


def input_last():
    return Model("input_proj blocks fc", blocks=blocks(), input_proj=linear(), fc=linear())


def u_net():
    names = [f"{way}{number}" for way in ("down", "up") for number in (1, 2, 3, 4)]
    return Model(f"first {' '.join(names)} last", first=linear(), **{name: Block() for name in names}, last=linear())


def parallel_lists():
    steps = " ".join(f"attns.{at} mlps.{at}" for at in range(3))
    return Model(f"embed {steps} fc", embed=table(), attns=blocks(kind=Mixer), mlps=blocks(), fc=linear())


def two_lists():
    return Model("embed early late fc", embed=table(), early=blocks(2), late=blocks(2), fc=linear())


class Adapted(Model):
    def forward(self, x):
        x = self.base.embed(x)
        for block, adapter in zip(self.base.blocks, self.adapters, strict=True):
            x = block(x) + (adapter(x) if isinstance(adapter, nn.Module) else x @ adapter)
        return self.base.fc(x)


def adapters():
    return Adapted("", base=in_order(), adapters=nn.ModuleList(nn.Sequential(linear(), linear()) for _ in range(3)))


def bare_adapters():
    matrices = nn.ParameterList(torch.zeros(WIDTH, WIDTH) for _ in range(3))
    return Adapted("", base=in_order().requires_grad_(False), adapters=matrices)


class Towers(Model):
    def forward(self, x):
        return self.fuse(super().forward(x) + self.b(self.b_in(x)))


def towers():
    return Towers("a_in a", a_in=linear(), b_in=linear(), a=blocks(4), b=nn.Sequential(*blocks(2)), fuse=linear())


def mae():
    return Model(
        "patch_embed cls_token blocks norm decoder_embed mask_token decoder_blocks decoder_pred",
        cls_token=token(),
        mask_token=token(4),
        patch_embed=linear(),
        blocks=blocks(),
        norm=nn.LayerNorm(WIDTH),
        decoder_embed=nn.Linear(WIDTH, 4),
        decoder_blocks=blocks(2, 4),
        decoder_pred=nn.Linear(4, WIDTH),
    )


def in_zoo_but(sample, cases):
    """`cases` for `parametrize`. `make test` runs those whose name, or first value, is in `sample`."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    assert {row[0] for row in rows} >= set(sample)
    return [pytest.param(*row, marks=() if row[0] in sample else pytest.mark.zoo) for row in rows]
