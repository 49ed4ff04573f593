"""The ways to clip. A clip is called with parameters, and changes their `.grad` in place."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from hydra_optim.optimizers import layout, multi_tensor
from hydra_optim.optimizers.gradient_options import stored_names_in
from hydra_optim.optimizers.norms import norms, reduce_over_ranks, total_norm
from hydra_optim.torch_private import concatenate, foreach, sparse_values

__getattr__ = stored_names_in(__name__)

NORM_EPS = 1e-6  # as in torch's `clip_grad_norm_`

# Factors that shrink a tensor whose norm overflowed. Powers of two, so that they round nothing.
_SHRINK_FP16 = 2.0**-8
_SHRINK = 2.0**-70  # times this, no fp32 number's square overflows


class PerParameter:
    """A gradient transform that treats each parameter alone, so the step may hand them over in any batches."""


def gradients(params: Iterable[Tensor]) -> list[Tensor]:
    return [param.grad for param in params if param.grad is not None]


def _stored_elements(gradient: Tensor) -> Tensor:
    return sparse_values(gradient) if gradient.is_sparse else layout.local(gradient)


def divide(grads: list[Tensor], divisor: Tensor) -> None:
    """Divide gradients that share a device by a tensor of one element."""
    shards = [_stored_elements(gradient) for gradient in grads]
    foreach.div_(shards, divisor.to(shards[0].device, non_blocking=not shards[0].is_cpu))


@dataclass
class _NormLimit:
    max_norm: float
    norm_type: float

    def excess(self, norm: Tensor) -> Tensor:
        """What to divide a gradient of this norm by."""
        return ((norm + NORM_EPS) / self.max_norm).clamp_(min=1)


class GlobalNorm(_NormLimit):
    """Scales all gradients together.

    Our step only reads its limit and has the update's kernel divide, which saves a pass over the gradients.
    """

    def __call__(self, params: Iterable[Tensor]) -> None:
        if grads := gradients(params):
            excess = self.excess(total_norm(grads, self.norm_type))
            for gradient in grads:
                divide([gradient], excess)


class Norm(_NormLimit, PerParameter):
    """Scales each parameter's gradient alone."""

    def __call__(self, params: Iterable[Tensor]) -> None:
        grads = gradients(params)
        if not grads:
            return
        excesses = self.excess(norms(grads, self.norm_type))
        if layout.one_at_a_time(grads[0].device):
            for gradient, excess in zip(grads, excesses, strict=True):
                divide([gradient], excess)
        else:
            multi_tensor.scale_each([_stored_elements(gradient) for gradient in grads], excesses.reciprocal())


@dataclass
class Value(PerParameter):
    max_value: float

    def __call__(self, params: Iterable[Tensor]) -> None:
        if grads := [layout.local(gradient) for gradient in gradients(params)]:
            foreach.clamp_min_(grads, -self.max_value)
            foreach.clamp_max_(grads, self.max_value)


@dataclass
class Adaptive(PerParameter):
    """Limits each unit's gradient norm to `clip_factor` times its weight norm.

    A unit is one row of a matrix, one output channel of a convolution, or a whole vector.
    """

    clip_factor: float
    eps: float

    @torch.no_grad()
    def __call__(self, params: Iterable[Tensor]) -> None:
        weights, grads = [], []
        for param in params:
            if param.grad is None:
                continue
            if layout.one_at_a_time(param.device) or not _has_whole_units(param):
                self._clip_units(param, param.grad)
            else:
                weights.append(layout.local(param))
                grads.append(layout.local(param.grad))

        # Units of one length become the rows of one matrix, whichever parameter they are from.
        for indices in multi_tensor.batches(weights, _unit_length):
            length = _unit_length(weights[indices[0]])
            weight_rows = concatenate(multi_tensor.pick(weights, indices)).view(-1, length)
            with multi_tensor.as_one_vector(multi_tensor.pick(grads, indices)) as vector:
                self._clip_units(weight_rows, vector.view(-1, length))

    def _clip_units(self, weight: Tensor, gradient: Tensor) -> None:
        limit = _unit_norms(weight).clamp(min=self.eps) * self.clip_factor
        norm = _unit_norms(gradient)
        layout.local(gradient).mul_(torch.where(norm < limit, 1.0, limit / norm.clamp(min=NORM_EPS)))


def _unit_length(tensor: Tensor) -> int:
    return tensor.numel() // len(tensor) if tensor.ndim > 1 else tensor.numel()


def _has_whole_units(param: Tensor) -> bool:
    """Whether no unit is split across ranks."""
    sharding = layout.sharding_of(param)
    if sharding is None:
        return True
    _, placements = sharding
    return param.ndim > 1 and all(layout.split_dimension(placement) in (None, 0) for placement in placements)


def _unit_norms(tensor: Tensor) -> Tensor:
    """One norm for each unit that this rank holds, or holds a part of."""
    norm, sharding = _norms_of_rows(layout.local(tensor)), layout.sharding_of(tensor)
    if sharding is None or _has_whole_units(tensor):
        return norm
    squares = norm.double().square()
    reduce_over_ranks(squares, sharding, maximum=False, by_row=tensor.ndim > 1)
    return squares.sqrt().to(norm.dtype)


def _norms_of_rows(tensor: Tensor) -> Tensor:
    """A vector is one row. Where the squares overflow, the tensor is scaled down first."""
    dimensions = tuple(range(1, tensor.ndim)) if tensor.ndim > 1 else None
    norm = torch.linalg.vector_norm(tensor, dim=dimensions, keepdim=True)
    can_read_without_waiting = layout.one_at_a_time(tensor.device)
    if can_read_without_waiting and norm.isfinite().all():
        return norm
    shrink = _SHRINK_FP16 if tensor.dtype == torch.float16 else _SHRINK
    safe_norm = torch.linalg.vector_norm(tensor * shrink, dim=dimensions, keepdim=True) / shrink
    return torch.where(norm.isinf(), safe_norm, norm)
