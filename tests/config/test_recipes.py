import pytest
import timm
import torch
from torch import nn

import hydra_optim
from hydra_optim.config.reader import GROUPS
from tests import manual
from tests.commands import ROOT
from tests.helpers import Holder, Tiny, build, config, meta, settings, small_swin, small_vit, vit_tiny

FITTING = {
    "grit": small_vit,
    "swin": small_swin,
    "simmim_pretrain": small_swin,
    "simmim_pretrain_800ep": small_swin,
    "simmim_finetune": small_swin,
    "dfdc": lambda: Tiny(4, dropout=0),
    "paddlevideo": small_vit,
    "slowfast": lambda: Tiny(4, batch_norm=True, dropout=0),
    "vitdet": small_vit,
    "mae_finetune": small_vit,
}
SWAPS = {"optimizer": "lamb", "grouping": "none", "schedule": "wsd", "clip": "value", "penalty": "l1"}
ALL_SWAPS = [f"{group}={option}" for group, option in SWAPS.items()]


def test_every_recipe_is_tested():
    assert {path.stem for path in (ROOT / "conf/recipe").iterdir()} == {*FITTING, "none"}


@pytest.mark.filterwarnings("ignore:A penalty comes on top")
@pytest.mark.parametrize("recipe", FITTING)
@pytest.mark.parametrize("swaps", [False, True])
def test_a_recipe_trains_also_with_a_group_swapped(recipe, swaps):
    overrides = []
    if swaps:  # the preset is dropped whole, and the other groups stay. The recipes take the groups in turn.
        swapped = GROUPS[list(FITTING).index(recipe) % len(GROUPS)]
        overrides = [f"{swapped}={SWAPS[swapped]}"]
        expected = {**config(f"recipe={recipe}"), swapped: config(*ALL_SWAPS)[swapped]}
        assert config(f"recipe={recipe}", *overrides) == expected
    torch.manual_seed(0)
    model, x, y = FITTING[recipe](), torch.randn(8, 3, 8, 8), torch.arange(8) % 4
    optimizer, scheduler = build(model, f"recipe={recipe}", *overrides, total=12)
    losses = []
    for _ in range(12):
        losses.append(nn.functional.cross_entropy(model(x), y))
        losses[-1].backward()
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
    assert losses[-1] < losses[0]


# The batch, the run's updates, the weight decay, the clip, and the head's learning rate at some updates.
PUBLISHED = {
    "grit": (64, 180_000, 1e-4, ("value", 1), {0: 8e-8, 500: 4.00369539e-5, 1000: 7.99939078e-5, 90_000: 4e-5}),
    "swin": (1024, 375_300, 0.05, ("global_norm", 5), {0: 1e-6, 25_020: 1e-3, 200_160: 5.05e-4, 375_300: 1e-5}),
    "simmim_pretrain": (2048, 1000, 0.05, ("global_norm", 5), {0: 4e-6, 50: 4.02e-4, 500: 4.2e-4, 1000: 4e-5}),
    "simmim_pretrain_800ep": (2048, 8000, 0.05, ("global_norm", 5), {0: 2e-6, 50: 2.01e-4, 6999: 4e-4, 7000: 4e-5}),
    "simmim_finetune": (2048, 1000, 0.05, ("global_norm", 5), {0: 1e-6, 200: 5e-3, 600: 2.5005e-3, 1000: 1e-6}),
    "dfdc": (48, 100_000, 1e-4, ("global_norm", 1), {0: 0.01, 50_250: 0.01 * 0.5**0.9, 99_999: 8.47041127e-5}),
    "paddlevideo": (128, 500, 0, ("global_norm", 20), {199: 5 * 0.02, 200: 5 * 2e-3, 400: 5 * 2e-4}),
    "slowfast": (64, 19_600, 1e-4, ("none", None), {0: 0.01, 1700: 0.0513785691, 3400: 0.0927571382, 9800: 0.05}),
    "vitdet": (
        *(64, 184_375, 0.1, ("none", None)),
        {0: 1e-7, 125: 5.005e-5, 163_888: 1e-4, 163_889: 1e-5, 177_545: 1e-5, 177_546: 1e-6},
    ),
    "mae_finetune": (1024, 100, 0.05, ("none", None), {0: 0, 5: 2e-3, 100: 1e-6}),
}


