"""Where a run stands, and what it should do next. Nothing here knows who writes the checkpoints."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from hydra_optim.runs.app import App
from hydra_optim.sweeps.halving import Rungs, never_pruned

Row = dict[str, Any]
POSITION_KEYS = ("kind", "epoch", "update")  # of a row; the others are what was logged


@dataclass(frozen=True)
class Goal:
    """What a run aims at. It has a length once its loop has started."""

    app: App
    rungs: Rungs | None = None
    length: int | None = None  # in the loop's own unit, epochs or steps
    counts_epochs: bool = False
    patience: int | None = None

    @property
    def unit(self) -> str:
        return "epoch" if self.counts_epochs else "step"


@dataclass(frozen=True)
class Decision:
    save: bool  # write a checkpoint now
    is_best: bool  # that checkpoint is the best so far
    stop: bool  # the loop has ended


@dataclass
class Progress:
    """Every field but `goal` is part of each checkpoint."""

    goal: Goal
    done: int = 0  # in the loop's own unit
    share_of_current: float | None = 0  # how much of the next epoch is done too; None if that isn't known
    updates: int = 0  # calls of `optimizer.step`, the skipped ones included
    any_update_applied: bool = False
    drawn_seed: int | None = None  # where the config has no seed
    rows: int = 0  # of metrics.jsonl
    layer_rows: int = 0  # of layers.jsonl
    latest: dict[str, Any] = field(default_factory=dict)  # each logged number's last value
    measured_at: int = 0  # the epoch or step, from 1, in which the metric was last logged
    longest_gap: int = 0  # between two such epochs or steps
    unjudged: Row | None = None  # the last row with the metric, until `report` has seen it
    judged_at: int = 0  # the value of `done` when the metric was last compared with the best
    best: Row | None = None  # the row with the best metric, whose weights are in the best checkpoint
    is_at_best: bool = False  # the weights are still those that the best row measured
    stalled: int = 0  # evaluations in a row without a new best
    was_stopped: bool = False  # by a framework, as its early stopping does
    rungs: list[dict[str, Any]] = field(default_factory=list)  # the metric at each rung of successive halving

    @property
    def position(self) -> float | None:
        return None if self.share_of_current is None else self.done + self.share_of_current

    def state_dict(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "goal"}
        return {**copy.deepcopy(state), "metric": self.goal.app.metric}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        fields, metric = copy.deepcopy(state), self.goal.app.metric
        has_same_metric = fields.pop("metric") == metric
        vars(self).update(vars(Progress(self.goal, **fields)))
        if not has_same_metric:  # as after a spelling mistake. When this one was logged isn't known
            self.measured_at, self.unjudged = self.done, None
        if self.best and metric not in self.best:
            self.forget_best()

    @property
    def started(self) -> bool:
        return self.goal.length is not None

    @property
    def is_complete(self) -> bool:
        length, patience = self.goal.length, self.goal.patience
        is_out_of_patience = patience is not None and self.stalled >= patience
        return length is not None and (self.done >= length or is_out_of_patience or self.was_stopped)

    @property
    def is_paused(self) -> bool:
        """Whether halving or pruning has ended the loop before its end."""
        rungs, length = self.goal.rungs, self.goal.length
        if rungs is None or length is None or self.is_complete:
            return False
        return rungs.must_stop(self.judged_at, length)

    @property
    def has_ended(self) -> bool:
        return self.is_complete or self.is_paused

    @property
    def current(self) -> int:
        """The epoch or step that is under way, from 1. What comes after the loop belongs to its last one."""
        return self.done if self.has_ended else self.done + 1

    @property
    def outcome(self) -> dict[str, Any]:
        """The numbers that are the run's result if it ends here. With early stopping, they are the best row's."""
        if self.goal.patience is None or self.best is None:
            return self.latest
        return {**self.latest, **_numbers_of(self.best)}

    @property
    def metric_is_overdue(self) -> bool:
        """Whether the app has stopped logging the metric: at its slowest pace so far, it would have done so again."""
        return self.done - self.measured_at >= max(self.longest_gap, 1)

    def add_row(self, numbers: dict[str, Any]) -> Row:
        has_metric = self.goal.app.metric in numbers
        row = {"kind": "epoch" if has_metric else "train", "epoch": None, "update": 0, **numbers}
        # An app's own `epoch` or `update` is used only where we don't count them.
        if self.goal.counts_epochs:
            row["epoch"] = self.current
        row["update"] = self.updates or row["update"]
        self.rows += 1
        self.add_numbers(_numbers_of(row))
        if has_metric and self.started:
            self.unjudged = {**row, "update": self.updates}
        return row

    def add_numbers(self, numbers: dict[str, Any]) -> None:
        self.latest.update(numbers)
        if self.goal.app.metric in numbers and self.started:
            self.longest_gap = max(self.longest_gap, self.current - self.measured_at)
            self.measured_at = self.current

    @property
    def has_stale_row(self) -> bool:
        """Whether the metric that waits to be judged is of weights that an update has since replaced."""
        return self.unjudged is not None and self.unjudged["update"] != self.updates

    def report(
        self,
        done: int,
        *,
        save: bool,
        counts_for_patience: bool = True,
        is_pruned: Callable[[float, float], bool] = never_pruned,
    ) -> Decision:
        """The loop has finished `done` epochs or steps. `save` says that a checkpoint is due in any case.

        On passing a rung, `is_pruned` is given that and the metric, and says whether the run stops there.
        """
        if done != self.done:  # also for a loop that changes the weights without a torch optimizer
            self.is_at_best = False
        self.share_of_current = 0 if done != self.done else None
        self.done = done
        is_best = False
        if row := self.unjudged:
            if not self.has_stale_row:  # or no checkpoint could hold its weights
                is_best = self._compare_with_best(row, counts_for_patience)
            self._pass_rungs(row, is_pruned)
            self.unjudged, self.judged_at = None, done
        return Decision(save=save or is_best or self.has_ended, is_best=is_best, stop=self.has_ended)

    def _compare_with_best(self, row: Row, counts_for_patience: bool) -> bool:
        app = self.goal.app
        if self.best is None or app.gain(row[app.metric], over=self.best[app.metric]) > 0:
            self.best, self.stalled, self.is_at_best = row, 0, True
            return True
        if counts_for_patience:
            self.stalled += 1
        return False

    def _pass_rungs(self, row: Row, is_pruned: Callable[[float, float], bool]) -> None:
        app, rungs, length = self.goal.app, self.goal.rungs, self.goal.length
        if rungs is None or length is None:
            return
        measured = {"length": length, "share": self.done / length, "epoch": row["epoch"]}
        measured |= {"value": self.outcome[app.metric], "tie_break": self.outcome.get(app.tie_break or "")}
        passed = rungs.between(self.judged_at, self.done, length)
        self.rungs += [{"rung": rung, **measured} for rung in passed]
        if passed and not self.is_complete and is_pruned(passed[-1], self.outcome[app.metric]):
            self.goal = replace(self.goal, rungs=replace(rungs, stop_at=passed[-1]))

    def forget_best(self) -> None:
        self.best, self.is_at_best = None, False


def _numbers_of(row: Row) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name not in POSITION_KEYS}
