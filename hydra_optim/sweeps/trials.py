"""A search's trials, as one worker takes, resumes and ends them. Importing this loads Optuna.

A worker holds a lock in the sweep's folder for as long as it runs a trial. So a trial that the study lists as running
and whose lock is free has been abandoned, and the next worker resumes it.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import BaseFileLock
from optuna.trial import FrozenTrial, Trial, TrialState

from hydra_optim import files, locks
from hydra_optim.errors import ConfigError, Diverged, RunError, some
from hydra_optim.sweeps.folder import delete_checkpoints, job_folders, path_below, reinstate, supersede
from hydra_optim.sweeps.ranking import END
from hydra_optim.sweeps.result import Result
from hydra_optim.sweeps.study import Sampler, Study, describe_space, open_storage

_PURPOSE = "hydra_optim"  # the study's attribute
_MOST_KILLS = 3  # of one trial, with no checkpoint between them


@dataclass
class Search:
    """What a launch asks of its workers."""

    folder: Path
    sampler: Sampler
    fixed: list[str]  # the overrides of every trial
    metric: str
    direction: str
    n_trials: int
    keep: float
    storage: str | None
    study_name: str
    deletes_losers: bool
    to_retry: frozenset[int] = frozenset()  # the trials that had failed before this launch

    def overrides_for(self, point: dict[str, Any]) -> list[str]:
        return [*(f"{key}={value}" for key, value in point.items()), *self.fixed]


@dataclass(frozen=True)
class Assignment:
    number: int  # the job's, which stays the same when its point is tried again
    overrides: list[str]
    stop_at: float  # `END`, unless it was pruned just before a kill


class Trials:
    """Each worker has one of these, on its first rank, and runs one trial at a time."""

    _trial: Trial  # the one under way, and its lock
    _lock: BaseFileLock

    def __init__(self, search: Search):
        self._search, self._locks = search, search.folder / ".trials"
        self._locks.mkdir(parents=True, exist_ok=True)
        self._study_lock = self._locks / "study"
        with locks.holding(self._study_lock):  # a new database can't make its tables twice at once
            storage = open_storage(search.folder, search.storage)
            self._study = Study(storage, search.study_name, search.direction, search.keep)

    # For the launch.

    def join(self, config: dict[str, str], *, allows_other_config: bool) -> None:
        """Refuse a study whose trials can't be compared with this launch's. `config` has a digest of each value."""
        search, study = self._search, self._study.optuna
        space = describe_space(search.sampler.space)
        purpose = {"space": space, "metric": search.metric, "config": config}
        with locks.holding(self._study_lock):
            stored = study.user_attrs.get(_PURPOSE, purpose)
            is_binding = any(map(self._has_or_may_get_a_value, self._study.trials))
            if [direction.name.lower() for direction in study.directions] != [search.direction]:
                raise self._another_search(f"doesn't {search.direction} its metric")
            if is_binding:
                self._check_space()
            if is_binding and stored["metric"] != search.metric:
                raise self._another_search(f"has the metric {stored['metric']}, and not {search.metric}")
            if is_binding and not allows_other_config and (keys := _differing(stored["config"], config)):
                difference = f"has other values of {some(keys)}{self._show_values(keys, stored['config'])}"
                raise self._another_search(difference, "add --resume to go on regardless, ")
            if stored["space"] != space:
                self._study.start_again()
            if study.user_attrs.get(_PURPOSE) != purpose:
                study.set_user_attr(_PURPOSE, purpose)
        failed = [trial.number for trial in self._study.latest_trials() if trial.state == TrialState.FAIL]
        search.to_retry = frozenset(failed)

    def _has_or_may_get_a_value(self, trial: FrozenTrial) -> bool:
        if trial.values or trial.intermediate_values:
            return True
        lock = self._lock_of(trial)  # another folder's trial has none here
        return trial.state == TrialState.RUNNING and (not lock.exists() or locks.is_held(lock))

    def _check_space(self) -> None:
        space = describe_space(self._search.sampler.space)
        stored = self._study.optuna.user_attrs.get(_PURPOSE, {}).get("space", space)
        if keys := _differing(stored, space):
            raise self._another_search(f"has another search space, for {some(keys)}")

    def _show_values(self, keys: list[str], digests: dict[str, str]) -> str:
        """The study has only digests, so the values come from the jobs in this folder."""
        values = {key: None for key in keys if key not in digests}
        for job in map(Result.read, job_folders(self._search.folder)):
            values |= {key: job.written.get(key) for key in keys if digest(job.written.get(key)) == digests.get(key)}
        shown = [f"{key}={json.dumps(values[key])}" for key in keys if key in values]
        return f" (it has {some(shown)})" if shown else ""

    def _another_search(self, difference: str, other_fix: str = "") -> ConfigError:
        place, key = f"in {self._search.folder}", "hydra.sweep.dir"
        if self._search.storage:
            place, key = f"{self._search.study_name!r} in hydra.sweeper.storage", "hydra.sweeper.study_name"
        return ConfigError(f"The study {place} {difference}. Launch it as before, {other_fix}or choose another {key}.")

    def count_starts(self) -> int:
        """How often any worker has started or resumed a trial."""
        return sum(trial.user_attrs.get("starts", 0) for trial in self._study.trials)

    def count_running(self) -> int:
        return sum(locks.is_held(self._lock_of(trial)) for trial in self._unfinished())

    def count_abandoned(self) -> int:
        return sum(not locks.is_held(self._lock_of(trial)) for trial in self._unfinished())

    def count_to_come(self) -> int:
        latest = self._study.latest_trials()
        retries = sum(trial.number in self._search.to_retry for trial in latest)
        return retries + max(0, self._search.n_trials - len(latest))

    def wait_for_running(self) -> None:
        for trial in self._unfinished():
            locks.acquire(self._lock_of(trial)).release()

    def write_best(self) -> None:
        """In the file and the form that Hydra's own Optuna plugin uses."""
        if any(trial.state == TrialState.COMPLETE for trial in self._study.trials):
            best = self._study.optuna.best_trial
            content = {"name": "optuna", "best_params": best.params, "best_value": best.value}
            files.write_text(self._search.folder / "optimization_results.yaml", yaml.safe_dump(content))

    # For a worker: `take`, `start`, `is_pruned` at each rung, `end`, and in any case `release`.

    def take(self, only_abandoned: bool) -> Assignment | None:
        """An abandoned trial, or else one that failed in an earlier launch, or else a new one. None ends the worker."""
        with locks.holding(self._study_lock):
            self._check_space()  # another launch may have changed it while this worker waited to start
            if not self._take_abandoned():
                drawn = None if only_abandoned else self._next_point()
                if drawn is None:
                    return None
                self._lock = locks.acquire(self._lock_of(drawn))
                self._trial = self._study.add(drawn)
        trial = self._trial
        points = [other.params for other in self._study.latest_trials()]
        number = self._study.first_number + points.index(trial.params)
        return Assignment(number, self._search.overrides_for(trial.params), trial.user_attrs.get("pruned_at", END))

    def _take_abandoned(self) -> bool:
        for trial in self._unfinished():
            try:
                self._lock = locks.acquire(self._lock_of(trial), timeout=0)
            except locks.Timeout:
                continue
            if self._study.trials[trial.number].state == TrialState.RUNNING:  # its worker may just have ended it
                self._trial = self._study.reopen(trial.number)
                return True
            self._lock.release()
        return False

    def _next_point(self) -> FrozenTrial | None:
        search, latest = self._search, self._study.latest_trials()
        for trial in latest:
            if trial.number in search.to_retry:
                return trial
        if len(latest) >= search.n_trials:
            return None
        return search.sampler.draw(self._study.current_trials(), search.direction)

    def _unfinished(self) -> list[FrozenTrial]:
        """Those of this folder. A database may also have other folders' trials, whose checkpoints are there."""
        running = [trial for trial in self._study.trials if trial.state == TrialState.RUNNING]
        return [trial for trial in running if self._lock_of(trial).exists()]

    def _lock_of(self, trial: FrozenTrial) -> Path:
        return self._locks / digest([self._search.study_name, trial.params])

    def start(self, folder: Path, note_failure: Callable[[str], None]) -> None:
        """The trial's job is about to run in `folder`. Raise if it would only be killed again, as for its memory."""
        self._folder, trial = folder, self._trial
        starts, job = trial.user_attrs.get("starts", 0), Result.read(folder)
        trial.set_user_attr("starts", starts + 1)
        with locks.holding(self._study_lock):
            folders = [*trial.user_attrs.get("folders", []), path_below(self._search.folder, folder)]
            trial.set_user_attr("folders", folders)
            reinstate(folder)
        if not starts or job.status != "killed":
            return
        kills = [*trial.user_attrs.get("killed_after", []), int(job.updates or 0)]
        trial.set_user_attr("killed_after", kills)
        if kills.count(kills[-1]) >= _MOST_KILLS:
            reason = f"It was killed {_MOST_KILLS} times on the way from update {kills[-1]}, so it is given up."
            if job.goal:
                files.write_json(folder / files.RESULT, {**job.record, "status": "failed", "reason": reason})
            note_failure(f"{folder.name}: {reason}")
            raise _GivenUp(reason)

    def is_pruned(self, rung: float, value: float) -> bool:
        is_pruned = self._study.is_pruned(self._trial, rung, value)
        if is_pruned:
            self._trial.set_user_attr("pruned_at", rung)
        return is_pruned

    def end(self, outcome: dict[str, Any] | Exception) -> None:
        """`outcome` is the job's result, or its error. A sampler avoids pruned points, and ignores failed ones."""
        study = self._study.optuna
        if isinstance(outcome, Exception):
            would_recur = isinstance(outcome, Diverged | _GivenUp)
            study.tell(self._trial, state=TrialState.PRUNED if would_recur else TrialState.FAIL)
        elif outcome["status"] == "finished":
            study.tell(self._trial, outcome[self._search.metric])
        else:
            study.tell(self._trial, state=TrialState.PRUNED)
            if self._search.deletes_losers:
                delete_checkpoints(self._search.folder, Result.read(self._folder))
        self._supersede_earlier_jobs()

    def _supersede_earlier_jobs(self) -> None:
        """Another config gives a point another folder, and another space drops it. Nothing resumes its old job."""
        with locks.holding(self._study_lock):
            used = {name for trial in self._study.trials for name in trial.user_attrs.get("folders", [])}
            in_use = {
                name for trial in self._study.latest_trials() for name in trial.user_attrs.get("folders", [])[-1:]
            }
            for name in used - in_use:
                supersede(self._search.folder / name)

    def release(self) -> None:
        self._lock.release()


class _GivenUp(RunError):
    """A trial is killed whenever it is resumed."""


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _differing(one: dict[str, str], other: dict[str, str]) -> list[str]:
    return [key for key in {**one, **other} if one.get(key) != other.get(key)]
