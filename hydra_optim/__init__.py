"""Optimizers, parameter groupings and schedules for PyTorch, as Hydra config groups."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from hydra_optim.errors import ConfigError

if _TYPE_CHECKING:
    from hydra_optim.api import build, freeze, plan
    from hydra_optim.config.registration import compose, register

__all__ = ["ConfigError", "build", "compose", "freeze", "plan", "register"]


def __getattr__(name: str) -> object:
    # Imported on first use, so that `--help` doesn't wait for torch.
    if name not in __all__:
        raise AttributeError(f"module 'hydra_optim' has no attribute {name!r}")
    home = "config.registration" if name in ("compose", "register") else "api"
    return getattr(_import_module(f"hydra_optim.{home}"), name)


def __dir__() -> list[str]:
    return list(__all__)
