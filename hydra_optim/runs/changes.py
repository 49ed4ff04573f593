"""How a job's config differs from a stored one."""

import json
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from hydra_optim.config import identity
from hydra_optim.config.option import Settings, values_of
from hydra_optim.runs.job import Job


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key} {self.old} -> {self.new}"


def find_changes(stored: dict[str, Any], job: Job) -> list[Change]:
    """`stored` is a result or a checkpoint. A key that one side lacks counts as null there."""
    current = job.describe_config()
    stored = {**stored, "ignored_keys": current["ignored_keys"]}
    old_written, new_written = identity.comparable_config(stored), identity.comparable_config(current)
    old_values, new_values = identity.flatten(stored["config"]), identity.flatten(current["config"])

    changes = []
    for key in {**new_written, **old_written}:
        old, new = old_values.get(key), new_values.get(key)
        is_written_alike = _same(old_written.get(key), new_written.get(key))  # such as the same `${now:...}`
        if is_written_alike or _same(old, new):
            continue
        added_by_a_later_release = key not in old_values and _is_our_default(job.cfg, key, new)
        if not added_by_a_later_release:
            changes.append(Change(key, old, new))
    return changes


def _same(one: Any, other: Any) -> bool:
    """The values are also compared as text, so that NaN equals itself."""
    return one == other or json.dumps(one) == json.dumps(other)


def _is_our_default(cfg: DictConfig, key: str, value: Any) -> bool:
    parent, _, name = key.rpartition(".")
    schema = OmegaConf.get_type(OmegaConf.select(cfg, parent, default=None))
    if not isinstance(schema, type) or not issubclass(schema, Settings):
        return False
    return _same(values_of(schema()).get(name), value)
