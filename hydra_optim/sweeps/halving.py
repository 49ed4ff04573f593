"""`hydra/sweeper=halving`: Hydra's grid, launched one rung at a time."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from hydra_optim.config import checks, identity
from hydra_optim.config.compat import BasicSweeper
from hydra_optim.errors import ConfigError, RunError, some
from hydra_optim.sweeps.folder import delete_checkpoints
from hydra_optim.sweeps.ranking import END, Setting
from hydra_optim.sweeps.result import Result, key_of, seed_keys

log = logging.getLogger("hydra_optim")

SWEEPER = "hydra_plugins.hydra_optim.HalvingSweeper"
_HALVING = "hydra/sweeper=halving"
# Hydra 1.4 lets no job change the sweeper's keys, so these reach a job in `hydra.job.env_set`.
_STOP_AT = "HYDRA_OPTIM_STOP_AT"
_JOB_NUMBER = "HYDRA_OPTIM_JOB_NUM"


class CannotHalve(ConfigError):
    """Halving doesn't fit this app or this sweep, so no further job should be tried. Nor does pruning, then."""


@dataclass(frozen=True)
class Rungs:
    """The shares of a run at which settings are compared, and the one at which this job pauses."""

    shares: tuple[float, ...]
    stop_at: float
    required_by: str | None = _HALVING  # None where a job that can't pause may run to its end

    @classmethod
    def read(cls, hydra: Any) -> "Rungs | None":
        """The rungs in a job's Hydra config, or None if its sweeper isn't halving."""
        if hydra.sweeper.get("_target_") != SWEEPER:
            return None
        return cls(tuple(hydra.sweeper.rungs), float(hydra.job.env_set[_STOP_AT]))

    def cannot_pause(self, reason: str) -> None:
        """The job has found that it can't pause. Raise, if it has to."""
        if self.required_by:
            raise CannotHalve(f"{self.required_by} can't be used: {reason}")

    def check_length(self, length: int) -> None:
        if self.shares and _position(self.shares[0], length) >= length:
            self.cannot_pause(f"a run of length {length} is over at the first rung, {self.shares[0]:g}. Lengthen it.")

    def between(self, before: int, now: int, length: int) -> list[float]:
        """The rungs that a loop has passed since it stood at `before`."""
        return [share for share in self.shares if before < _position(share, length) <= now]

    def must_stop(self, judged_at: int, length: int) -> bool:
        return judged_at >= _position(self.stop_at, length)

    def reached(self, result: dict[str, Any]) -> bool:
        """Whether the job with this result has come as far as it should. One killed just there has yet to pause."""
        shares = [rung["share"] for rung in result.get("rungs", []) if rung["rung"] == self.stop_at]
        was_killed_there = result["status"] in ("running", "interrupted") and result.get("share_done") in shares
        return bool(shares) and not was_killed_there


def never_pruned(rung: float, value: float) -> bool:
    """In place of a search's judgement of the metric's `value` at a `rung`."""
    return False


def _position(share: float, length: int) -> int:
    """A share of the run as the nearest whole epoch or step, and at least 1."""
    return max(1, math.floor(share * length + 0.5))


@dataclass(frozen=True)
class GridJob:
    """A point of the grid. Its number and its folder stay the same at every rung, whichever jobs run beside it."""

    number: int
    overrides: tuple[str, ...]
    subdir: str

    def overrides_until(self, rung: float) -> list[str]:
        return [
            *self.overrides,
            f"hydra.sweep.subdir={QuotedString(self.subdir, Quote.single).with_quotes()}",
            f"++hydra.job.env_set={{{_JOB_NUMBER}:{self.number},{_STOP_AT}:{rung}}}",
        ]


_Seeds = tuple[GridJob, ...]  # one setting's jobs


def restore_job_number(config: DictConfig) -> None:
    """A launcher numbers the jobs of each rung anew, but a seed or a path may be made of `${hydra:job.num}`."""
    job = config.hydra.job
    if _JOB_NUMBER not in job.env_set:
        return
    with read_write(job):
        if job.id == str(job.num):  # and not a cluster's own id
            job.id = job.env_set[_JOB_NUMBER]
        job.num = int(job.env_set[_JOB_NUMBER])
    HydraConfig.instance().set_config(config)


