"""Lightning's `configure_optimizers`, from a config."""

import dataclasses
import functools
import importlib
import inspect
import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import ReduceLROnPlateau

from hydra_optim.api import Builder, Config
from hydra_optim.config.node import Node
from hydra_optim.config.reader import Options
from hydra_optim.errors import ConfigError, given_twice, suggest
from hydra_optim.frameworks import zero
from hydra_optim.frameworks.attributes import replaced
from hydra_optim.frameworks.average import TRAINED_WEIGHTS, put_back_weights
from hydra_optim.frameworks.first_batch import plan_on_first_batch
from hydra_optim.optimizers.groups import NOTE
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
    old_optimizer: torch.optim.Optimizer | None = None,
) -> dict[str, Any]:
    """`build` for a LightningModule. Return its result from your `configure_optimizers`.

    It takes the lengths of the run and of an epoch from the Trainer, has the scheduler stepped after every update,
    reports a metric to `schedule=plateau`, and tells DDP what the config freezes.

    Args:
        cfg: As for `build`. Its nodes may have been instantiated, as in a module's `hparams`.
        module: The LightningModule: `self`.
        monitor: The logged metric that `schedule=plateau` watches. Other schedules ignore it.
        model: The part of `module` to optimize, if not all of it. Patterns then match names within that part.
        example_inputs: As for `build`. By default, `training_step` on the first batch.
        batch_size: As for `build`. By default, the DataLoader's times the devices and the accumulation.
        old_optimizer: A new optimizer like the one that you used before. A checkpoint that was written with that one
            can then be resumed, with its optimizer's state.

    Returns:
        The optimizer and its scheduler, as Lightning takes them.

    >>> import hydra_optim, lightning
    >>> class Classifier(lightning.LightningModule):
    ...     def configure_optimizers(self):
    ...         return hydra_optim.configure_optimizers(self.cfg, self)
    """
    return build_for_module(Options.read(cfg), module, monitor, model, example_inputs, batch_size, old_optimizer)


def build_for_module(
    options: Options,
    module: Any,
    monitor: str,
    model: nn.Module | None = None,
    example_inputs: Any = None,
    batch_size: int | None = None,
    old_optimizer: torch.optim.Optimizer | None = None,
) -> dict[str, Any]:
    package = package_of(module)
    try:
        trainer = module.trainer
    except RuntimeError:
        raise ConfigError(
            "configure_optimizers takes the run's length from a Trainer, and this module has none yet. Let "
            "trainer.fit call it, or use hydra_optim.build."
        ) from None
    options = zero.hand_over(_with_one_clip(options, package, trainer), trainer)
    total_steps, steps_per_epoch = lengths(package, trainer)
    if batch_size is None:
        batch_size = _batch_size(trainer)

    model = module if model is None else model
    if example_inputs is None and module.automatic_optimization:
        builder = plan_on_first_batch(options, model, trainer.train_dataloader, _training_step(module), batch_size)
    else:
        builder = Builder(options, model, example_inputs, batch_size)
    wrapped = _freeze_under_ddp(builder, module, trainer.strategy)
    if model is module:
        model = wrapped
    optimizer, scheduler = builder.build(model, total_steps, steps_per_epoch)
    zero.check_fits_zero(trainer, optimizer, scheduler)
    if trainer.ckpt_path:
        # Counting the batches has started the loader. Lightning starts it again, once it has the loader's saved state.
        trainer.fit_loop._combined_loader = None
        if old_optimizer is not None:
            _adopt_on_loading(optimizer, scheduler, old_optimizer, trainer)

    hooks: dict[str, Any] = {}
    if isinstance(scheduler, PlateauScheduler):  # Lightning gives a scheduler either updates or metrics, not both
        reporter = _PlateauReporter(scheduler, monitor)
        hooks.update(on_validation_end=reporter.after_validation, on_train_epoch_end=reporter.after_epoch)
    if optimizer.keeps_average:
        hooks["on_load_checkpoint"] = functools.partial(_load_beside_weights, optimizer)
        # Most strategies have loaded the model before they ask for an optimizer.
        _load_beside_weights(optimizer, trainer, module, trainer._checkpoint_connector._loaded_checkpoint)
    if hooks:  # it goes first, so that a checkpoint saved after the same validation has the report in it
        trainer.callbacks.insert(0, package.callbacks.LambdaCallback(**hooks))
    timing = {"interval": "step"}
    if isinstance(scheduler, ReduceLROnPlateau):  # a user's own `_target_`
        timing = {"interval": "epoch", "monitor": monitor}
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **timing}}


def _with_one_clip(options: Options, package: ModuleType, trainer: Any) -> Options:
    limit = trainer.gradient_clip_val
    if not limit:
        return options
    if options.clip.option != "none":
        raise ConfigError(given_twice(f"Trainer(gradient_clip_val={limit})", "clip"))
    if not isinstance(trainer.precision_plugin, package.plugins.MixedPrecision):
        return options
    # Under mixed precision, Lightning doesn't clip for an optimizer that unscales by itself. So ours does it.
    trainer.gradient_clip_val = None
    name, key = ("value", "max_value") if trainer.gradient_clip_algorithm == "value" else ("global_norm", "max_norm")
    clip = Node("clip", {"_target_": f"hydra_optim.optimizers.clip.{name}", key: limit})
    return dataclasses.replace(options, clip=clip.option())


def _training_step(module: Any) -> Callable[[Any], Any]:
    """A function that runs the module on a batch from its loader, and logs nothing."""

    def ignore(*_: Any, **__: Any) -> None:
        pass

    def run(batch: Any) -> Any:
        trainer = module.trainer
        batch = module.on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
        batch = module.on_after_batch_transfer(module.transfer_batch_to_device(batch, module.device, 0), 0)
        takes_index = len(inspect.signature(module.training_step).parameters) > 1
        with replaced(module, log=ignore, log_dict=ignore), trainer.precision_plugin.train_step_context():
            return module.training_step(batch, 0) if takes_index else module.training_step(batch)

    return run


def _adopt_on_loading(optimizer: Any, scheduler: Any, old: torch.optim.Optimizer, trainer: Any) -> None:
    """If the checkpoint that Lightning is about to load is the old optimizer's, take its state and its position."""

    def go_to_saved_update(_old_state: Any) -> None:
        del scheduler.load_state_dict
        scheduler.seek(trainer.global_step)  # the old scheduler may have counted epochs

    def convert(_optimizer: Any, state: dict[str, Any]) -> dict[str, Any]:
        hook.remove()
        if NOTE in state["param_groups"][0]:
            return state
        old.load_state_dict(state)
        optimizer.adopt(old)
        scheduler.seek(trainer.global_step)
        scheduler.load_state_dict = go_to_saved_update
        return dict(optimizer.state_dict())

    hook = optimizer.register_load_state_dict_pre_hook(convert)


def _load_beside_weights(optimizer: Any, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
    """What an optimizer with a weight average needs from a checkpoint, and Lightning doesn't load."""
    states = checkpoint.get("optimizer_states")
    if trainer.state.fn == "fit":  # if `run.fit` wrote it, its model is the average
        put_back_weights(module, checkpoint.get(TRAINED_WEIGHTS, {}))
    elif states and optimizer in trainer.optimizers:  # or `averaged()` would still give the last average
        optimizer.load_state_dict(states[trainer.optimizers.index(optimizer)])


def package_of(module: nn.Module) -> ModuleType:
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


def lengths(package: ModuleType, trainer: Any) -> tuple[int | None, int | None]:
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
