# Triton reads annotations as its own types, so its functions have none.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs
"""LAMB, as apex's and timm's: w -= lr * (|w| / |u|) * u, where u is Adam's direction plus the weight decay."""

from typing import Any

import torch
from torch import Tensor

from hydra_optim.optimizers import layout, multi_tensor
from hydra_optim.optimizers.algorithms import adam
from hydra_optim.optimizers.algorithms.adam import DECOUPLED_DECAY
from hydra_optim.optimizers.algorithms.base import BuiltIn, Kernel
from hydra_optim.optimizers.batch import Batch, GradientScaling, Scratch
from hydra_optim.optimizers.groups import Group
from hydra_optim.optimizers.norms import cached_cpu_norm, norms
from hydra_optim.optimizers.triton_kernels import jit, tl
from hydra_optim.torch_private import foreach


def _settings(group: Group) -> tuple[float, ...]:
    sign, coupled_decay = 1.0, 0.0
    return sign, coupled_decay, group["weight_decay"], *adam.moment_settings(*group["betas"], group["eps"])


@jit
def _trust_ratio(group, sums):
    weight_norm, direction_norm = tl.sqrt(tl.load(sums)), tl.sqrt(tl.load(sums + 1))
    applies = (tl.load(group + DECOUPLED_DECAY) != 0) & (weight_norm > 0) & (direction_norm > 0)
    return tl.where(applies, (weight_norm / direction_norm).to(tl.float32), 1.0)


class Lamb(BuiltIn):
    """A group without weight decay has no trust ratio, and is plain Adam."""

    all_state_keys = adam.STATE_KEYS
    moments = adam.MOMENTS
    is_elementwise = False
    counts_idle_steps = True  # apex and timm count steps by group
    # The kernel works the direction out twice, which costs less than storing it.
    kernel = Kernel(
        adam.direction_again, _settings, adam.count_steps, measured_direction=adam.direction, lr_factor=_trust_ratio
    )

    def __init__(self, params: Any, **defaults: Any):
        super().__init__(params, defaults)

    @property
    def max_grad_norm(self) -> float | None:
        return self.defaults["max_grad_norm"]

    def update(self, batch: Batch, scaling: GradientScaling) -> None:
        self.update_together([batch], scaling)

    def update_in_cache(self, batch: Batch, scaling: GradientScaling, scratch: Scratch) -> None:
        weight_decay = batch.group["weight_decay"]
        if not weight_decay:
            adam.run_on_batch(batch, scaling, batch.weights, batch.lr)
            return
        for single in batch.singles:
            (weight,) = single.weights
            weight_norm = cached_cpu_norm(weight)
            target = scratch.like(single, weight.dtype).views[0] if layout.is_dense(weight) else None
            direction = torch.mul(weight, weight_decay, out=target)
            adam.run_on_batch(single, scaling, [direction], lr=-1.0)
            direction_norm = cached_cpu_norm(direction)
            trust_ratio = weight_norm / direction_norm if weight_norm > 0 and direction_norm > 0 else 1.0
            weight.add_(direction, alpha=-batch.lr * trust_ratio)

    def update_together(self, batches: list[Batch], scaling: GradientScaling) -> None:
        directions_of = {}
        for batch in batches:
            if weight_decay := batch.group["weight_decay"]:
                directions_of[batch] = list(foreach.mul(batch.weights, weight_decay))
                adam.run_on_batch(batch, scaling, directions_of[batch], lr=-1.0)
            else:
                adam.run_on_batch(batch, scaling, batch.weights, batch.lr)
        if not directions_of:
            return

        weights = [entry.weight for batch in directions_of for entry in batch.entries]
        _scale_by_trust_ratios([one for many in directions_of.values() for one in many], weights, scaling.skip)
        for batch, directions in directions_of.items():
            batch.descend(directions)


def _scale_by_trust_ratios(directions: list[Tensor], weights: list[Tensor], skip: Tensor | None) -> None:
    weight_norms, direction_norms = norms(weights), norms(directions, sharded_like=weights)
    is_defined = (weight_norms > 0) & (direction_norms > 0)
    trust_ratios = torch.where(is_defined, weight_norms / direction_norms, 1.0)
    if skip is not None:
        trust_ratios = trust_ratios * (1 - skip.to(trust_ratios.device))
    multi_tensor.scale_each(directions, trust_ratios)
