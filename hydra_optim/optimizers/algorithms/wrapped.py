"""Anyone else's optimizer, which runs its own `step`: one of torch's or timm's, or a user's.

The inner optimizer is a plain one: it holds a half-precision parameter's master in the parameter's place, and its state
has only its own keys. Users see the parameters, and state that also has the master and the average. Both sides read and
write the same settings and the same state, so nothing is copied in a step.
"""

import copy
import inspect
import operator
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hydra_optim.errors import ConfigError
from hydra_optim.optimizers import layout
from hydra_optim.optimizers.algorithms.base import Algorithm, Closure, CountAverage
from hydra_optim.optimizers.groups import NOT_SETTINGS, Group, parameters_in, update_settings
from hydra_optim.optimizers.state import MASTER, State, is_master_or_average
from hydra_optim.optimizers.table import TableSettings, with_masters
from hydra_optim.torch_private import step_without_global_hooks, write_count

if TYPE_CHECKING:
    from hydra_optim.optimizers.backends.base import Backend, Gradients

# Reasons why an optimizer can't work on masters.
_RUNS_THE_MODEL_AGAIN = "runs the model again in the middle of its step"
_KEEPS_ITS_OWN_LIST = "updates a list of parameters of its own"

_SCHEDULED_KEYS = {"lr", "lr_scale", "weight_decay", "momentum", "betas"}

# The optimizers of other packages that update each element alone.
_ELEMENTWISE = {
    "torch": {"ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"},
    "timm": {"AdaBelief", "AdamWLegacy", "Adan", "Lion", "NAdamW", "RMSpropTF", "SGDW"},
    "deepspeed": {"DeepSpeedCPUAdam", "DeepSpeedCPULion", "FusedAdam", "FusedLion"},
    "apex": {"FusedAdam", "FusedSGD"},
}


