"""mmengine's configs: literal values, and in `make zoo` mmengine's own builder on generated and published configs."""

import random
import sys

import pytest
import torch
from torch import nn

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.migration.command import main
from hydra_optim.migration.document import read_document
from hydra_optim.migration.importer import read_recipe
from tests.helpers import Holder, blocks
from tests.migration import openmmlab
from tests.migration.recipes import config_of

WARMUP = {"type": "LinearLR", "start_factor": 0.2, "by_epoch": False, "begin": 0, "end": 5}
COSINE = {"type": "CosineAnnealingLR", "eta_min": 0.01, "begin": 1}
needs_wheels = pytest.mark.skipif(not openmmlab.WHEELS.exists(), reason="make zoo fetches OpenMMLab's wheels")


def config(*schedulers, optimizer=None, loop=None, **wrapper):
    optimizer = optimizer or {"type": "AdamW", "lr": 1.0, "weight_decay": 0.5}
    return {
        "optim_wrapper": {"optimizer": optimizer, **wrapper},
        "param_scheduler": list(schedulers),
        "train_cfg": loop or {"by_epoch": True, "max_epochs": 5},
    }


def build(keys, model, **arguments):
    optimizer, scheduler = hydra_optim.build(
        config_of(read_recipe(keys, **arguments)), model, total_steps=50, steps_per_epoch=10
    )
    groups = {name: index for index, group in enumerate(optimizer.param_groups) for name in group["param_names"]}
    return lambda name, t=5: (scheduler.lrs_at(t)[groups[name]], scheduler.weight_decays_at(t)[groups[name]])


def test_the_longest_custom_key_wins_and_cancels_every_other_factor():
    custom = {"backbone": {"lr_mult": 0.1}, "backbone.norm": {"decay_mult": 0.5}, ".token": {"decay_mult": 0}}
    keys = config(paramwise_cfg={"custom_keys": custom, "norm_decay_mult": 0, "bias_lr_mult": 2})
    parts = {"norm": nn.LayerNorm(2), "bn": nn.BatchNorm1d(2), "fc": nn.Linear(2, 2)}
    model = Holder(
        backbone=Holder(**parts), bn=nn.BatchNorm1d(2), fc=nn.Linear(2, 2), token=nn.Parameter(torch.ones(1))
    )
    found = build(keys, model)
    names = "backbone.norm.bias", "backbone.bn.bias", "backbone.fc.bias", "bn.bias", "fc.bias", "token"
    assert list(map(found, names)) == [(1, 0.25), (0.1, 0.5), (0.1, 0.5), (1, 0), (2, 0.5), (1, 0)]


def test_a_warmup_is_relative_and_eta_min_is_absolute():
    keys = config(WARMUP, COSINE, paramwise_cfg={"custom_keys": {"backbone": {"lr_mult": 0.1}}})
    found = build(keys, Holder(backbone=nn.Linear(2, 2), fc=nn.Linear(2, 2)))
    lrs = [found("backbone.weight", t)[0] for t in (0, 4, 19, 39, 50)]
    assert lrs == pytest.approx([0.02, 0.1, 0.1, 0.055, 0.01])


def test_auto_scale_lr_scales_only_if_it_is_enabled():
    keys = config(accumulative_counts=2) | {"auto_scale_lr": {"base_batch_size": 16}}
    found = read_recipe(keys).settings()["optimizer"]
    assert (found.lr, found.base_batch_size) == (1, 32)
    assert read_recipe(keys, overrides=["auto_scale_lr.enable=True"], batch_size=128).optimizer.keys["lr"] == 4
    with pytest.raises(ConfigError, match="--batch-size"):
        read_recipe(keys, overrides=["auto_scale_lr.enable=True"])


def test_layer_decay_stops_on_a_model_with_other_names():
    keys = config(constructor="LearningRateDecayOptimWrapperConstructor", paramwise_cfg={"layer_decay_rate": 0.5})
    keys["model"] = {"backbone": {"type": "VisionTransformer", "arch": {"num_layers": 2}}}
    found = build(keys, Holder(backbone=Holder(patch_embed=nn.Linear(2, 2), layers=blocks(2)), head=nn.Linear(2, 2)))
    names = "backbone.patch_embed.bias", "backbone.layers.1.up.weight", "head.weight"
    assert list(map(found, names)) == [(0.125, 0.5), (0.5, 0.5), (1, 0.5)]
    with pytest.raises(ConfigError, match=r"grouping\.layers=.* matches no parameter"):
        build(keys, Holder(patch_embed=nn.Linear(2, 2), blocks=blocks(2)))


