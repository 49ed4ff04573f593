"""The pictures. Each function gives a PNG file's bytes."""

import functools
import io
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from hydra_optim import records
from hydra_optim.report.ranking import Ranking, Setting, is_number, shown

_NAMED = 10  # settings that get a colour and a line in the legend; the others are grey
_STYLE: Any = {
    "text.parse_math": False,  # users' values are text, whatever dollar signs they have
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 9,
    "legend.frameon": False,
}


def _png(draw: Callable[..., Figure]) -> Callable[..., bytes]:
    @functools.wraps(draw)
    def render(*args: Any) -> bytes:
        buffer = io.BytesIO()
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # the tables show what the font can't
            draw(*args).savefig(buffer, format="png", dpi=130, metadata={"Software": None})
        return buffer.getvalue()

    return render


def _panels(count: int, width: float = 4.6) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(width * count, 3.5), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def _short(text: str, most: int = 28) -> str:
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-most // 2 :]}"


def _log_if_wide(axes: Axes, name: str, values: list[float]) -> None:
    if values and min(values) > 0 and max(values) >= 8 * min(values):
        axes.set(**{f"{name}scale": "log"})
        axis = getattr(axes, f"{name}axis")
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        sparse = max(values) < 100 * min(values)
        label = FuncFormatter(lambda value, _: f"{value:g}" if f"{value:e}"[0] in "25" else "")
        axis.set_minor_formatter(label if sparse else NullFormatter())


def _rates_by_depth(plan: dict[str, Any]) -> tuple[str, dict[str, list[tuple[float, float]]]]:
    """The axis's name, and each trunk's (depth, rate) points. Without levels, depth is the tensors' order."""
    tensors = [tensor for tensor in plan["tensors"].values() if not tensor["frozen"]]
    if any(tensor["level"] is None for tensor in tensors):
        return "tensor, in the order of declaration", {"": [(at, t["lr"]) for at, t in enumerate(tensors)]}
    trunks = defaultdict(set)
    for tensor in tensors:
        trunks[tensor["trunk"]].add((tensor["level"], tensor["lr"]))
    return "level (0 is the stem)", {name: sorted(points) for name, points in trunks.items()}


@_png
def draw_plan(plan: dict[str, Any]) -> Figure:
    """Rate against depth, and every group's rate over the run."""
    figure, (depth, run) = _panels(2, 5.2)
    rates = sorted({group["lr"] for group in plan["groups"]})
    colours = matplotlib.colormaps["viridis"]
    shade = {rate: colours(0.9 * (1 - at / max(1, len(rates) - 1))) for at, rate in enumerate(rates)}
    name, trunks = _rates_by_depth(plan)
    for marker, (trunk, points) in zip("os^Dv" * len(trunks), trunks.items(), strict=False):
        x, y = zip(*points, strict=True)
        depth.scatter(x, y, c=[shade[rate] for rate in y], marker=marker, s=26, zorder=3, label=_short(trunk or "head"))
    if len(trunks) > 1:
        depth.legend()
    depth.set(xlabel=name, ylabel="peak rate", title="Rate against depth")
    depth.xaxis.set_major_locator(MaxNLocator(integer=True))
    _log_if_wide(depth, "y", rates)

    schedule = plan["schedule"]
    first = {group["lr"]: group["name"] for group in reversed(plan["groups"])}
    for at, rate in enumerate(reversed(rates)):
        label = _short(first[rate].removesuffix(".no_decay")) if len(rates) <= 8 or at in (0, len(rates) - 1) else None
        run.plot(schedule["steps"], schedule["lr"][first[rate]], color=shade[rate], label=label)
    run.set(xlabel="update", ylabel="rate", title="Every group's rate over the run", ylim=(0, None))
    run.legend()
    return figure


def _ordered(values: set[Any]) -> list[Any]:
    return sorted(values, key=lambda value: (0, value, "") if is_number(value) else (1, 0, str(value)))


def _best_by(ranking: Ranking, *keys: str) -> dict[tuple[Any, ...], Setting]:
    """For each value of `keys`, the best setting of the other keys."""
    return {tuple(setting.values[key] for key in keys): setting for setting in reversed(ranking.ranked)}


@_png
def draw_metric(ranking: Ranking, key: str) -> Figure:
    figure, (axes,) = _panels(1)
    best = _best_by(ranking, key)
    values = _ordered({value for (value,) in best})
    numeric = all(map(is_number, values))
    place = {value: value if numeric else at for at, value in enumerate(values)}
    jobs = [(place[s.values[key]], score) for s in ranking.ranked for score in s.scores]
    axes.scatter([x for x, _ in jobs], [y for _, y in jobs], s=12, color="0.6", label="one job")
    means, spreads = (
        [best[value,].mean or 0 for value in values],
        [best[value,].spread or 0 for value in values],
    )
    label = "mean ± spread" + (", other keys at their best" if len(ranking.keys) > 1 else "")
    axes.errorbar(list(place.values()), means, spreads, fmt="o-" if numeric else "o", capsize=3, label=label)
    if numeric:
        _log_if_wide(axes, "x", values)
    if not numeric or len(values) <= 8:
        axes.set_xticks(list(place.values()), [_short(shown(value)) for value in values], rotation=0 if numeric else 20)
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set(xlabel=key, ylabel="val_accuracy")
    figure.legend(loc="outside upper center", ncols=2)
    return figure


