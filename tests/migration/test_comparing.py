"""`compare`, against torch's and timm's own optimizers and schedulers."""

import copy
import math
import random

import pytest
import timm.optim
import timm.scheduler
import torch
from torch import nn
from torch.optim import lr_scheduler as torch_schedulers

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.migration.recipe import target_of
from tests.helpers import EXACT, Tiny, advance, config, give_gradients, options, small_vit

DEFAULTS = {"optimizer": "adamw", "grouping": "none", "schedule": "constant", "clip": "none", "penalty": "none"}


def plain_config(**nodes):
    """Each argument is an option's name, or (name, keys). This saves composing."""
    pairs = {group: (node, {}) if isinstance(node, str) else node for group, node in (DEFAULTS | nodes).items()}
    return {group: {"_target_": target_of(group, option), **keys} for group, (option, keys) in pairs.items()}


def adamw(model, **keys):
    return torch.optim.AdamW(model.parameters(), **{"lr": 1e-3, "weight_decay": 0.05, **keys})


def compare(model, old, scheduler=None, old_interval=None, total=40, **nodes):
    lengths = {"total_steps": total, "steps_per_epoch": 5}
    return hydra_optim.compare(plain_config(**nodes), model, old, scheduler, **lengths, old_interval=old_interval)


def rows(result):
    return [(row.setting, row.old, row.new, len(row.parameters)) for row in result.differences]


def warm_then_cosine(old):
    parts = [torch_schedulers.LinearLR(old, 0.01, total_iters=10), torch_schedulers.CosineAnnealingLR(old, 30)]
    return torch_schedulers.SequentialLR(old, parts, [10])


def chained(old):
    parts = [torch_schedulers.ConstantLR(old, 0.01, total_iters=10), torch_schedulers.MultiStepLR(old, [20])]
    return torch_schedulers.ChainedScheduler(parts)


SCHEDULERS = {
    "sequential": (warm_then_cosine, ("cosine", {"warmup": 10})),
    "chained": (chained, ("multistep", {"milestones": [20], "warmup": 10, "warmup_shape": "constant"})),
    "step": (lambda old: torch_schedulers.StepLR(old, 7, 0.5), ("step", {"every": 7, "gamma": 0.5})),
    "exponential": (lambda old: torch_schedulers.ExponentialLR(old, 0.9), ("exponential", {"every": 1})),
    "lambda": (lambda old: torch_schedulers.LambdaLR(old, lambda step: 1 - step / 40), "linear"),
    "restarts": (
        lambda old: torch_schedulers.CosineAnnealingWarmRestarts(old, 6, 2),
        ("cosine_restarts", {"period": 6, "period_mult": 2}),
    ),
    "one_cycle": (lambda old: torch_schedulers.OneCycleLR(old, 1e-3, 40), ("one_cycle", {"cycle_momentum": True})),
}


@pytest.mark.parametrize("taken", [0, 23])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_torch_scheduler_is_compared_over_the_whole_run_and_left_as_it_was(name, taken):
    make, schedule = SCHEDULERS[name]
    model = nn.Linear(2, 2)
    old = adamw(model)
    scheduler = make(old)
    advance(model, old, scheduler, range(taken))
    before = copy.deepcopy((old.state_dict(), scheduler.state_dict()))
    result = compare(model, old, scheduler, schedule=schedule)
    assert result.same and result and "over 40 updates" in str(result), result
    assert (old.state_dict()["param_groups"], scheduler.state_dict()) == (before[0]["param_groups"], before[1])
    torch.testing.assert_close(old.state_dict()["state"], before[0]["state"], **EXACT)


def test_a_difference_at_any_one_update_is_found():
    model = nn.Linear(2, 2)
    for update in (0, 4999, random.Random(0).randrange(5000)):
        old = adamw(model)
        scheduler = torch_schedulers.LambdaLR(old, lambda step, update=update: 1 - 1e-5 * (step == update))
        (difference,) = compare(model, old, scheduler, total=5000).differences
        assert (difference.setting, difference.update) == ("schedule", update)


