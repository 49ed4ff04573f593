"""Opening an optimizer that the first release pickled whole, as `torch.save(optimizer, path)` does.

A pickle holds the path of each object's class, and the object's attributes. Importing this module makes the old paths
resolve, and `upgraded` translates the attributes.
"""

import sys
from typing import Any

from hydra_optim.optimizers import algorithms, clip, penalty
from hydra_optim.optimizers.checkpoint import StateKind
from hydra_optim.optimizers.state import MASTER, MadeFor
from hydra_optim.optimizers.step import Step, StepSettings


class Slot:
    """Receives what the first release knew of a parameter: its `master`, and the `dtype` that it was updated in."""


class Scratch:
    """Receives a buffer that held nothing between two steps."""


sys.modules["hydra_optim.optimizers.kernels"] = algorithms
sys.modules["hydra_optim.optimizers.lamb"] = algorithms
sys.modules["hydra_optim.optimizers.masters"] = sys.modules[__name__]
sys.modules["hydra_optim.optimizers.scratch"] = sys.modules[__name__]
vars(clip).update(_Norm=clip.Norm, _Value=clip.Value, _Adaptive=clip.Adaptive)


def upgraded(attributes: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's pickled attributes as they are named today, whichever release wrote them."""
    if "_name" not in attributes:
        return attributes
    return {
        "_step": _upgraded_step(attributes["_step"]),
        "_kind": StateKind(attributes["_name"]),
        "_configured": attributes["_configured"],
    }


def _upgraded_step(old: Any) -> Step:
    settings = StepSettings(
        clip=old.global_clip or old.clip,
        penalty=_upgraded_penalty(old.penalty),
        master_weights=old.master_weights,
        requires_fused=old.insists,
    )
    step = Step(old.algorithm, settings)
    for param, slot in old.slots.items():
        step.made_for[param] = MadeFor(param.shape, str(slot.dtype))
        if slot.master is not None:
            step.algorithm.state[param][MASTER] = slot.master
    step.labels.align(step.algorithm.param_groups)
    return step


def _upgraded_penalty(old: Any) -> Any:
    """One class, with the switch `signs`, served as both L1 and L2."""
    if type(old) is not penalty._Penalty:
        return old
    return penalty.L1(old.coeff) if vars(old)["signs"] else penalty.L2(old.coeff)
