"""The files of a run's folder, and reading them back."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from hydra_optim.errors import RunError, require_version

VERSION = 1  # of result.json, metrics.jsonl and sweep.json

RESULT = "result.json"
METRICS = "metrics.jsonl"
LAYERS = "layers.jsonl"
PLAN = "plan.json"
LAST = "last.pt"
BEST = "best.pt"
LOCK = ".lock"

# The first release stored only the image trainer's runs, so its result.json lacks these keys.
_FIRST_RELEASE = {
    "metric": "val_accuracy",
    "mode": "max",
    "tie_break": "val_loss",
    "seed_key": "train.seed",
    "measures": ["val_accuracy", "val_loss", "best_val_accuracy", "best_epoch", "epochs", "skipped_updates"],
    "ignored_keys": [
        *("train.resume", "train.checkpoint_every", "train.log_every", "train.tensorboard", "train.device"),
        *("train.threads", "train.strategy", "train.compile", "data.workers", "data.verify"),
    ],
    "interpolations": {},
}
# Keys of `train` that the first release lacked, with the values that match its behaviour.
_LATER_TRAIN_KEYS = {"cutmix": 0.0, "test": False, "export": False}


@contextmanager
def atomically(path: Path) -> Iterator[IO[bytes]]:
    """Write `path` whole or not at all, even if the process is killed or the disk fills up."""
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


def read_result(folder: Path) -> dict[str, Any] | None:
    """A run's result.json as this release writes it, or None if there is none."""
    result = read_json(folder / RESULT)
    if result is None or "metric" in result:
        return result
    return _upgrade_first_release_result(result)


def _upgrade_first_release_result(result: dict[str, Any]) -> dict[str, Any]:
    overrides = [text for text in result.get("overrides", ()) if text != "train.resume=auto"]
    if result.get("shared"):  # sums of floats depend on the number of threads
        overrides = [text for text in overrides if not text.startswith("train.threads=")]
        overrides.append(f"train.threads={result['threads']}")
    command = ["hydra-optim-train", *result.get("arguments", ()), *overrides]
    if isinstance(train := result.get("config", {}).get("train"), dict):
        result["config"]["train"] = {**_LATER_TRAIN_KEYS, **train}
    return {**_FIRST_RELEASE, "command": command, **result}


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
