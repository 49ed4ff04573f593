"""What a run has measured: its rows, its best row, and its result.json."""

import math
from collections.abc import Callable
from typing import Any

import torch

from hydra_optim import files
from hydra_optim.errors import ConfigError, diverged, some, suggest, warn
from hydra_optim.runs.app import RESERVED_NAMES
from hydra_optim.runs.folder import RunFolder
from hydra_optim.runs.job import Job
from hydra_optim.runs.progress import Progress

Row = dict[str, Any]
_POSITION_KEYS = ("kind", "epoch", "update")


class Logbook:
    """Every rank has a logbook. Only the first rank's gets the rows, and its progress is sent to the others."""

    def __init__(self, job: Job, folder: RunFolder):
        self._job, self._app, self._folder = job, job.app, folder
        self.progress = Progress()
        self.length: int | None = None  # of the loop, once it has started
        self.counts_epochs = False
        self.patience: int | None = None
        self._warned_of_patience = False
        self.listeners: list[Callable[[Row], Any]] = []
        self.early_rows: list[Row] = []  # logged before the loop started
        self.unjudged: Row | None = None  # the last row with the metric, until `judge` has seen it
        self.notes: dict[str, Any] = {}
        # The keys of result.json that say what was run.
        self.facts: dict[str, Any] = {
            "command": job.command_to_repeat(),
            "overrides": job.overrides,
            "arguments": job.arguments,
            "choices": job.choices,
            **job.describe_config(),
            "data": None,
            "resumed_from": None,
        }

    def add(self, values: dict[str, Any]) -> None:
        metric, progress = self._app.metric, self.progress
        numbers = {name: self._as_number(name, value) for name, value in values.items()}
        kind = "epoch" if metric in numbers else "train"
        row = {"kind": kind, "epoch": None, "update": 0, **numbers}
        # An app's own `epoch` or `update` is used only where we don't count them.
        row["epoch"] = self._current_epoch() or row["epoch"]
        row["update"] = progress.updates or row["update"]
        progress.latest.update({name: value for name, value in numbers.items() if name not in _POSITION_KEYS})
        progress.rows += 1
        if self.length is None:
            self.early_rows.append(row)
        elif metric in numbers:
            self.unjudged = {**row, "update": progress.updates}
        if self._folder.writable:
            self._folder.add_row(files.METRICS, row)
            for listener in self.listeners:
                listener(dict(row))

    def count_update(self, *_: Any) -> None:
        """An optimizer's step hook."""
        self.progress.updates += 1

    def leave_best(self, *_: Any) -> None:
        """The weights have moved on. This is every kept optimizer's step hook."""
        self.progress.is_at_best = False

    def set_final(self, values: dict[str, Any]) -> None:
        """What the app's function returned goes into the result, and is no row."""
        self.progress.latest.update({name: self._as_number(name, value) for name, value in values.items()})

    def note(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self._check_name(name)
            self.notes[name] = value if isinstance(value, str) else self._as_number(name, value)

    def _check_name(self, name: str) -> None:
        if name in RESERVED_NAMES or name == f"best_{self._app.metric}":
            raise ConfigError(f"{name} is a key of result.json, so no value of yours can have that name.")

    def add_layer_row(self, row: Row) -> None:
        self.progress.layer_rows += 1
        if self._folder.writable:
            self._folder.add_row(files.LAYERS, row)

    def _current_epoch(self) -> int | None:
        """The epoch of a row logged now, counted from 1. Rows after the loop belong to its last epoch."""
        if not self.counts_epochs:
            return None
        return self.progress.done if self.loop_has_ended() else self.progress.done + 1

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
            raise diverged(self.progress.updates, f"{name} is {value}")
        return None  # JSON has no NaN

    def judge(self) -> bool:
        """Count the newly logged metric towards halving and early stopping. Returns whether it is a new best."""
        row, progress, metric = self.unjudged, self.progress, self._app.metric
        if row is None or self.length is None:
            return False
        self.unjudged = None
        if rungs := self._job.rungs:
            measured = {"share": progress.done / self.length, "epoch": row["epoch"], "value": row[metric]}
            measured["tie_break"] = progress.latest.get(self._app.tie_break or "")
            passed = rungs.between(progress.judged_at, progress.done, self.length)
            progress.rungs += [{"rung": rung, "length": self.length, **measured} for rung in passed]
        progress.judged_at = progress.done

        # A metric from the middle of an epoch is of weights that are gone, so best.pt can't hold them.
        if row["update"] != progress.updates:
            self._warn_if_early_stopping_is_blind()
            return False
        if progress.best is not None and self._app.gain(row[metric], over=progress.best[metric]) <= 0:
            progress.stalled += 1
            return False
        progress.best, progress.stalled, progress.is_at_best = row, 0, True
        return True

    def _warn_if_early_stopping_is_blind(self) -> None:
        if self.patience is not None and not self._warned_of_patience:
            self._warned_of_patience = True
            warn(
                f"{self._app.metric} was logged before the last update of its epoch or step, so it doesn't count "
                "towards patience or best.pt. Evaluate and log after the update."
            )

    def loop_has_ended(self) -> bool:
        return self.is_complete() or self.is_at_rung()

    def is_complete(self) -> bool:
        if self.length is None:
            return False
        out_of_patience = self.patience is not None and self.progress.stalled >= self.patience
        return self.progress.done >= self.length or out_of_patience

    def is_at_rung(self) -> bool:
        rungs = self._job.rungs
        if rungs is None or self.length is None:
            return False
        return rungs.must_stop(self.progress.judged_at, self.length)

    def never_logged(self) -> str:
        """The message for a metric that has no value yet."""
        metric, logged = self._app.metric, list(self.progress.latest)
        if not logged:
            return f"The metric {metric} hasn't been logged. Call run.log({metric}=...), or return it from main."
        hint = suggest(metric, logged) if len(logged) > 1 else ""
        return f"The metric {metric} hasn't been logged, only {some(logged, 8)}. {hint}".strip()

    def result(self, status: str, **more: Any) -> dict[str, Any]:
        """The content of result.json."""
        app, progress = self._app, self.progress
        best = progress.best or {}
        null_until_logged = dict.fromkeys(name for name in (app.metric, app.tie_break) if name)
        summary = {f"best_{app.metric}": best.get(app.metric), "best_epoch": best.get("epoch")}
        summary["epochs"] = progress.done if self.counts_epochs else None
        latest = progress.latest
        if self.patience is not None:  # with early stopping, best.pt is what the run is for
            latest = {**latest, **{name: value for name, value in best.items() if name not in _POSITION_KEYS}}
        measures = {**null_until_logged, **summary, **self.notes, **latest}
        return {
            "version": files.RESULT_VERSION,
            "status": status,
            **more,
            **measures,
            "updates": progress.updates,
            "share_done": progress.done / self.length if self.length else None,
            "rungs": progress.rungs,
            "threads": torch.get_num_threads(),
            "shared": self._job.parallel != 1,
            "metric": app.metric,
            "mode": app.mode,
            "tie_break": app.tie_break,
            "seed_key": app.seed_key,
            "measures": list(measures),
            **self.facts,
        }
