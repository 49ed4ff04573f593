"""What the trainer can show before it trains: the plan, and a range test of the learning rate."""

import itertools
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from omegaconf import DictConfig
from torch import nn

import hydra_optim
from hydra_optim import files
from hydra_optim.errors import ConfigError
from hydra_optim.train import seeds
from hydra_optim.train.batches import Batch, Epoch, stream, updates_per_epoch
from hydra_optim.train.data import load_data
from hydra_optim.train.evaluation import autocast
from hydra_optim.train.machine import Ranks, choose_device
from hydra_optim.train.models import check_fit, example_images, input_of, logits_of, make_model
from hydra_optim.train.setup import Setup

if TYPE_CHECKING:
    from hydra_optim import Run

log = logging.getLogger(__name__)

_CLASSES_WITHOUT_DATA = 1000


def explain(cfg: DictConfig, run: "Run") -> None:
    """Show the plan that training would use. This loads no weights, and reads no image."""
    setup = Setup.read(cfg)
    per_epoch = setup.explain.steps_per_epoch
    try:
        data = load_data(setup.data, setup.data_settings, Ranks(), decode=False)
        classes = data.classes
        per_epoch = per_epoch or updates_per_epoch(len(data.train), setup.train)
    except ConfigError as error:
        if per_epoch is None:
            raise ConfigError(f"{error} To explain without the data, set explain.steps_per_epoch.") from error
        log.warning("%s The head is shown with %d classes.", error, _CLASSES_WITHOUT_DATA)
        classes = [str(label) for label in range(_CLASSES_WITHOUT_DATA)]

    model = _weightless_model(setup, classes)
    model_input = input_of(model, setup.data_settings)
    device = next(model.parameters(), torch.empty(0)).device
    run.explain(parameters=setup.explain.tensors, as_json=setup.explain.format == "json", plot=setup.explain.plot)
    run.build(
        model,
        total_steps=per_epoch * setup.train.epochs,
        steps_per_epoch=per_epoch,
        example_inputs=torch.zeros(2, model_input.channels, *model_input.size, device=device),
        batch_size=setup.samples_per_update,
    )


def _weightless_model(setup: Setup, classes: list[str]) -> nn.Module:
    try:
        with torch.device("meta"):
            return make_model(setup.model, setup.data_settings, classes, weights=False)
    except ConfigError:  # some constructors read a tensor's values; a real mistake is raised again here
        return make_model(setup.model, setup.data_settings, classes, weights=False)


def find_lr(cfg: DictConfig, run: "Run") -> None:
    """A range test on the job's own model, data and precision. Then the plan that it tested is printed."""
    setup, ranks = Setup.read(cfg), Ranks()
    train = setup.train
    device = choose_device(train.device, run.device, ranks)
    if train.threads:
        torch.set_num_threads(train.threads)
    data = load_data(setup.data, setup.data_settings, ranks)
    seeds.reseed(train.seed, "weights", device=device)
    model = make_model(setup.model, setup.data_settings, data.classes)
    model_input = input_of(model, setup.data_settings)
    example = example_images(data, model_input).to(device)
    check_fit(model.to(device), example, len(data.classes))

    def batches() -> Iterator[Batch]:
        for epoch in itertools.count():
            samples = Epoch(data.train, data.reader(model_input, True), train, ranks, epoch)
            with stream(samples, 0, 0, device) as loaded:
                yield from loaded

    def loss_of(batch: Batch) -> torch.Tensor:
        with autocast(train.precision, device):
            logits = logits_of(model(batch.images))
        return (batch.losses(logits.float(), train.label_smoothing) * batch.weights).sum() / batch.weights.sum()

    scaler = torch.amp.GradScaler(device.type) if train.precision == "fp16" else None
    plan_arguments: dict[str, Any] = {"example_inputs": example, "batch_size": setup.samples_per_update}
    found = hydra_optim.find_lr(
        cfg, model.train(), loss_of, batches(), accumulate=train.accumulate, scaler=scaler, **plan_arguments
    )
    files.write_json(run.folder / "find_lr.json", {"version": files.VERSION, **found.to_dict()})
    found.plot(run.folder / "find_lr.png")
    print(f"{found}\nWrote find_lr.json and find_lr.png in {run.folder}\n")
    per_epoch = updates_per_epoch(len(data.train), train)
    run.explain(plot=False)
    run.build(model, total_steps=per_epoch * train.epochs, steps_per_epoch=per_epoch, **plan_arguments)