def test_the_clip_the_average_and_what_mmengine_ignores():
    keys = config(clip_grad={"type": "value", "clip_value": 3}, paramwise_cfg={"custom_keys": {"a": {"wd_mult": 0}}})
    recipe = read_recipe(keys | {"custom_hooks": [{"type": "EMAHook", "momentum": 0.25}], "base_lr": 7})
    assert (recipe.clip.option, recipe.clip.keys, recipe.optimizer.keys["ema_decay"]) == (
        "value",
        {"max_value": 3},
        0.75,
    )
    assert "ignores wd_mult in custom_keys" in recipe.notes[0] and not recipe.grouping.keys["rules"]


def test_a_python_config_is_read_by_mmengine_with_its_bases(tmp_path, monkeypatch, capsys):
    pytest.importorskip("mmengine")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base.py").write_text("\n".join(f"{key} = {value}" for key, value in config(WARMUP).items()))
    text = "_base_ = 'base.py'\ncustom_imports = dict(imports=['gone'])\noptim_wrapper = dict(optimizer=dict(lr=1 / 4))"
    (tmp_path / "mine.py").write_text(text, newline="\r\n")
    main(["mine.py", "--trust-code", "--set", "param_scheduler.0.end=9"])
    assert "adamw  lr=0.25 weight_decay=0.5" in (said := capsys.readouterr().out) and "warmup=9 " in said

    (tmp_path / "broken.py").write_text("lr = 1 / 0")
    with pytest.raises(ConfigError, match=r"mmengine can't read broken\.py: ZeroDivisionError"):
        read_recipe("broken.py", trust_code=True)
    monkeypatch.setitem(sys.modules, "mmengine.config", None)
    with pytest.raises(ConfigError, match="pip install mmengine-lite"):
        read_recipe("mine.py", trust_code=True)


def test_a_class_is_known_by_its_package_too():
    assert (
        read_recipe(config(optimizer={"type": torch.optim.AdamW, "lr": 1})).settings()["optimizer"].weight_decay == 0.01
    )
    with pytest.raises(ConfigError, match=r"mine\.AdamW"):
        read_recipe(config(optimizer={"type": "mine.AdamW", "lr": 1}))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (config(optimizer={"type": "LARS", "lr": 1}), "inside the momentum"),
        (config(optimizer={"type": "SGD", "lr": 1, "paramwise_cfg": {}}), "optimizer.paramwise_cfg"),
        (config(constructor="YOLOv5OptimizerConstructor"), "YOLOv5OptimizerConstructor"),
        (config(paramwise_cfg={"dwconv_decay_mult": 0}), "depthwise"),
        (config(clip_gard={"max_norm": 1}), "Did you mean clip_grad"),
        (config({"type": "CosineAnnealingMomentum"}), "only schedulers of the learning rate"),
        (config({"type": "OneCycleLR"}), "OneCycleLR"),
        (config(COSINE, COSINE), "second curve"),
        (config(COSINE | {"T_max": 2}), "rises again"),
        (config(COSINE | {"end": 3}), "a step short"),
        (config(COSINE | {"eta_mim": 0}), "eta_mim"),
        (config(WARMUP, COSINE | {"begin": 0}), "Begin the curve where the warm-up ends"),
        (config(COSINE, paramwise_cfg={"custom_keys": {"a": {"lr_mult": 0}}}), "learning rate of 0"),
        (config(COSINE, loop={"max_iters": 9}), "counts iterations"),
        (config(WARMUP | {"end": 1}), "no step to rise in"),
        (config() | {"custom_hooks": [{"type": "FreezeLayersHook"}]}, "custom_hooks.0.type"),
        (config() | {"default_hooks": {"param_scheduler": {"type": "YOLOv5ParamSchedulerHook"}}}, "YOLOv5Param"),
        (config() | {"_base_": "other.json"}, "isn't followed"),
        ({"optim_wrapper": config()["optim_wrapper"], "train_cfg": {"max_iters": 9}, "param_schedular": []}, "mean"),
        ({"optim_wrapper": {"generator": {}, "discriminator": {}}}, "several optimizers"),
        ({"optimizer": {"type": "SGD", "lr": 1}, "lr_config": {"policy": "step"}}, "mmcv 1.x"),
    ],
)
def test_a_refusal_names_the_cause(keys, message):
    with pytest.raises(ConfigError, match=message):
        read_recipe(keys)


