"""`load_sweep`: a sweep's results, for a script or a notebook. It loads torch only for checkpoints."""

import functools
import html
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra_optim import checkpoint_files, files
from hydra_optim.config import identity
from hydra_optim.errors import ConfigError
from hydra_optim.report.tables import as_lines, printable, ranking_table
from hydra_optim.report.verdict import cautions, progress, verdict
from hydra_optim.sweeps.folder import has_checkpoints
from hydra_optim.sweeps.ranking import Ranking, Setting, Sweep
from hydra_optim.sweeps.result import Result

if TYPE_CHECKING:
    from torch import Tensor

Row = dict[str, Any]


def load_sweep(*folders: str | os.PathLike[str]) -> "SweepResults":
    """Read one or more sweeps as they stand, also while they run, and rank them together. It writes nothing.

    Args:
        folders: Each is a `hydra.sweep.dir`, or any folder with runs below it.

    Returns:
        The results: `jobs`, `curves` and `ranking` are lists of flat dicts, as `pandas.DataFrame` takes them, and
        `best` is the winner, with `overrides`, `folder` and `weights()`. A notebook shows it as a table.
    """
    if not folders or not all(isinstance(folder, str | os.PathLike) for folder in folders):
        raise ConfigError('load_sweep takes folders, as in load_sweep("sweep", "other"). Put a * before a list.')
    return SweepResults(Sweep.join([Path(folder).expanduser().absolute() for folder in folders]))


class SweepResults:
    """What `load_sweep` gives. In a row, a logged number that has the name of a config key is `name (result)`."""

    def __init__(self, sweep: Sweep):
        self._sweep = sweep

    @functools.cached_property
    def jobs(self) -> list[Row]:
        """A row a job: `job`, `status`, `reason`, `folder`, its last numbers, its options, and its whole config."""
        rows = []
        for job in self._sweep.jobs:
            own = {"job": self._sweep.name_of(job), "status": job.status, "reason": job.reason}
            numbers = {**job.measures, "updates": job.updates}
            config = {**self._swept_values(job), **_options_of(job), **identity.flatten(job.config)}
            rows.append(_as_row({**own, "folder": str(job.folder)}, config, numbers))
        return rows

    @functools.cached_property
    def curves(self) -> list[Row]:
        """A row for each `run.log` of each job: `job`, the swept keys, the seed, `epoch`, `update` and the numbers."""
        rows = []
        for job in self._sweep.jobs:
            own, swept = {"job": self._sweep.name_of(job)}, self._swept_values(job)
            for logged in files.read_rows(job.folder / files.METRICS):
                logged.pop("version", None)
                rows.append(_as_row(own, swept, logged))
        return rows

    def _swept_values(self, job: Result) -> Row:
        """As the job's config has them, so that rows can be matched with `==`."""
        values = {}
        for key in (*self._sweep.differences.keys, *job.seed_keys[-1:]) if job.goal else ():
            value = identity.value_at(job.config, key)
            values[key] = value if isinstance(value, int | float) else job.resolved_value(key)
        return values

    @functools.cached_property
    def settings(self) -> list["SettingResults"]:
        """All settings, with the best first."""
        if not self._sweep.rankings:
            return []
        ranking = self._sweep.ranking
        return [SettingResults(setting, ranking, place) for place, setting in enumerate(ranking.settings, 1)]

    @property
    def ranking(self) -> list[Row]:
        """A row a setting, with the best first: `rank`, the swept keys, the metric's mean, `spread` and `seeds`."""
        rows = []
        for shown in self.settings:
            setting, goal = shown._setting, self._sweep.ranking.goal
            own = {"rank": shown.rank, "folder": str(shown.folder)}
            values = self._swept_values(shown._job)
            numbers = {goal.metric: setting.mean, "spread": setting.spread, "seeds": len(setting.scores)}
            if goal.tie_break:
                numbers[goal.tie_break] = setting.tie_break
            numbers["stopped_at"] = setting.stopped_at.share if setting.stopped_at else None
            rows.append(_as_row(own, {key: values[key] for key in setting.values}, numbers))
        return rows

    @property
    def best(self) -> "SettingResults":
        """The winner. It is an error while no job has finished."""
        return SettingResults(self._sweep.best, self._sweep.ranking, place=1)

    def best_by(self, key: str) -> dict[Any, "SettingResults"]:
        """The best setting at each value of a key or config group, such as `model.name`."""
        shown = {setting._setting: setting for setting in self.settings}
        return {value: shown[setting] for (value,), setting in self._sweep.ranking.best_by([key]).items()}

    def __repr__(self) -> str:
        tables = [line for ranking in self._sweep.rankings for line in as_lines(ranking_table(ranking))]
        return "\n".join([*tables, *self._remarks()])

    def _repr_html_(self) -> str:
        tables = [line for ranking in self._sweep.rankings for line in as_lines(ranking_table(ranking), "html")]
        return "\n".join([*tables, *(f"<p>{html.escape(line)}</p>" for line in self._remarks())])

    def _remarks(self) -> list[str]:
        verdicts = [line for ranking in self._sweep.rankings for line in verdict(ranking)]
        return list(map(printable, [progress(self._sweep), *cautions(self._sweep), *verdicts]))