class _Overlay(ChainMap[str, Any]):
    """`_Overlay(own, shared)` has its own `params`, master or average, and all other keys from `shared`."""

    def _home_of(self, key: str) -> MutableMapping[str, Any]:
        return self.maps[0 if key == "params" or is_master_or_average(key) else -1]

    def __setitem__(self, key: str, value: Any) -> None:
        self._home_of(key)[key] = value

    def __delitem__(self, key: str) -> None:
        del self._home_of(key)[key]

    # ChainMap's own would miss the shared keys.
    pop, popitem, clear = MutableMapping.pop, MutableMapping.popitem, MutableMapping.clear  # type: ignore[assignment]

    def copy(self) -> Any:
        return dict(self)

    __copy__ = copy

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class Wrapped(Algorithm):
    def __init__(self, inner: torch.optim.Optimizer, all_state_keys: tuple[str, ...] | None):
        self._inner, self.all_state_keys = inner, all_state_keys
        self.takes_sparse_gradients = isinstance(inner, torch.optim.SparseAdam)
        self.is_elementwise = _is_elementwise(inner)
        self.takes_two_steps = hasattr(inner, "first_step") and hasattr(inner, "second_step")
        self.param_groups, self.state = [], defaultdict(dict)
        self._shared_groups: list[tuple[Group, Any]] = []  # each of our groups, and what the inner optimizer has for it
        # Three parallel lists: parameters, what the inner optimizer holds for them, and its state as we last saw it.
        self._params: list[Tensor] = []
        self._weights: list[Tensor] = []
        self._inner_states: list[Any] = []
        self.bind()

    @property
    def inner(self) -> torch.optim.Optimizer:
        return self._inner

    @property
    def defaults(self) -> Group:
        return self._inner.defaults

    @defaults.setter
    def defaults(self, defaults: Group) -> None:
        self._inner.defaults = defaults

    def bind(self) -> None:
        """Take what the inner optimizer has changed, and then give it our groups and state, with today's masters."""
        self._take_inner_groups()
        self._take_inner_state()
        inner_state = self._inner.state
        for weight in self._weights:
            inner_state.pop(weight, None)

        self._params = parameters_in(self.param_groups)
        self._weights = list(map(self._weight_of, self._params))
        for param, weight in zip(self._params, self._weights, strict=True):
            if own := self._own_state_of(param):
                inner_state[weight] = own
        self._inner_states = list(map(inner_state.get, self._weights))

        earlier = {id(group): shared for group, shared in self._shared_groups if shared is not group}
        self._shared_groups = [(group, self._with_masters(group, earlier)) for group in self.param_groups]
        self._inner.param_groups[:] = [shared for _, shared in self._shared_groups]  # its own base may share the list

    def _weight_of(self, param: Tensor) -> Tensor:
        return self.state.get(param, {}).get(MASTER, param)

    def _with_masters(self, group: Group, overlays: dict[int, Any]) -> Any:
        weights = list(map(self._weight_of, group["params"]))
        if all(map(operator.is_, weights, group["params"])):
            return group
        overlay = overlays.get(id(group)) or _Overlay({}, group)
        overlay["params"] = weights
        return overlay

    def _own_state_of(self, param: Tensor) -> Any:
        """The part of the parameter's state that is the inner optimizer's. This moves our keys into an overlay."""
        state = self.state.get(param, {})
        if isinstance(state, _Overlay):
            return state.maps[-1]
        if ours := {key: state.pop(key) for key in list(state) if is_master_or_average(key)}:
            self.state[param] = _Overlay(ours, state)
        return state

    def _take_inner_groups(self) -> None:
        """It makes groups in its constructor and in `add_param_group`, and replaces them in `load_state_dict`."""
        inner_groups, known = self._inner.param_groups, len(self._shared_groups)
        for (group, shared), found in zip(self._shared_groups, inner_groups, strict=False):
            if found is not shared:
                update_settings(group, {key: value for key, value in found.items() if key != "params"})
        for group in inner_groups[known:]:
            self.param_groups.append(group)
            self._params += group["params"]
            self._weights += group["params"]
            self._inner_states += [None] * len(group["params"])

    def _take_inner_state(self) -> None:
        """Show users the state that it has made, replaced or dropped."""
        found = list(map(self._inner.state.get, self._weights))
        for param, own, earlier in zip(self._params, found, self._inner_states, strict=True):
            if own is earlier:
                continue
            if isinstance(shown := self.state.get(param), _Overlay):
                shown.maps[-1] = {} if own is None else own
            elif own is None:
                self.state.pop(param, None)
            else:
                self.state[param] = own
        self._inner_states = found

    def own_attribute(self, name: str) -> Any:
        return getattr(self._inner, name)

    def add_param_group(self, param_group: Group) -> None:
        self.bind()
        if not set(self._params).isdisjoint(param_group["params"]):  # torch would compare them with the masters
            raise ValueError("some parameters appear in more than one parameter group")
        self._inner.add_param_group(param_group)
        self.bind()

    def set_up_group(self, group: Group, settings: TableSettings) -> None:
        params = group["params"]
        if isinstance(self._inner, torch.optim.Adafactor) and any(map(layout.is_sharded, params)):
            raise ConfigError("optimizer=adafactor can't update sharded parameters. Use DDP, or another optimizer.")
        if settings.master_weights and any(param.dtype in layout.HALF_DTYPES for param in params):
            if self.takes_two_steps:
                raise self._no_masters_error(_RUNS_THE_MODEL_AGAIN)
            if is_zero_redundancy(self._inner):
                raise self._no_masters_error(_KEEPS_ITS_OWN_LIST)

    def _no_masters_error(self, reason: str) -> ConfigError:
        return ConfigError(
            f"{type(self._inner).__name__} {reason}, so it can't work on fp32 masters of a half-precision model. "
            "Set optimizer.master_weights=false, or keep the model in fp32 under autocast."
        )

    def take_step(
        self,
        backend: "Backend",
        gradients: "Gradients",
        count_average: CountAverage,
        own_step: Callable[[], Any] | None,
    ) -> None:
        backend.apply_pending(gradients)
        rounded = [entry.param for entry in with_masters(gradients.active)]
        writes = list(map(write_count, rounded))
        with _learning_rates_as_numbers(self):
            (own_step or self._step_inner)()
        self._take_inner_state()
        if writes != list(map(write_count, rounded)):  # the masters would overwrite its update
            raise self._no_masters_error(_KEEPS_ITS_OWN_LIST)
        backend.finish_update(gradients, count_average())

    def _step_inner(self, *arguments: Any) -> None:
        step_without_global_hooks(self._inner, type(self._inner).step, *arguments)

    def own_step_with(self, closure: Closure) -> Callable[[], Any] | None:
        if not inspect.signature(self._inner.step).parameters:
            return None
        return lambda: self._step_inner(self._inner_closure(closure))

    def _inner_closure(self, closure: Closure) -> Callable[[], Any]:
        """Our step has usually evaluated the user's closure already, in order to clip.

        The first call then gets that loss, unless the weights have moved or lost their gradients. Any other call
        evaluates and clips again.
        """

        def look_at_weights() -> list[tuple[int, bool]]:
            return [(write_count(weight), weight.grad is None) for weight in self._weights]

        unused_losses, weights_then = list(closure.losses), look_at_weights()

        def evaluate() -> Any:
            if unused_losses and look_at_weights() == weights_then:
                return unused_losses.pop()
            unused_losses.clear()
            if not all(map(operator.is_, self._weights, self._params)):
                raise self._no_masters_error(_RUNS_THE_MODEL_AGAIN)
            return closure.evaluate_again()

        return evaluate

    def progress_in(self, old_group: Group, old_defaults: Group, group: Group) -> Group:
        progress = {}
        for key, value in old_group.items():
            if key in NOT_SETTINGS or key in _SCHEDULED_KEYS or key.startswith("initial_"):
                continue
            has_moved = key not in old_defaults or str(value) != str(old_defaults[key])
            is_set_by_config = key in old_defaults and str(group.get(key)) != str(old_defaults[key])
            if has_moved and not is_set_by_config:
                progress[key] = value
        return progress

    @property
    def _loads_by_itself(self) -> bool:
        """If not, we place its state: torch's `load_state_dict` would round it to its parameter's dtype."""
        return type(self._inner).load_state_dict is not torch.optim.Optimizer.load_state_dict

    def casts_loaded_state(self, dtype_has_changed: bool) -> bool:
        return dtype_has_changed and not self._loads_by_itself

    def pack(self) -> dict[str, Any]:
        self.bind()
        packed = self._inner.state_dict()
        state = {key: dict(value) if isinstance(value, dict) else value for key, value in packed["state"].items()}
        for index, param in zip(parameters_in(packed["param_groups"]), self._params, strict=True):
            if ours := _our_keys_in(self.state.get(param, {})):
                state[index] = {**state.get(index, {}), **ours}
        return {**packed, "state": state}

    def restore(self, state: dict[Tensor, State], settings: list[Group], state_dict: dict[str, Any]) -> None:
        """Call its `load_state_dict`, with the checkpoint rearranged into its groups."""
        self.bind()
        numbers = {param: number for number, param in enumerate(self._params)}
        packed_groups = [
            {**group, **saved, "params": [numbers[param] for param in group["params"]]}
            for group, saved in zip(self.param_groups, settings, strict=True)
        ]
        # It may also keep state that belongs to no parameter.
        indices = set(parameters_in(state_dict["param_groups"]))
        packed_state = copy.deepcopy({key: value for key, value in state_dict["state"].items() if key not in indices})
        if self._loads_by_itself:
            for param, saved in state.items():
                if own := {key: saved.pop(key) for key in list(saved) if not is_master_or_average(key)}:
                    packed_state[numbers[param]] = own

        earlier = {param: dict(found) for param, found in self.state.items()}
        self._replace_state({param: _our_keys_in(saved) for param, saved in state.items()})  # so it loads onto masters
        try:
            self._inner.load_state_dict({**state_dict, "state": packed_state, "param_groups": packed_groups})
        except Exception:
            self._replace_state(earlier)
            raise
        self.bind()
        self._replace_state({param: {**self.state.get(param, {}), **state.get(param, {})} for param in self._params})

    def _replace_state(self, state: dict[Tensor, State]) -> None:
        self._take_inner_state()
        self.state.clear()
        self.state.update({param: found for param, found in state.items() if found})
        self.bind()


