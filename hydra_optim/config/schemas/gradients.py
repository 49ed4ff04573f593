"""Groups `clip` and `penalty`."""

from hydra_optim.config import checks as c
from hydra_optim.config.schema import Settings, key, options_in

clip = options_in("clip", "hydra_optim.optimizers.clip", partial=False)
penalty = options_in("penalty", "hydra_optim.optimizers.penalty", partial=False)


@clip("none")
class NoClip(Settings):
    """No clipping."""


@clip("global_norm")
class GlobalNorm(Settings):
    """Scales all gradients together, as torch's `clip_grad_norm_`."""

    max_norm: float = key(1.0, c.POSITIVE, "The largest norm.")
    norm_type: float = key(2.0, c.norm_order, "The norm's order; `inf` for the largest element.")


@clip("norm")
class Norm(GlobalNorm):
    """Scales each tensor's gradient alone."""


@clip("value")
class Value(Settings):
    """Clamps each element, as torch's `clip_grad_value_`."""

    max_value: float = key(1.0, c.POSITIVE, "The largest absolute value.")


@clip("adaptive")
class Adaptive(Settings):
    """Adaptive gradient clipping (AGC) of every tensor, as timm's `adaptive_clip_grad`."""

    clip_factor: float = key(0.01, c.POSITIVE, "The largest ratio of a unit's gradient norm to its norm.")
    eps: float = key(1e-3, c.POSITIVE, "The floor of a unit's norm.")


@penalty("none")
class NoPenalty(Settings):
    """No penalty."""


@penalty("l1")
class L1(Settings):
    """Adds `coeff * sign(w)` to the gradient of tensors that aren't exempt from weight decay."""

    coeff: float = key(1e-4, c.NON_NEGATIVE, "The penalty's strength.")


@penalty("l2")
class L2(L1):
    """Adds `coeff * w` to the gradient of tensors that aren't exempt from weight decay."""
