"""`run.fit` for transformers' `Trainer`."""

import dataclasses
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, SaveStrategy

from hydra_optim.errors import ConfigError, given_twice
from hydra_optim.frameworks.attributes import replaced
from hydra_optim.frameworks.average import TRAINED_WEIGHTS, AveragedModel
from hydra_optim.frameworks.transformers import (
    TrainerOptimizer,
    configure_trainer,
    metric_for_best_model,
    mode_for_best_model,
)

if TYPE_CHECKING:
    from hydra_optim.runs.framework_loop import FrameworkLoop


class _AlreadyTrained(BaseException):
    """Leaves `trainer.train()` once it has loaded a checkpoint from the end of training. It would train on."""


def fit(loop: "FrameworkLoop", trainer: Any, resume_from_checkpoint: Any = None, **arguments: Any) -> Any:
    args = trainer.args
    if loop.metric.startswith("eval_") and args.eval_strategy == "no":
        loop.refuse_halving("Set eval_strategy in its arguments.")
    if loop.metric.startswith("eval_") and trainer.eval_dataset is None:
        raise ConfigError(f"The metric is {loop.metric}, and the trainer has no eval_dataset. Give it one.")
    if metric_for_best_model(args) == loop.metric:
        loop.check_mode(mode_for_best_model(args), f"greater_is_better={args.greater_is_better}")
    built = TrainerOptimizer(loop.options, trainer, None, plateau_metric=loop.metric)
    _follow_seed(args, loop.configured_seed)
    if resume_from_checkpoint is True:  # the run knows its own latest checkpoint
        resume_from_checkpoint = None
    start_from = loop.resume_from or resume_from_checkpoint

    reporter = _TrainerReporter(loop, trainer, built, start_from)
    trainer.add_callback(reporter)
    result = None
    with ExitStack() as stack:
        stack.callback(trainer.remove_callback, reporter)
        stack.enter_context(replaced(args, output_dir=str(loop.folder), restore_callback_states_from_checkpoint=False))
        stack.enter_context(replaced(trainer, evaluate=reporter.evaluate, save_model=reporter.save_model))
        with suppress(_AlreadyTrained):
            result = trainer.train(resume_from_checkpoint=start_from and str(start_from), **arguments)
    reporter.leave_final_weights(is_loaded=result is not None)
    return result


def fit_alone(cfg: Any, trainer: Any, *args: Any, **arguments: Any) -> Any:
    configure_trainer(cfg, trainer)
    return trainer.train(*args, **arguments)


def _follow_seed(args: Any, seed: int | None) -> None:
    """The trainer reseeds with its default, which would give all the seeds of a sweep one order of batches."""
    default = next(field.default for field in dataclasses.fields(args) if field.name == "seed")
    if seed is None or args.seed == seed % 2**32:
        return
    if args.seed != default:
        raise ConfigError(given_twice(f"{type(args).__name__}(seed={args.seed})", "seed"))
    args.seed = seed % 2**32
    transformers.set_seed(args.seed)


def _restore_callbacks(trainer: Any) -> None:
    """Give early stopping its count back. The trainer's own way would also undo edits, and reorder the callbacks."""
    for callback in trainer.callback_handler.callbacks:
        saved = trainer.state.stateful_callbacks.get(type(callback).__name__)
        if isinstance(saved, dict):
            vars(callback).update(saved.get("attributes", {}))


