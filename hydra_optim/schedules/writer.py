"""Writing a timeline's values into the parameter groups, and taking up what others wrote there."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hydra_optim.errors import ConfigError, some
from hydra_optim.schedules.timeline import Timeline
from hydra_optim.schedules.timing import THROUGHOUT, Stage
from hydra_optim.torch_private import write_count

Group = dict[str, Any]

_ROUNDING = 1e-6  # a learning rate in a tensor comes back rounded


class GroupWriter:
    """Gives each group its base value times the timeline's factor at `position`, times its stage's factor.

    Base values are stored in the groups (`initial_lr` and the like), so a resumed run follows its config. This holds no
    optimizer, so the optimizer's hooks can keep it alive without a reference cycle.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, timeline: Timeline, stages: Sequence[Stage]):
        self.timeline, self.stages = timeline, list(stages)
        self.has_stages = any(stage != THROUGHOUT for stage in stages)
        self.position = 0  # the finished updates
        self.drop = 1.0  # the product of `plateau`'s drops so far
        self.bases: list[float] = []
        self.lrs: list[float] = []  # as last written
        self._planned_bases: list[float] = []  # before anything was set by hand
        self._written: list[tuple[Any, int | None]] = []  # each group's `lr` object, and a tensor's count of writes
        self._final_decay = _final_decay_factor(optimizer, timeline)
        self._momentum_key = _momentum_key(optimizer) if timeline.settings.momentum_range() else None
        _refuse_lr_scale(optimizer.param_groups)
        self.read_anew(optimizer.param_groups)

    # The schedule. These methods change nothing.

    def factor(self, t: int, limit_scale: float = 1.0) -> float:
        factor = self.timeline.factor(t, limit_scale)
        return factor if self.drop == 1 else max(self.timeline.floor * limit_scale, factor * self.drop)

    def lrs_at(self, t: int, bases: list[float]) -> list[float]:
        if self.timeline.settings.shares_floor:
            lrs = [self._curve_lr(base, t) for base in bases]
        else:
            factor = self.factor(t)
            lrs = [base * factor for base in bases]
        if self.has_stages:
            return [lr * stage.factor(t) for lr, stage in zip(lrs, self.stages, strict=True)]
        return lrs

    def weight_decay_at(self, t: int, group: Group) -> float:
        if self._final_decay is None:
            return float(group.get("weight_decay", 0.0))
        scale = 1 + (self._final_decay - 1) * self.timeline.weight_decay_progress(t)
        return float(group["initial_weight_decay"] * scale)

    def _curve_lr(self, base: float, t: int) -> float:
        """A group's learning rate, leaving its stage aside."""
        shares_limits = self.timeline.settings.shares_floor and base > 0
        return base * self.factor(t, self.timeline.peak / base if shares_limits else 1.0)

    # Writing.

    def write(self, groups: list[Group]) -> None:
        self.lrs = self.lrs_at(self.position, self.bases)
        self._written = [set_lr(group, lr) for group, lr in zip(groups, self.lrs, strict=True)]
        self._write_decay_and_momentum(groups)

    def _write_decay_and_momentum(self, groups: list[Group]) -> None:
        if self._final_decay is not None:
            for group in groups:
                group["weight_decay"] = self.weight_decay_at(self.position, group)
        if momenta := self.timeline.settings.momentum_range():
            at_bottom, at_top = momenta
            momentum = at_bottom - (at_bottom - at_top) * self.timeline.cycle_height(self.position)
            for group in groups:
                if self._momentum_key == "momentum":
                    group["momentum"] = momentum
                else:
                    group["betas"] = (momentum, *group["betas"][1:])

    def start_new_groups(self, groups: list[Group]) -> None:
        """Put added groups on the curve, and leave the others as they are."""
        added = groups[len(self.bases) :]
        _refuse_lr_scale(added)
        for group in added:
            base = self._base_of(group)
            self.bases.append(base)
            self._planned_bases.append(base)
            self.stages.append(THROUGHOUT)
            self.lrs.append(self._curve_lr(base, self.position))
            self._written.append(set_lr(group, self.lrs[-1]))
        self._write_decay_and_momentum(added)

    # Reading.

    def read_anew(self, groups: list[Group]) -> None:
        """Take the groups as they are, as after the optimizer was made or loaded: nothing in them was set by hand."""
        self.bases = [self._base_of(group) for group in groups]
        self._planned_bases = list(self.bases)
        self.stages = self.stages[: len(groups)] + [THROUGHOUT] * (len(groups) - len(self.stages))
        self.lrs = [float(group["lr"]) for group in groups]
        self._written = [_identity(group["lr"]) for group in groups]

    def read(self, groups: list[Group]) -> str | None:
        """Take up added groups, and learning rates that were set by hand. Call this before every move.

        Returns why the schedule can't go on from such a learning rate, if it can't.
        """
        if len(groups) > len(self.bases):
            self.start_new_groups(groups)
        elif len(groups) < len(self.bases):
            self.read_anew(groups)
        if not (by_hand := self.set_by_others(groups)):
            return None
        self.bases, refused = self.bases_through(by_hand)
        for index in by_hand:
            groups[index]["initial_lr"] = self.bases[index]
        for index, consequence in refused.items():
            return (
                f"The learning rate of group {groups[index].get('name', index)} was set to {by_hand[index]:g} by hand "
                f"at update {self.position}. The schedule goes on in proportion from such a value, so {consequence}. "
                "Set the peak with optimizer.lr or a rule's lr_mult, or use schedule=constant and set them yourself."
            )
        return None

    def set_by_others(self, groups: list[Group]) -> dict[int, float]:
        """The learning rates that someone else has written since we did, even to the same value, by group index.

        Only those are read, since reading a tensor waits for the accelerator.
        """
        found = {}
        for index, (group, (ours, writes)) in enumerate(zip(groups, self._written, strict=False)):
            lr = group["lr"]
            if lr is not ours or (writes is not None and write_count(lr) != writes):
                found[index] = float(lr)
        return found

    def bases_through(self, by_hand: dict[int, float]) -> tuple[list[float], dict[int, str]]:
        """The base values with which the curve passes through `by_hand` now, and what is wrong where it can't."""
        changed = {i: lr for i, lr in by_hand.items() if not math.isclose(lr, self.lrs[i], rel_tol=_ROUNDING)}
        bases = list(self.bases)
        refused: dict[int, str] = {}
        if not changed:
            return bases, refused
        top = max(self.timeline.times_from(self.position), key=self.factor)
        for index, lr in changed.items():
            base, planned = self._base_through(index, lr), self._planned_bases[index]
            highest = self._curve_lr(base, top)
            if base > planned * (1 + _ROUNDING) and highest > max(planned, lr) * (1 + _ROUNDING):
                refused[index] = f"it would rise to {highest:g}, where the planned peak is {planned:g}"
            elif lr and not self.factor(top):
                refused[index] = "it would fall back to 0 at once, since the curve has ended"
            else:
                bases[index] = base

        # A loop that scales every group's learning rate also means those that are at 0, as while they wait.
        ratios = [lr / self.lrs[index] for index, lr in by_hand.items() if self.lrs[index]]
        if ratios and not refused and math.isclose(min(ratios), max(ratios), rel_tol=_ROUNDING):
            for index in by_hand.keys() - changed.keys():
                bases[index] *= ratios[0]
        return bases, refused

    def _base_through(self, index: int, lr: float) -> float:
        base, t = self.bases[index], self.position
        curve_lr = lr / (self.stages[index].factor(t) or 1.0)
        if self.timeline.settings.shares_floor and base:  # the floor's part doesn't scale
            slope = (self._curve_lr(2 * base, t) - self._curve_lr(base, t)) / base
            return max(0.0, base + (curve_lr - self._curve_lr(base, t)) / slope) if slope else lr
        factor = self.factor(t)
        return curve_lr / factor if factor else lr  # where the curve is at 0, only the peak can be meant

    def _base_of(self, group: Group) -> float:
        """Note a group's base values in it. Reset a weight decay or momentum that only an earlier schedule moved."""
        moved = (self._momentum_key, None if self._final_decay is None else "weight_decay")
        for key in ("weight_decay", "momentum", "betas"):
            if key in moved:
                group.setdefault(f"initial_{key}", group[key])
            elif f"initial_{key}" in group:
                group[key] = group.pop(f"initial_{key}")
        return float(group.setdefault("initial_lr", float(group["lr"])))