@_png
def draw_heat_map(ranking: Ranking, across: str, up: str) -> Figure:
    figure, (axes,) = _panels(1, 5.6)
    best = _best_by(ranking, across, up)
    xs, ys = (_ordered({setting.values[key] for setting in ranking.settings}) for key in (across, up))
    means = {cell: setting.mean or 0 for cell, setting in best.items()}
    scale = Normalize(min(means.values()), max(means.values()))
    image: Any
    if len(xs) * len(ys) > 4 * len(best) and all(map(is_number, xs + ys)):  # a search fills no grid
        image = axes.scatter([x for x, _ in means], [y for _, y in means], c=list(means.values()), norm=scale, s=60)
        _log_if_wide(axes, "x", xs)
        _log_if_wide(axes, "y", ys)
    else:
        grid = [[means.get((x, y), float("nan")) for x in xs] for y in ys]
        image = axes.imshow(grid, norm=scale, origin="lower", aspect="auto")
        for values, set_ticks in ((xs, axes.set_xticks), (ys, axes.set_yticks)):
            step = len(values) // 10 + 1
            set_ticks(range(0, len(values), step), [_short(shown(value), 16) for value in values[::step]])
        for (x, y), mean in means.items() if max(len(xs), len(ys)) <= 10 else ():
            ink = "black" if scale(mean) > 0.6 else "white"
            axes.text(xs.index(x), ys.index(y), f"{mean:.3f}", ha="center", va="center", color=ink)
        axes.grid(False)
    axes.set(xlabel=across, ylabel=up)
    figure.colorbar(image, label="mean val_accuracy")
    return figure


def _each_setting(ranking: Ranking) -> list[tuple[Setting, dict[str, Any]]]:
    """Every setting, with the style of its line."""
    styled: list[tuple[Setting, dict[str, Any]]] = []
    for at, setting in enumerate(ranking.settings):
        label = ", ".join(_short(shown(value)) for value in setting.values.values()) or "all jobs"
        named = {"color": f"C{at}", "label": f" {label}", "zorder": 20 - at}  # a leading _ would hide it
        styled.append((setting, named if at < _NAMED else {"color": "0.8", "linewidth": 0.6}))
    return styled


def _legend(figure: Figure, axes: Axes, ranking: Ranking) -> None:
    handles, labels = axes.get_legend_handles_labels()
    if handles:
        figure.legend(handles, labels, loc="outside right upper", title=textwrap.fill(", ".join(ranking.keys), 28))


@_png
def draw_curves(ranking: Ranking) -> Figure:
    """Each setting's learning curves, averaged over its seeds."""
    figure, panels = _panels(2, 5.4)
    for setting, style in _each_setting(ranking):
        by_epoch = defaultdict(list)
        for job in setting.finished or setting.jobs:
            for row in records.read_rows(job.folder / records.METRICS):
                if row["kind"] == "epoch" and row["train_loss"] is not None:
                    by_epoch[row["epoch"]].append(row)
        for axes, name in zip(panels, ("train_loss", "val_accuracy"), strict=True):
            means = [fmean(row[name] for row in rows) for rows in by_epoch.values()]
            if means:
                axes.plot(list(by_epoch), means, marker="." if len(means) < 20 else None, **style)
            axes.set(xlabel="epoch", ylabel=name)
    for axes in panels:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _legend(figure, panels[0], ranking)
    return figure


@_png
def draw_depths(ranking: Ranking) -> Figure:
    """Each setting's rate against depth."""
    figure, (axes,) = _panels(1, 7.2)
    rates: list[float] = []
    for setting, style in _each_setting(ranking):
        plans = (records.read_json(job.folder / records.PLAN) for job in setting.jobs)
        if plan := next(filter(None, plans), None):
            name, trunks = _rates_by_depth(plan)
            for points in trunks.values():
                x, y = zip(*points, strict=True)
                axes.plot(
                    [at / max(1, max(x)) for at in x],
                    y,
                    marker="." if name.startswith("level") else None,
                    **style,
                )
                style = {**style, "label": None}
                rates += y
    axes.set(xlabel="depth, from stem (0) to head (1)", ylabel="peak rate")
    _log_if_wide(axes, "y", rates)
    _legend(figure, axes, ranking)
    return figure
