"""The interface between the order of a step and its arithmetic."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hydra_optim.optimizers.table import Table

GradientTransform = Callable[[list[Tensor]], Any]  # a clip or a penalty


@dataclass(frozen=True)
class NormLimits:
    """Limits on the norm of all gradients together. Without any, the norm is only measured."""

    norm_type: float = 2.0
    clip: float | None = None  # `clip.max_norm`, compared with the norm plus 1e-6 as in torch
    lamb: float | None = None  # LAMB's `max_grad_norm`, compared with the norm itself


class Backend(ABC):
    """Does what the step asks for, on one table of parameters.

    A back end puts work off until `update`, where it can be done in the same pass over memory. So during a step,
    the gradient that the algorithm is to see is

        penalty(clip(grad / early_divisor)) / divisor

    where any part may be None. Divisors and `skip` are tensors, so that an accelerator needn't be waited for.
    """

    def __init__(self, table: Table):
        self.table = table
        self.gradients: list[Tensor | None] = []  # for each started entry
        self.early_divisor: Tensor | None = None
        self.clip: GradientTransform | None = None
        self.penalty: GradientTransform | None = None
        self.divisor: Tensor | None = None
        self.skip: Tensor | None = None  # not zero if the update is to be skipped

    def begin(self, loss_scale: Tensor | None, found_inf: Tensor | None) -> bool:
        """Take the gradients, and a GradScaler's scale and flag. Returns whether there are any gradients."""
        self.gradients = self.table.collect_gradients()
        self.divisor, self.skip = loss_scale, found_inf
        return any(gradient is not None for gradient in self.gradients)

    def transform(self, clip: GradientTransform | None, penalty: GradientTransform | None) -> None:
        """Queue a clip, and then a penalty for the parameters that aren't exempt. Call this at most once a step."""
        self.early_divisor, self.divisor = self.divisor, None
        self.clip, self.penalty = clip, penalty

    def end(self) -> None:
        """Let go of all that belongs to one step, however it ended."""
        self.gradients = []
        self.early_divisor = self.clip = self.penalty = self.divisor = self.skip = None

    @abstractmethod
    def limit_global_norm(self, limits: NormLimits) -> Tensor:
        """Scale all gradients down to the limits, or skip the update if they aren't finite. Returns their norm."""

    @abstractmethod
    def is_known_to_skip(self) -> bool:
        """Whether the update is skipped. Always false where the kernels read `skip` themselves, to save a wait."""

    @abstractmethod
    def update(self, average_share: float | Tensor | None) -> None:
        """Run the built-in algorithm, round masters into the weights, and move each average by `average_share`."""
