"""A sweep's settings, and their one order: halving, `--keep-checkpoints` and the report all use `Setting.standing`."""

import math
import os
import shlex
import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hydra_optim import files
from hydra_optim.errors import ConfigError, some, suggest
from hydra_optim.sweeps import folder as sweep_folder
from hydra_optim.sweeps.differences import find_differences, split
from hydra_optim.sweeps.result import Objective, Result, Score
from hydra_optim.sweeps.space import Space, read_space
from hydra_optim.sweeps.values import show_value, sort_key, without_noise

END = 1.0  # as a rung


class Standing(NamedTuple):
    """Sorts settings with the best first. Equal standings are a tie."""

    share_left: float  # of the run, at the rung where the setting was judged
    seeds_lost: float  # the share that diverged, failed or lost in halving by a kill. A mean without those flatters
    seeds_behind: float  # the share that halving stopped earlier
    badness: float  # of the metric's mean
    tie_break: float


class Setting:
    """The jobs that differ only in their seed, judged at one `rung` or at the `END`.

    Without a `rung`, that is the end if any seed has finished, and otherwise the last rung that all stopped seeds
    reached. `values` has its value of each key that tells settings apart.
    """

    def __init__(self, jobs: list[Result], goal: Objective, keys: Sequence[str] = (), rung: float | None = None):
        self.values: dict[str, Any] = {key: jobs[0].value(key) for key in keys}
        self.jobs = sorted(jobs, key=lambda job: sort_key(job.seed))
        self.seeds = _one_per_seed(self.jobs)
        self.rung = _last_rung(self.seeds) if rung is None else rung
        self.scores = {job: score for job in self.seeds if (score := _score_at(job, self.rung))}

        values = [score.value for score in self.scores.values()]
        self.mean = statistics.fmean(values) if values else None
        self.spread = statistics.stdev(values) if len(values) > 1 else None
        self.tie_break = _mean([score.tie_break for score in self.scores.values()]) if goal.tie_break else None
        self.standing = self._standing(goal)

    def _standing(self, goal: Objective) -> Standing:
        if self.mean is None:
            return Standing(*[math.inf] * 5)
        missing = [job for job in self.seeds if job not in self.scores]
        return Standing(
            share_left=END - self.rung,
            seeds_lost=sum(job.is_lost for job in missing) / len(self.seeds),
            seeds_behind=sum(job.status == "stopped" for job in missing) / len(self.seeds),
            badness=without_noise(self.mean if goal.lowest_wins else -self.mean),
            tie_break=math.inf if self.tie_break is None else without_noise(self.tie_break),
        )

    @property
    def label(self) -> str:
        return " ".join(f"{key}={show_value(value)}" for key, value in self.values.items()) or "all jobs"

    @property
    def finished(self) -> list[Result]:
        return [job for job in self.seeds if job.final]

    @property
    def diverged(self) -> bool:
        return any(job.status == "diverged" for job in self.seeds)

    @property
    def stopped_at(self) -> Score | None:
        """Where halving stopped it, if no seed has finished."""
        return next(iter(self.scores.values()), None) if self.rung != END else None

    @property
    def measured_jobs(self) -> list[Result]:
        """The jobs that its numbers come from, or all if it has none."""
        return list(self.scores) or self.jobs

    @property
    def main_job(self) -> Result:
        """The job that stands for it: the first measured seed that has its checkpoints, or else the first."""
        jobs = self.measured_jobs
        return next((job for job in jobs if sweep_folder.has_checkpoints(job.folder)), jobs[0])

    @property
    def weights(self) -> str:
        """Which weights were measured: `average`, `raw`, or nothing where no weight average was kept."""
        return " and ".join(sorted({job.weights for job in self.measured_jobs if job.weights}))

    def mean_of(self, name: str) -> float | None:
        """A logged number's mean over the finished seeds, if they all have it."""
        return _mean([job.number(name) for job in self.finished])


