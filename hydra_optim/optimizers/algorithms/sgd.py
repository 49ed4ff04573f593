# Triton reads annotations as its own types, so its functions have none.
# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs
"""SGD with momentum, as torch's."""

from collections import defaultdict
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from hydra_optim.optimizers import layout
from hydra_optim.optimizers.algorithms.base import BuiltIn, Kernel
from hydra_optim.optimizers.batch import Batch, GradientScaling
from hydra_optim.optimizers.groups import Group
from hydra_optim.optimizers.multi_tensor import pick
from hydra_optim.optimizers.state import plain_key
from hydra_optim.optimizers.state_format import MEAN, Moments
from hydra_optim.optimizers.table import TableEntry
from hydra_optim.optimizers.triton_kernels import IS_FIRST_UPDATE, jit, own_settings, state_columns, tl
from hydra_optim.optimizers.triton_moments import load_mean, store_mean

(_BUFFER,) = state_columns(1)
_MOMENTUM, _ADDED, _NESTEROV = own_settings(3)


def _settings(group: Group) -> tuple[float, ...]:
    sign = -1.0 if group["maximize"] else 1.0
    return sign, group["weight_decay"], group["momentum"], 1 - group["dampening"], group["nesterov"]


@jit
def _direction(row, group, corrections, place, weight, gradient, STATE_DTYPE: tl.constexpr, FAST: tl.constexpr):
    direction = gradient
    if tl.load(row + _BUFFER) != 0:
        momentum = tl.load(group + _MOMENTUM)
        added = tl.where(tl.load(row + IS_FIRST_UPDATE) != 0, 1.0, tl.load(group + _ADDED))
        direction = load_mean(row, _BUFFER, place, STATE_DTYPE, FAST) * momentum + gradient * added
        store_mean(row, _BUFFER, place, direction, STATE_DTYPE, FAST)
        if tl.load(group + _NESTEROV) != 0:
            direction = gradient + direction * momentum
    return direction


class SGD(BuiltIn, torch.optim.SGD):
    all_state_keys = ("momentum_buffer",)
    moments: ClassVar[Moments] = {"momentum_buffer": MEAN}
    kernel = Kernel(_direction, _settings)

    def state_keys(self, group: Group) -> tuple[str, ...]:
        return self.all_state_keys if group["momentum"] else ()

    def is_fused(self, group: Group, weight: Tensor) -> bool:
        is_faulty = weight.is_cpu and weight.dtype in layout.HALF_DTYPES  # torch 2.9's kernel skips most elements
        return super().is_fused(group, weight) and not is_faulty

    def starts_differently(self, entry: TableEntry) -> bool:
        """As in torch, the first gradient enters the momentum undamped."""
        return "momentum_buffer" in map(plain_key, entry.new_keys) and bool(entry.group["dampening"])

    def update(self, batch: Batch, scaling: GradientScaling) -> None:
        group, grads = batch.group, batch.gradients()
        options = {key: group[key] for key in ("weight_decay", "momentum", "nesterov", "maximize")}
        options.update(scaling.for_kernel(batch), lr=batch.lr, fused=batch.fused or None)
        buffers: list[Any] = batch.state("momentum_buffer") if group["momentum"] else [None] * len(grads)

        indices_by_dampening = defaultdict(list)
        for index, entry in enumerate(batch.entries):
            indices_by_dampening[0.0 if entry.is_first_update else group["dampening"]].append(index)
        for dampening, indices in indices_by_dampening.items():
            momenta: list[Any] = pick(buffers, indices)
            sgd(pick(batch.weights, indices), pick(grads, indices), momenta, dampening=dampening, **options)
