"""Errors for training that has silently stopped: parameters that nobody trains, and updates that are all skipped."""

import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from hydra_optim.errors import ConfigError, diverged, some
from hydra_optim.modules import without_wrappers
from hydra_optim.optimizers.groups import Group, parameters_in
from hydra_optim.optimizers.layout import local
from hydra_optim.optimizers.partitions import refuse_fsdp1
from hydra_optim.optimizers.step import Step
from hydra_optim.torch_private import child_modules, own_parameters, write_count

_MOST_SKIPS = 25
_MOST_SKIPS_WITH_SCALER = 100  # a GradScaler skips on purpose, until its scale is small enough

_PATIENCE = 20  # of our updates, within which something else must be seen to train a parameter
_STEPS_BETWEEN_COMPARISONS = 2  # of the model with its last survey, which costs time for every module
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}  # by size in bytes


class SkipStreak:
    """The skip flags of the latest updates. They are read only when they could make a streak that is too long."""

    def __init__(self) -> None:
        self._flags: list[Tensor] = []

    def length(self) -> int:
        """How many of the latest updates were skipped in a row. This waits for an accelerator."""
        self._flags = list(itertools.takewhile(bool, reversed(self._flags)))[::-1]
        return len(self._flags)

    def check(self, step: Step, *, has_scaler: bool) -> None:
        if not step.had_gradients:
            return
        if step.skip is None:
            self._flags.clear()
            return
        self._flags.append(step.skip)
        most = _MOST_SKIPS_WITH_SCALER if has_scaler else _MOST_SKIPS
        if len(self._flags) >= most and self.length() >= most:
            raise diverged(step.count, f"{len(self._flags)} gradients in a row weren't finite")


@dataclass
class _Suspect:
    """A parameter outside our optimizer that gets gradients, as it was when that was first seen."""

    param: Tensor
    writes: int
    checksum: Tensor
    updates: int = 0  # of ours, in which it has had a gradient since

    def has_moved(self) -> bool:
        """A write through `.data` isn't counted, and one at a learning rate of 0 changes no value."""
        return write_count(self.param) != self.writes or _checksum(self.param).item() != self.checksum.item()

    def should_move(self) -> bool:
        """Not while its loss is switched off, or a GradScaler holds its optimizer back."""
        gradient = local(self.param.grad)
        values = gradient.coalesce().values() if gradient.is_sparse else gradient
        return bool(values.any() and values.isfinite().all())


