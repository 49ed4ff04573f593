"""The search: replayed over the grids that `grids` has recorded, and with four real workers."""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import yaml
from tabulate import tabulate

import hydra_optim
from hydra_optim.sweeps.halving import GridJob, Race, Rungs

_SEEDS = 20  # of the sampler
_WORKERS, _TRIALS, _EPOCHS, _SECONDS_AN_EPOCH = 4, 32, 9, 2


def _defaults(name: str) -> dict[str, Any]:
    return yaml.safe_load((resources.files("hydra_optim.conf") / f"hydra/sweeper/{name}.yaml").read_text())


class RecordedGrid:
    """A point is the index of a learning rate, and that of a layer decay."""

    def __init__(self, jobs: list[dict[str, Any]]):
        lrs, decays = (sorted({job[key] for job in jobs}) for key in ("lr", "layer_decay"))
        self.shape = len(lrs), len(decays)
        self.jobs = {(lrs.index(job["lr"]), decays.index(job["layer_decay"])): job for job in jobs if not job["seed"]}
        self.best = max(self.jobs.values(), key=lambda job: (job["accuracy"][-1], -job["loss"][-1]))
        other_seeds = [job for job in jobs if job["seed"]]
        self.spread = statistics.stdev(job["accuracy"][-1] for job in [self.best, *other_seeds])
        self.epochs = len(self.best["accuracy"])

    def is_good(self, accuracy: float) -> bool:
        return accuracy >= self.best["accuracy"][-1] - self.spread

    def epoch_of(self, rung: float) -> int:
        return next(epoch for epoch in range(1, self.epochs + 1) if Rungs((), rung).must_stop(epoch, self.epochs))

    def share_of(self, epochs: int) -> float:
        """Of the whole grid's updates."""
        return epochs / (self.epochs * len(self.jobs))


@dataclass(frozen=True)
class Milestone:
    """Where a search stands after a trial."""

    cost: float  # as a share of the grid's updates
    accuracy: float  # the best of a finished trial


def _replay_search(grid: RecordedGrid, sampler_keys: dict[str, Any], prunes: bool) -> list[Milestone]:
    """The sweeper's own sampler and pruner, on `range(0,9)` and `range(0,3)`, until no point is left."""
    import optuna

    from hydra_optim.sweeps.study import Sampler, Study

    keys = _defaults("search")
    study = Study(optuna.storages.InMemoryStorage(), "replay", "maximize", keys["keep"])
    ranges = [optuna.distributions.IntDistribution(0, size - 1) for size in grid.shape]
    sampler = Sampler({"lr": ranges[0], "decay": ranges[1]}, sampler_keys)
    milestones, epochs, best = [], 0, 0.0
    for _ in grid.jobs:
        drawn = sampler.draw(study.trials, "maximize")
        assert drawn is not None
        trial, curve = study.add(drawn), grid.jobs[drawn.params["lr"], drawn.params["decay"]]["accuracy"]
        for rung in keys["rungs"] if prunes else ():
            if study.is_pruned(trial, rung, curve[grid.epoch_of(rung) - 1]):
                study.optuna.tell(trial, state=optuna.trial.TrialState.PRUNED)
                epochs += grid.epoch_of(rung)
                break
        else:
            study.optuna.tell(trial, curve[-1])
            epochs, best = epochs + grid.epochs, max(best, curve[-1])
        milestones.append(Milestone(grid.share_of(epochs), best))
    return milestones


def _replay_halving(grid: RecordedGrid) -> Milestone:
    """Halving's own race, with a launcher that looks results up."""
    keys, jobs, epochs = _defaults("halving"), list(grid.jobs.values()), {}

    def outcome_of(overrides: list[str]) -> Any:
        number, rung = int(overrides[0]), float(overrides[-1].rpartition(":")[2].rstrip("}"))
        epoch = epochs[number] = grid.epoch_of(rung)
        value, loss = jobs[number]["accuracy"][epoch - 1], jobs[number]["loss"][epoch - 1]
        measured = {"rung": rung, "share": rung, "length": grid.epochs, "value": value, "tie_break": loss}
        goal = {"metric": "accuracy", "mode": "max", "tie_break": "loss"}
        return SimpleNamespace(return_value={"status": "stopped", "rungs": [measured], **goal})

    launcher = SimpleNamespace(launch=lambda batch, initial_job_idx: list(map(outcome_of, batch)))
    settings: list[Any] = [(GridJob(number, (str(number),), "job"),) for number in range(len(jobs))]
    Race(launcher, Path(), keys["keep"]).run(settings, keys["rungs"])
    best = max(jobs[number]["accuracy"][-1] for number, epoch in epochs.items() if epoch == grid.epochs)
    return Milestone(grid.share_of(sum(epochs.values())), best)


