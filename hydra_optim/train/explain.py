"""Showing what training would do, without its weights or its images."""

import json
import logging
from typing import Any

import torch
from omegaconf import DictConfig
from torch import nn

from hydra_optim import api, records
from hydra_optim.errors import ConfigError
from hydra_optim.grouping.display import as_text, reasons
from hydra_optim.train.batches import updates_per_epoch
from hydra_optim.train.job import Job, Setup
from hydra_optim.train.models import make_model

log = logging.getLogger(__name__)

_POINTS = 400  # of the schedule that are drawn and stored


def explain(cfg: DictConfig) -> None:
    job, setup = Job.current(cfg), Setup.read(cfg)
    wanted, per_epoch = setup.explain, setup.explain.steps_per_epoch
    try:
        data = setup.data.settings.build(decode=False)
        classes, per_epoch = data.classes, per_epoch or updates_per_epoch(len(data.train), setup.train)
    except ConfigError as error:
        if per_epoch is None:
            raise ConfigError(f"{error} To explain without the data, set explain.steps_per_epoch.") from error
        log.warning("%s The head is shown with 1000 classes.", error)
        classes = [str(label) for label in range(1000)]

    model = _weightless(setup, classes)
    groups = {group: node.config for group, node in setup.groups.items()}
    plan = api.plan(groups, model)
    described = plan.to_dict()
    chosen = {name: described["tensors"][name] for pattern in wanted.tensors for name in plan.find(pattern)}
    record = {**described, "overrides": job.overrides, "explained": list(chosen)}
    record["schedule"] = _schedule(groups, model, per_epoch * setup.train.epochs, per_epoch)

    records.write_json(job.folder / "explain.json", record)
    if wanted.plot:
        from hydra_optim.report.plots import draw_plan

        with records.atomically(job.folder / "explain.png") as file:
            file.write(draw_plan(record))
    if wanted.format == "json":
        print(json.dumps(record, default=str))
        return
    heading = [f"== {' '.join(job.overrides)}"] if job.sweep else []
    lines = [*heading, as_text(described), *(reasons(name, tensor) for name, tensor in chosen.items())]
    print(*lines, f"Wrote explain.json{' and explain.png' * wanted.plot} in {job.folder}\n", sep="\n")


def _weightless(setup: Setup, classes: list[str]) -> nn.Module:
    try:
        with torch.device("meta"):
            return make_model(setup.model, setup.data.settings, classes, weights=False)
    except ConfigError:  # some constructors read a tensor's values; a real mistake is raised again here
        return make_model(setup.model, setup.data.settings, classes, weights=False)


def _schedule(groups: dict[str, Any], model: nn.Module, total: int, per_epoch: int) -> dict[str, Any]:
    """Each group's rate over the run, from the very optimizer and scheduler that training would build."""
    optimizer, scheduler = api.build(groups, model, total_steps=total, steps_per_epoch=per_epoch)
    steps = sorted({round(point * total / _POINTS) for point in range(_POINTS + 1)})
    rates = []
    if hasattr(scheduler, "factor") and callable(scheduler.factor):
        rates = [[base * scheduler.factor(t) for base in scheduler.base_lrs] for t in steps]
    else:  # a user's own can only be stepped through
        shown = set(steps := steps[:-1])
        for t in range(total):
            rates += [[float(group["lr"]) for group in optimizer.param_groups]] if t in shown else []
            optimizer.step()
            scheduler.step()
    columns = zip(optimizer.param_groups, zip(*rates, strict=True), strict=True)
    by_group = {group["name"]: list(column) for group, column in columns}
    return {"total_steps": total, "steps_per_epoch": per_epoch, "steps": steps, "lr": by_group}
