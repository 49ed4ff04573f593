"""Pictures of the metric against the swept keys."""

import math
from collections import defaultdict
from itertools import pairwise
from typing import Any, Literal

import matplotlib
import numpy
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import NullLocator

from hydra_optim.report.canvas import GREY, RED, as_png, is_wide, log_if_wide, shorten, side_by_side
from hydra_optim.sweeps.ranking import Ranking, Setting
from hydra_optim.sweeps.values import in_order, is_number, show_value, sort_key

_NAMED_LINES = 6  # get a colour and a place in the legend
_MOST_LINES = 60
_MOST_LABELS = 10  # along one axis
_LABEL_WIDTH = 0.09  # as a share of the axis
_MOST_LABEL_CHARACTERS = 45  # that fit side by side under an axis
_BEST_MARKER: Any = {"marker": "*", "s": 220, "facecolor": "none", "edgecolor": "black", "linewidth": 0.9, "zorder": 5}


@as_png
def draw_metric(ranking: Ranking, key: str) -> Figure:
    """The metric against one key. A line joins only settings that agree in every other key."""
    figure, (axes,) = side_by_side(1, width=5.8)
    values = in_order(setting.values[key] for setting in ranking.ranked)
    place = _lay_out(axes, "x", key, values)
    other_keys = [other for other in ranking.keys if other != key]
    alike = defaultdict(list)  # the best setting's line comes first
    for setting in ranking.ranked:
        alike[tuple(setting.values[other] for other in other_keys)].append(setting)
    lines = [(others, settings) for others, settings in alike.items() if len(settings) > 1]

    places = [place[setting.values[key]] for setting in ranking.ranked]
    means = [setting.mean or 0 for setting in ranking.ranked]
    axes.scatter(places, means, s=16, color=GREY if lines else "C0")
    axes.scatter(places[0], means[0], **_BEST_MARKER)
    named = sorted(lines[:_NAMED_LINES], key=lambda line: list(map(sort_key, line[0])))
    for position, (others, settings) in enumerate([*named, *lines[_NAMED_LINES:_MOST_LINES]]):
        settings = sorted(settings, key=lambda setting: place[setting.values[key]])
        x = [place[setting.values[key]] for setting in settings]
        y = [setting.mean or 0 for setting in settings]
        if position >= _NAMED_LINES:
            axes.plot(x, y, color=GREY, linewidth=0.5, zorder=1)
            continue
        spreads = [setting.spread or math.nan for setting in settings]
        label = " " + shorten(", ".join(map(show_value, others)))  # a leading _ would hide it
        line_format = "o-" if all(map(is_number, values)) else "o:"
        axes.errorbar(x, y, spreads, fmt=line_format, color=f"C{position}", markersize=4, capsize=2, label=label)

    log_if_wide(axes, "y", means)
    axes.set_ylabel(shorten(ranking.goal.metric, 40))
    if lines and other_keys:
        figure.legend(loc="outside right upper", title=legend_title(other_keys))
    return figure


def legend_title(keys: list[str]) -> str:
    return ",\n".join(map(shorten, keys[:6])) + (", …" if len(keys) > 6 else "")


def _lay_out(axes: Axes, name: Literal["x", "y"], key: str, values: list[Any]) -> dict[Any, float]:
    """Set up an axis for a key's values, and give each value's place on it."""
    axis = axes.xaxis if name == "x" else axes.yaxis
    axis.set_label_text(shorten(key, 50))
    if not all(map(is_number, values)):
        _label_as_categories(axes, name, values)
        return {value: position for position, value in enumerate(values)}
    log_if_wide(axes, name, values)
    if _labels_fit(values):
        axis.set_ticks(values, list(map(show_value, values)))
        axis.set_minor_locator(NullLocator())
    return {value: value for value in values}


def _labels_fit(values: list[float]) -> bool:
    places = list(map(math.log, values)) if is_wide(values) else values
    room = _LABEL_WIDTH * (places[-1] - places[0])
    are_round = all(float(show_value(value)) == value for value in values)
    return are_round and all(right - left >= room for left, right in pairwise(places))


def _label_as_categories(axes: Axes, name: Literal["x", "y"], values: list[Any]) -> None:
    """Put the values at 0, 1, 2 and so on."""
    step = math.ceil(len(values) / _MOST_LABELS)
    places = range(0, len(values), step)
    labels = [shorten(show_value(value), 18) for value in values[::step]]
    if name == "y":
        axes.set_yticks(places, labels)
    elif len(labels) * max(map(len, labels)) > _MOST_LABEL_CHARACTERS:
        axes.set_xticks(places, labels, rotation=30, ha="right", rotation_mode="anchor")
    else:
        axes.set_xticks(places, labels)


