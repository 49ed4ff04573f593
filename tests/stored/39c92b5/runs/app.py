"""The app that wrote these folders with 39c92b5. `stop_in=N` sends it SIGTERM in that epoch."""

import signal

import torch
from torch import nn

import hydra_optim


@hydra_optim.main("conf", "config", metric="val_loss", mode="min", seed="seed", ignore=["stop_in"])
def main(cfg, run):
    points = torch.randn(32, 4)
    train, val = points[:24], points[24:]
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.1), nn.Linear(4, 1))
    lengths = {"total_steps": 3 * cfg.epochs, "steps_per_epoch": 3}
    pairs = [run.build(model, **lengths)]
    if cfg.two_optimizers:
        second = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
        pairs.append(hydra_optim.build(cfg, second, **lengths))
        run.keep(second=second, second_optimizer=pairs[1][0], second_scheduler=pairs[1][1])
        model = nn.Sequential(model, second)
    order = torch.Generator().manual_seed(1)
    run.keep(order=order)
    for epoch in run.epochs(cfg.epochs, patience=9):
        if epoch == cfg.stop_in:
            signal.raise_signal(signal.SIGTERM)
        for batch in train[torch.randperm(24, generator=order)].split(8):
            nn.functional.mse_loss(model.train()(batch), batch.sum(1, keepdim=True)).backward()
            for optimizer, scheduler in pairs:
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        with pairs[0][0].averaged(), torch.no_grad():
            run.log(val_loss=nn.functional.mse_loss(model.eval()(val), val.sum(1, keepdim=True)))


if __name__ == "__main__":
    main()