def is_zero_redundancy(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it is torch's ZeRO, which gives each rank's own optimizer a part of the parameters."""
    return any(cls.__name__ == "ZeroRedundancyOptimizer" for cls in type(optimizer).__mro__)


def _is_elementwise(optimizer: torch.optim.Optimizer) -> bool:
    kind = type(optimizer)
    is_listed = kind.__name__ in _ELEMENTWISE.get(kind.__module__.partition(".")[0], ())
    is_cautious = any(group.get("caution") for group in optimizer.param_groups)  # timm divides by a tensor's mean
    return getattr(optimizer, "is_elementwise", is_listed and not is_cautious)


def _our_keys_in(state: State) -> State:
    return {key: value for key, value in state.items() if is_master_or_average(key)}


@contextmanager
def _learning_rates_as_numbers(algorithm: Algorithm) -> Iterator[None]:
    """Show floats if the config's `lr` is a tensor, which most optimizers can't take.

    An optimizer that turns a float `lr` into tensors by itself keeps those.
    """
    groups = algorithm.param_groups if isinstance(algorithm.defaults.get("lr"), Tensor) else []
    tensors = [(group, group["lr"]) for group in groups]
    for group, lr in tensors:
        group["lr"] = float(lr)
    try:
        yield
    finally:
        for group, lr in tensors:
            group["lr"] = lr