@pytest.mark.parametrize("recipe", FITTING)
def test_a_recipe_has_its_projects_numbers(recipe):
    batch_size, total, weight_decay, clip, lrs = PUBLISHED[recipe]
    cfg, model = config(f"recipe={recipe}"), FITTING[recipe]()
    optimizer, scheduler = hydra_optim.build(cfg, model, total_steps=total, batch_size=batch_size)
    head = [name for name, _ in model.named_parameters()][-2]
    index = next(index for index, group in enumerate(optimizer.param_groups) if head in group["param_names"])
    assert {update: scheduler.lrs_at(update)[index] for update in lrs} == pytest.approx(lrs, rel=1e-8, abs=0)
    assert (cfg["optimizer"]["base_batch_size"], settings(optimizer)[head][1]) == (batch_size, weight_decay)
    limit = cfg["clip"].get("max_norm") or cfg["clip"].get("max_value")
    assert (cfg["clip"]["_target_"].rpartition(".")[2], limit) == clip


def at_peak(model, *overrides):
    optimizer, _ = build(model, *overrides)
    groups = optimizer.param_groups
    return {name: (group["initial_lr"], group["weight_decay"]) for group in groups for name in group["param_names"]}


def test_vitdet_decays_biases_but_not_norms_or_the_position_embedding():
    found = at_peak(vit_tiny(), "recipe=vitdet")
    assert found["pos_embed"] == (pytest.approx(1e-4 * 0.7**13), 0)
    assert found["blocks.11.norm1.bias"] == (pytest.approx(7e-5), 0)
    assert found["blocks.11.attn.qkv.bias"] == (pytest.approx(7e-5), 0.1)


def test_grit_decays_every_parameter():
    assert {decay for _, decay in at_peak(vit_tiny(), "recipe=grit").values()} == {1e-4}


def test_mae_finetune_decays_the_stem_by_13_levels():
    assert at_peak(vit_tiny(), "recipe=mae_finetune")["cls_token"] == (pytest.approx(2e-3 * 0.65**13), 0)


def test_simmim_finetune_starts_and_ends_every_layer_at_one_learning_rate():
    optimizer, scheduler = build(small_swin(), "recipe=simmim_finetune")
    assert scheduler.lrs_at(0) + scheduler.lrs_at(100) == pytest.approx([1e-6] * 2 * len(optimizer.param_groups))


def test_paddlevideo_has_a_faster_head_and_no_l2_on_batch_norm_or_the_heads_bias():
    model = Tiny(4, batch_norm=True)
    optimizer, _ = build(model, "recipe=paddlevideo")
    for parameter in model.parameters():
        nn.init.constant_(parameter, 1000)
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    moved = {name: 1000 - parameter.flatten()[0].item() for name, parameter in model.named_parameters()}
    expected = {"encoder.0.weight": 2e-3, "encoder.0.bias": 2e-3, "fc.weight": 1e-2}  # lr * 1e-4 * 1000
    assert moved == pytest.approx(dict.fromkeys(moved, 0) | expected, abs=1e-4)
    assert settings(optimizer)["fc.bias"] == (pytest.approx(0.2), 0)


def test_the_corrected_recipes_still_fit_any_model_and_a_lower_learning_rate():
    build(nn.Linear(4, 2, bias=False), "recipe=paddlevideo")
    optimizer, _ = build(nn.Linear(4, 2), "recipe=slowfast", "optimizer.lr=1e-3")
    assert settings(optimizer)["weight"] == (pytest.approx(1e-4), 1e-4)


def test_dfdc_takes_a_classifier_learning_rate_from_the_command_line():
    found = at_peak(Tiny(4), "recipe=dfdc", "grouping.head_lr=0.5")
    assert (found["encoder.0.bias"], found["fc.weight"]) == ((0.01, 1e-4), (0.5, 1e-4))


def test_slowfast_has_up_to_six_groups():
    head = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4))
    model = Holder(backbone=meta(timm.create_model, "resnet18"), head=head)
    assert {lr for lr, _ in at_peak(model, "recipe=slowfast").values()} == {0.1}
    overrides = "grouping.backbone_lr_mult=0.1", "grouping.exempt_1d=true", "grouping.bn_weight_decay=0.3"
    found = at_peak(model, "recipe=slowfast", *overrides)
    assert {(round(lr, 9), decay) for lr, decay in found.values()} == {
        (lr, decay) for lr in (0.1, 0.01) for decay in (0, 1e-4, 0.3)
    }


def test_the_manuals_batch_scaling():
    scheduler = manual.run("recipes.md", "scaling")["scheduler"]
    assert [scheduler.lrs_at(update)[0] for update in (0, 200, 3000)] == pytest.approx([2.5e-7, 2.5e-4, 2.5e-6])
