"""The pace check under the real frameworks, in loops that they own."""

import types

import accelerate
import lightning
import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import nn

import hydra_optim
from hydra_optim import ConfigError
from tests.schedules.configs import config

EPOCHS, PER_EPOCH = 4, 15
LENGTHS = {"total_steps": EPOCHS * PER_EPOCH, "steps_per_epoch": PER_EPOCH}

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


class Regression(lightning.LightningModule):
    def __init__(self, overrides, timing):
        super().__init__()
        self.net, self.cfg, self.timing = nn.Linear(1, 1), config(*overrides), timing

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        optimizer, scheduler = hydra_optim.build(self.cfg, self, **LENGTHS)
        if self.timing is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **self.timing}}


def fit(overrides, timing, callbacks=()):
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=EPOCHS, barebones=True, callbacks=list(callbacks))
    trainer.fit(Regression(overrides, timing), torch.utils.data.DataLoader(torch.ones(PER_EPOCH, 1)))
    return trainer


@pytest.mark.parametrize(
    ("overrides", "timing", "message"),
    [
        ([], None, "10 updates without a scheduler.step"),
        ([], {}, "10 updates without a scheduler.step"),
        (["schedule=plateau"], {"monitor": "loss"}, "once an epoch, but without a metric"),
    ],
    ids=["no scheduler", "its default interval", "a bare monitor"],
)
def test_lightning_with_a_wrong_pace(overrides, timing, message):
    with pytest.raises(ConfigError, match=message):
        fit(overrides, timing)


@pytest.mark.filterwarnings("ignore:SWA is currently only supported every epoch")
@pytest.mark.parametrize("warmup", ["0", "3ep"])
def test_lightnings_weight_averaging_takes_over(warmup):
    averaging = StochasticWeightAveraging(2e-4, swa_epoch_start=2, annealing_epochs=1, device=None)
    trainer = fit([f"schedule.warmup={warmup}"], {"interval": "step"}, [averaging])
    assert (trainer.global_step, trainer.optimizers[0].param_groups[0]["lr"]) == (60, pytest.approx(2e-4))


def accelerated(**keys):
    accelerator, model = accelerate.Accelerator(cpu=True, **keys), nn.Linear(1, 1)
    return accelerator, *accelerator.prepare(model, *hydra_optim.build(config("clip=global_norm"), model, **LENGTHS))


def test_accelerate_steps_a_scheduler_once_for_each_process(monkeypatch):
    accelerator, model, optimizer, scheduler = accelerated()
    monkeypatch.setattr(accelerate.scheduler, "AcceleratorState", lambda: types.SimpleNamespace(num_processes=4))
    with pytest.raises(ConfigError, match="4 times for each update"):
        for _ in range(11):
            accelerator.backward(model(torch.ones(1)).sum())
            optimizer.step(), scheduler.step(), optimizer.zero_grad()


def test_accelerate_accumulates_and_skips():
    accelerator, model, optimizer, scheduler = accelerated(gradient_accumulation_steps=2)
    for batch in range(80):
        with accelerator.accumulate(model):
            accelerator.backward(model(torch.ones(1)).sum() * (torch.inf if batch < 30 else 1))
            optimizer.step()
            if not optimizer.optimizer.skipped:
                scheduler.step()
            optimizer.zero_grad()
    assert scheduler.scheduler.last_epoch == 25
