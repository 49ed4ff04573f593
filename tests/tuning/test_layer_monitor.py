import copy
import json

import pytest
import torch
from torch import nn

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.tuning.layer_monitor import LayerMonitor
from tests.helpers import EXACT, advance, assert_same_weights, blocks, build, config, give_gradients, small_vit

pytestmark = pytest.mark.quick

VIT = ("grouping=vit_layer_decay", "schedule=constant")
LEVELS = {
    "stem": ("cls_token", "pos_embed", "patch_embed"),
    "level_1": ("blocks.0",),
    "level_2": ("blocks.1",),
    "head": ("norm", "head"),
}


def watch(optimizer, **keys):
    rows = []
    return rows, LayerMonitor(optimizer, rows.append, **{"every": 1, **keys})


def column(row, name):
    return [layer[name] for layer in row["layers"]]


def by_level(tensors):
    """The norm of each level's tensors."""
    return torch.stack(
        [
            torch.cat([t.detach().double().flatten() for name, t in tensors.items() if name.startswith(starts)]).norm()
            for starts in LEVELS.values()
        ]
    )


@pytest.mark.parametrize(
    ("overrides", "planned", "closure"),
    [
        (("clip=global_norm", "clip.max_norm=0.01", "grouping.layer_decay=1.0"), True, False),
        (("optimizer=lion", "clip=value"), False, True),
        (("optimizer=sgd", "clip=norm"), True, "by name"),
    ],
)
def test_it_measures_each_level_before_clipping(overrides, planned, closure):
    model = small_vit()
    optimizer, _ = build(model, *VIT, *overrides)
    rows, _ = watch(optimizer, plan=hydra_optim.plan(config(*VIT, *overrides), model) if planned else None)
    before, twin = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    give_gradients(twin, 0)
    if closure == "by name":
        optimizer.step(closure=lambda: give_gradients(model, 0))
    elif closure:
        assert optimizer.step(lambda: give_gradients(model, 0) or 7) == 7
    else:
        give_gradients(model, 0)
        optimizer.step()

    (row,) = json.loads(json.dumps(rows, allow_nan=False))
    updates = by_level({name: weight - before[name] for name, weight in model.state_dict().items()})
    gradients = by_level({name: parameter.grad for name, parameter in twin.named_parameters()})
    assert row["update"] == 1 and column(row, "name") == list(LEVELS)
    assert column(row, "level") == ([0, 1, 2, 3] if planned else [None] * 4)
    assert column(row, "weight_norm") == pytest.approx(by_level(before).tolist(), rel=1e-4)
    assert column(row, "update_ratio") == pytest.approx((updates / by_level(before)).tolist(), rel=1e-4)
    assert column(row, "grad_norm") == pytest.approx(gradients.tolist(), rel=1e-4)


@pytest.mark.parametrize("shape", [(512, 512), (4096, 64), (64, 32, 3, 3), (5000,)])
def test_a_large_parameter_is_sampled_evenly(shape):
    """Its columns differ in size, so a stride that kept to some of them would be far off."""
    torch.manual_seed(0)
    weight = nn.Parameter(torch.randn(shape) * torch.linspace(0.1, 2, shape[-1]))
    weight.grad = torch.randn(shape) * torch.linspace(2, 0.1, shape[-1])
    expected = 0.1 * weight.grad.norm().item() / weight.norm().item()
    optimizer = torch.optim.SGD([weight], lr=0.1)
    rows, _ = watch(optimizer)
    optimizer.step()
    assert column(rows[0], "update_ratio") == pytest.approx([expected], rel=0.05)
    assert column(rows[0], "grad_norm") == pytest.approx([weight.grad.norm().item()], rel=1e-4)


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("kind", ["ours", "torch", "torch's fused"])
def test_under_a_scaler_gradients_are_unscaled_and_a_skipped_update_has_no_row(kind, unscale):
    model, scaler = nn.Linear(4, 1, bias=False), torch.amp.GradScaler("cpu")
    optimizer = build(model)[0] if kind == "ours" else torch.optim.Adam(model.parameters(), fused=kind != "torch")
    rows, _ = watch(optimizer)
    for value in (1.0, torch.inf, 3.0):
        optimizer.zero_grad()
        scaler.scale(model(torch.full((4,), value))).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert [column(row, "grad_norm") for row in rows] == [[2.0], [6.0]]


