"""The package's error and warning types, and the phrases that their messages share."""

import difflib
import warnings
from collections.abc import Iterable


class ConfigError(ValueError):
    """A config is wrong, or doesn't fit the model or the checkpoint. The message names the fix."""


class ConfigWarning(UserWarning):
    """A config is allowed, but may not be what was meant."""


class RunError(RuntimeError):
    """A run can't go on, for a reason that needs no traceback."""


class Diverged(RunError):
    """Training has gone wrong, and would again. The run keeps its last good checkpoint, and isn't repeated."""


def diverged(update: int, sign: str) -> Diverged:
    """The error to raise. `sign` says what showed that the run has diverged."""
    return Diverged(
        f"The run diverged at update {update}: {sign}. Lower optimizer.lr, lengthen schedule.warmup or add "
        "clip=global_norm."
    )


def given_twice(theirs: str, our_key: str) -> str:
    """The message for a setting that a framework and the config both have."""
    return f"{theirs} and the config's {our_key} set the same thing. Remove the first, and set it in the config."


def warn(message: str) -> None:
    warnings.warn(message, ConfigWarning, stacklevel=3)


def some(names: Iterable[object], most: int = 4) -> str:
    """The first few names, and a count of the rest."""
    items = [str(name) for name in names]
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known words, or lists them if none is near."""
    spellings = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), spellings, n=3)
    if near:
        return f"Did you mean {' or '.join(spellings[name] for name in near)}?"
    return f"Choose from {some(spellings.values(), 30)}." if spellings else ""


def require_version(what: str, found: object, newest: int) -> None:
    """Refuse a stored format that this release can't read."""
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise ConfigError(
            f"{what} has format version {found}, and this hydra_optim reads up to version {newest}. "
            "Upgrade hydra_optim."
        )