def _one_per_seed(jobs: list[Result]) -> list[Result]:
    """Job names of the app's own can run a seed twice. The job that came furthest counts."""
    repeats = defaultdict(list)
    for job in jobs:
        repeats[job.seed].append(job)
    return [max(alike, key=lambda job: (bool(job.final), not job.is_lost)) for alike in repeats.values()]


def _last_rung(jobs: list[Result]) -> float:
    if any(job.final for job in jobs):
        return END
    return min((max(job.rungs) for job in jobs if job.status == "stopped" and job.rungs), default=END)


def _score_at(job: Result, rung: float) -> Score | None:
    return job.final if rung == END else job.rungs.get(rung)


def _mean(numbers: list[float | None]) -> float | None:
    known = [number for number in numbers if number is not None]
    return statistics.fmean(known) if known and len(known) == len(numbers) else None


class Ranking:
    """The settings that share a goal, with the best first. Only those with a finished seed have a rank.

    `space` is that of the search that drew them, if one did.
    """

    def __init__(self, jobs: list[Result], goal: Objective, keys: list[str], space: Space | None = None):
        self.jobs, self.goal, self.keys, self.space = jobs, goal, keys, space
        self.seed_key = next(iter(reversed(jobs[0].seed_keys)), None)
        settings = [Setting(repeats, goal, keys) for repeats in split(jobs, keys)]
        self.settings = sorted(settings, key=lambda setting: setting.standing)
        self.ranked = [setting for setting in self.settings if setting.finished]
        self.stopped = [setting for setting in self.settings if setting.stopped_at]

    def best_by(self, keys: Sequence[str]) -> dict[tuple[Any, ...], Setting]:
        """The best setting at each combination of the values of `keys`, with the best of those first."""
        for key in keys:
            self._check_is_key(key)
        best: dict[tuple[Any, ...], Setting] = {}
        for setting in self.settings:
            values = {tuple(map(job.resolved_value, keys)) for job in setting.jobs}
            if len(values) > 1:
                raise ConfigError(
                    f"The seeds of one setting differ in {' or '.join(keys)}, and the ranking averages over them. "
                    "summary.csv has a row for each job."
                )
            best.setdefault(values.pop(), setting)
        return best

    def _check_is_key(self, key: str) -> None:
        if key not in self.keys and not any(key in job.written or job.resolved_value(key) for job in self.jobs):
            known = [*self.keys, *self.jobs[0].choices, *self.jobs[0].written]
            hint = suggest(key, [name for name in known if name.endswith(f".{key}")] or known)
            raise ConfigError(f"{key} is no key or config group of these jobs. {hint}")


