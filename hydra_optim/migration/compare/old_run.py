"""Playing the user's optimizer and scheduler through the whole run, on copies."""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from hydra_optim.errors import ConfigError
from hydra_optim.migration.compare.record import (
    Curves,
    Group,
    GroupRun,
    OptimizerRun,
    algorithm_class,
    default_options_of,
    name_of,
    options_of,
    record_curves,
    stated_peak_lr,
)
from hydra_optim.optimizers.optimizer import Optimizer
from hydra_optim.schedules.clock import Clock
from hydra_optim.schedules.plateau import PlateauScheduler
from hydra_optim.schedules.scheduler import Scheduler

PLATEAU_KEYS = ("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown")


@dataclass
class OldRun:
    run: OptimizerRun
    schedule_keys: dict[str, Any]  # what the scheduler tells of itself, as keys of our schedules
    notes: list[str]
    interval_is_assumed: bool  # a torch scheduler came without `old_interval`, so it was stepped every update


@dataclass
class _Player:
    """Writes each update's settings into the copied groups, from `first_update` on."""

    move_to: Callable[[int], None]
    first_update: int = 0
    schedule_keys: dict[str, Any] = field(default_factory=dict)


def play_old(optimizer: Any, scheduler: Any, clock: Clock, interval: str | None) -> OldRun:
    """Record the old optimizer's settings at each update. `interval` is `compare`'s `old_interval`."""
    if type(optimizer).__name__ == "AcceleratedOptimizer":
        optimizer = optimizer.optimizer
    if type(scheduler).__name__ == "AcceleratedScheduler":
        scheduler = scheduler.scheduler
    batches_per_update = getattr(optimizer, "_accumulative_counts", 1)
    if hasattr(optimizer, "update_params"):  # mmengine's wrapper, which shows one group more than it has
        optimizer = getattr(optimizer, "optimizer", optimizer)
    if _is_mmengines([scheduler]):
        scheduler = [scheduler]
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigError(f"old_optimizer must be a torch optimizer, not a {type(optimizer).__name__}.")
    if any(groups is not optimizer.param_groups for groups in _groups_driven_by(scheduler)):
        raise ConfigError("old_scheduler belongs to another optimizer than old_optimizer.")

    stand_in = _stand_in_for(optimizer)
    if _is_mmengines(scheduler):
        player = _mmengine_player(scheduler, stand_in, clock, batches_per_update)
    else:
        player = _make_player(scheduler, stand_in, clock, interval)
    total = clock.total_steps or 1
    updates = range(min(player.first_update, total - 1), total)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of a scheduler that steps without its optimizer
        curves = record_curves(stand_in.param_groups, player.move_to, updates)

    algorithm = optimizer.algorithm if isinstance(optimizer, Optimizer) else optimizer
    groups = {}
    floors = plateau_floors(scheduler, len(curves))
    for group, group_curves, floor in zip(optimizer.param_groups, curves, floors, strict=True):
        name, options = name_of(algorithm, group), options_of(algorithm, group)
        group_run = GroupRun(name, options, _peak_lr(group, scheduler, group_curves), group_curves, floor)
        groups.update({id(parameter): group_run for parameter in group["params"] if parameter.requires_grad})
    run = OptimizerRun(updates, groups, default_options_of(algorithm), plateau_settings(scheduler))

    notes = []
    if player.first_update:
        notes.append(
            f"The old scheduler can't be replayed from the start, so the run is compared from update {updates[0]}."
        )
    base = algorithm_class(algorithm)
    if type(algorithm) is not base and not isinstance(optimizer, Optimizer):
        notes.append(f"{type(algorithm).__name__} is taken as {base.__name__}. What the subclass adds isn't compared.")
    is_torchs = isinstance(scheduler, LRScheduler) and not isinstance(scheduler, Scheduler)
    return OldRun(run, player.schedule_keys, notes, interval_is_assumed=is_torchs and interval is None)


def _groups_driven_by(scheduler: Any) -> list[Any]:
    if _is_mmengines(scheduler):
        return [getattr(each.optimizer, "optimizer", each.optimizer).param_groups for each in scheduler]
    return [scheduler.optimizer.param_groups] if hasattr(scheduler, "optimizer") else []


def plateau_settings(scheduler: Any) -> dict[str, Any]:
    """The settings of a `ReduceLROnPlateau`, which has no curve to replay. Other schedulers give an empty dict."""
    scheduler = getattr(scheduler, "lr_scheduler", scheduler)  # timm's holds one of torch's
    if not isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        return {}
    return {key: getattr(scheduler, key) for key in PLATEAU_KEYS}


