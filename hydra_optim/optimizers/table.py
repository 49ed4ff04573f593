"""The table of parameters that the back ends work from. It is built once, and again when something changes.

Kernels trust this table with raw addresses. So before every step, `is_current` compares it with the optimizer's
parameters and state, and `collect_gradients` checks the gradients.
"""

import operator
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hydra_optim.errors import ConfigError
from hydra_optim.optimizers import algorithms, layout
from hydra_optim.optimizers import state as states
from hydra_optim.optimizers.groups import Group, names_in, parameters_in
from hydra_optim.optimizers.state import AVERAGE, MASTER, MadeFor, State

_GRADIENT = operator.attrgetter("grad")


@dataclass
class TableSettings:
    master_weights: bool
    keeps_average: bool
    requires_fused: bool  # `optimizer.fused=true`
    uses_triton: bool


@dataclass(eq=False)
class Entry:
    """One parameter. It has started once it has had a gradient, and only then has a master and state."""

    param: Tensor
    name: str
    group: Group
    group_index: int
    exempt: bool  # from weight decay and penalties
    weight: Tensor  # what the algorithm updates: the parameter, or its master
    started: bool = False
    fused: bool = False
    counts_idle_steps: bool = False  # its step counter advances without a gradient too, as in LAMB
    state: State = field(default_factory=dict)
    new_keys: list[str] = field(default_factory=list)  # the keys of its state that no update has used yet

    @property
    def has_master(self) -> bool:
        return self.weight is not self.param

    @property
    def is_undamped(self) -> bool:
        """Whether this update ignores SGD's `dampening`. As in torch, the first gradient enters the momentum whole."""
        return "momentum_buffer" in self.new_keys and bool(self.group["dampening"])


