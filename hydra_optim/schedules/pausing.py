"""Pausing parameters in a way that a later `build` or `plan` can tell from the user's own freezing, and undo."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from hydra_optim.errors import ConfigError
from hydra_optim.schedules.norm_stats import is_held, set_held

# The names of a module's own parameters that have a stage. They are stored on the module, so that they are copied
# with it: a copy of a model in its probe stage has `requires_grad` off too.
_STAGED = "_hydra_optim_staged"

_zeroing_hooks = WeakTensorKeyDictionary()  # by parameter; a copy of a parameter has no hooks


def mark_staged(model: nn.Module, parameters: Iterable[nn.Parameter]) -> None:
    staged = set(map(id, parameters))
    for module in model.modules():
        if names := [name for name, parameter in module.named_parameters(recurse=False) if id(parameter) in staged]:
            vars(module)[_STAGED] = names


def set_zeroed(parameter: nn.Parameter, zeroed: bool) -> None:
    """Set whether the backward pass gives `parameter` zeros in place of its gradient."""
    if zeroed and parameter.requires_grad and parameter not in _zeroing_hooks:
        _zeroing_hooks[parameter] = parameter.register_hook(torch.zeros_like)
    elif not zeroed and parameter in _zeroing_hooks:
        _zeroing_hooks.pop(parameter).remove()


@contextmanager
def without_earlier_stages(model: nn.Module, *, keep_changes: bool) -> Iterator[list[nn.Parameter]]:
    """Undo what an earlier `build`'s stages did to `model`, and yield the parameters that get gradients again.

    On leaving, the stages' effects and every `requires_grad` are put back. With `keep_changes`, that happens only
    after an error.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"A grouping needs the model, an nn.Module, but got a {type(model).__name__}.")
    modules, parameters = list(model.modules()), list(model.parameters())
    required_grad = [parameter.requires_grad for parameter in parameters]
    marks = {module: vars(module).pop(_STAGED) for module in modules if _STAGED in vars(module)}
    holds = {module: held for module in modules if (held := is_held(module)) is not None}
    staged = []
    for module, names in marks.items():
        staged += [parameter for name, parameter in module.named_parameters(recurse=False) if name in names]
    zeroed = [parameter for parameter in staged if parameter in _zeroing_hooks]
    resumed = [parameter for parameter in staged if not parameter.requires_grad]
    for parameter in resumed:
        parameter.requires_grad_(True)
    for parameter in zeroed:
        set_zeroed(parameter, False)
    for module in holds:
        set_held(module, None)

    restore = True
    try:
        yield resumed
        restore = not keep_changes
    finally:
        if restore:
            for parameter, requires_grad in zip(parameters, required_grad, strict=True):
                parameter.requires_grad = requires_grad
            for parameter in zeroed:
                set_zeroed(parameter, True)
            for module in modules:
                set_held(module, holds.get(module))
            for module, names in marks.items():
                vars(module)[_STAGED] = names
