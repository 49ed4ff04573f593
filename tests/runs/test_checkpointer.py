"""A run whose checkpoints a framework writes. The run only says when to save, where to resume and when to stop."""

import signal

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

import hydra_optim
from hydra_optim import api, checkpoint_files
from hydra_optim.runs.checkpointer import WRITTEN
from tests.commands import checkpoint, result, rows
from tests.runs.apps import once, sweep

pytestmark = pytest.mark.filterwarnings("ignore")


class Adapter(lightning.Callback):
    """All that it takes to put Lightning under a run."""

    def __init__(self, trainer, patience):
        self.trainer, self.session, self.path = trainer, api.current_run.get(), None
        trainer.callbacks.append(self)
        self.session.start(self, epochs=trainer.max_epochs, patience=patience)

    def restore(self, checkpoint, folder):
        self.path = folder / checkpoint[WRITTEN]

    def save(self, folder):
        name = f"{self.trainer.global_step}.ckpt"
        self.trainer.save_checkpoint(folder / name)
        return {WRITTEN: name}

    def on_train_epoch_end(self, trainer, module):
        decision = self.session.report(trainer.current_epoch + 1, trainer.callback_metrics, save=True)
        self.session.save(decision)
        trainer.should_stop = decision.stop


class Regressor(lightning.LightningModule):
    def __init__(self, cfg):
        super().__init__()
        self.cfg, self.net = cfg, torch.nn.Linear(2, 1)

    def training_step(self, batch):
        if self.global_step == 3 and self.cfg.workers:
            signal.raise_signal(signal.SIGINT)
        return self.net(batch).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self.net(batch).square().mean() + self.cfg.get("drift", 0) * self.current_epoch)

    def configure_optimizers(self):
        return hydra_optim.configure_optimizers(self.cfg, self)


def fit(cfg, run):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(max_epochs=cfg.epochs, accelerator="cpu", **quiet)
    model, data = Regressor(cfg), DataLoader(torch.randn(8, 2), 4)
    trainer.fit(model, data, data, ckpt_path=Adapter(trainer, cfg.patience).path)


def written(folder):
    return sorted(path.name for path in (folder / checkpoint_files.FRAMEWORK).iterdir())


def test_it_stops_on_a_signal_resumes_and_is_halved(tmp_path):
    once(tmp_path / "run", "workers=1", function=fit, status=130)
    assert result(tmp_path / "run")["status"] == "interrupted" and written(tmp_path / "run") == ["4.ckpt"]
    assert "at update 4" in once(tmp_path / "run", function=fit).out

    sweep(tmp_path, "hydra/sweeper=halving", "hydra.sweeper.rungs=[0.25]", "optimizer.lr=0.02,1e-6", function=fit)
    winner, loser = tmp_path / "optimizer.lr=0.02", tmp_path / "optimizer.lr=1e-06"
    assert rows(winner) == rows(tmp_path / "run") and len(rows(winner)) == 4
    assert result(loser)["status"] == "stopped" and written(loser) == ["2.ckpt"] and "model" not in checkpoint(loser)
    checkpoint_files.delete_checkpoints(loser)
    assert not list(loser.rglob("*pt"))


def test_it_stops_early_and_keeps_the_best_and_the_last(tmp_path):
    once(tmp_path, "+drift=1", "patience=2", function=fit)
    assert [result(tmp_path)[key] for key in ("status", "epochs", "best_epoch")] == ["finished", 3, 1]
    assert written(tmp_path) == ["2.ckpt", "6.ckpt"] and checkpoint(tmp_path, "best.pt")[WRITTEN] == "2.ckpt"
