"""Each format's reader, on small files of our own, against literal values and timm's own code."""

import argparse
import json

import pytest
import timm.optim
import timm.scheduler
import torch
import yaml
from torch import nn

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.migration.importer import read_recipe
from tests.helpers import Holder, Tiny, small_swin, small_vit
from tests.migration.recipes import config_of

pytestmark = pytest.mark.quick


class Imported:
    """A file's recipe, built on a model."""

    def __init__(self, recipe, model, per_epoch):
        self.recipe, self.notes = recipe, " ".join(recipe.notes)
        self.choices = {group: (choice.option, choice.keys) for group, choice in recipe.choices().items()}
        self.config = config_of(recipe)
        self.total = recipe.updates or int(recipe.epochs * per_epoch)
        self.optimizer, self.scheduler = hydra_optim.build(
            self.config, model, total_steps=self.total, steps_per_epoch=per_epoch
        )

    def group(self, name):
        return next(group for group in self.optimizer.param_groups if name in group["param_names"])

    def settings(self, name):
        return pytest.approx(self.group(name)["initial_lr"]), self.group(name)["weight_decay"]

    def lrs(self, *updates, of=None):
        names = [group["param_names"] for group in self.optimizer.param_groups]
        index = next(index for index, held in enumerate(names) if of is None or of in held)
        return pytest.approx([self.scheduler.lrs_at(update)[index] for update in updates], rel=1e-6, abs=1e-18)


@pytest.fixture
def imported(tmp_path):
    def read(text, format=None, model=None, per_epoch=10, assume_defaults=True, **arguments):
        path = tmp_path / ("old.yaml" if isinstance(text, str) else "old.json")
        path.write_text(text if isinstance(text, str) else json.dumps(text))
        recipe = read_recipe(path, format, assume_defaults=assume_defaults, **arguments)
        return Imported(recipe, model or Tiny(4, batch_norm=True), per_epoch)

    return read


# Swin


def test_a_swin_file_without_train_takes_the_defaults_scaled_to_the_batch(imported):
    found = imported("MODEL: {TYPE: swin}", batch_size=1024)
    assert found.total == 3000
    assert found.lrs(0, 100, 200, 1600, 3000) == [1e-6, 5.005e-4, 1e-3, 5.05e-4, 1e-5]
    assert found.choices["optimizer"] == ("adamw", {"lr": 1e-3, "weight_decay": 0.05, "base_batch_size": 1024})
    assert found.choices["clip"] == ("global_norm", {"max_norm": 5.0})
    assert found.settings("fc.bias") == (1e-3, 0)
    assert "lag" in found.notes


@pytest.mark.parametrize(
    ("scheduler", "lrs"),
    [
        ("{WARMUP_PREFIX: false}", [0.55, 0.914057647, 0.55]),
        ("{NAME: linear}", [0.55, 1, 0.62875]),
        ("{NAME: step, DECAY_EPOCHS: 4, DECAY_RATE: 0.5}", [0.55, 1, 0.5]),
        ("{NAME: multistep, MULTISTEPS: [2, 5], GAMMA: 0.5}", [0.55, 0.5, 0.25]),
    ],
)
def test_swins_schedules(imported, scheduler, lrs):
    keys = "EPOCHS: 10, WARMUP_EPOCHS: 2, BASE_LR: 1, WARMUP_LR: 1e-1, MIN_LR: 1e-1"
    assert imported(f"TRAIN: {{{keys}, LR_SCHEDULER: {scheduler}}}", batch_size=512).lrs(10, 20, 50) == lrs


def test_simmim_starts_and_ends_every_layer_at_one_learning_rate(imported):
    text = "TRAIN: {EPOCHS: 10, WARMUP_EPOCHS: 2, BASE_LR: 0.1, WARMUP_LR: 1e-4, MIN_LR: 2e-4, LAYER_DECAY: 0.5}"
    with pytest.raises(ConfigError, match=r"read only by main_simmim_ft\.py"):
        imported(text, batch_size=512)
    model = small_swin()
    model.absolute_pos_embed = nn.Parameter(torch.zeros(1, 4, 8))
    found = imported(text + "\nMODEL: {NAME: simmim_finetune, SWIN: {APE: true}}", model=model, batch_size=512)
    assert found.lrs(0, 20, 100, of="patch_embed.proj.weight") == [1e-4, 0.1 / 32, 2e-4]
    assert found.settings("absolute_pos_embed")[0] == 0.1


