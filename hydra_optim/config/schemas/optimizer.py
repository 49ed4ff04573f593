"""Group `optimizer`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hydra_optim.config import checks as c
from hydra_optim.config.schema import Settings, key, options_in, parse, values_of
from hydra_optim.errors import ConfigError, suggest

option = options_in("optimizer", "hydra_optim.optimizers.options")


@dataclass
class Optimizer(Settings):
    lr: float = key(1e-3, c.rate, "The peak learning rate. It is never scaled by the batch size.")
    weight_decay: float = key(0.0, c.NON_NEGATIVE, "The weight decay of tensors that aren't exempt.")
    master_weights: bool = key(True, c.flag, "Keep an fp32 copy and fp32 state of fp16 and bf16 tensors.")


@dataclass
class _Fusable(Optimizer):
    fused: bool | None = key(
        None, c.optional(c.flag), "Use torch's fused kernel: null where it can, true insists, false declines."
    )


@dataclass
class _Momentum(Optimizer):
    momentum: float = key(0.9, c.BELOW_ONE, "The momentum factor.")
    nesterov: bool = key(False, c.flag, "Use Nesterov momentum.")
    dampening: float = key(0.0, c.UNIT, "The share of each gradient that the momentum leaves out.")

    def check(self, where: str) -> None:
        if self.nesterov and (not self.momentum or self.dampening):
            raise ConfigError(
                f"{where}.nesterov=true needs momentum and no dampening, but has momentum={self.momentum:g} "
                f"and dampening={self.dampening:g}. Set momentum=0.9 and dampening=0, or nesterov=false."
            )


@dataclass
class _Moments(Optimizer):
    betas: list[float] = key([0.9, 0.999], c.BETAS, "The decay rates of the two running averages.")
    eps: float = key(1e-8, c.POSITIVE, "Added to the denominator.")


@option("sgd", lr=0.1)
class SGD(_Fusable, _Momentum):
    """SGD with momentum, as torch's. This is also Paddle's Momentum."""


@option("adam")
class Adam(_Fusable, _Moments):
    """Adam, as torch's: weight decay is added to the gradient."""

    amsgrad: bool = key(False, c.flag, "Divide by the largest second moment so far.")


@option("adamw", weight_decay=0.05)
class AdamW(Adam):
    """Adam with decoupled weight decay, as torch's."""


@option("lamb", weight_decay=0.01, eps=1e-6)
class Lamb(_Fusable, _Moments):
    """LAMB, as apex's and timm's. The trust ratio applies only to tensors with weight decay."""

    max_grad_norm: float | None = key(
        1.0, c.optional(c.POSITIVE), "LAMB's own global clip, after `clip` and `penalty`; null for none."
    )


@option("fused_sgd", fused=True)
class FusedSGD(SGD):
    """apex's FusedSGD, without apex."""


@option("fused_adam", fused=True)
class FusedAdam(Adam):
    """apex's FusedAdam, without apex."""

    adam_w_mode: bool = key(True, c.flag, "Decay as AdamW does; false decays as Adam does.")


@option("fused_lamb", fused=True)
class FusedLamb(Lamb):
    """apex's FusedLAMB, without apex."""


@option("rmsprop", lr=0.01)
class RMSprop(Optimizer):
    """RMSprop, as torch's."""

    alpha: float = key(0.99, c.BELOW_ONE, "The decay rate of the squared gradient's average.")
    eps: float = key(1e-8, c.POSITIVE, "Added to the denominator.")
    momentum: float = key(0.0, c.BELOW_ONE, "The momentum factor.")
    centered: bool = key(False, c.flag, "Divide by the gradient's variance.")


@option("radam")
class RAdam(_Moments):
    """Rectified Adam, as torch's."""

    decoupled_weight_decay: bool = key(False, c.flag, "Decay as AdamW does.")


@option("nadam")
class NAdam(RAdam):
    """Adam with Nesterov momentum, as torch's."""

    momentum_decay: float = key(0.004, c.NON_NEGATIVE, "How fast the momentum warms up.")


@option("adafactor", lr=0.01)
class Adafactor(Optimizer):
    """Adafactor, as torch's."""

    beta2_decay: float = key(-0.8, c.number(-1, 0), "The exponent of the second moment's decay.")
    eps: list[float | None] = key(
        [None, 1e-3],
        c.pair(c.optional(c.POSITIVE), c.POSITIVE),
        "Floors of the denominator (null: the dtype's epsilon) and of a tensor's scale.",
    )
    d: float = key(1.0, c.number(1), "The largest root mean square of an update.")


@option("lion", lr=1e-4)
class Lion(Optimizer):
    """Lion, as timm's."""

    betas: list[float] = key([0.9, 0.99], c.BETAS, "The momentum's weight in the update, and its decay.")


@option("lars", lr=1.0)
class Lars(_Momentum):
    """LARS, as timm's. The trust ratio applies only to tensors with weight decay, unless `always_adapt`."""

    trust_coeff: float = key(0.001, c.POSITIVE, "Scales the trust ratio.")
    eps: float = key(1e-8, c.POSITIVE, "Added to the trust ratio's denominator.")
    trust_clip: bool = key(False, c.flag, "Clip the trust ratio, as LARC does.")
    always_adapt: bool = key(False, c.flag, "Apply the trust ratio to tensors without weight decay too.")


@option("muon", betas=[0.9, 0.95])
class Muon(_Moments):
    """timm's Muon for hidden matrices, scaled to share AdamW's rate; AdamW (`betas`, `eps`) for the rest."""

    momentum: float = key(0.95, c.BELOW_ONE, "Muon's momentum factor.")
    nesterov: bool = key(True, c.flag, "Use Nesterov momentum in Muon.")
    ns_steps: int = key(5, c.whole(1, 99), "The number of Newton-Schulz iterations.")


@option("timm")
class Timm(Optimizer):
    """Any optimizer in timm's registry."""

    name: str = key("adamw", c.text, "Its name in `timm.optim.list_optimizers()`, in any letter case.")
    args: dict[str, Any] = key({}, c.mapping, "Further arguments of its constructor.")


def group_options(settings: Optimizer, options: Mapping[str, Any]) -> dict[str, Any]:
    """A rule's `options`, checked as the optimizer's own keys are."""
    if isinstance(settings, Timm):  # only its constructor knows its keys
        return dict(options)
    where, values = "grouping.rules.*.options", values_of(settings)
    allowed = sorted(set(values) - {*values_of(_Fusable()), "max_grad_norm", "adam_w_mode"})
    for name in options:
        if name not in allowed:
            raise ConfigError(
                f"{where}.{name} can't be set for one group of {settings.option}. {suggest(name, allowed)}"
            )
    merged = parse(type(settings), {**values, **options}, where)
    return {name: getattr(merged, name) for name in options}
