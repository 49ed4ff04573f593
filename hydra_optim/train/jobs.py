"""What a job of the trainer does: train, explain its plan, or find a learning rate."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from omegaconf import DictConfig
from torch import Tensor, nn

import hydra_optim
from hydra_optim import environment, files
from hydra_optim.config import identity
from hydra_optim.distributed import join_ranks
from hydra_optim.errors import ConfigError, some
from hydra_optim.grouping.display import as_text
from hydra_optim.train import devices, seeds
from hydra_optim.train.batches import Epoch, ImageBatch, stream
from hydra_optim.train.data import Dataset, ModelInput
from hydra_optim.train.keys import Train
from hydra_optim.train.learner import Learner
from hydra_optim.train.loop import Loop
from hydra_optim.train.models import autocast, check_fit, logits_of
from hydra_optim.train.monitor import Monitor, logging_to, summary_writer
from hydra_optim.train.options import TrainerOptions
from hydra_optim.train.trained_model import TrainedModel

if TYPE_CHECKING:
    from hydra_optim import Run

log = logging.getLogger(__name__)

# With one of these changed, the position in the run would mean something else.
_FIXED_KEYS = ("train.batch_size", "train.accumulate", "data._target_", "model")
_STARTING_WEIGHTS = ("model.pretrained", "model.checkpoint")

_CLASSES_WITHOUT_DATA = 1000


def train(cfg: DictConfig, run: "Run") -> None:
    options, ranks = TrainerOptions.read(cfg), join_ranks()
    keys = options.train
    devices.start_process_group()
    with ExitStack() as stack:
        if ranks.first:
            stack.enter_context(logging_to(run.folder / "train.log"))
        if keys.tensorboard:
            summary_writer()  # fails now, and not after the data is read
        device = _take_device(keys, run)
        _refuse_changes_to_fixed_keys(run)
        data = _load_and_check_data(options, run)
        loop = _make_loop(options, run, data, device)
        run.keep(progress=loop.progress)
        run.attach(classes=data.classes, steps_per_epoch=loop.per_epoch, gives_tensors=data.gives_tensors)
        run.restore(epochs=keys.epochs, patience=keys.patience)
        _log_run_summary(run, loop)

        monitor = Monitor(keys.epochs)
        if ranks.first:
            board_folder = run.folder / "tensorboard" if keys.tensorboard else None
            monitor.show(stack, loop.progress.updates, loop.total, board_folder)
        run.on_log(monitor.row)
        loop.train_to_end(monitor)

        if loop.progress.skipped:
            log.warning("%d updates were skipped: their gradients weren't finite.", loop.progress.skipped)
        if run.paused:  # halving is about to judge the average, and only now do we know when
            loop.learner.optimizer.check_average(loop.progress.updates)
        else:
            if loop.progress.epochs < keys.epochs:
                log.info("Stopped early: val_accuracy had no new best in %d epochs.", keys.patience)
            run.note(**ranks.on_first(_test_and_export, keys, run, data, device))


def _take_device(keys: Train, run: "Run") -> torch.device:
    if keys.threads:
        torch.set_num_threads(keys.threads)
    elif run.shares_machine:  # sums of floats depend on the number of threads
        run.command.append(f"train.threads={torch.get_num_threads()}")
    return devices.choose_device(keys.device, run.device)


def _refuse_changes_to_fixed_keys(run: "Run") -> None:
    refused = []
    for change in run.changes:
        # Starting weights aren't read on resuming. Unsetting them is harmless, but new ones would be ignored.
        # Where the frozen ones are read, their digests decide, so the file may have moved.
        is_harmless = change.key in _STARTING_WEIGHTS and (run.needs_starting_weights or not change.new)
        if identity.is_under(change.key, _FIXED_KEYS) and not is_harmless:
            refused.append(change)
    if refused:
        raise ConfigError(
            f"train.resume names another run's checkpoint; these differ: {some(refused)}. Set them as they were, "
            "or start a new run from its weights with model.checkpoint."
        )


def _load_and_check_data(options: TrainerOptions, run: "Run") -> Dataset:
    data = options.load_data()
    run.check_data(data.fingerprint())
    if options.train.test and not data.test:
        raise ConfigError(
            "train.test=true, but the data has no test split. Add a test/ folder of the training classes, or "
            "set data.test_fraction."
        )
    join_ranks().on_first(data.verify)
    return data


def _model_on_device(
    options: TrainerOptions, data: Dataset, device: torch.device, *, weights: bool
) -> tuple[nn.Module, ModelInput, Tensor]:
    """A model that fits the data, the input that it takes, and an example of that."""
    seeds.reseed(options.train.seed, "weights", device=device)
    model = options.make_model(data.classes, weights=weights).to(device)
    model_input = options.data.input_of(model)
    example = data.example(model_input).to(device)
    check_fit(model, example, len(data.classes))
    return model, model_input, example


def _make_loop(options: TrainerOptions, run: "Run", data: Dataset, device: torch.device) -> Loop:
    keys = options.train
    weights = run.needs_starting_weights or not keys.save_frozen
    model, model_input, example = _model_on_device(options, data, device, weights=weights)
    model = devices.synchronise_batch_norm(model, device)
    run.freeze(model, example_inputs=example, batch_size=keys.samples_per_update)
    per_epoch = keys.updates_per_epoch(len(data.train))
    learner = Learner(run, keys, model, device, per_epoch)
    fewest_epochs = keys.epochs if keys.patience is None else min(keys.epochs, keys.patience + 1)
    learner.optimizer.check_average(fewest_epochs * per_epoch)
    return Loop(run, keys, data, model_input, device, learner)


def _log_run_summary(run: "Run", loop: Loop) -> None:
    data, optimizer = loop.data, loop.learner.optimizer
    place = loop.device if environment.world_size() == 1 else f"{environment.world_size()} ranks"
    log.info(
        f"{len(data.train):,} training and {len(data.val):,} validation samples of {len(data.classes)} classes "
        f"({some(data.classes, 3)}); {loop.total:,} updates on {place}, in {run.folder}"
    )
    if run.plan is not None:
        log.info(as_text(run.plan.to_dict(), most=8))
    log.info("%r", optimizer)
    run.note(skipped_updates=loop.progress.skipped)
    if optimizer.keeps_average:
        run.note(ranked_weights="average")
        log.info("val_accuracy is the weight average's, and is what is ranked. raw_val_accuracy is the raw weights'.")


def _test_and_export(keys: Train, run: "Run", data: Dataset, device: torch.device) -> dict[str, float]:
    """Test and export best.pt, as far as the config asks. Returns the test scores."""
    if not keys.test and not keys.export:
        return {}
    best = TrainedModel.load(run.folder)
    if keys.export:
        log.info("Exported the best epoch's weights to %s.", best.export(run.folder))
    if not keys.test:
        return {}
    scores = best.score(data, device)
    log.info("On the test split, the best epoch has test_accuracy %.4f.", scores.accuracy)
    return scores.named("test")


def explain(cfg: DictConfig, run: "Run") -> None:
    """Show the plan that training would use. This loads no weights, and reads no image."""
    options = TrainerOptions.read(cfg)
    per_epoch = options.explain.steps_per_epoch
    try:
        data = options.load_data(decode=False)
        classes = data.classes
        per_epoch = per_epoch or options.train.updates_per_epoch(len(data.train))
    except ConfigError as error:
        if per_epoch is None:
            raise ConfigError(f"{error} To explain without the data, set explain.steps_per_epoch.") from error
        log.warning("%s The head is shown with %d classes.", error, _CLASSES_WITHOUT_DATA)
        classes = [str(label) for label in range(_CLASSES_WITHOUT_DATA)]

    model = _weightless_model(options, classes)
    model_input = options.data.input_of(model)
    device = next(model.parameters(), torch.empty(0)).device
    run.explain(parameters=options.explain.tensors, as_json=options.explain.format == "json", plot=options.explain.plot)
    run.build(
        model,
        total_steps=per_epoch * options.train.epochs,
        steps_per_epoch=per_epoch,
        example_inputs=torch.zeros(2, model_input.channels, *model_input.size, device=device),
        batch_size=options.train.samples_per_update,
    )


def _weightless_model(options: TrainerOptions, classes: list[str]) -> nn.Module:
    try:
        with torch.device("meta"):
            return options.make_model(classes, weights=False)
    except ConfigError:  # some constructors read a tensor's values; a real mistake is raised again here
        return options.make_model(classes, weights=False)


def find_lr(cfg: DictConfig, run: "Run") -> None:
    """A range test on the job's own model, data and precision. Then the plan that it tested is printed."""
    options = TrainerOptions.read(cfg)
    keys = options.train
    device = _take_device(keys, run)
    data = options.load_data()
    model, model_input, example = _model_on_device(options, data, device, weights=True)

    def batches() -> Iterator[ImageBatch]:
        for epoch in itertools.count():
            samples = Epoch(data.train, data.reader(model_input, True), keys, epoch)
            with stream(samples, 0, 0, device) as loaded:
                yield from loaded

    def loss_of(batch: ImageBatch) -> Tensor:
        with autocast(keys.precision, device):
            logits = logits_of(model(batch.images))
        return (batch.losses(logits.float(), keys.label_smoothing) * batch.weights).sum() / batch.weights.sum()

    scaler = torch.amp.GradScaler(device.type) if keys.precision == "fp16" else None
    plan_arguments: dict[str, Any] = {"example_inputs": example, "batch_size": keys.samples_per_update}
    found = hydra_optim.find_lr(
        cfg, model.train(), loss_of, batches(), accumulate=keys.accumulate, scaler=scaler, **plan_arguments
    )
    files.write_json(run.folder / "find_lr.json", {"version": files.VERSION, **found.to_dict()})
    found.plot(run.folder / "find_lr.png")
    print(f"{found}\nWrote find_lr.json and find_lr.png in {run.folder}\n")
    per_epoch = keys.updates_per_epoch(len(data.train))
    run.explain(plot=False)
    run.build(model, total_steps=per_epoch * keys.epochs, steps_per_epoch=per_epoch, **plan_arguments)
