"""The picture of a range test."""

from matplotlib.figure import Figure

from hydra_optim.report.canvas import GREY, as_png, side_by_side, tick_label, use_log_scale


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
