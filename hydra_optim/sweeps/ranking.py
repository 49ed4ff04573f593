"""A sweep's settings, and their order."""

import math
import shlex
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra_optim.sweeps.differences import find_differences
from hydra_optim.sweeps.result import TEST_PREFIX, Job, Rung, read_jobs
from hydra_optim.sweeps.values import is_number, show_number, show_value, sort_key, without_noise


class Setting:
    """The jobs that differ only in their seed.

    `values` has its value of each key that tells settings apart, and `seeds` counts its seeds. `scores`, `mean` and
    `spread` come from the finished jobs. If halving stopped them all, they come from the rung `stopped_at`.
    """

    def __init__(self, values: dict[str, Any], jobs: list[Job], tie_break: str | None):
        self.values = values
        self.jobs = sorted(jobs, key=lambda job: sort_key(job.seed))
        self.seeds = len({job.seed for job in jobs})
        self.finished = _one_per_seed([job for job in self.jobs if job.is_ranked])
        self.stopped = _one_per_seed([job for job in self.jobs if job.status == "stopped"])
        self.diverged = any(job.status == "diverged" for job in jobs)

        self.stopped_at: Rung | None = None
        scores = [job.score for job in self.finished]
        if self.stopped and not self.finished:
            rungs = _last_shared_rung(self.stopped)
            self.stopped_at = rungs[0]
            scores = [rung.value for rung in rungs]
        self.scores: list[float] = [score for score in scores if score is not None and is_number(score)]
        self.mean = statistics.fmean(self.scores) if self.scores else None
        self.spread = statistics.stdev(self.scores) if len(self.scores) > 1 else None
        self.tie_break = self.mean_of(tie_break) if tie_break else None

    @property
    def label(self) -> str:
        return " ".join(f"{key}={show_value(value)}" for key, value in self.values.items()) or "all jobs"

    @property
    def measured_jobs(self) -> list[Job]:
        """The jobs that its numbers come from, or all if it has none."""
        return self.finished or self.stopped or self.jobs

    @property
    def weights(self) -> str:
        """Which weights were measured: `average`, `raw`, or nothing where no weight average was kept."""
        kinds = {job.result.get("ranked_weights") for job in self.measured_jobs}
        return " and ".join(sorted(filter(None, kinds)))

    def mean_of(self, name: str) -> float | None:
        """A logged number's mean over the finished seeds, if they all have it."""
        numbers = [number for job in self.finished if (number := job.number(name)) is not None]
        if not numbers or len(numbers) != len(self.finished):
            return None
        return statistics.fmean(numbers)


def _one_per_seed(jobs: list[Job]) -> list[Job]:
    return list({job.seed: job for job in jobs}.values())


def _last_shared_rung(jobs: list[Job]) -> list[Rung]:
    """The jobs' values at the last rung that all of them reached."""
    histories = []
    for job in jobs:
        where_it_stands = Rung(job.number("share_done") or 0, job.result.get("epochs"), job.score)
        # In a short run, two rungs can fall on one epoch.
        histories.append({rung.share: rung for rung in job.rungs or [where_it_stands]})
    share = min(max(history) for history in histories)
    return [history[share] for history in histories if share in history]


class Ranking:
    """The settings that share a metric, by its mean over seeds. Those that halving stopped follow, without a rank."""

    def __init__(self, jobs: list[Job], keys: list[str]):
        self.jobs = jobs
        self.keys = keys
        self.metric: str = jobs[0].result["metric"]
        self.lowest_wins: bool = jobs[0].result["mode"] == "min"
        self.seed_key = jobs[0].seed_key
        tie_break = jobs[0].result.get("tie_break")
        self.tie_break: str | None = None if str(tie_break).startswith(TEST_PREFIX) else tie_break

        alike = defaultdict(list)
        for job in jobs:
            alike[tuple(map(job.value, keys))].append(job)
        settings = [
            Setting(dict(zip(keys, values, strict=True)), repeats, self.tie_break) for values, repeats in alike.items()
        ]
        self.settings = sorted(settings, key=self._sort_key)
        self.ranked = [setting for setting in self.settings if setting.finished]
        self.stopped = [setting for setting in self.settings if setting.stopped_at]

    def _sort_key(self, setting: Setting) -> tuple[float, ...]:
        """Finished settings first, then those that ran longest, then by the metric and the tie-break."""
        share_run = setting.stopped_at.share if setting.stopped_at else -1
        badness = math.inf
        if setting.mean is not None:
            badness = without_noise(setting.mean if self.lowest_wins else -setting.mean)
        tie_break = math.inf if setting.tie_break is None else setting.tie_break
        return not setting.finished, -share_run, badness, tie_break

    @property
    def goal(self) -> str:
        return f"{'lowest' if self.lowest_wins else 'highest'} {self.metric}"

    def show(self, number: float | None) -> str:
        """A value of the metric, or a difference of two."""
        return show_number(number, typical=self.settings[0].mean)

    def table(self) -> list[list[str]]:
        """The heading, then a row for each setting."""
        settings = self.settings
        ranks = [str(rank) if setting.finished else "-" for rank, setting in enumerate(settings, 1)]
        columns = [["rank", *ranks]]
        for key in self.keys:
            columns.append([key, *(show_value(setting.values[key]) for setting in settings)])
        repeated = self.seed_key or any(setting.seeds > 1 for setting in settings)
        columns.append([self.metric, *(self.show(setting.mean) for setting in settings)])
        if repeated:
            columns.append(["spread", *(self.show(setting.spread) for setting in settings)])
        if self.tie_break:
            typical = settings[0].tie_break
            columns.append([self.tie_break, *(show_number(setting.tie_break, typical) for setting in settings)])
        if repeated:
            columns.append(["seeds", *map(_seeds_counted, settings)])
        if any(setting.weights for setting in settings):
            columns.append(["weights", *(setting.weights or "raw" for setting in settings)])
        if self.stopped:
            columns.append(["stopped at", *map(_where_it_stopped, settings)])
        return [list(row) for row in zip(*columns, strict=True)]

    def command(self) -> str:
        """The command that repeats the best setting, with its first seed."""
        return shlex.join(self.ranked[0].finished[0].result.get("command", ()))


def _seeds_counted(setting: Setting) -> str:
    counted = len(setting.scores)
    return str(counted) if counted == setting.seeds else f"{counted} of {setting.seeds}"


def _where_it_stopped(setting: Setting) -> str:
    rung = setting.stopped_at
    if rung is None:
        return "the end" if setting.finished else "-"
    return f"epoch {rung.epoch} ({rung.share:.0%})" if rung.epoch else f"{rung.share:.0%}"


@dataclass
class Sweep:
    """Everything that the summary says about a folder."""

    folder: Path
    jobs: list[Job]

    def __post_init__(self) -> None:
        self.differences = find_differences(self.jobs)
        by_goal = defaultdict(list)
        for job in self.jobs:
            if job.has_config:
                by_goal[job.result["metric"], job.result["mode"]].append(job)
        self.rankings = [Ranking(jobs, self.differences.keys) for jobs in by_goal.values()]
        self.left_out = [job for job in self.jobs if not job.is_ranked and job.status != "stopped"]

    @classmethod
    def read(cls, folder: Path) -> "Sweep":
        return cls(folder, read_jobs(folder))
