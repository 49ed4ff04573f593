"""From another project's config to a config of ours."""

import logging
import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, open_dict

from hydra_optim.config import checks
from hydra_optim.errors import ConfigError, ConfigWarning, suggest
from hydra_optim.migration.document import apply_overrides, read_document
from hydra_optim.migration.formats import FORMATS, Format, choose_format
from hydra_optim.migration.recipe import Launch, Recipe
from hydra_optim.migration.section import Section
from hydra_optim.registration import compose
from hydra_optim.schedules.clock import Clock
from hydra_optim.schedules.timeline import Timeline

_STAND_IN_EPOCH = 100_000  # updates, to try out a schedule whose file doesn't say how long an epoch is


def import_config(
    path: Any,
    format: str | None = None,
    *,
    batch_size: int | None = None,
    machines: int | None = None,
    overrides: Sequence[str] = (),
    assume_defaults: bool = False,
    trust_code: bool = False,
) -> DictConfig:
    """Read another project's config, with its bases.

    A key that we can't express raises `ConfigError`. So does a missing key, unless the config is plainly the project's
    own. The run's length, the assumed defaults and any notes are logged as warnings of the logger `hydra_optim`.

    Args:
        path: A file's path; or a dict, a `TrainingArguments`, mmengine's `Config` or an `argparse.Namespace`.
        format: `transformers`, `mmengine`, `timm`, `detectron2`, `grit`, `detic`, `swin`, `slowfast`, `paddlevideo`
            or `dfdc`. None tells it from the keys.
        batch_size: The samples in one update of the old run, over all devices. It is needed where the project scales
            its learning rates by it.
        machines: SlowFast's `NUM_SHARDS`, if the old run's command line set it.
        overrides: Values from a fork's code or from the old command line, in the file's own keys, such as
            `["SOLVER.BASE_LR=0.1"]`. `~KEY` drops a key.
        assume_defaults: Fill missing keys from the format's own project, though the file looks like a fork's.
        trust_code: Let mmengine run a `.py` config, or unpickle a `training_args.bin`.

    Returns:
        A config, as `compose` gives.

    >>> old = {"MODEL": {"TYPE": "swin"}, "TRAIN": {"BASE_LR": 1.25e-4, "EPOCHS": 90}}
    >>> cfg = import_config(old, batch_size=4096, overrides=["TRAIN.WARMUP_EPOCHS=5"])
    >>> cfg.optimizer.lr, cfg.schedule.warmup, cfg.clip.max_norm
    (0.001, '5ep', 5.0)
    """
    recipe = read_recipe(
        path,
        format,
        batch_size=batch_size,
        machines=machines,
        overrides=overrides,
        assume_defaults=assume_defaults,
        trust_code=trust_code,
    )
    choices = recipe.choices()
    cfg = compose([f"{group}={choice.option}" for group, choice in choices.items()])
    with open_dict(cfg):  # for the names of rules, and timm's arguments
        cfg.merge_with({group: choice.keys for group, choice in choices.items()})
    assumed = [f"Assumed: {recipe.describe_assumed()}"] if recipe.assumed else []
    for line in (f"Read as {recipe.format}. {recipe.describe_run()}", *assumed, *recipe.notes):
        logging.getLogger("hydra_optim").warning("%s: %s", _name_of(path), line)
    return cfg


def read_recipe(
    source: Any,
    format: str | None = None,
    *,
    batch_size: int | None = None,
    machines: int | None = None,
    overrides: Sequence[str] = (),
    assume_defaults: bool = False,
    trust_code: bool = False,
) -> Recipe:
    """The config as a checked recipe. The arguments are those of `import_config`."""
    if isinstance(overrides, str):
        raise ConfigError(f"overrides must be a list, such as {overrides.split()}.")
    count = checks.optional(checks.whole(1))
    launch = Launch(
        checks.checked("batch_size", batch_size, count),
        checks.checked("machines", machines, count),
        folder=Path(source).parent if isinstance(source, str | os.PathLike) else None,
        overridden=tuple(str(override).partition("=")[0].strip() for override in overrides),
    )
    assume_defaults = checks.checked("assume_defaults", assume_defaults, checks.flag)
    document = read_document(source, trust_code=checks.checked("trust_code", trust_code, checks.flag))
    try:
        document, added_keys = apply_overrides(document, overrides)
        file = Section(document)
        format = choose_format(file, format)
        recipe = FORMATS[format].read(file, launch)
        _refuse_unused(added_keys, file)
        file.refuse_suspicious(FORMATS[format].own_keys())
        recipe.format, recipe.assumed = format, file.assumed
        if recipe.assumed and not assume_defaults:
            _refuse_doubtful_defaults(FORMATS[format], file, recipe)
    except ConfigError as error:
        raise ConfigError(f"{_name_of(source)}: {error}") from None
    try:
        _try_out(recipe)
    except ConfigError as error:
        raise ConfigError(f"{_name_of(source)} gives a config that can't be built: {error}") from None

    if launch.batch_size not in (None, recipe.batch_size):
        recipe.notes.append(
            f"The file's batch is {recipe.batch_size}, and the project doesn't scale it to {launch.batch_size}. To "
            "scale the learning rates, set optimizer.batch_scaling."
        )
    if launch.machines is not None and format != "slowfast":
        recipe.notes.append(f"machines={launch.machines} has no effect: only SlowFast scales by it.")
    return recipe


def _name_of(source: Any) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else type(source).__name__


def _refuse_unused(added_keys: list[str], file: Section) -> None:
    """Refuse an override of a key that is neither in the file nor read, as a typing mistake leaves."""
    for key in added_keys:
        if key not in file.consulted:
            hint = suggest(key, [*file.assumed] or sorted(file.consulted))
            raise ConfigError(f"The override of {key} has no effect on the optimizer: leave it out. {hint}")


def _refuse_doubtful_defaults(format: Format, file: Section, recipe: Recipe) -> None:
    if doubts := format.doubts(file, format.project_ids):
        raise ConfigError(
            f"It leaves out keys that affect the optimizer, and the code that read it may have other defaults than "
            f"the format {recipe.format}: {'; '.join(doubts)}. Look them up in that code, give those that differ as "
            "overrides (--set KEY=VALUE), and run this again, since more keys may then matter. Once the list is right, "
            "give assume_defaults (--assume-defaults): " + recipe.describe_assumed()
        )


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
            raise ConfigError(f"{error} (This counts {_STAND_IN_EPOCH:,} updates an epoch.)") from None
        raise
