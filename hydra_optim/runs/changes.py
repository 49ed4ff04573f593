"""How a job's config differs from a stored one."""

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
    current = job.describe_config(stored.get("salt"))
    stored = {**stored, "ignored_keys": current["ignored_keys"]}
    stored_keys = identity.flatten(stored["config"])
    changes = []
    for key in identity.differing_keys(stored, current):
        old, new = identity.value_at(stored["config"], key), identity.value_at(current["config"], key)
        interpolation = identity.interpolation_of(new)
        if interpolation and old is not None and not identity.interpolation_of(old):  # it has moved to the environment
            old = identity.mask(interpolation, old, current["salt"])
        added_by_a_later_release = key not in stored_keys and _is_our_default(job.cfg, key, new)
        if not added_by_a_later_release and not identity.same(old, new):
            changes.append(Change(key, old, new))
    return changes


def _is_our_default(cfg: DictConfig, key: str, value: Any) -> bool:
    parent, _, name = key.rpartition(".")
    schema = OmegaConf.get_type(OmegaConf.select(cfg, parent, default=None))
    if not isinstance(schema, type) or not issubclass(schema, Settings):
        return False
    return identity.same(values_of(schema()).get(name), value)
