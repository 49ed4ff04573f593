"""transformers' `Trainer`: building when it asks for an optimizer."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback

from hydra_optim.api import Builder, Config
from hydra_optim.config.reader import Options
from hydra_optim.errors import ConfigError, given_twice, suggest
from hydra_optim.frameworks import zero
from hydra_optim.frameworks.average import TRAINED_WEIGHTS, put_back_weights
from hydra_optim.frameworks.first_batch import plan_on_first_batch
from hydra_optim.schedules.plateau import PlateauScheduler
from hydra_optim.torch_private import tree_map_only

# The fields of `TrainingArguments` that our config replaces.
_OUR_KEYS = {
    "learning_rate": "optimizer.lr",
    "weight_decay": "optimizer.weight_decay",
    "adam_beta1": "optimizer.betas",
    "adam_beta2": "optimizer.betas",
    "adam_epsilon": "optimizer.eps",
    "optim": "optimizer",
    "optim_args": "optimizer",
    "lr_scheduler_type": "schedule",
    "lr_scheduler_kwargs": "schedule",
    "warmup_steps": "schedule.warmup",
    "warmup_ratio": "schedule.warmup",
}
_RATES = ("learning_rate", "weight_decay")


def configure_trainer(cfg: Config, trainer: Any, *, example_inputs: Any = None) -> None:
    """Have transformers' `Trainer`, or a subclass such as TRL's, train with the optimizer and schedule of `cfg`.

    They are built when the trainer asks for them, with its own lengths and batch size. `schedule=plateau` gets the
    trainer's `metric_for_best_model`, or else `eval_loss`. With one of our clips, the trainer's default clip goes.

    Args:
        cfg: As for `build`.
        trainer: The trainer, before `trainer.train()`.
        example_inputs: As for `build`. By default, the first batch.

    >>> import hydra_optim, tempfile, torch, transformers
    >>> arguments = transformers.TrainingArguments(tempfile.mkdtemp(), use_cpu=True)
    >>> trainer = transformers.Trainer(torch.nn.Linear(4, 2), arguments)
    >>> hydra_optim.configure_trainer(hydra_optim.compose(["clip=global_norm"]), trainer)
    >>> trainer.args.max_grad_norm
    0.0
    """
    if not isinstance(trainer, Trainer):
        raise ConfigError(f"configure_trainer needs transformers' Trainer, but got a {type(trainer).__name__}.")
    options, metric = Options.read(cfg), metric_for_best_model(trainer.args) or "eval_loss"
    mode = mode_for_best_model(trainer.args)
    if options.schedule.option == "plateau" and options.schedule.mode != mode:
        raise ConfigError(
            f"schedule=plateau watches {metric}, whose best the trainer takes to be its {mode}. Set "
            f"schedule.mode={mode}, or the trainer's metric_for_best_model and greater_is_better."
        )
    TrainerOptimizer(options, trainer, example_inputs, metric)


def mode_for_best_model(arguments: Any) -> str:
    return "max" if arguments.greater_is_better else "min"


def metric_for_best_model(arguments: Any) -> str | None:
    """As the trainer logs it."""
    name = arguments.metric_for_best_model
    return name and f"eval_{name.removeprefix('eval_')}"


class TrainerOptimizer(TrainerCallback):
    """Takes the place of a trainer's `create_optimizer` and `create_scheduler`, and reports to `schedule=plateau`."""

    def __init__(self, options: Options, trainer: Any, example_inputs: Any, plateau_metric: str):
        _refuse_second_optimizer(trainer)
        _refuse_settings_given_twice(options, trainer.args)
        if options.schedule.option == "plateau" and trainer.args.eval_strategy == "no":
            raise ConfigError(
                "schedule=plateau needs a metric, and the trainer never evaluates. Set its eval_strategy."
            )
        options = zero.hand_over(options, trainer)
        if options.clip.option != "none":
            trainer.args.max_grad_norm = 0.0
        self._options, self._trainer, self._example_inputs = options, trainer, example_inputs
        self._plateau_metric = plateau_metric
        self._total_steps = 0
        self._steps_per_epoch: int | None = None
        self.optimizer: Any = None
        self.scheduler: Any = None
        trainer.create_optimizer, trainer.create_scheduler = self._create_optimizer, self._create_scheduler
        self._trainers_load_optimizer = trainer._load_optimizer_and_scheduler
        trainer._load_optimizer_and_scheduler = self._load_optimizer  # no callback is told which checkpoint resumes
        trainer.add_callback(self)

    def _create_optimizer(self, model: Any = None) -> Any:
        trainer = self._trainer
        model = trainer.model if model is None else model
        loader = trainer.get_train_dataloader()
        self._total_steps, self._steps_per_epoch = _lengths(trainer.args, loader)
        batch_size = trainer.get_total_train_batch_size(trainer.args)
        if self._example_inputs is None:
            builder = plan_on_first_batch(self._options, model, loader, lambda batch: _run(model, batch), batch_size)
        else:
            builder = Builder(self._options, model, self._example_inputs, batch_size)
        self.optimizer, self.scheduler = builder.build(model, self._total_steps, self._steps_per_epoch)
        zero.check_fits_zero(trainer, self.optimizer, self.scheduler)
        trainer.optimizer = self.optimizer
        return self.optimizer

    def _create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.optimizer is None:
            raise ConfigError("The trainer has made an optimizer of its own, as from DeepSpeed's config. Remove that.")
        if num_training_steps != self._total_steps:
            raise ConfigError(
                f"{type(self._trainer).__name__} will make {num_training_steps} updates, where its loader and "
                f"arguments give {self._total_steps}. Set max_steps={num_training_steps} in its arguments."
            )
        self._trainer.lr_scheduler = self.scheduler
        return self.scheduler

    def _load_optimizer(self, checkpoint: str | None) -> None:
        state, per_epoch = self._trainer.state, self._steps_per_epoch
        if state.global_step and per_epoch and abs(state.epoch * per_epoch - state.global_step) >= 1:
            before = round(state.global_step / state.epoch)
            raise ConfigError(
                f"An epoch now has {per_epoch} updates, and the checkpoint's had {before}, so the trainer would go on "
                "from the wrong place. Keep the data, and the product of batch size, accumulation and devices, as "
                "they were."
            )
        self._trainers_load_optimizer(checkpoint)
        if checkpoint and (path := Path(checkpoint, f"{TRAINED_WEIGHTS}.pt")).is_file():
            put_back_weights(self._trainer.model, torch.load(path, weights_only=True))

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.optimizer.follow_ddp(self._trainer.model_wrapped)  # the trainer wraps its model after making the optimizer

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        if not isinstance(self.scheduler, PlateauScheduler) or not self._trainer.is_in_train or not state.global_step:
            return
        name = self._plateau_metric
        if name in metrics:
            self.scheduler.step(metric=metrics[name])
        elif self.scheduler.last_metric is None and not isinstance(self._trainer.eval_dataset, dict):
            raise ConfigError(
                f"schedule=plateau watches {name}, which the trainer doesn't log. {suggest(name, metrics)}"
            )


