"""Every difference between Hydra 1.3 and 1.4, detected by feature."""

import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

import hydra
import hydra.utils
import hydra.version
from hydra._internal.callbacks import Callbacks as Callbacks
from hydra._internal.core_plugins.basic_launcher import BasicLauncher as BasicLauncher
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper as BasicSweeper
from hydra._internal.utils import get_args_parser as get_args_parser
from omegaconf import OmegaConf

_HAS_WHITELIST = "execution_whitelist" in inspect.signature(hydra.main).parameters  # from Hydra 1.4 on


def _allowed_targets() -> list[str]:
    """The targets that 1.4 may run, on top of those that the user's own app allows."""
    own = os.environ.get("HYDRA_OPTIM_ALLOW", "").replace(",", " ").split()
    return ["hydra_optim.*", "torch.optim.*", "torch.nn.utils.*", "timm.optim.*", "optuna.samplers.*", *own]


def main_arguments(also_allowed: Sequence[str] = ()) -> dict[str, Any]:
    """The arguments of `hydra.main` that depend on the version."""
    if _HAS_WHITELIST:
        return {"execution_whitelist": [*_allowed_targets(), *also_allowed]}
    return {"version_base": "1.3"}


def instantiate(node: dict[str, Any]) -> Any:
    extra = {"_execution_whitelist_": _allowed_targets()} if _HAS_WHITELIST else {}
    return hydra.utils.instantiate(node, **extra)


def set_version_base() -> None:
    if not _HAS_WHITELIST:
        hydra.version.setbase("1.3")


def register_resolver(name: str, resolver: Callable[..., Any]) -> None:
    # OmegaConf 2.4 renames `register_new_resolver` to `register_resolver`. In 2.3 that name is an older function.
    modern = "replace" in inspect.signature(OmegaConf.register_resolver).parameters
    register: Any = OmegaConf.register_resolver if modern else OmegaConf.register_new_resolver
    register(name, resolver, replace=True)
