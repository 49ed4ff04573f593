"""Noticing when the model and its optimizer have drifted apart."""

import weakref
from typing import Any

import torch
from torch import nn

from hydra_optim.errors import ConfigError, some


class StillTheModels:
    """Checks at the first step that the model hasn't swapped its tensors, which would then never train."""

    def __init__(self, model: nn.Module):
        self._model: Any = weakref.ref(model)
        self._known = {id(parameter) for parameter in model.parameters()}

    def __call__(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        model = self._model() if self._model else None
        if model is not None:
            held = [p for group in optimizer.param_groups for p in group["params"]]
            current = {id(p): name for name, p in model.named_parameters()}
            if any(id(p) in self._known and id(p) not in current and p.grad is None for p in held):
                new = [name for key, name in current.items() if key not in self._known]
                raise ConfigError(
                    f"The model replaced tensors after build ({some(new) or 'some are gone'}), so the optimizer "
                    "holds the old ones. Build after to_empty, fully_shard, a new head or assign=True."
                )
        self._model = None
