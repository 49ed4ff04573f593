"""`--top N`: a sweep's best settings again, each with the overrides that were typed."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from hydra.plugins.sweeper import Sweeper
from omegaconf import OmegaConf

from hydra_optim import environment, files
from hydra_optim.config import identity
from hydra_optim.config.compat import BasicSweeper
from hydra_optim.errors import ConfigError, some
from hydra_optim.sweeps.differences import changed_keys, is_same_job
from hydra_optim.sweeps.folder import UNFINISHED_TOP, read_first_launch
from hydra_optim.sweeps.ranking import Ranking, Setting, Sweep
from hydra_optim.sweeps.result import Objective, Result, is_hydras_own, key_of

log = logging.getLogger("hydra_optim")

_FOLDER_KEY = "hydra.sweep.dir"


@dataclass
class Leaders:
    """The settings that a launch runs again. They are chosen before Hydra starts, which needs their config files."""

    folder: Path
    settings: list[Setting]
    given: list[str]  # the typed overrides, without Hydra's own
    ignored_keys: Sequence[str]  # the app's today, which may be more than when the sweep ran
    record: dict[str, Any]  # for top.json

    @classmethod
    def choose(
        cls, program: Sequence[str], count: int, overrides: list[str], goal: Objective, ignored_keys: Sequence[str]
    ) -> "Leaders":
        """`overrides` are all that were typed, and `program`, `goal` and `ignored_keys` are the app's."""
        parsed = {text: _parse(text) for text in overrides if "glob(" not in text}
        sweep = _read_sweep(_sweep_folder(list(parsed.values())))
        ranking = _ranking_for(sweep, goal)
        given = [text for text in overrides if not is_hydras_own(text)]
        request = [count, *sorted(text for text in given if not identity.is_under(key_of(text), ignored_keys))]

        record = files.read_json(sweep.folder / UNFINISHED_TOP) or {}
        by_name = {sweep.name_of(job): setting for setting in ranking.settings for job in setting.jobs}
        if record.get("request") == request and by_name.keys() >= set(record.get("jobs") or [""]):
            settings = [by_name[name] for name in record["jobs"]]
            return cls(sweep.folder, settings, given, ignored_keys, {**record, "goes_on": True})

        for text in given:
            _check_given(text, parsed.get(text), ranking)
        settings = _best_settings(ranking, count, replaced_keys=list(map(key_of, given)))
        if not settings:
            raise ConfigError(f"--top has nothing to choose from: no job in {sweep.folder} has a result yet.")
        names = [sweep.name_of(setting.main_job) for setting in settings]
        # The sweeper's keys do nothing here, and its storage may have a password.
        typed = [text for text in overrides if not key_of(text).startswith("hydra.sweeper.")]
        command = [*program, "-m", "--top", str(count), *typed]
        record = {"version": files.VERSION, "request": request, "command": command, "jobs": names}
        record["first_number"] = len(sweep.jobs)
        return cls(sweep.folder, settings, given, ignored_keys, record)

    @property
    def hydra_flags(self) -> list[str]:
        """Those with which the sweep found its config files."""
        return list(self.settings[0].main_job.record.get("arguments") or [])

    @property
    def first_overrides(self) -> list[str]:
        """For Hydra to compose the launch's own config, which may need a choice that only the sweep's command had."""
        sweeper = f"{TopSweeper.__module__}.{TopSweeper.__name__}"
        own = self.overrides_for(self.settings[0].main_job)
        return [*own, f"hydra.sweeper._target_={sweeper}", "++hydra.sweeper._recursive_=false"]

    def jobs_to_repeat(self, setting: Setting) -> list[Result]:
        """If seeds are given, one job stands for the setting. Otherwise each of its seeds runs again."""
        has_seeds = not set(setting.main_job.seed_keys).isdisjoint(map(key_of, self.given))
        return [setting.main_job] if has_seeds else setting.seeds

    def overrides_for(self, job: Result) -> list[str]:
        """The job's own overrides, with the given ones in place of those for the same keys."""
        given_keys = set(map(key_of, self.given))
        added = {key_of(text) for text in job.overrides if text.startswith("+")}  # so the config itself lacks them
        overrides = [text for text in job.overrides if key_of(text) not in given_keys]
        for text in self.given:
            needs_plus = key_of(text) in added and not text.startswith(("+", "~"))
            overrides.append(f"+{text}" if needs_plus else text)
        return overrides


def _parse(text: str) -> Override:
    return OverridesParser.create().parse_overrides([text])[0]  # unlike `parse_override`, its error names the text


def _sweep_folder(overrides: list[Override]) -> Path:
    values = [override.value() for override in overrides if override.key_or_group == _FOLDER_KEY]
    if not values:
        raise ConfigError(f"--top needs the folder of the sweep to choose from. Add {_FOLDER_KEY}=FOLDER.")
    return Path(OmegaConf.create({"folder": str(values[-1])}).folder).absolute()  # it may read the environment


def _read_sweep(folder: Path) -> Sweep:
    if read_first_launch(folder) is None:
        raise ConfigError(
            f"--top has nothing to choose from: no sweep has run in {folder}. Check {_FOLDER_KEY}, or run the sweep "
            "first, without --top."
        )
    return Sweep.read(folder)


