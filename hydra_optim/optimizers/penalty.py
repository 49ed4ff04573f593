"""The penalties. A penalty is called with parameters, and adds to their `.grad` in place."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from hydra_optim.optimizers import layout
from hydra_optim.optimizers.clip import PerParameter, gradients
from hydra_optim.optimizers.gradient_options import stored_names_in
from hydra_optim.torch_private import foreach

__getattr__ = stored_names_in(__name__)

_PIECE = 1 << 18  # elements whose signs L1 holds at once on the CPU, which bounds its temporary memory


@dataclass
class Penalty(PerParameter):
    coeff: float

    @torch.no_grad()
    def __call__(self, params: Iterable[Tensor]) -> None:
        params = [param for param in params if param.grad is not None]
        if params:
            self._add(list(map(layout.local, gradients(params))), list(map(layout.local, params)))

    def _add(self, grads: list[Tensor], weights: list[Tensor]) -> None:
        raise NotImplementedError


class L1(Penalty):
    def _add(self, grads: list[Tensor], weights: list[Tensor]) -> None:
        if not layout.one_at_a_time(weights[0].device):
            foreach.add_(grads, foreach.sign(weights), alpha=self.coeff)
            return
        for weight, gradient in zip(weights, grads, strict=True):
            weight, gradient = torch.atleast_1d(weight, gradient)
            rows_in_piece = max(1, _PIECE * len(weight) // max(1, weight.numel()))
            pieces = zip(weight.split(rows_in_piece), gradient.split(rows_in_piece), strict=True)
            for weight_rows, gradient_rows in pieces:
                gradient_rows.add_(weight_rows.sign(), alpha=self.coeff)


class L2(Penalty):
    def _add(self, grads: list[Tensor], weights: list[Tensor]) -> None:
        foreach.add_(grads, weights, alpha=self.coeff)
