"""The options of the config group `optimizer`: each one's keys, and its algorithm. Importing this loads no torch."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from hydra_optim.config import checks
from hydra_optim.config.option import Settings, TargetOption, key, options_in, parse, targets_in, values_of
from hydra_optim.errors import ConfigError, suggest

option = options_in("optimizer", __name__)
__getattr__ = targets_in(__name__)

# For our step, whichever the algorithm is.
STEP_KEYS = ("master_weights", "backend", "ema_decay", "ema_warmup", "state_bits", "stochastic_rounding")
_NOT_FOR_ALGORITHM = (*STEP_KEYS, "base_batch_size", "batch_scaling")
_NOT_PER_GROUP = (*_NOT_FOR_ALGORITHM, "lr", "weight_decay", "fused", "max_grad_norm", "adam_w_mode")


def _bits(value: Any) -> int:
    if str(value).strip() not in ("32", "16", "8"):
        raise checks.Invalid("must be 32, 16 or 8.")
    return int(value)


@dataclass
class OptimizerOption(Settings):
    algorithm: ClassVar[str]  # the path of a torch optimizer class, whose arguments are the option's own keys
    state_keys: ClassVar[tuple[str, ...] | None] = None  # all that a wrapped algorithm may keep for a parameter

    lr: float = key(1e-3, checks.rate, "The peak learning rate.", is_lr=True)
    weight_decay: float = key(0.0, checks.NON_NEGATIVE, "The weight decay of parameters that aren't exempt.")
    master_weights: bool = key(True, checks.flag, "Keep an fp32 copy and fp32 state of fp16 and bf16 parameters.")
    state_bits: int = key(
        32,
        _bits,
        "32, 16 or 8 bits for the moments of `sgd`, `adam`, `adamw` and `lamb`. Small tensors and embeddings keep 32.",
    )
    stochastic_rounding: bool = key(
        False, checks.flag, "With `master_weights=false`, round bf16 weights without bias, so that small updates count."
    )
    backend: str = key(
        "auto",
        checks.choice("auto", "triton", "torch"),
        "Whose kernels do the arithmetic: `auto` takes Triton's on CUDA where they can run, and torch's otherwise. "
        "`triton` is an error where they can't run, and `torch` never uses them.",
    )
    ema_decay: float | None = key(
        None,
        checks.optional(checks.number(0, 1, below=True, hint="It is the share of the old average, such as 0.9998.")),
        "Keep a moving average of the weights, for `optimizer.averaged()`. Each update moves it by `1 - ema_decay`.",
    )
    ema_warmup: bool = key(False, checks.flag, "Let the average's decay rise from 0 to `ema_decay`, as timm's does.")
    base_batch_size: int | None = key(
        None, checks.optional(checks.whole(1)), "The samples in one update that `lr` was meant for."
    )
    batch_scaling: str = key(
        "none",
        checks.choice("none", "linear", "sqrt"),
        "`linear` or `sqrt` scales every learning rate from `base_batch_size` to the actual batch.",
    )

    def check(self, where: str) -> None:
        if self.batch_scaling != "none" and self.base_batch_size is None:
            raise ConfigError(
                f"{where}.batch_scaling={self.batch_scaling} needs {where}.base_batch_size, the batch that the "
                "learning rate was meant for."
            )
        if self.ema_warmup and self.ema_decay is None:
            raise ConfigError(f"{where}.ema_warmup=true needs {where}.ema_decay, such as 0.9998.")

    @property
    def state_name(self) -> str:
        """The algorithm's name in checkpoints. Options whose state is interchangeable have the same one."""
        return self.option.removeprefix("fused_")

    @property
    def uses_muon(self) -> bool:
        return False

    def arguments(self) -> dict[str, Any]:
        """The keys that the algorithm's constructor gets."""
        return {name: value for name, value in values_of(self).items() if name not in _NOT_FOR_ALGORITHM}

    def step_arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in STEP_KEYS}

    def constructor(self) -> Callable[..., Any]:
        """Makes the algorithm from parameter groups."""
        from hydra_optim.optimizers.groups import construct_in_linear_time

        make = functools.partial(pkgutil.resolve_name(self.algorithm), **self.arguments())
        return functools.partial(construct_in_linear_time, make)

    def state_notes(self, planned: Iterable[Any]) -> list[str]:
        """For the plan: what the state of its entries will take, unless that is as in torch."""
        if self.state_bits == 32 and not self.stochastic_rounding:
            return []
        from hydra_optim.optimizers.state_size import describe_state

        return [describe_state(self, list(planned))]

    def check_rule_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """A rule's `options` in their clean form, checked as the optimizer's own keys are."""
        if not options:
            return {}
        where, values = "grouping.rules.*.options", values_of(self)
        allowed = sorted(values.keys() - _NOT_PER_GROUP)
        for name in options.keys() - allowed:
            raise ConfigError(f"{where}.{name} can't be set for one group of {self.option}. {suggest(name, allowed)}")
        merged = parse(type(self), {**values, **options}, where)
        return {name: getattr(merged, name) for name in options}

    def build(self, params: Iterable[Any], clip: Any = None, penalty: Any = None, model: Any = None) -> Any:
        from hydra_optim.optimizers import optimizer
        from hydra_optim.optimizers.groups import RULE_OPTIONS, as_groups

        if self.batch_scaling != "none":
            raise ConfigError(f"optimizer.batch_scaling={self.batch_scaling} needs hydra_optim.build, with batch_size.")
        groups = as_groups(params)
        for group in groups:
            group.update(self.check_rule_options({name: group[name] for name in group.get(RULE_OPTIONS, ())}))
        return optimizer.Optimizer(
            self.constructor(),
            groups,
            name=self.state_name,
            state_keys=self.state_keys,
            clip=clip,
            penalty=penalty,
            fused=getattr(self, "fused", None),
            model=model,
            **self.step_arguments(),
        )


