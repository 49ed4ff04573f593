"""Small apps on `hydra_optim.main`, and running them in this process."""

import random
from pathlib import Path

import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hydra_optim
from tests.commands import call_function, checkpoint

CONF = Path(__file__).with_name("conf")


class Problem:
    """A regression that draws from every random generator: 4 updates an epoch."""

    def __init__(self, cfg, run):
        points = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
        self.data = TensorDataset(points, points.sum(1, keepdim=True))
        self.model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))
        self.optimizer, self.scheduler = run.build(self.model, total_steps=4 * cfg.epochs, steps_per_epoch=4)
        self.noise = torch.Generator().manual_seed(1)
        run.keep(noise=self.noise)

    def train_epoch(self):
        self.model.train()
        for points, targets in DataLoader(self.data, 8, shuffle=True):
            jitter = random.random() + numpy.random.rand() + torch.rand((), generator=self.noise)
            nn.functional.mse_loss(self.model(points + 0.01 * jitter), targets).backward()
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()

    def loss(self):
        points, targets = self.data.tensors
        return nn.functional.mse_loss(self.model.eval()(points), targets)


def regression(cfg, run):
    problem = Problem(cfg, run)
    run.log(first_loss=problem.loss())
    for _ in run.epochs(cfg.epochs, patience=cfg.patience):
        problem.train_epoch()
        run.log(val_loss=problem.loss(), lr=problem.scheduler.get_last_lr()[0])


def scripted(values):
    """An app whose metric is `values(cfg, epoch)`."""

    def function(cfg, run):
        problem = Problem(cfg, run)
        for epoch in run.epochs(cfg.epochs, patience=cfg.patience):
            problem.train_epoch()
            run.log(val_loss=values(cfg, epoch))

    return function


def as_app(function, conf=CONF, **keys):
    keys = {"metric": "val_loss", "mode": "min", "seed": "seed", "ignore": ["workers"], **keys}
    return hydra_optim.main(str(conf), "config", **keys)(function)


def launch(function, *arguments, status=0, **keys):
    outcome = call_function(as_app(function, **keys), "app.py", *arguments)
    assert outcome.status == status, outcome.out + outcome.err
    return outcome


def once(folder, *arguments, function=regression, **keys):
    return launch(function, *arguments, f"hydra.run.dir={folder}", **keys)


def sweep(folder, *arguments, function=regression, **keys):
    return launch(function, "-m", *arguments, f"hydra.sweep.dir={folder}", **keys)


def assert_same_run(one, other):
    """Bit for bit."""
    assert (one / "metrics.jsonl").read_bytes() == (other / "metrics.jsonl").read_bytes()
    for name in ("last.pt", "best.pt"):
        a, b = checkpoint(one, name), checkpoint(other, name)
        states = [[side["model"], side["optimizer"]["state"], side["random"]["torch"]] for side in (a, b)]
        torch.testing.assert_close(*states, rtol=0, atol=0)
        assert a["scheduler"] == b["scheduler"] and a["run"]["best"] == b["run"]["best"]


def main():
    as_app(regression)()


if __name__ == "__main__":
    main()
