"""transformers' Trainer, under `run.fit` and `configure_trainer`, against one with a hand-built optimizer."""

import copy
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

import hydra_optim
from hydra_optim import ConfigError
from tests.commands import result, rows
from tests.frameworks.apps import TRAIN, VAL, Net, by_hand, launch, make_trainer, under_trainer, val_loss
from tests.helpers import EXACT, assert_same_weights, config

CLOSE = {"rtol": 1e-4, "atol": 1e-6}
OURS = "optimizer.lr=0.02", "grouping=layer_decay", "grouping.layer_decay=0.5", "schedule=linear"


def trained_by_hand(total, epochs=3, **keys):
    torch.manual_seed(7)
    net = Net()
    make_trainer(net, epochs, optimizers=by_hand(net, total), **keys).train()
    return net


@pytest.mark.parametrize(
    ("overrides", "keys", "hand_keys", "total"),
    [
        ([], {}, {}, 18),
        ([], {"gradient_accumulation_steps": 4, "max_grad_norm": 0.1}, {}, 6),
        (["clip=global_norm", "clip.max_norm=5"], {"max_steps": 8}, {"max_grad_norm": 5}, 8),
        (["clip=global_norm", "clip.max_norm=0.1"], {"eval_strategy": "no"}, {"max_grad_norm": 0.1}, 18),
    ],
)
def test_the_weights_are_those_of_a_hand_built_optimizer(overrides, keys, hand_keys, total):
    nets = []
    launch(under_trainer(nets, **keys), *overrides, "hydra.run.dir=run")
    assert_same_weights(nets[0], trained_by_hand(total, **keys, **hand_keys), **CLOSE)
    assert result(Path("run"))["eval_loss"] == pytest.approx(val_loss(nets[0]))


def test_configure_trainer_with_a_share_of_an_epoch_and_model_init():
    def model_init():
        return Net()

    arguments = make_trainer(Net(), 1.5).args
    trainer = transformers.Trainer(args=arguments, model_init=model_init, train_dataset=TRAIN, eval_dataset=VAL)
    hydra_optim.configure_trainer(config(*OURS), trainer)
    trainer.train()
    torch.manual_seed(7)
    oracle = Net()
    hand_built = make_trainer(oracle, 1.5, optimizers=by_hand(oracle, 9))
    torch.manual_seed(7), Net()  # the trainer seeds, and then calls model_init
    hand_built.train()
    assert_same_weights(trainer.model, oracle, **CLOSE)


def test_configure_trainer_reports_to_plateau():
    trainer = make_trainer(Net())
    plateau = "schedule=plateau", "schedule.patience=0", "schedule.threshold=0.99", "schedule.factor=0.5"
    hydra_optim.configure_trainer(config(*plateau), trainer)
    trainer.train()
    assert trainer.lr_scheduler.get_last_lr()[0] == pytest.approx(1e-3 / 4)


def test_a_smaller_batch_after_running_out_of_memory_gives_a_longer_schedule():
    class Hungry(Net):
        def forward(self, x, labels):
            if self.training and len(x) == 4:
                raise RuntimeError("CUDA out of memory.")
            return super().forward(x, labels)

    def function(cfg, run):
        run.fit(trainer := make_trainer(Hungry(), auto_find_batch_size=True))
        assert trainer.lr_scheduler.last_epoch == 24 and trainer.lr_scheduler.lrs_at(12)[0] == pytest.approx(0.01)

    launch(function, "hydra.run.dir=run")
    assert result(Path("run"))["updates"] == 24


