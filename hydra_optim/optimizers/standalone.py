"""Running an algorithm that has its own `step`: one of torch's or timm's, or a user's."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from hydra_optim.errors import ConfigError
from hydra_optim.optimizers.groups import parameters_in
from hydra_optim.optimizers.state import MASTER, is_master_or_average
from hydra_optim.torch_private import write_count

# Reasons why an algorithm can't work on masters, for `no_masters_error`.
RUNS_THE_MODEL_AGAIN = "runs the model again in the middle of its step"
KEEPS_ITS_OWN_LIST = "updates a list of parameters of its own"


@contextmanager
def as_plain_optimizer(algorithm: torch.optim.Optimizer) -> Iterator[None]:
    """Show the algorithm masters in place of half-precision parameters, and only its own keys in their state."""
    hidden = {}  # for each parameter: its state dict, and the master and average that were taken out of it
    for param in parameters_in(algorithm.param_groups):
        state = algorithm.state.get(param, {})
        if our_keys := [key for key in state if is_master_or_average(key)]:
            hidden[param] = state, {key: state.pop(key) for key in our_keys}
    masters = {param: ours[MASTER] for param, (_, ours) in hidden.items() if MASTER in ours}
    for param in hidden:
        if state := algorithm.state.pop(param):
            algorithm.state[masters.get(param, param)] = state

    own_lists = [group["params"] for group in algorithm.param_groups]
    if masters:
        for group in algorithm.param_groups:
            group["params"] = [masters.get(param, param) for param in group["params"]]
    try:
        yield
    finally:
        for group, params in zip(algorithm.param_groups, own_lists, strict=False):
            group["params"] = params
        for param, (state, ours) in hidden.items():
            algorithm_state = dict(algorithm.state.pop(masters.get(param, param), {}))
            state.clear()  # refilled in place, since the table holds this dict
            state.update(algorithm_state, **ours)
            algorithm.state[param] = state


@contextmanager
def learning_rates_as_numbers(algorithm: torch.optim.Optimizer) -> Iterator[None]:
    """Show the algorithm floats if the config's `lr` is a tensor, which most algorithms can't take.

    An algorithm that turns a float `lr` into tensors by itself keeps those.
    """
    groups = algorithm.param_groups if isinstance(algorithm.defaults.get("lr"), Tensor) else []
    tensors = [(group, group["lr"]) for group in groups]
    for group, lr in tensors:
        group["lr"] = float(lr)
    try:
        yield
    finally:
        for group, lr in tensors:
            group["lr"] = lr


def takes_two_steps(algorithm: torch.optim.Optimizer) -> bool:
    """Whether it is a kind of SAM, which moves the weights, takes a second gradient there, and updates with that."""
    return hasattr(algorithm, "first_step") and hasattr(algorithm, "second_step")


def no_masters_error(algorithm: torch.optim.Optimizer, reason: str) -> ConfigError:
    return ConfigError(
        f"{type(algorithm).__name__} {reason}, so it can't work on fp32 masters of a half-precision model. "
        "Set optimizer.master_weights=false, or keep the model in fp32 under autocast."
    )


def is_zero_redundancy(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it is torch's ZeRO, which gives each rank's own optimizer a part of the parameters."""
    return any(cls.__name__ == "ZeroRedundancyOptimizer" for cls in type(optimizer).__mro__)


def why_masters_cannot_work(algorithm: torch.optim.Optimizer) -> str | None:
    if takes_two_steps(algorithm):
        return RUNS_THE_MODEL_AGAIN
    return KEEPS_ITS_OWN_LIST if is_zero_redundancy(algorithm) else None


@contextmanager
def refusing_writes_to(params: list[Tensor], algorithm: torch.optim.Optimizer) -> Iterator[None]:
    """Raise if the algorithm writes to `params` and not to their masters, which would then overwrite its update."""
    counts = list(map(write_count, params))
    yield
    if counts != list(map(write_count, params)):
        raise no_masters_error(algorithm, KEEPS_ITS_OWN_LIST)
