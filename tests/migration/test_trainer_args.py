"""`TrainingArguments` and its keys in files, against the optimizer and the scheduler that Trainer builds."""

import json

import pytest
import torch
from torch import nn

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.migration.importer import read_recipe
from tests.helpers import Holder, settings
from tests.migration.recipes import config_of

transformers = pytest.importorskip("transformers")

LLAMA_FACTORY = """\
### method
model_name_or_path: some/model
stage: sft
finetuning_type: lora
freeze_vision_tower: true

### train
per_device_train_batch_size: 2
gradient_accumulation_steps: 8
learning_rate: 1e-4
num_train_epochs: 3.0
lr_scheduler_type: cosine
warmup_ratio: 0.07
"""


def model():
    """One parameter for each side of Trainer's rule for exemptions."""
    names = "q_norm", "norm", "normal", "denorm", "input_layernorm", "myRMSNorm", "biased", "fc"
    layers = {name: nn.Linear(2, 2) for name in names}
    return Holder(**layers, ln_1=nn.LayerNorm(2), bn=nn.BatchNorm1d(2), scale=nn.Parameter(torch.ones(2)))


def assert_equals_trainer(source, arguments, total=100):
    trainer = transformers.Trainer(model(), arguments)
    trainer.create_optimizer_and_scheduler(num_training_steps=total)
    config = config_of(read_recipe(source))
    result = hydra_optim.compare(config, trainer.model, trainer.optimizer, trainer.lr_scheduler, total_steps=total)
    assert result.same, result
    return config


def schedule(name, **kwargs):
    return {"lr_scheduler_type": name, "lr_scheduler_kwargs": kwargs}


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"warmup_steps": 0, "adam_beta2": 0.95, "adam_epsilon": 1e-6, "optim": "adamw_torch"},
        {"warmup_steps": 0.07, **schedule("cosine")},
        {"warmup_steps": 0.123, "optim": "sgd", "optim_args": "momentum=0.8, nesterov=true"},
        {"optim": "sgd", **schedule("constant")},
        {"optim": "rmsprop", "optim_args": "alpha=0.9", **schedule("constant_with_warmup")},
        schedule("cosine_with_min_lr", min_lr=1e-5),
        schedule("cosine_with_min_lr", min_lr_rate=0.3),
        schedule("cosine_with_restarts"),
        {"max_steps": 100, **schedule("cosine_with_restarts", num_cycles=3)},
        schedule("polynomial"),
        schedule("polynomial", power=2, lr_end=1e-5),
        schedule("inverse_sqrt"),
        schedule("inverse_sqrt", timescale=30),
        schedule("warmup_stable_decay", num_decay_steps=30, min_lr_ratio=0.1),
        schedule("warmup_stable_decay", num_decay_steps=30, num_stable_steps=20, decay_type="1-sqrt"),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Both num_training_steps")
def test_the_arguments_equal_trainers_own_optimizer_and_scheduler(tmp_path, keys):
    keys = {"learning_rate": 1e-3, "weight_decay": 0.1, "warmup_steps": 10, **keys}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, **keys)
    assert_equals_trainer(arguments, arguments)


def test_a_plateau_has_torchs_settings():
    keys = {"learning_rate": 1, **schedule("reduce_lr_on_plateau", patience=2, mode="max", min_lr=0.1)}
    found = read_recipe(keys).settings()["schedule"]
    assert (found.option, found.patience, found.mode, found.factor, found.min_lr) == ("plateau", 2, "max", 0.1, 0.1)


def test_a_file_equals_the_arguments_that_it_stands_for(tmp_path):
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, learning_rate=1e-4, lr_scheduler_type="cosine", warmup_steps=0.07
    )
    (tmp_path / "sft.yaml").write_text(LLAMA_FACTORY, encoding="utf-8-sig", newline="\r\n")
    config = assert_equals_trainer(tmp_path / "sft.yaml", arguments)
    assert config["clip"]["max_norm"] == 1
    assert read_recipe(tmp_path / "sft.yaml").describe_run() == (
        "The run lasts 3 epochs, with a batch of 16 on each device."
    )
    (tmp_path / "args.json").write_text(arguments.to_json_string())
    assert config_of(read_recipe(tmp_path / "args.json")) == config
    torch.save(arguments, tmp_path / "training_args.bin")
    assert config_of(read_recipe(tmp_path / "training_args.bin", trust_code=True)) == config


def test_the_sanitized_dict_equals_the_arguments(tmp_path):
    keys = {"warmup_steps": 5, "optim": "sgd", **schedule("cosine_with_min_lr", min_lr=1e-6)}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, **keys)
    assert_equals_trainer(arguments.to_sanitized_dict() | {"head_lr": "None"}, arguments)


