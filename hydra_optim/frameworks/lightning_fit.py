"""`run.fit` for Lightning."""

import functools
import signal
import threading
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hydra_optim.errors import ConfigError, given_twice
from hydra_optim.frameworks import zero
from hydra_optim.frameworks.attributes import replaced
from hydra_optim.frameworks.average import TRAINED_WEIGHTS, AveragedModel, put_back_weights
from hydra_optim.frameworks.lightning import build_for_module, configure_optimizers, lengths, package_of
from hydra_optim.frameworks.lightning_epoch import EpochOrder, close_finished_epoch
from hydra_optim.optimizers.optimizer import Optimizer
from hydra_optim.stand_ins import inner_optimizer
from hydra_optim.torch_private import tree_map_only

if TYPE_CHECKING:
    from hydra_optim.runs.framework_loop import FrameworkLoop


def fit(loop: "FrameworkLoop", trainer: Any, model: Any, *data: Any, ckpt_path: Any = None, **arguments: Any) -> None:
    package = package_of(model)
    _refuse_what_a_run_cannot_follow(package, trainer)
    zero.refuse_second_optimizer(trainer)
    for watcher in _watchers_of(loop.metric, trainer):
        loop.check_mode(watcher.mode, f"{type(watcher).__name__}(mode={watcher.mode!r})")
    for saver in trainer.checkpoint_callbacks:
        if _has_default_folder(saver, trainer):  # which is new at every launch, or else shared by a sweep's jobs
            saver.dirpath = str(loop.folder)

    reporter = _LightningReporter(loop, package, trainer, model)
    first, last = reporter.callbacks()
    with ExitStack() as stack:
        trainer.callbacks = [first, *trainer.callbacks, last]
        stack.callback(lambda: [trainer.callbacks.remove(ours) for ours in (first, last)])
        stack.enter_context(replaced(trainer, save_checkpoint=reporter.save_checkpoint))
        stack.enter_context(replaced(trainer.strategy, process_dataloader=reporter.process_dataloader))
        if not _configures_itself(model):
            build = functools.partial(build_for_module, loop.options, model, loop.metric)
            stack.enter_context(replaced(model, configure_optimizers=build))
        if loop.resume_from:
            arguments.setdefault("weights_only", False)  # the run's own file, which holds the module's `hparams`
        trainer.fit(model, *data, ckpt_path=loop.resume_from or ckpt_path, **arguments)


def fit_alone(cfg: Any, trainer: Any, model: Any, *data: Any, **arguments: Any) -> None:
    with ExitStack() as stack:
        check = package_of(model).callbacks.LambdaCallback(on_fit_start=_refuse_other_optimizers)
        trainer.callbacks.append(check)
        stack.callback(lambda: trainer.callbacks.remove(check))
        if not _configures_itself(model):
            build = functools.partial(configure_optimizers, cfg, model)
            stack.enter_context(replaced(model, configure_optimizers=build))
        trainer.fit(model, *data, **arguments)


def _refuse_other_optimizers(trainer: Any, module: Any) -> None:
    if not all(isinstance(inner_optimizer(optimizer), Optimizer) for optimizer in trainer.optimizers):
        raise _config_is_ignored(module)


def _config_is_ignored(module: Any) -> ConfigError:
    return ConfigError(
        f"{type(module).__name__}.configure_optimizers makes an optimizer of its own, so the config's would be "
        "ignored. Delete that method, or return hydra_optim.configure_optimizers(cfg, self) from it."
    )


def _watchers_of(metric: str, trainer: Any) -> list[Any]:
    callbacks = [*trainer.early_stopping_callbacks, *trainer.checkpoint_callbacks]
    return [callback for callback in callbacks if getattr(callback, "monitor", None) == metric]


def _has_default_folder(saver: Any, trainer: Any) -> bool:
    folder = getattr(saver, "dirpath", "")
    if not folder or trainer.state.status == "initializing":
        return folder is None
    # An earlier `validate`, or the Tuner, has filled the default in.
    return Path(folder).resolve() == Path(trainer.log_dir or trainer.default_root_dir, "checkpoints").resolve()


def _configures_itself(module: Any) -> bool:
    return type(module).configure_optimizers is not package_of(module).LightningModule.configure_optimizers


def _refuse_what_a_run_cannot_follow(package: ModuleType, trainer: Any) -> None:
    strategy = trainer.strategy
    if type(strategy.launcher).__name__ in ("_MultiProcessingLauncher", "_XLALauncher"):
        raise ConfigError("With ddp_spawn, ddp_fork or XLA, training runs outside the job. Use strategy='ddp'.")
    if isinstance(strategy.checkpoint_io, package.plugins.AsyncCheckpointIO):
        raise ConfigError("With AsyncCheckpointIO, the run can't know when a checkpoint is whole. Remove that plugin.")
    for callback in trainer.callbacks:
        if isinstance(callback, package.callbacks.LearningRateFinder):
            raise ConfigError(given_twice("The callback LearningRateFinder", "optimizer.lr"))
        if isinstance(callback, package.callbacks.BatchSizeFinder):
            raise ConfigError("BatchSizeFinder would change the run's length after the schedule is built. Remove it.")


