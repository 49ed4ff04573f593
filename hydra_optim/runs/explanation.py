"""`--explain`: showing the plan and the schedule that a job would train with."""

import json
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch

from hydra_optim import files
from hydra_optim.api import Built
from hydra_optim.errors import ConfigError
from hydra_optim.grouping.display import as_text, reasons
from hydra_optim.runs.job import Job
from hydra_optim.schedules.scheduler import Scheduler

_POINTS = 400  # of the schedule that are drawn and stored


class Explained(BaseException):
    """Leaves the app's function once its plan is shown. `except Exception` doesn't catch it."""


@dataclass
class ExplainOptions:
    """The arguments of `run.explain`."""

    parameters: list[str] = field(default_factory=list)
    as_json: bool = False
    plot: bool = True


def nothing_was_built() -> ConfigError:
    return ConfigError("--explain has no plan to show: the app called neither run.build nor hydra_optim.build.")


def explain(job: Job, built: Built, options: ExplainOptions) -> None:
    plan = built.plan.to_dict()
    chosen = {name: plan["tensors"][name] for pattern in options.parameters for name in built.plan.find(pattern)}
    config_name = [text for text in job.arguments if text.startswith("--config-name")]
    overrides = [text for text in job.overrides if not text.startswith("explain.")]
    title = " ".join([*config_name, *overrides]) or "The default config"
    record = {**plan, "title": title, "overrides": job.overrides, "explained": list(chosen)}
    record["schedule"] = _describe_schedule(built)

    written = ["explain.json"]
    files.write_json(job.folder / "explain.json", record)
    if options.plot:
        from hydra_optim.report.plan_plot import draw_plan

        with files.atomically(job.folder / "explain.png") as file:
            file.write(draw_plan(record))
        written.append("explain.png")

    if options.as_json:
        print(json.dumps(record, default=str))
        return
    if job.sweep:
        print(f"== {' '.join(job.overrides)}")
    print(as_text(plan))
    for name, parameter in chosen.items():
        print(reasons(name, parameter))
    print(f"Wrote {' and '.join(written)} in {job.folder}\n")


def _describe_schedule(built: Built) -> dict[str, Any]:
    """Each group's learning rate and weight decay over the run, from the scheduler that would have trained it."""
    total = built.total_steps or built.steps_per_epoch or _POINTS
    steps = sorted({round(point * total / _POINTS) for point in range(_POINTS + 1)})
    schedule: dict[str, Any] = {"total_steps": total, "steps_per_epoch": built.steps_per_epoch}
    names = [group["name"] for group in built.optimizer.param_groups]
    if isinstance(built.scheduler, Scheduler):
        lrs = [built.scheduler.lrs_at(step) for step in steps]
        decays = [built.scheduler.weight_decays_at(step) for step in steps]
        if built.scheduler.has_stages:
            stages = zip(names, built.scheduler.stages, strict=True)
            schedule["stages"] = {name: {"start": stage.start, "stop": stage.stop} for name, stage in stages}
    else:
        steps.pop()  # some of torch's schedulers refuse to go past the last update
        lrs, decays = _step_through(built, steps)

    def by_group(rows: list[list[float]]) -> dict[str, list[float]]:
        return {name: list(column) for name, column in zip(names, zip(*rows, strict=True), strict=True)}

    return {**schedule, "steps": steps, "lr": by_group(lrs), "weight_decay": by_group(decays)}


def _step_through(built: Built, steps: list[int]) -> tuple[list[list[float]], list[list[float]]]:
    """The learning rates and weight decays at `steps`, for a user's own scheduler, which can only be stepped."""
    groups = built.optimizer.param_groups
    lrs, decays = [], []
    follows_a_metric = isinstance(built.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
    shown = set(steps)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        for step in range(steps[-1] + 1):
            if step in shown:
                lrs.append([float(group["lr"]) for group in groups])
                decays.append([float(group.get("weight_decay", 0)) for group in groups])
            if not follows_a_metric:
                built.scheduler.step()
    return lrs, decays
