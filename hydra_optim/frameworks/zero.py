"""DeepSpeed under a trainer: handing it the global clip, and refusing the rest before it partitions anything."""

import dataclasses
from typing import Any

from hydra_optim.config.node import Node
from hydra_optim.config.reader import Options
from hydra_optim.errors import ConfigError, given_twice
from hydra_optim.stand_ins import stages_error

DeepSpeedConfig = dict[str, Any]


def deepspeed_config(trainer: Any) -> DeepSpeedConfig | None:
    """The live config of a Trainer of transformers or of Lightning, or None if it doesn't use DeepSpeed."""
    if getattr(trainer, "is_deepspeed_enabled", False):
        return trainer.accelerator.state.deepspeed_plugin.deepspeed_config
    strategy: Any = getattr(trainer, "strategy", None)
    if any(kind.__name__ == "DeepSpeedStrategy" for kind in type(strategy).__mro__):
        return strategy.config
    return None


def refuse_second_optimizer(trainer: Any) -> None:
    """With one in DeepSpeed's config, the trainer would never ask for ours."""
    config = deepspeed_config(trainer) or {}
    for theirs, ours in (("optimizer", "optimizer"), ("scheduler", "schedule")):
        if theirs in config:
            raise ConfigError(given_twice(f'"{theirs}" in DeepSpeed\'s config', ours))


def hand_over(options: Options, trainer: Any) -> Options:
    """Have DeepSpeed do a global clip, since only it sees all partitions. Returns the options that are left to us.

    With any other clip of ours, DeepSpeed's default clip goes.
    """
    refuse_second_optimizer(trainer)
    config, clip = deepspeed_config(trainer), options.clip
    if config is None or clip.option == "none":
        return options
    limit = clip.max_norm if clip.option == "global_norm" and clip.norm_type == 2 else 0.0
    arguments = getattr(trainer, "args", None)  # transformers has copied their `max_grad_norm` over an "auto"
    theirs = config.get("gradient_clipping")
    if theirs and theirs not in ("auto", limit, getattr(arguments, "max_grad_norm", None)):
        raise ConfigError(given_twice(f'"gradient_clipping": {theirs} in DeepSpeed\'s config', "clip"))
    config["gradient_clipping"] = limit
    if arguments is not None:
        arguments.max_grad_norm = limit
    if not limit:
        return options
    no_clip = Node("clip", {"_target_": "hydra_optim.optimizers.clip.none"})
    return dataclasses.replace(options, clip=no_clip.option())


def check_fits_zero(trainer: Any, optimizer: Any, scheduler: Any) -> None:
    """Raise now what the first update would, after the time and the memory that DeepSpeed takes to start."""
    config = deepspeed_config(trainer) or {}
    if not config.get("zero_optimization", {}).get("stage"):
        return
    optimizer.check_can_be_partitioned()
    if any(stage.start or stage.stop for stage in getattr(scheduler, "stages", ())):
        raise stages_error()
