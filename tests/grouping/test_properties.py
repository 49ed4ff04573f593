"""Seeded, generated module trees whose true levels are known from how they were made."""

import copy
import random

import pytest
import torch
from torch import nn

import hydra_optim
from tests.helpers import Block, Holder, blocks, config

pytestmark = pytest.mark.parametrize("seed", range(20))


class Stage(Holder):
    pass


def generate(draw):
    """A model, and the levels that each of its modules may have."""
    allowed, count = {}, 0

    def at(module, *levels):
        allowed[module] = levels
        return module

    def run(length):
        nonlocal count
        count += length
        made = [at(Block(), count - length + 1 + index) for index in range(length)]
        return nn.Sequential(*made) if draw.random() < 0.5 else nn.ModuleList(made)

    stem = draw.choice([nn.Conv2d(3, 4, 1), nn.Embedding(5, 4), nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))])
    parts = {draw.choice(["stem", "first", "patch_embed"]): at(stem, 0)}
    layout = draw.choice(["flat", "stages", "attributes", "interleaved"])
    stages = []
    for index in range(1 if layout == "flat" else draw.randint(2, 4)):
        join = at(nn.Linear(4, 4), count, count + 1) if index else None
        body = run(draw.randint(1 if index else 2, 4))
        stages += [join, body] if layout == "interleaved" else [Stage(reduce=join, body=body)]
    if layout == "attributes":
        parts.update({f"level{index}": stage for index, stage in enumerate(stages)})
    else:
        parts[draw.choice(["layers", "body", "h"])] = nn.Sequential(*filter(None, stages))
    parts[draw.choice(["norm", "ln_f"])] = at(nn.LayerNorm(4), count + 1)
    parts[draw.choice(["fc", "head", "last"])] = at(nn.Linear(4, 2), count + 1)
    return Holder(**parts), allowed


def values(model, cfg=None, prefix=""):
    found = hydra_optim.plan(cfg or config("grouping=layer_decay"), model).to_dict()["tensors"]
    kept = {name: t for name, t in found.items() if name.startswith(prefix) and not t["frozen"]}
    return {name.removeprefix(prefix): (t["level"], t["lr"], t["weight_decay"]) for name, t in kept.items()}


def test_levels_are_those_it_was_made_with(seed):
    model, allowed = generate(random.Random(seed))
    found, names = values(model), {p: name for name, p in model.named_parameters()}
    for module, levels in allowed.items():
        assert {found[names[p]][0] for p in module.parameters()} <= set(levels)


def test_every_trainable_tensor_is_in_exactly_one_group(seed):
    draw = random.Random(seed)
    model, _ = generate(draw)
    params = list(model.parameters())
    model.alias = draw.choice(params)
    for p in draw.sample(params, 5):
        p.requires_grad_(False)
    groups = hydra_optim.build(config("grouping=layer_decay"), model, total_steps=5)[0].param_groups
    assert sorted(id(p) for g in groups for p in g["params"]) == sorted(id(p) for p in params if p.requires_grad)
    assert all(g["params"] for g in groups)
    assert len({g["name"] for g in groups}) == len({(g["lr"], g["weight_decay"]) for g in groups}) == len(groups)


def test_wrapping_and_renaming_change_nothing(seed):
    draw = random.Random(seed)
    model, _ = generate(draw)
    expected, name = (
        values(model),
        draw.choice(["backbone", "net", "classifier", "embedder", "x1", "decoder"]),
    )
    assert values(torch.compile(nn.DataParallel(model))) == expected
    assert values(Holder(**{name: model}), prefix=f"{name}.") == expected
    assert values(Holder(probe=nn.Linear(2, 2), **{name: model}), prefix=f"{name}.") == expected
    assert values(nn.Sequential(model, nn.Linear(2, 2)), prefix="0.") == expected


def test_freezing_and_frozen_additions_change_nothing_else(seed):
    draw = random.Random(seed)
    model, _ = generate(draw)
    expected, cfg = values(model), config("grouping=layer_decay")
    cfg["grouping"]["freeze"] = draw.sample(sorted(expected), len(expected) // 2)
    assert values(model, cfg) == {name: v for name, v in expected.items() if name not in cfg["grouping"]["freeze"]}
    teacher = draw.choice([copy.deepcopy(model), Holder(embed=nn.Embedding(2, 2), layers=blocks(9)), nn.Linear(2, 2)])
    assert values(Holder(teacher=teacher.requires_grad_(False), student=model), prefix="student.") == expected
    model.teacher = teacher
    assert values(model) == expected


def test_the_order_of_rules_does_not_matter(seed):
    draw = random.Random(seed)
    model, _ = generate(draw)
    names = [name for name, _ in model.named_parameters()]
    rules = [(f"rule{at}", {"match": draw.sample(names, 8), "lr_mult": draw.random()}) for at in range(5)]
    rules.append(("decay", {"ndim": 1, "weight_decay": 0.5}))
    plans = []
    for _ in range(2):
        cfg = config("grouping=layer_decay")
        cfg["grouping"]["rules"] = dict(draw.sample(rules, len(rules)))
        plans.append(hydra_optim.plan(cfg, model).to_dict())
    assert plans[0] == plans[1]
