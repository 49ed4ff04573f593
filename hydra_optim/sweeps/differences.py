"""The keys in which a sweep's jobs differ.

These come from the resolved configs and not from the overrides alone, since a file can be edited between launches.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from hydra_optim.config import identity
from hydra_optim.sweeps.known_keys import default_of
from hydra_optim.sweeps.result import Job, as_cell


@dataclass
class Differences:
    swept: list[str]  # overridden on the command line
    edited: list[str]  # never overridden, yet different between jobs with the same swept options
    side_effects: list[str]  # outside the swept config groups, and different only between their options

    @property
    def keys(self) -> list[str]:
        """The keys that tell one setting from another."""
        return [*self.swept, *self.edited]


def find_differences(jobs: list[Job]) -> Differences:
    jobs = [job for job in jobs if job.has_config]
    swept = _swept_keys(jobs)
    config_groups = _unique_names(job.result.get("choices", {}) for job in jobs)
    varied_groups = [group for group in config_groups if _varies(jobs, group)]

    # One option can choose others, as a recipe does. Those aren't edits.
    same_swept_options = _split(jobs, [group for group in varied_groups if group in swept])
    edited_groups = [group for group in varied_groups if any(_varies(alike, group) for alike in same_swept_options)]

    edited = _unique_names(_differing_keys(alike) for alike in _split(jobs, varied_groups))
    swept_values = [key for key in swept if key not in config_groups]
    edited = [key for key in edited if not identity.is_under(key, swept_values)]

    explained = [*swept, *edited, *map(_package, varied_groups)]
    across_options = _differing_keys(jobs) if varied_groups else []
    side_effects = [key for key in across_options if not identity.is_under(key, explained)]
    return Differences(swept, [*edited_groups, *edited], side_effects)


def _swept_keys(jobs: list[Job]) -> list[str]:
    seed_keys = {job.seed_key for job in jobs}
    ignored = _unique_names(job.result.get("ignored_keys", ()) for job in jobs)
    swept = []
    for key in _unique_names(job.overridden_keys for job in jobs):
        if key in seed_keys or not _varies(jobs, key):
            continue
        # A key such as the device can differ between launches without making a new setting, unless it names jobs.
        names_jobs = any(f"{key}=" in job.folder.name for job in jobs)
        if names_jobs or not identity.is_under(key, ignored):
            swept.append(key)
    return swept


def _differing_keys(jobs: list[Job]) -> list[str]:
    configs = [identity.comparable_config(job.result) for job in jobs]
    seed_keys = {job.seed_key for job in jobs}
    differing = []
    for key in _unique_names(configs):
        values = {as_cell(config[key]) for config in configs if key in config}
        job_without_key = next((job for job, config in zip(jobs, configs, strict=True) if key not in config), None)
        if job_without_key:
            values.add(as_cell(default_of(job_without_key.result["config"], key)))
        if len(values) > 1 and key not in seed_keys:
            differing.append(key)
    return differing


def _varies(jobs: list[Job], key: str) -> bool:
    return len({job.value(key) for job in jobs}) > 1


def _split(jobs: list[Job], keys: list[str]) -> list[list[Job]]:
    """The jobs, in lists that agree on `keys`."""
    alike = defaultdict(list)
    for job in jobs:
        alike[tuple(map(job.value, keys))].append(job)
    return list(alike.values())


def _package(config_group: str) -> str:
    """Where a config group is mounted: `a/b` at `a.b`, and `optimizer@generator.optimizer` after the `@`."""
    return config_group.rpartition("@")[2].replace("/", ".")


def _unique_names(lists: Iterable[Iterable[str]]) -> list[str]:
    """The names in all of `lists`, in the order in which they first appear."""
    return list(dict.fromkeys(name for names in lists for name in names))
