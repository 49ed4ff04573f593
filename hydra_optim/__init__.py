"""Optimizers, parameter groupings and schedules for PyTorch, as Hydra config groups."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from hydra_optim.errors import ConfigError

if _TYPE_CHECKING:
    from hydra_optim.api import build, freeze, plan
    from hydra_optim.registration import compose, register

__all__ = ["ConfigError", "build", "compose", "freeze", "plan", "register"]

# Each name is imported on first use, so that `--help` doesn't wait for torch.
_MODULES = {
    "build": "api",
    "compose": "registration",
    "compare": "migration.comparing",
    "find_lr": "tuning.range_test",
    "freeze": "api",
    "import_config": "migration.importing",
    "plan": "api",
    "register": "registration",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'hydra_optim' has no attribute {name!r}")
    return getattr(_import_module(f"hydra_optim.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
