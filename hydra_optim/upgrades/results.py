"""Earlier formats of result.json."""

from pathlib import Path
from typing import Any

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


def upgrade(result: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The result that `folder` holds, in today's format."""
    return result if "metric" in result else _upgrade_first_release_result(result)


def _upgrade_first_release_result(result: dict[str, Any]) -> dict[str, Any]:
    overrides = [text for text in result.get("overrides", ()) if text != "train.resume=auto"]
    if result.get("shared"):  # sums of floats depend on the number of threads
        overrides = [text for text in overrides if not text.startswith("train.threads=")]
        overrides.append(f"train.threads={result['threads']}")
    command = ["hydra-optim-train", *result.get("arguments", ()), *overrides]
    if isinstance(train := result.get("config", {}).get("train"), dict):
        result["config"]["train"] = {**_LATER_TRAIN_KEYS, **train}
    return {**_FIRST_RELEASE, "command": command, **result}