@pytest.mark.zoo
@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize("done", [0, 23])
def test_compare_takes_mmengines_wrapper_and_schedulers(done):
    keys = config(WARMUP, COSINE | {"end": 5}, paramwise_cfg={"custom_keys": {"backbone": {"lr_mult": 0.1}}})
    model, mmengine = Holder(backbone=nn.Linear(2, 2), fc=nn.Linear(2, 2)), openmmlab.mmengine()
    wrapper = mmengine.optim.build_optim_wrapper(model, keys["optim_wrapper"])
    schedulers = [mmengine.PARAM_SCHEDULERS.build(each | {"optimizer": wrapper}) for each in keys["param_scheduler"]]
    for batch in range(1, done + 1):
        for scheduler in schedulers[: 1 if batch % 10 else 2]:
            scheduler.step()
    before = [group["lr"] for group in wrapper.param_groups]

    def compare(*overrides):
        new = config_of(read_recipe(keys, overrides=overrides))
        return hydra_optim.compare(new, model, wrapper, schedulers, total_steps=50, steps_per_epoch=10)

    assert compare().same and compare().update_count == 50 - done
    assert not compare("param_scheduler.1.eta_min=0.02").same
    assert [group["lr"] for group in wrapper.param_groups] == before


def generated(rng):
    """A config of parts that the published ones combine in few ways, or never."""
    by_epoch = rng.random() < 0.5
    length = 12 if by_epoch else 60

    def timing():
        return {"by_epoch": by_epoch, "convert_to_iter_based": by_epoch and rng.random() < 0.5}

    def factors(*names):
        return {name: rng.choice([0, 0.5, 1, 2]) for name in names if rng.random() < 0.5}

    warmup = rng.choice([{"type": "LinearLR", "start_factor": 0.1}, {"type": "LinearLR"}, {"type": "ConstantLR"}])
    floor = rng.choice([{}, {"eta_min": 0.01}])
    curve = rng.choice(
        [
            {"type": "MultiStepLR", "milestones": [4, 4, 7], "gamma": 0.5},
            {"type": "StepLR", "step_size": 4, "gamma": 0.8},
            {"type": "ExponentialLR", "gamma": 0.97},
            {"type": "CosineAnnealingLR", **floor},
            {"type": "CosineAnnealingLR", "T_max": 2 * length, "eta_min_ratio": 0.1},
            {"type": "PolyLR", "power": rng.choice([1, 0.9]), **floor},
            {"type": "LinearLR", "start_factor": 1, "end_factor": 0.25},
        ]
    )
    curve |= {**timing(), "begin": rng.choice([0, 3, 3, 5]), **rng.choice([{}, {}, {"end": length - 2}])}
    names = rng.sample(["backbone", "backbone.bn", "bn", ".bias", "put.fc", ".token", "ln", "fc"], rng.randrange(5))
    paramwise = factors("bias_lr_mult", "dcn_offset_lr_mult", "norm_decay_mult", "bias_decay_mult", "flat_decay_mult")
    paramwise["custom_keys"] = {name: factors("lr_mult", "decay_mult", "weight_decay") for name in names}
    schedulers = [{**warmup, **timing(), "end": 3}, curve][rng.random() < 0.3 :]
    loop = {"max_epochs" if by_epoch else "max_iters": length}
    return config(*schedulers, loop=loop, paramwise_cfg=paramwise) | {"model": {"dcn": {"type": "DCNv2"}}}


@pytest.mark.zoo
def test_a_generated_config_is_refused_or_equals_mmengines_own_builder():
    rng = random.Random(0)
    outcomes = [openmmlab.outcome(generated(rng)) for _ in range(300)]
    assert outcomes.count("equal") > 150


@pytest.mark.zoo
@needs_wheels
def test_a_sample_of_the_published_configs_equals_mmengines_own_builder():
    paths = openmmlab.published_configs()
    with_levels = [path for path in paths if "constructor=" in path.read_text(encoding="utf-8")]
    rng, outcomes = random.Random(0), []
    for path in [*rng.sample(paths, 80), *rng.sample(with_levels, 12)]:
        try:
            document = read_document(path, trust_code=True)
        except ConfigError:
            continue  # a few of them are broken, or inherit from a package that isn't installed
        if document.get("optim_wrapper"):
            outcomes.append(openmmlab.outcome(document))
    assert sum(outcome.startswith("equal") for outcome in outcomes) >= 0.9 * len(outcomes) > 50, outcomes