@pytest.mark.parametrize(
    ("keys", "written", "left"),
    [
        ({"save_strategy": "no"}, [6, 12, 18], []),
        ({"save_steps": 4, "eval_strategy": "steps", "eval_steps": 4}, [4, 6, 8, 12, 16, 18], [4, 8, 12, 16, 18]),
        ({"save_steps": 3, "save_total_limit": 1}, [3, 6, 9, 12, 15, 18], [18]),
        ({"save_strategy": "epoch", "save_only_model": True}, [6, 12, 18], [6, 12, 18]),
        ({"save_strategy": "best", "metric_for_best_model": "loss", "greater_is_better": True}, [6, 12, 18], [6]),
    ],
)
def test_the_users_checkpoint_settings_hold_and_each_checkpoint_is_written_once(keys, written, left):
    original, seen = transformers.Trainer._save_checkpoint, []

    def counting(trainer, *arguments, **more):
        seen.append(trainer.state.global_step)
        original(trainer, *arguments, **more)

    with mock.patch.object(transformers.Trainer, "_save_checkpoint", counting):
        launch(under_trainer(**keys), "hydra.run.dir=run", mode="max")  # so only the first evaluation is a best
    assert seen == written
    assert sorted(int(path.name.partition("-")[2]) for path in Path("run/checkpoints").glob("checkpoint-*")) == left


def test_early_stopping_ends_the_run_with_the_best_average():
    nets, best = [], []

    def function(cfg, run):
        stopper = transformers.EarlyStoppingCallback(1)
        keys = {"save_strategy": "epoch", "load_best_model_at_end": True, "metric_for_best_model": "loss"}
        under_trainer(nets, callbacks=[stopper], greater_is_better=True, **keys)(cfg, run)
        best.append(run.best_checkpoint)

    launch(function, "optimizer.ema_decay=0.5", "epochs=9", "hydra.run.dir=run", mode="max")
    first, second = (row["eval_loss"] for row in rows(Path("run")) if "eval_loss" in row)
    assert result(Path("run"))["eval_loss"] == first == pytest.approx(val_loss(nets[0])) and second < first
    torch.testing.assert_close(load_file(best[0] / "model.safetensors"), dict(nets[0].state_dict()), **EXACT)


def test_the_seeds_of_a_sweep_reach_a_trainer_that_was_given_none():
    pretrained, nets = Net(dropout=0), []

    def function(cfg, run):
        nets.append(copy.deepcopy(pretrained))
        run.fit(make_trainer(nets[-1], 1, seed=42))

    launch(function, "-m", "seed=0,1", "hydra.sweep.dir=sweep")
    assert not torch.equal(nets[0].head.weight, nets[1].head.weight)


