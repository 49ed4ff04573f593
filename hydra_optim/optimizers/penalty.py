"""The penalties. A penalty is called with tensors, and adds to their `.grad` in place."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from hydra_optim.config.schema import factory
from hydra_optim.config.schemas import gradients as schemas
from hydra_optim.optimizers import layout
from hydra_optim.optimizers.clip import PerTensor, gradients

_PIECE = 1 << 18  # elements whose signs are held at once on the CPU


@dataclass
class _Penalty(PerTensor):
    coeff: float
    signs: bool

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


@factory(schemas.NoPenalty)
def none(s: schemas.NoPenalty) -> None:
    return None


@factory(schemas.L1)
def l1(s: schemas.L1) -> PerTensor:
    return _Penalty(s.coeff, signs=True)


@factory(schemas.L2)
def l2(s: schemas.L2) -> PerTensor:
    return _Penalty(s.coeff, signs=False)
