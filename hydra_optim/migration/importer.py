"""From another project's config file to a config of ours."""

import logging
import math
import os
import warnings
from pathlib import Path

from omegaconf import DictConfig, open_dict

from hydra_optim.config import checks
from hydra_optim.errors import ConfigError, ConfigWarning
from hydra_optim.migration.document import Section, load
from hydra_optim.migration.formats import FORMATS, choose_format
from hydra_optim.migration.recipe import Launch, Recipe
from hydra_optim.registration import compose
from hydra_optim.schedules.clock import Clock
from hydra_optim.schedules.timeline import Timeline

_STAND_IN_EPOCH = 1000  # updates, to try out a schedule whose file doesn't say how long an epoch is


def import_config(
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    batch_size: int | None = None,
    machines: int | None = None,
) -> DictConfig:
    """Read another project's config file, with its bases and that project's defaults.

    A key that we can't express raises `ConfigError`. Each difference from the old run that remains is logged as a
    warning of the logger `hydra_optim`.

    Args:
        path: The YAML or JSON file.
        format: `swin`, `grit`, `detic`, `dfdc`, `paddlevideo`, `slowfast` or `timm`. None tells it from the keys.
        batch_size: The samples in one update of the old run, over all devices. Swin's files need it, and so do
            timm's without `lr`.
        machines: SlowFast's `NUM_SHARDS`, if the old run's command line set it.

    Returns:
        A config, as `compose` gives.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "swin_base.yaml")
    ...     _ = path.write_text("TRAIN: {BASE_LR: 1.25e-4, EPOCHS: 90, WARMUP_EPOCHS: 5}")
    ...     cfg = import_config(path, "swin", batch_size=4096)
    >>> cfg.optimizer.lr, cfg.schedule.warmup, cfg.clip.max_norm
    (0.001, '5ep', 5.0)
    """
    recipe = read_recipe(Path(path), format, batch_size, machines)
    choices = recipe.choices()
    cfg = compose([f"{group}={choice.option}" for group, choice in choices.items()])
    with open_dict(cfg):  # for the names of rules, and timm's arguments
        cfg.merge_with({group: choice.keys for group, choice in choices.items()})
    for note in recipe.notes:
        logging.getLogger("hydra_optim").warning("%s: %s", Path(path).name, note)
    return cfg


def read_recipe(path: Path, format: str | None, batch_size: int | None, machines: int | None) -> Recipe:
    """The file as a checked recipe. The arguments are those of `import_config`."""
    count = checks.optional(checks.whole(1))
    launch = Launch(checks.checked("batch_size", batch_size, count), checks.checked("machines", machines, count))
    file = Section(load(path))
    try:
        format = choose_format(file, format)
        recipe = FORMATS[format].read(file, launch)
        file.refuse_suspicious()
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    try:
        _try_out(recipe)
    except ConfigError as error:
        raise ConfigError(f"{path} gives a config that can't be built: {error}") from None

    recipe.format = format
    if launch.batch_size not in (None, recipe.batch_size):
        recipe.notes.append(
            f"The file's batch is {recipe.batch_size}, and the project doesn't scale it to {launch.batch_size}. To "
            "scale the learning rates, set optimizer.batch_scaling."
        )
    if launch.machines is not None and format != "slowfast":
        recipe.notes.append(f"machines={launch.machines} has no effect: only SlowFast scales by it.")
    return recipe


def _try_out(recipe: Recipe) -> None:
    """Raise now what `build` would raise for any model."""
    settings = recipe.settings()
    if recipe.optimizer.option == "timm":
        settings["optimizer"].constructor()  # raises for an optimizer that we can't take from timm
    if recipe.epochs is None:
        clock = Clock(recipe.updates)
    else:
        steps_per_epoch = recipe.updates // recipe.epochs if recipe.updates else _STAND_IN_EPOCH
        clock = Clock(math.ceil(recipe.epochs * steps_per_epoch), int(steps_per_epoch))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConfigWarning)  # `build` gives them, with the real lengths
            Timeline(settings["schedule"], clock, settings["optimizer"].lr)
    except ConfigError as error:
        if recipe.updates is None and "update" in str(error):
            raise ConfigError(f"{error} (This counts {_STAND_IN_EPOCH} updates an epoch.)") from None
        raise