def test_half_precision_reads_the_master_weights():
    model = nn.Linear(16, 16, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    optimizer, _ = build(model, "schedule=constant", "optimizer.lr=1e-4", "optimizer.weight_decay=0")
    rows, _ = watch(optimizer)
    for _ in range(2):
        model.weight.grad = torch.ones_like(model.weight)
        optimizer.step()
    assert (model.weight == 1).all()
    assert [column(row, "update_ratio")[0] for row in rows] == pytest.approx([1e-4] * 2, rel=1e-2)


def test_idle_sparse_zero_and_added_parameters():
    idle, zero, embedding = nn.Parameter(torch.ones(4)), nn.Parameter(torch.zeros(1)), nn.Embedding(5, 4, sparse=True)
    optimizer = torch.optim.SGD([{"params": [idle]}, {"params": [zero]}], lr=0.1)
    rows, _ = watch(optimizer)
    optimizer.step()
    optimizer.add_param_group({"params": embedding.parameters()})
    (embedding(torch.tensor([1, 1])).sum() + zero).backward()
    optimizer.step()
    assert column(rows[0], "grad_norm") == [None, None] and column(rows[1], "grad_norm") == [None, 1, 4]
    assert column(rows[1], "update_ratio")[:2] == [0, None]
    assert column(rows[1], "name") == ["group_0", "group_1", "group_2"]


def test_it_changes_nothing_and_a_resumed_run_records_the_same_rows():
    models = [small_vit() for _ in range(3)]
    unwatched, whole, resumed = (build(model, *VIT, "clip=global_norm") for model in models)
    random_state = torch.get_rng_state()
    advance(models[0], *unwatched, range(6))
    rows, _ = watch(whole[0], every=2)
    advance(models[1], *whole, range(6))
    assert_same_weights(models[0], models[1], **EXACT)
    assert torch.equal(random_state, torch.get_rng_state())

    early, first = watch(resumed[0], every=2)
    advance(models[2], *resumed, range(3))
    first.remove()
    late, second = watch(resumed[0], every=2)
    second.load_state_dict(first.state_dict())
    advance(models[2], *resumed, range(3, 6))
    assert early + late == rows and [row["update"] for row in rows] == [2, 4, 6]


def test_by_default_it_measures_ever_more_rarely():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    rows, _ = watch(optimizer, every=None)
    for _ in range(2000):
        optimizer.step()
    assert [row["update"] for row in rows] == [20, 40, 60, 80, *range(100, 1000, 50), 1000, 1500, 2000]


def test_bad_arguments():
    model = small_vit()
    optimizer, _ = build(model)
    with pytest.raises(ConfigError, match="every=0 must be a whole number"):
        watch(optimizer, every=0)
    with pytest.raises(ConfigError, match="needs a torch optimizer"):
        watch(model)
    with pytest.raises(ConfigError, match="on_row must be a function"):
        LayerMonitor(optimizer, [])
    with pytest.raises(ConfigError, match="plan must come from"):
        watch(optimizer, plan={})
    with pytest.raises(ConfigError, match="none of the optimizer's parameters"):
        watch(optimizer, plan=hydra_optim.plan(config(), nn.Linear(2, 2)))


@pytest.mark.parametrize("grouping", ["no_decay", "backbone_head"])
def test_blocks_show_also_where_the_grouping_has_no_levels(grouping):
    model, overrides = nn.Sequential(nn.Embedding(4, 4), *blocks(2), nn.Linear(4, 4)), [f"grouping={grouping}"]
    overrides += ["grouping.backbone='0'"] if grouping == "backbone_head" else []
    optimizer, _ = build(model, *overrides)
    rows, _ = watch(optimizer, plan=hydra_optim.plan(config(*overrides), model))
    give_gradients(model, 0)
    expected = [torch.cat([p.grad.flatten() for p in part.parameters()]).norm().item() for part in model]
    optimizer.step()
    assert column(rows[0], "name") == list(LEVELS)
    assert column(rows[0], "grad_norm") == pytest.approx(expected, rel=1e-4)
