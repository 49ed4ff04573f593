"""The interface between the order of a step and its arithmetic, and the work that is the same on every back end."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hydra_optim.errors import ConfigError
from hydra_optim.optimizers import clip as clips
from hydra_optim.optimizers import multi_tensor
from hydra_optim.optimizers.algorithms.base import BuiltIn
from hydra_optim.optimizers.batch import Batch, GradientScaling
from hydra_optim.optimizers.layout import local
from hydra_optim.optimizers.state import AVERAGE, laid_out_like
from hydra_optim.optimizers.table import ParameterTable, TableEntry, with_masters
from hydra_optim.torch_private import concatenate, foreach

GradientTransform = Callable[[list[Tensor]], Any]  # a clip or a penalty


@dataclass(frozen=True)
class NormLimits:
    """Limits on the norm of all gradients together. Without any, the norm is only measured."""

    norm_type: float = 2.0
    clip: float | None = None  # `clip.max_norm`, compared with the norm plus 1e-6 as in torch
    own: float | None = None  # the algorithm's `max_grad_norm`, compared with the norm itself


@dataclass
class Gradients:
    """One step's gradients, and the work on them that is put off, to be done in the update's pass over memory.

    The gradient that the algorithm is to see is `penalty(clip(grad / early_divisor)) / divisor`. Any part may be None.
    """

    tensors: list[Tensor | None]  # for each started entry of the table
    active: list[TableEntry]  # the entries that have one
    divisor: Tensor | None
    skip: Tensor | None  # 1 if the update is to be skipped
    early_divisor: Tensor | None = None
    clip: GradientTransform | None = None
    penalty: GradientTransform | None = None
    are_in_masters: bool = False  # whether all active masters are up to date, and have fp32 gradients
    step: int = 0  # the step's number, which decides its random bits

    @property
    def transforms(self) -> list[GradientTransform]:
        return [transform for transform in (self.clip, self.penalty) if transform is not None]

    @property
    def has_users_transform(self) -> bool:
        return not all(isinstance(transform, clips.PerParameter) for transform in self.transforms)

    def apply_transforms(self, entries: list[TableEntry]) -> None:
        """For these entries, do all that comes before `divisor`."""
        divide_gradients(entries, self.early_divisor)
        if self.clip is not None:
            self.clip([entry.weight for entry in entries])
        if self.penalty is not None and (penalised := [entry.weight for entry in entries if not entry.exempt]):
            self.penalty(penalised)

    def limit(self, raw_norm: Tensor, limits: NormLimits) -> Tensor:
        """`Backend.limit_global_norm`, given the norm of the gradients as they are in memory."""
        divisor = torch.ones_like(raw_norm) if self.divisor is None else self.divisor.to(raw_norm.device)
        norm = raw_norm / divisor
        excess = torch.ones_like(norm)
        if limits.clip is not None:
            excess = torch.maximum(excess, (norm + clips.NORM_EPS) / limits.clip)
        if limits.own is not None:
            excess = torch.maximum(excess, norm / limits.own)
        self.divisor = (divisor * excess).float()

        skip = ~(norm.isfinite() & self.divisor.isfinite())
        if self.skip is not None:
            skip = skip | self.skip.to(norm.device).bool()
        self.skip = skip.float()
        return norm

    def wait_for_skip(self) -> bool:
        """Whether the update is skipped. If it isn't, no kernel needs the flag any more."""
        if self.skip is not None and self.skip.item():
            return True
        self.skip = None
        return False

    def release(self) -> None:
        """Free the masters' fp32 gradients."""
        if self.are_in_masters:
            for entry in with_masters(self.active):
                entry.weight.grad = None