@dataclass
class _Fusable(OptimizerOption):
    fused: bool | None = key(
        None,
        checks.optional(checks.flag),
        "Use a fused kernel: null where there is one, false never. With true, a parameter without one is an error.",
    )


@dataclass
class _Momentum(OptimizerOption):
    momentum: float = key(0.9, checks.BELOW_ONE, "The momentum factor.")
    nesterov: bool = key(False, checks.flag, "Use Nesterov momentum.")
    dampening: float = key(0.0, checks.UNIT, "The share of each gradient that the momentum leaves out.")

    def check(self, where: str) -> None:
        super().check(where)
        if self.nesterov and (not self.momentum or self.dampening):
            raise ConfigError(
                f"{where}.nesterov=true needs momentum and no dampening, but has momentum={self.momentum:g} "
                f"and dampening={self.dampening:g}. Set momentum=0.9 and dampening=0, or nesterov=false."
            )


@dataclass
class _AdamLike(OptimizerOption):
    betas: list[float] = key([0.9, 0.999], checks.BETAS, "The decay rates of the two running averages.")
    eps: float = key(1e-8, checks.POSITIVE, "Added to the denominator.")


@option("sgd", lr=0.1)
class SGDOption(_Fusable, _Momentum):
    """SGD with momentum, as torch's. This is also Paddle's Momentum."""

    algorithm = "hydra_optim.optimizers.algorithms.sgd.SGD"


@option("adam")
class AdamOption(_Fusable, _AdamLike):
    """Adam, as torch's: weight decay is added to the gradient."""

    algorithm = "hydra_optim.optimizers.algorithms.adam.Adam"

    amsgrad: bool = key(False, checks.flag, "Divide by the largest second moment so far.")

    @property
    def decoupled(self) -> bool:
        """Whether weight decay acts on the weights, as AdamW's does, and not through the gradient."""
        return False

    @property
    def state_name(self) -> str:
        name = "adamw" if self.decoupled else "adam"
        return f"{name} with amsgrad" if self.amsgrad else name

    def arguments(self) -> dict[str, Any]:
        arguments = super().arguments()
        arguments.pop("adam_w_mode", None)
        return {**arguments, "decoupled_weight_decay": self.decoupled}


@option("adamw", weight_decay=0.05)
class AdamWOption(AdamOption):
    """Adam with decoupled weight decay, as torch's."""

    @property
    def decoupled(self) -> bool:
        return True


