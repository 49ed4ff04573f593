"""`compare`, which proves that a config gives the optimizer and the schedule that a user has today; and its result."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from tabulate import tabulate
from torch import nn

from hydra_optim.config.node import Node
from hydra_optim.config.reader import read_nodes
from hydra_optim.errors import ConfigError, some
from hydra_optim.migration.compare.differences import SCHEDULE, Difference, find_differences, show
from hydra_optim.migration.compare.new_run import NewRuns
from hydra_optim.migration.compare.old_run import play_old
from hydra_optim.migration.compare.suggestions import Suggestion, suggest_overrides
from hydra_optim.schedules.clock import Clock
from hydra_optim.schedules.options import Constant, Plateau

_MOST_ROWS = 3  # of one setting. Layer decay would otherwise give a row for each level.


def compare(
    cfg: Mapping[Any, Any],
    model: nn.Module,
    old_optimizer: Any,
    old_scheduler: Any = None,
    *,
    total_steps: int | None = None,
    steps_per_epoch: int | None = None,
    batch_size: int | None = None,
    example_inputs: Any = None,
    old_interval: str | None = None,
) -> "Comparison":
    """Compare what `build` would make with the optimizer and the scheduler that you have. This changes nothing.

    For each parameter it compares whether it trains, the algorithm and its options, and the learning rate, weight
    decay and momentum at every update of the run, to a relative 1e-6.

    Args:
        cfg: As for `build`.
        model: The model whose parameters `old_optimizer` holds. It may be on the meta device.
        old_optimizer: Any torch optimizer, or mmengine's wrapper of one.
        old_scheduler: Its torch or timm scheduler, at any point of the run; or a list of mmengine's; or a function
            `(optimizer, update)` that sets the learning rates; or None if they are constant.
        total_steps: As for `build`.
        steps_per_epoch: As for `build`.
        batch_size: As for `build`.
        example_inputs: As for `build`.
        old_interval: `epoch` if your loop calls a torch scheduler, or the function, once an epoch. By default it is
            called once an update. A timm scheduler knows which it counts.

    Returns:
        The comparison. `same` is True or False, and printing it gives a table of the differences. `overrides` has
        those that would remove some.

    >>> import torch, hydra_optim
    >>> model = nn.Linear(4, 2)
    >>> old = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.05)
    >>> result = compare(hydra_optim.compose(["schedule=constant"]), model, old)
    >>> result.same, result.overrides
    (False, ['grouping.exempt_1d=false'])
    """
    nodes = read_nodes(cfg)
    clock = Clock(total_steps, steps_per_epoch)
    if not isinstance(model, nn.Module):
        raise ConfigError(f"compare needs the model, an nn.Module, but got a {type(model).__name__}.")
    if old_interval not in (None, "step", "epoch"):
        raise ConfigError(f"old_interval={old_interval!r} must be 'step' or 'epoch'.")
    new_has_curve = not isinstance(nodes["schedule"].option(), Constant | Plateau)
    if old_scheduler is not None or new_has_curve:
        clock.total("Comparing schedules")  # raises without total_steps

    old = play_old(old_optimizer, old_scheduler, clock, old_interval)
    if old.run.groups.keys().isdisjoint(map(id, model.parameters())):
        raise ConfigError("old_optimizer trains none of this model's parameters. Pass the model that it was built on.")
    config = {group: node.config for group, node in nodes.items()}
    config["optimizer"].pop("ema_decay", None)  # the average changes no update, and would copy the weights
    runs = NewRuns(model, clock, batch_size, example_inputs)
    if runs.changes_over_time(config):
        clock.total("Comparing stages, a warm-up or a moving weight decay")
    differences = find_differences(model, old.run, runs.play(config, old.run.updates))
    suggestions = suggest_overrides(config, runs, old, differences)

    unexplained = {difference.setting for difference in differences}
    unexplained -= {setting for suggestion in suggestions for setting in suggestion.settings}
    notes = list(old.notes)
    if old.interval_is_assumed and SCHEDULE in unexplained:
        notes.append(
            "No override was found for the schedule: only cosine, linear and constant are tried, so choose any other "
            "yourself. If your loop steps the old scheduler once an epoch, pass old_interval='epoch'."
        )
    notes.append(_note_on_gradients(nodes))
    return Comparison(
        differences,
        suggestions,
        notes,
        parameter_count=len(list(model.parameters())),
        update_count=len(old.run.updates),
    )


def _note_on_gradients(nodes: dict[str, Node]) -> str:
    """An old clip or penalty is in the user's loop, where we can't see it."""
    described = []
    for node in (nodes["clip"], nodes["penalty"]):
        option = node.option().option
        keys = "".join(f", {key}={value}" for key, value in node.keys.items())
        described.append(f"{node.group}={option}{keys}")
    return f"Not compared, so check them against your loop: {'; '.join(described)}."


@dataclass(repr=False)
class Comparison:
    """Print it, or ask for `same`, `differences` and `overrides`."""

    differences: list[Difference]
    suggestions: list[Suggestion]
    notes: list[str]
    parameter_count: int
    update_count: int

    @property
    def same(self) -> bool:
        return not self.differences

    @property
    def overrides(self) -> list[str]:
        """All suggested overrides, as `compose` takes them."""
        by_key = {word.partition("=")[0]: word for suggestion in self.suggestions for word in suggestion.overrides}
        return list(by_key.values())

    def __bool__(self) -> bool:
        """So that `assert compare(...)` can fail."""
        return self.same

    def __repr__(self) -> str:
        extent = f"{_count(self.parameter_count, 'parameter')} over {_count(self.update_count, 'update')}"
        if self.same:
            lines = [f"Same: the algorithm, its options, the learning rate and the weight decay of {extent}."]
        else:
            table = tabulate(self._rows(), ("setting", "old", "new", "parameters"), disable_numparse=True)
            lines = [f"Different, comparing {extent}:", "", table]
        if self.suggestions:
            lines += ["", "These overrides remove differences:", *(f"  {item}" for item in self.suggestions)]
        if self.notes:
            lines += ["", *self.notes]
        return "\n".join(lines)

    def _rows(self) -> list[tuple[str, str, str, str]]:
        rows = []
        for setting, group in groupby(self.differences, key=lambda difference: difference.setting):
            differences = list(group)
            if len(differences) <= _MOST_ROWS:
                rows += [_row(difference, difference.parameters) for difference in differences]
                continue
            names = [name for difference in differences for name in difference.parameters]
            is_curve = differences[0].update is not None
            if is_curve:
                largest = max(differences, key=lambda row: abs(row.old - row.new))
                rows.append(_row(largest, names))
            else:
                olds, news = [row.old for row in differences], [row.new for row in differences]
                rows.append((setting, _span(olds), _span(news), some(names, 2)))
        return rows


def _row(difference: Difference, names: list[str]) -> tuple[str, str, str, str]:
    setting = difference.setting
    if difference.update is not None:
        setting += f", most at update {difference.update}"
    return setting, show(difference.old), show(difference.new), some(names, 2)


def _span(values: list[object]) -> str:
    shown = dict.fromkeys(map(show, values))
    numbers = [value for value in values if isinstance(value, float)]
    if len(shown) > 1 and len(numbers) == len(values):
        return f"{min(numbers):.4g} to {max(numbers):.4g}"
    return some(shown, 2)


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