def plateau_floors(scheduler: Any, group_count: int) -> list[float]:
    """Each group's `min_lr` under a `ReduceLROnPlateau`. Other schedulers show their floor in their curves."""
    scheduler = getattr(scheduler, "lr_scheduler", scheduler)
    if not isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        return [0.0] * group_count
    added_since = group_count - len(scheduler.min_lrs)  # torch gives these its default at their first drop
    return [*scheduler.min_lrs, *scheduler.min_lrs[-1:] * added_since]


def _stand_in_for(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """An optimizer with copies of the groups, and no state, for a scheduler to write to."""
    groups = []
    for group in optimizer.param_groups:
        if group.get("lr") is None:
            raise ConfigError("old_optimizer has no learning rate to compare: it chooses its own.")
        groups.append({key: _detached(value) for key, value in group.items() if key != "param_names"})
    return torch.optim.Optimizer(groups, dict(optimizer.defaults))


def _detached(value: Any) -> Any:
    """A copy that a scheduler may write to. Schedulers change a learning rate that is a tensor in place."""
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else copy.copy(value)


def _copy_scheduler(value: Any, stand_in: torch.optim.Optimizer) -> Any:
    """Copies the scheduler and those inside it. A deep copy could reach a whole trainer through a bound method."""
    if isinstance(value, torch.optim.Optimizer):
        return stand_in
    if type(value) in (list, tuple):
        return type(value)(_copy_scheduler(item, stand_in) for item in value)
    if isinstance(value, torch.Tensor | dict):
        return _detached(value)
    if isinstance(value, LRScheduler) or _is_timms(value):
        copied = object.__new__(type(value))
        vars(copied).update({name: _copy_scheduler(item, stand_in) for name, item in vars(value).items()})
        return copied
    return value


def _is_timms(scheduler: Any) -> bool:
    """Told by its attributes and not its class, since projects carry their own copies of timm's base class."""
    return hasattr(scheduler, "step_update") and hasattr(scheduler, "base_values")


def _is_mmengines(scheduler: Any) -> bool:
    """Its Runner has a list of schedulers."""
    return isinstance(scheduler, list | tuple) and all(hasattr(each, "_global_step") for each in scheduler)


def _make_player(scheduler: Any, stand_in: torch.optim.Optimizer, clock: Clock, interval: str | None) -> _Player:
    if isinstance(scheduler, Scheduler):
        return _own_player(scheduler, stand_in.param_groups)
    if scheduler is None or isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        return _Player(lambda update: None)
    if _is_timms(scheduler):
        return _timm_player(_copy_scheduler(scheduler, stand_in), clock)
    updates_per_step = clock.epoch("old_interval='epoch'") if interval == "epoch" else 1
    if isinstance(scheduler, LRScheduler):
        return _torch_player(scheduler, stand_in, updates_per_step)
    if callable(scheduler):
        return _Player(lambda update: scheduler(stand_in, update // updates_per_step))
    raise ConfigError(
        f"old_scheduler is a {type(scheduler).__name__}. Pass a torch, timm or mmengine scheduler, a "
        "function (optimizer, update) that sets the learning rates, or None."
    )


def _own_player(scheduler: Scheduler, groups: list[Group]) -> _Player:
    """For comparing two configs. Our scheduler tells its curves without moving."""
    cycles_momentum = "initial_momentum" in groups[0] or "initial_betas" in groups[0]
    if cycles_momentum or scheduler.has_stages or isinstance(scheduler, PlateauScheduler):
        raise ConfigError(
            "old_scheduler is hydra_optim's own, with stages, a momentum cycle or a plateau, which compare can't "
            "replay. Print the plan of each config instead."
        )

    def move_to(update: int) -> None:
        lrs, weight_decays = scheduler.lrs_at(update), scheduler.weight_decays_at(update)
        for group, lr, weight_decay in zip(groups, lrs, weight_decays, strict=True):
            group.update(lr=lr, weight_decay=weight_decay)

    return _Player(move_to)


def _timm_player(scheduler: Any, clock: Clock) -> _Player:
    """timm's schedulers are told the time, and keep no position."""
    per_epoch = getattr(scheduler, "t_in_epochs", True)
    updates_per_step = clock.epoch("A timm scheduler that counts epochs") if per_epoch else 1
    set_time = scheduler.step if per_epoch else scheduler.step_update
    warmup = getattr(scheduler, "warmup_t", 0)

    def move_to(update: int) -> None:
        if update == 0 and not warmup:
            scheduler.update_groups(scheduler.base_values)
        elif update % updates_per_step == 0:
            set_time(update // updates_per_step)

    keys = {
        "interval": "epoch" if per_epoch else "step",
        "warmup": warmup * updates_per_step,
        "min_lr": getattr(scheduler, "lr_min", 0.0),
    }
    return _Player(move_to, schedule_keys=keys)


def _mmengine_player(originals: Any, stand_in: torch.optim.Optimizer, clock: Clock, batches_per_update: int) -> _Player:
    """They work from the last value, and count epochs or batches. An update has the value of its last batch."""
    schedulers = [copy.copy(original) for original in originals]
    batches_per_step = []
    for scheduler in schedulers:
        if getattr(scheduler, "need_val_args", False):
            raise ConfigError(f"old_scheduler has a {type(scheduler).__name__}, which compare can't replay.")
        scheduler.optimizer = stand_in
        updates = clock.epoch("An mmengine scheduler with by_epoch=True") if scheduler.by_epoch else 0
        batches_per_step.append(updates * batches_per_update or 1)
    paces = sorted(zip(schedulers, batches_per_step, strict=True), key=lambda pace: pace[0].by_epoch)
    batch = max((scheduler._global_step * batches for scheduler, batches in paces), default=0)

    def move_to(update: int) -> None:
        nonlocal batch
        while batch < (update + 1) * batches_per_update - 1:
            batch += 1
            for scheduler, batches in paces:
                if batch % batches == 0:
                    scheduler.step()

    return _Player(move_to, first_update=batch // batches_per_update)


def _torch_player(original: LRScheduler, stand_in: torch.optim.Optimizer, updates_per_step: int) -> _Player:
    """Many of torch's schedulers work from the last learning rate, so they must pass through every step."""
    taken = _steps_taken(original)
    can_restart = taken > 0 and _replays_faithfully(original, taken)
    scheduler = _copy_scheduler(original, stand_in)
    if can_restart:
        _restart(scheduler)
        taken = 0

    def move_to(update: int) -> None:
        nonlocal taken
        while taken < update // updates_per_step:
            try:
                scheduler.step()
            except (ValueError, IndexError) as error:
                raise ConfigError(f"The old scheduler fails at update {update}: {error}") from error
            taken += 1

    keys = {"interval": "epoch" if updates_per_step > 1 else "step", "min_lr": getattr(scheduler, "eta_min", 0.0)}
    if hasattr(scheduler, "gamma"):
        keys["gamma"] = scheduler.gamma
    return _Player(move_to, first_update=taken * updates_per_step, schedule_keys=keys)


def _replays_faithfully(original: LRScheduler, steps: int) -> bool:
    """Whether a restarted copy arrives at today's learning rates. A user's own class may hold state that we miss."""
    stand_in = _stand_in_for(original.optimizer)
    scheduler = _copy_scheduler(original, stand_in)
    if not all("initial_lr" in group for group in stand_in.param_groups):
        return False
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _restart(scheduler)
        for _ in range(steps):
            scheduler.step()
    pairs = zip(stand_in.param_groups, original.optimizer.param_groups, strict=True)
    return all(math.isclose(replayed["lr"], real["lr"], rel_tol=1e-6, abs_tol=1e-15) for replayed, real in pairs)


def _inner_schedulers(scheduler: LRScheduler) -> list[LRScheduler]:
    """The schedulers inside a `SequentialLR` or a `ChainedScheduler`."""
    lists = [value for value in vars(scheduler).values() if isinstance(value, list | tuple)]
    return [item for items in lists for item in items if isinstance(item, LRScheduler)]


def _steps_taken(scheduler: LRScheduler) -> int:
    if isinstance(scheduler, lr_scheduler.ChainedScheduler):
        return _steps_taken(_inner_schedulers(scheduler)[0])
    return int(scheduler.last_epoch)


def _restart(scheduler: LRScheduler, *, from_initial_lr: bool = True) -> None:
    """Put a scheduler, and its groups, where its constructor left them."""
    if from_initial_lr:
        for group in scheduler.optimizer.param_groups:
            group["lr"] = group["initial_lr"]
    if isinstance(scheduler, lr_scheduler.ChainedScheduler):
        for part in _inner_schedulers(scheduler):
            _restart(part, from_initial_lr=False)
    elif isinstance(scheduler, lr_scheduler.SequentialLR):
        # In reverse, so that the groups end up with the first part's learning rates.
        for part in reversed(_inner_schedulers(scheduler)):
            _restart(part)
        scheduler.last_epoch = 0
    else:
        if isinstance(scheduler, lr_scheduler.CosineAnnealingWarmRestarts):
            scheduler.T_cur, scheduler.T_i = -1, scheduler.T_0
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            LRScheduler.__init__(scheduler, scheduler.optimizer)


def _peak_lr(group: Group, scheduler: Any, curves: Curves) -> float:
    """The learning rate that the group was given, which a warm-up may keep it from reaching."""
    highest = float(curves.lr.max())
    if _is_mmengines(scheduler) and "initial_lr" in group:
        return float(group["initial_lr"])  # a group's `lr_scale` is only a record there
    if _is_timms(scheduler) and "initial_lr" in group:
        return float(group["initial_lr"]) * group.get("lr_scale", 1)
    if isinstance(scheduler, LRScheduler):
        return max(stated_peak_lr(group), highest)
    return highest
