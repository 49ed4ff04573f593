"""Trying something out on a model, and leaving no trace."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hydra_optim.distributed import local

_PLAIN = (bool, int, float, str, Tensor, type(None))


@contextmanager
def restoring_model(model: nn.Module) -> Iterator[None]:
    """Put back weights, buffers, gradients, `requires_grad` and training modes. The copy is kept on the CPU."""
    with ExitStack() as restore:
        for module in model.modules():
            restore.callback(_restore_attributes, module, _attributes(module), set(dir(module)))
        for tensor in (*model.parameters(), *model.buffers()):
            restore.callback(_restore_values, tensor, local(tensor).detach().to("cpu", copy=True))
        for parameter in model.parameters():
            restore.callback(parameter.requires_grad_, parameter.requires_grad)
            restore.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        yield


def _attributes(module: nn.Module) -> dict[str, Any]:
    """The attributes to put back. A forward pass may replace a buffer, or a plain value such as a cache's length."""
    if isinstance(module, DistributedDataParallel):  # its other attributes track its reducer, which isn't restored
        return {"training": module.training}
    plain = {name: value for name, value in vars(module).items() if isinstance(value, _PLAIN)}
    return {**plain, **dict(module.named_buffers(recurse=False, remove_duplicate=False))}


def _restore_attributes(module: nn.Module, attributes: dict[str, Any], names_before: set[str]) -> None:
    for name, _ in list(module.named_buffers(recurse=False, remove_duplicate=False)):
        if name not in names_before:
            delattr(module, name)
        elif name not in attributes:  # torch doesn't list a buffer while it is None
            setattr(module, name, None)
    for name, value in attributes.items():
        if getattr(module, name, None) is not value:
            setattr(module, name, value)


@torch.no_grad()
def _restore_values(tensor: Tensor, saved: Tensor) -> None:
    values = local(tensor)
    if values.shape != saved.shape:  # quantization's observers resize their buffers
        values.resize_(saved.shape)
    values.copy_(saved)


@contextmanager
def restoring_random_state(devices: set[torch.device], batches: Iterable[Any]) -> Iterator[None]:
    """Put back Python's, NumPy's and torch's generators, and those of a DataLoader and its sampler."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(numpy.random.set_state, numpy.random.get_state())
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        for device in devices - {torch.device("cpu")}:
            backend = torch.get_device_module(device)
            restore.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        for owner in (batches, getattr(batches, "sampler", None)):
            generator = getattr(owner, "generator", None)
            if isinstance(generator, torch.Generator):
                restore.callback(generator.set_state, generator.get_state())
        yield