def test_simmims_pretraining_decays_the_position_bias_tables(imported):
    model = Holder(encoder=small_swin())
    model.encoder.mask_token = nn.Parameter(torch.zeros(1, 1, 8))
    found = imported("MODEL: {TYPE: swin, NAME: simmim_pretrain}", model=model, batch_size=512)
    assert found.settings("encoder.layers.0.blocks.0.attn.relative_position_bias_table")[1] == 0.05
    assert found.settings("encoder.mask_token")[1] == 0


def test_swins_other_optimizers_get_its_values_and_not_our_defaults(imported):
    lamb = imported("TRAIN: {OPTIMIZER: {NAME: fused_lamb, BETAS: '(0.8, 0.9)'}}", "swin", batch_size=512)
    assert [lamb.group("fc.weight")[key] for key in ("weight_decay", "eps", "betas")] == [0.05, 1e-8, (0.8, 0.9)]
    sgd = imported("TRAIN: {CLIP_GRAD: 0, OPTIMIZER: {NAME: SGD}}", "swin", batch_size=512)
    assert sgd.group("fc.weight")["nesterov"] and sgd.choices["clip"][0] == "none"


# detectron2, GRiT and Detic

MASK_RCNN = """
MODEL: {META_ARCHITECTURE: GeneralizedRCNN, MASK_ON: true, ANCHOR_GENERATOR: {SIZES: !!python/object/apply:eval [x]}}
SOLVER: {IMS_PER_BATCH: 16, BASE_LR: 0.02, STEPS: '(6000, 8000)', MAX_ITER: 9000}
"""


def test_plain_detectron2_is_sgd_and_is_never_read_as_grit(imported):
    found = imported(MASK_RCNN, assume_defaults=False)
    assert (found.recipe.format, found.choices["optimizer"][0], found.total) == ("detectron2", "sgd", 9000)
    assert found.lrs(0, 500, 5999, 6000, 8000) == [2e-5, 0.01001, 0.02, 2e-3, 2e-4]
    assert [found.settings(name)[1] for name in ("fc.bias", "encoder.1.weight")] == [1e-4, 0]
    with pytest.raises(ConfigError, match=r"not a config of grit\. Its keys suggest format detectron2"):
        imported(MASK_RCNN, "grit")


def test_plain_detectron2_scales_from_its_reference_world_size(imported):
    reference = ["SOLVER.REFERENCE_WORLD_SIZE=8"]
    found = imported(MASK_RCNN, overrides=reference, batch_size=32)
    assert (found.total, found.recipe.batch_size) == (4500, 32)
    assert found.lrs(0, 500, 2999, 3000) == [4e-5, 0.04, 0.04, 4e-3]
    with pytest.raises(ConfigError, match="--batch-size"):
        imported(MASK_RCNN, overrides=reference)


def test_grit_clips_by_value_and_decays_everything(imported):
    text = """
    MODEL: {META_ARCHITECTURE: GRiT, VIT_LAYERS: 2}
    SOLVER: {BASE_LR: 0.1, MAX_ITER: 300, WARMUP_ITERS: 100, LR_SCHEDULER_NAME: WarmupCosineLR,
             CLIP_GRADIENTS: {ENABLED: True}}
    """
    found = imported(text, model=small_vit())
    assert found.lrs(0, 50, 100, 150) == [1e-4, 0.03755, 0.075, 0.05]
    assert (found.settings("pos_embed"), found.settings("cls_token")) == ((0.1 * 0.7**3, 1e-4), (0.1, 1e-4))
    assert found.choices["clip"] == ("value", {"max_value": 1.0})


