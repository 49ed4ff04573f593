"""From another project's config to a config of ours."""

import contextlib
import logging
import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, open_dict

from hydra_optim.config import checks
from hydra_optim.errors import ConfigError, ConfigWarning
from hydra_optim.migration import effects
from hydra_optim.migration.document import apply_overrides, key_of, read_document
from hydra_optim.migration.formats import FORMATS, Format, choose_format
from hydra_optim.migration.recipe import Launch, Recipe, as_override
from hydra_optim.migration.section import Section, UnknownKeys, as_literal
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
            `["SOLVER.BASE_LR=0.1"]`. `~KEY` drops a key. One that has no effect is an error.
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
    )
    assume_defaults = checks.checked("assume_defaults", assume_defaults, checks.flag)
    document = read_document(source, trust_code=checks.checked("trust_code", trust_code, checks.flag))
    try:
        format = choose_format(Section(apply_overrides(document, overrides)), format)
        reader = _Reader(document, format, launch)
        file, recipe = reader.read_checking_overrides(overrides)
        if recipe.assumed and not assume_defaults:
            _refuse_doubtful_defaults(FORMATS[format], file, recipe)
        recipe.choices()  # raises for a value that can't be written
    except ConfigError as error:
        raise ConfigError(f"{_name_of(source)}: {error}") from None
    try:
        _try_out(recipe)
    except ConfigError as error:
        origins = effects.describe_origins(str(error), file, overrides, recipe, reader.read)
        raise ConfigError(f"{_name_of(source)} gives a config that can't be built: {error} {origins}".strip()) from None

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


@dataclass
class _Reader:
    """One file in one format, which can be read with any overrides."""

    document: dict[str, Any]
    format: str
    launch: Launch

    def read(self, overrides: Sequence[str]) -> Recipe:
        return self._read(Section(apply_overrides(self.document, overrides)), overrides)

    def read_checking_overrides(self, overrides: Sequence[str]) -> tuple[Section, Recipe]:
        """An override must be read, change the result, or repeat the value that holds without it."""
        file = Section(apply_overrides(self.document, overrides))
        keys = [key_of(override) for override in overrides]
        try:
            recipe = self._read(file, overrides)
        except UnknownKeys as error:
            unknown = tuple(f"{key}." for key in error.keys)
            added = [key for key in keys if f"{key}.".startswith(unknown) and not Section(self.document).has(key)]
            raise (effects.without_effect(added[0], file) if added else error) from None
        for key in keys:
            others = [override for override in overrides if key_of(override) != key]
            if key in file.used or effects.differs(recipe, self.read, others) or self._repeats(key, file):
                continue
            if self._doubts(overrides) or not self._doubts(others):  # it may drop what marked the file as a fork's
                raise effects.without_effect(key, file)
        return file, recipe

    def _doubts(self, overrides: Sequence[str]) -> list[str]:
        file, format = Section(apply_overrides(self.document, overrides)), FORMATS[self.format]
        return format.doubts(file, format.project_ids) if self._read(file, overrides).assumed else []

    def _read(self, file: Section, overrides: Sequence[str]) -> Recipe:
        format = FORMATS[self.format]
        recipe = format.read(file, replace(self.launch, overridden=tuple(map(key_of, overrides))))
        recipe.format, recipe.assumed = self.format, file.assumed
        own_keys = format.own_keys()
        file.refuse_suspicious(own_keys)
        if format.project_ids:  # mmengine's sections hold the arguments of any class, and its Runner has no forks
            file.refuse_suspicious_inside(own_keys)
        return recipe

    def _repeats(self, key: str, file: Section) -> bool:
        """Whether the override has the file's own value, or the one that was listed as assumed."""
        original = Section(self.document)
        with contextlib.suppress(ConfigError):
            FORMATS[self.format].read(original, self.launch)
        values = original.assumed.get(key, original.peek(key)), file.peek(key)
        is_known = key in original.assumed or original.has(key)
        return is_known and len({as_override(as_literal(value)) for value in values}) == 1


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
