"""Measuring one update: each parameter's gradient, and how far its weights moved."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hydra_optim.optimizers.layout import is_sharded, local
from hydra_optim.optimizers.norms import norms
from hydra_optim.optimizers.optimizer import Optimizer

# Of each parameter. A copy of all weights would cost as much memory as the model; a norm from this many is within
# a few percent.
_SAMPLED_WEIGHTS = 4096


@dataclass
class Squares:
    """Sums of squares, which add up over parameters and shards."""

    weights: float = 0.0
    update: float = 0.0
    gradient: float = 0.0
    has_gradient: bool = False

    def add(self, other: "Squares") -> None:
        self.weights += other.weights
        self.update += other.update
        self.gradient += other.gradient
        self.has_gradient |= other.has_gradient


class Measurement:
    """Make it before an update, call `read_gradients` once there are gradients, and `finish` after the update."""

    def __init__(self, optimizer: torch.optim.Optimizer):
        self._optimizer = optimizer
        self._parameters: list[Tensor] = [p for group in optimizer.param_groups for p in group["params"]]
        self._before = [self._sample(parameter).clone() for parameter in self._parameters]
        self._with_gradient: list[int] = []
        self._gradient_norms: Tensor | None = None

    @torch.no_grad()
    def read_gradients(self) -> None:
        """Before the step clips them in place. A closure may run again, and only its first gradients count."""
        if self._with_gradient:
            return
        self._with_gradient = [index for index, p in enumerate(self._parameters) if p.grad is not None]
        if not self._with_gradient:
            return
        self._gradient_norms = norms([self._parameters[index].grad for index in self._with_gradient])  # type: ignore[misc]
        # A GradScaler sets this where it leaves the unscaling to the optimizer.
        scale = getattr(self._optimizer, "grad_scale", None)
        if scale is not None:
            self._gradient_norms = self._gradient_norms / scale.to(self._gradient_norms.device)

    @torch.no_grad()
    def finish(self) -> dict[Tensor, Squares]:
        updates = [self._sample(p) - before for p, before in zip(self._parameters, self._before, strict=True)]
        squares = norms([*self._before, *updates]).square().view(2, -1).T  # a row a parameter
        weights_per_sample = [
            local(parameter).numel() / max(1, len(sample))
            for parameter, sample in zip(self._parameters, self._before, strict=True)
        ]
        squares = squares * squares.new_tensor(weights_per_sample)[:, None]
        _sum_over_shards(squares, self._parameters)

        measured = [Squares(weights, update) for weights, update in squares.tolist()]
        if self._gradient_norms is not None:
            for index, norm in zip(self._with_gradient, self._gradient_norms.tolist(), strict=True):
                measured[index].gradient = norm * norm
                measured[index].has_gradient = True
        return dict(zip(self._parameters, measured, strict=True))

    def _sample(self, parameter: Tensor) -> Tensor:
        """Evenly spaced weights of this rank, in at least fp32. It draws no random numbers."""
        if isinstance(self._optimizer, Optimizer) and hasattr(self._optimizer, "master_weight"):
            parameter = self._optimizer.master_weight(parameter)  # in half precision, a small update is rounded away
        weights = local(parameter).detach().reshape(-1)
        size = len(weights)
        if size > _SAMPLED_WEIGHTS:
            stride = math.ceil(size / _SAMPLED_WEIGHTS)
            while math.gcd(stride, size) > 1:  # or some columns of a matrix would never be seen
                stride += 1
            weights = weights[::stride]
        return weights.float() if weights.element_size() < 4 else weights


def _sum_over_shards(squares: Tensor, parameters: list[Any]) -> None:
    """In place. `squares` has a row for each of `parameters`."""
    rows_by_layout = defaultdict(list)
    for row, parameter in enumerate(parameters):
        if is_sharded(parameter):
            rows_by_layout[parameter.device_mesh, parameter.placements].append(row)
    for (mesh, placements), rows in rows_by_layout.items():
        part = squares[rows].to(mesh.device_type)
        for dimension, placement in enumerate(placements):
            if not placement.is_replicate():
                torch.distributed.all_reduce(part, group=mesh.get_group(dimension))
        squares[rows] = part.to(squares.device)
