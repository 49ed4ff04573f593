"""What the step, the back ends and the state dict ask of an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from hydra_optim.errors import ConfigError
from hydra_optim.optimizers import layout
from hydra_optim.optimizers.batch import Batch, GradientScaling, Scratch
from hydra_optim.optimizers.groups import Group, names_in, update_settings
from hydra_optim.optimizers.state import State
from hydra_optim.optimizers.state_format import Moments
from hydra_optim.optimizers.table import TableEntry, TableSettings, cannot_fuse_error

if TYPE_CHECKING:
    from hydra_optim.optimizers.backends.base import Backend, Gradients

# Counts an update of the weight average, and gives the share to move it by. That is None without an average.
CountAverage = Callable[[], float | Tensor | None]

# Switches of timm's and apex's optimizers that the built-in ones lack, each with the value at which the two agree.
_SWITCHES_WE_LACK = {
    "always_adapt": False,
    "bias_correction": True,
    "caution": False,
    "corrected_weight_decay": False,
    "decoupled_decay": False,
    "grad_averaging": True,
    "trust_clip": False,
}
_OTHERS_KEYS = {*_SWITCHES_WE_LACK, "max_lr_snapshot", "step"}


@dataclass(frozen=True)
class Kernel:
    """An algorithm's part of the Triton kernel `update`, which does all the rest and subtracts `lr * direction`.

    `direction` advances the state, and takes the arguments that `triton_kernels.update` shows. `settings` gives a
    group's numbers: the gradient's sign, the weight decay that is added to the gradient, and then the algorithm's own.
    """

    direction: Any
    settings: Callable[[Group], tuple[float, ...]]
    count_steps: Any = None  # a kernel that runs first, for an algorithm whose state has a `step`
    # For an update in two passes. The first only sums the squares of each weight and of `measured_direction`, and
    # `lr_factor` turns those sums into a factor for the second. That reads no gradient, unless the state is small.
    measured_direction: Any = None
    lr_factor: Any = None


@dataclass(frozen=True)
class Closure:
    """The user's closure, for an algorithm that may run the model again."""

    losses: list[Any]  # of its evaluations so far
    evaluate_again: Callable[[], Any]  # which also clips the new gradients


class Algorithm(ABC):
    """A rule for the update. Its `param_groups`, `state` and `defaults` are the ones that users see."""

    param_groups: list[Group]
    state: Any
    defaults: Group

    runs_on_back_ends: ClassVar[bool] = False  # whose kernels trust each tensor's address, dtype and layout
    is_elementwise = False  # so that a parameter may be updated piece by piece
    counts_idle_steps: ClassVar[bool] = False  # a parameter's `step` advances even without a gradient
    kernel: ClassVar[Kernel | None] = None

    all_state_keys: tuple[str, ...] | None = None  # all that a parameter's state may have, if that is known
    moments: ClassVar[Moments] = {}  # to allow `state_bits`: the kind of each of those keys but `step`
    takes_sparse_gradients = False
    takes_two_steps = False  # as SAM, which moves the weights, takes a second gradient there, and updates with that

    @property
    @abstractmethod
    def inner(self) -> torch.optim.Optimizer:
        """The torch optimizer that users get as `optimizer.algorithm`."""

    @property
    def max_grad_norm(self) -> float | None:
        """A limit of its own on the global L2 norm, which the step applies after the clip and the penalty."""
        return None

    def state_keys(self, group: Group) -> tuple[str, ...]:
        """The state that the table makes for a parameter in `group`, as zeros. The back ends count `step`."""
        return ()

    def is_fused(self, group: Group, weight: Tensor) -> bool:
        """Whether one of torch's fused kernels updates `weight`. Those divide the gradient and skip by themselves."""
        return False

    def starts_differently(self, entry: TableEntry) -> bool:
        """Whether the entry's next update is a first one, which follows another rule than the later ones."""
        return False

    def bind(self) -> None:  # noqa: B027
        """Called around changes to the groups, the state or the masters, for an algorithm that has a view of them."""

    def own_attribute(self, name: str) -> Any:
        """An attribute that users may reach through our optimizer."""
        raise AttributeError(f"'Optimizer' object has no attribute {name!r}")

    def own_step_with(self, closure: Closure) -> Callable[[], Any] | None:
        """The `own_step` that hands it the closure, or None if it needs none."""
        return None

    def progress_in(self, old_group: Group, old_defaults: Group, group: Group) -> Group:
        """What another optimizer of its kind has written into `old_group` while it ran, such as a step count."""
        return {}

    def lost_settings(self, saved_groups: list[Group]) -> list[str]:
        """The settings of a checkpoint that it can't follow, in words."""
        return []

    @abstractmethod
    def add_param_group(self, param_group: Group) -> None: ...

    @abstractmethod
    def set_up_group(self, group: Group, settings: TableSettings) -> None:
        """Raise unless it can train a new group."""

    @abstractmethod
    def take_step(
        self,
        backend: "Backend",
        gradients: "Gradients",
        count_average: CountAverage,
        own_step: Callable[[], Any] | None,
    ) -> None:
        """Update the weights, their masters and their averages. `own_step` replaces a wrapped optimizer's `step`."""

    @abstractmethod
    def casts_loaded_state(self, dtype_has_changed: bool) -> bool:
        """Whether a checkpoint's state is cast to the dtype of its weight."""

    @abstractmethod
    def pack(self) -> dict[str, Any]:
        """A state dict in torch's format, with the masters and averages. It shares only tensors with the live state."""

    @abstractmethod
    def restore(self, state: dict[Tensor, State], settings: list[Group], state_dict: dict[str, Any]) -> None:
        """Take `state`, and each group's `settings`, which were read from `state_dict`."""