@pytest.mark.parametrize(
    ("keys", "lrs"),
    [
        ("STEPS: '(40, 60, 900)'", [0.55, 1, 0.1, 0.01]),
        ("STEPS: [40], WARMUP_METHOD: constant", [0.1, 1, 0.1, 0.1]),
        ("STEPS: [25], RESCALE_INTERVAL: true", [0.55, 1, 0.1, 0.1]),
        ("LR_SCHEDULER_NAME: WarmupStepWithFixedGammaLR, NUM_DECAYS: 2", [0.55, 0.1, 0.1, 0.1]),
        (
            "LR_SCHEDULER_NAME: WarmupCosineLR, RESCALE_INTERVAL: true, BASE_LR_END: 0.2, TRAIN_ITER: 70",
            [0.55, 0.893729004, 0.882842712, 0.6],
        ),
    ],
)
def test_detectron2s_schedules(imported, keys, lrs):
    found = imported(f"SOLVER: {{BASE_LR: 1, MAX_ITER: 100, WARMUP_ITERS: 20, WARMUP_FACTOR: 0.1, {keys}}}", "detic")
    assert found.lrs(10, 39, 40, 60) == lrs


def test_detics_stock_solver_treats_norms_and_biases_apart(imported):
    found = imported("SOLVER: {BASE_LR: 0.02}", "detic")
    assert [found.settings(name)[1] for name in ("fc.bias", "encoder.1.weight", "encoder.1.bias")] == [1e-4, 0, 0]
    found = imported("SOLVER: {BASE_LR: 1, WEIGHT_DECAY_NORM: 0.3, WEIGHT_DECAY_BIAS: 0.2, BIAS_LR_FACTOR: 2}", "detic")
    names = "fc.weight", "fc.bias", "encoder.1.weight", "encoder.1.bias"
    assert [found.settings(name) for name in names] == [(1, 1e-4), (2, 0.2), (1, 0.3), (2, 0.2)]


def test_detics_multipliers_match_substrings_and_multiply(imported):
    text = """
    SOLVER: {USE_CUSTOM_SOLVER: true, OPTIMIZER: ADAMW, BASE_LR: 1, BACKBONE_MULTIPLIER: 0.1, CUSTOM_MULTIPLIER: 0.5,
             CUSTOM_MULTIPLIER_NAME: [offs], CLIP_GRADIENTS: {ENABLED: true, CLIP_TYPE: full_model, CLIP_VALUE: 0.01}}
    """
    model = Holder(my_backbone=Holder(fc=nn.Linear(2, 2), offsets=nn.Linear(2, 2)), fc=nn.Linear(2, 2))
    found = imported(text, model=model, batch_size=4)
    names = "fc.bias", "my_backbone.fc.bias", "my_backbone.offsets.bias"
    assert [found.settings(name) for name in names] == [(1, 1e-4), (0.1, 1e-4), (0.05, 1e-4)]
    assert found.choices["clip"] == ("global_norm", {"max_norm": 0.01})
    assert "batch is 16" in found.notes and "FREEZE_AT=2" in found.notes


# DFDC


def dfdc(kind, mode, params, **keys):
    schedule = {"type": kind, "mode": mode, "epochs": 10, "params": params}
    return {"optimizer": {"learning_rate": 1.0, "schedule": schedule, **keys}}