class Sweep:
    """Jobs, ranked. `folders` are where they were found, and `folder` is the one that holds all of those."""

    def __init__(self, folders: list[Path], jobs: list[Result]):
        self.folders, self.jobs = folders, jobs
        self.folder = Path(os.path.commonpath(map(os.path.abspath, folders))) if len(folders) > 1 else folders[0]
        by_goal: dict[str, list[Result]] = defaultdict(list)
        goals: dict[str, Objective] = {}
        for job in jobs:
            if job.goal:
                by_goal[str(job.goal)].append(job)
                goals.setdefault(str(job.goal), job.goal)
        self.differences = find_differences([job for job in jobs if job.goal])
        space = read_space(folders)
        self.rankings = [Ranking(by_goal[name], goal, self.differences.keys, space) for name, goal in goals.items()]
        self.left_out = [job for job in jobs if not job.final and job.status != "stopped"]

    @classmethod
    def read(cls, folder: Path) -> "Sweep":
        """A sweep as it stands now, or a folder of runs."""
        return cls([folder], _read_jobs(folder))

    @classmethod
    def join(cls, folders: Sequence[Path]) -> "Sweep":
        """The jobs of one or more folders, of which each must have some. A job that is in two of them counts once."""
        given: dict[Path, Path] = {}
        for folder in folders:
            given.setdefault(folder.resolve(), folder)
        jobs = {folder: _read_jobs(folder) for folder in given.values()}
        for folder, found in jobs.items():
            if not found:
                raise ConfigError(f"{folder} holds no jobs: there is no {files.RESULT} of its own under it.")
        if len(jobs) == 1:
            return cls(list(jobs), *jobs.values())
        _refuse_different_goals(jobs)
        unique = {job.folder.resolve(): job for found in jobs.values() for job in found}
        return cls(list(jobs), list(unique.values()))

    @property
    def ranking(self) -> Ranking:
        """The one ranking, for what needs one winner."""
        if len(self.rankings) > 1:
            goals = " and ".join(str(ranking.goal) for ranking in self.rankings)
            raise ConfigError(f"The jobs in {self.folder} rank by the {goals}, so none is the best. Keep them apart.")
        if not self.rankings:
            raise ConfigError(f"No job in {self.folder} has a result yet.")
        return self.rankings[0]

    @property
    def best(self) -> Setting:
        if not self.ranking.ranked:
            raise ConfigError(f"No job in {self.folder} has finished with a result, so there is no best setting.")
        return self.ranking.ranked[0]

    def why_unsettled(self) -> list[str]:
        """A line for each reason that another setting may yet win, with the way to settle it."""
        lines, unexplained = [], [job for job in self.jobs if job.goal and job.is_unfinished]
        for folder in self.folders:
            if (command := sweep_folder.unfinished_top(folder)) is not None:
                unexplained = [job for job in unexplained if not job.folder.is_relative_to(folder)]
                lines.append(
                    f"The ranking isn't settled: a --top has jobs left. To give it up, delete "
                    f"{folder / sweep_folder.UNFINISHED_TOP}. To finish it, unless it still runs: "
                    f"{shlex.join(command) or 'repeat its command.'}"
                )
        if unexplained:
            lines.append(
                f"The ranking isn't settled, since these jobs are unfinished: {some(map(self.name_of, unexplained))}. "
                "Unless it still runs, repeat the command that launched them. To give one up, move its folder away."
            )
        return lines

    def name_of(self, job: Result) -> str:
        return sweep_folder.path_below(self.folder, job.folder)

    def keep_best_checkpoints(self, count: int, seeds: Collection[str]) -> None:
        """Of the settings that have checkpoints, leave them to the `count` best.

        A setting with a job under way, or that hasn't ended each of the launch's `seeds`, isn't judged yet.
        """
        for ranking in self.rankings:
            judged = [setting for setting in ranking.ranked if _has_ended(setting, seeds)]
            holders = [setting for setting in judged if any(map(self._has_own_checkpoints, setting.finished))]
            for setting in holders[count:]:
                for job in setting.jobs:
                    if job.final:  # any other may still need its checkpoint
                        sweep_folder.delete_checkpoints(self.folder, job)

    def _has_own_checkpoints(self, job: Result) -> bool:
        return sweep_folder.has_checkpoints(job.folder) and sweep_folder.may_delete_in(self.folder, job.folder)


def _read_jobs(folder: Path) -> list[Result]:
    if not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder. Give the folder of a sweep, such as multirun/DATE/TIME.")
    return [Result.read(job) for job in sweep_folder.job_folders(folder)]


def _refuse_different_goals(jobs: dict[Path, list[Result]]) -> None:
    goals = {str(job.goal): folder for folder, found in jobs.items() for job in found if job.goal}
    if len(goals) > 1:
        which = ", and ".join(f"{folder} ranks by the {goal}" for goal, folder in goals.items())
        raise ConfigError(f"These folders can't be ranked together: {which}. Give them one at a time.")


def _has_ended(setting: Setting, seeds: Collection[str]) -> bool:
    if any(job.status in ("running", "interrupted", "killed") for job in setting.seeds):
        return False
    ended = {str(job.seed) for job in setting.seeds if job.status in ("finished", "diverged")}
    return ended.issuperset(seeds)
