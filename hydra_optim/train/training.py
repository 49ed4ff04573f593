"""One job of the image trainer. It is an app on `hydra_optim.main`, as a user's would be."""

import logging
from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch
from omegaconf import DictConfig

from hydra_optim.config import identity
from hydra_optim.errors import ConfigError, some
from hydra_optim.grouping.display import as_text
from hydra_optim.train import seeds, wrapping
from hydra_optim.train.batches import updates_per_epoch
from hydra_optim.train.data import Dataset, load_data
from hydra_optim.train.finished import Finished
from hydra_optim.train.learner import Learner
from hydra_optim.train.loop import Loop
from hydra_optim.train.machine import Ranks, choose_device
from hydra_optim.train.models import check_fit, example_images, input_of, make_model
from hydra_optim.train.monitor import Monitor, logging_to, summary_writer
from hydra_optim.train.setup import Setup

if TYPE_CHECKING:
    from hydra_optim import Run

log = logging.getLogger(__name__)

# With one of these changed, the position in the run would mean something else.
_FIXED_KEYS = ("train.batch_size", "train.accumulate", "data._target_", "model")
_STARTING_WEIGHTS = ("model.pretrained", "model.checkpoint")


def train(cfg: DictConfig, run: "Run") -> None:
    setup, ranks = Setup.read(cfg), Ranks.join()
    with ExitStack() as stack:
        if ranks.first:
            stack.enter_context(logging_to(run.folder / "train.log"))
        device = _set_up_machine(setup, run, ranks)
        _refuse_changes_to_fixed_keys(run)
        data = _load_and_check_data(setup, run, ranks)
        loop = _make_loop(setup, run, data, device, ranks)
        run.keep(progress=loop.progress)
        run.attach(classes=data.classes, steps_per_epoch=loop.per_epoch)
        run.restore(epochs=setup.train.epochs, patience=setup.train.patience)
        _log_run_summary(run, loop)

        monitor = Monitor(setup.train.epochs)
        if ranks.first:
            board_folder = run.folder / "tensorboard" if setup.train.tensorboard else None
            monitor.show(stack, loop.progress.updates, loop.total, board_folder)
        run.on_log(monitor.row)
        loop.train_to_end(monitor)

        if loop.progress.skipped:
            log.warning("%d updates were skipped: their gradients weren't finite.", loop.progress.skipped)
        if not run.paused:
            if loop.progress.epochs < setup.train.epochs:
                log.info("Stopped early: val_accuracy had no new best in %d epochs.", setup.train.patience)
            run.note(**ranks.on_first(_test_and_export, setup, run, data, device))


def _set_up_machine(setup: Setup, run: "Run", ranks: Ranks) -> torch.device:
    if setup.train.tensorboard:
        summary_writer()  # fails now, and not after the data is read
    if setup.train.threads:
        torch.set_num_threads(setup.train.threads)
    elif run.shares_machine:  # sums of floats depend on the number of threads
        run.command.append(f"train.threads={torch.get_num_threads()}")
    return choose_device(setup.train.device, run.device, ranks)


def _refuse_changes_to_fixed_keys(run: "Run") -> None:
    refused = []
    for change in run.changes:
        # Starting weights are never read on resuming. Unsetting them is harmless, but new ones would be ignored.
        is_dropped = change.key in _STARTING_WEIGHTS and not change.new
        if identity.is_under(change.key, _FIXED_KEYS) and not is_dropped:
            refused.append(change)
    if refused:
        raise ConfigError(
            f"train.resume names another run's checkpoint; these differ: {some(refused)}. Set them as they were, "
            "or start a new run from its weights with model.checkpoint."
        )


def _load_and_check_data(setup: Setup, run: "Run", ranks: Ranks) -> Dataset:
    data = load_data(setup.data, setup.data_settings, ranks)
    run.check_data(data.fingerprint())
    if setup.train.test and not data.test:
        raise ConfigError(
            "train.test=true, but the data has no test split. Add a test/ folder, or set data.test_fraction."
        )
    ranks.on_first(data.verify)
    return data


def _make_loop(setup: Setup, run: "Run", data: Dataset, device: torch.device, ranks: Ranks) -> Loop:
    seeds.reseed(setup.train.seed, "weights", device=device)
    model = make_model(setup.model, setup.data_settings, data.classes, weights=not run.resuming)
    model_input = input_of(model, setup.data_settings)
    example = example_images(data, model_input).to(device)
    check_fit(model.to(device), example, len(data.classes))
    model = wrapping.synchronise_batch_norm(model, device)
    run.freeze(model, example_inputs=example, batch_size=setup.samples_per_update)
    learner = Learner(run, setup.train, model, device, ranks, updates_per_epoch(len(data.train), setup.train))
    return Loop(run, setup.train, data, model_input, device, ranks, learner)


def _log_run_summary(run: "Run", loop: Loop) -> None:
    data, optimizer = loop.data, loop.learner.optimizer
    place = loop.device if loop.ranks.size == 1 else f"{loop.ranks.size} ranks"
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


def _test_and_export(setup: Setup, run: "Run", data: Dataset, device: torch.device) -> dict[str, float]:
    """Test and export best.pt, as far as the config asks. Returns the test scores."""
    if not setup.train.test and not setup.train.export:
        return {}
    best = Finished.load(run.folder)
    if setup.train.export:
        log.info("Exported the best epoch's weights to %s.", best.export(run.folder))
    if not setup.train.test:
        return {}
    scores = best.score(data, data.test, device)
    log.info("On the test split, the best epoch has test_accuracy %.4f.", scores.accuracy)
    return scores.named("test")
