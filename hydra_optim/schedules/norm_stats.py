"""Norm layers that keep their running statistics, whatever `model.train()` says."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from hydra_optim.schedules.stage import THROUGHOUT, Stage
from hydra_optim.torch_private import RunningNormBase

# The hold is stored on its layer, so that it is copied with the model and the next `build` finds it.
_ATTRIBUTE = "_hydra_optim_stats_hold"


class _Hold:
    """While `active`, runs a layer's forward pass in eval mode. The layer's own mode stays the user's to set."""

    def __init__(self, layer: nn.Module):
        self.active = False
        self._leaves_eval_after = False
        self.handles = [
            layer.register_forward_pre_hook(self._before_forward),
            layer.register_forward_hook(self._after_forward, always_call=True),
        ]

    def _before_forward(self, layer: nn.Module, _inputs: Any) -> None:
        if self.active and layer.training:
            layer.training, self._leaves_eval_after = False, True

    def _after_forward(self, layer: nn.Module, _inputs: Any, _output: Any) -> None:
        if self._leaves_eval_after:
            layer.training, self._leaves_eval_after = True, False


class NormStats:
    """`grouping.freeze_norm_stats`: holds each norm layer's statistics while none of its parameters trains."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, stages: Sequence[Stage] = ()):
        """`stages` has one stage for each of the optimizer's groups, or none if all train throughout."""
        groups = optimizer.param_groups
        stage_of = {
            id(parameter): stage
            for group, stage in zip(groups, stages or [THROUGHOUT] * len(groups), strict=True)
            for parameter in group["params"]
        }
        self._stages_by_layer = {
            layer: {stage_of[id(parameter)] for parameter in parameters if id(parameter) in stage_of}
            for layer, parameters in _find_norm_layers(model).items()
        }

    def switch(self, t: int) -> None:
        """Hold or release each layer's statistics, as its parameters' stages are after `t` updates."""
        for layer, stages in self._stages_by_layer.items():
            training = [stage for stage in stages if stage.trains_at(t)]
            trains_for_good = any(stage.stop is None for stage in training)
            if trains_for_good:
                set_held(layer, None)  # it won't be held again, so it needs no hooks
            else:
                set_held(layer, not training)


def _find_norm_layers(model: nn.Module) -> dict[nn.Module, list[nn.Parameter]]:
    """Each layer with running statistics, and the parameters that decide whether it is training.

    These are its own. A layer that has none follows the nearest module around it that has some.
    """
    layers: dict[nn.Module, list[nn.Parameter]] = {}

    def visit(module: nn.Module, ancestors: list[nn.Module]) -> None:
        if isinstance(module, RunningNormBase) and module.track_running_stats:
            candidates = (list(owner.parameters()) for owner in [module, *ancestors])
            layers.setdefault(module, next(filter(None, candidates), []))
        for child in module.children():
            visit(child, [module, *ancestors])

    visit(model, [])
    return layers


def is_held(layer: nn.Module) -> bool | None:
    """Whether `layer` keeps its statistics now, or None if it has no hold."""
    hold = vars(layer).get(_ATTRIBUTE)
    return None if hold is None else hold.active


def set_held(layer: nn.Module, held: bool | None) -> None:
    """Set whether `layer` keeps its statistics.

    None removes its hooks. False leaves them on for later, since `torch.compile` wouldn't notice new ones.
    """
    attributes = vars(layer)
    if held is not None:
        if _ATTRIBUTE not in attributes:
            attributes[_ATTRIBUTE] = _Hold(layer)
        attributes[_ATTRIBUTE].active = held
    elif _ATTRIBUTE in attributes:
        hold = attributes.pop(_ATTRIBUTE)
        hold.active = False
        for handle in hold.handles:
            handle.remove()
