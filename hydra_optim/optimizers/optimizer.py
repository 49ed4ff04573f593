"""The optimizer that users hold. It shares its groups and state with the algorithm inside it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from hydra_optim.errors import ConfigError, suggest, warn
from hydra_optim.optimizers import checkpoint, masters
from hydra_optim.optimizers.layout import is_sharded
from hydra_optim.optimizers.matching import Group, stand_in_names
from hydra_optim.optimizers.step import Edit, Step, refusal_to_fuse
from hydra_optim.optimizers.watching import StillTheModels
from hydra_optim.parameter_group import ParameterGroup, rule_options_of


class Optimizer(torch.optim.Optimizer):
    """A torch optimizer whose `step` also unscales, clips, adds a penalty and keeps master weights.

    After a step, `grad_norm` is the norm of all gradients before clipping (None if nothing measured it), and
    `skipped` says whether gradients that weren't finite cancelled the update.
    """

    _step_supports_amp_scaling = True  # a GradScaler then leaves unscaling and skipping to `step`

    def __init__(
        self,
        make: Callable[[list[Group]], torch.optim.Optimizer],
        params: Iterable[Any],
        *,
        name: str,
        master_weights: bool = True,
        clip: Edit | None = None,
        penalty: Edit | None = None,
        fused: bool | None = None,
        model: torch.nn.Module | None = None,
    ):
        for key, edit in (("clip", clip), ("penalty", penalty)):
            if edit is not None and not callable(edit):
                raise ConfigError(f"{key}={edit!r} can't be called. Pass an instantiated {key} node.")
        groups = as_groups(params)
        asked = {key for group in groups for key in rule_options_of(group)}
        algorithm = make([dict(group) for group in groups])
        if not isinstance(algorithm, torch.optim.Optimizer):
            raise ConfigError(f"optimizer._target_ gave a {type(algorithm).__name__}, not a torch optimizer.")
        _check_keys(algorithm, asked, name)
        step = Step(algorithm, clip, penalty, master_weights)
        step.insists = fused is True
        # In place of torch's constructor, which would make groups and state of its own.
        self.__setstate__({"_step": step, "_name": name, "_configured": []})
        for group in self.param_groups:
            self._admit(group)
        if model is not None:
            self.register_step_post_hook(StillTheModels(model))
        if penalty is not None and any(group.get("weight_decay") for group in self.param_groups):
            warn("A penalty comes on top of weight decay here. For the penalty alone, set optimizer.weight_decay=0.")

    _step: Step
    _name: str
    _configured: list[Group]  # each group's settings as the config gave them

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
        return self._step.grad_norm

    @property
    def skipped(self) -> bool:
        return bool(self._step.skipped)

    def __getattr__(self, name: str) -> Any:
        """A user's own algorithm keeps its further methods, such as `train` and `eval`."""
        if name.startswith("_") or "_step" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._step.algorithm, name)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._step.run(vars(self).get("grad_scale"), vars(self).get("found_inf"))
        return loss

    def add_param_group(self, param_group: Group) -> None:
        group = dict(_clean(param_group))
        if "param_names" in self.param_groups[0] and "param_names" not in group:
            group["param_names"] = stand_in_names(self.param_groups, len(group["params"]))
        elif "param_names" not in self.param_groups[0]:
            group.pop("param_names", None)  # torch wants all groups named, or none
        if "name" in self.param_groups[0]:
            group.setdefault("name", f"added_{len(self.param_groups)}")
        self._step.algorithm.add_param_group(group)
        self._admit(self.param_groups[-1])
        for hook in self._add_param_group_hooks:
            hook(self)

    def register_add_param_group_hook(self, hook: Callable[["Optimizer"], None]) -> None:
        """Call `hook(optimizer)` after each `add_param_group`. torch has no such hook, and our scheduler needs it."""
        self._add_param_group_hooks.append(hook)

    def _admit(self, group: Group) -> None:
        if "lr_scale" in group:  # timm's groups have it, and only timm's schedulers would apply it
            group["lr"] = group["lr"] * group.pop("lr_scale")
        if isinstance(self.defaults.get("lr"), Tensor):  # a scheduler fills each group's own
            group["lr"] = torch.as_tensor(group["lr"]).to(self.defaults["lr"]).clone()
        if isinstance(self._step.algorithm, torch.optim.Adafactor) and any(map(is_sharded, group["params"])):
            raise ConfigError("optimizer=adafactor can't update sharded tensors. Use DDP, or another optimizer.")
        if self._step.kernel and group["fused"] is not False:
            misfits = [p for p in group["params"] if not masters.can_fuse(p)]
            for param in misfits:
                if self._step.insists and not param.is_meta:
                    raise ConfigError(refusal_to_fuse(param))
            group["fused"] = None if misfits else True
        self._configured.append(checkpoint.settings_of(group))

    def state_dict(self) -> dict[str, Any]:
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        state_dict = checkpoint.save(self._step, self._name, self._configured)
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            state_dict = post_hook(self, state_dict) or state_dict
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take each tensor's state by its name. Settings that the config changed stay as it has them."""
        state_dict = dict(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        changes = checkpoint.load(self._step, self._name, self._configured, state_dict)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)
        if changes:
            warn(f"The optimizer differs from the checkpoint's, and the config wins: {'; '.join(changes)}.")

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_step", "_name", "_configured")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._add_param_group_hooks: list[Callable[[Optimizer], None]] = []
        differentiable = self.defaults.get("differentiable")
        super().__setstate__({})
        if differentiable is None:  # torch has just added it, and not every algorithm has that key
            del self.defaults["differentiable"]

    def __repr__(self) -> str:
        tensors = sum(len(group["params"]) for group in self.param_groups)
        return f"Optimizer({self._name}, {len(self.param_groups)} groups, {tensors} tensors)"


def as_groups(params: Iterable[Any]) -> list[Group]:
    """Whatever torch takes as `params`, as fresh groups."""
    if isinstance(params, Tensor | torch.nn.Module | set):
        raise ConfigError(f"params must be tensors in order, or groups, not a {type(params).__name__}.")
    items = list(params)
    if not items:
        raise ConfigError("The optimizer got no tensors.")
    return [_clean(group) for group in (items if isinstance(items[0], dict) else [{"params": items}])]


def _clean(given: Group) -> Group:
    group = ParameterGroup(given, rule_options_of(given))
    params = group["params"]
    if isinstance(params, set):
        raise ConfigError("A group's params must be in order, not a set.")
    group["params"] = params = [params] if isinstance(params, Tensor) else list(params)
    if params and isinstance(params[0], tuple):
        group["param_names"], group["params"] = [name for name, _ in params], [p for _, p in params]
    return group


def _check_keys(algorithm: torch.optim.Optimizer, asked: set[str], name: str) -> None:
    """torch keeps any key in a group, and ignores those that the algorithm doesn't know."""
    known = algorithm.defaults.keys()
    for key in asked - known:
        raise ConfigError(f"grouping.rules.*.options.{key} means nothing to {name}. {suggest(key, known)}")
    for group in algorithm.param_groups:
        if group.get("weight_decay") and "weight_decay" not in known:
            raise ConfigError(f"The grouping sets weight_decay={group['weight_decay']}, but {name} has none.")