def _ranking_for(sweep: Sweep, goal: Objective) -> Ranking:
    for ranking in sweep.rankings:
        if str(ranking.goal) == str(goal):
            return ranking
    if not sweep.rankings:
        raise ConfigError(f"--top has nothing to choose from: no job in {sweep.folder} has a result yet.")
    raise ConfigError(
        f"{sweep.folder} is ranked by the {sweep.rankings[0].goal}, and this app by the {goal}. Use --top with the "
        "app that ran the sweep."
    )


def _check_given(text: str, override: Override | None, ranking: Ranking) -> None:
    """`override` is None for a `glob`. These mistakes come of adding `--top` to the sweep's own command."""
    if key_of(text) in ranking.keys and (override is None or override.is_sweep_override()):
        raise ConfigError(
            f"--top takes {key_of(text)} from the best settings, since the sweep has varied it. Leave out {text}, or "
            "give one value for all of them."
        )
    if override is not None and override.is_interval_sweep():
        raise ConfigError(f"--top doesn't search, so it can't draw from {text}. List the values, with commas.")


def _best_settings(ranking: Ranking, count: int, replaced_keys: list[str]) -> list[Setting]:
    """Stopped settings count too, since halving leaves only one. Two that differ only in replaced keys are one."""
    distinct: dict[tuple[Any, ...], Setting] = {}
    for setting in ranking.settings:
        if setting.scores:
            values = tuple(value for key, value in setting.values.items() if key not in replaced_keys)
            distinct.setdefault(values, setting)
    return list(distinct.values())[:count]


class TopSweeper(Sweeper):
    """Takes the place of whichever sweeper the config has, and ignores its keys."""

    __module__ = "hydra_plugins.hydra_optim"  # see `register_sweeper`

    leaders: ClassVar[Leaders]  # set before Hydra starts

    def __init__(self, **_: Any):
        pass

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.hydra_context, self.config = hydra_context, config
        self._config, self._loader = config, hydra_context.config_loader
        self._launcher = Plugins.instance().instantiate_launcher(
            hydra_context=hydra_context, task_function=task_function, config=config
        )

    def sweep(self, arguments: list[str]) -> None:
        leaders = self.leaders
        jobs = [
            overrides
            for setting in leaders.settings
            for job in leaders.jobs_to_repeat(setting)
            for overrides in self._repeats_of(job, setting)
        ]
        unfinished = leaders.folder / UNFINISHED_TOP
        keeps_record = environment.rank() == 0 and not self._config.hydra.callbacks.hydra_optim.explain
        if keeps_record:
            files.write_json(unfinished, leaders.record)
        if leaders.record.get("goes_on"):
            log.info("The same --top has jobs left, so it goes on. To choose anew, delete %s.", unfinished)
        log.info("The best settings, in %d job(s): %s.", len(jobs), "; ".join(one.label for one in leaders.settings))

        outcomes = self._launcher.launch(jobs, initial_job_idx=leaders.record.get("first_number", 0))
        failed = [outcome for outcome in outcomes if outcome.status != JobStatus.COMPLETED]
        if keeps_record and all(map(_has_diverged, failed)):
            unfinished.unlink(missing_ok=True)
        for outcome in failed:
            _ = outcome.return_value  # Hydra raises the job's error here

    def _repeats_of(self, job: Result, setting: Setting) -> list[list[str]]:
        """The overrides of each job that `job` gives rise to. Composing them finds a mistake before any trains."""
        self._check_that_config_is_unchanged(job)
        parser = OverridesParser.create(config_loader=self._loader)
        (points,) = BasicSweeper.split_arguments(parser.parse_overrides(self.leaders.overrides_for(job)), None)
        repeats = []
        for overrides in points:
            new = self._composed(overrides)
            # A job that the setting already has keeps its folder, however the sweep named that.
            same = [old for old in (*setting.seeds, *setting.jobs) if is_same_job(new, old, self.leaders.ignored_keys)]
            if same:
                name = QuotedString(same[0].folder.relative_to(self.leaders.folder).as_posix(), Quote.single)
                overrides.append(f"hydra.sweep.subdir={name.with_quotes()}")
            repeats.append(overrides)
        return repeats

    def _composed(self, overrides: list[str]) -> Result:
        return Result.composed(self.leaders.folder, self._loader.load_sweep_config(self._config, list(overrides)))

    def _check_that_config_is_unchanged(self, job: Result) -> None:
        free_keys = [*self.leaders.ignored_keys, *map(key_of, self.leaders.given)]
        if changed := changed_keys(self._composed(job.overrides), job, free_keys):
            raise ConfigError(
                f"The config has changed since {job.folder.name} ran, in {some(changed)}, so --top would run another "
                f"setting. Put it back, or give the value that you mean: {changed[0]} was "
                f"{json.dumps(identity.value_at(job.config, changed[0]))}."
            )


def _has_diverged(outcome: Any) -> bool:
    """Such a job has its answer. Any other that failed is tried again."""
    return Result.read(Path(outcome.hydra_cfg.hydra.runtime.output_dir)).status == "diverged"