@pytest.mark.zoo
def test_bf16_adapters_resume():
    import peft

    def function(cfg, run):
        sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        base = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes)).bfloat16()
        nets.append(peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM"), autocast_adapter_dtype=False))
        trainer = make_trainer(nets[-1], events=events)
        texts = [{"input_ids": [at, 1, 2], "labels": [at, 1, 2]} for at in range(8)]
        trainer.train_dataset = trainer.eval_dataset = texts
        run.fit(trainer)

    nets, events = [], {3: "kill"}
    launch(function, "hydra.run.dir=run"), launch(function, "hydra.run.dir=run")
    assert result(Path("run"))["updates"] == 6
    assert not torch.equal(
        *(
            net.state_dict()[name].float()
            for net in nets
            for name in net.state_dict()
            if "0.self_attn.q_proj.lora_B" in name
        )
    )


class OwnOptimizer(transformers.Trainer):
    def create_optimizer(self, model=None):
        return super().create_optimizer(model)


@pytest.mark.parametrize(
    ("overrides", "keys", "message"),
    [
        ([], {"learning_rate": 3e-4}, r"TrainingArguments\(learning_rate=0.0003\) and the config's optimizer.lr"),
        ([], {"learning_rate": 5e-5, "weight_decay": 0.0}, r"=5e-05, weight_decay=0.0\) and .*lr, optimizer.weight_"),
        (["schedule=plateau", "schedule.mode=max"], {}, "watches eval_loss.*Set schedule.mode=min"),
        ([], {"warmup_steps": 0.1}, "warmup_steps=0.1.*schedule.warmup"),
        ([], {"lr_scheduler_type": "cosine"}, "lr_scheduler_type='cosine'"),
        (["clip=global_norm"], {"max_grad_norm": 0.3}, r"max_grad_norm=0.3\) and the config's clip"),
        (["schedule=plateau"], {"eval_strategy": "no"}, "never evaluates"),
        ([], {"optimizers": (torch.optim.SGD(Net().parameters()), None)}, "argument optimizers"),
        ([], {"kind": OwnOptimizer}, "OwnOptimizer.create_optimizer"),
    ],
)
def test_mistakes_are_named_before_training(overrides, keys, message):
    with pytest.raises(ConfigError, match=message):
        hydra_optim.configure_trainer(config(*overrides), make_trainer(Net(), **keys))


def test_a_setting_that_agrees_with_the_config_is_no_mistake():
    trainer = make_trainer(Net(), 1, learning_rate=1e-3, adam_beta1=0.9, max_grad_norm=2, logging_steps=1)
    hydra_optim.configure_trainer(config("clip=global_norm", "clip.max_norm=2"), trainer)
    trainer.train()
    assert trainer.state.log_history[0]["learning_rate"] == 1e-3


def test_halving_a_trainer_that_never_evaluates_is_refused_before_training():
    function = under_trainer(events={0: "kill"}, eval_strategy="no")
    said = launch(function, "-m", "hydra/sweeper=halving", "optimizer.lr=1,2", "hydra.sweep.dir=sweep", status=1)
    assert "halving can't be used: the trainer never evaluates" in said


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"seed": 123}, "TrainingArguments(seed=123) and the config's seed"),
        ({"metric_for_best_model": "loss", "greater_is_better": True}, "greater_is_better=True, so it takes the best"),
    ],
)
def test_arguments_that_contradict_the_run_are_named_before_training(keys, message):
    assert message in launch(under_trainer(events={0: "kill"}, **keys), "hydra.run.dir=run", status=1)


def test_early_stopping_keeps_its_count_across_a_kill_and_ranks_by_the_best():
    events = {14: "kill"}

    def function(cfg, run):
        keys = {"metric_for_best_model": "loss", "greater_is_better": True}  # the loss falls, so the first is the best
        run.fit(make_trainer(Net(), 9, events=events, callbacks=[transformers.EarlyStoppingCallback(2)], **keys))

    assert launch(function, "hydra.run.dir=run", mode="max") is None
    launch(function, "hydra.run.dir=run", mode="max")
    losses = [row["eval_loss"] for row in rows(Path("run")) if "eval_loss" in row]
    assert len(losses) == 3 and result(Path("run"))["eval_loss"] == losses[0]


def test_a_callback_may_evaluate_other_data():
    class OnTrainingData(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **_):
            before = copy.deepcopy(control)
            self.trainer.evaluate(TRAIN, metric_key_prefix="train")
            return before

    def function(cfg, run):
        callback = OnTrainingData()
        callback.trainer = make_trainer(Net(), 2, callbacks=[callback])
        run.fit(callback.trainer)

    launch(function, "hydra.run.dir=run")
    assert [row["update"] for row in rows(Path("run")) if "eval_loss" in row] == [6, 12]


def test_a_checkpoint_with_an_average_resumes_without_a_run_but_not_with_another_batch():
    nets, average = [], "optimizer.ema_decay=0.5"
    launch(under_trainer(nets, save_strategy="epoch"), average, "hydra.run.dir=run")

    def resume(**keys):
        trainer = make_trainer(Net(), **keys)
        hydra_optim.configure_trainer(config(*OURS, average), trainer)
        trainer.train("run/checkpoints/checkpoint-12")
        return trainer

    trainer = resume()
    with trainer.optimizer.optimizer.averaged():
        assert_same_weights(trainer.model, nets[0], **EXACT)
    with pytest.raises(ConfigError, match="An epoch now has 11 updates, and the checkpoint's had 6"):
        resume(per_device_train_batch_size=2)