class Race:
    """Takes a grid through the rungs, with a Hydra `launcher`. It needs only what the jobs report, and stores nothing.

    `keep` is the share of the settings that goes on from each rung, and `folder` is the sweep's.
    """

    def __init__(self, launcher: Any, folder: Path, keep: float, *, deletes_losers: bool = False):
        self._launcher, self._folder, self._keep, self._deletes_losers = launcher, folder, keep, deletes_losers
        self._lost: set[GridJob] = set()  # those that failed, diverged or were killed
        self.killed: list[str] = []

    def run(self, grid: list[_Seeds], rungs: list[float]) -> None:
        """Run the settings to the first of `rungs`, and the best of them on. If those are all lost, the next best."""
        rung = rungs[0] if rungs else END
        results = self._run_until(rung, [job for seeds in grid for job in seeds])
        if rung == END:
            return
        waiting, unmeasured = self._judge(grid, results, rung)
        while waiting or unmeasured:
            survivors = [waiting.pop(setting) for setting in _best_of(list(waiting), self._keep)]
            going_on, unmeasured = [*survivors, *unmeasured], []
            log.info("Settings that go on from the rung at %g: %d of %d.", rung, len(going_on), len(grid))
            if self._deletes_losers:
                self._delete_checkpoints(list(waiting))
            self.run(going_on, rungs[1:])
            if not all(map(self._lost.intersection, survivors)):
                return

    def _judge(
        self, grid: list[_Seeds], results: dict[GridJob, Result], rung: float
    ) -> tuple[dict[Setting, _Seeds], list[_Seeds]]:
        """The settings that can be compared at `rung`, and those with no value there. One with a lost seed is out."""
        measured, unmeasured = {}, []
        for seeds in grid:
            if self._lost.intersection(seeds):
                continue
            jobs = [results[job] for job in seeds]
            if jobs[0].goal and all(rung in job.rungs for job in jobs):
                measured[Setting(jobs, jobs[0].goal, rung=rung)] = seeds
            else:  # it had passed this rung in a sweep without halving, or it stopped early before the rung
                unmeasured.append(seeds)
        lengths = {score.length or 0 for setting in measured for score in setting.scores.values()}
        if len(lengths) > 1:
            raise CannotHalve(
                f"{_HALVING} can't be used: the jobs have different lengths ({some(sorted(lengths))}). Sweep the "
                "length in a plain grid."
            )
        return measured, unmeasured

    def _run_until(self, rung: float, jobs: list[GridJob]) -> dict[GridJob, Result]:
        """The results of the jobs that weren't lost on the way."""
        if not jobs:
            return {}
        try:
            outcomes = self._launcher.launch([job.overrides_until(rung) for job in jobs], initial_job_idx=0)
        except Exception as error:  # a launcher gives up all its jobs when one is killed
            return self._run_apart_from_killed(rung, jobs, error)
        results = {}
        for job, outcome in zip(jobs, outcomes, strict=True):
            try:
                record = outcome.return_value  # the same on every rank. Hydra raises a job's error here
            except CannotHalve:
                raise
            except Exception:  # the job has reported it
                self._lost.add(job)
            else:
                if record:  # there is none under --explain
                    results[job] = Result(self._folder / job.subdir, record)
        return results

    def _run_apart_from_killed(self, rung: float, jobs: list[GridJob], error: Exception) -> dict[GridJob, Result]:
        """A killed job may have taken its neighbours down. So each is tried alone, and loses if it is killed alone."""
        found = {job: Result.read(self._folder / job.subdir) for job in jobs}
        killed = [job for job in jobs if found[job].status == "killed" and found[job].goal]
        if not killed:
            raise error
        if len(jobs) == 1:
            self._lost.add(jobs[0])
            found[jobs[0]].note_as_lost("It was killed while it ran alone, and so lost. Launch again to resume it.")
            self.killed.append(jobs[0].subdir)
            return {}
        results = {job: result for job, result in found.items() if _has_paused_or_finished(result, rung)}
        others = [job for job in jobs if job not in results and job not in killed]
        for batch in (others, *([job] for job in killed)):
            results.update(self._run_until(rung, batch))
        return results

    def _delete_checkpoints(self, losers: list[Setting]) -> None:
        for setting in losers:
            for job in setting.jobs:
                if job.status == "stopped":
                    delete_checkpoints(self._folder, job)