@pytest.mark.parametrize(
    ("kind", "mode", "params", "lrs"),
    [
        ("poly", "step", {"max_iter": 200, "power": 2}, [1, 0.855625, 0.5625]),
        ("poly", "epoch", {"max_iter": 20, "power": 2}, [0.9025, 0.81, 0.49]),
        ("step", "epoch", {"steps": [[0, 0.3], [1, 0.7], [5, 0.1]]}, [0.3, 0.7, 0.1]),
        ("step", "step", {"steps": [[16, 0.5]]}, [1, 1, 0.5]),
        ("multistep", "epoch", {"milestones": [1, 5], "gamma": 0.5}, [1, 0.5, 0.25]),
        ("exponential", "epoch", {"gamma": 0.5}, [1, 0.5, 0.03125]),
        ("linear", "epoch", {"alpha": -0.1, "beta": 0.9}, [0.9, 0.8, 0.4]),
        ("clr", "step", {"base_lr": 0.1, "max_lr": 0.5, "step_size_up": 20}, [0.1, 0.4, 0.3]),
        ("constant", "epoch", {}, [1, 1, 1]),
    ],
)
def test_dfdcs_schedules(imported, kind, mode, params, lrs):
    found = imported(dfdc(kind, mode, params))
    assert found.lrs(0, 15, 50) == lrs
    assert found.choices["schedule"][1].get("cycle_momentum", False) == (kind == "clr")


def test_dfdc_always_clips_at_1_and_has_a_classifier_learning_rate(imported):
    found = imported({**dfdc("constant", "epoch", {}, clip=3, classifier_lr=2), "batches_per_epoch": 7})
    assert (found.settings("encoder.0.bias"), found.settings("fc.bias")) == ((1, 0), (2, 0))
    assert found.choices["clip"] == ("global_norm", {"max_norm": 1.0}) and "clip=3" in found.notes
    assert found.total == 70 and found.group("fc.bias")["nesterov"]


# PaddleVideo


def paddle(learning_rate, keys="name: Momentum"):
    return f"epochs: 10\nOPTIMIZER: {{{keys}, learning_rate: {{{learning_rate}}}}}"


@pytest.mark.parametrize(
    ("name", "keys", "lrs"),
    [
        ("PiecewiseDecay", "boundaries: [1, 5], values: [1, 0.5, 0.1]", [1, 0.5, 0.1]),
        ("CustomPiecewiseDecay", "boundaries: [15], values: [1, 0.5]", [1, 0.5, 0.5]),
        ("MultiStepDecay", "learning_rate: 1, milestones: [5]", [1, 1, 0.1]),
        ("StepDecay", "learning_rate: 1, step_size: 2, gamma: 0.5", [1, 1, 0.25]),
        ("CosineAnnealingDecay", "learning_rate: 1, T_max: 10", [1, 0.975528258, 0.5]),
        (
            "CustomWarmupCosineDecay",
            "cosine_base_lr: 1, warmup_start_lr: 0.25, warmup_epochs: 5, max_epoch: 15",
            [0.25, 0.4, 0.75],
        ),
        (
            "CustomWarmupPiecewiseDecay",
            "step_base_lr: 2, lrs: [0.5, 0.1, 9], steps: [0, 5], warmup_start_lr: 0.2, warmup_epochs: 2, gamma: 7",
            [0.2, 0.8, 0.2],
        ),
        ("CustomWarmupCosineStepDecay", "base_lr: 1, warmup_iters: 2.5, max_epoch: 10", [0.1, 0.64 * 0.975528258, 0.5]),
        (
            "CustomWarmupAdjustDecay",
            "step_base_lr: 1, warmup_epochs: 2, lr_decay_rate: 0.1, boundaries: [5]",
            [0.5, 1.25, 0.1],
        ),
    ],
)
def test_paddlevideos_schedules(imported, name, keys, lrs):
    found = imported(paddle(f"name: {name}, iter_step: {name.startswith('Custom')}, {keys}"))
    assert found.lrs(0, 15, 50) == lrs


