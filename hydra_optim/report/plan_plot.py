"""`explain.png`: a stored plan as a short list of the model's parts, and what it gives each of them, and when."""

import math
import textwrap
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from hydra_optim.report.canvas import (
    GREY,
    as_png,
    is_wide,
    label_rows,
    shorten,
    tick_label,
    use_log_scale,
    whole_ticks,
)

Parameters = dict[str, dict[str, Any]]  # a plan's `tensors`

_MOST_PARTS = 40  # where the plan has no levels
_LONGEST_LABEL = 40
# A module that holds more than this share of the weights is listed by its children.
_LARGE_MODULE = 0.25
_LARGE_BLOCK = 0.5  # for a numbered one, such as `blocks.3`
_MOST_IN_LEGEND = 6
_MOST_ANNOTATED_ROWS = 42
_MOST_NESTED = 4  # lines that can lie on each other and still be seen
_FROZEN_FILL = "#e4ecf4"


@dataclass
class ModelPart:
    """A level of the plan. Where it has none, a module."""

    label: str
    parameters: list[dict[str, Any]]
    trunk: str = ""
    level: int | None = None


def size_of(parameter: dict[str, Any]) -> int:
    return math.prod(parameter["shape"])


def outline(parameters: Parameters) -> list[ModelPart]:
    """The model's parts, from the stem to the head."""
    if any(parameter["level"] is None for parameter in parameters.values()):
        return [
            ModelPart(shorten(path, _LONGEST_LABEL), [parameters[name] for name in names])
            for path, names in _split_by_module(parameters).items()
        ]
    return _split_by_level(parameters)


def _split_by_level(parameters: Parameters) -> list[ModelPart]:
    names_at = defaultdict(list)
    levels_under = defaultdict(set)
    for name, parameter in parameters.items():
        is_head = parameter["level"] == parameter["top_level"]
        place = is_head, parameter["trunk"], parameter["level"]
        names_at[place].append(name)
        for path in _paths_to(name):
            levels_under[path].add(place)

    parts = []
    for (_, trunk, level), names in sorted(names_at.items()):
        sizes: dict[str, int] = defaultdict(int)
        for name in names:
            outermost = next((path for path in _paths_to(name) if len(levels_under[path]) == 1), name)
            sizes[outermost] += size_of(parameters[name])
        modules = sorted(sizes, key=lambda path: -sizes[path])
        label = f"{_list_briefly(modules)}  ({level})"
        parts.append(ModelPart(label, [parameters[name] for name in names], trunk, level))
    return parts


def _paths_to(name: str) -> list[str]:
    pieces = name.split(".")
    return [".".join(pieces[:end]) for end in range(1, len(pieces) + 1)]


def _list_briefly(modules: list[str]) -> str:
    count = 1
    while count < len(modules) and len(", ".join(modules[: count + 1])) <= _LONGEST_LABEL:
        count += 1
    listed = shorten(", ".join(modules[:count]), _LONGEST_LABEL)
    return listed if count == len(modules) else f"{listed} +{len(modules) - count}"


def _split_by_module(parameters: Parameters) -> dict[str, list[str]]:
    """Parameters' names by module. Large modules are opened, one depth at a time, while the list stays short."""
    total = sum(map(size_of, parameters.values()))
    modules = _children("", list(parameters))
    while True:
        opened: dict[str, list[str]] = {}
        for path, names in modules.items():
            is_numbered_block = path.rpartition(".")[2].isdecimal()
            large_share = _LARGE_BLOCK if is_numbered_block else _LARGE_MODULE
            is_large = sum(size_of(parameters[name]) for name in names) > total * large_share
            has_submodules = any("." in name.removeprefix(f"{path}.") for name in names if name != path)
            opened.update(_children(path, names) if is_large and has_submodules else {path: names})
        if opened == modules or len(_join_alike_blocks(opened, parameters)) > _MOST_PARTS:
            return _join_alike_blocks(modules, parameters)
        modules = opened


def _join_alike_blocks(modules: dict[str, list[str]], parameters: Parameters) -> dict[str, list[str]]:
    """Numbered neighbours in the same parameter groups become one entry, such as `blocks.0-11`."""

    def kind(path: str) -> Any:
        parent, _, last = path.rpartition(".")
        groups = {parameters[name]["group"] for name in modules[path]}
        return (parent, groups) if last.isdecimal() else path

    joined = {}
    for _, neighbours in groupby(modules, key=kind):
        paths = list(neighbours)
        last_number = paths[-1].rpartition(".")[2]
        label = f"{paths[0]}-{last_number}" if len(paths) > 1 else paths[0]
        joined[label] = [name for path in paths for name in modules[path]]
    return joined


def _children(path: str, names: list[str]) -> dict[str, list[str]]:
    depth = path.count(".") + 2 if path else 1
    children = defaultdict(list)
    for name in names:
        children[".".join(name.split(".")[:depth])].append(name)
    return children


