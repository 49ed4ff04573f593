"""What a run has measured: checking the numbers that an app logs, and making its rows and its result.json."""

import math
from collections.abc import Callable
from typing import Any

import torch

from hydra_optim import files
from hydra_optim.distributed import Ranks
from hydra_optim.errors import ConfigError, RunError, diverged, some, suggest
from hydra_optim.runs.app import RESERVED_NAMES
from hydra_optim.runs.folder import RunFolder
from hydra_optim.runs.job import Job
from hydra_optim.runs.progress import Progress, Row

_SAME_ON_ALL_RANKS = 1e-5  # ranks that compute one number may round it differently


class Logbook:
    """Every rank has a logbook, and only the first rank's writes. `agree` gives the others its progress."""

    def __init__(self, job: Job, ranks: Ranks, folder: RunFolder, progress: Progress):
        self._job, self._app, self._ranks, self._folder, self._progress = job, job.app, ranks, folder, progress
        self.listeners: list[Callable[[Row], Any]] = []
        self.early_rows: list[Row] = []  # logged before the loop started
        self._notes: dict[str, Any] = {}
        # What this rank has to tell the others.
        self._own_metric: tuple[int, float] | None = None  # the update, and the metric's value there
        self._own_error: Exception | None = None
        # The keys of result.json and of each checkpoint that say what was run.
        self.identity: dict[str, Any] = {**job.describe_config(), "data": None}
        # The keys of result.json that say how it was launched.
        self.launch: dict[str, Any] = {
            "command": job.command_to_repeat(),
            "overrides": job.overrides,
            "arguments": job.arguments,
            "choices": job.choices,
            "resumed_from": None,
        }

    def go_on_from(self, record: dict[str, Any]) -> None:
        """The run's earlier result or checkpoint knows what other code has trained it."""
        self.identity["code"] = list(dict.fromkeys([*record.get("code", ()), *self.identity["code"]]))

    def add_row(self, values: dict[str, Any]) -> None:
        if (numbers := self._checked(values)) is None:
            return
        row = self._progress.add_row(numbers)
        if not self._progress.started:
            self.early_rows.append(row)
        if self._folder.writable:
            try:
                self._folder.add_row(files.METRICS, row)
            except RunError as error:
                self._raise_together(error)
            for listener in self.listeners:
                listener(dict(row))

    def add_layer_row(self, row: Row) -> None:
        self._progress.layer_rows += 1
        if self._folder.writable:
            self._folder.add_row(files.LAYERS, row)

    def add_returned(self, returned: Any) -> None:
        """What the app's function returned goes into the result, and is no row."""
        values = returned if isinstance(returned, dict) else {self._app.metric: returned}
        self._progress.add_numbers(self._checked(values) or {})

    def note(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self._check_name(name)
            self._notes[name] = value if isinstance(value, str) else self._as_number(name, value)

    def _checked(self, values: dict[str, Any]) -> dict[str, Any] | None:
        try:
            numbers = {name: self._as_number(name, value) for name, value in values.items()}
        except (ConfigError, RunError) as error:
            self._raise_together(error)
            return None
        if (metric := numbers.get(self._app.metric)) is not None:
            self._own_metric = self._progress.updates, metric
        return numbers

    def _raise_together(self, error: Exception) -> None:
        """Apps often log on one rank alone. So with several ranks, an error is held until `agree` raises it on all."""
        if self._ranks.size == 1:
            raise error
        self._own_error = self._own_error or error

    def is_free(self, name: str) -> bool:
        """Whether a logged number may have this name."""
        return name not in (*RESERVED_NAMES, *self.identity, "drawn_seed", f"best_{self._app.metric}")

    def _check_name(self, name: str) -> None:
        if not self.is_free(name):
            raise ConfigError(f"{name} is a key of result.json, so no value of yours can have that name.")

    def _as_number(self, name: str, value: Any) -> int | float | None:
        is_metric = name == self._app.metric
        self._check_name(name)
        if value is None and not is_metric:
            return None
        if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:  # a tensor, or NumPy's
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, int | float):
            shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
            raise ConfigError(f"{name} must be one number, but is a {type(value).__name__}{shape}.")
        if math.isfinite(value):
            return value
        if is_metric:
            raise diverged(self._progress.updates, f"{name} is {value}")
        return None  # JSON has no NaN

    @property
    def has_news(self) -> bool:
        """Whether the ranks need to `agree`."""
        return self._own_metric is not None or self._own_error is not None

    def agree(self) -> ConfigError | None:
        """Take the first rank's progress. If the ranks logged different metrics, drop them and give the error."""
        own_metric, self._own_metric = self._own_metric, None
        if self._ranks.size == 1:
            return None
        progress, name = self._progress, self._app.metric
        states, metrics, errors = zip(
            *self._ranks.gather((progress.state_dict(), own_metric, self._own_error)), strict=True
        )
        if error := next(filter(None, errors), None):
            raise error
        progress.load_state_dict(states[0])
        values = [value for update, value in filter(None, metrics) if metrics[0] and update == metrics[0][0]]
        if all(math.isclose(value, values[0], rel_tol=_SAME_ON_ALL_RANKS) for value in values):
            return None
        progress.unjudged = progress.latest[name] = None
        return ConfigError(
            f"The ranks logged different values of {name}: {some(f'{value:g}' for value in values)}. Reduce it over "
            "the ranks first, as with torch.distributed.all_reduce, or evaluate all the data on the first rank and "
            "log only there."
        )

    def check_metric(self, is_overdue: bool) -> None:
        """At the run's end: refuse a result that has no metric, or one that measured weights from long ago."""
        progress, metric, unit = self._progress, self._app.metric, self._progress.goal.unit
        if progress.outcome.get(metric) is None:
            raise ConfigError(self.never_logged())
        if is_overdue:
            when = f"in {unit} {progress.measured_at}" if progress.measured_at else "before the loop"
            raise ConfigError(
                f"{metric} was last logged {when}, and the run has trained until {unit} {progress.done}, so that value "
                "isn't its result. Log it after the loop too, and run the same command again: the checkpoint is kept."
            )

    def never_logged(self) -> str:
        """The message for a metric that has no value yet."""
        metric = self._app.metric
        logged = [name for name in self._progress.latest if name != metric]
        if not logged:
            argument = f"{metric}=..." if metric.isidentifier() else f"**{{{metric!r}: ...}}"
            return f"The metric {metric} hasn't been logged. Call run.log({argument}), or return it from main."
        hint = suggest(metric, logged) if len(logged) > 1 else ""
        return f"The metric {metric} hasn't been logged, only {some(logged, 8)}. {hint}".strip()

    def result(self, status: str, **more: Any) -> dict[str, Any]:
        """The content of result.json."""
        app, progress, goal = self._app, self._progress, self._progress.goal
        best = progress.best or {}
        null_until_logged = dict.fromkeys(name for name in (app.metric, app.tie_break) if name)
        summary = {f"best_{app.metric}": best.get(app.metric), "best_epoch": best.get("epoch")}
        summary["epochs"] = progress.done if goal.counts_epochs else None
        measures = {**null_until_logged, **summary, **self._notes, **progress.outcome}
        return {
            "version": files.RESULT_VERSION,
            "status": status,
            **more,
            **measures,
            "updates": progress.updates,
            "share_done": progress.done / goal.length if goal.length else None,
            "rungs": progress.rungs,
            "threads": torch.get_num_threads(),
            "shared": self._job.parallel != 1,
            "metric": app.metric,
            "mode": app.mode,
            "tie_break": app.tie_break,
            "seed_key": app.seed_key,
            "measures": list(measures),
            "drawn_seed": progress.drawn_seed,
            **self.launch,
            **self.identity,
        }
