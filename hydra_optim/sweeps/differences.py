"""The keys in which a sweep's jobs differ.

These come from the configs and not from the overrides alone, since a file can be edited between launches.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from hydra_optim.config import identity
from hydra_optim.sweeps.known_keys import default_of
from hydra_optim.sweeps.result import Result, key_of
from hydra_optim.sweeps.values import as_cell


@dataclass
class Differences:
    swept: list[str]  # overridden on the command line
    edited: list[str]  # never overridden, yet different between jobs with the same swept options
    side_effects: list[str]  # outside the swept config groups, and different only between their options

    @property
    def keys(self) -> list[str]:
        """The keys that tell one setting from another."""
        return [*self.swept, *self.edited]


def find_differences(jobs: list[Result]) -> Differences:
    swept = _swept_keys(jobs)
    config_groups = [group for group in _unique_names(job.choices for job in jobs) if _is_recorded(jobs, group)]
    varied_groups = [group for group in config_groups if _varies(jobs, group)]

    # One option can choose others, as a recipe does. Those aren't edits.
    same_swept_options = split(jobs, [group for group in varied_groups if group in swept])
    edited_groups = [group for group in varied_groups if any(_varies(alike, group) for alike in same_swept_options)]

    edited = _unique_names(_keys_that_differ_among(alike) for alike in split(jobs, varied_groups))
    swept_values = [key for key in swept if key not in config_groups]
    edited = [key for key in edited if not identity.is_under(key, swept_values)]

    explained = [*swept, *edited, *map(_package, varied_groups)]
    across_options = _keys_that_differ_among(jobs) if varied_groups else []
    side_effects = [key for key in across_options if not identity.is_under(key, explained)]
    return Differences(swept, [*edited_groups, *edited], side_effects)


def differing_keys(one: Result, other: Result) -> list[str]:
    """The keys in which two jobs differ. One of our keys that an earlier release didn't store has its default."""

    def value_in(job: Result, key: str) -> object:
        value = identity.value_at(job.config, key)
        return as_cell(default_of(job.config, key) if value is None else value)

    return [
        key for key in identity.differing_keys(one.record, other.record) if value_in(one, key) != value_in(other, key)
    ]


def changed_keys(new: Result, earlier: Result, ignored_keys: Collection[str]) -> list[str]:
    """Where a job that is only composed differs from one that ran. The run compares interpolations later."""
    keys = [key for key in differing_keys(new, earlier) if not identity.is_under(key, ignored_keys)]
    return [key for key in keys if not identity.is_interpolation(new.value(key))]


def is_same_job(new: Result, earlier: Result, ignored_keys: Collection[str]) -> bool:
    """`new` is only composed. An interpolation counts where it was typed."""
    typed_keys = [key_of(text) for text in set(new.overrides) ^ set(earlier.overrides)]
    if any(new.value(key) != earlier.value(key) for key in typed_keys if not identity.is_under(key, ignored_keys)):
        return False
    return not changed_keys(new, earlier, ignored_keys)


def split(jobs: list[Result], keys: list[str]) -> list[list[Result]]:
    """The jobs, in lists that agree on `keys`."""
    alike = defaultdict(list)
    for job in jobs:
        alike[tuple(map(job.value, keys))].append(job)
    return list(alike.values())


def _swept_keys(jobs: list[Result]) -> list[str]:
    seed_keys = _unique_names(job.seed_keys for job in jobs)
    ignored = _unique_names(job.ignored_keys for job in jobs)
    swept = []
    for key in _unique_names(map(key_of, job.overrides) for job in jobs):
        if key in seed_keys or not _is_recorded(jobs, key) or not _varies(jobs, key):
            continue
        # A key such as the device can differ between launches without making a new setting, unless it names jobs.
        names_jobs = any(f"{key}=" in job.folder.name for job in jobs)
        if names_jobs or not identity.is_under(key, ignored):
            swept.append(key)
    return swept


def _keys_that_differ_among(jobs: list[Result]) -> list[str]:
    seed_keys = _unique_names(job.seed_keys for job in jobs)
    first, differing = jobs[0], list(seed_keys)
    for job in jobs[1:]:
        unequal = {key for key in first.written | job.written if first.written.get(key) != job.written.get(key)}
        if not unequal.issubset(differing):  # the full comparison would be most of a large report's time
            differing = _unique_names([differing, differing_keys(first, job)])
    return [key for key in differing if key not in seed_keys]


def _is_recorded(jobs: list[Result], key: str) -> bool:
    """Not every job has noted its option of a group inside another, such as `model/backbone`. Its keys then tell."""
    return "/" not in key or all(key in job.choices for job in jobs)


def _varies(jobs: list[Result], key: str) -> bool:
    return len({job.value(key) for job in jobs}) > 1


def _package(config_group: str) -> str:
    """Where a config group is mounted: `a/b` at `a.b`, and `optimizer@generator.optimizer` after the `@`."""
    return config_group.rpartition("@")[2].replace("/", ".")


def _unique_names(lists: Iterable[Iterable[str]]) -> list[str]:
    """The names in all of `lists`, in the order in which they first appear."""
    return list(dict.fromkeys(name for names in lists for name in names))
