"""SGD and Adam, updating one batch of tensors at a time through torch's own kernels."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from hydra_optim.optimizers.clip import divide, gradients
from hydra_optim.optimizers.layout import local
from hydra_optim.optimizers.scratch import Scratch

ADAM_STATE = ("exp_avg", "exp_avg_sq", "step")


@dataclass
class Batch:
    """Tensors of one group that have gradients, and share a device and a dtype."""

    group: dict[str, Any]
    fused: bool
    mastered: bool
    sharded: bool
    params: list[Tensor] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)  # what is updated: the params, or their masters
    penalised: list[Tensor] = field(default_factory=list)  # the weights that aren't exempt

    def shards(self, tensors: list[Tensor]) -> list[Tensor]:
        return [local(tensor) for tensor in tensors] if self.sharded else tensors

    @property
    def grads(self) -> list[Tensor]:
        return self.shards(gradients(self.weights))

    @property
    def lr(self) -> Any:
        """A tensor rate stays one only where reading it would wait for an accelerator."""
        lr = self.group["lr"]
        return lr if isinstance(lr, Tensor) and self.fused and not lr.is_cpu else float(lr)


class Kernel(torch.optim.Optimizer):
    """An algorithm that can update any batch alone, and divide the gradients on its way."""

    def update(self, batch: Batch, divisor: Tensor | None, skip: Tensor | None, scratch: Scratch) -> None:
        """Update with `grad / divisor`, unless `skip` is 1. Only a fused batch is given a `skip`."""
        raise NotImplementedError

    def finish(self, skip: Tensor | None) -> None:
        """Called once a step, after the last batch."""

    def _moments(self, batch: Batch, *names: str) -> list[list[Tensor]]:
        """For each name, that state of every tensor. It is made as zeros where it is new."""
        states, wanted = [self.state[param] for param in batch.params], set(names)
        for state, weight in zip(states, batch.weights, strict=True):
            if not wanted <= state.keys():
                for name in (name for name in names if name not in state):
                    state[name] = new_counter(weight) if name == "step" else torch.zeros_like(weight)
        return [batch.shards([state[name] for state in states]) for name in names]


def new_counter(weight: Tensor) -> Tensor:
    return torch.zeros((), dtype=torch.float32, device=weight.device)


def hand_over(batch: Batch, divisor: Tensor | None) -> Tensor | None:
    """The divisor for a fused kernel. Any other needs the gradients divided beforehand."""
    if divisor is None or batch.fused:
        return divisor
    divide(batch.grads, divisor)
    return None


class SGD(Kernel, torch.optim.SGD):
    def update(self, batch: Batch, divisor: Tensor | None, skip: Tensor | None, scratch: Scratch) -> None:
        if batch.weights[0].is_cpu and batch.weights[0].element_size() < 4:
            batch.fused = False  # torch 2.9's kernel leaves most fp16 and bf16 elements where they were
        group, divisor = batch.group, hand_over(batch, divisor)
        weights, grads = batch.shards(batch.weights), batch.grads
        keys = {key: group[key] for key in ("weight_decay", "momentum", "dampening", "nesterov", "maximize")}
        buffers: list[Any] = [None] * len(weights)
        parts = [(list(range(len(weights))), keys)]
        if group["momentum"]:
            new = [self.state.get(param, {}).get("momentum_buffer") is None for param in batch.params]
            if any(new) and group["dampening"] and skip is not None and skip.item():
                return
            for param, is_new in zip(batch.params, new, strict=True):
                if is_new:
                    self.state[param].pop("momentum_buffer", None)
            (buffers,) = self._moments(batch, "momentum_buffer")
            if any(new):  # a first gradient enters its zero buffer undamped, as in torch
                parts = [
                    ([at for at, is_new in enumerate(new) if is_new], {**keys, "dampening": 0.0}),
                    ([at for at, is_new in enumerate(new) if not is_new], keys),
                ]
        common = {"lr": batch.lr, "fused": batch.fused or None, "grad_scale": divisor, "found_inf": skip}
        for indices, settings in parts:
            if indices:
                chosen = [[tensors[at] for at in indices] for tensors in (weights, grads, buffers)]
                sgd(chosen[0], chosen[1], list(chosen[2]), **common, **settings)


class Adam(Kernel, torch.optim.Adam):
    def update(self, batch: Batch, divisor: Tensor | None, skip: Tensor | None, scratch: Scratch) -> None:
        group, divisor = batch.group, hand_over(batch, divisor)
        names = ADAM_STATE + ("max_exp_avg_sq",) * group["amsgrad"]
        tensors = [batch.shards(batch.weights), batch.grads, *self._moments(batch, *names)]
        keys = {key: group[key] for key in ("weight_decay", "maximize", "decoupled_weight_decay")}
        run_adam(batch, tensors, batch.lr, divisor, skip, **keys)


def run_adam(
    batch: Batch,
    tensors: list[list[Tensor]],
    lr: Any,
    divisor: Tensor | None,
    skip: Tensor | None,
    *,
    weight_decay: float = 0.0,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
) -> None:
    """`tensors` has the lists of targets, gradients, `ADAM_STATE` and, for AMSGrad, the largest moments."""
    targets, grads, means, squares, steps, *largest = tensors
    lists = targets, grads, means, squares, largest[0] if largest else [], steps
    beta1, beta2 = batch.group["betas"]
    keys = {"beta1": beta1, "beta2": beta2, "eps": batch.group["eps"], "weight_decay": weight_decay}
    keys.update(lr=lr, amsgrad=bool(largest), maximize=maximize)
    if not batch.fused:
        adam(*lists, has_complex=targets[0].is_complex(), decoupled_weight_decay=decoupled_weight_decay, **keys)
        return
    # The kernel itself: torch's wrapper would sort the batch by device again, and count steps slowly.
    device = targets[0].device
    divisor, skip = (x if x is None else x.to(device, non_blocking=True) for x in (divisor, skip))
    keys["lr"] = lr.to(device, non_blocking=True) if isinstance(lr, Tensor) else lr
    count = torch.ones_like(steps[0]) if skip is None else 1 - skip.reshape(())
    torch._foreach_add_(steps, [count] * len(steps))
    kernel = torch._fused_adamw_ if decoupled_weight_decay else torch._fused_adam_
    kernel(*lists, grad_scale=divisor, found_inf=skip, **keys)