def test_an_attribute_that_is_no_field_is_refused_if_it_speaks_of_the_optimizer(tmp_path):
    class Arguments(transformers.TrainingArguments):
        layer_decay = 0.9

        def get_head_lr(self):
            return self.head_lr

    arguments = Arguments(tmp_path, use_cpu=True)
    arguments.head_lr, arguments.vision_lr, arguments.author = 1e-3, None, "me"
    with pytest.raises(ConfigError, match=r": layer_decay, head_lr may affect"):
        read_recipe(arguments)
    assert read_recipe(arguments, overrides=["~head_lr", "~layer_decay"]).optimizer.keys["lr"] == 5e-5
    arguments.loraplus_lr_ratio = 16  # LLaMA-Factory's key, which this Trainer wouldn't read
    with pytest.raises(ConfigError, match=r"loraplus_lr_ratio=.*no field"):
        read_recipe(arguments)


def test_what_llama_factory_freezes_is_noted():
    keys = {"stage": "sft", "num_train_epochs": 1, "freeze_vision_tower": True}
    (note,) = read_recipe(keys | {"finetuning_type": "freeze"}).notes
    assert "finetuning_type=freeze, freeze_vision_tower" in note and "grouping.freeze" in note
    assert not read_recipe(keys | {"finetuning_type": "lora", "freeze_vision_tower": False}).notes


def test_lora_plus_speeds_up_the_second_matrices():
    keys = {"stage": "sft", "num_train_epochs": 1, "lr_scheduler_type": "constant", "loraplus_lr_ratio": 16}
    layers = Holder(lora_A=nn.Linear(2, 2), lora_B=nn.Linear(2, 2), lora_embedding_B=nn.Linear(2, 2, bias=False))
    found = settings(hydra_optim.build(config_of(read_recipe(keys)), layers)[0])
    assert [lr for lr, _ in map(found.get, dict(layers.named_parameters()))] == [5e-5, 8e-4, 8e-4, 8e-4, 1e-6]


@pytest.mark.parametrize(("max_norm", "clip"), [(0, "none"), (None, "none"), (0.3, "global_norm")])
def test_the_clip_and_8_bit_state(max_norm, clip):
    recipe = read_recipe({"learning_rate": 1, "num_train_epochs": 1, "max_grad_norm": max_norm, "optim": "adamw_8bit"})
    assert (recipe.clip.option, recipe.settings()["optimizer"].state_bits) == (clip, 8)


def test_deepspeeds_file_is_found_from_the_repositorys_root(tmp_path):
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples/sft.yaml").write_text(LLAMA_FACTORY + "deepspeed: examples/z3.json")
    (tmp_path / "examples/z3.json").write_text(json.dumps({"gradient_clipping": "auto"}))
    assert read_recipe(tmp_path / "examples/sft.yaml").clip.keys == {"max_norm": 1}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"optim": "adafactor"}, "optim='adafactor' can't be imported"),
        ({"optim": "adamw_hf"}, "nearest.*optim=adamw_torch"),
        ({"use_galore": True}, "use_galore"),
        ({"optim": "sgd", "optim_args": "momentun=1"}, "optim_args.momentun"),
        ({"vision_lr": 1e-5}, "vision_lr may affect"),
        ({"weight_decy": 0.1}, "Did you mean weight_decay"),
        ({"lr_scheduler": "cosine"}, "lr_scheduler may affect"),
        ({"deepspeed": {"optimizer": {"type": "AdamW"}}}, "its own optimizer"),
        ({"deepspeed": {"gradient_clipping": 5}}, "decides the clip"),
        ({"deepspeed": "gone.json"}, "isn't found"),
        (schedule("greedy"), "lr_scheduler_type='greedy'"),
        (schedule("cosine", num_cycles=2), "num_cycles=2"),
        (schedule("cosine", min_lr=0.1), "lr_scheduler_kwargs.min_lr"),
        (schedule("cosine_with_min_lr"), "min_lr_rate is needed"),
        (schedule("cosine_with_restarts", num_cycles=3), "whole number of updates"),
        (schedule("warmup_stable_decay", num_decay_steps=5, warmup_type="cosine"), "warmup_type"),
        ({"stage": "sft", **schedule("warmup_stable_decay", num_decay_steps=5)}, "num_stable_steps is missing"),
    ],
)
def test_a_refusal_names_the_cause(keys, message):
    with pytest.raises(ConfigError, match=message):
        read_recipe({"learning_rate": 1, "num_train_epochs": 1, **keys}, assume_defaults=True)
