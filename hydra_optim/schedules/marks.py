"""What stages leave on a model, so that a later `build` or `plan` can tell it from the user's doing, and undo it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from hydra_optim.errors import ConfigError
from hydra_optim.footprint import add_mark, mark_on, marked, undo
from hydra_optim.upgrades import schedulers as upgrades


class StagedParameters:
    """Names a module's own parameters that have a stage, and whose `requires_grad` is therefore the stage's."""

    def __init__(self, names: list[str]):
        self.names = names

    def put_on(self, module: nn.Module) -> None:
        add_mark(module, self)

    def undo(self, module: nn.Module) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            if name in self.names:
                parameter.requires_grad_(True)


class ZeroedGradient:
    """On a parameter: the backward pass gives it zeros in place of its gradient."""

    _hook: Any = None

    def put_on(self, parameter: Any) -> None:
        add_mark(parameter, self)
        if parameter.requires_grad:
            self._hook = parameter.register_hook(torch.zeros_like)

    def undo(self, _parameter: Any) -> None:
        if self._hook is not None:
            self._hook.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # a copy of a parameter has no hooks


class StatisticsHold:
    """While `active`, runs a norm layer's forward pass in eval mode. The layer's own mode stays the user's to set."""

    def __init__(self, active: bool):
        self.active = active
        self._leaves_eval_after = False

    def put_on(self, layer: nn.Module) -> None:
        add_mark(layer, self)
        self._hooks = [
            layer.register_forward_pre_hook(self.before_forward),
            layer.register_forward_hook(self.after_forward, always_call=True),
        ]

    def undo(self, _layer: nn.Module) -> None:
        for hook in self._hooks:
            hook.remove()

    def before_forward(self, layer: nn.Module, _inputs: Any) -> None:
        if self.active and layer.training:
            layer.training, self._leaves_eval_after = False, True

    def after_forward(self, layer: nn.Module, _inputs: Any, _output: Any) -> None:
        if self._leaves_eval_after:
            layer.training, self._leaves_eval_after = True, False


_KINDS: tuple[Any, ...] = (StagedParameters, ZeroedGradient, StatisticsHold)


def set_held(layer: nn.Module, held: bool | None) -> None:
    """Set whether `layer` keeps its statistics.

    None removes its hooks. False leaves them on for later, since `torch.compile` wouldn't notice new ones.
    """
    _upgrade_marks(layer)
    hold = mark_on(layer, StatisticsHold)
    if hold is not None:
        hold.active = bool(held)  # also before it goes: a compiled graph may still have its hooks
    elif held is not None:
        StatisticsHold(held).put_on(layer)
    if held is None:
        undo(layer, StatisticsHold)


@contextmanager
def without_earlier_stages(model: nn.Module, *, keep_changes: bool) -> Iterator[list[nn.Parameter]]:
    """Undo what an earlier `build`'s stages did to `model`, and yield the parameters that get gradients again.

    On leaving, the stages' effects and every `requires_grad` are put back. With `keep_changes`, that happens only
    after an error.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"A grouping needs the model, an nn.Module, but got a {type(model).__name__}.")
    modules, parameters = list(model.modules()), list(model.parameters())
    for module in modules:
        _upgrade_marks(module)
    required_grad = [(parameter, parameter.requires_grad) for parameter in parameters]
    earlier = _take_marks([*modules, *parameters])

    restore = True
    try:
        yield [parameter for parameter, required in required_grad if parameter.requires_grad and not required]
        restore = not keep_changes
    finally:
        if restore:
            _take_marks([*modules, *parameters])
            for parameter, required in required_grad:
                parameter.requires_grad = required
            for holder, mark in earlier:
                mark.put_on(holder)


def _take_marks(holders: list[Any]) -> list[tuple[Any, Any]]:
    """Undo the marks on these modules and parameters, and return each with its holder."""
    marks = [(holder, mark) for holder in marked(holders) for kind in _KINDS if (mark := mark_on(holder, kind))]
    for holder, mark in marks:
        undo(holder, type(mark))
    return marks


def _upgrade_marks(module: nn.Module) -> None:
    """A model that an earlier release pickled has no code of ours run on loading, so its marks are upgraded here."""
    staged, held = upgrades.take_stage_marks(module)
    if staged:
        StagedParameters(staged).put_on(module)
    if held is not None:
        StatisticsHold(held).put_on(module)
