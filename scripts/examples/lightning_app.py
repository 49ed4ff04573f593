"""A Lightning app. Lightning owns the loop and its checkpoints, so `main` only returns the metric."""

from pathlib import Path
from typing import Any

import lightning
import torch
from hydra.core.hydra_config import HydraConfig
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import hydra_optim


class Regressor(lightning.LightningModule):
    def __init__(self, cfg: DictConfig):
        super().__init__()
        self.cfg = cfg
        self.net = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        points, heights = batch
        return nn.functional.mse_loss(self.net(points), heights)

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self) -> Any:
        return hydra_optim.configure_optimizers(self.cfg, self)


def waves(count: int, seed: int) -> TensorDataset:
    points = torch.randn(count, 2, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(points, (2 * points).sin().prod(1, keepdim=True))


@hydra_optim.main("conf", "lightning_app", metric="val_loss", mode="min", seed="seed")
def main(cfg: DictConfig) -> float:
    folder = Path(HydraConfig.get().runtime.output_dir)
    train, val = DataLoader(waves(2048, seed=0), 64, shuffle=True), DataLoader(waves(512, seed=1), 512)
    trainer = lightning.Trainer(
        max_epochs=cfg.epochs,
        callbacks=[ModelCheckpoint(folder, filename="latest", enable_version_counter=False)],
        logger=False,
        enable_progress_bar=False,
    )
    model, checkpoint = Regressor(cfg), folder / "latest.ckpt"
    trainer.fit(model, train, val, ckpt_path=checkpoint if checkpoint.exists() else None)
    return trainer.validate(model, val, verbose=False)[0]["val_loss"]


if __name__ == "__main__":
    main()