def _has_paused_or_finished(result: Result, rung: float) -> bool:
    return result.status == "finished" or (result.status == "stopped" and rung in result.rungs)


def _best_of(settings: list[Setting], keep: float) -> list[Setting]:
    """The best `keep` of the settings: at least one, and all that tie with the last of those."""
    best_first = sorted(settings, key=lambda setting: setting.standing)
    standings = {setting.standing for setting in best_first[: max(1, round(len(settings) * keep))]}
    return [setting for setting in best_first if setting.standing in standings]


class HalvingSweeper(Sweeper):
    """Launched again, the sweeper makes the same choices from what the jobs have stored."""

    __module__ = "hydra_plugins.hydra_optim"  # see `register_sweeper`

    def __init__(self, rungs: Sequence[float], keep: float, params: Any = None):
        self._params = params or {}
        self._given = {"rungs": list(rungs), "keep": keep}

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.hydra_context, self.config = hydra_context, config
        self._config, self._loader = config, hydra_context.config_loader
        self._folder = Path(config.hydra.runtime.cwd, config.hydra.sweep.dir)
        self._app = config.hydra.callbacks.hydra_optim  # the arguments of `Setup`
        self._launcher = Plugins.instance().instantiate_launcher(
            hydra_context=hydra_context, task_function=task_function, config=config
        )

    def sweep(self, arguments: list[str]) -> None:
        rungs, keep = checked_rungs_and_keep(**self._given)
        grid = self._grid(arguments)
        OmegaConf.save(self._config, self._folder / "multirun.yaml")
        race = Race(self._launcher, self._folder, keep, deletes_losers=self._app.keep_checkpoints is not None)
        race.run(grid, [] if self._app.explain else rungs)  # without training there is nothing to compare
        if race.killed:
            raise RunError(f"These jobs were killed, and so lost: {some(race.killed)}. Launch again to resume them.")

    def _grid(self, arguments: list[str]) -> list[_Seeds]:
        from_config = [f"{key}={value}" for key, value in self._params.items()]
        swept = OverridesParser.create(config_loader=self._loader).parse_overrides([*from_config, *arguments])
        (points,) = BasicSweeper.split_arguments(swept, None)
        written: Any = OmegaConf.to_container(self._config)
        keys = seed_keys(self._app.seed_key, identity.flatten(written))

        settings = defaultdict(list)
        for number, overrides in enumerate(points):
            without_seed = tuple(text for text in overrides if key_of(text) not in keys)
            settings[without_seed].append(GridJob(number, tuple(overrides), self._subdir_of(number, overrides)))
        return [tuple(jobs) for jobs in settings.values()]

    def _subdir_of(self, number: int, overrides: list[str]) -> str:
        """Composing the job's config also finds a wrong override before anything trains."""
        config = self._loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.id, config.hydra.job.num = str(number), number
        current = HydraConfig.instance()
        before = current.cfg
        current.set_config(config)  # for `${hydra:...}`
        try:
            return str(config.hydra.sweep.subdir)
        finally:
            current.cfg = before


def checked_rungs_and_keep(rungs: Any, keep: Any) -> tuple[list[float], float]:
    share = checks.number(0, 1, above=True, below=True)
    rungs = checks.checked("hydra.sweeper.rungs", rungs, checks.several(share))
    if not rungs or any(later <= earlier for earlier, later in pairwise(rungs)):
        raise ConfigError(f"hydra.sweeper.rungs={rungs} must be rising shares of the run, such as [0.2,0.4].")
    return rungs, checks.checked("hydra.sweeper.keep", keep, share)
