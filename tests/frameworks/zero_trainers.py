"""Checks of both trainers with the real DeepSpeed. test_zero.py runs this in a process of its own."""

import copy
from pathlib import Path

import deepspeed
import pytest
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

import hydra_optim
from hydra_optim.errors import ConfigError
from tests.commands import rows
from tests.frameworks.apps import Module, Net, by_hand, launch, loaders, make_lightning, make_trainer
from tests.frameworks.zero_engine import run_checks
from tests.helpers import config

CLIP = ("clip=global_norm", "clip.max_norm=0.05")
EPOCHS, UPDATES = 4, 24  # past the layer monitor's first measurement


def settings(stage, **keys):
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    return {"zero_optimization": {"stage": stage, **buckets}, "zero_allow_untested_optimizer": True, **keys}


def trainer_with(net, theirs, **keys):
    automatic = dict.fromkeys(["train_micro_batch_size_per_gpu", "train_batch_size", "gradient_clipping"], "auto")
    return make_trainer(net, EPOCHS, deepspeed={**automatic, **copy.deepcopy(theirs)}, use_cpu=False, **keys)


class DeepSpeedOnCPU(DeepSpeedStrategy):
    """Lightning's strategy without its demand for CUDA, in the process group that is there."""

    setup_environment = DDPStrategy.setup_environment
    root_device = torch.device("cpu", 0)  # DeepSpeed needs an index

    def setup_distributed(self):
        self.set_world_ranks()


def lightning_with(theirs, **keys):
    environment = LightningEnvironment()
    strategy = DeepSpeedOnCPU(config=copy.deepcopy(theirs), cluster_environment=environment)
    return make_lightning(EPOCHS, strategy=strategy, devices=1, **keys)


def fit_trainer(run, net, theirs, events):
    run.fit(trainer_with(net, theirs, events=events))


def fit_lightning(run, net, theirs, events):
    run.fit(lightning_with(theirs), Module(net, events), *loaders())


def trainer_by_hand(net, theirs):
    optimizer, scheduler = by_hand(net, UPDATES)
    trainer = trainer_with(net, theirs, max_grad_norm=0.05)
    trainer.create_optimizer = lambda *_: setattr(trainer, "optimizer", optimizer) or optimizer
    trainer.create_scheduler = lambda **_: setattr(trainer, "lr_scheduler", scheduler)
    trainer.train()


def lightning_by_hand(net, theirs):
    class ByHand(Module):
        def configure_optimizers(self):
            optimizer, scheduler = by_hand(net, UPDATES)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    lightning_with(theirs, gradient_clip_val=0.05).fit(ByHand(net), *loaders())


def weights(net):
    return {name: deepspeed.utils.safe_get_full_fp32_param(value).clone() for name, value in net.named_parameters()}


def assert_equals_torch_and_resumes(fit, fit_by_hand, stage):
    nets, events, name = [], {}, f"{fit.__name__}-{stage}"

    def app(cfg, run):
        nets.append(Net())
        fit(run, nets[-1], settings(stage), events)

    launch(app, *CLIP, f"epochs={EPOCHS}", f"hydra.run.dir={name}-unbroken")
    unbroken = weights(nets[-1])
    torch.manual_seed(7)
    net = Net()
    fit_by_hand(net, settings(stage))
    torch.testing.assert_close(unbroken, weights(net), rtol=0, atol=1e-5)

    events.update({8: "kill", 14: "sigterm"})
    arguments = (*CLIP, f"epochs={EPOCHS}", f"hydra.run.dir={name}")
    assert launch(app, *arguments) is None
    assert "Stopped at update 15, and saved" in launch(app, *arguments, status=143)
    launch(app, *arguments)
    torch.testing.assert_close(weights(nets[-1]), unbroken, rtol=0, atol=0)
    assert [row["update"] for row in rows(Path(name)) if "eval_loss" in row] == [6, 12, 18, 24]


def check_run_fit_under_trainer():
    for stage in (2, 3):
        assert_equals_torch_and_resumes(fit_trainer, trainer_by_hand, stage)


def check_run_fit_under_lightning():
    for stage in (2, 3):
        assert_equals_torch_and_resumes(fit_lightning, lightning_by_hand, stage)


def check_refusals_before_training():
    cases = [
        ([], {"optimizer": {"type": "AdamW"}}, "\"optimizer\" in DeepSpeed's config and the config's optimizer"),
        ([], {"scheduler": {"type": "WarmupLR"}}, "\"scheduler\" in DeepSpeed's config and the config's schedule"),
        (CLIP, {"gradient_clipping": 0.3}, "\"gradient_clipping\": 0.3 in DeepSpeed's config and the config's clip"),
        (["optimizer=lamb"], {}, "so Lamb isn't known"),
        ([*CLIP, "clip.norm_type=1"], {}, "needs whole gradients"),
        (["grouping.unfreeze_every=2"], {}, "start and stop"),
    ]
    for fit in (fit_trainer, fit_lightning):
        for number, (overrides, keys, message) in enumerate(cases):

            def app(cfg, run, fit=fit, keys=keys):
                fit(run, Net(), settings(2, **keys), {0: "kill"})  # which a first batch would set off

            assert message in launch(app, *overrides, f"hydra.run.dir={fit.__name__}-refused-{number}", status=1)


def check_configure_trainer():
    for overrides, limit in (([], 1.0), (CLIP, 0.05), (["clip=value"], 0.0)):
        trainer = trainer_with(Net(), settings(1), eval_strategy="no", save_strategy="no", max_steps=2)
        hydra_optim.configure_trainer(config(*overrides), trainer)
        trainer.train()
        assert trainer.model_wrapped.gradient_clipping() == limit
    with pytest.raises(ConfigError, match="DeepSpeed's config"):
        hydra_optim.configure_trainer(config(), trainer_with(Net(), settings(1, optimizer={"type": "AdamW"})))


if __name__ == "__main__":
    run_checks(globals())
