"""The schedule keys of timm's `args.yaml`."""

from dataclasses import dataclass
from typing import Any

from hydra_optim.config import checks
from hydra_optim.migration.formats import common
from hydra_optim.migration.recipe import Choice, Recipe
from hydra_optim.migration.section import Section

_WSD_SHAPES = {"1-sqrt": "sqrt", "linear": "linear", "cosine": "cosine"}

# A saved file has every key, and each schedule reads only some.
_KEYS_OF_SOME_SCHEDULES = (
    *("min_lr", "cooldown_epochs", "decay_epochs", "decay_milestones", "decay_rate", "patience_epochs"),
    *("lr_cycle_mul", "lr_cycle_decay", "lr_cycle_limit", "lr_k_decay", "lr_decay_fn", "lr_stable_timescale"),
    *("lr_noise_pct", "lr_noise_std"),
)


@dataclass
class _Timing:
    """The keys that all of timm's schedules read."""

    epochs: int
    warmup: float
    prefix: float  # the epochs before the curve begins, which lengthen the run
    per_epoch: bool  # the learning rate changes once an epoch, and not at every update
    keys: dict[str, Any]  # our schedule's keys for the warm-up and the interval

    @property
    def warmup_mode(self) -> str:
        return "jump" if self.warmup > self.prefix else "before"


def read(file: Section, recipe: Recipe) -> Choice:
    """The schedule. This also sets the recipe's length."""
    readers = {
        "cosine": _cosine,
        "poly": _poly,
        "step": _step,
        "multistep": _multistep,
        "wsd": _wsd,
        "plateau": _plateau,
        "constant": _constant,
        "none": _none,
    }
    name = file.choice("sched", "cosine", *readers)
    if file.numbers("lr_noise", None):
        file.refuse("lr_noise", "can't be expressed: our schedules have no noise.")
    warmup = file.number("warmup_epochs", 5)
    per_epoch = not file.flag("sched_on_updates", False)
    keys = common.warmup_in_epochs(recipe, warmup, warmup_lr=file.number("warmup_lr", 1e-5))
    keys["interval"] = "epoch" if per_epoch else "step"
    prefix = warmup if file.flag("warmup_prefix", False) else 0
    timing = _Timing(file.count("epochs", 300), warmup, prefix, per_epoch, keys)
    recipe.epochs = timing.epochs + timing.prefix
    schedule = readers[name](file, timing, recipe)
    if recipe.epochs != timing.epochs:
        recipe.notes.append(f"timm runs this for {recipe.epochs:g} epochs, not for epochs={timing.epochs}. Do so too.")
    file.ignore(*_KEYS_OF_SOME_SCHEDULES)
    return schedule


def _cosine(file: Section, timing: _Timing, recipe: Recipe) -> Choice:
    if file.count("lr_cycle_limit", 1) > 1:
        return _cosine_restarts(file, timing, recipe)
    return Choice("cosine", **_decay_keys(file, timing, recipe), warmup_mode=timing.warmup_mode)


def _poly(file: Section, timing: _Timing, recipe: Recipe) -> Choice:
    if file.count("lr_cycle_limit", 1) > 1:
        file.refuse("lr_cycle_limit", "can't be expressed: our poly has no restarts.")
    keys = _decay_keys(file, timing, recipe)
    return Choice("poly", power=file.number("decay_rate", 0.1), **keys, warmup_mode=timing.warmup_mode)


def _decay_keys(file: Section, timing: _Timing, recipe: Recipe) -> dict[str, Any]:
    """The keys of a curve that falls to `min_lr`, and stays there through the cool-down."""
    _refuse_k_decay(file)
    curve_end = timing.epochs + timing.prefix
    cooldown = file.count("cooldown_epochs", 0, least=0)
    recipe.epochs = curve_end + cooldown
    duration = common.epochs(curve_end) if cooldown else None
    return {**timing.keys, "min_lr": file.number("min_lr", 0), "duration": duration}


def _refuse_k_decay(file: Section) -> None:
    if file.number("lr_k_decay", 1) != 1:
        file.refuse("lr_k_decay", "can't be expressed: our curves have no k-decay.")


def _cosine_restarts(file: Section, timing: _Timing, recipe: Recipe) -> Choice:
    _refuse_k_decay(file)
    growth, gamma, min_lr = file.number("lr_cycle_mul", 1), file.number("lr_cycle_decay", 0.5), file.number("min_lr", 0)
    if min_lr and gamma != 1:
        file.refuse("lr_cycle_decay", "can't be expressed with a min_lr: timm shrinks a cycle's peak, we its height.")
    if growth != int(growth):
        file.refuse("lr_cycle_mul", "can be expressed only if it is a whole number.")
    if file.count("cooldown_epochs", 0, least=0):
        file.refuse("cooldown_epochs", "can't be expressed after restarts.")
    cycles = file.count("lr_cycle_limit")
    recipe.epochs = timing.prefix + sum(timing.epochs * growth**cycle for cycle in range(cycles))
    return Choice(
        "cosine_restarts",
        period=common.epochs(timing.epochs),
        period_mult=growth,
        gamma=gamma,
        **timing.keys,
        warmup_mode=timing.warmup_mode,
        min_lr=min_lr,
    )


def _step(file: Section, timing: _Timing, recipe: Recipe) -> Choice:
    every = file.number("decay_epochs", None) or 90
    if every != int(every):
        recipe.notes.append(f"decay_epochs={every:g} is rounded to the nearest whole update.")
    gamma = file.number("decay_rate", 0.1)
    return Choice("step", every=common.epochs(every), gamma=gamma, **timing.keys, warmup_mode=timing.warmup_mode)


def _multistep(file: Section, timing: _Timing, recipe: Recipe) -> Choice:
    """timm drops one epoch, or one update, before each milestone."""
    milestones = [time + timing.prefix for time in file.numbers("decay_milestones", [90, 180, 270])]
    if timing.per_epoch:
        milestones = [time - 1 for time in milestones]
    else:
        recipe.notes.append("timm drops the learning rate one update before each of decay_milestones, and we at it.")
    table = common.drops(milestones, file.number("decay_rate", 0.1))
    mode = common.mode_for_table(table, timing.warmup, "jump")
    return common.stepwise(recipe, table, "epoch", **timing.keys, warmup_mode=mode)


def _wsd(file: Section, timing: _Timing, recipe: Recipe) -> Choice:
    shape = file.choice("lr_decay_fn", None, *_WSD_SHAPES) or "1-sqrt"
    decay = file.number("decay_epochs", None) or 0.2
    if decay < 1:  # a share of what follows the warm-up
        decay *= timing.epochs + timing.prefix - timing.warmup
    if timing.per_epoch:
        decay = round(decay)
    return Choice("wsd", decay=common.epochs(decay), shape=_WSD_SHAPES[shape], **_decay_keys(file, timing, recipe))


def _plateau(file: Section, timing: _Timing, recipe: Recipe) -> Choice:
    metric = file.get("eval_metric", "top1", checks.text)
    recipe.notes.append(f"After each epoch, report {metric} with scheduler.step(metric=...).")
    return Choice(
        "plateau",
        mode="min" if "loss" in metric else "max",
        factor=file.number("decay_rate", 0.1),
        patience=file.count("patience_epochs", 10, least=0),
        min_lr=file.number("min_lr", 0),
        **timing.keys,
    )


def _constant(file: Section, timing: _Timing, recipe: Recipe) -> Choice:
    return Choice("constant", **timing.keys)


def _none(file: Section, timing: _Timing, recipe: Recipe) -> Choice:
    return Choice("constant")
