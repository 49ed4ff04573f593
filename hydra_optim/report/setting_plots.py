"""Pictures with a line for each setting: its learning curves, and its learning rate against depth."""

import math
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from hydra_optim import files
from hydra_optim.errors import ConfigError, RunError
from hydra_optim.report.canvas import GREY, as_png, log_if_wide, shorten, side_by_side, whole_ticks
from hydra_optim.report.key_plots import legend_title
from hydra_optim.report.plan_plot import size_of
from hydra_optim.sweeps.ranking import Ranking, Setting
from hydra_optim.sweeps.result import TEST_PREFIX
from hydra_optim.sweeps.values import is_number, show_value

_NAMED = 6  # settings that get a colour and a place in the legend; the others are grey
_MOST_GREY = 54  # more would hide each other
_MOST_POINTS = 300  # of one curve
_MOST_CURVES = 3
_BLOWN_UP = 10  # a value this many times above those of the named settings would flatten their curves


@dataclass
class Line:
    """One setting, with what its folders hold."""

    setting: Setting
    style: dict[str, Any]
    rows: list[dict[str, Any]]  # of all its seeds
    plan: dict[str, Any] | None


def read_lines(ranking: Ranking) -> list[Line]:
    """The best settings, and an even sample of the others."""
    others = ranking.settings[_NAMED:]
    step = math.ceil(len(others) / _MOST_GREY) or 1
    lines = []
    for position, setting in enumerate([*ranking.settings[:_NAMED], *others[::step]]):
        style: dict[str, Any] = {"color": GREY, "linewidth": 0.6, "alpha": 0.6}
        if position < _NAMED:
            style = {"color": f"C{position}", "linewidth": 2.2 if position == 0 else 1.2, "zorder": 20 - position}
        jobs = setting.measured_jobs
        rows = [row for job in jobs for row in files.read_rows(job.folder / files.METRICS)]
        plan = None
        with suppress(RunError, ConfigError):  # a damaged plan costs a line, not the report
            plan = files.read_json(jobs[0].folder / files.PLAN)
        lines.append(Line(setting, style, rows, plan))
    return lines


def curve_names(ranking: Ranking, lines: list[Line]) -> list[str]:
    """The logged numbers that are worth a panel: the metric, then the losses."""
    rows = [row for line in lines for row in line.rows]
    logged = dict.fromkeys(name for row in rows for name in row if is_number(row[name]))
    losses = [name for name in logged if "loss" in name.lower() and not name.startswith(TEST_PREFIX)]
    losses.sort(key=lambda name: "train" not in name)  # training losses first
    wanted = dict.fromkeys([ranking.goal.metric, *losses])
    return [name for name in wanted if name in logged][:_MOST_CURVES]


@as_png
def draw_curves(ranking: Ranking, lines: list[Line], names: list[str]) -> Figure:
    """A panel for each logged number in `names`."""
    figure, panels = side_by_side(len(names), width=min(11.8, 2 + 4.9 * len(names)))
    for axes, name in zip(panels, names, strict=True):
        _draw_curve_panel(axes, lines, name)
    _add_legend(figure, ranking, lines)
    return figure


