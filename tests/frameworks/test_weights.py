"""`load_sweep(...).best.weights()` after `run.fit`. The oracle is the model as the framework validated it."""

import copy
from pathlib import Path

import pytest
import torch
import transformers

from hydra_optim import ConfigError, load_sweep
from tests.commands import result
from tests.frameworks.apps import APPS, Module, Net, launch, loaders, make_lightning, make_trainer, val_loss

AVERAGE = "optimizer.ema_decay=0.6"


@pytest.mark.parametrize("framework", APPS)
def test_the_weights_are_the_average_that_was_validated(framework):
    launch(APPS[framework](), AVERAGE, "hydra.run.dir=run", mode="max")  # so that the best isn't the last
    best, found = load_sweep("run").best, result(Path("run"))
    assert found["best_eval_loss"] > found["eval_loss"]
    for which, key in (("best", "best_eval_loss"), ("last", "eval_loss")):
        net = Net()
        (Module(net) if framework == "lightning" else net).load_state_dict(best.weights(which))
        assert val_loss(net) == pytest.approx(found[key], rel=1e-5)
    assert best.checkpoint().parent.name == "framework_checkpoints"
    best.checkpoint().rename("elsewhere")
    with pytest.raises(ConfigError, match="is gone, and it held the weights"):
        best.weights()


class Touchy:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


def test_the_objects_in_lightnings_checkpoint_are_not_loaded():
    class WithConfig(Module):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["hyper_parameters"] = {"cfg": self.cfg, "other": Touchy(), "names": {"a", "b"}}

    def function(cfg, run):
        modules.append(WithConfig(Net()))
        modules[0].cfg = cfg
        run.fit(make_lightning(1), modules[0], *loaders())

    modules = []
    launch(function, "hydra.run.dir=run")
    torch.testing.assert_close(load_sweep("run").best.weights(), modules[0].state_dict(), rtol=0, atol=0)
    assert not Path("touched").exists()


def language_model():
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    )


@pytest.mark.zoo
@pytest.mark.parametrize("adapter", [None, "default", "mine"])
def test_a_model_of_transformers_with_tied_weights_or_an_adapter(adapter):
    import peft

    def function(cfg, run):
        model = language_model()
        if adapter:
            model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"), adapter_name=adapter)
        models.extend([copy.deepcopy(model), model])
        trainer = make_trainer(model, epochs=1)
        trainer.train_dataset = trainer.eval_dataset = [{"input_ids": [at, 1], "labels": [at, 1]} for at in range(8)]
        run.fit(trainer)  # which ends with the average in the model

    models = []
    launch(function, AVERAGE, "optimizer.ema_warmup=true", "hydra.run.dir=run")
    (fresh, trained), weights = models, load_sweep("run").best.weights()
    if adapter:
        peft.set_peft_model_state_dict(fresh, weights, adapter_name=adapter)
    else:
        fresh.load_state_dict(weights)
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), rtol=0, atol=0)
