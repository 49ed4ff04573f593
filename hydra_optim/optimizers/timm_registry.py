"""The optimizers in timm's registry, by name."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from timm import optim

from hydra_optim.errors import ConfigError, suggest
from hydra_optim.optimizers.algorithms.muon import Muon

_FACTORY_MOMENTUM = 0.9  # what timm's own factory passes; most of its classes default to no momentum


def find_constructor(given_name: str, args: dict[str, Any]) -> Callable[..., Any]:
    name = given_name.strip().lower()
    if name not in optim.list_optimizers():
        raise ConfigError(f"optimizer.name={given_name} is not in timm. {suggest(name, optim.list_optimizers())}")
    info = optim.get_optimizer_info(name)
    if info.second_order:
        raise ConfigError(f"optimizer.name={name} needs second derivatives, which a plain loop doesn't keep.")
    try:
        cls = optim.get_optimizer_class(name, bind_defaults=False)
    except (ImportError, AssertionError) as error:
        package = str(info.opt_class).partition(".")[0]
        raise ConfigError(f"optimizer.name={name} needs the package {package}, and CUDA: {error}") from error
    known = inspect.signature(cls).parameters.keys() - {"params", "lr", "weight_decay"}
    for key in args.keys() - known:
        raise ConfigError(f"optimizer.args.{key} is not an argument of {name}. {suggest(key, known)}")
    momentum = {"momentum": _FACTORY_MOMENTUM} if info.has_momentum else {}
    keys = {**momentum, **(info.defaults or {}), **args}
    keys = {key: tuple(value) if isinstance(value, list) else value for key, value in keys.items()}
    return functools.partial(Muon if cls is optim.Muon else cls, **keys)
