"""The options of the config groups `model` and `data`, and reading a job's config. Importing this loads no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig, OmegaConf

from hydra_optim.config.node import Node, plain
from hydra_optim.config.option import TargetOption, keys_of, options_in, parse
from hydra_optim.config.reader import GROUPS
from hydra_optim.errors import ConfigError, suggest
from hydra_optim.train.keys import Explain, FolderKeys, OwnData, SplitKeys, TimmKeys, Train

if TYPE_CHECKING:
    from torch import nn

    from hydra_optim.train.data import Dataset, ModelInput

model = options_in("model", "hydra_optim.train.models")
data = options_in("data", "hydra_optim.train.data")

_SECTIONS = (*GROUPS, "model", "data", "train", "explain")
_DIGIT_SIZE = 32  # the side that the 8 x 8 digits are resized to, unless the model or `data.image_size` fixes one


@model("timm_model")
class TimmModel(TimmKeys):
    """A model from timm."""

    def build(self, num_classes: int, image_size: int | None = None, weights: bool = True) -> "nn.Module":
        from hydra_optim.train.models import create_timm_model

        pretrained = weights and self.pretrained and not self.checkpoint
        return create_timm_model(replace(self, pretrained=pretrained), num_classes, image_size)


class ModelTarget(TargetOption, group="model"):
    """A user's own model."""

    @property
    def checkpoint(self) -> str | None:
        file = self.node.keys.get("checkpoint")
        return str(file) if file else None

    def build(self, num_classes: int, image_size: int | None = None, weights: bool = True) -> "nn.Module":
        from torch import nn

        node = self.node.without("checkpoint")
        if "num_classes" in node.parameters:
            node.config.setdefault("num_classes", num_classes)
        built = node.instantiate(partial=False)
        if not isinstance(built, nn.Module):
            raise ConfigError(f"model._target_={self.option} gave a {type(built).__name__}, not a module.")
        return built


@data("digits")
class Digits(SplitKeys):
    """The 1,797 handwritten digits of the UCI set (E. Alpaydin and C. Kaynak) that scikit-learn ships."""

    def build(self, decode: bool = True, strict: bool = True) -> "Dataset":
        from hydra_optim.train.data import load_digits

        return load_digits(self)

    def input_of(self, model: "nn.Module") -> "ModelInput":
        from hydra_optim.train.models import input_of

        only_resized = {"interpolation": "bilinear", "crop_pct": 1.0}
        return input_of(model, self.image_size, unless_fixed=_DIGIT_SIZE, **only_resized)


@data("folder")
class Folder(FolderKeys):
    """Images in one folder a class, under `train/` and `val/`, or directly under the root."""

    def build(self, decode: bool = True, strict: bool = True) -> "Dataset":
        from hydra_optim.distributed import join_ranks
        from hydra_optim.train.data import load_folder

        return join_ranks().on_first(load_folder, self, decode, strict)  # one rank searches the disk for all

    def input_of(self, model: "nn.Module") -> "ModelInput":
        from hydra_optim.train.models import input_of

        return input_of(model, self.image_size)


class DataTarget(TargetOption, group="data"):
    """A user's own function, which gives a dict of datasets."""

    def __init__(self, node: Node):
        super().__init__(node)
        self._keys = parse(OwnData, {name: value for name, value in node.keys.items() if name in keys_of(OwnData)})
        self.image_size = self._keys.image_size

    def build(self, decode: bool = True, strict: bool = True) -> "Dataset":
        from hydra_optim.train.data import load_own

        trainer_only_keys = keys_of(OwnData).keys() - self.node.parameters.keys()
        splits = self.node.without(*trainer_only_keys).instantiate(partial=False)
        return load_own(splits, self._keys, f"data._target_={self.option}", decode)

    def input_of(self, model: "nn.Module") -> "ModelInput":
        from hydra_optim.train.models import input_of

        return input_of(model, self.image_size)


@dataclass
class TrainerOptions:
    """The trainer's part of a config, checked as far as it can be without the model and the data."""

    model: TimmModel | ModelTarget
    data: Digits | Folder | DataTarget
    train: Train
    explain: Explain

    @classmethod
    def read(cls, cfg: Mapping[Any, Any]) -> "TrainerOptions":
        """`cfg` is a job's config, or the one that a checkpoint stores."""
        config = plain(cfg)
        if isinstance(cfg, DictConfig):
            _refuse_unused_keys(cfg)
        return cls(
            model=Node.read("model", config.get("model")).option(),
            data=Node.read("data", config.get("data")).option(),
            train=parse(Train, config["train"]),
            explain=parse(Explain, config.get("explain", {})),
        )

    def load_data(self, *, decode: bool = True, strict: bool = True) -> "Dataset":
        """Without `decode`, no image is read. Without `strict`, a doubtful layout of folders is accepted."""
        from hydra_optim.random_state import seed_all

        seed_all(self.train.seed)  # a user's function may split at random, and must do so alike when it is evaluated
        return self.data.build(decode, strict)

    def make_model(self, classes: list[str], *, weights: bool) -> "nn.Module":
        """Without `weights`, nothing is downloaded or read: they aren't needed, or come from elsewhere."""
        from hydra_optim.train.weights import load_weights

        built = self.model.build(len(classes), self.data.image_size, weights)
        if weights and self.model.checkpoint:
            load_weights(built, self.model.checkpoint, classes)
        return built


def _refuse_unused_keys(cfg: DictConfig) -> None:
    written = OmegaConf.to_yaml(cfg)
    for name, value in cfg.items_ex(resolve=False):
        is_referred_to = f"${{{name!s}" in written
        if name not in _SECTIONS and not is_referred_to:
            raise ConfigError(f"{name!s}={value} is not a key here. {suggest(str(name), _SECTIONS)}")
    for group in ("model", "data"):
        target = str(cfg[group]["_target_"])
        has_our_keys = OmegaConf.get_type(cfg[group]) is not dict
        if has_our_keys and not target.startswith("hydra_optim."):
            raise ConfigError(f"{group}._target_={target} is your own {group}. Add {group}=custom.")