class Table:
    def __init__(
        self,
        algorithm: torch.optim.Optimizer,
        settings: TableSettings,
        paused: Collection[Tensor],
        made_for: dict[Tensor, MadeFor],
    ):
        """Make the state that is missing, and move the rest to its parameter. This updates `made_for`."""
        self.algorithm, self.settings = algorithm, settings
        self._built_in = algorithm if isinstance(algorithm, algorithms.BuiltIn) else None
        self.entries = _list_entries(algorithm.param_groups)
        for entry in self.entries:
            self._check(entry, made_for)
        for entry in self.entries:
            self._prepare(entry, made_for, entry.param in paused)
        self.started = [entry for entry in self.entries if entry.started]
        self.has_shards = any(layout.is_sharded(entry.param) for entry in self.entries)
        self.gradient_dtypes_differ = False  # whether a gradient of the latest step differs in dtype from its parameter

        self._with_new_state = [entry for entry in self.entries if entry.new_keys]
        self._started_params = [entry.param for entry in self.started]
        self._waiting_params = [entry.param for entry in self.entries if not entry.started]
        # Two parallel lists, so that `map(dict.get, ...)` fetches every state tensor that a back end uses.
        self._watched_dicts = [entry.state for entry in self.entries for _ in self.used_keys(entry)]
        self._watched_keys = [key for entry in self.entries for key in self.used_keys(entry)]
        self._param_layouts = layout.ExpectedLayouts(self._shards(self._started_params))
        self._gradient_layouts = layout.ExpectedLayouts(self._shards(self._started_params))
        self._fingerprint = self._take_fingerprint()

    def _algorithm_keys(self, group: Group) -> tuple[str, ...]:
        return self._built_in.state_keys(group) if self._built_in else ()

    def used_keys(self, entry: Entry) -> list[str]:
        """The keys of the entry's state that a back end reads or writes."""
        return [key for key in (*self._algorithm_keys(entry.group), MASTER, AVERAGE) if key in entry.state]

    def _check(self, entry: Entry, made_for: dict[Tensor, MadeFor]) -> None:
        param = entry.param
        if param.is_meta and param.grad is not None:
            raise ConfigError("The optimizer's parameters are on the meta device. Build it after they have weights.")
        if state := self.algorithm.state.get(param):
            earlier = made_for.get(param) or MadeFor(param.shape, str(param.dtype))
            states.check_shapes(entry.name, param, state, self._algorithm_keys(entry.group), earlier)

    def _prepare(self, entry: Entry, made_for: dict[Tensor, MadeFor], is_paused: bool) -> None:
        param = entry.param
        state = self.algorithm.state.get(param, {})
        if self._built_in and state.get("momentum_buffer", 0) is None:  # as torch's SGD may have saved it
            del state["momentum_buffer"]
        keys_before = set(state)
        entry.started = param.grad is not None or bool(keys_before - {"step"})
        entry.counts_idle_steps = isinstance(self.algorithm, algorithms.Lamb) and not is_paused

        if entry.started:
            entry.weight = states.prepare_master(state, param, self.settings.master_weights)
            if self.settings.keeps_average:
                states.prepare_average(state, param)
            earlier_dtype = made_for[param].dtype if param in made_for else str(param.dtype)
            # An algorithm that isn't built in may choose its state's dtype, until the weight's dtype changes.
            cast = self._built_in is not None or earlier_dtype != str(entry.weight.dtype)
            states.move_algorithm_state(state, entry.weight, cast=cast)
            made_for[param] = MadeFor(param.shape, str(entry.weight.dtype))
        if self._built_in:
            self._prepare_built_in(entry, state)

        entry.state = state
        entry.new_keys = [key for key in state if key not in keys_before]
        if state:
            self.algorithm.state[param] = state

    def _prepare_built_in(self, entry: Entry, state: State) -> None:
        weight = entry.weight
        entry.fused = entry.group["fused"] is not False and layout.can_fuse(weight)
        if self.settings.requires_fused and entry.started and not entry.fused:
            raise ConfigError(cannot_fuse_message(entry.name, entry.param))
        if isinstance(self.algorithm, algorithms.SGD) and weight.is_cpu and weight.dtype in layout.HALF_DTYPES:
            entry.fused = False  # torch 2.9's fused SGD fails to update most elements of such a weight

        needed = self._algorithm_keys(entry.group) if entry.started else ()
        for key in needed:
            if key != "step" and key not in state:
                state[key] = torch.zeros_like(weight, requires_grad=False)
        if "step" in needed or entry.counts_idle_steps:
            # Unfused kernels read the counter in Python, which would wait for an accelerator.
            device = weight.device if entry.fused or self.settings.uses_triton else torch.device("cpu")
            if "step" in state:
                state["step"] = torch.as_tensor(state["step"]).to(device, torch.float32)
            else:
                state["step"] = torch.zeros((), dtype=torch.float32, device=device)

    # The next methods run in every step, and on a GPU take most of its time. So they loop in C, through `map`.

    def _shards(self, tensors: list[Tensor]) -> list[Tensor]:
        return list(map(layout.local, tensors)) if self.has_shards else tensors

    def _take_fingerprint(self) -> list[Any]:
        """Identities and addresses that change when a group, a parameter or a state tensor is replaced."""
        groups, all_state = self.algorithm.param_groups, self.algorithm.state
        structure = [(id(group), *map(id, group["params"])) for group in groups]
        tensors: list[Any] = list(map(dict.get, self._watched_dicts, self._watched_keys))
        if self._built_in is None:  # no kernel of ours reads its own state, so only masters and averages count
            state_ids = [id(all_state.get(entry.param)) for entry in self.started if self.used_keys(entry)]
            return [structure, state_ids, list(map(id, tensors))]
        options = [(self._built_in.state_keys(group), group["fused"]) for group in groups]
        state_ids = [*map(id, all_state), *map(id, all_state.values())]
        try:
            addresses = list(map(Tensor.data_ptr, self._shards(self._started_params + tensors)))
        except TypeError:  # a tensor was removed from the state
            addresses = []
        return [structure, options, state_ids, addresses]

    def is_current(self) -> bool:
        """Whether the groups, the parameters and the state are still what the table was built from."""
        if any(param.grad is not None for param in self._waiting_params):
            return False
        if self._param_layouts.mismatches(self._shards(self._started_params)):
            return False
        return self._take_fingerprint() == self._fingerprint

    def collect_gradients(self) -> list[Any]:
        """This rank's gradient for each started entry, or None. It is dense, and laid out as its parameter."""
        self.gradient_dtypes_differ = False
        gradients = list(map(_sharded_like_parameter if self.has_shards else _GRADIENT, self._started_params))
        params = self._shards(self._started_params)
        # A parameter stands in for its missing gradient.
        present = [shard if found is None else found for shard, found in zip(params, gradients, strict=True)]
        for index in self._gradient_layouts.mismatches(present):
            gradients[index] = self._fix_gradient(self.started[index])
        return gradients

    def _fix_gradient(self, entry: Entry) -> Tensor:
        """Make a gradient dense and lay it out as its parameter, or raise if it can't belong to the parameter."""
        param: Any = entry.param
        shard, gradient = layout.local(param), layout.local(param.grad)
        wrong_dtype = gradient.dtype != shard.dtype and self._built_in is not None and not entry.has_master
        if gradient.shape != shard.shape or gradient.device != shard.device or wrong_dtype:
            raise ConfigError(
                f"{entry.name} is {_describe(shard)}, but its gradient is {_describe(gradient)}. "
                "After changing a parameter, call optimizer.zero_grad() and run the backward pass again."
            )
        self.gradient_dtypes_differ |= gradient.dtype != shard.dtype
        if gradient.is_sparse:
            if isinstance(self.algorithm, torch.optim.SparseAdam):
                return gradient
            param.grad = gradient.to_dense()
        param.grad = states.laid_out_like(param.grad, param, gradient.dtype)
        return layout.local(param.grad)

    def has_new_damped_momentum(self) -> bool:
        """Whether a parameter is in its first update under SGD with dampening."""
        return any(entry.is_undamped for entry in self._with_new_state)

    def keep_new_state(self) -> None:
        """After an update that went ahead, no state is new any longer."""
        for entry in self._with_new_state:
            entry.new_keys = []
        self._with_new_state = []

    def drop_new_state(self) -> bool:
        """After a skipped update, remove the state that was made for it. Returns whether there was any."""
        for entry in self._with_new_state:
            for key in entry.new_keys:
                entry.state.pop(key, None)
            if AVERAGE in entry.new_keys:
                states.pop_shared_average(entry.state)
            if not entry.state:
                self.algorithm.state.pop(entry.param, None)
        return bool(self._with_new_state)


def _list_entries(groups: list[Group]) -> list[Entry]:
    names = dict(zip(parameters_in(groups), names_in(groups), strict=True))
    entries = []
    for index, group in enumerate(groups):
        exemptions = group.get("param_exempt") or [False] * len(group["params"])
        for param, exempt in zip(group["params"], exemptions, strict=True):
            entries.append(Entry(param, names[param], group, index, exempt, weight=param))
    return entries


def _sharded_like_parameter(param: Any) -> Tensor | None:
    """This rank's gradient. Tensor parallelism may leave a partial sum where the parameter is replicated."""
    if param.grad is None:
        return None
    if layout.is_sharded(param) and param.grad.placements != param.placements:
        param.grad = param.grad.redistribute(placements=param.placements)
    return layout.local(param.grad)


def _describe(tensor: Tensor) -> str:
    return f"{tuple(tensor.shape)} {tensor.dtype} on {tensor.device}"


def cannot_fuse_message(name: str, param: Tensor) -> str:
    return (
        f"optimizer.fused=true, but torch has no fused kernel for {name}, which is {_describe(param)} with the "
        f"strides {param.stride()}. Set optimizer.fused=null, which fuses where it can."
    )
