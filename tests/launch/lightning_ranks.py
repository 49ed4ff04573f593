"""An app in which Lightning starts the second rank. Each rank notes the job that it trains, and its first draw."""

from pathlib import Path

import lightning
import torch

import hydra_optim


class Module(lightning.LightningModule):
    def __init__(self, cfg):
        super().__init__()
        self.cfg, self.net = cfg, torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return hydra_optim.configure_optimizers(self.cfg, self)


@hydra_optim.main("conf", "config", metric="val_loss", mode="min", seed="seed")
def main(cfg):
    data = torch.randn(8, 2)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    trainer.fit(Module(cfg), torch.utils.data.DataLoader(data, 2))
    with Path(f"rank{trainer.global_rank}").open("a") as notes:
        print(cfg.optimizer.lr, cfg.seed, float(data.sum()), file=notes)
    trainer.strategy.barrier()
    return cfg.optimizer.lr


if __name__ == "__main__":
    main()
