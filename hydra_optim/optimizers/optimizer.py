"""The optimizer that users hold. It shares its groups and state with the algorithm inside it."""

import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from hydra_optim import torch_private
from hydra_optim.errors import ConfigError, suggest, warn
from hydra_optim.optimizers import algorithms, checkpoint, closures, layout, loading, old_pickles, standalone
from hydra_optim.optimizers.average import WeightAverage
from hydra_optim.optimizers.backends.base import GradientTransform
from hydra_optim.optimizers.clip import GlobalNorm
from hydra_optim.optimizers.groups import Group, as_added_group, as_groups, check_labels, names_in, parameters_in
from hydra_optim.optimizers.state import MASTER
from hydra_optim.optimizers.step import LossScaling, Step, StepSettings
from hydra_optim.optimizers.table import cannot_fuse_message
from hydra_optim.optimizers.watching import ModelWatcher, is_inside_zero_redundancy
from hydra_optim.parameter_group import rule_options_of


class Optimizer(torch_private.UnscalingOptimizer):
    """A torch optimizer whose `step` also unscales, clips, adds a penalty, and keeps masters and a weight average.

    `hydra_optim.build` makes one from a config.

    Args:
        make: Makes the algorithm, a torch optimizer, from parameter groups.
        params: Parameters or parameter groups, as torch takes them.
        name: The algorithm's name in checkpoints and messages.
        state_keys: All keys that the algorithm may keep for a parameter, if known. They identify a plain checkpoint.
        clip: Called with parameters, to clip their gradients in place.
        penalty: Called with the parameters that aren't exempt, to add to their gradients in place.
        model: Needed to average running statistics, and to notice parameters that no optimizer holds.

    The other arguments are the config keys `optimizer.*` of the same names.
    """

    _step: Step
    _kind: checkpoint.StateKind
    _configured: list[Group]  # each group's settings as the config gave them
    _watcher: ModelWatcher | None
    _has_stepped: bool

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
        model: torch.nn.Module | None = None,
    ):
        for key, transform in (("clip", clip), ("penalty", penalty)):
            if transform is not None and not callable(transform):
                raise ConfigError(f"{key}={transform!r} can't be called. Pass an instantiated {key} node.")
        groups = as_groups(params)
        check_labels(groups)
        algorithm = make([dict(group) for group in groups])
        if not isinstance(algorithm, torch.optim.Optimizer):
            raise ConfigError(f"optimizer._target_ gave a {type(algorithm).__name__}, not a torch optimizer.")
        _check_group_keys(algorithm, groups, name)

        settings = StepSettings(clip, penalty, master_weights, requires_fused=fused is True, backend=backend)
        average = None if ema_decay is None else WeightAverage(ema_decay, ema_warmup, model)
        step = Step(algorithm, settings, average)
        # In place of torch's constructor, which would make groups and state of its own.
        self.__setstate__({"_step": step, "_kind": checkpoint.StateKind(name, state_keys), "_configured": []})
        for group in self.param_groups:
            self._set_up_group(group)
        step.labels.align(self.param_groups)
        if backend == "triton":
            step.choice()  # raises now, and not in the first step, if Triton can't run
        if model is not None:
            self._watcher = ModelWatcher(model, self.param_groups)
        if penalty is not None and any(group.get("weight_decay") for group in self.param_groups):
            warn("A penalty comes on top of weight decay here. For the penalty alone, set optimizer.weight_decay=0.")

    @property
    def algorithm(self) -> torch.optim.Optimizer:
        """The torch optimizer inside this one. Step only the outer one."""
        return self._step.algorithm

    @property
    def param_groups(self) -> list[Group]:
        return self.algorithm.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        self.algorithm.param_groups = groups

    @property
    def state(self) -> Any:
        return self.algorithm.state

    @state.setter
    def state(self, state: Any) -> None:
        self.algorithm.state = state

    @property
    def defaults(self) -> Group:
        return self.algorithm.defaults

    @defaults.setter
    def defaults(self, defaults: Group) -> None:
        self.algorithm.defaults = defaults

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
    def backend(self) -> str:
        """Whose kernels do the arithmetic: `triton` or `torch`."""
        return self._step.choice().name

    @property
    def keeps_average(self) -> bool:
        """Whether `optimizer.ema_decay` is set, so that `averaged` works."""
        return self._step.average is not None

    def master_weight(self, parameter: Tensor) -> Tensor:
        """The fp32 master that the step updates, or `parameter` itself if it has none. Don't write to it."""
        return self.state.get(parameter, {}).get(MASTER, parameter)

    def __getattr__(self, name: str) -> Any:
        """Forward the algorithm's other attributes and methods, such as schedulefree's `train` and `eval`."""
        if name.startswith("_") or "_step" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        found = getattr(self.algorithm, name)
        if not inspect.ismethod(found):
            return found

        @functools.wraps(found)
        def call(*args: Any, **kwargs: Any) -> Any:
            if name == "second_step" and standalone.takes_two_steps(self.algorithm):
                return closures.run_second_step(self._step, lambda: found(*args, **kwargs))
            with self._step.running_algorithm_method():
                return found(*args, **kwargs)

        return call

    @torch_private.never_compiled  # the step is a few kernels already, and its bookkeeping can't be traced
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if not self._has_stepped:
            self._refuse_norm_of_one_rank()
            self._has_stepped = True
        # A GradScaler sets these two attributes for the time of the step.
        scaling = LossScaling.from_scaler(vars(self).get("grad_scale"), vars(self).get("found_inf"))
        loss = None
        if closure is None:
            self._step.run(scaling)
        else:
            loss = closures.run_with_closure(self._step, closure, scaling)
        if self._watcher is not None:
            self._watcher.check(self.param_groups)
        return loss

    def _refuse_norm_of_one_rank(self) -> None:
        settings = self._step.settings
        needs_global_norm = isinstance(settings.clip, GlobalNorm) or self.defaults.get("max_grad_norm") is not None
        if needs_global_norm and is_inside_zero_redundancy(self):
            raise ConfigError(
                "Inside ZeroRedundancyOptimizer this optimizer would clip by the norm of one rank's parameters. "
                "Make ZeroRedundancyOptimizer the optimizer._target_, over one of torch's optimizers, or use FSDP2."
            )

    def averaged(self) -> AbstractContextManager[None]:
        """Put the weight average into the model for a `with` block, and the weights back afterwards, bit for bit.

        Returns:
            A context manager. `optimizer.step()` inside it is an error.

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

    def set_paused(self, parameters: Iterable[Tensor]) -> None:
        """Treat these parameters, and no others, as frozen: each step drops their gradients, and counts nothing."""
        self._step.set_paused(parameters)

    def add_param_group(self, param_group: Group) -> None:
        self._step.labels.align(self.param_groups)
        self.algorithm.add_param_group(as_added_group(param_group, self.param_groups))
        try:
            self._set_up_group(self.param_groups[-1])
        except ConfigError:
            self.param_groups.pop()
            raise
        self._step.labels.align(self.param_groups)
        for hook in self._add_param_group_hooks:
            hook(self)

    def register_add_param_group_hook(self, hook: Callable[["Optimizer"], None]) -> None:
        """Call `hook(optimizer)` after each `add_param_group`. torch has no such hook, and our scheduler needs it."""
        self._add_param_group_hooks.append(hook)

    def _set_up_group(self, group: Group) -> None:
        """Check that a new group can be trained, finish its `lr` and `fused`, and record its settings."""
        algorithm, settings, params = self.algorithm, self._step.settings, group["params"]
        if isinstance(algorithm, torch.optim.Adafactor) and any(map(layout.is_sharded, params)):
            raise ConfigError("optimizer=adafactor can't update sharded parameters. Use DDP, or another optimizer.")
        needs_masters = settings.master_weights and any(param.dtype in layout.HALF_DTYPES for param in params)
        if needs_masters and (reason := standalone.why_masters_cannot_work(algorithm)):
            raise standalone.no_masters_error(algorithm, reason)

        if "lr_scale" in group:  # timm's groups have it, and only timm's schedulers would apply it
            group["lr"] = group["lr"] * group.pop("lr_scale")
        if isinstance(self.defaults.get("lr"), Tensor):
            group["lr"] = torch.as_tensor(group["lr"]).to(self.defaults["lr"])
        if isinstance(group.get("lr"), Tensor):  # a scheduler writes into it, so groups mustn't share one
            group["lr"] = group["lr"].clone()
        if isinstance(algorithm, algorithms.BuiltIn) and group["fused"] is not False:
            named = zip(names_in([group]), params, strict=True)
            unfusable = [(name, param) for name, param in named if not layout.can_fuse(param)]
            for name, param in unfusable:
                if settings.requires_fused and not param.is_meta:
                    raise ConfigError(cannot_fuse_message(name, param))
            group["fused"] = None if unfusable else True
        self._configured.append(checkpoint.settings_of(group))

    def _configured_settings(self) -> list[Group]:
        """Each group's settings from the config. A group that was appended to `param_groups` gives its current ones."""
        self._step.labels.align(self.param_groups)
        known = self._configured[: len(self.param_groups)]
        return known + [checkpoint.settings_of(group) for group in self.param_groups[len(known) :]]

    def state_dict(self) -> dict[str, Any]:
        if self._step.average is not None and self._step.average.is_in_model:
            warn(
                "optimizer.state_dict() was called inside `with optimizer.averaged():`. A model saved here holds the "
                "average, so a run resumed from it has lost its weights. Save checkpoints outside the block."
            )
        pre_hooks, post_hooks = torch_private.state_dict_hooks(self)
        for hook in pre_hooks:
            hook(self)
        state_dict = checkpoint.save(self._step, self._kind, self._configured_settings())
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
        changes = loading.load(self._step, self._kind, self._configured_settings(), state_dict)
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
        self._step.labels.align(self.param_groups)
        if differences := loading.adopt(self._step, self._kind, old):
            warn(f"The optimizer differs from the old one: {'; '.join(differences)}.")

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_step", "_kind", "_configured")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(old_pickles.upgraded(state))
        self._watcher = None
        self._has_stepped = False
        self._add_param_group_hooks: list[Callable[[Optimizer], None]] = []
        had_differentiable = "differentiable" in self.defaults
        super().__setstate__({})
        if not had_differentiable:  # torch has just added it, and not every algorithm has that key
            del self.defaults["differentiable"]

    def __repr__(self) -> str:
        try:
            choice = self._step.choice()
            backend = f"{choice.name} since {choice.why_not_triton}" if choice.why_not_triton else choice.name
        except ConfigError:
            backend = "triton, which can't run"
        sizes = f"{len(self.param_groups)} groups, {len(parameters_in(self.param_groups))} parameters"
        return f"Optimizer({self._kind.name}, {sizes}, backend={backend})"


def _check_group_keys(algorithm: torch.optim.Optimizer, groups: list[Group], name: str) -> None:
    """Refuse settings that the algorithm doesn't know, which torch would keep in the group and ignore."""
    known = algorithm.defaults.keys()
    set_by_rules = {key for group in groups for key in rule_options_of(group)}
    for key in set_by_rules - known:
        raise ConfigError(f"grouping.rules.*.options.{key} means nothing to {name}. {suggest(key, known)}")
    for group in algorithm.param_groups:
        if group.get("weight_decay") and "weight_decay" not in known:
            raise ConfigError(f"The grouping sets weight_decay={group['weight_decay']}, but {name} has none.")