def test_a_scheduler_that_cant_be_replayed_is_compared_from_where_it_is():
    model = nn.Linear(2, 2)
    old = adamw(model)
    scheduler = torch_schedulers.StepLR(old, 100)
    advance(model, old, scheduler, range(3))
    old.param_groups[0]["lr"] = 5e-4
    result = compare(model, old, scheduler)
    assert not result and "from update 3" in str(result)


def test_timms_cosine_differs_from_ours_and_the_suggested_overrides_make_them_equal():
    model = small_vit()
    old = timm.optim.create_optimizer_v2(model, "adamw", lr=2e-3, weight_decay=0.1, betas=(0.9, 0.95))
    scheduler, _ = timm.scheduler.create_scheduler_v2(old, num_epochs=8, warmup_epochs=2, warmup_lr=1e-5, min_lr=1e-6)
    lengths = {"total_steps": 40, "steps_per_epoch": 5}
    result = hydra_optim.compare(config(), model, old, scheduler, **lengths)
    assert {row.setting for row in result.differences} == {"betas", "learning rate", "schedule", "weight decay"}
    assert {"optimizer.lr=0.002", "schedule.warmup=2ep", "schedule.warmup_mode=jump"} < set(result.overrides)
    assert hydra_optim.compare(config(*result.overrides), model, old, scheduler, **lengths).same
    assert [group["lr"] for group in old.param_groups] == [1e-5, 1e-5]


def test_a_floor_that_all_groups_share_is_suggested():
    model = Tiny(4)
    groups = [{"params": model.encoder.parameters(), "lr": 1e-4}, {"params": model.fc.parameters()}]
    old = torch.optim.AdamW(groups, weight_decay=0)
    scheduler = torch_schedulers.CosineAnnealingLR(old, 20, eta_min=1e-5)
    cfg = config("grouping=backbone_head", "optimizer.weight_decay=0")
    overrides = hydra_optim.compare(cfg, model, old, scheduler, total_steps=20).overrides
    assert sorted(overrides) == ["schedule.min_lr=1e-05", "schedule.shared_limits=true"]


def test_equal_differences_are_merged_and_layer_decay_gets_one_row():
    model = small_vit()
    scales = {"head": 1, "norm": 1, "blocks.1": 0.5, "blocks.0": 0.25, "": 0.125}
    groups = [
        {"params": [parameter], "lr": 1e-3 * next(scale for start, scale in scales.items() if name.startswith(start))}
        for name, parameter in model.named_parameters()
    ]
    old = torch.optim.AdamW(groups, weight_decay=0.05)
    result = compare(model, old, grouping=("vit_layer_decay", {"exempt_1d": False, "exempt_hinted": False}))
    assert [row[3] for row in rows(result)] == [4, 12, 12] and result.overrides == ["grouping.layer_decay=0.5"]
    result = compare(model, old, optimizer=("adamw", {"lr": 0.5}))
    assert len(result.differences) == 4 and str(result).count("\nlearning rate") == 1
    assert "0.000125 to 0.001" in str(result)


def test_suggestions_that_swap_an_option_and_set_its_keys_work_together():
    model = Tiny(4)
    old = torch.optim.SGD([{"params": model.encoder.parameters(), "lr": 0.01}, {"params": model.fc.parameters()}], 0.5)
    overrides = ["schedule=constant"]
    overrides += hydra_optim.compare(config(*overrides), model, old).overrides
    assert {"optimizer=sgd", "optimizer.momentum=0", "grouping.backbone_lr_mult=0.02"} < set(overrides)
    assert hydra_optim.compare(config(*overrides), model, old).same


