"""The penalties. A penalty is called with tensors, and adds to their `.grad` in place."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from hydra_optim.config.schema import targets_in
from hydra_optim.optimizers import (
    gradient_options,  # noqa: F401  (declares the options)
    layout,
)
from hydra_optim.optimizers.clip import PerTensor, gradients

__getattr__ = targets_in(__name__)

_PIECE = 1 << 18  # elements whose signs are held at once on the CPU


@dataclass
class _Penalty(PerTensor):
    coeff: float
    signs: ClassVar[bool]

    @torch.no_grad()
    def __call__(self, params: Iterable[Tensor]) -> None:
        params = [p for p in params if p.grad is not None]
        weights, grads = [layout.local(p) for p in params], [layout.local(g) for g in gradients(params)]
        if not weights:
            return
        if not (self.signs and layout.one_at_a_time(weights[0].device)):
            torch._foreach_add_(grads, torch._foreach_sign(weights) if self.signs else weights, alpha=self.coeff)
            return
        for weight, grad in zip(weights, grads, strict=True):
            weight, grad = torch.atleast_1d(weight, grad)
            rows = max(1, _PIECE * len(weight) // max(1, weight.numel()))
            for some_weights, some_grads in zip(weight.split(rows), grad.split(rows), strict=True):
                some_grads.add_(some_weights.sign(), alpha=self.coeff)


class L1(_Penalty):
    signs = True


class L2(_Penalty):
    signs = False
