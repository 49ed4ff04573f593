"""Refusing `schedule=plateau` where a framework is expected to report the metric, and won't.

Lightning and transformers report only to torch's `ReduceLROnPlateau`, and then count no updates. Our scheduler
needs both metrics and updates, so it isn't a `ReduceLROnPlateau`. Nothing hands it the framework's trainer, so it
looks for one up the call stack.
"""

import inspect
from collections.abc import Iterator
from typing import Any

from hydra_optim.errors import ConfigError

_LIGHTNING = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


def refuse_if_never_reported(scheduler: Any) -> None:
    """Call this from inside an update."""
    for caller in _callers():
        modules = [cls.__module__ for cls in type(caller).__mro__]
        if any(module in _LIGHTNING for module in modules):
            _check_lightning(caller, scheduler)
        elif modules[0] in ("transformers.trainer", "transformers.trainer_seq2seq"):  # a subclass may report
            _check_transformers(caller, scheduler)


def _callers() -> Iterator[Any]:
    """The `self` of each method on the call stack."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")
        frame = frame.f_back


def _check_lightning(trainer: Any, scheduler: Any) -> None:
    for config in trainer.lr_scheduler_configs:
        if config.scheduler is scheduler and config.monitor and not config.reduce_on_plateau:
            raise ConfigError(
                f"Lightning won't report {config.monitor} to schedule=plateau, so the learning rate would never fall. "
                f"Return hydra_optim.configure_optimizers(cfg, self, monitor={config.monitor!r})."
            )


def _check_transformers(trainer: Any, scheduler: Any) -> None:
    callbacks = trainer.callback_handler.callbacks
    has_own_callback = not all(type(callback).__module__.startswith("transformers.") for callback in callbacks)
    if trainer.lr_scheduler is scheduler and not has_own_callback:
        raise ConfigError(
            "transformers' Trainer reports no metric to schedule=plateau, so the learning rate would never fall. Add a "
            "callback whose on_evaluate calls lr_scheduler.step(metric=metrics['eval_loss'])."
        )
