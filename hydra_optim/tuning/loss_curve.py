"""Reading a range test's losses: when to stop, and what to suggest. This needs no torch."""

import math
from dataclasses import dataclass
from statistics import fmean, median

_SMOOTHING = 1.5  # a loss is averaged with those whose learning rates are within this factor of its own
_RECENT = 5  # a median of this many losses ignores a bad batch or two
_ROUNDING = 1e-4  # a loss that changes by a smaller share is flat
_VALLEY_BEGINS = 0.9  # the loss is in its valley once it has made this share of its whole fall
_SLOPE_REACH = 1.8  # a slope is measured from this factor below a learning rate to this factor above it
# The steepest fall is sought within this factor of the bottom's learning rate. An earlier drop is a new head finding
# its scale.
_STEEPEST_WITHIN = 30
# A loss has diverged once it has risen by both this share of its start and this many times its noise.
_DIVERGED_SHARE = 0.5
_DIVERGED_NOISES = 5


@dataclass
class CurveReading:
    suggestion: float | None
    reason: str


def has_diverged(losses: list[float]) -> bool:
    """Whether the loss is now well above where it began. It may be negative, or noisy around 0."""
    if len(losses) < 2 * _RECENT:
        return False
    start = median(losses[:_RECENT])
    margin = max(_DIVERGED_SHARE * abs(start), _DIVERGED_NOISES * _noise(losses[: 2 * _RECENT]))
    return median(losses[-_RECENT:]) > start + margin


def smooth(lrs: list[float], losses: list[float]) -> list[float]:
    """A mean over both sides, since a running mean would lag, and so suggest too high a learning rate."""
    if len(lrs) < 2:
        return list(losses)
    reach = _steps_within(_SMOOTHING, lrs)
    return [fmean(losses[max(0, index - reach) : index + reach + 1]) for index in range(len(losses))]


def read_curve(lrs: list[float], losses: list[float], diverged: bool) -> CurveReading:
    if len(losses) < 2 * _RECENT:
        return CurveReading(None, "The loss diverged almost at once. Lower start_lr.")
    smoothed = smooth(lrs, losses)
    lowest = min(smoothed)
    bottom = smoothed.index(lowest)
    first_tenth = losses[: max(_RECENT, len(losses) // 10)]
    start = median(first_tenth)
    fall = start - lowest
    noise = _noise(losses[: max(bottom, 3 * len(losses) // 4)])  # the last ones may be diverging
    smallest_real_fall = max(_fall_by_chance(lrs, noise), _ROUNDING * abs(start))
    if lowest >= losses[0] or fall <= smallest_real_fall:
        return CurveReading(
            None,
            "The loss never fell by clearly more than it varies between batches. Try more steps, larger batches "
            "(or accumulate), or a wider range. The model may also be trained already.",
        )

    valley_edge = start - _VALLEY_BEGINS * fall
    if not diverged and max(smoothed[bottom:]) <= valley_edge + noise:
        return CurveReading(None, f"The loss hadn't begun to rise at a learning rate of {lrs[-1]:.2g}. Raise end_lr.")

    # A full run's best peak lies between the steepest fall and the bottom, and nearer to the bottom. The usual rules,
    # the steepest fall or a tenth of the bottom, are far too low for fine-tuning.
    bottom = _first_bottom(smoothed, valley_edge)
    steepest = _steepest_fall(lrs, smoothed, bottom)
    suggestion = lrs[steepest] ** (1 / 3) * lrs[bottom] ** (2 / 3)
    reason = (
        f"The loss fell from {start:.4g} to {smoothed[bottom]:.4g}: fastest at a learning rate of "
        f"{lrs[steepest]:.2g}, and until {lrs[bottom]:.2g}."
    )
    if steepest == bottom:
        reason += " That fall was abrupt, and may be one batch's luck: repeat the test with more steps."
    return CurveReading(float(f"{suggestion:.2g}"), reason)


def _fall_by_chance(lrs: list[float], noise: float) -> float:
    """With the default range and steps, noise alone falls further than this in about one test in a hundred."""
    averaged = 2 * _steps_within(_SMOOTHING, lrs) + 1
    return noise * (1.4 + 2.5 / math.sqrt(averaged))


def _first_bottom(smoothed: list[float], valley_edge: float) -> int:
    """In a wide valley, noise decides which point is lowest. The first one is the safe one."""
    index = next(index for index, loss in enumerate(smoothed) if loss <= valley_edge)
    while index + 1 < len(smoothed) and smoothed[index + 1] < smoothed[index]:
        index += 1
    return index


def _steepest_fall(lrs: list[float], smoothed: list[float], bottom: int) -> int:
    reach = max(1, _steps_within(_SLOPE_REACH, lrs))
    earliest = max(0, bottom - _steps_within(_STEEPEST_WITHIN, lrs))

    def fall_around(index: int) -> float:
        return smoothed[max(0, index - reach)] - smoothed[min(bottom, index + reach)]

    return max(range(earliest, bottom + 1), key=fall_around)


def _steps_within(factor: float, lrs: list[float]) -> int:
    """The steps of the test over which the learning rate grows by at most `factor`."""
    return int(math.log(factor) / math.log(lrs[1] / lrs[0]))


def _noise(losses: list[float]) -> float:
    """The standard deviation of one batch's loss. Second differences leave out the trend, and a median the spikes."""
    triples = zip(losses, losses[1:], losses[2:], strict=False)
    bends = [abs(before - 2 * loss + after) for before, loss, after in triples]
    median_bend_of_unit_noise = 0.6745 * math.sqrt(6)  # the median of |N(0, 1)|, times a bend's deviation
    return median(bends) / median_bend_of_unit_noise
