"""The pictures of a range test, and of layers.jsonl: what each layer really did, against depth and time."""

import math
from statistics import median
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from hydra_optim.report.canvas import (
    GREY,
    as_png,
    label_log_axis,
    label_rows,
    shorten,
    side_by_side,
    tick_label,
    use_log_scale,
    whole_ticks,
)
from hydra_optim.report.plan_plot import outline
from hydra_optim.sweeps.values import is_number

MEASURES = {"update_ratio": "Size of an update, relative to the weights", "grad_norm": "Gradient norm"}

_MOST_TIMES = 200
_PROFILES = 4  # times at which a line shows every depth


@as_png
def draw_range_test(lrs: list[float], losses: list[float], smoothed: list[float], suggestion: float | None) -> Figure:
    figure, (axes,) = side_by_side(1, width=6.4, height=3.8)
    axes.plot(lrs, losses, ".", color=GREY, markersize=4, label="one update")
    axes.plot(lrs, smoothed, color="C0", linewidth=1.8, label="smoothed")
    title = "Range test: the curve supports no suggestion"
    if suggestion is not None:
        title = f"Range test: try optimizer.lr={tick_label(suggestion)}"
        axes.axvline(suggestion, color="C1", linestyle="--", label="suggestion")

    # The losses of the divergence would flatten the rest.
    lowest = min(losses)
    before_bottom = losses[: max(5, smoothed.index(min(smoothed)))]
    span = max(before_bottom) - lowest
    if span > 0:
        axes.set_ylim(lowest - 0.08 * span, lowest + 1.6 * span)
    use_log_scale(axes, "x", lrs)
    axes.set(title=title, xlabel="optimizer.lr", ylabel="loss")
    axes.legend(loc="best")
    return figure


def has_measure(rows: list[dict[str, Any]], measure: str) -> bool:
    return any(_positive(layer.get(measure)) > 0 for row in rows for layer in row.get("layers", ()))


@as_png
def draw_layers(rows: list[dict[str, Any]], measure: str, plan: dict[str, Any] | None) -> Figure:
    """A few times against depth, beside a heat map of all times. `plan` gives the layers their modules' names."""
    by_update = {}
    for row in rows:
        if "layers" in row:
            by_update[row["update"]] = {layer["name"]: layer for layer in row["layers"]}
    updates = sorted(by_update)
    updates = updates[:: math.ceil(len(updates) / _MOST_TIMES)]
    layers = {name: layer for update in reversed(updates) for name, layer in by_update[update].items()}
    grid = []  # a row for each layer, and a column for each update
    for name in layers:
        grid.append([_positive(by_update[update].get(name, {}).get(measure)) for update in updates])

    lowest, highest = _range_to_show(grid)
    height = min(9, max(2.8, 1.2 + 0.19 * len(layers)))
    figure, (profiles, heat_map) = side_by_side(2, width=11.8, height=height, sharey=True, width_ratios=[1, 1.4])
    _draw_profiles(profiles, updates, grid, lowest, highest)
    _draw_heat_map(heat_map, updates, grid, lowest, highest)
    label_rows(profiles, _labels(list(layers.values()), plan))
    figure.suptitle(MEASURES[measure], x=0.008, ha="left", size=10, weight="bold")
    return figure


def _range_to_show(grid: list[list[float]]) -> tuple[float, float]:
    """The last updates of a schedule can be next to nothing, so the layers' typical values set the lower end."""
    measured = [[value for value in values if value > 0] for values in grid]
    measured = [values for values in measured if values] or [[1]]
    highest = max(map(max, measured))
    smallest = min(map(min, measured))
    smallest_typical = min(map(median, measured))
    lowest = max(smallest, smallest_typical / 10)
    return min(lowest, highest / 3), highest


def _positive(value: Any) -> float:
    """`value`, or NaN to leave a gap where a layer had no gradient or didn't move."""
    return value if is_number(value) and value > 0 else math.nan


def _labels(layers: list[dict[str, Any]], plan: dict[str, Any] | None) -> list[str]:
    parts = outline(plan["tensors"]) if plan else []
    modules = {(part.trunk, part.level): part.label for part in parts if part.level is not None}
    return [modules.get((layer["trunk"], layer["level"])) or shorten(layer["name"], 40) for layer in layers]


def _draw_profiles(axes: Axes, updates: list[int], grid: list[list[float]], lowest: float, highest: float) -> None:
    shades = matplotlib.colormaps["Blues"]
    columns = sorted({step * len(updates) // _PROFILES for step in range(_PROFILES)})
    for position, column in enumerate(columns, 1):
        values = [row[column] for row in grid]
        colour = shades(0.2 + 0.8 * position / len(columns))
        axes.plot(values, range(len(grid)), ".-", color=colour, linewidth=1.2, label=f"{updates[column]:,}")
    axes.set_xlim(lowest / 1.4, highest * 1.4)
    use_log_scale(axes, "x", [lowest, highest], roomy=False)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), title="update", handlelength=1.2)


def _draw_heat_map(axes: Axes, updates: list[int], grid: list[list[float]], lowest: float, highest: float) -> None:
    """A cell reaches back to the measurement before it."""
    borders = [row - 0.5 for row in range(len(grid) + 1)]
    mesh = axes.pcolormesh([0, *updates], borders, grid, norm=LogNorm(lowest, highest), cmap="magma")
    label_log_axis(axes.figure.colorbar(mesh, ax=axes, pad=0.02).ax.yaxis, [lowest, highest])
    axes.set(xlabel="update", facecolor="#e4ecf4")
    axes.xaxis.set_major_locator(whole_ticks())
    axes.grid(False)
