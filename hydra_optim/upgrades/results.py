"""Earlier formats of result.json, and of the keys that identify a run's config there and in a checkpoint."""

import json
import secrets
from pathlib import Path
from typing import Any

import yaml

from hydra_optim import files
from hydra_optim.config import identity
from hydra_optim.config.yaml_files import LOADER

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
}
# Keys of `train` that the first release lacked, with the values that match its behaviour.
_LATER_TRAIN_KEYS = {"cutmix": 0.0, "test": False, "export": False}

_SALT_OF_THIS_PROCESS = secrets.token_hex(8)  # for a folder that no later release has launched into


def upgrade(result: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The result that `folder` holds, in today's format."""
    if result["version"] == files.RESULT_VERSION or not isinstance(result.get("config"), dict):
        return result
    if "metric" not in result and "mode" not in result:
        result = _with_keys_that_the_first_release_lacked(result)
    result = upgrade_identity(result, folder)
    unmasked = result.pop("unmasked")
    for name in result.keys() & {"overrides", "command"}:
        result[name] = [_as_typed(word, result["config"], unmasked) for word in result[name]]
    if isinstance(result.get("reason"), str):
        result["reason"] = _without_text(result["reason"], unmasked)
    return {**result, "version": files.RESULT_VERSION}


def _with_keys_that_the_first_release_lacked(result: dict[str, Any]) -> dict[str, Any]:
    overrides = [text for text in result.get("overrides", ()) if text != "train.resume=auto"]
    if result.get("shared"):  # sums of floats depend on the number of threads
        overrides = [text for text in overrides if not text.startswith("train.threads=")]
        overrides.append(f"train.threads={result['threads']}")
    command = ["hydra-optim-train", *result.get("arguments", ()), *overrides]
    return {**_FIRST_RELEASE, "command": command, **result, "config": with_later_train_keys(result["config"])}


def with_later_train_keys(config: dict[str, Any]) -> dict[str, Any]:
    """A config of the first release, as later ones would have written it."""
    train = config.get("train")
    return {**config, "train": {**_LATER_TRAIN_KEYS, **train}} if isinstance(train, dict) else config


def upgrade_identity(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Version 1 stored text from the environment as it was. The folder's unresolved config shows which text that is.

    The result has one more key, `unmasked`, with each masked value's text. It must never be stored.
    """
    salt = _salt_for(folder)
    today = identity.describe(_written_config(folder), record["config"], salt, record.get("seed_key"))
    today["interpolations"] = {**record.get("interpolations", {}), **today["interpolations"]}
    masked = {path: leaf for path, leaf in identity.leaves(today["config"]) if identity.interpolation_of(leaf)}
    unmasked = {leaf: _value_at(record["config"], path) for path, leaf in masked.items()}
    return {"code": [], **record, **today, "unmasked": unmasked}


def _written_config(folder: Path) -> dict[str, Any]:
    path = folder / ".hydra" / "config.yaml"
    text = path.read_bytes() if path.is_file() else b""
    if b"${" not in text:  # parsing would be most of a large report's time
        return {}
    return dict(json.loads(json.dumps(yaml.load(text, LOADER), default=str)))


def _salt_for(folder: Path) -> str:
    """The sweep's salt, so that its old jobs can be compared with its new ones."""
    paths = (parent / files.SALT for parent in folder.resolve().parents)
    return next((path.read_text() for path in paths if path.is_file()), _SALT_OF_THIS_PROCESS)


def _value_at(value: Any, path: identity.KeyPath) -> Any:
    for key in path:
        value = value[int(key) if isinstance(value, list) else key]
    return value


def _as_typed(override: str, config: dict[str, Any], unmasked: dict[str, Any]) -> str:
    """Version 1 stored an override with its interpolations resolved."""
    key, equals, value = override.partition("=")
    own = {leaf for _, leaf in identity.leaves(identity.value_at(config, key.lstrip("+")))}
    return key + equals + _without_text(value, {masked: unmasked[masked] for masked in own & unmasked.keys()})


def _without_text(message: str, unmasked: dict[str, Any]) -> str:
    """`message` with an interpolation in place of each text that came from the environment."""
    for masked, text in unmasked.items():
        if text:
            message = message.replace(str(text), str(identity.interpolation_of(masked)))
    return message
