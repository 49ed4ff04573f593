"""The app whose sweep is stored here. Commit 39c92b5 ran this command, and was killed between the two rungs:

python app.py -m hydra/sweeper=halving hydra.sweeper.rungs=[0.25,0.5] hydra.sweeper.keep=0.5 hydra.sweep.dir=sweep \\
  epochs=8 optimizer=sgd,adamw optimizer.lr=1e-2,0.2 seed=0,1

ends.json has each job's status, epochs and val_loss after that release had run the command again.
"""

import torch

import hydra_optim


def train(cfg, run):
    points = torch.linspace(-1, 1, 16).reshape(8, 2)
    targets = points.sum(1, keepdim=True) + 1
    model = torch.nn.Linear(2, 1)
    optimizer, scheduler = run.build(model, total_steps=2 * cfg.epochs, steps_per_epoch=2)
    for _ in run.epochs(cfg.epochs):
        for batch in torch.randperm(8).chunk(2):
            torch.nn.functional.mse_loss(model(points[batch]), targets[batch]).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        run.log(val_loss=torch.nn.functional.mse_loss(model(points), targets))


if __name__ == "__main__":
    hydra_optim.main("conf", "config", metric="val_loss", mode="min", seed="seed")(train)()
