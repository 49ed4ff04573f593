"""The curves. Each takes its settings and the timeline, and gives pure functions of u = t - warmup."""

import functools
import math
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

from hydra_optim.config.schema import factory
from hydra_optim.config.schemas import schedule as schemas
from hydra_optim.errors import ConfigError
from hydra_optim.schedules.clock import Clock
from hydra_optim.schedules.timeline import Curve, Timeline, half_cosine


def _curve(schema: type[schemas.Schedule]) -> Callable[[Callable[..., Curve]], Callable[..., Any]]:
    """Make a curve a `_target_`, called as `(optimizer, total_steps, steps_per_epoch)`."""

    def decorate(make: Callable[..., Curve]) -> Callable[..., Any]:
        @factory(schema, "optimizer", "total_steps", "steps_per_epoch")
        @functools.wraps(make)
        def target(
            settings: Any, optimizer: Any, total_steps: int | None = None, steps_per_epoch: int | None = None
        ) -> Any:
            from hydra_optim.schedules.scheduler import Scheduler  # the curves themselves need no torch

            return Scheduler(optimizer, settings, target, Clock(total_steps, steps_per_epoch))

        target.curve = make  # type: ignore[attr-defined]
        return target

    return decorate


def _arrive(s: schemas.Arriving, line: Timeline, height: Callable[[float], float]) -> Curve:
    span = line.span(s.duration)
    return Curve(lambda u: line.above_floor(height(u / span)), end=line.warmup + span)


@_curve(schemas.Constant)
def constant(s: schemas.Constant, line: Timeline) -> Curve:
    return Curve(lambda u: 1.0)


@_curve(schemas.Cosine)
def cosine(s: schemas.Cosine, line: Timeline) -> Curve:
    return _arrive(s, line, half_cosine)


@_curve(schemas.Poly)
def poly(s: schemas.Poly, line: Timeline) -> Curve:
    return _arrive(s, line, lambda progress: (1 - progress) ** s.power)


@_curve(schemas.Linear)
def linear(s: schemas.Linear, line: Timeline) -> Curve:
    if s.alpha is None:
        return _arrive(s, line, lambda progress: 1 - progress)
    slope = s.alpha / line.hold
    end = None if s.duration is None else line.warmup + line.span(s.duration)
    return Curve(lambda u: slope * u + s.beta, end=end)


@_curve(schemas.WSD)
def wsd(s: schemas.WSD, line: Timeline) -> Curve:
    decay, span = line.clock.length("schedule.decay", s.decay), line.span(s.duration)
    if decay > span:
        raise ConfigError(
            f"schedule.decay={s.decay} is {decay} updates, but only {span} follow the warm-up. Shorten it."
        )
    shapes: dict[str, Callable[[float], float]] = {
        "linear": lambda x: 1 - x,
        "cosine": half_cosine,
        "sqrt": lambda x: 1 - math.sqrt(x),
    }
    shape = shapes[s.shape]
    return Curve(lambda u: line.above_floor(shape(max(0, u - span + decay) / decay)), end=line.warmup + span)


@_curve(schemas.CosineRestarts)
def cosine_restarts(s: schemas.CosineRestarts, line: Timeline) -> Curve:
    period = line.clock.length("schedule.period", s.period)

    def factor(u: int) -> float:
        cycle, within, length = 0, u, period
        if s.period_mult == 1:
            cycle, within = divmod(u, period)
        while within >= length:
            cycle, within, length = cycle + 1, within - length, round(length * s.period_mult)
        if cycle and not within and u + line.warmup == line.clock.total_steps:
            return line.floor  # a run that ends with a cycle doesn't restart
        return line.above_floor(s.gamma**cycle * half_cosine(within / length))

    return Curve(factor)


@_curve(schemas.Step)
def step(s: schemas.Step, line: Timeline) -> Curve:
    every = line.clock.length("schedule.every", s.every)
    return Curve(lambda u: s.gamma ** (u // every))


@_curve(schemas.Exponential)
def exponential(s: schemas.Exponential, line: Timeline) -> Curve:
    every = line.clock.length("schedule.every", s.every)
    return Curve(lambda u: s.gamma ** (u / every))


@_curve(schemas.Multistep)
def multistep(s: schemas.Multistep, line: Timeline) -> Curve:
    if not s.milestones:
        raise ConfigError("schedule.milestones is empty. Give some, such as [30ep,60ep].")
    marks = line.marks("schedule.milestones", s.milestones)
    return Curve(lambda u: s.gamma ** bisect_right(marks, u))


@_curve(schemas.Piecewise)
def piecewise(s: schemas.Piecewise, line: Timeline) -> Curve:
    if not s.steps:
        raise ConfigError("schedule.steps is empty. Give pairs of time and rate: [[5ep,1e-4],[8ep,1e-5]].")
    marks = line.marks("schedule.steps", [when for when, _ in s.steps])
    if len(set(marks)) < len(marks):
        raise ConfigError(f"schedule.steps={s.steps} gives two rates for one update. Keep one of them.")
    factors = [1.0, *(line.share("schedule.steps", rate) for _, rate in s.steps)]
    return Curve(lambda u: factors[bisect_right(marks, u)])


@_curve(schemas.InverseSqrt)
def inverse_sqrt(s: schemas.InverseSqrt, line: Timeline) -> Curve:
    given = s.timescale
    timescale = (line.warmup or 10_000) if given is None else line.clock.length("schedule.timescale", given)
    return Curve(lambda u: math.sqrt(timescale / (timescale + u)))


@_curve(schemas.Cyclic)
def cyclic(s: schemas.Cyclic, line: Timeline) -> Curve:
    up = line.clock.length("schedule.up", s.up)
    down = up if s.down is None else line.clock.length("schedule.down", s.down)
    head_start = up if line.warmup else 0  # warm-up ends at the peak

    def height(u: int) -> float:
        cycle, within = divmod(u + head_start, up + down)
        triangle = within / up if within <= up else (up + down - within) / down
        return triangle * (0.5**cycle if s.mode == "triangular2" else s.gamma**u)

    return Curve(lambda u: line.above_floor(height(u)), height)


@_curve(schemas.OneCycle)
def one_cycle(s: schemas.OneCycle, line: Timeline) -> Curve:
    span = line.span()
    top, last = s.pct_start * span - 1, span - 1  # torch counts both phases so
    first = 1 / s.div_factor

    def height(u: int) -> float:
        if u >= last:
            return 0.0
        distance = (top - u) / top if u < top else (u - top) / (last - top)
        return half_cosine(distance) if s.anneal_strategy == "cos" else 1 - distance

    def factor(u: int) -> float:
        low = first if u < top else first / s.final_div_factor
        return low + (1 - low) * height(u)

    return Curve(factor, height)


@_curve(schemas.Plateau)
def plateau(s: schemas.Plateau, line: Timeline) -> Curve:
    return Curve(lambda u: 1.0)  # the drops depend on metrics, not on time: see `Stalls`
