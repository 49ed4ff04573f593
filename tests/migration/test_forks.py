"""A default is an assumption: when the importer makes one, when it stops, and how a user goes on."""

import argparse
import copy

import pytest
from omegaconf import OmegaConf

from hydra_optim import ConfigError
from hydra_optim.migration.command import main
from hydra_optim.migration.importer import read_recipe

pytestmark = pytest.mark.quick

SOLVER = {"BASE_LR": 2.5e-4, "MAX_EPOCH": 300, "WEIGHT_DECAY": 0.05, "OPTIMIZING_METHOD": "adamw"}
SLOWFAST = {"MODEL": {"MODEL_NAME": "MViT"}, "MVIT": {"DEPTH": 10}, "SOLVER": SOLVER}
TIMM = {"model": "test_vit", "opt": "adamw", "sched": "cosine", "lr": 1e-3, "weight_decay": 0.05, "epochs": 30}
TIMM |= {"min_lr": 0, "warmup_epochs": 5, "warmup_lr": 0, "cooldown_epochs": 0}
MASK2FORMER = {"OPTIMIZER": "ADAMW", "BACKBONE_MULTIPLIER": 0.1, "MAX_ITER": 90_000}


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def test_a_projects_own_file_gets_the_defaults_that_matter_and_lists_them():
    assumed = read_recipe(SLOWFAST).assumed
    assert (assumed["SOLVER.WARMUP_EPOCHS"], assumed["SOLVER.BETAS"]) == (0, (0.9, 0.999))
    assert assumed.keys().isdisjoint(["SOLVER.BASE_LR", "SOLVER.MOMENTUM", "SOLVER.STEPS"])


@pytest.mark.parametrize(
    ("config", "format", "sign", "listed"),
    [
        (without(SLOWFAST, "MODEL"), None, "names no model", "WARMUP_EPOCHS=0 SOLVER.WARMUP_START_LR=0.01"),
        (SLOWFAST | {"MODEL": {"MODEL_NAME": "Mine"}}, None, "no MODEL.MODEL_NAME=Mine", "TRAIN.BATCH_SIZE=64"),
        (SLOWFAST | {"TIMESFORMER": {"DEPTH": 1}}, None, "SlowFast has no TIMESFORMER", "SOLVER.COSINE_END_LR=0"),
        (SLOWFAST | {"DATA": {"SPOTS": 1}}, None, "SlowFast has no DATA.SPOTS", "SOLVER.ZERO_WD_1D_PARAM=False"),
        ({"MODEL": {"TYPE": "focalnet", "FOCAL": {}}}, "swin", "MODEL.TYPE=focalnet, MODEL.FOCAL", "BASE_LR=0.0005"),
        ({"MODEL": {"META_ARCHITECTURE": "FCOS"}}, None, "detectron2 has no MODEL.META_ARCH", "SOLVER.STEPS=[30000]"),
        (without(TIMM, "opt"), "timm", "names no optimizer", "opt=sgd"),
        (without(TIMM, "min_lr"), None, "changed between versions for min_lr", "min_lr=0"),
        (TIMM | {"model": "cct_7"}, None, "timm has no model=cct_7", "clip_grad=None"),
        (TIMM | {"token_label": True}, None, "timm has no token_label", "warmup_prefix=False"),
        ({"network": "Mine", "encoder": "b7"}, None, "DFDC has no network=Mine", "optimizer.learning_rate=0.1"),
        ({"num_train_epochs": 1, "packing": True}, None, "each of TRL's classes", "learning_rate=5e-05"),
        ({"num_train_epochs": 1, "learning_rate": 1, "tuner_type": "lora"}, None, "no tuner_type", "adam_beta2=0.999"),
    ],
)
def test_a_forks_missing_keys_are_listed_and_not_filled(config, format, sign, listed):
    with pytest.raises(ConfigError, match=r"--set.*--assume-defaults") as stop:
        read_recipe(config, format, batch_size=512)
    assert sign in str(stop.value) and listed in str(stop.value)

    # The list can be pasted as it is, and gives what the flag gives.
    assumed = read_recipe(config, format, batch_size=512, assume_defaults=True)
    pasted = str(stop.value).rpartition(": ")[2].split()
    stated = read_recipe(config, format, batch_size=512, overrides=pasted)
    assert stated.settings() == assumed.settings() and not stated.assumed


