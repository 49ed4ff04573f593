import pytest
import timm
import torch
from torch import nn

from hydra_optim.config.nodes import GROUPS
from tests.commands import ROOT
from tests.helpers import Holder, Tiny, build, config, meta, settings, small_swin, small_vit, vit_tiny

FITTING = {
    "grit": small_vit,
    "swin": small_swin,
    "simmim_pretrain": small_swin,
    "simmim_finetune": small_swin,
    "dfdc": lambda: Tiny(4, dropout=0),
    "paddlevideo": small_vit,
    "slowfast": lambda: Tiny(4, batch_norm=True, dropout=0),
    "vitdet": small_vit,
    "mae_finetune": small_vit,
}
SWAPS = {"optimizer": "lamb", "grouping": "none", "schedule": "wsd", "clip": "value", "penalty": "none"}


def test_every_recipe_is_tested():
    assert {path.stem for path in (ROOT / "conf/recipe").iterdir()} == {*FITTING, "none"}


@pytest.mark.filterwarnings("ignore:A penalty comes on top")
@pytest.mark.parametrize("swapped", [None, *GROUPS])
@pytest.mark.parametrize("recipe", FITTING)
def test_a_recipe_trains_also_with_a_group_swapped(recipe, swapped):
    overrides = [f"{swapped}={SWAPS[swapped]}"] if swapped else []
    if swapped:  # the preset is dropped whole, and the other groups stay
        assert config(f"recipe={recipe}", *overrides) == {
            **config(f"recipe={recipe}"),
            swapped: config(*overrides)[swapped],
        }
    torch.manual_seed(0)
    model, x, y = FITTING[recipe](), torch.randn(8, 3, 8, 8), torch.arange(8) % 4
    optimizer, scheduler = build(model, f"recipe={recipe}", *overrides, total=12)
    losses = []
    for _ in range(12):
        losses.append(nn.functional.cross_entropy(model(x), y))
        losses[-1].backward()
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
    assert losses[-1] < losses[0]


def at_peak(model, *overrides):
    return settings(build(model, *overrides, "schedule=constant")[0])


def test_vitdet_decays_biases_but_not_norms_or_the_position_embedding():
    found = at_peak(vit_tiny(), "recipe=vitdet")
    assert found["pos_embed"] == (pytest.approx(1e-4 * 0.7**13), 0)
    assert found["blocks.11.norm1.bias"] == (pytest.approx(7e-5), 0)
    assert found["blocks.11.attn.qkv.bias"] == (pytest.approx(7e-5), 0.1)


def test_grit_decays_every_tensor():
    assert {decay for _, decay in at_peak(vit_tiny(), "recipe=grit").values()} == {0.05}


def test_mae_finetune_rises_from_zero_and_ends_at_its_floor():
    optimizer, scheduler = build(vit_tiny(), "recipe=mae_finetune")
    assert [2e-3 * scheduler.factor(t) for t in (0, 5, 100)] == pytest.approx([0, 2e-3, 1e-6])
    assert optimizer.param_groups[-1]["initial_lr"] == pytest.approx(2e-3 * 0.65**13)


def test_dfdc_takes_a_classifier_rate_from_the_command_line():
    found = at_peak(Tiny(4), "recipe=dfdc", "grouping.head_lr=0.5")
    assert (found["encoder.0.bias"], found["fc.weight"]) == ((0.01, 1e-4), (0.5, 1e-4))


def test_slowfast_has_up_to_six_groups():
    head = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4))
    model = Holder(backbone=meta(timm.create_model, "resnet18"), head=head)
    found = at_peak(model, "recipe=slowfast", "grouping.exempt_1d=true", "grouping.bn_weight_decay=0.3")
    assert {(round(lr, 9), decay) for lr, decay in found.values()} == {
        (lr, decay) for lr in (0.1, 0.01) for decay in (0, 1e-4, 0.3)
    }
