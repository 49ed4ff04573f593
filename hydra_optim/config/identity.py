"""What identifies a run's config, and comparing two of them."""

from collections.abc import Iterable
from typing import Any


def comparable_config(record: dict[str, Any]) -> dict[str, Any]:
    """The config values that identify a run, by dotted key. `record` is a result or a checkpoint.

    A value that only interpolates other keys, the time or the job's folder is left unresolved, as `${...}`.
    """
    values = {**flatten(record["config"]), **record.get("interpolations", {})}
    ignored = record.get("ignored_keys", ())
    return {key: value for key, value in values.items() if not is_under(key, ignored)}


def is_under(key: str, parents: Iterable[str]) -> bool:
    """Whether a dotted key is one of `parents`, or lies below one."""
    return f"{key}.".startswith(tuple(f"{parent}." for parent in parents))


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """A config by dotted keys."""
    flat = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat
