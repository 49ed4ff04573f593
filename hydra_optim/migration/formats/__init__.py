"""One reader for each project's config format, and telling the formats apart."""

from collections.abc import Callable
from dataclasses import dataclass

from hydra_optim.errors import ConfigError, some, suggest
from hydra_optim.migration.formats import (
    detectron2,
    dfdc,
    mmengine_config,
    paddlevideo,
    projects,
    slowfast,
    swin,
    timm_args,
    trainer_args,
)
from hydra_optim.migration.recipe import Launch, Recipe
from hydra_optim.migration.section import Section


@dataclass(frozen=True)
class Format:
    read: Callable[[Section, Launch], Recipe]
    could_be: Callable[[Section], bool]  # the file has this format's layout
    is_certain: Callable[[Section], bool]  # it also has keys that no other format has
    project_ids: tuple[str, ...]  # in projects.yaml: those whose defaults `read` has
    # After reading: why the defaults may not hold for this file.
    doubts: Callable[[Section, tuple[str, ...]], list[str]] = projects.signs_of_a_fork

    def own_keys(self) -> set[str]:
        """The paths of the keys that its projects have."""
        return {
            key if section == projects.TOP else f"{section}.{key}"
            for name in self.project_ids
            for section, keys in projects.project(name).keys.items()
            for key in keys
        }


FORMATS = {
    "swin": Format(swin.read, swin.could_be, swin.is_certain, ("swin",)),
    "grit": Format(detectron2.read_grit, detectron2.could_be, detectron2.is_certainly_grit, ("grit",)),
    "detic": Format(detectron2.read_detic, detectron2.could_be, detectron2.is_certainly_detic, ("detic",)),
    "detectron2": Format(detectron2.read_plain, detectron2.could_be, detectron2.is_certainly_plain, ("detectron2",)),
    "dfdc": Format(dfdc.read, dfdc.could_be, dfdc.is_certain, ("dfdc",)),
    "paddlevideo": Format(paddlevideo.read, paddlevideo.could_be, paddlevideo.is_certain, ("paddlevideo",)),
    "slowfast": Format(slowfast.read, slowfast.could_be, slowfast.is_certain, ("slowfast", "uniformerv2")),
    "timm": Format(timm_args.read, timm_args.could_be, timm_args.is_certain, ("timm",), timm_args.doubts),
    "transformers": Format(
        trainer_args.read, trainer_args.could_be, trainer_args.is_certain, ("trl", "llama_factory"), trainer_args.doubts
    ),
    # Its files name classes, whose defaults are torch's and mmengine's in a fork too.
    "mmengine": Format(mmengine_config.read, mmengine_config.is_certain, mmengine_config.is_certain, ()),
}


def choose_format(file: Section, asked: str | None) -> str:
    """The format that was asked for, if the file fits it; or the one that its keys prove."""
    possible = [name for name, format in FORMATS.items() if format.could_be(file)]
    certain = [name for name in possible if FORMATS[name].is_certain(file)]
    candidates = certain or possible
    if asked is not None and asked not in FORMATS:
        raise ConfigError(f"format={asked} is unknown. {suggest(str(asked), FORMATS)}")
    if asked in candidates:
        return asked
    if not candidates:
        raise ConfigError(
            f"This is not a config of {asked or some(FORMATS, len(FORMATS))}: its keys are {some(file.names(), 6)}. "
            "For another builder, use hydra_optim.compare."
        )
    if asked is not None:
        raise ConfigError(f"This is not a config of {asked}. Its keys suggest format {' or '.join(candidates)}.")
    if len(certain) != 1:
        raise ConfigError(
            f"The keys don't tell which format this is. Give format (--format): {' or '.join(candidates)}."
        )
    return certain[0]