def _refuse_second_optimizer(trainer: Any) -> None:
    if "create_optimizer" in vars(trainer):
        raise ConfigError("This trainer is configured already. Call either configure_trainer or run.fit, and once.")
    if trainer.optimizer and trainer.state.global_step:
        raise ConfigError("This trainer has already trained with an optimizer of its own. Remove that trainer.train().")
    if trainer.optimizer or trainer.lr_scheduler or trainer.optimizer_cls_and_kwargs:
        raise ConfigError(given_twice("The trainer's argument optimizers, or optimizer_cls_and_kwargs,", "optimizer"))
    for method in ("create_optimizer", "create_scheduler"):
        if getattr(type(trainer), method) is not getattr(Trainer, method):
            raise ConfigError(given_twice(f"{type(trainer).__name__}.{method}", "optimizer and schedule"))


def _refuse_settings_given_twice(options: Options, arguments: Any) -> None:
    """One that agrees with the config does no harm."""
    replaced = dict(_OUR_KEYS)
    if options.clip.option != "none" and arguments.max_grad_norm:
        replaced["max_grad_norm"] = "clip"
    beta1, beta2, *_ = getattr(options.optimizer, "betas", None) or (None, None)
    ours = {
        "learning_rate": options.optimizer.lr,
        "weight_decay": options.optimizer.weight_decay,
        "adam_beta1": beta1,
        "adam_beta2": beta2,
        "adam_epsilon": getattr(options.optimizer, "eps", None),
        "max_grad_norm": options.clip.max_norm if options.clip.option == "global_norm" else None,
    }
    given = {name: getattr(arguments, name) for name in replaced if _was_given(arguments, name)}
    if twice := {name: value for name, value in given.items() if value != ours.get(name)}:
        theirs = ", ".join(f"{name}={getattr(value, 'value', value)!r}" for name, value in twice.items())
        our_keys = ", ".join(dict.fromkeys(replaced[name] for name in twice))
        raise ConfigError(given_twice(f"{type(arguments).__name__}({theirs})", our_keys))


def _was_given(arguments: Any, name: str) -> bool:
    """Whether a field differs from its defaults. TRL's classes have their own, and copy the fields of their base's."""
    fields = [vars(kind).get("__dataclass_fields__", {}).get(name) for kind in type(arguments).__mro__]
    defaults = [field.default for field in fields if field is not None]
    value = getattr(arguments, name, None)
    if isinstance(value, float) and name in _RATES:  # a typed 5e-5 equals the default, but is another object
        return not any(value is default for default in defaults)
    return bool(value) and value not in defaults


def _lengths(arguments: Any, loader: Any) -> tuple[int, int | None]:
    """The updates in the run and in an epoch, as the trainer counts them."""
    try:
        steps_per_epoch = max(1, math.ceil(len(loader) / arguments.gradient_accumulation_steps))
    except TypeError:  # a stream, for which the trainer demands `max_steps`
        return arguments.max_steps, None
    if arguments.max_steps > 0:
        return arguments.max_steps, steps_per_epoch
    return math.ceil(arguments.num_train_epochs * steps_per_epoch), steps_per_epoch


def _run(model: Any, batch: Mapping[str, Any]) -> Any:
    device = next(model.parameters()).device
    return model(**tree_map_only(Tensor, lambda tensor: tensor.to(device), dict(batch)))
