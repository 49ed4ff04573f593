"""What the CPU's back end and the multi-tensor one share: updating batches through torch's own kernels."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from hydra_optim.errors import ConfigError
from hydra_optim.optimizers import algorithms, batching, layout
from hydra_optim.optimizers.backends.base import Backend, NormLimits
from hydra_optim.optimizers.clip import NORM_EPS, PerParameter, divide, gradients
from hydra_optim.optimizers.state import AVERAGE, laid_out_like
from hydra_optim.optimizers.table import Entry, Table
from hydra_optim.torch_private import foreach, fused_adam_, fused_adamw_


class Batch:
    """Parameters that one call of a kernel updates: they have gradients, and share a group, device and dtype."""

    def __init__(self, entries: list[Entry]):
        self.entries = entries
        self.group, self.fused, self.has_masters = entries[0].group, entries[0].fused, entries[0].has_master
        self.params = [layout.local(entry.param) for entry in entries]
        self.weights = [layout.local(entry.weight) for entry in entries]
        self.device = self.weights[0].device

    def raw_gradients(self) -> list[Tensor]:
        """The parameters' gradients, as the backward pass left them."""
        return [layout.local(entry.param.grad) for entry in self.entries]

    def gradients(self) -> list[Tensor]:
        """The gradients of the weights that are updated. A master's is in fp32."""
        return [layout.local(entry.weight.grad) for entry in self.entries]

    def state(self, key: str) -> list[Tensor]:
        return [layout.local(entry.state[key]) for entry in self.entries]

    @property
    def lr(self) -> Any:
        """The learning rate as a float, or as a tensor where a fused kernel takes one and reading it would wait."""
        lr = self.group["lr"]
        stays_tensor = isinstance(lr, Tensor) and self.fused and not lr.is_cpu
        return lr.to(self.device, non_blocking=True) if stays_tensor else float(lr)


