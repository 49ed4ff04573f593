"""The one adapter from a timeline to torch."""

import json
import weakref
from dataclasses import asdict
from typing import Any

import torch

from hydra_optim.config.schema import values_of
from hydra_optim.errors import ConfigError, require_version, warn
from hydra_optim.schedules.clock import Clock
from hydra_optim.schedules.options import MomentumCycle, Plateau, Schedule
from hydra_optim.schedules.plateau import PlateauCounter
from hydra_optim.schedules.timeline import Timeline

_VERSION = 1


class Scheduler(torch.optim.lr_scheduler.LRScheduler):
    """Sets each group's rate to its base rate times one factor, a function of the finished updates.

    Base values live in the groups (`initial_lr` and the like) and never in this object's state, so a
    resumed run follows its config.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, settings: Schedule, clock: Clock):
        # torch's constructor isn't called: it wraps `optimizer.step` only to warn of a call order that
        # fused optimizers and skipped updates trip.
        self.optimizer, self._settings, self._clock = optimizer, settings, clock
        self.last_epoch, self._step_count = 0, 1
        self._plateau = PlateauCounter()
        self._attach()
        self._check_fit()
        self._timeline.warn_if_never_near_peak()
        self._adopt_groups()

    def _attach(self) -> None:
        peak = float(self.optimizer.defaults["lr"])
        self._timeline = Timeline(self._settings, self._clock, peak)
        self._moves_decay = self._settings.final_weight_decay is not None
        self._momentum_key = None
        if isinstance(self._settings, MomentumCycle) and self._settings.cycle_momentum:
            self._momentum_key = "momentum" if "momentum" in self.optimizer.defaults else "betas"

        # Weak, so that a scheduler that was replaced stops writing rates.
        reference = weakref.ref(self)

        def adopt(optimizer: torch.optim.Optimizer) -> None:
            if (scheduler := reference()) is not None:
                scheduler._adopt_groups()

        def adopt_if_grown(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            if (scheduler := reference()) is not None and scheduler._has_new_groups():
                scheduler._adopt_groups()

        self.optimizer.register_load_state_dict_post_hook(adopt)
        if hasattr(self.optimizer, "register_add_param_group_hook"):
            self.optimizer.register_add_param_group_hook(adopt)
        else:
            self.optimizer.register_step_pre_hook(adopt_if_grown)

    def _check_fit(self) -> None:
        defaults = self.optimizer.defaults
        if self._momentum_key and self._momentum_key not in defaults:
            raise ConfigError("schedule.cycle_momentum=true needs an optimizer with momentum or betas.")
        if self._moves_decay and not defaults.get("weight_decay"):
            raise ConfigError(
                f"schedule.final_weight_decay={self._settings.final_weight_decay} scales each group's decay "
                "from optimizer.weight_decay, which is 0. Start it above 0."
            )
        if any(group.get("lr_scale", 1) != 1 for group in self.optimizer.param_groups):
            raise ConfigError("A group has an lr_scale, which nothing here applies. Multiply its lr by it.")

    def _has_new_groups(self) -> bool:
        return len(self.optimizer.param_groups) != len(self.base_lrs)

    def _adopt_groups(self) -> None:
        """Note each group's base values, and put back those that only an earlier schedule moved."""
        moved = {"lr", self._momentum_key, "weight_decay" if self._moves_decay else None}
        for group in self.optimizer.param_groups:
            for key in ("lr", "weight_decay", "momentum", "betas"):
                if key in moved:
                    group.setdefault(f"initial_{key}", float(group[key]) if key == "lr" else group[key])
                elif f"initial_{key}" in group:
                    group[key] = group.pop(f"initial_{key}")
        self.base_lrs = [float(group["initial_lr"]) for group in self.optimizer.param_groups]
        self._apply()

    def factor(self, t: int) -> float:
        """The factor on every base rate after `t` updates."""
        return self._factor(t, 1.0)

    def _factor(self, t: int, limit_scale: float) -> float:
        factor = self._timeline.factor(t, limit_scale)
        if self._plateau.scale == 1:
            return factor
        return max(self._timeline.floor * limit_scale, factor * self._plateau.scale)

    def get_lr(self) -> list[Any]:
        if self._settings.shared_limits:
            return [self._lr_with_shared_limits(base, self.last_epoch) for base in self.base_lrs]
        factor = self.factor(self.last_epoch)
        return [base * factor for base in self.base_lrs]

    def _lr_with_shared_limits(self, base: float, t: int) -> float:
        return base * self._factor(t, self._timeline.peak / base) if base else 0.0

    def _apply(self) -> None:
        self._last_lr = self.get_lr()
        groups, t = self.optimizer.param_groups, self.last_epoch
        settings: Any = self._settings
        for group, lr in zip(groups, self._last_lr, strict=True):
            if type(group["lr"]) is not float and isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(lr)
            else:
                group["lr"] = lr
        if self._moves_decay:
            final = settings.final_weight_decay / self.optimizer.defaults["weight_decay"]
            scale = 1 + (final - 1) * self._timeline.weight_decay_progress(t)
            for group in groups:
                group["weight_decay"] = group["initial_weight_decay"] * scale
        if key := self._momentum_key:
            swing = settings.max_momentum - settings.base_momentum
            momentum = settings.max_momentum - swing * self._timeline.cycle_height(t)
            for group in groups:
                group[key] = momentum if key == "momentum" else (momentum, *group[key][1:])

    def step(self, *, metric: float | torch.Tensor | None = None) -> None:  # type: ignore[override]
        """Count one finished update. Or, with `metric`, report one to `plateau` and count nothing."""
        plateau = self._settings if isinstance(self._settings, Plateau) else None
        if metric is None:
            self.last_epoch += 1
            self._step_count += 1
            if plateau and self.last_epoch == self._clock.total_steps and self._plateau == PlateauCounter():
                warn("schedule=plateau was never given a metric. Call scheduler.step(metric=...).")
        elif plateau and self.last_epoch >= self._timeline.warmup:
            self._plateau.report(float(metric), plateau)
        if self._has_new_groups():
            self._adopt_groups()
        else:
            self._apply()

    def _description(self) -> dict[str, Any]:
        return {"schedule": self._settings.option, **_keys_of(self._settings), **asdict(self._clock)}

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": _VERSION,
            "last_epoch": self.last_epoch,
            "stalls": asdict(self._plateau),
            "config": json.dumps(self._description()),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the position from `state_dict`, and keep this config's curve."""
        if "last_epoch" not in state_dict:
            raise ConfigError(f"This is no scheduler's state: its keys are {list(state_dict)}.")
        if "config" in state_dict:
            require_version("The scheduler's state", state_dict["version"], _VERSION)
            saved, now = json.loads(state_dict["config"]), json.loads(json.dumps(self._description()))
            if saved["schedule"] == now["schedule"]:  # a key that an older release lacked had its default
                saved = {**json.loads(json.dumps(_keys_of(type(self._settings)()))), **saved}
            changes = [f"{key} {saved[key]} -> {now[key]}" for key in now if saved.get(key, now[key]) != now[key]]
            self._plateau = (
                PlateauCounter(**state_dict["stalls"]) if isinstance(self._settings, Plateau) else PlateauCounter()
            )
            if saved.get("schedule.mode") != now.get("schedule.mode"):
                self._plateau.best = None  # it was another metric's
        else:
            changes = [f"another scheduler's {state_dict['last_epoch']} steps are taken as updates"]
        self.last_epoch = int(state_dict["last_epoch"])
        self._step_count = self.last_epoch + 1
        self._adopt_groups()
        if changes:
            warn(f"The schedule differs from the checkpoint's, and the config wins: {'; '.join(changes)}.")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_timeline"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()


def _keys_of(settings: Schedule) -> dict[str, Any]:
    return {f"schedule.{name}": value for name, value in values_of(settings).items()}
