"""Lightning's `configure_optimizers`, from a config."""

import importlib
import math
import sys
from types import ModuleType
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import ReduceLROnPlateau

from hydra_optim.api import Builder, Config
from hydra_optim.config.reader import Options
from hydra_optim.errors import ConfigError, suggest
from hydra_optim.schedules.plateau import PlateauScheduler

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")  # the same code under two names, whose classes don't mix


def configure_optimizers(
    cfg: Config,
    module: nn.Module,
    *,
    monitor: str = "val_loss",
    model: nn.Module | None = None,
    example_inputs: Any = None,
    batch_size: int | None = None,
) -> dict[str, Any]:
    """`build` for a LightningModule. Return its result from your `configure_optimizers`.

    It takes the lengths of the run and of an epoch from the Trainer, has the scheduler stepped after every update,
    reports a metric to `schedule=plateau`, and tells DDP what the config freezes.

    Args:
        cfg: As for `build`.
        module: The LightningModule: `self`.
        monitor: The logged metric that `schedule=plateau` watches. Other schedules ignore it.
        model: The part of `module` to optimize, if not all of it. Patterns then match names within that part.
        example_inputs: As for `build`.
        batch_size: As for `build`. By default, the DataLoader's times the devices and the accumulation.

    Returns:
        The optimizer and its scheduler, as Lightning takes them.

    >>> import hydra_optim, lightning
    >>> class Classifier(lightning.LightningModule):
    ...     def configure_optimizers(self):
    ...         return hydra_optim.configure_optimizers(self.cfg, self)
    """
    package = _package_of(module)
    try:
        trainer: Any = module.trainer
    except RuntimeError:
        raise ConfigError(
            "configure_optimizers takes the run's length from a Trainer, and this module has none yet. Let "
            "trainer.fit call it, or use hydra_optim.build."
        ) from None
    total_steps, steps_per_epoch = _lengths(package, trainer)
    if batch_size is None:
        batch_size = _batch_size(trainer)

    model = module if model is None else model
    builder = Builder(Options.read(cfg), model, example_inputs, batch_size)
    wrapped = _freeze_under_ddp(builder, module, trainer.strategy)
    if model is module:
        model = wrapped
    optimizer, scheduler = builder.build(model, total_steps, steps_per_epoch)

    if isinstance(scheduler, PlateauScheduler):
        # Lightning gives a scheduler either updates or metrics, and ours needs both. The callback goes first, so
        # that a checkpoint saved after the same validation has the report in it.
        reporter = _PlateauReporter(scheduler, monitor)
        hooks = {"on_validation_end": reporter.after_validation, "on_train_epoch_end": reporter.after_epoch}
        trainer.callbacks.insert(0, package.callbacks.LambdaCallback(**hooks))
    timing = {"interval": "step"}
    if isinstance(scheduler, ReduceLROnPlateau):  # a user's own `_target_`
        timing = {"interval": "epoch", "monitor": monitor}
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **timing}}


def _package_of(module: nn.Module) -> ModuleType:
    for name in _PACKAGES:
        if name not in sys.modules:
            continue
        package = importlib.import_module(name)
        if isinstance(module, package.LightningModule):
            return package
    raise ConfigError(
        f"configure_optimizers needs a LightningModule, but got a {type(module).__name__}. Pass self, and to "
        "optimize only a part of it, add model=self.part."
    )


def _lengths(package: ModuleType, trainer: Any) -> tuple[int | None, int | None]:
    """The updates in the run and in an epoch. None stands for one that is endless or unknown."""
    if any(isinstance(callback, package.callbacks.GradientAccumulationScheduler) for callback in trainer.callbacks):
        raise ConfigError(
            "With GradientAccumulationScheduler, epochs differ in their number of updates, and Lightning's estimate "
            "of the run is wrong. Use hydra_optim.build with your own total_steps."
        )
    estimate = trainer.estimated_stepping_batches
    total_steps = int(estimate) if 0 < estimate < math.inf else None
    if trainer.train_dataloader is None:  # with max_epochs=-1, the estimate doesn't look at the data
        trainer.fit_loop.setup_data()
    batches = trainer.num_training_batches
    steps_per_epoch = math.ceil(batches / trainer.accumulate_grad_batches) if 0 < batches < math.inf else None
    return total_steps, steps_per_epoch


def _batch_size(trainer: Any) -> int | None:
    per_device = getattr(trainer.train_dataloader, "batch_size", None)
    return None if per_device is None else per_device * trainer.world_size * trainer.accumulate_grad_batches


def _freeze_under_ddp(builder: Builder, module: nn.Module, strategy: Any) -> nn.Module:
    """Lightning wraps a module in DDP before it asks for optimizers, so freezing has to wrap it anew.

    Returns the DDP wrapper, or the module if it has none.
    """
    if not isinstance(strategy.model, DistributedDataParallel):
        return module
    known_to_ddp = [parameter.requires_grad for parameter in module.parameters()]
    builder.freeze()
    if known_to_ddp != [parameter.requires_grad for parameter in module.parameters()]:
        strategy.model = module
        strategy.configure_ddp()
    return strategy.model


class _PlateauReporter:
    """Gives the scheduler its metric after each validation; or, in a run that has none, after each epoch."""

    def __init__(self, scheduler: PlateauScheduler, monitor: str):
        self._scheduler, self._monitor = scheduler, monitor

    def after_validation(self, trainer: Any, _module: nn.Module) -> None:
        if self._is_training_with_our_scheduler(trainer):
            self._report(trainer)

    def after_epoch(self, trainer: Any, _module: nn.Module) -> None:
        if self._is_training_with_our_scheduler(trainer) and not trainer.enable_validation:
            self._report(trainer)

    def _is_training_with_our_scheduler(self, trainer: Any) -> bool:
        in_use = any(config.scheduler is self._scheduler for config in trainer.lr_scheduler_configs)
        return in_use and trainer.state.fn == "fit" and not trainer.sanity_checking

    def _report(self, trainer: Any) -> None:
        metrics = trainer.callback_metrics
        if self._monitor not in metrics:
            raise ConfigError(
                f"schedule=plateau watches {self._monitor!r}, which hasn't been logged. Log it with self.log, or "
                f"pass another monitor= to configure_optimizers. {suggest(self._monitor, metrics)}"
            )
        # Average over the ranks, or they would lower their learning rates at different times.
        value = metrics[self._monitor].detach().float().clone().to(trainer.strategy.root_device)
        self._scheduler.step(metric=trainer.strategy.reduce(value, reduce_op="mean"))