class BuiltIn(Algorithm, torch.optim.Optimizer):
    """An algorithm that the back ends run. It needs `all_state_keys` and `update`, and may have a `kernel`."""

    runs_on_back_ends = True
    is_elementwise = True
    all_state_keys: tuple[str, ...]

    def __init_subclass__(cls) -> None:
        cls.kernel = vars(cls).get("kernel")  # an inherited one would run the parent's arithmetic

    @abstractmethod
    def update(self, batch: Batch, scaling: GradientScaling) -> None:
        """Update the batch's weights and state. Only a fused batch needs `scaling`: any other is divided already."""

    def update_in_cache(self, batch: Batch, scaling: GradientScaling, scratch: Scratch) -> None:
        """`update` on the CPU, for an algorithm that gains from a buffer of the size of one parameter."""
        self.update(batch, scaling)

    def update_together(self, batches: list[Batch], scaling: GradientScaling) -> None:
        """`update` on an accelerator, for an algorithm that can share launches between the batches."""
        for batch in batches:
            self.update(batch, scaling)

    @property
    def inner(self) -> torch.optim.Optimizer:
        return self

    def state_keys(self, group: Group) -> tuple[str, ...]:
        return self.all_state_keys

    def is_fused(self, group: Group, weight: Tensor) -> bool:
        """An algorithm that has a fused kernel has the setting `fused`."""
        return "fused" in self.defaults and group["fused"] is not False and layout.can_fuse(weight)

    def add_param_group(self, param_group: Group) -> None:
        torch.optim.Optimizer.add_param_group(self, param_group)

    def set_up_group(self, group: Group, settings: TableSettings) -> None:
        if "fused" not in self.defaults or group["fused"] is False:
            return
        named = zip(names_in([group]), group["params"], strict=True)
        unfusable = [(name, param) for name, param in named if not layout.can_fuse(param)]
        for name, param in unfusable:
            if settings.requires_fused and not param.is_meta:
                raise cannot_fuse_error(name, param)
        group["fused"] = None if unfusable else True

    def take_step(
        self,
        backend: "Backend",
        gradients: "Gradients",
        count_average: CountAverage,
        own_step: Callable[[], Any] | None,
    ) -> None:
        backend.update(self, gradients, count_average())

    def step(self, closure: Any = None) -> Any:
        raise ConfigError("Call optimizer.step(), and not optimizer.algorithm.step(), which would clip nothing.")

    def lost_settings(self, saved_groups: list[Group]) -> list[str]:
        return [
            f"{key}={not neutral} no longer applies"
            for key, neutral in _SWITCHES_WE_LACK.items()
            if key not in self.defaults and any(group.get(key, neutral) != neutral for group in saved_groups)
        ]

    def casts_loaded_state(self, dtype_has_changed: bool) -> bool:
        return True

    def pack(self) -> dict[str, Any]:
        packed = self.state_dict()
        return {**packed, "state": {index: dict(state) for index, state in packed["state"].items()}}

    def restore(self, state: dict[Tensor, State], settings: list[Group], state_dict: dict[str, Any]) -> None:
        self.state.clear()
        self.state.update(state)
        dropped = _OTHERS_KEYS - self.defaults.keys()
        for group, saved in zip(self.param_groups, settings, strict=True):
            update_settings(group, {key: value for key, value in saved.items() if key not in dropped})
