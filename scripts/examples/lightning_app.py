"""A Lightning app. Lightning owns the loop, and `run.fit` gives it the optimizer, resuming and halving."""

import lightning
import torch
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import hydra_optim


class Regressor(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        points, heights = batch
        return nn.functional.mse_loss(self.net(points), heights)

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", self.training_step(batch))


def waves(count: int, seed: int) -> TensorDataset:
    points = torch.randn(count, 2, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(points, (2 * points).sin().prod(1, keepdim=True))


@hydra_optim.main("conf", "lightning_app", metric="val_loss", mode="min", seed="seed")
def main(cfg: DictConfig, run: hydra_optim.Run) -> None:
    train, val = DataLoader(waves(2048, seed=0), 64, shuffle=True), DataLoader(waves(512, seed=1), 512)
    trainer = lightning.Trainer(max_epochs=cfg.epochs, logger=False, enable_progress_bar=False)
    run.fit(trainer, Regressor(), train, val)


if __name__ == "__main__":
    main()
