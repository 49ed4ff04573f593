"""Noticing when the model and its optimizer have drifted apart, so that a parameter would never train."""

import gc
import sys
import weakref

import torch
from torch import Tensor, nn

from hydra_optim.errors import ConfigError, some, warn
from hydra_optim.modules import without_wrappers
from hydra_optim.optimizers.groups import Group, parameters_in
from hydra_optim.optimizers.standalone import is_zero_redundancy
from hydra_optim.torch_private import child_modules, own_parameters

_STEPS_BETWEEN_COMPARISONS = 2  # of the model with its last survey, which costs time for every module


class ModelWatcher:
    """Warns of outsiders that get gradients: parameters of the model that the optimizer doesn't hold.

    Walking the model takes too long for every step, so a step only looks for signs that it has changed.
    """

    def __init__(self, model: nn.Module, groups: list[Group]):
        self._model = weakref.ref(model)
        self._at_build: list[Tensor] | None = list(model.parameters())  # None after the first step
        self._explained: set[int] = set()  # the ids of outsiders that were warned of, or have another optimizer
        self._steps = 0
        self._survey(model, groups)

    def _survey(self, model: nn.Module, groups: list[Group]) -> None:
        """Find the outsiders, and copy the dicts in which the modules keep their children and parameters."""
        modules = list(model.modules())
        self._registries = [
            registry for module in modules for registry in (child_modules(module), own_parameters(module))
        ]
        self._registries_then = [dict(registry) for registry in self._registries]
        held = set(map(id, parameters_in(groups)))
        self._held_count = len(held)
        self._outsiders = [param for param in model.parameters() if id(param) not in held]

    def _has_changed(self, groups: list[Group]) -> bool:
        if sum(len(group["params"]) for group in groups) != self._held_count:
            return True
        try:
            return self._registries != self._registries_then  # quick, since Python tries identity first
        except RuntimeError:  # a parameter was replaced, so Python compared two tensors with `==`
            return True

    def check(self, groups: list[Group]) -> None:
        """Call this while the gradients are there."""
        model = self._model()
        if model is None:
            return
        if self._steps % _STEPS_BETWEEN_COMPARISONS == 0 and self._has_changed(groups):
            self._survey(model, groups)
        if self._at_build is not None:
            self._refuse_replaced_parameters(model, groups, self._at_build)
            self._at_build = None
        self._steps += 1
        suspects = [param for param in self._outsiders if param.grad is not None and param.requires_grad]
        if suspects := [param for param in suspects if id(param) not in self._explained]:
            self._warn_unless_owned(model, suspects)

    def _refuse_replaced_parameters(self, model: nn.Module, groups: list[Group], at_build: list[Tensor]) -> None:
        known = set(map(id, at_build))
        current = {id(param): without_wrappers(name) for name, param in model.named_parameters()}
        held = parameters_in(groups)
        gone = known - current.keys()
        if not any(id(param) in gone and param.grad is None for param in held):
            return
        new = current.keys() - known
        if new and new <= set(map(id, held)):  # the user has added the replacements
            return
        names = [name for identity, name in current.items() if identity in new]
        raise ConfigError(
            f"The model replaced tensors after build ({some(names) or 'some are gone'}), so the optimizer "
            "holds the old ones. Build after to_empty, fully_shard, a new head or assign=True."
        )

    def _warn_unless_owned(self, model: nn.Module, suspects: list[nn.Parameter]) -> None:
        owned = _parameters_of_all_optimizers()
        orphans = set(map(id, suspects)) - owned
        self._explained |= orphans | owned
        names = [without_wrappers(name) for name, param in model.named_parameters() if id(param) in orphans]
        if names:
            warn(
                f"No optimizer holds {some(names)}, so they get gradients and never train. They were unfrozen, "
                "added or replaced after build. Pass them to optimizer.add_param_group, or build again; to unfreeze "
                "on a schedule, give a rule a start."
            )


def _all_optimizers() -> list[torch.optim.Optimizer]:
    """Every optimizer in this process. torch keeps no list of them, so this is slow, and for rare occasions."""
    return [found for found in gc.get_objects() if issubclass(type(found), torch.optim.Optimizer)]


def _parameters_of_all_optimizers() -> set[int]:
    gc.collect()  # an optimizer that was discarded owns nothing
    all_groups = [group for optimizer in _all_optimizers() for group in vars(optimizer).get("param_groups", [])]
    return set(map(id, parameters_in(all_groups)))


def is_inside_zero_redundancy(optimizer: torch.optim.Optimizer) -> bool:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    if "torch.distributed.optim.zero_redundancy_optimizer" not in sys.modules:
        return False
    return any(is_zero_redundancy(outer) and vars(outer).get("optim") is optimizer for outer in _all_optimizers())