@pytest.mark.parametrize(
    ("make", "optimizer", "expected", "overrides"),
    [
        (lambda p: torch.optim.Adam(p, weight_decay=0.05), "adamw", ("algorithm", "adam", "adamw"), None),
        (lambda p: torch.optim.SGD(p, 0.1, 0.9, nesterov=True), "sgd", ("nesterov", True, False), ["nesterov=true"]),
        (lambda p: torch.optim.Adam(p, eps=1e-6), "adam", ("eps", 1e-6, 1e-8), ["eps=1e-06"]),
        (lambda p: torch.optim.Adam(p, maximize=True), "adam", ("maximize", True, False), []),
        (lambda p: timm.optim.Lamb(p, trust_clip=True), "lamb", ("trust_clip", True, "not set"), []),
        (lambda p: timm.optim.Adafactor(p, 0.01), "adafactor", ("algorithm", "timm's Adafactor", "adafactor"), []),
    ],
)
def test_algorithms_and_their_options(make, optimizer, expected, overrides):
    model = nn.Linear(2, 2)
    result = compare(model, make(model.parameters()), optimizer=optimizer)
    assert rows(result) == [(*expected, 2)]
    if overrides is None:
        assert result.overrides == ["optimizer=adam", "optimizer.weight_decay=0.05"]
    else:
        assert result.overrides == [f"optimizer.{word}" for word in overrides]


@pytest.mark.parametrize("option", options("optimizer"))
def test_each_of_our_optimizers_goes_by_the_name_of_its_option(option):
    model = nn.Linear(2, 2)
    old, _ = hydra_optim.build(plain_config(optimizer=option), model)
    (row, *_) = compare(model, old, optimizer="rmsprop" if option != "rmsprop" else "sgd").differences
    assert row.old == {"fused_adam": "adamw", "timm": "adamw"}.get(option, option.removeprefix("fused_"))


def test_a_subclass_is_its_base_algorithm_with_a_note():
    model = nn.Linear(2, 2)
    old = type("ClippingAdamW", (torch.optim.AdamW,), {})(model.parameters(), torch.tensor(1e-3), weight_decay=0.05)
    result = compare(model, old, clip="value")
    assert result.same and "ClippingAdamW is taken as AdamW" in str(result) and "clip=value" in str(result)


def test_missing_and_frozen_parameters():
    model = Tiny(4)
    result = compare(model, adamw(model.fc))
    assert rows(result) == [("trains", "missing from the optimizer", "yes", 4)]
    assert result.overrides == ["grouping.freeze=[encoder]"]
    result = compare(model, adamw(model), grouping=("none", {"freeze": "fc"}))
    assert rows(result) == [("trains", "yes", "frozen", 2)] and result.overrides == ["grouping.freeze=null"]
    assert rows(compare(model.fc, adamw(model))) == [("trains", "yes", "missing from the model", 4)]
    old = adamw(model)
    model.encoder.requires_grad_(False)
    assert compare(model, old).same


def test_the_model_is_left_as_it_was():
    model = Tiny(4, batch_norm=True)
    give_gradients(model, 0)
    keys = {"freeze": "encoder.0", "freeze_norm_stats": True, "rules": {"late": {"match": "encoder.1", "start": 9}}}
    before = copy.deepcopy(model.state_dict())
    result = compare(model, adamw(model), grouping=("none", keys))
    assert rows(result) == [("trains", "yes", "frozen", 2), ("schedule", 1e-3, 0, 2)]
    assert all(parameter.requires_grad and parameter.grad is not None for parameter in model.parameters())
    assert all(part.training and not part._forward_hooks and not part._forward_pre_hooks for part in model.modules())
    torch.testing.assert_close(model.state_dict(), before, **EXACT)


def test_a_scheduler_that_the_loop_steps_once_an_epoch():
    model = nn.Linear(2, 2)
    old = adamw(model)
    scheduler, schedule = torch_schedulers.CosineAnnealingLR(old, 8), ("cosine", {"interval": "epoch"})
    assert "old_interval='epoch'" in str(compare(model, old, scheduler, schedule=schedule))
    assert compare(model, old, scheduler, "epoch", schedule=schedule).same


