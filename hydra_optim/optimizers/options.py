"""The optimizers. Each names its algorithm; the step around it is common to all."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch

from hydra_optim.config.schema import factory, values_of
from hydra_optim.config.schemas import optimizer as schemas
from hydra_optim.errors import ConfigError, suggest
from hydra_optim.optimizers import kernels
from hydra_optim.optimizers.lamb import Lamb
from hydra_optim.optimizers.optimizer import Optimizer, as_groups
from hydra_optim.optimizers.step import Edit

# A name for checkpoints, equal where state is interchangeable; and a constructor that takes the groups.
Algorithm = tuple[str, Callable[..., torch.optim.Optimizer]]


def _optimizer(schema: type[schemas.Optimizer]) -> Callable[[Callable[..., Algorithm]], Callable[..., Any]]:
    """Make an algorithm a `_target_`, called as `(params, clip=None, penalty=None)`."""

    def decorate(choose: Callable[..., Algorithm]) -> Callable[..., Any]:
        @factory(schema, "params", "clip", "penalty")
        @functools.wraps(choose)
        def target(s: Any, params: Iterable[Any], clip: Edit | None = None, penalty: Edit | None = None) -> Any:
            groups = as_groups(params)
            for group in groups:
                group.update(schemas.group_options(s, {key: group[key] for key in group.get("rule_options", ())}))
            name, make = choose(s)
            fused = getattr(s, "fused", None)
            return Optimizer(
                make,
                groups,
                name=name,
                master_weights=s.master_weights,
                clip=clip,
                penalty=penalty,
                fused=fused,
            )

        return target

    return decorate


def _with(cls: Callable[..., Any], s: schemas.Optimizer, *dropped: str, **more: Any) -> Callable[..., Any]:
    """`cls` with the keys of `s`, which bear the names of its arguments."""
    keys = {key: value for key, value in values_of(s).items() if key not in ("master_weights", *dropped)}
    return functools.partial(cls, **{**keys, **more})


def _adam(s: schemas.Adam, decoupled: bool) -> Algorithm:
    name = ("adamw" if decoupled else "adam") + (" with amsgrad" if s.amsgrad else "")
    return name, _with(kernels.Adam, s, "adam_w_mode", decoupled_weight_decay=decoupled)


@_optimizer(schemas.SGD)
def sgd(s: schemas.SGD) -> Algorithm:
    return "sgd", _with(kernels.SGD, s)


@_optimizer(schemas.FusedSGD)
def fused_sgd(s: schemas.FusedSGD) -> Algorithm:
    return "sgd", _with(kernels.SGD, s)


@_optimizer(schemas.Adam)
def adam(s: schemas.Adam) -> Algorithm:
    return _adam(s, decoupled=False)


@_optimizer(schemas.AdamW)
def adamw(s: schemas.AdamW) -> Algorithm:
    return _adam(s, decoupled=True)


@_optimizer(schemas.FusedAdam)
def fused_adam(s: schemas.FusedAdam) -> Algorithm:
    return _adam(s, decoupled=s.adam_w_mode)


@_optimizer(schemas.Lamb)
def lamb(s: schemas.Lamb) -> Algorithm:
    return "lamb", _with(Lamb, s)


@_optimizer(schemas.FusedLamb)
def fused_lamb(s: schemas.FusedLamb) -> Algorithm:
    return "lamb", _with(Lamb, s)


@_optimizer(schemas.RMSprop)
def rmsprop(s: schemas.RMSprop) -> Algorithm:
    name = ("centered rmsprop" if s.centered else "rmsprop") + (" with momentum" if s.momentum else "")
    return name, _with(torch.optim.RMSprop, s)


@_optimizer(schemas.RAdam)
def radam(s: schemas.RAdam) -> Algorithm:
    return "radam", _with(torch.optim.RAdam, s)


@_optimizer(schemas.NAdam)
def nadam(s: schemas.NAdam) -> Algorithm:
    return "nadam", _with(torch.optim.NAdam, s)


@_optimizer(schemas.Adafactor)
def adafactor(s: schemas.Adafactor) -> Algorithm:
    return "adafactor", _with(torch.optim.Adafactor, s)


@_optimizer(schemas.Lion)
def lion(s: schemas.Lion) -> Algorithm:
    from timm.optim import Lion

    return "lion", _with(Lion, s)


@_optimizer(schemas.Lars)
def lars(s: schemas.Lars) -> Algorithm:
    from timm.optim import Lars

    return "lars", _with(Lars, s)


@_optimizer(schemas.Muon)
def muon(s: schemas.Muon) -> Algorithm:
    from hydra_optim.optimizers.muon import MuonWithAdamW

    return "muon", _with(MuonWithAdamW, s)


@_optimizer(schemas.Timm)
def timm(s: schemas.Timm) -> Algorithm:
    from timm import optim

    from hydra_optim.optimizers.muon import Muon

    name = s.name.strip().lower()
    if name not in optim.list_optimizers():
        raise ConfigError(f"optimizer.name={s.name} is not in timm. {suggest(name, optim.list_optimizers())}")
    info = optim.get_optimizer_info(name)
    if info.second_order:
        raise ConfigError(f"optimizer.name={name} needs second derivatives, which a plain loop doesn't keep.")
    try:
        cls = optim.get_optimizer_class(name, bind_defaults=False)
    except (ImportError, AssertionError) as error:
        package = str(info.opt_class).partition(".")[0]
        raise ConfigError(f"optimizer.name={name} needs the package {package}, and CUDA: {error}") from error
    known = inspect.signature(cls).parameters.keys() - {"params", "lr", "weight_decay"}
    for key in s.args.keys() - known:
        raise ConfigError(f"optimizer.args.{key} is not an argument of {name}. {suggest(key, known)}")
    # As timm's own factory does; most of its classes default to no momentum.
    keys = {**({"momentum": 0.9} if info.has_momentum else {}), **(info.defaults or {}), **s.args}
    keys = {key: tuple(value) if isinstance(value, list) else value for key, value in keys.items()}
    return f"timm's {name}", _with(Muon if cls is optim.Muon else cls, s, "name", "args", **keys)
