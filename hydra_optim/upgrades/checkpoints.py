"""Earlier formats of a run's checkpoints."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra_optim import files
from hydra_optim.config import identity
from hydra_optim.errors import ConfigError, RunError
from hydra_optim.upgrades.results import upgrade_identity, with_later_train_keys

VERSION = 2


def upgrade(checkpoint: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A checkpoint from `folder`, in today's format."""
    if checkpoint["version"] == VERSION:
        return checkpoint
    if "run" not in checkpoint:
        config, progress = with_later_train_keys(checkpoint["config"]), checkpoint["progress"]
        checkpoint = {**checkpoint, "config": config, "run": _first_releases_progress(progress)}
    run = checkpoint["run"]
    run = {
        **run,
        "share_of_current": 0 if _is_between_epochs(checkpoint, run) else None,
        "metric": None,  # not stored
        "longest_gap": run["judged_at"],
        "any_update_applied": run["updates"] > 0,
        "drawn_seed": _seed_of_process(checkpoint),
    }
    record = upgrade_identity({**checkpoint, "seed_key": _seed_key_in(folder)}, folder)
    return {**record, "version": VERSION, "run": run}


def _first_releases_progress(old: dict[str, Any]) -> dict[str, Any]:
    """The first release had only the trainer's own record."""
    return {
        "done": old["epochs"],
        "updates": old["updates"],
        "rows": old["rows"],
        "latest": {name: value for name, value in (old["latest"] or {}).items() if name != "epoch"},
        "best": old["best"],
        "judged_at": old["epochs"],
    }


def _is_between_epochs(checkpoint: dict[str, Any], run: dict[str, Any]) -> bool:
    """Version 1 didn't say. The trainer stored an epoch's length, and for an app the last evaluation may tell."""
    if isinstance(per_epoch := checkpoint.get("steps_per_epoch"), int):
        return bool(run["updates"] == run["done"] * per_epoch)
    return bool(run.get("is_at_best"))


def _seed_of_process(checkpoint: dict[str, Any]) -> int | None:
    """Version 1 drew no seed, but torch did: its generator's state begins with it. It gives the same split again."""
    if "random" not in checkpoint:
        return None
    return int.from_bytes(bytes(checkpoint["random"]["torch"][:8].tolist()), "little")


def _seed_key_in(folder: Path) -> str | None:
    with suppress(ConfigError, RunError):  # a checkpoint may have been copied to any folder
        return (files.read_json(folder / files.RESULT, files.RESULT_VERSION) or {}).get("seed_key")
    return None


def complete_result(result: dict[str, Any], read_last: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """`result` with the keys that only resuming needs. The first release had them in its config and its checkpoint."""
    if "data" not in result:
        origin = identity.flatten(result["config"]).get("train.resume")
        resumed_from = None if str(origin).lower() == "auto" else origin
        result = {"data": read_last().get("data"), "resumed_from": resumed_from, "share_done": 0, **result}
    return result
