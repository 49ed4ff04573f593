"""Sweeps of an app that trains nothing, and looking at what a sweep left in its folder."""

import csv
from pathlib import Path

import torch

from tests.commands import result
from tests.runs import apps

CONF = Path(__file__).with_name("conf")


class Kill(BaseException):
    """Leaves a job as SIGKILL does: nothing records it."""


def scripted(values):
    """An app with checkpoints, whose metric is `values(cfg, epoch)`."""

    def function(cfg, run):
        run.keep(model=torch.nn.Linear(1, 1))
        for epoch in run.epochs(cfg.epochs):
            run.log(val_loss=values(cfg, epoch))

    return function


def sweep(folder, *arguments, function, conf=CONF, **keys):
    return apps.sweep(folder, *arguments, function=function, conf=conf, **keys)


def summary(folder):
    with (folder / "summary.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def ends(folder):
    """Each job's status, and the epochs that it ran."""
    results = {path.parent.name: result(path.parent) for path in folder.glob("*/result.json")}
    return {name: (found["status"], found["epochs"]) for name, found in results.items()}


def with_checkpoints(folder):
    return {path.parent.relative_to(folder).as_posix() for path in folder.rglob("*.pt")}