@dataclass
class GroupCurve:
    """The parameter groups whose learning rates are equal throughout."""

    groups: list[str]
    values: tuple[float, ...]
    colour: Any


@as_png
def draw_plan(record: dict[str, Any]) -> Figure:
    """`record` is a plan's `to_dict()` with a `title` and a `schedule`, as explain.json holds it."""
    parts = outline(record["tensors"])
    schedule = record["schedule"]
    curves = _distinct_curves(schedule["lr"])
    colours = {group: curve.colour for curve in curves for group in curve.groups}
    has_stages = bool(schedule.get("stages"))

    height = min(11.5, max(5.6, 1.8 + 0.22 * len(parts)))
    figure = Figure(figsize=(13.5 if has_stages else 11.5, height))
    title = textwrap.shorten(record.get("title") or "The plan", 240, placeholder=" …")
    figure.suptitle(textwrap.fill(title, 125), x=0.008, ha="left", size=11, weight="bold")
    by_depth, over_time = figure.subfigures(1, 2, squeeze=False, width_ratios=[1.5 if has_stages else 1.1, 1])[0]

    if has_stages:
        peaks, stages = by_depth.subplots(1, 2, sharey=True, width_ratios=[1.3, 1])
        _draw_stages(stages, parts, schedule, colours)
    else:
        peaks = by_depth.subplots()
    _draw_peaks(peaks, parts, colours)
    _draw_schedules(over_time, record, curves)
    return figure


def _distinct_curves(learning_rates: dict[str, list[float]]) -> list[GroupCurve]:
    """The distinct curves among the parameter groups' learning rates, from the highest peak to the lowest."""
    alike = defaultdict(list)
    for group, lrs in learning_rates.items():
        alike[tuple(lrs)].append(group)
    ordered = sorted(alike, key=lambda values: (max(values), sum(values)), reverse=True)
    shades = matplotlib.colormaps["viridis"]
    darkest = 0.1
    palest = 0.85 if len(ordered) > 3 else 0.6
    curves = []
    for position, values in enumerate(ordered):
        shade = darkest + (palest - darkest) * position / max(1, len(ordered) - 1)
        curves.append(GroupCurve(alike[values], values, shades(shade)))
    return curves


def _draw_peaks(axes: Axes, parts: list[ModelPart], colours: dict[str, Any]) -> None:
    """A row for each part, with a dot for each learning rate in it."""
    all_peaks = [parameter["lr"] for part in parts for parameter in part.parameters if parameter["lr"]]
    if is_wide(all_peaks):
        use_log_scale(axes, "x", all_peaks, roomy=False)
        margin = (max(all_peaks) / min(all_peaks)) ** 0.12
        left, right = min(all_peaks) / margin, max(all_peaks) * margin**2.2  # more on the right, for the notes
    else:
        left, right = 0, 1.3 * max(all_peaks, default=1)
        axes.xaxis.set_major_locator(MaxNLocator(nbins=4, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: tick_label(value)))
    axes.set(xlim=(left, right), xlabel="learning rate")

    annotate = len(parts) <= _MOST_ANNOTATED_ROWS
    for row, part in enumerate(parts):
        dots = {parameter["lr"]: colours[parameter["group"]] for parameter in part.parameters if parameter["lr"]}
        frozen = [parameter for parameter in part.parameters if parameter["frozen"]]
        if len(frozen) == len(part.parameters):
            axes.axhspan(row - 0.5, row + 0.5, color=_FROZEN_FILL, linewidth=0)
        if dots:
            axes.hlines(row, left, max(dots), color=GREY, linewidth=0.7)
            axes.scatter(list(dots), [row] * len(dots), c=list(dots.values()), s=34 if annotate else 12, zorder=3)
        if annotate:
            end = max(dots, default=left), row
            axes.annotate(_note_on(part), end, (7, 0), textcoords="offset points", va="center", size=8, color="0.25")

    label_rows(axes, [part.label for part in parts])
    axes.grid(False, axis="y")
    by_level = parts[0].level is not None
    axes.set_title("Peak learning rate by module" + (" (level)" if by_level else ""))


def _note_on(part: ModelPart) -> str:
    peaks = sorted({parameter["lr"] for parameter in part.parameters if not parameter["frozen"]})
    if not peaks:
        return "frozen"
    notes = [tick_label(float(f"{peaks[-1]:.3g}"))]
    if len(peaks) > 1 and peaks[0] == 0:
        notes.append("partly 0")
    if any(parameter["frozen"] for parameter in part.parameters):
        notes.append("partly frozen")
    return ", ".join(notes)