def set_lr(group: Group, lr: float) -> tuple[Any, int | None]:
    """Returns the `_identity` of what it wrote. A tensor is filled, since a compiled or captured step holds it."""
    if type(group["lr"]) is not float and isinstance(group["lr"], Tensor):  # the first test is much the quicker
        return _identity(group["lr"].fill_(lr))
    group["lr"] = lr
    return lr, None


def _identity(lr: Any) -> tuple[Any, int | None]:
    """What tells whether anyone has written a group's `lr` since: the object, and a tensor's count of writes."""
    return lr, write_count(lr) if isinstance(lr, Tensor) else None


def _final_decay_factor(optimizer: torch.optim.Optimizer, timeline: Timeline) -> float | None:
    """`final_weight_decay` as a factor on each group's weight decay."""
    final = timeline.settings.final_weight_decay
    if final is None:
        return None
    if not optimizer.defaults.get("weight_decay"):
        raise ConfigError(
            f"schedule.final_weight_decay={final} scales each group's decay from optimizer.weight_decay, which is 0. "
            "Start it above 0."
        )
    return float(final / optimizer.defaults["weight_decay"])


def _momentum_key(optimizer: torch.optim.Optimizer) -> str:
    """The key that `cycle_momentum` moves."""
    key = "momentum" if "momentum" in optimizer.defaults else "betas"
    if key not in optimizer.defaults:
        raise ConfigError("schedule.cycle_momentum=true needs an optimizer with momentum or betas.")
    given = [group.get(f"initial_{key}", group[key]) for group in optimizer.param_groups]
    momenta = {value[0] if key == "betas" else value for value in given}
    if len(momenta) > 1:
        raise ConfigError(
            f"schedule.cycle_momentum=true gives all groups one momentum, but they have {some(sorted(momenta))}. "
            "Remove either the cycle or the groups' own values."
        )
    return key


def _refuse_lr_scale(groups: list[Group]) -> None:
    if any(group.get("lr_scale", 1) != 1 for group in groups):
        raise ConfigError("A group has an lr_scale, which nothing here applies. Multiply its lr by it.")
