"""LAMB, with apex's meaning, built on torch's fused Adam kernel."""

import math
from typing import Any

import torch
from torch import Tensor

from hydra_optim.optimizers import layout
from hydra_optim.optimizers.kernels import ADAM_STATE, Batch, Kernel, hand_over, new_counter, run_adam
from hydra_optim.optimizers.norms import dot_norm, norms
from hydra_optim.optimizers.scratch import Scratch


class Lamb(Kernel):
    """w -= lr * (|w| / |u|) * u, where u is Adam's direction plus the weight decay.

    Adam's kernel makes u: at the rate -1, it adds its direction to a buffer that holds the weight decay.
    The global clip `max_grad_norm` arrives as part of the divisor.
    """

    def __init__(self, params: Any, **defaults: Any):
        super().__init__(params, defaults)

    def update(self, batch: Batch, divisor: Tensor | None, skip: Tensor | None, scratch: Scratch) -> None:
        group, decay = batch.group, batch.group["weight_decay"]
        weights, grads = batch.shards(batch.weights), batch.grads
        state = self._moments(batch, *ADAM_STATE)
        if not decay:  # no trust ratio: plain Adam
            run_adam(batch, [weights, grads, *state], batch.lr, hand_over(batch, divisor), skip)
        elif layout.one_at_a_time(weights[0].device) and not batch.sharded:
            self._update_on_host(batch, state, divisor, scratch)
        else:
            updates = [torch.mul(weight, decay) for weight in batch.weights] if batch.sharded else None
            updates = updates or list(torch._foreach_mul(weights, decay))
            run_adam(batch, [batch.shards(updates), grads, *state], -1.0, hand_over(batch, divisor), skip)
            size, stride = norms(batch.weights), norms(updates)
            rates = torch.where((size > 0) & (stride > 0), size / stride, 1.0) * group["lr"]
            rates = rates if skip is None else rates * (1 - skip.to(rates.device))
            steps = list(rates.to(weights[0].dtype).unbind())
            torch._foreach_addcmul_(weights, batch.shards(updates), steps, value=-1)

    def _update_on_host(
        self, batch: Batch, state: list[list[Tensor]], divisor: Tensor | None, scratch: Scratch
    ) -> None:
        """Finish each tensor while it is in cache, with its update in the one scratch buffer."""
        group, decay, lr = batch.group, batch.group["weight_decay"], float(batch.group["lr"])
        divisor = hand_over(batch, divisor)
        for at, (weight, grad) in enumerate(zip(batch.weights, batch.grads, strict=True)):
            own, size = [tensors[at] for tensors in state], dot_norm(weight)
            if batch.mastered:  # the fp32 gradient has the buffer, so the update takes its place
                grad = grad if divisor is None else grad.div_(divisor)
                update = _direction_in_place(grad, own, group).add_(weight, alpha=decay)
            else:
                dense = layout.flat(weight) is not None
                update = torch.mul(weight, decay, out=scratch.like(weight)) if dense else weight * decay
                run_adam(batch, [[tensor] for tensor in (update, grad, *own)], -1.0, divisor, None)
            stride = dot_norm(update)
            weight.add_(update, alpha=-lr * (size / stride if size > 0 and stride > 0 else 1.0))

    def finish(self, skip: Tensor | None) -> None:
        """apex and timm count steps by group, so a tensor without a gradient counts the step too."""
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is None:
                    counter = self.state[param].setdefault("step", new_counter(param))
                    counter.add_(1 if skip is None else 1 - skip.to(counter.device))


def _direction_in_place(grad: Tensor, state: list[Tensor], group: dict[str, Any]) -> Tensor:
    """Advance the moments, and overwrite `grad` with Adam's direction."""
    mean, square, step = state
    (beta1, beta2), count = group["betas"], step.add_(1).item()
    mean.lerp_(grad, 1 - beta1)
    square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    correction = math.sqrt(1 - beta2**count)
    denominator = torch.sqrt(square, out=grad).add_(group["eps"] * correction)
    return torch.div(mean, denominator, out=grad).mul_(correction / (1 - beta1**count))