def test_paddlevideos_weight_decay_clip_and_model_code(imported):
    step = "name: StepDecay, learning_rate: 1, step_size: 2"
    keys = "name: Adam, weight_decay: {name: L1, value: 1e-3}, grad_clip: {name: ClipGradByGlobalNorm, value: 20}"
    found = imported(paddle(step, keys))
    assert found.choices["penalty"] == ("l1", {"coeff": 1e-3}) and found.settings("fc.bias") == (1, 0)
    assert found.choices["clip"] == ("global_norm", {"max_norm": 20.0})
    tsm = "\nMODEL: {backbone: {name: ResNetTSM}, head: {name: TSMHead}}"
    found = imported(paddle(step, "name: Momentum, weight_decay: 0.5") + tsm)
    names = "fc.weight", "fc.bias", "encoder.0.bias", "encoder.1.weight"
    assert [found.settings(name) for name in names] == [(5, 1e-4), (10, 0), (1, 0.5), (1, 0)]
    assert imported(paddle(step, "name: Momentum, weight_decay: {name: L2, value: 0.5}")).settings("fc.bias")[1] == 0.5
    found = imported(paddle(step, "name: AdamW, no_weight_decay_name: 'fc 1.bias'"))
    assert [found.settings(name)[1] for name in ("fc.weight", "encoder.1.bias", "encoder.0.bias")] == [0, 0, 0.01]


# SlowFast


@pytest.mark.parametrize(
    ("keys", "lrs"),
    [
        ("LR_POLICY: cosine", [0.04, 0.1 * 0.904508497 * 2 + 0.02, 0.2]),
        ("COSINE_AFTER_WARMUP: true, COSINE_END_LR: 1e-2", [0.04, 0.22, 0.04 + 0.36 * 0.691341716]),
        ("LR_POLICY: steps_with_relative_lrs, STEPS: [0, 5, 10], LRS: [1, 0.1]", [0.04, 0.22, 0.04]),
        ("LR_POLICY: steps_with_relative_lrs, STEPS: [0, 5], LRS: [1, 0.1, 0.01]", [0.04, 0.22, 0.04]),
    ],
)
def test_slowfast_scales_its_schedules_by_the_machines(imported, keys, lrs):
    found = imported(
        f"SOLVER: {{MAX_EPOCH: 10, WARMUP_EPOCHS: 2.0, BASE_LR_SCALE_NUM_SHARDS: true, {keys}}}", machines=4
    )
    assert found.lrs(0, 10, 50) == lrs and found.recipe.batch_size == 256


def test_slowfasts_groupings_and_clips(imported):
    found = imported("SOLVER: {MAX_EPOCH: 9, CLIP_GRAD_VAL: 2, CLIP_GRAD_L2NORM: 3}\nBN: {WEIGHT_DECAY: 0.5}")
    assert (found.settings("fc.bias"), found.settings("encoder.1.bias")) == ((0.1, 1e-4), (0.1, 0.5))
    assert found.choices["clip"] == ("value", {"max_value": 2.0})
    found = imported("SOLVER: {MAX_EPOCH: 9, LAYER_DECAY: 0.5, ZERO_WD_1D_PARAM: true}", model=small_vit())
    assert found.settings("patch_embed.proj.bias") == (0.1 / 8, 0)
    found = imported("SOLVER: {MAX_EPOCH: 9, LARS_ON: true}")
    assert found.choices["optimizer"][0] == "lars" and found.settings("fc.bias") == (0.1, 0)
    model = Holder(attn=nn.ParameterDict({"rel_pos_h": nn.Linear(2, 2).weight}), fc=nn.Linear(2, 2))
    found = imported("SOLVER: {MAX_EPOCH: 9}\nMVIT: {REL_POS_SPATIAL: true}", model=model)
    assert found.settings("attn.rel_pos_h") == (0.1, 0)


def test_the_slowfast_forks_ratio_has_no_effect_and_its_clip_has(imported):
    found = imported("SOLVER: {MAX_EPOCH: 9, BACKBONE_LR_RATIO: 0.3}")
    assert found.settings("encoder.0.weight") == (0.1, 1e-4) and "backbone_lr_mult=0.3" in found.notes
    assert found.choices["clip"] == ("global_norm", {"max_norm": 20.0})


# timm

