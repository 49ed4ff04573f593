"""The choices that several readers make: of a warm-up, a clip, or a schedule for a table of learning rates."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from hydra_optim.config.durations import Duration
from hydra_optim.errors import some
from hydra_optim.migration.recipe import Choice, Recipe
from hydra_optim.migration.section import Section


def epochs(amount: float) -> str:
    return f"{amount:.12g}ep"


def in_unit(amount: float, unit: str) -> Duration:
    """`amount` as a duration. `unit` is `epoch` or `step`."""
    return epochs(amount) if unit == "epoch" else math.ceil(amount)


def warmup_in_epochs(recipe: Recipe, length: float, **keys: Any) -> dict[str, Any]:
    """A schedule's keys for a warm-up of `length` epochs, with further `keys`. Empty if `length` is 0."""
    if not length:
        return {}
    if length != int(length):
        recipe.notes.append(f"The warm-up of {length:g} epochs is rounded to the nearest whole update.")
    return {"warmup": epochs(length), **keys}


def global_clip(max_norm: float | None) -> Choice:
    return Choice("global_norm", max_norm=max_norm) if max_norm else Choice("none")


def drops(milestones: Sequence[float], gamma: float) -> list[tuple[float, float]]:
    """The table of a schedule that multiplies by `gamma` at each milestone."""
    return [(time, gamma ** (index + 1)) for index, time in enumerate(sorted(milestones))]


def stepwise(recipe: Recipe, table: Sequence[tuple[float, float]], unit: str, **keys: Any) -> Choice:
    """The simplest schedule for a table of (from when, factor on `optimizer.lr`), with further `keys`.

    The recipe must have its optimizer and its length by now.
    """
    end = (recipe.epochs if unit == "epoch" else recipe.updates) or math.inf
    if unreached := [f"{time:,g}" for time, _ in table if time >= end]:
        recipe.notes.append(f"The run ends before the learning rate changes at {unit} {some(unreached)}: left out.")
    factor_from = {time: factor for time, factor in table if time < end}  # of two rows at one time, the later wins
    if not factor_from:
        return Choice("constant", **keys)

    times = [in_unit(time, unit) for time in factor_from]
    factors = list(factor_from.values())
    gamma = factors[0]
    is_geometric = all(math.isclose(later, earlier * gamma) for earlier, later in pairwise(factors))
    if is_geometric and 0 < gamma < 1:
        return Choice("multistep", milestones=times, gamma=gamma, **keys)
    lr = recipe.optimizer.keys["lr"]
    return Choice("piecewise", steps=[[time, lr * factor] for time, factor in zip(times, factors, strict=True)], **keys)


def mode_for_table(table: Sequence[tuple[float, float]], warmup: float, mode: str) -> str | None:
    """The `warmup_mode` for a table: `mode`, or None where the default gives the same curve.

    A table counts from update 0 in every mode, so the modes differ only if it has a row within the warm-up.
    """
    return mode if any(time <= warmup for time, _ in table) else None


def relative_steps(
    section: Section, times_key: str, factors_key: str, recipe: Recipe
) -> tuple[float, list[tuple[float, float]]]:
    """SlowFast's table, which PaddleVideo has too: its first factor, and its other rows relative to that."""
    times, factors = section.numbers(times_key, []), section.numbers(factors_key, [])
    if not times or times[0] != 0:
        section.refuse(times_key, "must start with 0.")
    reached = [time for time in times if time < (recipe.epochs or math.inf)]
    if len(factors) < len(reached) or not factors[0]:
        section.refuse(factors_key, f"must start above 0, and have an item for each of {times_key}.")
    return factors[0], [(time, factor / factors[0]) for time, factor in zip(times[1:], factors[1:], strict=False)]