def test_a_function_may_move_the_weight_decay_too():
    def adjust(optimizer, update):
        optimizer.param_groups[0]["weight_decay"] = 0.4 - 0.35 * (1 + math.cos(math.pi * update / 40)) / 2

    model = nn.Linear(2, 2)
    old = adamw(model)
    assert compare(model, old, adjust, schedule=("constant", {"final_weight_decay": 0.4})).same
    assert "weight decay, most at update 39" in str(compare(model, old, adjust))


def test_plateau_is_compared_by_its_settings():
    model = nn.Linear(2, 2)
    old = adamw(model)
    scheduler = torch_schedulers.ReduceLROnPlateau(old, patience=3)
    assert compare(model, old, scheduler, schedule="plateau").overrides == ["schedule.patience=3"]
    assert rows(compare(model, old, scheduler)) == [("follows a metric", True, False, 2)]


def test_two_of_our_own_configs_with_batch_scaling():
    model = small_vit()
    scaled = ("lamb", {"lr": 1e-3, "base_batch_size": 8, "batch_scaling": "linear"})
    cfg = plain_config(optimizer=scaled, grouping="layer_decay", schedule="cosine")
    old, scheduler = hydra_optim.build(cfg, model, total_steps=9, batch_size=16)
    assert hydra_optim.compare(cfg, model, old, scheduler, total_steps=9, batch_size=16).same
    result = hydra_optim.compare(cfg, model, old, scheduler, total_steps=9, batch_size=32)
    assert result.overrides == ["optimizer.lr=0.0005"]


def test_bad_arguments():
    model = nn.Linear(2, 2)
    old = adamw(model)
    per_epoch, _ = timm.scheduler.create_scheduler_v2(old)
    for arguments, keys, message in [
        ((copy.deepcopy(model), old), {}, "none of this model's parameters"),
        ((model, old.state_dict()), {}, "must be a torch optimizer"),
        ((model, adamw(model), per_epoch), {"total_steps": 9}, "another optimizer"),
        ((model, old, per_epoch), {}, "total_steps"),
        ((model, old, per_epoch), {"total_steps": 9}, "steps_per_epoch"),
        ((model, old, {}), {"total_steps": 9}, "Pass a torch, timm or mmengine scheduler"),
        ((model, old), {"old_interval": "batch"}, "old_interval"),
        ((model, old, torch_schedulers.OneCycleLR(old, 1, 5)), {"total_steps": 9}, "fails at update"),
    ]:
        with pytest.raises(ConfigError, match=message):
            hydra_optim.compare(plain_config(), *arguments, **keys)


def test_a_plateaus_floor_is_compared_for_each_group():
    model = Tiny(4)
    groups = [{"params": model.fc.parameters()}, {"params": model.encoder.parameters(), "lr": 1e-4}]
    old = torch.optim.AdamW(groups, lr=1e-3, weight_decay=0.05)
    scheduler = torch_schedulers.ReduceLROnPlateau(old, min_lr=1e-5)
    grouping = "backbone_head", {"exempt_1d": False}
    result = compare(model, old, scheduler, grouping=grouping, schedule=("plateau", {"min_lr": 1e-5}))
    assert rows(result) == [("schedule.min_lr", 1e-5, pytest.approx(1e-6), 4)]
    assert result.overrides == ["schedule.shared_limits=true"]


@pytest.mark.parametrize(
    "nodes",
    [
        {"grouping": ("none", {"rules": {"early": {"match": "bias", "stop": 100}}})},
        {"schedule": ("constant", {"warmup": 100, "warmup_factor": 1})},
    ],
)
def test_a_config_that_changes_later_needs_the_runs_length(nodes):
    model = nn.Linear(2, 2)
    with pytest.raises(ConfigError, match="Pass total_steps"):
        hydra_optim.compare(plain_config(**nodes), model, adamw(model))