@option("lamb", weight_decay=0.01, eps=1e-6)
class LambOption(_Fusable, _AdamLike):
    """LAMB, as apex's and timm's. The trust ratio applies only to parameters with weight decay."""

    algorithm = "hydra_optim.optimizers.algorithms.lamb.Lamb"

    max_grad_norm: float | None = key(
        1.0, checks.optional(checks.POSITIVE), "LAMB's own global clip, after `clip` and `penalty`; null for none."
    )


@option("fused_sgd", fused=True)
class FusedSGDOption(SGDOption):
    """apex's FusedSGD, without apex."""


@option("fused_adam", fused=True)
class FusedAdamOption(AdamOption):
    """apex's FusedAdam, without apex."""

    adam_w_mode: bool = key(True, checks.flag, "Decay as AdamW does; false decays as Adam does.")

    @property
    def decoupled(self) -> bool:
        return self.adam_w_mode


@option("fused_lamb", fused=True)
class FusedLambOption(LambOption):
    """apex's FusedLAMB, without apex."""


@option("rmsprop", lr=0.01)
class RMSpropOption(OptimizerOption):
    """RMSprop, as torch's."""

    algorithm = "torch.optim.RMSprop"
    state_keys = ("step", "square_avg", "momentum_buffer", "grad_avg")

    alpha: float = key(0.99, checks.BELOW_ONE, "The decay rate of the squared gradient's average.")
    eps: float = key(1e-8, checks.POSITIVE, "Added to the denominator.")
    momentum: float = key(0.0, checks.BELOW_ONE, "The momentum factor.")
    centered: bool = key(False, checks.flag, "Divide by the gradient's variance.")

    @property
    def state_name(self) -> str:
        name = "centered rmsprop" if self.centered else "rmsprop"
        return f"{name} with momentum" if self.momentum else name


@option("radam")
class RAdamOption(_AdamLike):
    """Rectified Adam, as torch's."""

    algorithm = "torch.optim.RAdam"
    state_keys: ClassVar[tuple[str, ...]] = ("step", "exp_avg", "exp_avg_sq")

    decoupled_weight_decay: bool = key(False, checks.flag, "Decay as AdamW does.")


@option("nadam")
class NAdamOption(RAdamOption):
    """Adam with Nesterov momentum, as torch's."""

    algorithm = "torch.optim.NAdam"
    state_keys = ("step", "exp_avg", "exp_avg_sq", "mu_product")

    momentum_decay: float = key(0.004, checks.NON_NEGATIVE, "How fast the momentum warms up.")


@option("adafactor", lr=0.01)
class AdafactorOption(OptimizerOption):
    """Adafactor, as torch's."""

    algorithm = "torch.optim.Adafactor"
    state_keys = ("step", "row_var", "col_var", "variance")

    beta2_decay: float = key(-0.8, checks.number(-1, 0), "The exponent of the second moment's decay.")
    eps: list[float | None] = key(
        [None, 1e-3],
        checks.pair(checks.optional(checks.POSITIVE), checks.POSITIVE),
        "Floors of the denominator (null: the dtype's epsilon) and of a parameter's scale.",
    )
    d: float = key(1.0, checks.number(1), "The largest root mean square of an update.")


@option("lion", lr=1e-4)
class LionOption(OptimizerOption):
    """Lion, as timm's."""

    algorithm = "hydra_optim.optimizers.algorithms.lion.Lion"

    betas: list[float] = key([0.9, 0.99], checks.BETAS, "The momentum's weight in the update, and its decay.")


@option("lars", lr=1.0)
class LarsOption(_Momentum):
    """LARS, as timm's. The trust ratio applies only to parameters with weight decay, unless `always_adapt`."""

    algorithm = "timm.optim.Lars"
    state_keys = ("momentum_buffer",)

    trust_coeff: float = key(0.001, checks.POSITIVE, "Scales the trust ratio.")
    eps: float = key(1e-8, checks.POSITIVE, "Added to the trust ratio's denominator.")
    trust_clip: bool = key(False, checks.flag, "Clip the trust ratio, as LARC does.")
    always_adapt: bool = key(False, checks.flag, "Apply the trust ratio to parameters without weight decay too.")


