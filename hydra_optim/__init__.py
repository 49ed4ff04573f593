"""Optimizers, parameter groupings and schedules for PyTorch, as Hydra config groups."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from hydra_optim.errors import ConfigError
from hydra_optim.upgrades.old_classes import OldModules as _OldModules

if _TYPE_CHECKING:
    from hydra_optim.api import build, freeze, plan
    from hydra_optim.frameworks.lightning import configure_optimizers
    from hydra_optim.frameworks.transformers import configure_trainer
    from hydra_optim.migration.compare.comparison import compare
    from hydra_optim.migration.importer import import_config
    from hydra_optim.registration import compose, register
    from hydra_optim.runs.framework_loop import fit
    from hydra_optim.runs.main import main
    from hydra_optim.runs.results import load_sweep
    from hydra_optim.runs.run import Run
    from hydra_optim.runs.weights import load_trained_weights
    from hydra_optim.tuning.layer_monitor import LayerMonitor
    from hydra_optim.tuning.range_test import find_lr

__all__ = [
    "ConfigError",
    "LayerMonitor",
    "Run",
    "build",
    "compare",
    "compose",
    "configure_optimizers",
    "configure_trainer",
    "find_lr",
    "fit",
    "freeze",
    "import_config",
    "load_sweep",
    "load_trained_weights",
    "main",
    "plan",
    "register",
]

# Each name is imported on first use, so that `--help` doesn't wait for torch.
_MODULES = {
    "LayerMonitor": "tuning.layer_monitor",
    "Run": "runs.run",
    "build": "api",
    "compare": "migration.compare.comparison",
    "compose": "registration",
    "configure_optimizers": "frameworks.lightning",
    "configure_trainer": "frameworks.transformers",
    "find_lr": "tuning.range_test",
    "fit": "runs.framework_loop",
    "freeze": "api",
    "import_config": "migration.importer",
    "load_sweep": "runs.results",
    "load_trained_weights": "runs.weights",
    "main": "runs.main",
    "plan": "api",
    "register": "registration",
}

_OldModules.install()


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'hydra_optim' has no attribute {name!r}")
    return getattr(_import_module(f"hydra_optim.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