class _LightningReporter:
    """Lightning can resume after an update, after a validation and after an epoch. The run decides at each of those."""

    def __init__(self, loop: "FrameworkLoop", package: ModuleType, trainer: Any, module: Any):
        self._loop, self._package, self._trainer, self._module = loop, package, trainer, module
        self._trainers_save_checkpoint = trainer.save_checkpoint
        self._strategys_process_dataloader = trainer.strategy.process_dataloader
        self._order = EpochOrder(trainer)
        loop.keep(self._order)
        self._sigterm_handler = signal.getsignal(signal.SIGTERM)
        self._average, self._averaging = AveragedModel(module, []), ExitStack()
        self._trained_weights: dict[str, Tensor] = {}  # from the checkpoint, until the optimizers are there
        self._just_written: Path | None = None  # a whole checkpoint that another callback saved at this point
        self._global_step = self._updates = 0  # Lightning's own count adds up the steps of several optimizers
        self._names_before_validation: set[str] = set()
        self._validation_names: set[str] = set()
        self._validation_ends_epoch = False

    def callbacks(self) -> tuple[Any, Any]:
        """One to go before the user's, and one after. Lightning calls a `Checkpoint` once all metrics are there."""
        callbacks = self._package.callbacks
        first = {
            "setup": self._join_ranks,
            "on_validation_start": self._before_validation,
            "on_validation_end": self._reach_point,
            "on_train_batch_end": self._reach_point,
            "on_train_epoch_end": self._reach_point,
            "on_exception": self._reach_point,
            "on_save_checkpoint": self._store_average,
            "on_load_checkpoint": self._before_loading,
        }
        last = {
            "on_fit_start": self._check_optimizers,
            "on_train_start": self._start,
            "on_train_epoch_start": self._order.note_start,
            "on_train_batch_end": self._after_batch,
            "on_validation_end": self._after_validation,
            "on_train_epoch_end": self._after_epoch,
            "on_fit_end": self._end,
        }
        early, late = callbacks.Callback(), type("RunCheckpoint", (callbacks.Checkpoint,), {})()
        vars(early).update(first)
        vars(late).update(last)
        return early, late

    def _join_ranks(self, *_: Any, **__: Any) -> None:
        self._loop.join_ranks(self._trainer.global_rank, self._trainer.world_size)

    def _check_optimizers(self, *_: Any) -> None:
        trainer = self._trainer
        if not self._loop.has_built(trainer.optimizers):
            raise _config_is_ignored(self._module)
        if not trainer.enable_validation and self._loop.metric.startswith("val"):
            fix = "Give it a validation loader, and the module a validation_step."
            self._loop.refuse_halving(fix)
            raise ConfigError(f"The metric is {self._loop.metric}, and the trainer never validates. {fix}")
        self._average = AveragedModel(self._module, trainer.optimizers)

    def _start(self, *_: Any) -> None:
        trainer = self._trainer
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._sigterm_handler)  # Lightning's own would exit unsaved, with status 0
        put_back_weights(self._module, self._trained_weights)
        self._trained_weights = {}
        self._global_step = trainer.global_step
        total_steps = lengths(self._package, trainer)[0]
        validates_at_epoch_ends = trainer.val_check_batch == trainer.num_training_batches
        has_whole_epochs = trainer.max_steps == -1 and trainer.max_epochs > 0
        counts_epochs = has_whole_epochs and (validates_at_epoch_ends or total_steps is None)
        if total_steps is None and not counts_epochs:
            raise ConfigError("A run needs a length. Give the Trainer max_epochs or max_steps.")
        self._loop.start(
            trainer.optimizers,
            updates=trainer.global_step,
            epoch=trainer.current_epoch,
            total_steps=total_steps,
            epochs=trainer.max_epochs if counts_epochs else None,
            ranks_by_best=any(stopper.monitor == self._loop.metric for stopper in trainer.early_stopping_callbacks),
        )
        self._updates = self._loop.updates
        if self._loop.has_ended:
            self._stop()
        elif self._loop.resume_from:
            self._order.go_on()

    def _end(self, *_: Any) -> None:
        if not self._loop.has_started:  # the checkpoint is from the end, so Lightning has skipped its loop
            self._start()
        self._average.keep_average()

    def _reach_point(self, *_: Any) -> None:
        self._averaging.close()
        self._just_written = None

    def _after_batch(self, trainer: Any, _module: Any, outputs: Any, _batch: Any, index: int) -> None:
        self._order.batches_done = index + 1
        if trainer.global_step == self._global_step:  # gradients are accumulating
            return
        self._global_step = trainer.global_step
        self._updates += 1
        self._loop.count_updates(self._updates)
        logs_loss = trainer.log_every_n_steps and self._updates % trainer.log_every_n_steps == 0
        if logs_loss and isinstance(outputs, dict) and "loss" in outputs and self._loop.metric != "loss":
            self._loop.log({"loss": outputs["loss"] * trainer.accumulate_grad_batches}, self._epoch())
        is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if trainer.global_step == trainer.max_steps or (is_last_epoch and trainer.is_last_batch):
            self._validate_last_weights()
        if not self._epoch_is_ending() and not self._validates_next(index):
            self._decide(self._epoch(), save=self._just_written is not None)

    def _validate_last_weights(self) -> None:
        """Lightning validates when it is told to stop, whatever the interval, but only in an epoch that has any."""
        self._stop()
        if self._trainer.check_val_every_n_epoch:
            self._trainer.check_val_every_n_epoch = 1

    def _validates_next(self, index: int) -> bool:
        """A run that resumed from here would skip that validation."""
        trainer = self._trainer
        if trainer.check_val_every_n_epoch is None:
            index = trainer.fit_loop.epoch_loop.total_batch_idx
        return (
            trainer.enable_validation and bool(trainer.val_check_batch) and (index + 1) % trainer.val_check_batch == 0
        )

    def _epoch_is_ending(self) -> bool:
        trainer = self._trainer
        return trainer.is_last_batch or self._is_stopping() or trainer.global_step == trainer.max_steps

    def _is_stopping(self) -> bool:
        """Whether a callback such as `EarlyStopping` has ended the training."""
        trainer = self._trainer
        is_allowed = trainer.global_step >= (trainer.min_steps or 0)
        return trainer.should_stop and is_allowed and trainer.current_epoch + 1 >= (trainer.min_epochs or 0)

    def _epoch(self) -> float:
        """The epochs that are done, in the middle of one. Half stands for an unknown share."""
        share = self._order.batches_done / self._trainer.num_training_batches
        return float(self._trainer.current_epoch + (share or 0.5))

    def _before_validation(self, trainer: Any, _module: Any) -> None:
        self._names_before_validation = set(trainer.callback_metrics)
        if not trainer.sanity_checking:
            self._averaging.enter_context(self._average.averaged())

    def _after_validation(self, trainer: Any, _module: Any) -> None:
        if trainer.sanity_checking or self._loop.has_ended:
            return
        # `callback_metrics` keeps old values, so we need to know which of them a validation renews.
        self._validation_names |= trainer.callback_metrics.keys() - self._names_before_validation
        self._validation_ends_epoch = self._epoch_is_ending()
        if not self._validation_ends_epoch:
            self._log({name: trainer.callback_metrics[name] for name in self._validation_names}, self._epoch())
            self._decide(self._epoch(), save=True)

    def _after_epoch(self, trainer: Any, _module: Any) -> None:
        self._order.batches_done = 0
        if self._loop.has_ended:
            return
        stale = set() if self._validation_ends_epoch else self._validation_names
        self._validation_ends_epoch = False
        epoch = trainer.current_epoch + 1
        self._log({name: value for name, value in trainer.callback_metrics.items() if name not in stale}, epoch)
        if self._validation_names or not trainer.enable_validation:
            self._loop.expect_metric()
        self._decide(epoch, save=True, stops=self._is_stopping())

    def _log(self, metrics: dict[str, Any], epoch: float) -> None:
        self._loop.log(self._loop.mean_over_ranks(metrics), epoch)

    def _decide(self, epoch: float, *, save: bool, stops: bool = False) -> None:
        if self._loop.report(epoch, save=save, stops=stops):
            if self._just_written:
                self._loop.take(self._just_written, stays=True)
            else:
                path = self._loop.folder / "run.ckpt"
                self._trainers_save_checkpoint(path)
                self._loop.take(path, stays=False)
        if self._loop.has_ended:
            self._stop()

    def _stop(self) -> None:
        trainer = self._trainer
        trainer.should_stop = True
        trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None

    def process_dataloader(self, loader: Any) -> Any:
        return self._order.note_loader(self._strategys_process_dataloader(loader))

    def save_checkpoint(self, filepath: Any, weights_only: bool | None = None, *args: Any, **kwargs: Any) -> None:
        self._loop.release(Path(filepath))
        self._trainers_save_checkpoint(filepath, weights_only, *args, **kwargs)
        if not weights_only and "://" not in str(filepath):
            self._just_written = Path(filepath)

    def _store_average(self, trainer: Any, _module: Any, checkpoint: dict[str, Any]) -> None:
        if not self._average:
            return
        if "optimizer_states" in checkpoint:
            checkpoint[TRAINED_WEIGHTS] = self._average.copy_weights(keep=trainer.is_global_zero)
        with self._average.averaged():
            average = trainer.strategy.lightning_module_state_dict()
            checkpoint["state_dict"].update(tree_map_only(Tensor, torch.clone, dict(average)))

    def _before_loading(self, trainer: Any, _module: Any, checkpoint: dict[str, Any]) -> None:
        self._trained_weights = checkpoint.get(TRAINED_WEIGHTS, {})
        if self._loop.resume_from and trainer.max_steps != -1:
            close_finished_epoch(checkpoint)