def test_a_forks_own_values_win_over_the_assumed_ones(tmp_path, capsys):
    OmegaConf.save(without(SLOWFAST, "MODEL"), tmp_path / "mvit.yaml")
    words = ["--set", "SOLVER.WARMUP_EPOCHS=70", "SOLVER.WARMUP_START_LR=1e-8", "--set", "SOLVER.BASE_LR=1e-3"]
    main([str(tmp_path / "mvit.yaml"), *words, "--assume-defaults", "--config-dir", str(tmp_path)])
    said = capsys.readouterr().out
    assert "warmup=70ep warmup_lr=1e-08" in said and "lr=0.001" in said and "SOLVER.COSINE_AFTER_WARMUP=False" in said


@pytest.mark.parametrize("format", [None, "detic"])
def test_a_fork_with_its_own_solver_is_refused_for_that_reason(format):
    model = {} if format else {"META_ARCHITECTURE": "MaskFormer"}
    with pytest.raises(ConfigError, match=r"SOLVER\.OPTIMIZER.*fork.*own code.*compare"):
        read_recipe({"MODEL": model, "SOLVER": MASK2FORMER}, format, assume_defaults=True)


def test_a_file_that_timms_script_saved_needs_no_flag_whatever_else_it_has():
    saved = dict.fromkeys(["opt_eps", "clip_grad", "start_epoch", "recovery_interval", "no_resume_opt"])
    assert read_recipe(TIMM | saved | {"model": "rdnet_mine", "token_label": True}).optimizer.option == "adamw"


@pytest.mark.parametrize("batch", [{}, {"batch_size": 8}])
def test_keys_that_only_look_like_the_batch_size_are_no_typing_mistakes(batch):
    assert read_recipe(TIMM | batch | {"patch_size": 4, "val_batch_size": 8}, assume_defaults=True).epochs == 30


def test_uniformers_launch_script_must_be_followed(tmp_path):
    OmegaConf.save({"MODEL": {"MODEL_NAME": "Uniformerv2"}, "UNIFORMERV2": {}, "SOLVER": SOLVER}, tmp_path / "c.yaml")
    (tmp_path / "run.sh").write_text("python run.py SOLVER.BASE_LR $LR \\\n  SOLVER.MAX_EPOCH 55\n")
    with pytest.raises(ConfigError, match=r"run\.sh overrides SOLVER\.MAX_EPOCH\."):
        read_recipe(tmp_path / "c.yaml", overrides=["SOLVER.BASE_LR=1e-5"])
    assert read_recipe(tmp_path / "c.yaml", overrides=["SOLVER.BASE_LR=1e-5", "SOLVER.MAX_EPOCH=55"]).epochs == 55


@pytest.mark.parametrize(("code", "mode"), [("warmup_prefix=config.WARMUP_PREFIX", "before"), ("t_mul=1.", "jump")])
def test_swins_checkout_tells_where_its_cosine_begins(tmp_path, code, mode):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/tiny.yaml").write_text("MODEL: {TYPE: swin}")
    (tmp_path / "lr_scheduler.py").write_text(code)
    assert read_recipe(tmp_path / "configs/tiny.yaml", batch_size=512).schedule.keys["warmup_mode"] == mode


@pytest.mark.parametrize("wrap", [dict, OmegaConf.create, lambda keys: argparse.Namespace(**keys)])
def test_overrides_set_and_drop_keys_in_a_copy(wrap):
    config = wrap(copy.deepcopy(SLOWFAST) | {"HEAD_LR": 1})
    before = copy.deepcopy(config)
    recipe = read_recipe(config, overrides=["~HEAD_LR", "SOLVER.BETAS=(0.8, 0.9)", " SOLVER.MAX_EPOCH = 7"])
    assert (recipe.optimizer.keys["betas"], recipe.epochs) == ((0.8, 0.9), 7)
    assert config == before


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["SOLVER.BASE_LR"], "must be KEY=VALUE"),
        (["SOLVER.BASE_LR="], "must be KEY=VALUE"),
        (["SOLVER..BASE_LR=1"], "must be KEY=VALUE"),
        (["SOLVER.BASE_LR=[1"], "no valid value"),
        (["SOLVER.BASE_LR=0,1"], "must be a finite number"),
        (["SOLVER.BASE_LR.X=1"], "a single value"),
        (["~SOLVER.LRS"], "doesn't have"),
        (["SOLVER.WARMUP_EPOCH=1"], "Did you mean SOLVER.WARMUP_EPOCHS"),
        (["TRAIN.BATCHSIZE=1"], "no effect.*TRAIN.BATCH_SIZE"),
        ("SOLVER.BASE_LR=1", "must be a list"),
    ],
)
def test_a_bad_override_is_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        read_recipe(SLOWFAST, overrides=overrides)


def test_an_object_that_is_no_config_is_refused():
    with pytest.raises(ConfigError, match="A list can't be imported"):
        read_recipe([SLOWFAST])