def _draw_curve_panel(axes: Axes, lines: list[Line], name: str) -> None:
    rows = [row for line in lines for row in line.rows if is_number(row.get(name))]
    kind = "epoch" if any(row.get("kind") == "epoch" for row in rows) else "train"
    time_field = _time_field([row for row in rows if row.get("kind") == kind], kind)
    drawn: list[float] = []
    named: list[float] = []
    for position, line in enumerate(lines):
        by_time = defaultdict(list)
        for row in line.rows:
            if row.get("kind") == kind and is_number(row.get(name)) and is_number(row.get(time_field)):
                by_time[row[time_field]].append(row[name])
        if not by_time:
            continue
        times = sorted(by_time)
        means = [fmean(by_time[time]) for time in times]
        times, means = _thin(times), _thin(means)
        axes.plot(times, means, marker="." if len(times) == 1 else None, **line.style)
        if line.setting.stopped_at:
            axes.plot(times[-1], means[-1], marker="x", markersize=5, **line.style)
        drawn += means
        if position < _NAMED and not line.setting.diverged:
            named += means

    if named and 0 < _BLOWN_UP * max(named) < max(drawn):
        top = 3 * max(named)
        log_if_wide(axes, "y", [min(drawn), top])
        axes.set_ylim(min(drawn) - 0.1 * abs(min(drawn)), top)
    else:
        log_if_wide(axes, "y", drawn)
    axes.set(xlabel=time_field, title=shorten(name, 40))
    axes.xaxis.set_major_locator(whole_ticks())


def _time_field(rows: list[dict[str, Any]], kind: str) -> str:
    """The field of the rows to plot against: `epoch` or `update`."""
    counts_epochs = all(is_number(row.get("epoch")) for row in rows)
    counts_updates = any(row.get("update") for row in rows)
    if counts_epochs and (kind == "epoch" or not counts_updates):
        return "epoch"
    return "update"


def _thin(values: list[float]) -> list[float]:
    """Means of neighbours, where there are more values than can be seen."""
    size = math.ceil(len(values) / _MOST_POINTS)
    return [fmean(values[start : start + size]) for start in range(0, len(values), size)]


def has_levels(line: Line) -> bool:
    return bool(_learning_rates_by_level(line.plan))


@as_png
def draw_depths(ranking: Ranking, lines: list[Line]) -> Figure:
    figure, (axes,) = side_by_side(1, width=7.5)
    drawn: list[float] = []
    for position, line in enumerate(lines):
        for by_level in _learning_rates_by_level(line.plan).values():
            levels = sorted(by_level)
            learning_rates = [by_level[level] for level in levels]
            axes.plot(levels, learning_rates, marker="." if position < _NAMED else None, **line.style)
            drawn += learning_rates
    axes.set(xlabel="level, from the stem (0) to the head", ylabel="peak learning rate")
    axes.xaxis.set_major_locator(whole_ticks(14))
    log_if_wide(axes, "y", drawn)
    _add_legend(figure, ranking, lines)
    return figure


def _learning_rates_by_level(plan: dict[str, Any] | None) -> dict[str, dict[int, float]]:
    """For each trunk and level, the learning rate that most of its weights have."""
    sizes: dict[tuple[str, int], Counter[float]] = defaultdict(Counter)
    for parameter in (plan or {}).get("tensors", {}).values():
        if parameter["level"] is not None and parameter["lr"]:
            sizes[parameter["trunk"], parameter["level"]][parameter["lr"]] += size_of(parameter)
    trunks: dict[str, dict[int, float]] = defaultdict(dict)
    for (trunk, level), by_learning_rate in sizes.items():
        trunks[trunk][level] = by_learning_rate.most_common(1)[0][0]
    if len(trunks) == 2 and "" in trunks:  # the head belongs to no trunk, and continues the only one
        head = trunks.pop("")
        (only_trunk,) = trunks.values()
        only_trunk.update(head)
    return trunks


def _add_legend(figure: Figure, ranking: Ranking, lines: list[Line]) -> None:
    if not ranking.keys:
        return
    handles = [Line2D([], [], **line.style) for line in lines[: _NAMED + 1]]
    labels = []
    for line in lines[:_NAMED]:
        values = ", ".join(map(show_value, line.setting.values.values()))
        labels.append(f" {shorten(values)}")  # a leading _ would hide it
    if len(lines) > _NAMED:
        grey, others = len(lines) - _NAMED, len(ranking.settings) - _NAMED
        labels.append(f" {others} more" if grey == others else f" {grey} of {others:,} more")
    figure.legend(handles, labels, loc="outside right upper", title=legend_title(ranking.keys))
