"""mmengine's `param_scheduler`: a list of schedulers that each scale the learning rate from `begin` up to `end`.

We can express a warm-up and one curve. The curve may begin with the warm-up, at its end, or later.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hydra_optim.config import checks
from hydra_optim.config.durations import Duration
from hydra_optim.migration.formats import choices
from hydra_optim.migration.formats.mmengine_types import class_name, read_type
from hydra_optim.migration.recipe import Choice, Recipe
from hydra_optim.migration.section import Section

_ONE_THIRD = 1 / 3  # the default factor of LinearLR and ConstantLR
_MOST_DROPS = 100  # of a StepLR that is written out as milestones


@dataclass
class _Phase:
    """One scheduler. Its times are in `unit`: `epoch`, or `step` for updates."""

    section: Section
    type: str
    unit: str
    interval: str  # how often it changes the learning rate
    batches: int  # mmengine counts batches: this many make one of `unit`
    run_length: float | None  # None if the file has it only in the other unit
    begin: float = 0
    end: float | None = None  # None if it is the run's, and that is unknown

    def time(self, value: float) -> float:
        return value // self.batches if self.unit == "step" else value

    def duration(self, time: float) -> Duration:
        return choices.in_unit(time, self.unit)

    @property
    def lasts_to_the_end(self) -> bool:
        return self.end is None or (self.run_length is not None and self.end >= self.run_length)


def read(file: Section, recipe: Recipe, accumulation: int) -> Choice:
    sections = file.sections("param_scheduler")
    phases = [_phase(section, recipe, accumulation) for section in sections]
    if any(phase.batches > 1 for phase in phases):
        recipe.notes.append(
            f"mmengine counts batches, and {accumulation} make an update: times are divided by that. It reads its "
            "curve at an update's last batch, which shifts it by less than one update."
        )
    phases = [phase for phase in phases if not _changes_nothing(phase)]
    warmup = next(filter(_is_warmup, phases), None)
    curves = [phase for phase in phases if phase is not warmup]
    if len(curves) > 1:
        curves[1].section.refuse("type", "is a second curve, and a schedule has one warm-up and one curve.")

    keys = _warmup_keys(warmup) if warmup else {}
    schedule = _CURVES[curves[0].type](curves[0], warmup, recipe) if curves else Choice("constant")
    if warmup and warmup.interval != schedule.keys.get("interval", "step"):
        keys["warmup_interval"] = warmup.interval
    schedule.keys = {**keys, **schedule.keys}
    if warmup and schedule.option == "wsd" and warmup.unit != curves[0].unit:
        recipe.notes.append(
            f"The warm-up must be over ({warmup.section.quote('end')}, in {warmup.unit}s) before the curve begins "
            f"({curves[0].section.quote('begin')}, in {curves[0].unit}s), and the file doesn't tell how long an epoch "
            "is. If they overlap, build refuses schedule.decay as too long."
        )
    for section in sections:
        section.ignore("verbose")
        section.refuse_unread()
    return schedule


def _phase(section: Section, recipe: Recipe, accumulation: int) -> _Phase:
    name = class_name(section.peek("type"))
    if name.endswith(("Momentum", "WeightDecay", "ParamScheduler")):
        section.refuse("type", "can't be imported: only schedulers of the learning rate are.")
    read_type(section, *_CURVES)
    by_epoch = section.flag("by_epoch", True)
    every_update = section.given("convert_to_iter_based", checks.flag) or not by_epoch
    if by_epoch and recipe.epochs is None:
        section.refuse("by_epoch", "counts epochs, and train_cfg counts iterations. Give its times in iterations.")
    unit, batches, run_length = ("epoch", 1, recipe.epochs) if by_epoch else ("step", accumulation, recipe.updates)
    phase = _Phase(section, name, unit, "step" if every_update else "epoch", batches, run_length)
    phase.begin = phase.time(section.given("begin", checks.NON_NEGATIVE) or 0)
    end = section.given("end", checks.POSITIVE)
    phase.end = run_length if end is None else phase.time(end)
    if phase.end is not None and phase.end <= phase.begin:
        section.refuse("end", "must come after begin.")
    return phase


def _factors(phase: _Phase) -> tuple[float, float]:
    """The first and the last factor of a LinearLR or a ConstantLR."""
    section = phase.section
    if phase.type == "ConstantLR":
        return section.get("factor", _ONE_THIRD, checks.UNIT), 1.0
    last = section.given("end_factor", checks.UNIT)
    return section.get("start_factor", _ONE_THIRD, checks.DECAY), 1.0 if last is None else last


def _changes_nothing(phase: _Phase) -> bool:
    return phase.type in ("LinearLR", "ConstantLR") and _factors(phase) == (1, 1)


def _is_warmup(phase: _Phase) -> bool:
    return phase.type in ("LinearLR", "ConstantLR") and phase.begin == 0 and _factors(phase)[1] == 1


def _warmup_keys(phase: _Phase) -> dict[str, Any]:
    if phase.end == 1 and phase.interval == phase.unit:
        phase.section.refuse("end", "leaves no step to rise in, so mmengine stays at the warm-up's start for good.")
    return {
        "warmup": "100%" if phase.end is None else phase.duration(phase.end),
        "warmup_factor": _factors(phase)[0],
        "warmup_shape": "linear" if phase.type == "LinearLR" else "constant",
        "warmup_inclusive": True,
    }


def _start_of(curve: _Phase, warmup: _Phase | None) -> str:
    """The `warmup_mode` for the curve's `begin`: `multiply` or `before`; or else `later`, for a hold at the peak."""
    if curve.begin == 0:
        return "multiply" if warmup else "before"
    if warmup is None or warmup.unit != curve.unit or warmup.end is None:
        return "later"
    if curve.begin < warmup.end:
        curve.section.refuse("begin", "lies inside the warm-up, which can't be expressed.")
    return "before" if curve.begin == warmup.end else "later"


