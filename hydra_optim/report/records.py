"""The files of a run's folder, and reading them back."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from hydra_optim.errors import RunError, require_version

VERSION = 1  # of result.json, metrics.jsonl and sweep.json

RESULT, METRICS, PLAN, LOCK = "result.json", "metrics.jsonl", "plan.json", ".lock"


@contextmanager
def atomically(path: Path) -> Iterator[IO[bytes]]:
    """Write `path` whole or not at all, whenever the process or the disk gives out."""
    draft = path.with_name(f".{path.name}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise RunError(f"{path} can't be written ({cause}). Its earlier version, if any, is whole.") from error
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, default=str) + "\n")


def read_json(path: Path) -> dict[str, Any] | None:
    """One of our versioned files, or None if there is none."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        raise RunError(f"{path} is not JSON ({error}). Move it away, or choose another folder.") from error
    if not isinstance(record, dict) or "version" not in record:
        raise RunError(f"{path} wasn't written by hydra_optim. Move it away, or choose another folder.")
    require_version(str(path), record["version"], VERSION)
    return record


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The rows of a metrics file, whose last line may be half written."""
    if path.exists():
        with path.open("rb") as file:
            yield from (json.loads(line) for line in file if line.endswith(b"}\n"))


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """A config by dotted keys."""
    flat = {}
    for key, value in config.items():
        nested = isinstance(value, dict)
        flat.update(flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value})
    return flat
