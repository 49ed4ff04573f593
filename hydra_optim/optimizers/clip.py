"""The ways to clip. A clip is called with tensors, and changes their `.grad` in place."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from hydra_optim.config.schema import targets_in
from hydra_optim.optimizers import gradient_options  # noqa: F401  (declares the options)
from hydra_optim.optimizers.layout import local
from hydra_optim.optimizers.norms import norms, total_norm

__getattr__ = targets_in(__name__)


class PerTensor:
    """An edit of gradients that treats each tensor alone, so that the step may hand them over in any batches."""


def gradients(params: Iterable[Tensor]) -> list[Tensor]:
    return [p.grad for p in params if p.grad is not None]


def divide(grads: list[Tensor], divisor: Tensor) -> None:
    """Divide gradients that share a device by a tensor of one element."""
    shards = [grad._values() if grad.is_sparse else local(grad) for grad in grads]
    torch._foreach_div_(shards, divisor.to(shards[0].device, non_blocking=not shards[0].is_cpu))


@dataclass
class _NormLimit:
    max_norm: float
    norm_type: float

    def excess(self, norm: Tensor) -> Tensor:
        """What to divide by. The 1e-6 is torch's."""
        return ((norm + 1e-6) / self.max_norm).clamp_(min=1)


class GlobalNorm(_NormLimit):
    """Inside our step this is never called: its factor goes to the kernel, which saves a pass."""

    def __call__(self, params: Iterable[Tensor]) -> None:
        if grads := gradients(params):
            excess = self.excess(total_norm(grads, self.norm_type))
            for grad in grads:
                divide([grad], excess)


class Norm(_NormLimit, PerTensor):
    def __call__(self, params: Iterable[Tensor]) -> None:
        if grads := gradients(params):
            for grad, excess in zip(grads, self.excess(norms(grads, self.norm_type)), strict=True):
                divide([grad], excess)


@dataclass
class Value(PerTensor):
    max_value: float

    def __call__(self, params: Iterable[Tensor]) -> None:
        if grads := [local(grad) for grad in gradients(params)]:
            torch._foreach_clamp_min_(grads, -self.max_value)
            torch._foreach_clamp_max_(grads, self.max_value)


@dataclass
class Adaptive(PerTensor):
    clip_factor: float
    eps: float

    def __call__(self, params: Iterable[Tensor]) -> None:
        for p in params:
            if p.grad is not None:
                limit = _unit_norms(p.detach()).clamp(min=self.eps) * self.clip_factor
                norm = _unit_norms(p.grad)
                p.grad.mul_(torch.where(norm < limit, 1.0, limit / norm.clamp(min=1e-6)))


def _unit_norms(tensor: Tensor) -> Tensor:
    """One norm for each output unit; a vector is one unit. Where squares overflow, it is scaled first."""
    dimensions = tuple(range(1, tensor.ndim)) if tensor.ndim > 1 else None
    norm = torch.linalg.vector_norm(tensor, dim=dimensions, keepdim=True)
    if tensor.is_cpu and type(norm) is Tensor and norm.isfinite().all():
        return norm
    tiny = 2.0 ** (-8 if tensor.dtype == torch.float16 else -70)
    careful = torch.linalg.vector_norm(tensor * tiny, dim=dimensions, keepdim=True) / tiny
    return torch.where(norm.isinf(), careful, norm)