@option("muon", betas=[0.9, 0.95])
class MuonOption(_AdamLike):
    """timm's Muon for hidden matrices, scaled to share AdamW's learning rate; AdamW (`betas`, `eps`) for the rest."""

    algorithm = "hydra_optim.optimizers.algorithms.muon.MuonWithAdamW"
    state_keys = ("use_muon", "momentum_buffer", "step", "exp_avg", "exp_avg_sq")

    momentum: float = key(0.95, checks.BELOW_ONE, "Muon's momentum factor.")
    nesterov: bool = key(True, checks.flag, "Use Nesterov momentum in Muon.")
    ns_steps: int = key(5, checks.whole(1, 99), "The number of Newton-Schulz iterations.")

    @property
    def uses_muon(self) -> bool:
        return True


@option("timm")
class TimmOption(OptimizerOption):
    """Any optimizer in timm's registry."""

    name: str = key("adamw", checks.text, "Its name in `timm.optim.list_optimizers()`, in any letter case.")
    args: dict[str, Any] = key({}, checks.mapping, "Further arguments of its constructor.")

    @property
    def state_name(self) -> str:
        return f"timm's {self.name.strip().lower()}"

    @property
    def uses_muon(self) -> bool:
        return "muon" in self.name.lower()

    def constructor(self) -> Callable[..., Any]:
        from hydra_optim.optimizers.timm_registry import find_constructor

        return functools.partial(find_constructor(self.name, self.args), lr=self.lr, weight_decay=self.weight_decay)

    def check_rule_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return dict(options)  # only the algorithm knows its keys, so they are checked once it is made


class OptimizerTarget(TargetOption, group="optimizer"):
    """A user's own optimizer, inside our step."""

    base_batch_size = None
    uses_muon = False

    @property
    def lr(self) -> float:
        if "lr" not in self._known_keys():
            raise ConfigError("optimizer.lr is needed, since the target has no default for it.")
        return self._base_value("lr")

    @property
    def weight_decay(self) -> float:
        return self._base_value("weight_decay") if "weight_decay" in self._known_keys() else 0.0

    def state_notes(self, planned: Iterable[Any]) -> list[str]:
        return []

    def _known_keys(self) -> set[str]:
        return {*self.node.keys, *self.node.parameters}

    def _base_value(self, name: str) -> float:
        """The node's value, or else the target's default."""
        if name in self.node.keys:
            return float(checks.checked(f"optimizer.{name}", self.node.keys[name], checks.NON_NEGATIVE))
        default = self.node.parameters[name].default
        if isinstance(default, bool) or not isinstance(default, int | float):
            raise ConfigError(f"optimizer.{name} is needed, since the target has no default for it.")
        return float(default)

    def check_rule_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return dict(options)  # only the algorithm knows its keys, so they are checked once it is made

    def build(self, params: Iterable[Any], clip: Any = None, penalty: Any = None, model: Any = None) -> Any:
        import torch

        from hydra_optim.optimizers import optimizer

        node = self.node
        name = getattr(node.target, "__name__", "your own optimizer").lower()
        if getattr(node.target, "step", None) is torch.optim.LBFGS.step:
            raise ConfigError(f"optimizer._target_ is {name}, which evaluates the loss many times a step.")
        # Keys such as `master_weights` are for our step, unless the target has an argument of that name.
        step_keys = {key: node.keys[key] for key in STEP_KEYS if key in node.keys and key not in node.parameters}
        keeps_own_masters = "master_weights" in inspect.signature(node.target).parameters
        step = parse(OptimizerOption, {"master_weights": not keeps_own_masters, **step_keys}, "optimizer")
        base_values = {key: self._base_value(key) for key in ("lr", "weight_decay") if key in node.keys}
        make = functools.partial(node.without(*step_keys).instantiate(), **base_values)
        with node.reporting_bad_keys():
            built = optimizer.Optimizer(
                make, params, name=name, clip=clip, penalty=penalty, model=model, **step.step_arguments()
            )
        hidden_decay = None if "weight_decay" in self._known_keys() else built.defaults.get("weight_decay")
        if hidden_decay and all(group["weight_decay"] != hidden_decay for group in built.param_groups):
            raise ConfigError(
                f"{self.option} has a weight decay of {hidden_decay} that its signature doesn't show, so the grouping "
                f"would use 0 in its place. Set optimizer.weight_decay to {hidden_decay}, or to what you mean."
            )
        return built