def _options_of(job: Result) -> Row:
    return {group: option for group, option in job.choices.items() if option is not None}


def _as_row(own: Row, config: Row, numbers: Row) -> Row:
    """No value is lost where two have one name."""
    row = {**own, **{f"{key} (config)" if key in own else key: value for key, value in config.items()}}
    return row | {f"{name} (result)" if name in row else name: value for name, value in numbers.items()}


class SettingResults:
    """The jobs that differ only in their seed.

    `mean` and `spread` are the metric's, over the seeds. `rank` counts from 1, and is None until a seed has finished.
    `values` has the keys that tell settings apart, and `folders` has each seed's folder. `folder`, `overrides`,
    `command` and `config` are those of one job: the first seed that still has its checkpoints.
    """

    def __init__(self, setting: Setting, ranking: Ranking, place: int):
        self._setting, self._metric = setting, ranking.goal.metric
        self._job = job = setting.main_job
        self.rank = place if setting.finished else None
        self.values, self.mean, self.spread = setting.values, setting.mean, setting.spread
        self.folders = {repeat.seed: repeat.folder for repeat in setting.seeds}
        self.folder, self.overrides, self.command, self.config = job.folder, job.overrides, job.command, job.config

    def weights(self, which: str = "best", *, name: str = "model", seed: Any = None) -> "dict[str, Tensor]":
        """The model's state dict, on the CPU. With `optimizer.ema_decay`, it is the weight average.

        Args:
            which: `best` for the epoch with the best metric, or `last` for the end of training.
            name: Where the run has several models, one's name in `run.keep`; or the name of a peft adapter.
            seed: Another seed than that of `folder`.

        Returns:
            What `load_state_dict` takes. With peft under transformers' `Trainer`, the adapter alone, which
            `peft.set_peft_model_state_dict` takes.
        """
        path = self._checkpoint_of_run(which, seed)
        from hydra_optim.runs.weights import read_weights

        return read_weights(path, name)

    def checkpoint(self, which: str = "best", *, seed: Any = None) -> Path:
        """The path that `weights` reads. After `run.fit`, it is for `from_pretrained` or `load_from_checkpoint`."""
        path = self._checkpoint_of_run(which, seed)
        from hydra_optim.runs.weights import checkpoint_with_model

        return checkpoint_with_model(path)

    def _checkpoint_of_run(self, which: str, seed: Any) -> Path:
        if which not in ("best", "last"):
            raise ConfigError(f"which={which!r} must be 'best' or 'last'. For another model, give name={which!r}.")
        jobs = {job.seed: job for job in self._setting.seeds}
        if seed is not None and seed not in jobs:
            raise ConfigError(f"This setting has no seed {seed!r}, only {list(jobs)}.")
        job = self._job if seed is None else jobs[seed]
        # A metric that is logged only after the loop has measured the last weights.
        has_a_best = (job.folder / checkpoint_files.BEST).exists() or job.number(f"best_{self._metric}") is not None
        path = job.folder / (checkpoint_files.BEST if which == "best" and has_a_best else checkpoint_files.LAST)
        if path.exists():
            return path
        if has_checkpoints(job.folder):
            raise ConfigError(f"{path} is gone. Put it back, or ask for the other one of 'best' and 'last'.")
        if job.share_done is None and not has_a_best:
            raise ConfigError(f"{job.folder} has no checkpoint: its app didn't train with run.epochs or run.fit.")
        raise ConfigError(
            f"{job.folder} has no checkpoints, as after --keep-checkpoints. Repeat it with its `command`."
        )

    def __repr__(self) -> str:
        return printable(f"<{self._setting.label}: {self._metric} {self.mean}, in {self.folder}>")
