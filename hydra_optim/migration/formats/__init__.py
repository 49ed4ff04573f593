"""One reader for each project's config format, and telling the formats apart."""

from collections.abc import Callable
from dataclasses import dataclass

from hydra_optim.errors import ConfigError, some, suggest
from hydra_optim.migration.document import Section
from hydra_optim.migration.formats import detectron2, dfdc, paddlevideo, slowfast, swin, timm_args
from hydra_optim.migration.recipe import Launch, Recipe


@dataclass(frozen=True)
class Format:
    read: Callable[[Section, Launch], Recipe]
    could_be: Callable[[Section], bool]  # the file has this format's layout
    is_certain: Callable[[Section], bool]  # it also has keys that no other format has


FORMATS = {
    "swin": Format(swin.read, swin.could_be, swin.is_certain),
    "grit": Format(detectron2.read_grit, detectron2.could_be, detectron2.is_certainly_grit),
    "detic": Format(detectron2.read_detic, detectron2.could_be, detectron2.is_certainly_detic),
    "dfdc": Format(dfdc.read, dfdc.could_be, dfdc.is_certain),
    "paddlevideo": Format(paddlevideo.read, paddlevideo.could_be, paddlevideo.is_certain),
    "slowfast": Format(slowfast.read, slowfast.could_be, slowfast.is_certain),
    "timm": Format(timm_args.read, timm_args.could_be, timm_args.is_certain),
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
            f"This is not a config of {asked or some(FORMATS, len(FORMATS))}: its keys are {some(file.unread(), 6)}. "
            "For another builder, use hydra_optim.compare."
        )
    if asked is not None:
        raise ConfigError(f"This is not a config of {asked}. Its keys suggest format {' or '.join(candidates)}.")
    if len(certain) != 1:
        raise ConfigError(
            f"The keys don't tell which format this is. Give format (--format): {' or '.join(candidates)}."
        )
    return certain[0]
