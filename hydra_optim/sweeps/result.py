"""A sweep, read from its jobs' own files, so that it can be summarised at any moment."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hydra_optim import files
from hydra_optim.errors import ConfigError, RunError
from hydra_optim.sweeps.values import is_number, without_noise
from hydra_optim.upgrades import results

TEST_PREFIX = "test_"  # such numbers are held out, so they never choose a setting


@dataclass(frozen=True)
class Rung:
    """A point at which successive halving judged a job."""

    share: float  # of the job's full length
    epoch: int | None
    value: float | None  # of the metric


@dataclass
class Job:
    """One folder of a sweep. `result` is its result.json, or empty if that can't be read."""

    folder: Path
    status: str
    reason: str = ""
    result: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.status == "finished" and self.score is None:
            self.reason = self._why_no_score()

    @property
    def has_config(self) -> bool:
        return isinstance(self.result.get("config"), dict)

    @property
    def overridden_keys(self) -> list[str]:
        return [text.partition("=")[0].lstrip("+~") for text in self.result.get("overrides", ())]

    @property
    def seed_key(self) -> str | None:
        return self.result.get("seed_key")

    @property
    def seed(self) -> Any:
        """What tells this job from other repeats of its setting. In an app without a seed key, its folder does."""
        return self.value(self.seed_key) if self.seed_key else str(self.folder)

    @property
    def score(self) -> float | None:
        """The metric's latest value."""
        return self.ranking_number(self.result.get("metric"))

    @property
    def is_ranked(self) -> bool:
        return self.status == "finished" and self.score is not None

    @property
    def rungs(self) -> list[Rung]:
        return [Rung(rung["share"], rung.get("epoch"), rung.get("value")) for rung in self.result.get("rungs") or ()]

    def number(self, name: str) -> float | None:
        value = self.result.get(name)
        return value if is_number(value) else None

    def ranking_number(self, name: str | None) -> float | None:
        """A logged number, if a ranking may use it."""
        if not name or name.startswith(TEST_PREFIX):
            return None
        return self.number(name)

    def value(self, key: str) -> Any:
        """What `key` was in this job, whether it was typed or a default."""
        option = self.result.get("choices", {}).get(key)
        if option is not None:
            return as_cell(option)
        value: Any = self.result.get("config")
        for piece in key.split("."):
            value = value.get(piece) if isinstance(value, dict) else None
        return as_cell(value)

    def _why_no_score(self) -> str:
        metric = self.result["metric"]
        if str(metric).startswith(TEST_PREFIX):
            return f"Its metric is {metric}, and names that begin with {TEST_PREFIX} are never ranked."
        return f"It has no finite value of {metric}, so it isn't ranked."


def as_cell(value: Any) -> Any:
    """A config's value as one number or text, which can be compared and hashed."""
    if isinstance(value, float):
        return without_noise(value) if is_number(value) else str(value)
    if value is None or isinstance(value, int | str):
        return value
    return str(value)


def read_result(folder: Path) -> dict[str, Any] | None:
    """A run's result.json in today's format, or None if there is none."""
    result = files.read_json(folder / files.RESULT, files.RESULT_VERSION)
    return None if result is None else results.upgrade(result, folder)


def read_jobs(sweep: Path) -> list[Job]:
    if not sweep.is_dir():
        raise ConfigError(f"{sweep} is not a folder. Give the folder of a sweep, such as multirun/DATE/TIME.")
    folders = [Path(folder) for folder, _, names in os.walk(sweep) if files.RESULT in names or files.LOCK in names]
    if not folders:
        raise ConfigError(f"{sweep} holds no jobs: there is no {files.RESULT} under it.")
    return [_read(folder) for folder in sorted(folders)]


def _read(folder: Path) -> Job:
    try:
        result = read_result(folder) or {"status": "running"}
    except (RunError, ConfigError, OSError) as error:
        return Job(folder, "unreadable", str(error))
    if "status" not in result:
        return Job(folder, "unreadable", f"Its {files.RESULT} has no status.")
    if result["status"] == "running" and not _is_locked(folder):
        return Job(folder, "killed", "It ended without recording why. Run the sweep again to resume it.", result)
    return Job(folder, result["status"], result.get("reason") or "", result)


def _is_locked(folder: Path) -> bool:
    with suppress(Timeout, PermissionError), FileLock(folder / files.LOCK, timeout=0):
        return False
    return True