@as_png
def draw_pair(ranking: Ranking, across: str, up: str) -> Figure:
    """The metric against two keys: a heat map of a grid, or the points of a search."""
    figure, (axes,) = side_by_side(1, width=5.8)
    cells: dict[tuple[Any, Any], Setting] = {}
    for setting in ranking.settings:  # the best of the other keys comes first
        cells.setdefault((setting.values[across], setting.values[up]), setting)
    columns = in_order(x for x, _ in cells)
    rows = in_order(y for _, y in cells)
    colours, extend = _colour_scale(ranking, [setting.mean or 0 for setting in cells.values() if setting.finished])

    fills_half_a_grid = len(columns) * len(rows) <= 2 * len(cells)
    if fills_half_a_grid and max(len(columns), len(rows)) <= _MOST_LABELS:
        _draw_cells(axes, cells, columns, rows, colours)
        axes.set(xlabel=shorten(across, 50), ylabel=shorten(up, 40))
    else:
        x_place = _lay_out(axes, "x", across, columns)
        y_place = _lay_out(axes, "y", up, rows)
        _draw_points(axes, cells, x_place, y_place, colours)
    if len(ranking.ranked) > 1:
        figure.colorbar(colours, ax=axes, label=shorten(ranking.goal.metric, 40), extend=extend)
    return figure


def _colour_scale(ranking: Ranking, means: list[float]) -> tuple[ScalarMappable, str]:
    """The colours for `means`, and the colour bar's `extend`.

    Bright is good. The worst fifth share one colour, or a hopeless setting would make all others look alike.
    """
    means = sorted(means, reverse=not ranking.goal.lowest_wins)
    best = means[0]
    poor = means[-1 - len(means) // 5]
    if poor == best:
        poor = means[-1]
    is_cut_off = poor != means[-1]
    if poor == best:  # halving may leave one setting, which should still be bright
        width = abs(best) or 1
        poor = best + width if ranking.goal.lowest_wins else best - width
    norm = Normalize(min(best, poor), max(best, poor))
    colours = matplotlib.colormaps["viridis_r" if ranking.goal.lowest_wins else "viridis"]
    bad_end = "max" if ranking.goal.lowest_wins else "min"
    extend = bad_end if is_cut_off else "neither"
    return ScalarMappable(norm, colours), extend


def _draw_cells(
    axes: Axes, cells: dict[tuple[Any, Any], Setting], columns: list[Any], rows: list[Any], colours: ScalarMappable
) -> None:
    font_size = 8 if len(columns) <= 6 else 5.5
    for position, ((x, y), setting) in enumerate(cells.items()):
        column, row = columns.index(x), rows.index(y)
        fill: Any = "#eef0f2"
        ink = RED if setting.diverged else "#57606a"
        text = _why_unranked(setting)
        if setting.finished:
            fill = colours.to_rgba(setting.mean)  # type: ignore[arg-type]
            is_bright = fill[1] > 0.6  # in viridis, the green channel grows with the brightness
            ink = "black" if is_bright else "white"
            text = f"{setting.mean:#.4g}"
            if len(setting.finished) < len(setting.seeds):
                text += f"\n{len(setting.finished)} of {len(setting.seeds)} seeds"
        is_best = position == 0
        outline = {"edgecolor": "black", "zorder": 2, "clip_on": False} if is_best else {"edgecolor": "white"}
        axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, facecolor=fill, linewidth=1.5, **outline))
        weight = "bold" if is_best else "normal"
        axes.text(column, row, text, ha="center", va="center", color=ink, size=font_size, weight=weight)
    _label_as_categories(axes, "x", columns)
    _label_as_categories(axes, "y", rows)
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(-0.5, len(rows) - 0.5), frame_on=False)
    axes.grid(False)


def _why_unranked(setting: Setting) -> str:
    if setting.stopped_at:
        return f"stopped\nat {setting.stopped_at.share:.0%}"
    status = "diverged" if setting.diverged else setting.jobs[0].status
    return "no value" if status == "finished" else status


def _draw_points(
    axes: Axes,
    cells: dict[tuple[Any, Any], Setting],
    x_place: dict[Any, float],
    y_place: dict[Any, float],
    colours: ScalarMappable,
) -> None:
    ranked = []
    unranked = defaultdict(list)
    for (x, y), setting in cells.items():
        if setting.finished:
            ranked.append((x_place[x], y_place[y], setting.mean))
        else:
            why = _why_unranked(setting).split("\n")[0]  # "stopped" at any rung is one entry of the legend
            unranked[why].append((x_place[x], y_place[y]))
    xs, ys, means = zip(*reversed(ranked), strict=True)  # the best are drawn last, on top
    size = 45 if len(cells) <= 100 else 12
    axes.scatter(xs, ys, c=colours.to_rgba(numpy.array(means)), s=size, edgecolor="0.4", linewidth=0.3)
    axes.scatter(xs[-1], ys[-1], label="best", **{**_BEST_MARKER, "s": 330})
    for why, points in unranked.items():
        xs, ys = zip(*points, strict=True)
        marker, colour = (".", GREY) if why == "stopped" else ("x", RED)
        axes.scatter(xs, ys, marker=marker, color=colour, s=25, label=why)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, markerscale=0.7)
