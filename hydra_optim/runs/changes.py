"""How a job's config differs from a stored one."""

from dataclasses import dataclass
from typing import Any

from hydra_optim.config import identity
from hydra_optim.runs.job import Job
from hydra_optim.sweeps.known_keys import default_of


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
    keys = identity.differing_keys(stored, current)
    if job.app.seed_key and job.app.seed_key not in keys:  # however it is written, its value decides the data's split
        keys.append(job.app.seed_key)

    changes = []
    for key in keys:
        old, new = identity.value_at(stored["config"], key), identity.value_at(current["config"], key)
        old, new = _masked_like(new, old, current["salt"]), _masked_like(old, new, current["salt"])
        added_by_a_later_release = key not in stored_keys and identity.same(default_of(stored["config"], key), new)
        if not added_by_a_later_release and not identity.same(old, new):
            changes.append(Change(key, old, new))
    return changes


def _masked_like(other: Any, value: Any, salt: str) -> Any:
    """A value that has moved to or from the environment is compared by its digest, and isn't shown."""
    interpolation = identity.interpolation_of(other)
    if interpolation and value is not None and not identity.interpolation_of(value):
        return identity.mask(interpolation, value, salt)
    return value
