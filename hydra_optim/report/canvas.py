"""What all pictures share: their style, their axes, and becoming a PNG file."""

import functools
import io
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, ParamSpec

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

Arguments = ParamSpec("Arguments")

GREY = "#9aa3ad"
RED = "#cf222e"

_WIDE_RANGE = 8  # values that span this factor get a logarithmic axis
_FEW_DECADES = 200  # values that span less than this factor pass too few powers of ten to label an axis
_MOST_ROW_LABELS = 52
_STYLE: Any = {
    "text.parse_math": False,  # users' values are text, whatever dollar signs they have
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.formatter.useoffset": False,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.title_fontsize": 8,
    "figure.constrained_layout.use": True,
}


def as_png(draw: Callable[Arguments, Figure]) -> Callable[Arguments, bytes]:
    """Make a function that draws a figure do so in our style, and return a PNG file's bytes."""

    @functools.wraps(draw)
    def render(*args: Arguments.args, **kwargs: Arguments.kwargs) -> bytes:
        buffer = io.BytesIO()
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # the tables show what the font can't
            draw(*args, **kwargs).savefig(buffer, format="png", dpi=140, metadata={"Software": None})
        return buffer.getvalue()

    return render


def side_by_side(count: int, width: float, height: float = 3.6, **layout: Any) -> tuple[Figure, list[Axes]]:
    """A figure of `width` inches, and its `count` panels."""
    figure = Figure(figsize=(width, height))
    return figure, list(figure.subplots(1, count, squeeze=False, **layout)[0])


def shorten(text: str, most: int = 28) -> str:
    text = " ".join(text.split())
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[: half - 1]}…{text[-half:]}"


def is_wide(values: Sequence[float]) -> bool:
    return bool(values) and min(values) > 0 and max(values) >= _WIDE_RANGE * min(values)


def log_if_wide(axes: Axes, name: Literal["x", "y"], values: Sequence[float]) -> None:
    if is_wide(values):
        use_log_scale(axes, name, values)


def use_log_scale(axes: Axes, name: Literal["x", "y"], values: Sequence[float], *, roomy: bool = True) -> None:
    axes.set(**{f"{name}scale": "log"})
    label_log_axis(axes.xaxis if name == "x" else axes.yaxis, values, roomy=roomy)


def label_log_axis(axis: Axis, values: Sequence[float], *, roomy: bool = True) -> None:
    """Label the powers of ten. If those are too few, add their multiples by 2 and 5, or by 3 on a crowded axis."""
    if max(values) < _FEW_DECADES * min(values):
        is_crowded = not roomy and is_wide(values)
        axis.set_major_locator(LogLocator(subs=(1, 3) if is_crowded else (1, 2, 5)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: tick_label(value)))
    axis.set_minor_formatter(NullFormatter())


def whole_ticks(most: int = 7) -> MaxNLocator:
    return MaxNLocator(nbins=most, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)


def label_rows(axes: Axes, labels: list[str]) -> None:
    """Name the rows 0, 1, 2 and so on from the bottom up: all of them, or some and the top one."""
    step = math.ceil(len(labels) / _MOST_ROW_LABELS)
    rows = range(len(labels) - 1, -1, -step)
    axes.set_yticks(rows, [labels[row] for row in rows], size=8)
    axes.set_ylim(-0.5, len(labels) - 0.5)


def tick_label(value: float) -> str:
    """A number as it would be typed: 0.05, 3e-4."""
    if value == 0 or 0.01 <= abs(value) < 1e5:
        return f"{value:.5g}"
    digits, exponent = f"{value:.2e}".split("e")
    return f"{digits.rstrip('0').rstrip('.')}e{int(exponent)}"
