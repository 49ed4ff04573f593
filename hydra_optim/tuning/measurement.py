"""Measuring one update: each layer's gradients, and how far its weights moved."""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hydra_optim.distributed import is_sharded, local
from hydra_optim.optimizers.norms import norms
from hydra_optim.optimizers.optimizer import Optimizer

# The most weights that are sampled from one parameter. A copy of all weights would cost as much memory as the model,
# and a norm from this many is within a few percent.
_SAMPLED_WEIGHTS = 4096


@dataclass
class Squares:
    """A layer's sums of squares."""

    weights: float = 0.0
    update: float = 0.0
    gradient: float | None = None


@dataclass
class Bundle:
    """Parameters of one layer that are sampled alike, and so can share one vector. That saves most of the time."""

    layer: int  # an index into the measurement's layers
    stride: int  # one weight in this many is sampled
    parameters: list[Tensor]


class Measurement:
    """Make it before an update, call `read_gradients` once there are gradients, and `finish` after the update."""

    @torch.no_grad()
    def __init__(self, optimizer: torch.optim.Optimizer, layers: list[list[Tensor]]):
        self._optimizer = optimizer
        self._layers = layers
        self._bundles = _bundle(layers)
        self._before = [self._sample(bundle) for bundle in self._bundles]
        self._layer_of_gradient: list[int] = []
        self._gradient_norms = torch.zeros(0)

    @torch.no_grad()
    def read_gradients(self) -> None:
        """Take the gradients' norms before the step clips them. If a closure runs again, only the first call counts."""
        if self._layer_of_gradient:
            return
        gradients = []
        for layer, parameters in enumerate(self._layers):
            found = [parameter.grad for parameter in parameters if parameter.grad is not None]
            gradients += found
            self._layer_of_gradient += [layer] * len(found)
        if not gradients:
            return
        self._gradient_norms = norms(gradients)
        # A GradScaler sets this where it leaves the unscaling to the optimizer.
        scale = getattr(self._optimizer, "grad_scale", None)
        if scale is not None:
            self._gradient_norms /= scale.to(self._gradient_norms.device).reshape(())

    @torch.no_grad()
    def finish(self) -> list[Squares]:
        updates = [self._sample(bundle).sub_(self._before[index]) for index, bundle in enumerate(self._bundles)]
        layouts = [bundle.parameters[0] for bundle in self._bundles]
        weight_norms = norms(self._before, sharded_like=layouts).tolist()
        update_norms = norms(updates, sharded_like=layouts).tolist()

        measured = [Squares() for _ in self._layers]
        for bundle, weights, update in zip(self._bundles, weight_norms, update_norms, strict=True):
            measured[bundle.layer].weights += bundle.stride * weights * weights
            measured[bundle.layer].update += bundle.stride * update * update
        for layer, norm in zip(self._layer_of_gradient, self._gradient_norms.tolist(), strict=True):
            measured[layer].gradient = (measured[layer].gradient or 0) + norm * norm
        return measured

    def _sample(self, bundle: Bundle) -> Tensor:
        """A copy of evenly spaced weights of this rank, in at least fp32. It draws no random numbers."""
        weights = bundle.parameters
        if isinstance(self._optimizer, Optimizer):  # in half precision, a small update is rounded away
            weights = [self._optimizer.master_weight(parameter) for parameter in weights]
        vectors = [local(weight).flatten() for weight in weights]
        if bundle.stride > 1:
            vectors = [vector[:: bundle.stride] for vector in vectors]
        sample = torch.cat(vectors)
        return sample.float() if sample.element_size() < 4 else sample


def _bundle(layers: list[list[Any]]) -> list[Bundle]:
    alike = defaultdict(list)
    for layer, parameters in enumerate(layers):
        for parameter in parameters:
            sharding = (parameter.device_mesh, parameter.placements) if is_sharded(parameter) else None
            alike[layer, _stride(parameter.numel()), parameter.device, sharding].append(parameter)
    return [Bundle(layer, stride, parameters) for (layer, stride, *_), parameters in alike.items()]


@functools.cache
def _stride(size: int) -> int:
    stride = max(1, math.ceil(size / _SAMPLED_WEIGHTS))
    while math.gcd(stride, size) > 1:  # or some columns of a matrix would never be seen
        stride += 1
    return stride