def _table(curve: _Phase, warmup: _Phase | None, recipe: Recipe, times: list[float]) -> Choice:
    """Drops at `times`, which count from the scheduler's `begin`."""
    gamma = curve.section.get("gamma", 0.1, checks.POSITIVE)
    times = [curve.begin + time for time in times]
    late = [] if curve.lasts_to_the_end else [time for time in times if time >= (curve.end or 0)]
    if late:
        recipe.notes.append(f"The scheduler's end={curve.end:g} comes before its drop at {late[0]:g}: left out.")
    return choices.stepwise(recipe, choices.drops([time for time in times if time not in late], gamma), curve.unit)


def _multistep(curve: _Phase, warmup: _Phase | None, recipe: Recipe) -> Choice:
    return _table(curve, warmup, recipe, [curve.time(time) for time in curve.section.numbers("milestones")])


def _step(curve: _Phase, warmup: _Phase | None, recipe: Recipe) -> Choice:
    every = max(1, curve.time(curve.section.count("step_size")))
    mode = _start_of(curve, warmup)
    if curve.lasts_to_the_end and mode != "later":
        return Choice("step", every=curve.duration(every), gamma=curve.section.number("gamma", 0.1), warmup_mode=mode)
    if curve.end is None or (curve.end - curve.begin) / every > _MOST_DROPS:
        curve.section.refuse("begin", "must be 0 or the warm-up's end, for so many drops.")
    return _table(curve, warmup, recipe, list(range(int(every), int(curve.end - curve.begin), int(every))))


def _exponential(curve: _Phase, warmup: _Phase | None, recipe: Recipe) -> Choice:
    mode = _start_of(curve, warmup)
    if mode == "later" or not curve.lasts_to_the_end or curve.interval != curve.unit:
        curve.section.refuse("type", "can be expressed only from the warm-up to the run's end, and in its own unit.")
    gamma = curve.section.number("gamma") ** curve.batches
    return Choice("exponential", gamma=gamma, every=curve.duration(1), interval=curve.interval, warmup_mode=mode)


