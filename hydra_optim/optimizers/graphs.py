"""CUDA graphs. A replay runs no Python, so a step may be captured only if its replays would follow the schedule."""

import torch
from torch import Tensor

from hydra_optim.errors import ConfigError

_SCHEDULED_KEYS = ("weight_decay", "momentum", "betas")  # a scheduler that moves one leaves its `initial_` key


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def has_learning_rates_on_device(algorithm: torch.optim.Optimizer) -> bool:
    """Whether each group's `lr` is a tensor that a scheduler fills, and a replayed kernel reads."""
    return all(isinstance(group["lr"], Tensor) and not group["lr"].is_cpu for group in algorithm.param_groups)


def check_capture(algorithm: torch.optim.Optimizer, backend: str, *, has_stages: bool) -> None:
    """Raise if replays of a captured step would train with stale settings."""
    scheduled = [key for key in _SCHEDULED_KEYS if any(f"initial_{key}" in group for group in algorithm.param_groups)]
    if not has_learning_rates_on_device(algorithm):
        reason = "they would keep today's learning rate. Make optimizer.lr a tensor on the GPU"
    elif backend == "triton":
        reason = "Triton's kernels get their settings from Python. Set optimizer.backend=torch"
    elif scheduled:
        reason = f"they would keep today's {scheduled[0]}. Use a schedule that moves only the learning rate"
    elif has_stages:
        reason = "they would stay in today's stage. Train without start and stop"
    else:
        return
    raise ConfigError(
        f"optimizer.step() can't be captured in a CUDA graph, since replays run no Python: {reason}, "
        "or call the step outside the graph."
    )
