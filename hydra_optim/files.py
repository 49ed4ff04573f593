"""The names of a run's files, and reading and writing them safely."""

import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from hydra_optim.errors import RunError, require_version

VERSION = 1  # of the rows of .jsonl files, and of sweep.json
RESULT_VERSION = 2

RESULT = "result.json"
METRICS = "metrics.jsonl"
LAYERS = "layers.jsonl"
PLAN = "plan.json"
LOCK = ".lock"
SALT = ".salt"  # in a sweep's folder


@contextmanager
def atomically(path: Path, writer: str = "") -> Iterator[IO[bytes]]:
    """Write `path` whole or not at all, even if the process is killed or the disk fills up.

    `writer` tells apart processes that write one file at once. Without it, the draft that a kill leaves is reused.
    """
    draft = path.with_name(f".{path.name}{writer}.tmp")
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
    """Any number of processes may write `path` at once, and the last one wins."""
    with atomically(path, writer=f".{uuid.uuid4().hex}") as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, default=str) + "\n")


def read_json(path: Path, newest_version: int = VERSION) -> dict[str, Any] | None:
    """One of our versioned files, or None if there is none."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        raise RunError(f"{path} is not JSON ({error}). Move it away, or choose another folder.") from error
    if not isinstance(record, dict) or "version" not in record:
        raise RunError(f"{path} wasn't written by hydra_optim. Move it away, or choose another folder.")
    require_version(str(path), record["version"], newest_version)
    return record


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The whole rows of a .jsonl file. A kill can cut its last row short, and a power cut can leave NUL bytes."""
    if not path.exists():
        return
    for line in re.split(rb"[\r\n\0]+", path.read_bytes()):
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict):
            yield row