class Backend(ABC):
    """Does what the step asks for, on one table of parameters. It keeps nothing of a step: that is in `Gradients`.

    A built-in algorithm runs in `update`. A wrapped one runs its own step between `apply_pending` and `finish_update`.
    """

    def __init__(self, table: ParameterTable):
        self.table = table

    @abstractmethod
    def limit_global_norm(self, gradients: Gradients, limits: NormLimits) -> Tensor:
        """Scale all gradients down to the limits, or skip the update if they aren't finite. Returns their norm."""

    @abstractmethod
    def is_known_to_skip(self, gradients: Gradients) -> bool:
        """Whether the update is skipped. Always false where the kernels read `skip` themselves, to save a wait."""

    @abstractmethod
    def update(self, algorithm: BuiltIn, gradients: Gradients, average_share: float | Tensor | None) -> None:
        """Run the algorithm, round the masters into the weights, and move each average by `average_share`."""

    def collect(self, scaling: GradientScaling) -> Gradients:
        """The gradients for one step, with a GradScaler's scale and flag."""
        return Gradients(*self.table.collect_gradients(), scaling.divisor, scaling.skip)

    def transform(
        self, gradients: Gradients, clip: GradientTransform | None, penalty: GradientTransform | None
    ) -> None:
        """Queue a clip, and then a penalty for the parameters that aren't exempt. Call this at most once a step."""
        gradients.early_divisor, gradients.divisor = gradients.divisor, None
        gradients.clip, gradients.penalty = clip, penalty

    def apply_pending(self, gradients: Gradients) -> None:
        """Do all the work that was put off, so that each weight's `.grad` is what the algorithm is to see."""
        self.load_into_masters(gradients)
        gradients.apply_transforms(gradients.active)
        if gradients.has_users_transform and self.table.algorithm.runs_on_back_ends:
            _check_replaced_gradients(gradients.active)
        divide_gradients(gradients.active, gradients.divisor)
        gradients.early_divisor = gradients.clip = gradients.penalty = gradients.divisor = None

    def load_into_masters(self, gradients: Gradients) -> None:
        """Once a step: refresh the active masters, and give each an fp32 copy of its parameter's gradient."""
        if gradients.are_in_masters:
            return
        gradients.are_in_masters = True
        entries = with_masters(gradients.active)
        self.refresh_masters(entries)
        for entry in entries:
            entry.weight.grad = torch.empty_like(entry.weight)
        _copy_each([entry.weight.grad for entry in entries], [entry.param.grad for entry in entries])

    def refresh_masters(self, entries: list[TableEntry]) -> None:
        """Copy into the masters whatever the user has written to the weights since the last step.

        Writes through `.data` leave no trace but the values, so the weights are compared with the rounded masters.
        """
        params, masters = [local(entry.param) for entry in entries], [local(entry.weight) for entry in entries]
        for indices in multi_tensor.batches(params):
            current = concatenate(multi_tensor.pick(params, indices))
            with multi_tensor.as_one_vector(multi_tensor.pick(masters, indices)) as master:
                torch.where(master.to(current.dtype) == current, master, current, out=master)

    def finish_update(self, gradients: Gradients, average_share: float | Tensor | None) -> None:
        round_masters_into_weights(gradients.active)
        self.move_averages(gradients, average_share)

    def move_averages(self, gradients: Gradients, share: float | Tensor | None) -> None:
        if share is None:
            return
        started = self.table.started
        if len(gradients.active) < len(started):  # the averages of parameters without a gradient move too
            self.refresh_masters(with_masters(set(started).difference(gradients.active)))
        averages = [local(entry.state[AVERAGE]) for entry in started]
        multi_tensor.move_towards(averages, [local(entry.weight) for entry in started], share)


def batches_of(entries: list[TableEntry]) -> list[Batch]:
    entries_by_kind = defaultdict(list)
    for entry in entries:
        entries_by_kind[entry.group_index, entry.param.device, entry.param.dtype, entry.fused].append(entry)
    return [Batch(entries) for entries in entries_by_kind.values()]


def count_steps(table: ParameterTable, gradients: Gradients) -> None:
    """Advance the step counters, unless the update is skipped."""
    for device, entries in table.counting.items():
        if len(gradients.active) < len(table.entries):
            entries = [entry for entry in entries if entry.counts_idle_steps or entry.param.grad is not None]
        if counters := [entry.state["step"] for entry in entries]:
            count = torch.ones_like(counters[0]) if gradients.skip is None else 1 - gradients.skip.to(device)
            foreach.add_(counters, [count] * len(counters))


def divide_unless_fused(batch: Batch, scaling: GradientScaling) -> None:
    if scaling.divisor is not None and not batch.fused:
        clips.divide(batch.gradients(), scaling.divisor)


def divide_gradients(entries: list[TableEntry], divisor: Tensor | None) -> None:
    if divisor is None:
        return
    grads = clips.gradients(entry.weight for entry in entries)
    for indices in multi_tensor.batches(grads):
        clips.divide(multi_tensor.pick(grads, indices), divisor)


def round_masters_into_weights(entries: list[TableEntry]) -> None:
    entries = with_masters(entries)
    _copy_each([entry.param for entry in entries], [entry.weight for entry in entries])


def _copy_each(targets: list[Any], sources: list[Any]) -> None:
    targets, sources = list(map(local, targets)), list(map(local, sources))
    for indices in multi_tensor.batches(targets):
        foreach.copy_(multi_tensor.pick(targets, indices), multi_tensor.pick(sources, indices))


def _check_replaced_gradients(entries: list[TableEntry]) -> None:
    """A user's own transform may have put other tensors into `.grad`, which our kernels have to be able to read."""
    for entry in entries:
        weight = entry.weight
        if weight.grad is None:
            raise ConfigError(f"The clip or penalty removed the gradient of {entry.name}. It may only change it.")
        weight.grad = laid_out_like(weight.grad, weight, weight.dtype)
