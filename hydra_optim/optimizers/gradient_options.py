"""The options of the config groups `clip` and `penalty`. Importing this loads no torch."""

import pkgutil
from collections.abc import Callable
from typing import Any, ClassVar

from hydra_optim.config import checks
from hydra_optim.config.option import SCHEMAS, Settings, TargetOption, key, options_in, targets_in, values_of
from hydra_optim.upgrades.old_classes import old_classes_in

clip = options_in("clip", "hydra_optim.optimizers.clip", partial=False)
penalty = options_in("penalty", "hydra_optim.optimizers.penalty", partial=False)


def stored_names_in(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for `clip.py` and `penalty.py`: the `_target_` of each option, and the classes of old pickles."""
    find_target, find_old_class = targets_in(module), old_classes_in(module)
    return lambda name: find_target(name) if f"{module}.{name}" in SCHEMAS else find_old_class(name)


class _GradientOption(Settings):
    transform: ClassVar[str | None] = None  # the path of a class whose arguments are the option's keys

    def build(self) -> Any:
        if self.transform is None:
            return None
        return pkgutil.resolve_name(self.transform)(**values_of(self))


@clip("none")
class NoClip(_GradientOption):
    """No clipping."""


@clip("global_norm")
class GlobalNormOption(_GradientOption):
    """Scales all gradients together, as torch's `clip_grad_norm_`."""

    transform = "hydra_optim.optimizers.clip.GlobalNorm"

    max_norm: float = key(1.0, checks.POSITIVE, "The largest norm.")
    norm_type: float = key(2.0, checks.norm_order, "The norm's order; `inf` for the largest element.")


@clip("norm")
class NormOption(GlobalNormOption):
    """Scales each parameter's gradient alone."""

    transform = "hydra_optim.optimizers.clip.Norm"


@clip("value")
class ValueOption(_GradientOption):
    """Clamps each element, as torch's `clip_grad_value_`."""

    transform = "hydra_optim.optimizers.clip.Value"

    max_value: float = key(1.0, checks.POSITIVE, "The largest absolute value.")


@clip("adaptive")
class AdaptiveOption(_GradientOption):
    """Adaptive gradient clipping (AGC) of every parameter, as timm's `adaptive_clip_grad`."""

    transform = "hydra_optim.optimizers.clip.Adaptive"

    clip_factor: float = key(0.01, checks.POSITIVE, "The largest ratio of a unit's gradient norm to its norm.")
    eps: float = key(1e-3, checks.POSITIVE, "The floor of a unit's norm.")


@penalty("none")
class NoPenalty(_GradientOption):
    """No penalty."""


@penalty("l1")
class L1Option(_GradientOption):
    """Adds `coeff * sign(w)` to the gradient of parameters that aren't exempt from weight decay."""

    transform = "hydra_optim.optimizers.penalty.L1"

    coeff: float = key(1e-4, checks.NON_NEGATIVE, "The penalty's strength.")


@penalty("l2")
class L2Option(L1Option):
    """Adds `coeff * w` to the gradient of parameters that aren't exempt from weight decay."""

    transform = "hydra_optim.optimizers.penalty.L2"


class ClipTarget(TargetOption, group="clip"):
    """A user's own function of the parameters."""

    def build(self) -> Any:
        return self.node.instantiate()


class PenaltyTarget(ClipTarget, group="penalty"):
    """As `ClipTarget`."""
