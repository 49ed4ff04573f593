"""Checking that an optimizer has what a schedule moves."""

import torch

from hydra_optim.errors import ConfigError, some, warn
from hydra_optim.schedules.group_lrs import Group
from hydra_optim.schedules.options import Schedule


def check_fit(optimizer: torch.optim.Optimizer, settings: Schedule, momentum_key: str | None) -> None:
    """`momentum_key` is `momentum` or `betas` if the schedule cycles the momentum."""
    if momentum_key:
        _check_momentum(optimizer, momentum_key)
    if settings.final_weight_decay is not None and not optimizer.defaults.get("weight_decay"):
        raise ConfigError(
            f"schedule.final_weight_decay={settings.final_weight_decay} scales each group's decay "
            "from optimizer.weight_decay, which is 0. Start it above 0."
        )
    refuse_lr_scale(optimizer.param_groups)


def _check_momentum(optimizer: torch.optim.Optimizer, key: str) -> None:
    if key not in optimizer.defaults:
        raise ConfigError("schedule.cycle_momentum=true needs an optimizer with momentum or betas.")
    given = [group.get(f"initial_{key}", group[key]) for group in optimizer.param_groups]
    momenta = {value[0] if key == "betas" else value for value in given}
    if len(momenta) > 1:
        warn(f"schedule.cycle_momentum=true gives all groups one momentum, in place of {some(sorted(momenta))}.")


def refuse_lr_scale(groups: list[Group]) -> None:
    if any(group.get("lr_scale", 1) != 1 for group in groups):
        raise ConfigError("A group has an lr_scale, which nothing here applies. Multiply its lr by it.")
