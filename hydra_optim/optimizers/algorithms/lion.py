# Triton reads annotations as its own types, so its functions have none.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs
"""Lion, as timm's: w -= lr * (sign(blend of momentum and gradient) + weight_decay * w).

The sign of a NaN is 0, so after one bad gradient timm's never moves that weight again, and nothing shows it. Ours adds
0 times the blend or the momentum, which lets the NaN reach the weight, as it does under every other algorithm.
"""

from typing import Any

import torch

from hydra_optim.optimizers.algorithms.base import BuiltIn, Kernel
from hydra_optim.optimizers.batch import Batch, GradientScaling
from hydra_optim.optimizers.groups import Group
from hydra_optim.optimizers.triton_kernels import jit, own_settings, sign_of, state_columns, tl
from hydra_optim.optimizers.triton_moments import load_mean, store_mean
from hydra_optim.torch_private import foreach

(_MEAN,) = state_columns(1)
_WEIGHT_DECAY, _BLEND_ADDED, _MEAN_ADDED = own_settings(3)


def _settings(group: Group) -> tuple[float, ...]:
    sign, coupled_decay = -1.0 if group["maximize"] else 1.0, 0.0
    beta1, beta2 = group["betas"]
    return sign, coupled_decay, group["weight_decay"], 1 - beta1, 1 - beta2


@jit
def _direction(row, group, corrections, place, weight, gradient, STATE_DTYPE: tl.constexpr, FAST: tl.constexpr):
    mean = load_mean(row, _MEAN, place, STATE_DTYPE, FAST)
    blend = mean + (gradient - mean) * tl.load(group + _BLEND_ADDED)
    store_mean(row, _MEAN, place, mean + (gradient - mean) * tl.load(group + _MEAN_ADDED), STATE_DTYPE, FAST)
    return sign_of(blend) + blend * 0.0 + weight * tl.load(group + _WEIGHT_DECAY)


class Lion(BuiltIn):
    all_state_keys = ("exp_avg",)
    kernel = Kernel(_direction, _settings)

    def __init__(self, params: Any, maximize: bool = False, **defaults: Any):
        super().__init__(params, {**defaults, "maximize": maximize})

    def update(self, batch: Batch, scaling: GradientScaling) -> None:
        group, weights, grads, means = batch.group, batch.weights, batch.gradients(), batch.state("exp_avg")
        if weights[0].is_complex():
            weights, grads, means = (list(map(torch.view_as_real, tensors)) for tensors in (weights, grads, means))
        if group["maximize"]:
            grads = list(foreach.mul(grads, -1))
        beta1, beta2 = group["betas"]
        directions = foreach.lerp(means, grads, 1 - beta1)
        foreach.sign_(directions)
        foreach.lerp_(means, grads, 1 - beta2)
        foreach.add_(directions, means, alpha=0)
        if group["weight_decay"]:
            foreach.mul_(weights, 1 - batch.lr * group["weight_decay"])
        foreach.add_(weights, directions, alpha=-batch.lr)