class TorchKernels(Backend):
    """The base of all back ends.

    An algorithm that isn't built in runs its own `step` between `apply_pending` and `finish_update`.
    """

    def __init__(self, table: Table):
        super().__init__(table)
        self.active: list[Entry] = []  # the entries that have a gradient
        self.batches: list[Batch] = []
        self.masters_loaded = False  # whether all active masters are up to date, and have fp32 gradients

    @abstractmethod
    def _gradient_norm(self, norm_type: float) -> Tensor:
        """The norm of all gradients as they are in memory."""

    @abstractmethod
    def refresh_masters(self, entries: list[Entry]) -> None:
        """Copy into the masters whatever the user has written to the weights since the last step.

        Writes through `.data` leave no trace but the values, so the weights are compared with the rounded masters.
        """

    def begin(self, loss_scale: Tensor | None, found_inf: Tensor | None) -> bool:
        has_gradients = super().begin(loss_scale, found_inf)
        pairs = zip(self.table.started, self.gradients, strict=True)
        active = [entry for entry, gradient in pairs if gradient is not None]
        if active != self.active:
            self.active = active
            self._make_batches()
        return has_gradients

    def _make_batches(self) -> None:
        entries_by_kind = defaultdict(list)
        for entry in self.active:
            entries_by_kind[entry.group_index, entry.param.device, entry.param.dtype, entry.fused].append(entry)
        self.batches = [Batch(entries) for entries in entries_by_kind.values()]

    def end(self) -> None:
        super().end()
        if self.masters_loaded:
            for entry in with_masters(self.active):
                entry.weight.grad = None
        self.masters_loaded = False

    def limit_global_norm(self, limits: NormLimits) -> Tensor:
        if self.clip is not None or self.penalty is not None:
            self.apply_pending()
        norm = self._gradient_norm(limits.norm_type)
        divisor = torch.ones_like(norm) if self.divisor is None else self.divisor.to(norm.device)
        norm = norm / divisor
        excess = torch.ones_like(norm)
        if limits.clip is not None:
            excess = torch.maximum(excess, (norm + NORM_EPS) / limits.clip)
        if limits.lamb is not None:
            excess = torch.maximum(excess, norm / limits.lamb)
        self.divisor = (divisor * excess).float()

        skip = ~(norm.isfinite() & self.divisor.isfinite())
        if self.skip is not None:
            skip = skip | self.skip.to(norm.device).bool()
        self.skip = skip.float()
        return norm

    def apply_pending(self) -> None:
        """Do all the work that was put off, so that each weight's `.grad` is what the algorithm is to see."""
        self._load_masters()
        self._apply_transforms(self.active)
        are_ours = isinstance(self.clip, PerParameter | None) and isinstance(self.penalty, PerParameter | None)
        if not are_ours:
            self._check_replaced_gradients()
        _divide_gradients(self.active, self.divisor)
        self.early_divisor = self.clip = self.penalty = self.divisor = None

    def _check_replaced_gradients(self) -> None:
        """A user's own transform may have put other tensors into `.grad`, which our kernels have to be able to read."""
        if not isinstance(self.table.algorithm, algorithms.BuiltIn):
            return
        for entry in self.active:
            weight = entry.weight
            if weight.grad is None:
                raise ConfigError(f"The clip or penalty removed the gradient of {entry.name}. It may only change it.")
            weight.grad = laid_out_like(weight.grad, weight, weight.dtype)

    def _load_masters(self) -> None:
        """Once a step: refresh the active masters, and give each an fp32 copy of its parameter's gradient."""
        if self.masters_loaded:
            return
        self.masters_loaded = True
        entries = with_masters(self.active)
        self.refresh_masters(entries)
        for entry in entries:
            entry.weight.grad = torch.empty_like(entry.weight)
        copy_each([entry.weight.grad for entry in entries], [entry.param.grad for entry in entries])

    def _apply_transforms(self, entries: list[Entry]) -> None:
        _divide_gradients(entries, self.early_divisor)
        if self.clip is not None:
            self.clip([entry.weight for entry in entries])
        if self.penalty is not None:
            penalised = [entry.weight for entry in entries if not entry.exempt]
            if penalised:
                self.penalty(penalised)

    def finish_update(self, average_share: float | Tensor | None) -> None:
        """Round the masters into the weights, and move the averages."""
        round_masters_into_weights(self.active)
        self._move_averages(average_share)

    def _move_averages(self, share: float | Tensor | None) -> None:
        if share is None:
            return
        started = self.table.started
        if len(self.active) < len(started):  # the averages of parameters without a gradient move too
            self.refresh_masters(with_masters(set(started).difference(self.active)))
        averages = [layout.local(entry.state[AVERAGE]) for entry in started]
        batching.move_towards(averages, [layout.local(entry.weight) for entry in started], share)

    def _count_steps(self) -> None:
        """Advance the step counters, except those that torch's unfused Adam advances itself."""
        if isinstance(self.table.algorithm, algorithms.SGD):
            return
        counting = [entry for entry in self.active if entry.fused]
        if len(self.active) < len(self.table.entries):
            counting += [entry for entry in self.table.entries if entry.counts_idle_steps and entry.param.grad is None]
        counters = [entry.state["step"] for entry in counting]
        for indices in batching.batches(counters):
            batch = batching.pick(counters, indices)
            count = torch.ones_like(batch[0]) if self.skip is None else 1 - self.skip.to(batch[0].device)
            foreach.add_(batch, [count] * len(batch))

    def _run_sgd_or_adam(self, batch: Batch) -> None:
        group = batch.group
        if isinstance(self.table.algorithm, algorithms.SGD):
            self._run_sgd(batch)
        elif isinstance(self.table.algorithm, algorithms.Lamb):  # without weight decay, LAMB is plain Adam
            self._run_adam(batch, batch.weights, batch.lr)
        else:
            options = {key: group[key] for key in ("weight_decay", "decoupled_weight_decay", "maximize", "amsgrad")}
            self._run_adam(batch, batch.weights, batch.lr, **options)

    def _scaling_for_kernel(self, batch: Batch, grads: list[Tensor]) -> dict[str, Tensor | None]:
        """The arguments that make a fused kernel divide and skip. An unfused one has none, so divide `grads` here."""
        if not batch.fused:
            if self.divisor is not None:
                divide(grads, self.divisor)
            return {}
        scaling = {"grad_scale": self.divisor, "found_inf": self.skip}
        is_async = batch.device.type != "cpu"  # a copy to the CPU has to be waited for
        return {
            key: value.to(batch.device, non_blocking=is_async) for key, value in scaling.items() if value is not None
        }

    def _run_sgd(self, batch: Batch) -> None:
        group, grads = batch.group, batch.gradients()
        options = {key: group[key] for key in ("weight_decay", "momentum", "nesterov", "maximize")}
        options.update(self._scaling_for_kernel(batch, grads), lr=batch.lr, fused=batch.fused or None)
        buffers: list[Any] = batch.state("momentum_buffer") if group["momentum"] else [None] * len(grads)

        indices_by_dampening = defaultdict(list)
        for index, entry in enumerate(batch.entries):
            dampening = 0.0 if entry.is_undamped else group["dampening"]
            indices_by_dampening[dampening].append(index)
        for dampening, indices in indices_by_dampening.items():
            weights = batching.pick(batch.weights, indices)
            momenta: list[Any] = batching.pick(buffers, indices)
            sgd(weights, batching.pick(grads, indices), momenta, dampening=dampening, **options)

    def _run_adam(
        self,
        batch: Batch,
        targets: list[Tensor],
        lr: Any,
        *,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        amsgrad: bool = False,
    ) -> None:
        """Advance the batch's state, and subtract `lr` times Adam's direction from `targets`."""
        grads = batch.gradients()
        scaling: dict[str, Any] = self._scaling_for_kernel(batch, grads)
        largest_squares = batch.state("max_exp_avg_sq") if amsgrad else []
        lists = targets, grads, batch.state("exp_avg"), batch.state("exp_avg_sq"), largest_squares, batch.state("step")
        beta1, beta2 = batch.group["betas"]
        options = {"lr": lr, "beta1": beta1, "beta2": beta2, "eps": batch.group["eps"]}
        options.update(weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize)
        if batch.fused:
            # The kernel itself: torch's wrapper would sort the batch by device again, and count steps slowly.
            kernel: Any = fused_adamw_ if decoupled_weight_decay else fused_adam_
            kernel(*lists, **scaling, **options)
        else:
            has_complex = targets[0].is_complex()
            adam(*lists, has_complex=has_complex, decoupled_weight_decay=decoupled_weight_decay, **options)

    def _needs_trust_ratio(self, group: dict[str, Any]) -> bool:
        return isinstance(self.table.algorithm, algorithms.Lamb) and bool(group["weight_decay"])


def with_masters(entries: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.has_master]


def copy_each(targets: list[Any], sources: list[Any]) -> None:
    targets, sources = list(map(layout.local, targets)), list(map(layout.local, sources))
    for indices in batching.batches(targets):
        foreach.copy_(batching.pick(targets, indices), batching.pick(sources, indices))


def round_masters_into_weights(entries: list[Entry]) -> None:
    entries = with_masters(entries)
    copy_each([entry.param for entry in entries], [entry.weight for entry in entries])


def _divide_gradients(entries: list[Entry], divisor: Tensor | None) -> None:
    if divisor is None:
        return
    grads = gradients(entry.weight for entry in entries)
    for indices in batching.batches(grads):
        divide(batching.pick(grads, indices), divisor)
