"""What may differ between a checkpoint and the job that resumes it."""

from typing import Any

from torch import nn

from hydra_optim.errors import ConfigError, some
from hydra_optim.train.folder import differences

# With one of these changed, the position in the run would mean something else.
_FIXED = (
    "train.seed",
    "train.batch_size",
    "train.accumulate",
    "model._target_",
    "model.name",
    "data._target_",
)
_ORIGINS = ("pretrained", "checkpoint")


def check_resumable(state: dict[str, Any], config: dict[str, Any], fingerprint: str) -> list[str]:
    """The changes that the run can go on with. Any other is an error."""
    changes = differences(state["config"], config)
    fixed = [change for key, change in changes.items() if key in _FIXED]
    # Weights to start from are never read on resume: new ones would be passed over.
    fixed += [changes[f"model.{key}"] for key in _ORIGINS if f"model.{key}" in changes and config["model"].get(key)]
    if not fixed and state["data"] != fingerprint:
        fixed = ["the samples, or their split"]
    if fixed:
        raise ConfigError(
            f"train.resume names another run's checkpoint; these differ: {some(fixed)}. Set them as they were, "
            "or start a new run from its weights with model.checkpoint."
        )
    progress, epochs = state["progress"], config["train"]["epochs"]
    if progress["updates"] > epochs * state["steps_per_epoch"] or (changes and progress["epochs"] == epochs):
        raise ConfigError(
            f"train.epochs={epochs} leaves nothing to train: the checkpoint has finished {progress['epochs']}. "
            "Raise train.epochs."
        )
    return list(changes.values())


def restore_weights(model: nn.Module, weights: dict[str, Any]) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        first = str(error).splitlines()[1].strip()[:300]
        raise ConfigError(f"The checkpoint is another model's: {first} Set the model's keys as they were.") from error