class _TrainerReporter(transformers.TrainerCallback):
    """After an update the trainer logs, evaluates and saves, in that order. The run decides just before the saving."""

    def __init__(self, loop: "FrameworkLoop", trainer: Any, built: TrainerOptimizer, start_from: Any):
        self._loop, self._trainer, self._built, self._start_from = loop, trainer, built, start_from
        self._trainers_evaluate, self._trainers_save_model = trainer.evaluate, trainer.save_model
        self._average = AveragedModel(trainer.model, [])
        self._is_undecided = False  # an update or an epoch has ended, and the run hasn't been told
        self._epoch_has_ended = self._is_evaluating = False
        self._user_wants_save = False
        self._saving: ExitStack | None = None  # while the trainer writes a checkpoint for the run

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._loop.has_started:
            raise ConfigError(
                "The trainer ran out of memory in the middle of the run, and would begin again from the trained "
                "weights. Lower per_device_train_batch_size."
            )
        self._average = AveragedModel(self._trainer.model, [self._built.optimizer])
        if self._average and args.load_best_model_at_end and self._trainer.is_fsdp_enabled:
            raise ConfigError("Under FSDP, load_best_model_at_end would not load the weight average. Switch it off.")
        if self._loop.resume_from:
            _restore_callbacks(self._trainer)
        if not args.auto_find_batch_size or self._start_from:  # or the length isn't known until an update has fitted
            self._start(args, state, state.global_step)
        if self._loop.has_ended:
            raise _AlreadyTrained

    def _start(self, args: Any, state: Any, updates: int) -> None:
        callbacks = self._trainer.callback_handler.callbacks
        stops_early = any(isinstance(callback, transformers.EarlyStoppingCallback) for callback in callbacks)
        watches_metric = metric_for_best_model(args) == self._loop.metric
        ranks_by_best = watches_metric and (args.load_best_model_at_end or stops_early)
        has_whole_epochs = args.max_steps <= 0 and float(args.num_train_epochs).is_integer()
        counts_epochs = has_whole_epochs and args.eval_strategy != "steps"
        self._loop.start(
            [self._built.optimizer],
            updates=updates,
            epoch=state.epoch if updates else 0,
            total_steps=state.max_steps,
            epochs=int(args.num_train_epochs) if counts_epochs else None,
            ranks_by_best=ranks_by_best,
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._loop.has_started:
            self._start(args, state, 0)
        self._loop.count_updates(state.global_step)
        self._is_undecided, self._epoch_has_ended = True, False
        self._decide(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._loop.has_ended:  # in the middle of this epoch, where it was evaluated and saved
            control.should_evaluate = control.should_save = False
            return
        self._is_undecided = self._epoch_has_ended = True
        is_last = control.should_training_stop or state.global_step >= state.max_steps
        if is_last and not self._loop.is_measured and self._trainer.eval_dataset is not None:
            control.should_evaluate = True  # the run's result is that of its last weights
        self._decide(control)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        self._loop.log(logs, state.epoch or 0)
        if not self._is_evaluating:
            self._decide(control)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_evaluating:  # once for each of several datasets
            return self._trainers_evaluate(*args, **kwargs)
        is_on_other_data = bool(args) or kwargs.get("eval_dataset") is not None  # as a callback may ask for
        is_scheduled = self._trainer.control.should_evaluate and not is_on_other_data
        with self._average.averaged(), replaced(self, _is_evaluating=True):
            metrics = self._trainers_evaluate(*args, **kwargs)
        if is_scheduled:
            self._loop.expect_metric()
            self._decide(self._trainer.control)
        return metrics

    def _decide(self, control: Any) -> None:
        state = self._trainer.state
        if not self._is_undecided or control.should_evaluate or (control.should_log and self._will_log(state)):
            return
        self._is_undecided = False
        self._user_wants_save |= control.should_save
        control.should_save = False
        epoch_is_ending = control.should_training_stop or control.should_epoch_stop or state.epoch.is_integer()
        if epoch_is_ending and not self._epoch_has_ended:
            return  # `on_epoch_end` comes next, and one checkpoint serves both

        is_due = self._epoch_has_ended or (self._user_wants_save and not self._trainer.args.save_only_model)
        if self._loop.report(state.epoch, save=is_due, stops=control.should_training_stop):
            self._prepare_to_save()
        control.should_save = self._user_wants_save or self._saving is not None
        control.should_training_stop |= self._loop.has_ended

    def _will_log(self, state: Any) -> bool:
        """The trainer logs its loss only once for an update."""
        return not any("loss" in row and row["step"] == state.global_step for row in state.log_history[-8:])

    def _prepare_to_save(self) -> None:
        args = self._trainer.args
        self._saving = ExitStack()
        # With `best`, the trainer would overrule the callbacks on whether to save.
        strategy = SaveStrategy.STEPS if args.save_strategy == "best" else args.save_strategy
        self._saving.enter_context(replaced(args, save_only_model=False, save_strategy=strategy))
        if args.should_save:  # the run's own files may be links to an earlier checkpoint of this name
            shutil.rmtree(self._checkpoint_folder(), ignore_errors=True)
        self._loop.wait_for_ranks()

    def _checkpoint_folder(self) -> Path:
        return self._loop.folder / f"{PREFIX_CHECKPOINT_DIR}-{self._trainer.state.global_step}"

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        with self._average.averaged():
            self._trainers_save_model(output_dir, *args, **kwargs)
        is_checkpoint = output_dir is not None and Path(output_dir) == self._checkpoint_folder()
        if self._average and is_checkpoint and not self._trainer.args.save_only_model:
            weights = self._average.copy_weights(keep=self._trainer.args.should_save)
            if self._trainer.args.should_save:
                torch.save(weights, self._checkpoint_folder() / f"{TRAINED_WEIGHTS}.pt")

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        saving, self._saving = self._saving, None
        # Where the trainer rotates its checkpoints, this one has already taken an older one's place.
        stays = self._user_wants_save or bool(args.save_total_limit) or state.best_global_step == state.global_step
        self._user_wants_save = False
        if saving:
            saving.close()
            self._loop.take(self._checkpoint_folder(), stays=stays)

    def leave_final_weights(self, *, is_loaded: bool) -> None:
        """`is_loaded` says whether the trainer has come to its own end, where it loads the best model if asked to."""
        trainer = self._trainer
        trainer.is_in_train = False
        if trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint:
            if not is_loaded:
                trainer._load_best_model()
        else:
            self._average.keep_average()
