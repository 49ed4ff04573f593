"""What the step can still do once DeepSpeed has put stand-ins into its groups: see `hydra_optim/stand_ins.py`.

A partition has no rows and no names, and shows neither where a parameter ends nor what the other ranks hold. So only
what treats each element alone is right on it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from hydra_optim.errors import ConfigError
from hydra_optim.optimizers.clip import GlobalNorm, Value
from hydra_optim.optimizers.groups import Group, parameters_in
from hydra_optim.optimizers.penalty import L1, L2
from hydra_optim.stand_ins import is_stand_in
from hydra_optim.torch_private import is_flattened_by_fsdp1

if TYPE_CHECKING:
    from hydra_optim.optimizers.step import Step

_AVERAGE = "optimizer.ema_decay keeps an average that would never reach the model"


@dataclass
class _Original:
    group: Group  # the live one
    params: list[Tensor]
    shapes: list[torch.Size]
    exemptions: set[bool]


class Originals:
    """What the groups held when they last held the model's own parameters."""

    def __init__(self) -> None:
        self._originals: list[_Original] = []

    def note(self, groups: list[Group]) -> None:
        if any(isinstance(param, nn.Parameter) for group in groups for param in group["params"]):
            self._originals = [
                _Original(
                    group,
                    list(group["params"]),
                    [getattr(param, "ds_shape", param.shape) for param in group["params"]],
                    set(group.get("param_exempt", ())),
                )
                for group in groups
            ]

    def as_groups(self) -> list[Group]:
        return [{"params": original.params} for original in self._originals]

    def are_replaced_in(self, groups: list[Group]) -> bool:
        """Whether `groups` hold only stand-ins. Between its steps, ZeRO 3 leaves them empty."""
        return bool(self._originals) and all(is_stand_in(param) for group in groups for param in group["params"])

    def are_partitioned_in(self, groups: list[Group]) -> bool:
        if not self.are_replaced_in(groups):
            return False
        shapes = [[param.shape for param in group["params"]] for group in groups]
        are_copies = shapes == [original.shapes for original in self._originals]
        return not are_copies and all(param.ndim == 1 for param in parameters_in(groups))

    def label_partitions(self) -> None:
        """A partition has no name and no role. It is exempt if all its group's parameters are."""
        for original in self._originals:
            group = original.group
            group.pop("param_names", None)
            group.pop("param_roles", None)
            group["param_exempt"] = [original.exemptions == {True}] * len(group["params"])

    def have_mixed_exemptions(self) -> bool:
        return any(len(original.exemptions) > 1 for original in self._originals)


def refuse_fsdp1(params: Iterable[Tensor]) -> None:
    if any(map(is_flattened_by_fsdp1, params)):
        raise ConfigError(
            "FSDP1 has flattened the model's parameters, and gives the optimizer pieces of them or nothing. "
            "Shard the model with torch.distributed.fsdp.fully_shard (FSDP2), and build afterwards."
        )


def check_stand_ins(step: "Step") -> None:
    """Raise if the groups hold stand-ins on which this step would be wrong."""
    groups = step.algorithm.param_groups
    if not parameters_in(groups) or not step.originals.are_replaced_in(groups):
        return
    if step.originals.are_partitioned_in(groups):
        check_can_be_partitioned(step)
    elif step.settings.stochastic_rounding:
        raise ConfigError(
            "DeepSpeed has given the optimizer fp32 copies of the parameters, and rounds them itself, so "
            "optimizer.stochastic_rounding=true would do nothing. Remove it, or use DDP or FSDP2."
        )
    elif step.average is not None:
        raise ConfigError(
            f"DeepSpeed has given the optimizer copies of the parameters, so {_AVERAGE}. "
            "Remove it, or use DDP or FSDP2."
        )


def check_can_be_partitioned(step: "Step") -> None:
    """Raise one error that names all that would be wrong on partitions."""
    clip, penalty = step.settings.clip, step.settings.penalty
    wrong = []
    if not step.algorithm.is_elementwise:
        wrong.append(
            f"{type(step.algorithm.inner).__name__} isn't known to update each element alone, as adamw, adam, sgd and "
            "lion do (if a class of yours does, give it the attribute is_elementwise = True)"
        )
    if type(clip) is GlobalNorm and clip.norm_type == 2:
        wrong.append(
            f"clip=global_norm would measure one partition (set clip=none, and gradient_clipping: {clip.max_norm:g} "
            "in DeepSpeed's config)"
        )
    elif clip is not None and type(clip) is not Value:
        wrong.append(f"the clip {_name_of(clip)} needs whole gradients")
    if penalty is not None and type(penalty) not in (L1, L2):
        wrong.append(f"the penalty {_name_of(penalty)} needs whole parameters")
    elif penalty is not None and step.originals.have_mixed_exemptions():
        wrong.append("the penalty can't spare the exempt parameters that share a group with others")
    if step.average is not None:
        wrong.append(_AVERAGE)
    if step.settings.state_bits != 32:
        wrong.append(f"optimizer.state_bits={step.settings.state_bits} can't tell matrices from what stays in fp32")
    if step.settings.stochastic_rounding:
        wrong.append("optimizer.stochastic_rounding=true would do nothing, since DeepSpeed rounds the weights itself")
    if wrong:
        raise ConfigError(
            f"DeepSpeed's ZeRO gives the optimizer flat partitions in place of parameters, so {'; '.join(wrong)}. "
            "Change that, or shard with FSDP2."
        )


def _name_of(transform: object) -> str:
    return getattr(transform, "__name__", type(transform).__name__)
