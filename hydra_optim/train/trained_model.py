"""A trained model, from its checkpoint: scoring it, and exporting it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

import hydra_optim
from hydra_optim import checkpoint_files, files
from hydra_optim.config import identity
from hydra_optim.errors import ConfigError, some
from hydra_optim.train import images, seeds
from hydra_optim.train.batches import Epoch, stream
from hydra_optim.train.data import Dataset, folder_reader
from hydra_optim.train.devices import choose_device
from hydra_optim.train.keys import FolderKeys
from hydra_optim.train.models import Scores, score
from hydra_optim.train.options import ModelTarget, TrainerOptions
from hydra_optim.upgrades.trainer import upgrade_checkpoint

WEIGHTS = "model.safetensors"


@dataclass
class TrainedModel:
    options: TrainerOptions
    model: nn.Module
    classes: list[str]
    averaged: bool  # whether the weights are the average, which the run ranked
    data_fingerprint: str
    gives_tensors: bool  # the run's data did its own preprocessing, which we don't know
    model_config: dict[str, Any]  # as it is stored, without text from the environment

    @classmethod
    def load(cls, path: Path) -> "TrainedModel":
        """`path` is a checkpoint, or a run's folder for its best.pt."""
        path = path / checkpoint_files.BEST if path.is_dir() else path
        checkpoint = checkpoint_files.read(path)
        if not checkpoint_files.is_ours(checkpoint) or "classes" not in checkpoint:
            raise ConfigError(f"{path} is no checkpoint of hydra-optim-train.")
        checkpoint = upgrade_checkpoint(checkpoint)
        options, classes = TrainerOptions.read(identity.with_environment(checkpoint)), checkpoint["classes"]
        averaged = "averaged_model" in checkpoint
        if left_out := checkpoint_files.frozen_left_out(checkpoint):
            model = _starting_model(options, classes, f"{path} {checkpoint_files.lack_in_words(left_out)}")
            hydra_optim.load_trained_weights(model, path)
        else:
            model = options.make_model(classes, weights=False)
            model.load_state_dict(checkpoint["averaged_model" if averaged else "model"])
        return cls(
            options,
            model.eval(),
            classes,
            averaged,
            data_fingerprint=checkpoint["data"],
            gives_tensors=checkpoint["gives_tensors"],
            model_config=checkpoint["config"]["model"],
        )

    def score(self, data: Dataset, device: torch.device) -> Scores:
        """On the test split, in this process alone."""
        train = self.options.train
        read = data.reader(self.options.data.input_of(self.model), False)
        with stream(Epoch(data.test, read, train), 0, data.workers, device) as batches:
            return score(self.model.to(device), batches, train.precision, device, over_ranks=False)

    def own_test_split(self) -> Dataset:
        data = self.options.load_data(strict=False)  # the fingerprint shows that it is read as the run read it
        if data.fingerprint() != self.data_fingerprint:
            raise ConfigError("The run's data has changed since it trained. Name a folder of images to evaluate on.")
        if not data.test:
            raise ConfigError("The run's data has no test split. Name a folder of images to evaluate on.")
        return data

    def folder_as_test_split(self, folder: Path) -> Dataset:
        """`folder` has one folder a class. Labels are the run's, so it may lack some of the classes."""
        if self.gives_tensors:
            raise ConfigError(
                "The run's data gave tensors, so only your code knows how to prepare an image for this model. Export "
                "it with --export, and score it there."
            )
        listing = images.list_classes(folder)
        if unknown := sorted(listing.keys() - set(self.classes)):
            raise ConfigError(f"{folder} has the classes {some(unknown)}, and the run knows {some(self.classes, 8)}.")
        samples = [(path, self.classes.index(name)) for name, paths in listing.items() for path in paths]
        return Dataset(self.classes, [], [], samples, folder_reader(FolderKeys()))

    def export(self, folder: Path) -> Path:
        """The weights, and a config.json in timm's layout, so that `local-dir:FOLDER` loads a timm model."""
        state = self.model.state_dict()
        weights = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in state.items()}
        with files.atomically(folder / WEIGHTS) as file:
            file.write(safetensors.torch.save(weights))
        files.write_text(folder / "config.json", json.dumps(self._describe(), indent=1) + "\n")
        return folder / WEIGHTS

    def _describe(self) -> dict[str, Any]:
        model_input = self.options.data.input_of(self.model)
        preprocessing = model_input.preprocessing()
        if self.gives_tensors:
            preprocessing = {"description": "The training data did its own preprocessing, which isn't known here."}
        description = {
            "num_classes": len(self.classes),
            "label_names": self.classes,
            "weights": "average" if self.averaged else "raw",
            "pretrained_cfg": preprocessing,
        }
        if isinstance(self.options.model, ModelTarget):
            own = {name: value for name, value in self.model_config.items() if name != "checkpoint"}
            return {"model": own, **description}

        timm_cfg: Any = self.model.pretrained_cfg
        arguments = dict(self.model_config["args"] or {})
        if timm_cfg.get("fixed_input_size"):
            arguments["img_size"] = list(model_input.size)
        preprocessing.update(
            classifier=timm_cfg.get("classifier"), fixed_input_size=bool(timm_cfg.get("fixed_input_size"))
        )
        return {"architecture": timm_cfg["architecture"], "model_args": arguments, **description}


def _starting_model(options: TrainerOptions, classes: list[str], lack: str) -> nn.Module:
    """The model as the run made it, before any training."""
    seeds.reseed(options.train.seed, "weights", device=torch.device("cpu"))
    try:
        return options.make_model(classes, weights=True)
    except ConfigError as error:
        raise ConfigError(f"{lack}, so it needs those that the run started from. {error}") from error


def evaluate_and_export(run: Path, image_folder: Path | None, export_folder: Path | None, device_name: str) -> None:
    """With a folder to export to and no images, this only exports."""
    trained = TrainedModel.load(run)
    if export_folder is not None:
        export_folder.mkdir(parents=True, exist_ok=True)
        print(f"Wrote {trained.export(export_folder)}, and config.json beside it.")
        if image_folder is None:
            return
    data = trained.own_test_split() if image_folder is None else trained.folder_as_test_split(image_folder)
    default_device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    device = choose_device(device_name, default_device)
    scores = trained.score(data, device)
    weights = "weight average" if trained.averaged else "weights"
    print(
        f"The {weights} of {run} on {len(data.test):,} images: accuracy {scores.accuracy:.4f}, loss {scores.loss:.4f}"
    )