def _summary(grid: RecordedGrid, accuracies: list[float]) -> str:
    return f"{statistics.median(accuracies):.3f} ({sum(map(grid.is_good, accuracies))} of {len(accuracies)})"


def _row(grid: RecordedGrid, searches: list[list[Milestone]]) -> list[str]:
    at_quarter = [max(point.accuracy for point in search if point.cost <= 0.25) for search in searches]
    needed = [
        min((point.cost for point in search if grid.is_good(point.accuracy)), default=math.inf) for search in searches
    ]
    ends = [search[_defaults("search")["n_trials"] - 1] for search in searches]
    return [
        _summary(grid, at_quarter),
        f"{statistics.median(needed):.1%}",
        _summary(grid, [end.accuracy for end in ends]),
        f"{statistics.median(end.cost for end in ends):.1%}",
    ]


def search(args: argparse.Namespace) -> None:
    by_task = defaultdict(list)
    for job in map(json.loads, Path(__file__).with_name("grids.jsonl").read_text().splitlines()):
        by_task[job["task"]].append(job)
    tpe, random = _defaults("sampler/default"), {"_target_": "optuna.samplers.RandomSampler"}
    contestants = {"search": (tpe, True), "without pruning": (tpe, False), "random, without pruning": (random, False)}
    print(f"Medians over {_SEEDS} seeds. In brackets: how many are within the spread. Costs are shares of the grid's.")
    for task, jobs in by_task.items():
        grid, rows = RecordedGrid(jobs), []
        for name, (keys, prunes) in contestants.items():
            searches = [_replay_search(grid, {**keys, "seed": seed}, prunes) for seed in range(_SEEDS)]
            rows.append([name, *_row(grid, searches)])
        halved, best = _replay_halving(grid), grid.best
        rows.append(["halving", "", "", _summary(grid, [halved.accuracy]), f"{halved.cost:.1%}"])
        good = sum(grid.is_good(job["accuracy"][-1]) for job in grid.jobs.values())
        print(
            f"\n{task}: the best is {best['accuracy'][-1]:.3f}, at lr {best['lr']:g} and decay {best['layer_decay']}."
        )
        print(f"Its spread over seeds is {grid.spread:.3f}, and {good} of {len(grid.jobs)} settings are within that.")
        heading = ["", "at a cost of 25%", "cost to come within the spread", "at the end", "cost at the end"]
        print(tabulate(rows, heading, disable_numparse=True), flush=True)


def search_workers(args: argparse.Namespace) -> None:
    """Pruning makes the trials unequal. They sleep, so that four workers need no four cores."""
    with tempfile.TemporaryDirectory() as folder:
        words = ["hydra/sweeper=search", "~hydra.sweeper.params", "+x=interval(0,1)", "hydra/launcher=parallel"]
        words += [f"hydra.sweeper.n_jobs={_WORKERS}", f"hydra.sweeper.n_trials={_TRIALS}"]
        subprocess.run([sys.executable, __file__, "-m", *words], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        spans = sorted(json.loads(path.read_text()) for path in Path(folder).rglob("span.json"))
    first_start, last_start = spans[0][0], spans[-1][0]
    busy = sum(min(end, last_start) - start for start, end in spans) / (_WORKERS * (last_start - first_start))
    lengths = [end - start for start, end in spans]
    longest_of_batches = sum(max(lengths[at : at + _WORKERS]) for at in range(0, len(lengths), _WORKERS))
    print(f"{len(spans)} trials of {min(lengths):.0f} to {max(lengths):.0f} s, on {_WORKERS} workers")
    print(f"  busy, from the first trial's start to the last one's: {busy:.1%}")
    print(f"  the same trials in batches, at best: {sum(lengths) / (_WORKERS * longest_of_batches):.1%}")


def _sleeping_trial(cfg: Any, run: Any) -> None:
    import torch

    start = time.time()
    run.keep(model=torch.nn.Linear(1, 1))
    for _ in run.epochs(_EPOCHS):
        time.sleep(_SECONDS_AN_EPOCH)
        run.log(loss=math.sin(1000 * cfg.x))
    (run.folder / "span.json").write_text(json.dumps([start, time.time()]))


PARTS_BY_NAME_ONLY = [search, search_workers]

if __name__ == "__main__":
    hydra_optim.main(metric="loss", mode="min")(_sleeping_trial)()
