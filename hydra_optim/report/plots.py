"""The pictures. Each function gives a PNG file's bytes."""

import functools
import io
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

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
