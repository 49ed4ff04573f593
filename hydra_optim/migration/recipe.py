"""An imported file: an option and its keys for each config group, what was assumed, and notes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra_optim import registration  # noqa: F401  (declares every option)
from hydra_optim.config.option import SCHEMAS, Settings, parse, values_of
from hydra_optim.config.reader import GROUPS
from hydra_optim.errors import ConfigError

# These keys are written even at their default, since people look for them in a recipe.
_ALWAYS_STATED = ("lr", "weight_decay", "layer_decay", "max_norm", "max_value", "coeff")


class Choice:
    """An option of a config group, and its keys. A key that is None keeps its default."""

    def __init__(self, option: str, /, **keys: Any):
        self.option = option
        self.keys = keys


@dataclass
class Launch:
    """How the old run was started, which isn't in its file."""

    batch_size: int | None = None
    machines: int | None = None
    folder: Path | None = None  # the file's
    overridden: tuple[str, ...] = ()  # the keys that the user has set


@dataclass
class Recipe:
    """A format's `read` fills this in. The run's length is in `epochs`, in `updates`, or in both."""

    optimizer: Choice = field(default_factory=lambda: Choice("sgd"))
    grouping: Choice = field(default_factory=lambda: Choice("none"))
    schedule: Choice = field(default_factory=lambda: Choice("constant"))
    clip: Choice = field(default_factory=lambda: Choice("none"))
    penalty: Choice = field(default_factory=lambda: Choice("none"))
    epochs: float | None = None
    updates: int | None = None
    batch_size: int | None = None  # over all devices
    batch_per_device: int | None = None  # where the file doesn't say how many devices there were
    base_batch_size: int | None = None  # that the learning rate was meant for, where the actual one is unknown
    notes: list[str] = field(default_factory=list)  # what the file has that isn't the optimizer's, or is left out
    assumed: dict[str, Any] = field(default_factory=dict)  # the defaults taken for missing keys
    format: str = ""  # of the file that it came from

    def choices(self) -> dict[str, Choice]:
        """Each config group's choice in its short form, as it is written to a file."""
        choices = {group: getattr(self, group) for group in GROUPS}
        batch_size = self.batch_size or self.base_batch_size
        choices["optimizer"] = Choice(self.optimizer.option, **self.optimizer.keys, base_batch_size=batch_size)
        return {group: _without_defaults(group, choice) for group, choice in choices.items()}

    def settings(self) -> dict[str, Any]:
        """Each config group's checked settings."""
        return {group: parse(schema_of(group, choice.option), choice.keys) for group, choice in self.choices().items()}

    def describe_run(self) -> str:
        lengths = []
        if self.epochs is not None:
            lengths.append("1 epoch" if self.epochs == 1 else f"{self.epochs:,g} epochs")
        if self.updates is not None:
            lengths.append(f"{self.updates:,} updates")
        if self.batch_size is not None:
            batch = f"a batch of {self.batch_size} over all devices"
        elif self.batch_per_device is not None:
            batch = f"a batch of {self.batch_per_device} on each device"
        else:
            batch = "a batch that the file doesn't state"
        return f"The run lasts {' or '.join(lengths)}, with {batch}."

    def describe_assumed(self) -> str:
        """The assumed defaults, as overrides."""
        return " ".join(f"{key}={as_override(value)}" for key, value in self.assumed.items())


def as_override(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_override, value))}]"
    return str(value)


def target_of(group: str, option: str) -> str:
    """The `_target_` of one of our options."""
    return next(target for target, schema in SCHEMAS.items() if (schema.group, schema.option) == (group, option))


def schema_of(group: str, option: str) -> type[Settings]:
    return SCHEMAS[target_of(group, option)]


def _without_defaults(group: str, choice: Choice) -> Choice:
    defaults = values_of(schema_of(group, choice.option)())
    keys = {}
    for key, value in _tidy(choice.keys).items():
        is_default = value is None or value == defaults[key]
        if key in _ALWAYS_STATED or not is_default:
            keys[key] = value
    return Choice(choice.option, **keys)


def _tidy(value: Any) -> Any:
    """Plain lists and mappings, without the last digits that multiplying leaves in a float."""
    if isinstance(value, dict):
        return {key: _tidy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_tidy(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.12g}")
    if isinstance(value, str) and "${" in value:
        raise ConfigError(f"The text {value!r} can't be imported: Hydra would evaluate it as an interpolation.")
    return value