def _cosine(curve: _Phase, warmup: _Phase | None, recipe: Recipe) -> Choice:
    section = curve.section
    if not curve.lasts_to_the_end:
        section.refuse(
            "end",
            "stops the cosine a step short of eta_min while the run may go on, which can't be expressed. Let it end "
            "with the run.",
        )
    length = section.given("T_max", checks.POSITIVE)
    end = curve.begin + curve.time(length) if length else curve.end
    if length and (curve.run_length is None or (end or 0) < curve.run_length):
        section.refuse("T_max", "may end before the run does. The cosine then rises again, which ours can't.")
    return _decay("cosine", curve, warmup, end, _floor(section, recipe))


def _poly(curve: _Phase, warmup: _Phase | None, recipe: Recipe) -> Choice:
    power = curve.section.get("power", 1.0, checks.POSITIVE)
    keys = _floor(curve.section, recipe)
    if power == 1:
        return _decay("linear", curve, warmup, _last_step(curve), keys)
    return _decay("poly", curve, warmup, _last_step(curve), {"power": power, **keys})


def _linear(curve: _Phase, warmup: _Phase | None, recipe: Recipe) -> Choice:
    first, last = _factors(curve)
    if first != 1:
        curve.section.refuse("type", "can be expressed only as a warm-up from update 0, or as a fall from the peak.")
    return _decay("linear", curve, warmup, _last_step(curve), {"min_lr": last * recipe.optimizer.keys["lr"]})


def _last_step(curve: _Phase) -> float:
    """PolyLR and LinearLR arrive on their last step, one before `end`."""
    if curve.end is None or curve.interval != curve.unit:
        curve.section.refuse(
            "type",
            "arrives one update before its end, which the file doesn't state in updates. Give the overrides (--set) "
            "by_epoch=False, and begin and end in iterations.",
        )
    return curve.end - 1


def _floor(section: Section, recipe: Recipe) -> dict[str, Any]:
    """`eta_min` is the same for every group, and `eta_min_ratio` is a share of each one's peak."""
    ratio, eta_min = section.given("eta_min_ratio", checks.UNIT), section.given("eta_min", checks.NON_NEGATIVE)
    if ratio is not None:
        return {"min_lr": ratio * recipe.optimizer.keys["lr"]}
    rules = recipe.grouping.keys.get("rules", {}).values()
    if eta_min and any(0 in (rule.get("lr_mult"), rule.get("lr")) for rule in rules):
        section.refuse("eta_min", "raises the groups that have a learning rate of 0 too, which can't be expressed.")
    return {"min_lr": eta_min, "shared_min_lr": True} if eta_min else {}


def _decay(option: str, curve: _Phase, warmup: _Phase | None, end: float | None, keys: dict[str, Any]) -> Choice:
    """A fall to the floor, which it reaches at `end`."""
    mode = _start_of(curve, warmup)
    duration = None if end is None or end == curve.run_length else curve.duration(end)
    keys = {**keys, "interval": curve.interval, "duration": duration}
    if mode == "multiply" and keys.get("min_lr") and curve.type != "LinearLR":
        curve.section.refuse("begin", "can't be expressed with an eta_min. Begin the curve where the warm-up ends.")
    if mode != "later":
        return Choice(option, **keys, warmup_mode=mode)
    if option == "poly" or end is None:
        curve.section.refuse("begin", "leaves a gap after the warm-up, which can't be expressed for this curve.")
    return Choice("wsd", **keys, shape=option, decay=curve.duration(end - curve.begin))


_CURVES: dict[str, Callable[[_Phase, _Phase | None, Recipe], Choice]] = {
    "MultiStepLR": _multistep,
    "StepLR": _step,
    "ExponentialLR": _exponential,
    "CosineAnnealingLR": _cosine,
    "PolyLR": _poly,
    "PolyLRRatio": _poly,
    "LinearLR": _linear,
    "ConstantLR": _linear,
}
