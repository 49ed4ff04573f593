"""A sweep, read from its jobs' own files, so that it can be summarised at any moment."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hydra_optim import records
from hydra_optim.errors import ConfigError, RunError

SEED = "train.seed"


@dataclass
class Job:
    folder: Path
    status: str
    reason: str = ""
    result: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.overrides = {text.partition("=")[0].lstrip("+~"): text for text in self.result.get("overrides", ())}

    def value(self, key: str) -> Any:
        """What `key` was in this job, whether it was typed or a default."""
        if key in self.result.get("choices", {}):
            return self.result["choices"][key]
        value: Any = self.result.get("config")
        for piece in key.split("."):
            value = value.get(piece) if isinstance(value, dict) else None
        if isinstance(value, float):
            return float(f"{value:.12g}")  # Hydra's ranges give 0.7999999999999999
        return value if value is None or isinstance(value, int | str) else str(value)


def read_jobs(sweep: Path) -> list[Job]:
    if not sweep.is_dir():
        raise ConfigError(f"{sweep} is not a folder. Give the folder of a sweep, such as multirun/DATE/TIME.")
    folders = sorted({path.parent for name in (records.RESULT, records.LOCK) for path in sweep.glob(f"**/{name}")})
    if not folders:
        raise ConfigError(f"{sweep} holds no jobs: there is no {records.RESULT} under it.")
    return [_read(folder) for folder in folders]


def _read(folder: Path) -> Job:
    try:
        result = records.read_result(folder) or {"status": "running"}
    except (RunError, ConfigError) as error:
        return Job(folder, "unreadable", str(error))
    if result["status"] == "running" and not _is_locked(folder):
        return Job(folder, "killed", "It ended without a word. Run the sweep again to resume it.", result)
    return Job(folder, result["status"], result.get("reason", ""), result)


def _is_locked(folder: Path) -> bool:
    try:
        with suppress(PermissionError), FileLock(folder / records.LOCK, timeout=0):
            return False
    except Timeout:
        pass
    return True


def swept_keys(jobs: list[Job]) -> list[str]:
    """The overridden keys whose values differ between jobs, the seed aside."""
    known = [job for job in jobs if "config" in job.result]
    keys = dict.fromkeys(key for job in known for key in job.overrides if key != SEED)
    varied = [key for key in keys if len({repr(job.value(key)) for job in known}) > 1]
    # A key such as train.resume differs between launches without making a new setting; unless it was swept.
    return [
        key
        for key in varied
        if key not in known[0].result["ignored_keys"] or any(f"{key}=" in job.folder.name for job in known)
    ]
