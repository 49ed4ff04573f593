"""Each stated key and each override takes effect or is refused, in the file's own words."""

import re

import pytest

from hydra_optim import ConfigError
from hydra_optim.migration.importer import read_recipe

pytestmark = pytest.mark.quick

ADAMW = {"type": "AdamW", "lr": 1e-3, "weight_decay": 0.1}
MMENGINE = {"base_lr": 1e-3, "optimizer": ADAMW, "optim_wrapper": {"optimizer": ADAMW}, "train_cfg": {"max_epochs": 12}}
TRAINER = {"learning_rate": 1e-4, "num_train_epochs": 3, "warmup_steps": 20}
RCNN = {"META_ARCHITECTURE": "GeneralizedRCNN"}
DETECTRON2 = {"MODEL": RCNN, "SOLVER": {"BASE_LR": 0.02}}


@pytest.mark.parametrize(
    ("config", "override", "meant"),
    [
        (MMENGINE, "lr=0.5", "optim_wrapper.optimizer.lr"),
        (MMENGINE, "base_lr=0.5", "optim_wrapper.optimizer.lr"),
        (MMENGINE, "optimizer.lr=0.5", "optim_wrapper.optimizer.lr"),
        (MMENGINE, "optim_wrapper.lr=0.5", "optim_wrapper.optimizer.lr"),
        (MMENGINE, "~optimizer.weight_decay", "optim_wrapper.optimizer.weight_decay"),
        (MMENGINE, "max_epochs=50", "train_cfg.max_epochs"),
        (TRAINER, "lr=5e-5", "learning_rate"),
        (TRAINER, "epochs=60", "num_train_epochs"),
        (TRAINER, "num_epochs=9", "num_train_epochs"),
        (TRAINER, "eps=1e-6", "adam_epsilon"),
        (TRAINER, "max_norm=0.3", "max_grad_norm"),
        (TRAINER, "warmup_ratio=0.5", "warmup_steps"),  # which wins over it
        (DETECTRON2, "BASE_LR=0.5", "SOLVER.BASE_LR"),
        (DETECTRON2, "solver.base_lr=0.5", "SOLVER.BASE_LR"),
        (DETECTRON2, "SOLVER.LR=0.5", "SOLVER.BASE_LR"),
        (DETECTRON2, "MAX_ITER=5", "SOLVER.MAX_ITER"),
    ],
)
@pytest.mark.parametrize("assume_defaults", [False, True])
def test_an_override_without_effect_is_refused_with_the_key_that_has_one(config, override, meant, assume_defaults):
    with pytest.raises(ConfigError, match=rf"has no effect.*Did you mean {re.escape(meant)}( or |\?)"):
        read_recipe(config, overrides=[override], assume_defaults=assume_defaults)


def test_an_override_may_repeat_a_value_or_name_a_class_or_drop_a_forks_mark():
    assert read_recipe(MMENGINE, overrides=["base_lr=1e-3"]).optimizer.keys["lr"] == 1e-3
    assert read_recipe(MMENGINE, overrides=["optim_wrapper.optimizer.type=Adam"]).optimizer.option == "adam"
    assert read_recipe(TRAINER, overrides=["max_steps=-1", "num_train_epochs=1", "num_train_epochs=2"]).epochs == 2
    assert read_recipe(DETECTRON2 | {"MINE": 1}, overrides=["~MINE"]).updates == 40_000


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (TRAINER | {"max_norm": 0.3}, "max_norm"),
        (TRAINER | {"eps": 1e-6}, "eps"),
        (TRAINER | {"epochs": 9}, "epochs"),
        (TRAINER | {"training_args": {"weight_decay": 0.1, "seed": 1}}, "training_args.weight_decay"),
        (TRAINER | {"groups": [{"name": "head", "lr": 1}]}, "groups.0.lr"),
        (TRAINER | {"train": {"optimizer": {"lr": 1}}}, "train.optimizer"),
        (DETECTRON2 | {"MODEL": RCNN | {"BACKBONE": {"LR_MULT": 0.1, "FREEZE_AT": 1}}}, "MODEL.BACKBONE.LR_MULT"),
        (DETECTRON2 | {"MODEL": RCNN | {"SWIN": {"LAYER_DECAY": 0.7}}}, "MODEL.SWIN.LAYER_DECAY"),
        ({"SOLVER": {"MAX_EPOCH": 9}, "TRAIN": {"BATCH_SIZE": 8, "HEAD_LR": 1}}, "TRAIN.HEAD_LR"),
    ],
)
def test_assuming_defaults_excuses_no_unknown_key_of_the_optimizer(config, key):
    with pytest.raises(ConfigError, match=rf": {key} may affect.*--set '~{key}'\.$"):
        read_recipe(config, assume_defaults=True)
    assert read_recipe(config, assume_defaults=True, overrides=[f"~{key}"]).assumed


def test_a_projects_own_keys_may_sound_like_the_optimizers():
    assert read_recipe(DETECTRON2 | {"MODEL": RCNN | {"RPN": {"SMOOTH_L1_BETA": 0.1}}}).optimizer.keys["lr"] == 0.02


@pytest.mark.parametrize(
    ("config", "origins"),
    [
        (
            DETECTRON2 | {"SOLVER": {"MAX_ITER": 1000, "STEPS": [700, 900]}},
            ["SOLVER.WARMUP_ITERS=1000 (assumed)", "the run's length comes from SOLVER.MAX_ITER=1000."],
        ),
        (
            TRAINER | {"warmup_steps": 100, "max_steps": 47},
            ["schedule.warmup comes from warmup_steps=100; the run's length comes from max_steps=47."],
        ),
        (
            {"MODEL": {"TYPE": "swin"}, "TRAIN": {"BASE_LR": 1e-4, "MIN_LR": 0.5}},
            ["schedule.min_lr comes from TRAIN.MIN_LR=0.5; optimizer.lr comes from TRAIN.BASE_LR=0.0001"],
        ),
    ],
)
def test_a_refusal_in_our_keys_names_the_files_too(config, origins):
    with pytest.raises(ConfigError, match="can't be built") as refusal:
        read_recipe(config, batch_size=512)
    assert all(origin in str(refusal.value) for origin in origins), refusal.value


def test_a_warmup_that_may_overlap_the_curve_is_noted_in_the_files_keys():
    warmup, cosine = {"type": "LinearLR", "by_epoch": False, "end": 7}, {"type": "CosineAnnealingLR", "begin": 1}
    (note,) = read_recipe(MMENGINE | {"param_scheduler": [warmup, cosine]}).notes
    assert re.search(r"param_scheduler\.0\.end=7.*param_scheduler\.1\.begin=1.*schedule\.decay", note)