TIMM = {"opt": "adamw", "sched": "cosine", "lr": 0.01, "weight_decay": 0.05, "momentum": 0.8, "epochs": 12}
TIMM |= {"warmup_epochs": 3, "warmup_lr": 1e-4, "min_lr": 1e-5, "decay_rate": 0.5, "decay_milestones": [5, 9]}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "keys",
    [
        {"cooldown_epochs": 2, "opt_betas": [0.8, 0.9], "opt_eps": 1e-6},
        {"warmup_prefix": True, "sched_on_updates": True, "cooldown_epochs": 1, "opt": "sgd"},
        {"warmup_epochs": 0, "opt": "momentum", "layer_decay": 0.5},
        {"lr_cycle_limit": 2, "lr_cycle_mul": 2.0, "lr_cycle_decay": 0.5, "min_lr": 0, "opt": "lamb"},
        {"sched": "poly", "opt": "adan", "opt_betas": [0.9, 0.8, 0.7]},
        {"sched": "step", "decay_epochs": 4, "opt": "rmsproptf", "opt_eps": 1e-3},
        {"sched": "step", "decay_epochs": 4, "warmup_prefix": True, "opt": "lion"},
        {"sched": "multistep", "opt": "adam"},
        {"sched": "multistep", "warmup_prefix": True, "opt": "lars"},
        {"sched": "wsd", "decay_epochs": 0.4, "cooldown_epochs": 1},
        {"sched": "plateau", "patience_epochs": 2},
        {"sched": "constant"},
    ],
    ids=str,
)
def test_timms_file_equals_timms_own_optimizer_and_scheduler(imported, keys):
    args, model = argparse.Namespace(**TIMM | keys), small_vit()
    old = timm.optim.create_optimizer_v2(model, **timm.optim.optimizer_kwargs(args))
    scheduler, epochs = timm.scheduler.create_scheduler(args, old, updates_per_epoch=5)
    found = imported(yaml.safe_dump(vars(args)), model=model, per_epoch=5)
    assert found.recipe.epochs == epochs
    result = hydra_optim.compare(found.config, model, old, scheduler, total_steps=5 * epochs, steps_per_epoch=5)
    assert result.same, result


@pytest.mark.parametrize(
    ("keys", "lr"), [("opt: sgd", 0.4), ("opt: adamw", 0.2), ("opt: sgd, lr_base_scale: sqrt", 0.2)]
)
def test_timm_scales_lr_base_to_the_batch(imported, keys, lr):
    assert imported(f"{{sched: cosine, lr: null, {keys}}}", batch_size=1024).settings("fc.weight") == (lr, 2e-5)


def test_timms_clips_and_the_adan_forks_keys(imported):
    assert imported("{lr: 1, clip_grad: 0.5, clip_mode: value}", "timm").choices["clip"] == (
        "value",
        {"max_value": 0.5},
    )
    found = imported("{lr: 1, opt: adan, bias_decay: true, no_prox: true, max_grad_norm: 5, model_ema: true}", "timm")
    assert found.settings("fc.bias") == (1, 2e-5) and found.group("fc.bias")["no_prox"]
    assert found.choices["clip"] == ("global_norm", {"max_norm": 5.0})
    assert found.choices["optimizer"][1]["ema_decay"] == 0.9998


# What can't be imported