class ModelWatchdog:
    """Raises if a parameter of the model gets gradients and nothing trains it, or if nothing trains at all.

    Something trains a parameter if it moves, or if another optimizer that holds it takes a step. Walking the model
    takes too long for every step, so a step only looks for signs that the model has changed.
    """

    def __init__(self, model: nn.Module, groups: list[Group]):
        self._model = weakref.ref(model)
        self._at_build: list[Tensor] | None = list(model.parameters())  # None after the first step
        self._steps = 0
        self._idle_steps = 0  # in a row, in which all that we hold was frozen, and no other optimizer stepped
        self._suspects: dict[Tensor, _Suspect] = {}
        self._trained_elsewhere: set[Tensor] = set()
        self._listener: RemovableHandle | None = None
        self._survey(model, groups)

    def parameter_names(self) -> set[str] | None:
        """As the model has them now, frozen ones included. None if the model is gone."""
        model = self._model()
        return None if model is None else {without_wrappers(name) for name, _ in model.named_parameters()}

    def _survey(self, model: nn.Module, groups: list[Group]) -> None:
        """Find the outsiders, and copy the dicts in which the modules keep their children and parameters."""
        modules = list(model.modules())
        self._registries = [
            registry for module in modules for registry in (child_modules(module), own_parameters(module))
        ]
        self._registries_then = [dict(registry) for registry in self._registries]
        self._held = set(parameters_in(groups))
        self._held_count = sum(len(group["params"]) for group in groups)
        self._outsiders: list[Tensor] = [param for param in model.parameters() if param not in self._held]
        self._trained_elsewhere.intersection_update(self._outsiders)
        self._suspects = {param: self._suspects[param] for param in self._outsiders if param in self._suspects}

    def _has_changed(self, groups: list[Group]) -> bool:
        if sum(len(group["params"]) for group in groups) != self._held_count:
            return True
        try:
            return self._registries != self._registries_then  # quick, since Python tries identity first
        except RuntimeError:  # a parameter was replaced, so Python compared two tensors with `==`
            return True

    def check(self, step: Step) -> None:
        """Call this after each step, while the gradients are there."""
        model, groups = self._model(), step.algorithm.param_groups
        if model is None:
            return
        if step.originals.are_replaced_in(groups):
            groups = step.originals.as_groups()
        if self._steps % _STEPS_BETWEEN_COMPARISONS == 0 and self._has_changed(groups):
            self._survey(model, groups)
        if self._at_build is not None:
            _refuse_replaced_parameters(model, groups, self._at_build)
            self._at_build = None
        self._steps += 1

        is_idle = not step.had_gradients and not step.paused and not any(param.requires_grad for param in self._held)
        self._idle_steps = self._idle_steps + 1 if is_idle else 0
        with_gradients = [param for param in self._outsiders if param.grad is not None and param.requires_grad]
        unexplained = [param for param in with_gradients if param not in self._trained_elsewhere]
        untrained = [param for param in unexplained if self._is_untrained(param)]
        error = None
        if untrained:
            self._survey(model, groups)  # they may have joined a group since the last one
            error = _untrained_error(model, set(untrained) - self._held)
        elif self._idle_steps > _PATIENCE:
            error = ConfigError(
                f"All parameters of this optimizer were frozen after build, so {_PATIENCE} updates have trained "
                "nothing. Build once the model has its final form: after peft, or a trainer's peft_config."
            )
        self._listen(bool(self._suspects or is_idle) and error is None)
        if error is not None:
            raise error

    def _is_untrained(self, param: Tensor) -> bool:
        if param not in self._suspects:
            self._suspects[param] = _Suspect(param, write_count(param), _checksum(param))
        suspect = self._suspects[param]
        suspect.updates += 1
        if suspect.updates <= _PATIENCE:
            return False
        if suspect.has_moved():
            self._clear([param])
            return False
        if suspect.should_move():
            return True
        suspect.updates = 0
        return False

    def _clear(self, params: list[Tensor]) -> None:
        for param in params:
            self._trained_elsewhere.add(param)
            del self._suspects[param]

    def _listen(self, is_needed: bool) -> None:
        """While something is in doubt, have torch tell us of every optimizer's step."""
        if is_needed and self._listener is None:
            on_step = weakref.WeakMethod(self._on_any_step)  # torch's hook must not keep the model's weights alive

            def hook(optimizer: torch.optim.Optimizer, *_: Any) -> None:
                if method := on_step():
                    method(optimizer)

            self._listener = register_optimizer_step_pre_hook(hook)
        elif not is_needed and self._listener is not None:
            self._listener.remove()
            self._listener = None

    def _on_any_step(self, optimizer: torch.optim.Optimizer) -> None:
        params = parameters_in(optimizer.param_groups)
        self._clear([param for param in set(params) if param in self._suspects])
        if any(param.requires_grad for param in params):
            self._idle_steps = 0


def _checksum(param: Tensor) -> Tensor:
    """The sum of this rank's elements as integers, which changes with any bit. This doesn't wait."""
    integer = _INTEGERS.get(param.element_size(), torch.int64)
    return local(param).detach().reshape(-1).view(integer).sum(dtype=integer)


def _untrained_error(model: nn.Module, untrained: set[Tensor]) -> ConfigError | None:
    names = [without_wrappers(name) for name, param in model.named_parameters() if param in untrained]
    if not names:
        return None
    return ConfigError(
        f"Nothing trains {some(names)}: they have had gradients for {_PATIENCE} updates, and haven't moved. They were "
        "unfrozen, added or replaced after build. Build afterwards, or pass them to optimizer.add_param_group; to "
        "unfreeze on a schedule, give a rule a start. If they shouldn't train yet, call requires_grad_(False) on them."
    )


def _refuse_replaced_parameters(model: nn.Module, groups: list[Group], at_build: list[Tensor]) -> None:
    known = set(map(id, at_build))
    current = {id(param): without_wrappers(name) for name, param in model.named_parameters()}
    held = parameters_in(groups)
    gone = known - current.keys()
    if not any(id(param) in gone and param.grad is None for param in held):
        return
    new = current.keys() - known
    if new and new <= set(map(id, held)):  # the user has added the replacements
        return
    refuse_fsdp1(model.parameters())
    names = [name for identity, name in current.items() if identity in new]
    raise ConfigError(
        f"The model replaced tensors after build ({some(names) or 'some are gone'}), so the optimizer "
        "holds the old ones. Build after to_empty, fully_shard, a new head or assign=True."
    )
