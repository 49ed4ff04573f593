"""SGD, Adam and LAMB. These classes hold settings and state; the back ends do their arithmetic."""

from typing import Any

import torch

Group = dict[str, Any]

ADAM_STATE = ("exp_avg", "exp_avg_sq", "step")


class BuiltIn(torch.optim.Optimizer):
    """An algorithm that every back end implements."""

    def state_keys(self, group: Group) -> tuple[str, ...]:
        """The keys of the optimizer state that a parameter in `group` needs."""
        raise NotImplementedError


class SGD(BuiltIn, torch.optim.SGD):
    def state_keys(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["momentum"] else ()


class Adam(BuiltIn, torch.optim.Adam):
    def state_keys(self, group: Group) -> tuple[str, ...]:
        return (*ADAM_STATE, "max_exp_avg_sq") if group["amsgrad"] else ADAM_STATE


class Lamb(BuiltIn):
    """w -= lr * (|w| / |u|) * u, where u is Adam's direction plus the weight decay.

    apex and timm count steps by group. To match them, a parameter's `step` advances even without a gradient.
    """

    def __init__(self, params: Any, **defaults: Any):
        super().__init__(params, defaults)

    def state_keys(self, group: Group) -> tuple[str, ...]:
        return ADAM_STATE