def _draw_stages(axes: Axes, parts: list[ModelPart], schedule: dict[str, Any], colours: dict[str, Any]) -> None:
    """A bar from each part's start to its stop. Parameters that differ in these share the row."""
    end = schedule["total_steps"] or schedule["steps"][-1]
    for row, part in enumerate(parts):
        spans = {}
        for group in dict.fromkeys(parameter["group"] for parameter in part.parameters if not parameter["frozen"]):
            stage = schedule["stages"].get(group, {})
            start = stage.get("start") or 0
            stop = end if stage.get("stop") is None else min(stage["stop"], end)
            spans[start, stop] = colours[group]
        if not spans:
            axes.axhspan(row - 0.5, row + 0.5, color=_FROZEN_FILL, linewidth=0)
        for position, ((start, stop), colour) in enumerate(spans.items()):
            height = 0.6 / len(spans)
            axes.barh(row - 0.3 + position * height, stop - start, height, start, align="edge", color=colour)
    axes.grid(False, axis="y")
    axes.tick_params(axis="y", length=0)
    axes.set(xlim=(0, end), xlabel="update", title="When it trains")
    axes.xaxis.set_major_locator(whole_ticks(4))


def _draw_schedules(figure: FigureBase, record: dict[str, Any], curves: list[GroupCurve]) -> None:
    schedule = record["schedule"]
    steps = schedule["steps"]
    peaks = [max(curve.values) for curve in curves if max(curve.values) > 0]
    heights = [2.2, 1, 1] if is_wide(peaks) else [2.2, 1]
    panels = list(figure.subplots(len(heights), 1, sharex=True, height_ratios=heights))

    _draw_learning_rates(panels[0], steps, curves, peaks)
    if is_wide(peaks):  # a logarithmic axis shows every group, but distorts the schedule's shape
        for curve in reversed(curves):
            peak = max(curve.values) or 1
            panels[1].plot(steps, [value / peak for value in curve.values], color=curve.colour, linewidth=1.2)
        panels[1].set(title="The same, as a share of each group's peak", ylim=(0, 1.08))
        panels[1].yaxis.set_major_formatter(PercentFormatter(1))
    _draw_weight_decays(panels[-1], record)

    per_epoch = schedule.get("steps_per_epoch")
    xlabel = f"update ({per_epoch:,} in an epoch)" if per_epoch else "update"
    panels[-1].set(xlabel=xlabel, xlim=(0, steps[-1] or 1))
    panels[-1].xaxis.set_major_locator(whole_ticks())


def _draw_learning_rates(axes: Axes, steps: list[int], curves: list[GroupCurve], peaks: list[float]) -> None:
    in_legend = range(0, len(curves), math.ceil(len(curves) / _MOST_IN_LEGEND))
    for position, curve in enumerate(curves):
        is_named = position in in_legend or position == len(curves) - 1
        label = " " + shorten(curve.groups[0].removesuffix(".no_decay"), 20)  # a leading _ would hide it
        width = 1.3 if is_wide(peaks) else _nested_width(position, len(curves))
        axes.plot(steps, curve.values, color=curve.colour, linewidth=width, label=label if is_named else None)
    if is_wide(peaks):
        lowest, highest = min(peaks) / 10, max(peaks) * 1.4
        use_log_scale(axes, "y", [lowest, highest])
        axes.set(ylim=(lowest, highest), title="Learning rate over the run (log scale)")
    else:
        axes.set(ylim=(0, None), title="Learning rate over the run")
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: tick_label(value)))
    if len(curves) > 1:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def _nested_width(position: int, count: int) -> float:
    """Stages make lines that are partly equal. Each is thinner than the one under it, so that all show."""
    return 1.3 if count > _MOST_NESTED else 1.2 * (count - position)


def _draw_weight_decays(axes: Axes, record: dict[str, Any]) -> None:
    steps = record["schedule"]["steps"]
    scheduled = record["schedule"].get("weight_decay", {})
    by_group = {}
    for group in record["groups"]:
        by_group[group["name"]] = tuple(scheduled.get(group["name"]) or [group["weight_decay"]] * len(steps))
    sizes: Counter[tuple[float, ...]] = Counter()
    for parameter in record["tensors"].values():
        if not parameter["frozen"]:
            sizes[by_group[parameter["group"]]] += size_of(parameter)

    for position, (values, size) in enumerate(sizes.most_common()):
        share = f"{100 * size / max(1, sizes.total()):.3g}%"
        if position < _MOST_NESTED:
            colour = f"C{position + 1}" if any(values) else GREY
            axes.plot(steps, values, color=colour, linewidth=_nested_width(position, len(sizes)), label=share)
        else:
            axes.plot(steps, values, color=GREY, linewidth=0.6, zorder=1)
    highest = max(map(max, sizes)) or 1
    axes.set(title="Weight decay", ylim=(-0.1 * highest, 1.15 * highest))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1.15), title="weights with it")