@pytest.mark.parametrize(
    ("text", "format", "message"),
    [
        ("MODEL: {TYPE: swin}", None, "batch_size"),
        ("{opt: sgd, sched: cosine}", None, "batch_size"),
        ("{LOCAL_RANK: 0, MODEL: {TYPE: swin}}", None, "already scaled"),
        ("{SOLVER: {MAX_EPOCH: 9}, MULTIGRID: {SHORT_CYCLE: true}}", None, "MULTIGRID.SHORT_CYCLE"),
        ("SOLVER: {MAX_EPOCH: 9, LARS_ON: true, OPTIMIZING_METHOD: adam}", None, "SOLVER.LARS_ON"),
        ("SOLVER: {MAX_EPOCH: 9, BASE_RL: 1}", None, "SOLVER.BASE_RL .* Did you mean BASE_LR"),
        ("SOLVER: {MAX_EPOCH: 9, BASE_LR: '0,5'}", None, "SOLVER.BASE_LR=0,5 must be a finite number"),
        ("SOLVER: {MAX_EPOCH: 9, BASE_LR: null}", None, "SOLVER.BASE_LR=null must be"),
        ("SOLVER: {MAX_EPOCH: 9, WARMUP_EPOCHS: 10}", None, "can't be built: schedule.warmup=10ep"),
        ("SOLVER: {BACKBONE_MULTIPLIER: 0.1}", "grit", "SOLVER.BACKBONE_MULTIPLIER"),
        ("SOLVER: {CLIP_GRADIENTS: {ENABLE: true}}", "grit", "SOLVER.CLIP_GRADIENTS.ENABLE "),
        ("SOLVER: {OPTIMIZER: ADAMW}", "detic", "USE_CUSTOM_SOLVER"),
        ("SOLVER: {LR_SCHEDULER_NAME: WarmupPolyLR}", "detic", "LR_SCHEDULER_NAME='WarmupPolyLR'"),
        ("SOLVER: {CUSTOM_MULTIPLIER: 2, CUSTOM_MULTIPLIER_NAME: ['${x}'], USE_CUSTOM_SOLVER: true}", None, "evaluate"),
        (paddle("name: StepDecay", "name: RMSProp"), None, "OPTIMIZER.name='RMSProp'"),
        (paddle("name: CustomWarmupAdjustDecay"), None, "iter_step"),
        (paddle("name: CosineAnnealingDecay, learning_rate: 1, T_max: 5"), None, "T_max=5"),
        (paddle("name: StepDecay, step_size: 5"), None, "learning_rate.learning_rate is missing"),
        (dfdc("step", "epoch", {"steps": [[2, 0.1]]}, classifier_lr=2), None, "classifier_lr"),
        (dfdc("clr", "step", {"base_lr": 0, "max_lr": 1, "scale_mode": "cycle"}), None, "params.scale_mode"),
        ("{lr: 1, lr_noise: [0.4, 0.9]}", "timm", "lr_noise"),
        ("{lr: 1, clip_grad: 0.5, clip_mode: agc}", "timm", "spares the head"),
        ("{lr: 1, opt: muon}", "timm", "orthogonalises embeddings"),
        (dfdc("poly", "epoch", {"max_iter": 10}), None, "max_iter=10 ends before the run"),
        (paddle("name: StepDecay") + "\nMULTIGRID: {LONG_CYCLE: true}", None, "MULTIGRID"),
        ("{lr: 1, sched: tanh}", "timm", "sched='tanh'"),
        ("{lr: 1, lr_k_decay: 2}", "timm", "lr_k_decay"),
        ("{lr: 1, lr_cycle_limit: 2, min_lr: 0.1}", "timm", "lr_cycle_decay"),
        ("{lr: 1, opt: lookahead_adam}", "timm", "opt='lookahead_adam'"),
        ("{lr: 1, opt_kwargs: {typo: 1}}", "timm", "typo"),
        ("{SOLVR: {BASE_LR: 1}, NUM_SHARDS: 1}", None, "Did you mean SOLVER"),
        ("{SOLVER: {MAX_EPOCH: 9}, BASE_LR: 1}", None, ": BASE_LR may affect"),
        ("{SOLVER: {MAX_EPOCH: 9}, _base_: other.yaml}", None, "_base_ may affect"),
        ("{lr: 1, head_lr: 2}", "timm", "head_lr"),
        ("{lr: 1, weight_decy: 2}", "timm", "Did you mean weight_decay"),
        ("SOLVER: {BASE_LR: 1}", None, "--format.*grit or detic or detectron2 or slowfast"),
        ("SOLVER: {MAX_EPOCH: 9}", "swin", "not a config of swin.*slowfast"),
        ("services: {web: nginx}", None, "not a config of .* services"),
        ("services: {web: nginx}", "timm", "not a config of timm"),
        ("lr: 1", "tim", "Did you mean timm"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(imported, text, format, message):
    with pytest.raises(ConfigError, match=rf"old\.(yaml|json).*{message}"):
        imported(text, format)
