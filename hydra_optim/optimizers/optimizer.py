"""The optimizer that users hold. It shares its groups and state with the algorithm inside it."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hydra_optim import torch_private
from hydra_optim.errors import ConfigError, require_version, suggest, warn
from hydra_optim.optimizers import partitions, self_check
from hydra_optim.optimizers import state_dict as state_dicts
from hydra_optim.optimizers.algorithms.base import Algorithm
from hydra_optim.optimizers.algorithms.wrapped import Wrapped, is_zero_redundancy
from hydra_optim.optimizers.average import WeightAverage
from hydra_optim.optimizers.backends.base import GradientTransform
from hydra_optim.optimizers.batch import GradientScaling
from hydra_optim.optimizers.clip import GlobalNorm
from hydra_optim.optimizers.groups import RULE_OPTIONS, Group, as_added_group, as_groups, check_labels, parameters_in
from hydra_optim.optimizers.replicas import ddp_around
from hydra_optim.optimizers.saved_state import settings_of
from hydra_optim.optimizers.state import MASTER, MadeFor
from hydra_optim.optimizers.step import Step, StepSettings, is_capturing
from hydra_optim.optimizers.watchdog import ModelWatchdog, SkipStreak
from hydra_optim.stand_ins import continues_update
from hydra_optim.upgrades.optimizers import upgrade_pickled_optimizer

_PICKLE_VERSION = 1
_STEP_SETTINGS = ("clip", "penalty", "master_weights", "requires_fused", "backend", "state_bits", "stochastic_rounding")


class Optimizer(torch_private.UnscalingOptimizer):
    """A torch optimizer whose `step` also unscales, clips, adds a penalty, and keeps masters and a weight average.

    `hydra_optim.build` makes one from a config.

    Args:
        make: Makes the algorithm, a torch optimizer, from parameter groups.
        params: Parameters or parameter groups, as torch takes them.
        name: The algorithm's name in checkpoints and messages.
        state_keys: All keys that a wrapped algorithm may keep for a parameter. They identify a plain checkpoint.
        clip: Called with parameters, to clip their gradients in place.
        penalty: Called with the parameters that aren't exempt, to add to their gradients in place.
        model: Needed to average running statistics, and to notice parameters that nothing trains.

    The other arguments are the config keys `optimizer.*` of the same names.
    """

    _watchdog: ModelWatchdog | None  # None without a model, as in a copy

    def __init__(
        self,
        make: Callable[[list[Group]], torch.optim.Optimizer],
        params: Iterable[Any],
        *,
        name: str,
        state_keys: tuple[str, ...] | None = None,
        master_weights: bool = True,
        clip: GradientTransform | None = None,
        penalty: GradientTransform | None = None,
        fused: bool | None = None,
        backend: str = "auto",
        ema_decay: float | None = None,
        ema_warmup: bool = False,
        state_bits: int = 32,
        stochastic_rounding: bool = False,
        model: torch.nn.Module | None = None,
    ):
        for key, transform in (("clip", clip), ("penalty", penalty)):
            if transform is not None and not callable(transform):
                raise ConfigError(f"{key}={transform!r} can't be called. Pass an instantiated {key} node.")
        groups = as_groups(params)
        check_labels(groups)
        set_by_rules = {key for group in groups for key in group.pop(RULE_OPTIONS, ())}
        inner = make(groups)
        if not isinstance(inner, torch.optim.Optimizer):
            raise ConfigError(f"optimizer._target_ gave a {type(inner).__name__}, not a torch optimizer.")
        _check_group_keys(inner, set_by_rules, name)

        settings = StepSettings(clip, penalty, master_weights, fused is True, backend, state_bits, stochastic_rounding)
        settings.state_format.check_algorithm(inner, name, master_weights)
        settings.state_format.check_weights(parameters_in(inner.param_groups))
        average = None if ema_decay is None else WeightAverage(ema_decay, ema_warmup, model)
        built = state_dicts.AsBuilt(name, group_count=len(inner.param_groups))
        self._assemble(_as_algorithm(inner, state_keys), settings, average, built)
        for group in self.param_groups:
            self._set_up_group(group)
        if backend == "triton":
            self._step.choice()  # raises now, and not in the first step, if Triton can't run
        if model is not None:
            self._watchdog = ModelWatchdog(model, self.param_groups)
            self.follow_ddp(model)
        elif self._needs_global_norm() and "torch.distributed.optim.zero_redundancy_optimizer" in sys.modules:
            _watch_for_zero_redundancy()
        if penalty is not None and any(group.get("weight_decay") for group in self.param_groups):
            warn("A penalty comes on top of weight decay here. For the penalty alone, set optimizer.weight_decay=0.")

    def _assemble(
        self, algorithm: Algorithm, settings: StepSettings, average: WeightAverage | None, built: state_dicts.AsBuilt
    ) -> None:
        """In place of torch's constructor, which would make groups and state of its own."""
        self._step = Step(algorithm, settings, average, self_check.find_fault)
        self._step.follow_groups()
        self._built = built
        self._skips = SkipStreak()
        self._watchdog = None
        self._add_param_group_hooks: list[Callable[[Optimizer], None]] = []
        had_differentiable = "differentiable" in self.defaults
        super().__setstate__({})
        if not had_differentiable:  # torch has just added it, and not every algorithm has that key
            del self.defaults["differentiable"]

    @property
    def algorithm(self) -> torch.optim.Optimizer:
        """The torch optimizer inside this one. Step only the outer one."""
        return self._step.algorithm.inner

    @property
    def param_groups(self) -> list[Group]:
        return self._step.algorithm.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        self._step.algorithm.param_groups = groups

    @property
    def state(self) -> Any:
        return self._step.algorithm.state

    @state.setter
    def state(self, state: Any) -> None:
        self._step.algorithm.state = state

    @property
    def defaults(self) -> Group:
        return self._step.algorithm.defaults

    @defaults.setter
    def defaults(self, defaults: Group) -> None:
        self._step.algorithm.defaults = defaults

    @property
    def grad_norm(self) -> Tensor | None:
        """The norm of all gradients in the last step, unscaled and before clipping. None if nothing needed it."""
        return self._step.grad_norm

    @property
    def skipped(self) -> bool:
        """Whether gradients that weren't finite cancelled the last update. This waits for an accelerator."""
        return self._step.skip is not None and bool(self._step.skip)

    @property
    def skip_flag(self) -> Tensor:
        """`skipped` as a tensor that is 1 or 0, without waiting. It may be on the CPU if the update went ahead."""
        return torch.zeros((), device="cpu") if self._step.skip is None else self._step.skip

    @property
    def skipped_in_a_row(self) -> int:
        """How many of the latest updates were skipped in a row. This waits for an accelerator."""
        return self._skips.length()

    @property
    def backend(self) -> str:
        """Whose kernels do the arithmetic: `triton` or `torch`."""
        return self._step.choice().name

    @property
    def keeps_average(self) -> bool:
        """Whether `optimizer.ema_decay` is set, so that `averaged` works."""
        return self._step.average is not None

    @property
    def is_averaged(self) -> bool:
        """Whether the model holds the weight average, inside `averaged`."""
        return self._step.average is not None and self._step.average.is_in_model

    @property
    def holds_stand_ins(self) -> bool:
        """Whether DeepSpeed has put partitions or copies into the groups, in place of the model's parameters."""
        return self._step.originals.are_replaced_in(self.param_groups)

    def check_can_be_partitioned(self) -> None:
        """Raise the `ConfigError` that the first step under DeepSpeed's ZeRO would, if any."""
        partitions.check_can_be_partitioned(self._step)

    def check_average(self, total_steps: int) -> None:
        """Raise `ConfigError` if, after this many updates, over a quarter of the average is the starting weights."""
        if self._step.average is not None:
            self._step.average.check_length(total_steps)

    def master_weight(self, parameter: Tensor) -> Tensor:
        """The fp32 master that the step updates, or `parameter` itself if it has none. Don't write to it."""
        return self.state.get(parameter, {}).get(MASTER, parameter)

    def __getattr__(self, name: str) -> Any:
        """Forward a wrapped algorithm's other attributes and methods, such as schedulefree's `train` and `eval`."""
        if name.startswith("_") or "_step" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        found = self._step.algorithm.own_attribute(name)
        if not inspect.ismethod(found):
            return found

        @functools.wraps(found)
        def call(*args: Any, **kwargs: Any) -> Any:
            if name == "second_step" and self._step.algorithm.takes_two_steps:
                self._step.run_second_step(lambda: found(*args, **kwargs))
                self._check_progress(has_scaler=False)
                return None
            with self._step.running_own_method():
                return found(*args, **kwargs)

        return call

    @torch_private.never_compiled  # the step is a few kernels already, and its bookkeeping can't be traced
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        # A GradScaler sets these two attributes for the time of the step.
        scaling = _scaling_from(vars(self).get("grad_scale"), vars(self).get("found_inf"))
        loss = None
        if closure is None:
            self._step.run(scaling)
        else:
            loss = self._step.run_with_closure(scaling, closure)
        self._check_progress(has_scaler=scaling.skip is not None)
        return loss

    def _check_progress(self, *, has_scaler: bool) -> None:
        if is_capturing():  # the checks wait for the device now and then, which a capture can't
            return
        if continues_update(self):
            return
        self._skips.check(self._step, has_scaler=has_scaler)
        if self._watchdog is not None:
            self._watchdog.check(self._step)

    def _needs_global_norm(self) -> bool:
        return isinstance(self._step.settings.clip, GlobalNorm) or self.defaults.get("max_grad_norm") is not None

    def averaged(self) -> AbstractContextManager[None]:
        """Put the weight average into the model for a `with` block, and the weights back afterwards, bit for bit.

        Returns:
            A context manager. `optimizer.step()` and `optimizer.state_dict()` inside it are errors.

        >>> import hydra_optim
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> _ = torch.nn.init.zeros_(model.weight)
        >>> cfg = hydra_optim.compose(["optimizer=sgd", "optimizer.lr=1", "optimizer.ema_decay=0.75"])
        >>> optimizer, _ = hydra_optim.build(cfg, model, total_steps=10)
        >>> model.weight.sum().backward(); optimizer.step()
        >>> with optimizer.averaged():
        ...     model.weight.item()
        -0.25
        >>> model.weight.item()
        -1.0
        """
        if self._step.average is None:
            raise ConfigError("This optimizer keeps no weight average. Set optimizer.ema_decay, such as 0.9998.")
        return self._step.average.in_model(self.state)

    def follow_ddp(self, model: torch.nn.Module) -> None:
        """Learn of a DDP that has wrapped the model since `build`: its ranks then share a back end, and Muon's work."""
        if (ddp := ddp_around(model, parameters_in(self.param_groups))) is not None:
            self._step.follow_ddp(ddp)

    def set_paused(self, parameters: Iterable[Tensor]) -> None:
        """Treat these parameters, and no others, as frozen: each step drops their gradients, and counts nothing."""
        self._step.set_paused(parameters)

    def add_param_group(self, param_group: Group) -> None:
        self._step.follow_groups()
        self._step.algorithm.add_param_group(as_added_group(param_group, self.param_groups))
        try:
            self._set_up_group(self.param_groups[-1])
        except ConfigError:
            self.param_groups.pop()
            raise
        finally:
            self._step.follow_groups()
        for hook in self._add_param_group_hooks:
            hook(self)

    def register_add_param_group_hook(self, hook: Callable[["Optimizer"], None]) -> None:
        """Call `hook(optimizer)` after each `add_param_group`. torch has no such hook, and our scheduler needs it."""
        self._add_param_group_hooks.append(hook)

    def _set_up_group(self, group: Group) -> None:
        """Check that a new group can be trained, finish its `lr`, and record its settings."""
        self._step.algorithm.set_up_group(group, self._step.table_settings())
        if "lr_scale" in group:  # timm's groups have it, and only timm's schedulers would apply it
            group["lr"] = group["lr"] * group.pop("lr_scale")
        if isinstance(self.defaults.get("lr"), Tensor):
            group["lr"] = torch.as_tensor(group["lr"]).to(self.defaults["lr"])
        if isinstance(group.get("lr"), Tensor):  # a scheduler writes into it, so groups mustn't share one
            group["lr"] = group["lr"].clone()
        self._built.settings.append(settings_of(group))

    def state_dict(self) -> dict[str, Any]:
        """torch's format, with the masters and the weight average in each parameter's state."""
        self._step.refuse_while_averaged("optimizer.state_dict()")  # a checkpoint of that model has lost its weights
        pre_hooks, post_hooks = torch_private.state_dict_hooks(self)
        for hook in pre_hooks:
            hook(self)
        state_dict = state_dicts.save(self._step, self._built)
        for hook in post_hooks:
            state_dict = hook(self, state_dict) or state_dict
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take each parameter's state by its name. A setting that you changed in the config keeps its new value."""
        self._step.refuse_while_averaged("optimizer.load_state_dict()")
        pre_hooks, post_hooks = torch_private.load_state_dict_hooks(self)
        state_dict = dict(state_dict)
        for hook in pre_hooks:
            state_dict = hook(self, state_dict) or state_dict
        names_in_model = None if self._watchdog is None else self._watchdog.parameter_names()
        changes = state_dicts.load(self._step, self._built, state_dict, names_in_model)
        self._skips = SkipStreak()
        for hook in post_hooks:
            hook(self)
        if changes:
            warn(f"The optimizer differs from the checkpoint's, and the config wins: {'; '.join(changes)}.")

    def adopt(self, old: torch.optim.Optimizer) -> None:
        """Take over a copy of another optimizer's state, parameter by parameter, however its groups are arranged.

        Learning rates and other settings stay this optimizer's, and `old` stays as it is.

        Args:
            old: An optimizer of the same algorithm on the same model, or on a copy if it knows its parameters' names.

        >>> import hydra_optim
        >>> model = torch.nn.Linear(4, 2)
        >>> old = torch.optim.AdamW(model.parameters())
        >>> model(torch.ones(4)).sum().backward(); old.step()
        >>> optimizer, _ = hydra_optim.build(hydra_optim.compose(), model, total_steps=10)
        >>> optimizer.adopt(old)
        >>> int(optimizer.state[model.bias]["step"])
        1
        """
        self._step.refuse_while_averaged("optimizer.adopt()")
        if differences := state_dicts.adopt(self._step, self._built, old):
            warn(f"The optimizer differs from the old one: {'; '.join(differences)}.")

    def __getstate__(self) -> dict[str, Any]:
        """Plain data, the torch optimizer, the clip and the penalty. So no pickle names a private class."""
        step = self._step
        step.follow_groups()
        return {
            "version": _PICKLE_VERSION,
            "name": self._built.name,
            "algorithm": self.algorithm,
            "state_keys": step.algorithm.all_state_keys,
            "param_groups": self.param_groups,
            "state": self.state,
            "configured": self._built.settings,
            "built_groups": self._built.group_count,
            **{key: getattr(step.settings, key) for key in _STEP_SETTINGS},
            "made_for": {param: (made_for.shape, made_for.dtype) for param, made_for in step.made_for.items()},
            "paused": step.paused,
            "steps": step.count,
            "average": None if step.average is None else step.average.to_dict(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = upgrade_pickled_optimizer(state)
        require_version("The pickled optimizer", saved["version"], _PICKLE_VERSION)
        torch_private.repair_copied_optimizer(saved["algorithm"])
        algorithm = _as_algorithm(saved["algorithm"], saved["state_keys"])
        algorithm.param_groups, algorithm.state = saved["param_groups"], saved["state"]
        settings = StepSettings(**{key: saved[key] for key in _STEP_SETTINGS})
        average = None if saved["average"] is None else WeightAverage.from_dict(saved["average"])
        built = state_dicts.AsBuilt(saved["name"], saved["built_groups"], saved["configured"])
        self._assemble(algorithm, settings, average, built)
        self._step.made_for = {param: MadeFor(*made_for) for param, made_for in saved["made_for"].items()}
        self._step.paused, self._step.count = saved["paused"], saved["steps"]

    def __repr__(self) -> str:
        try:
            choice = self._step.choice()
            backend = f"{choice.name} since {choice.why_not_triton}" if choice.why_not_triton else choice.name
        except ConfigError:
            backend = "triton, which can't run"
        sizes = f"{len(self.param_groups)} groups, {len(parameters_in(self.param_groups))} parameters"
        return f"Optimizer({self._built.name}, {sizes}, backend={backend})"


def _as_algorithm(inner: torch.optim.Optimizer, state_keys: tuple[str, ...] | None) -> Algorithm:
    return inner if isinstance(inner, Algorithm) else Wrapped(inner, state_keys)


def _scaling_from(scale: Tensor | None, found_inf: Any) -> GradientScaling:
    """A GradScaler gives a count of devices for `found_inf`, or a plain 0 if it saw no gradient."""
    skip = found_inf.clamp(max=1).reshape(()) if isinstance(found_inf, Tensor) else None
    return GradientScaling(None if scale is None else scale.reshape(()), skip)


@functools.cache
def _watch_for_zero_redundancy() -> None:
    """Only ZeroRedundancyOptimizer knows that it holds one of ours, so have torch tell us of its steps."""

    def refuse_norm_of_one_rank(outer: torch.optim.Optimizer, *_: Any) -> None:
        inner = getattr(outer, "optim", None)
        if isinstance(inner, Optimizer) and is_zero_redundancy(outer) and inner._needs_global_norm():
            raise ConfigError(
                "Inside ZeroRedundancyOptimizer this optimizer would clip by the norm of one rank's parameters. "
                "Make ZeroRedundancyOptimizer the optimizer._target_, over one of torch's optimizers, or use FSDP2."
            )

    register_optimizer_step_pre_hook(refuse_norm_of_one_rank)


def _check_group_keys(algorithm: torch.optim.Optimizer, set_by_rules: set[str], name: str) -> None:
    """Refuse settings that the algorithm doesn't know, which torch would keep in the group and ignore."""
    known = algorithm.defaults.keys()
    for key in set_by_rules - known:
        raise ConfigError(f"grouping.rules.*.options.{key} means nothing to {name}. {suggest(key, known)}")
    for group in algorithm.param_groups:
        if group.get("weight_decay") and "weight_decay" not in known:
            raise ConfigError(f"The grouping sets weight_decay={group['weight_decay']}, but {name} has none.")
