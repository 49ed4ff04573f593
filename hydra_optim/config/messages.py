"""Hydra's and OmegaConf's errors, shortened to a few lines with the likely fix."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import (
    ConfigAttributeError,
    ConfigKeyError,
    MissingMandatoryValue,
    OmegaConfBaseException,
)

from hydra_optim import environment
from hydra_optim.config.option import Settings, suggest_key
from hydra_optim.errors import ConfigError, RunError, suggest

FULL_ERROR = "HYDRA_FULL_ERROR"

_INTERRUPTED_STATUS = 130  # what a shell gives a command that Ctrl-C ended
# How many lines of Hydra's own message to show: on its own, and above OmegaConf's reason.
_MAX_LINES_ALONE, _MAX_LINES_WITH_REASON = 8, 3


@contextmanager
def short_errors() -> Iterator[None]:
    """End a command with status 1 and a few lines for a user's mistake. `HYDRA_FULL_ERROR=1` gives the traceback."""
    wants_traceback = os.environ.get(FULL_ERROR) == "1"
    try:
        yield
    except (ConfigError, RunError, HydraException, OmegaConfBaseException, yaml.YAMLError, OSError) as error:
        if wants_traceback:
            raise
        if environment.rank() == 0 or not isinstance(error, ConfigError):  # all ranks share the config
            message = str(error) if isinstance(error, ConfigError | RunError) else describe(error)
            print(f"Error: {message}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED_STATUS)


def describe(error: BaseException) -> str:
    """A short message for `error`, with the key at fault and the likely fix where those are known."""
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, option = error.missing_cfg_file.rpartition("/")
        return f"{group}={option} is not an option. {suggest(option, error.options)}"

    if isinstance(error, OverrideParseException):
        if error.override.startswith(("'", '"')):
            return f"{error.override} is in quotes that only a shell needs. Leave them out."
        key, _, value = error.override.partition("=")
        return (
            f"{error.override} can't be parsed: {str(error).splitlines()[0]}. If its value is text, "
            f"such as a path with = or a comma, quote it twice: \"{key}='{value}'\""
        )

    lines = str(error).split("\nConfig search path")[0].strip().splitlines()
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OmegaConfBaseException):
        cause = cause.__cause__
    if cause is None:
        return "\n".join(lines[:_MAX_LINES_ALONE])

    name = str(cause.full_key)
    if isinstance(cause, MissingMandatoryValue):
        return f"{name} has no value. Give it one: {name}=..."
    schema = cause.object_type
    is_unknown_key = isinstance(cause, ConfigAttributeError | ConfigKeyError)
    if is_unknown_key and isinstance(schema, type) and issubclass(schema, Settings):
        return f"{name} is not a key here. {suggest_key(str(cause.key), schema)}"
    reason = re.sub(r" '(\w+)'$", r" \1", str(cause).splitlines()[0])  # unquote the last word
    if cause is error:
        return f"{name}: {reason}"
    return "\n".join([*lines[:_MAX_LINES_WITH_REASON], f"{name}: {reason}"])
