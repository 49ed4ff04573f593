"""The table of parameters that the back ends work from. It is built once, and again when something changes.

Kernels trust this table with raw addresses. So before every step, `is_current` compares it with the optimizer's
parameters and state, and `collect_gradients` checks the gradients.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hydra_optim.errors import ConfigError
from hydra_optim.optimizers import layout, state_format
from hydra_optim.optimizers import state as states
from hydra_optim.optimizers.groups import Group, names_in, parameters_in, roles_in
from hydra_optim.optimizers.state import AVERAGE, MASTER, MadeFor, State
from hydra_optim.optimizers.state_format import StateFormat

if TYPE_CHECKING:
    from hydra_optim.optimizers.algorithms.base import Algorithm

_GRADIENT = operator.attrgetter("grad")
_PARAMS = operator.itemgetter("params")


@dataclass
class TableSettings:
    master_weights: bool
    keeps_average: bool
    requires_fused: bool  # `optimizer.fused=true`
    uses_triton: bool
    state_format: StateFormat = field(default_factory=StateFormat)


@dataclass(eq=False)
class TableEntry:
    """One parameter. It has started once it has had a gradient, and only then has a master and state."""

    param: Tensor
    name: str
    group: Group
    group_index: int
    exempt: bool  # from weight decay and penalties
    role: str | None
    weight: Tensor  # what the algorithm updates: the parameter, or its master
    started: bool = False
    fused: bool = False
    counts_idle_steps: bool = False  # its step counter advances without a gradient too, as in LAMB
    state: State = field(default_factory=dict)
    state_bits: int = 32
    first_position: int = 0  # of this rank's elements among the model's, which decides their random bits
    new_keys: list[str] = field(default_factory=list)  # the keys of its state that no update has used yet
    is_first_update: bool = False  # see `Algorithm.starts_differently`

    @property
    def has_master(self) -> bool:
        return self.weight is not self.param


class ParameterTable:
    def __init__(
        self,
        algorithm: "Algorithm",
        settings: TableSettings,
        paused: Collection[Tensor],
        made_for: dict[Tensor, MadeFor],
    ):
        """Make the state that is missing, and move the rest to its parameter. This updates `made_for`."""
        self.algorithm, self.settings = algorithm, settings
        self.entries = _list_entries(algorithm.param_groups)
        for entry in self.entries:
            self._check(entry, made_for)
        for entry in self.entries:
            self._prepare(entry, made_for, entry.param in paused)
        if not settings.state_format.is_plain:
            _number_elements(self.entries)
        algorithm.bind()
        for entry in self.entries:
            entry.state = algorithm.state.get(entry.param, {})
        self.started = [entry for entry in self.entries if entry.started]
        self.counting: dict[torch.device, list[TableEntry]] = defaultdict(list)  # by the device of their `step`
        for entry in self.entries:
            if "step" in self.used_keys(entry):
                self.counting[entry.state["step"].device].append(entry)
        self.has_shards = any(layout.is_sharded(entry.param) for entry in self.entries)
        self.gradient_dtypes_differ = False  # whether a gradient of the latest step differs in dtype from its parameter

        self._with_new_state = [entry for entry in self.entries if entry.new_keys]
        self._started_params = [entry.param for entry in self.started]
        self._waiting_params = [entry.param for entry in self.entries if not entry.started]
        # Two parallel lists, so that one `map` fetches every state tensor that a back end uses.
        self._watched_dicts = [entry.state for entry in self.entries for _ in self.used_keys(entry)]
        self._watched_keys = [key for entry in self.entries for key in self.used_keys(entry)]
        self._param_layouts = layout.ExpectedLayouts(self._shards(self._started_params))
        self._gradient_layouts = layout.ExpectedLayouts(self._shards(self._started_params))
        self._fingerprint = self._take_fingerprint()

    def used_keys(self, entry: TableEntry) -> list[str]:
        """The keys of the entry's state that a back end reads or writes."""
        own = [state_format.stored_keys(key, entry.state_bits) for key in self.algorithm.state_keys(entry.group)]
        return [key for key in itertools.chain(*own, (MASTER, AVERAGE)) if key in entry.state]

    def _check(self, entry: TableEntry, made_for: dict[Tensor, MadeFor]) -> None:
        param = entry.param
        if param.is_meta and param.grad is not None:
            raise ConfigError("The optimizer's parameters are on the meta device. Build it after they have weights.")
        if self.settings.state_format.stochastic_rounding and param.dtype == torch.float16:
            raise state_format.not_bf16_error([param.dtype])
        if state := self.algorithm.state.get(param):
            earlier = made_for.get(param) or MadeFor(param.shape, str(param.dtype))
            states.check_shapes(entry.name, param, state, self.algorithm.state_keys(entry.group), earlier)

    def _prepare(self, entry: TableEntry, made_for: dict[Tensor, MadeFor], is_paused: bool) -> None:
        algorithm, param = self.algorithm, entry.param
        state = algorithm.state.get(param, {})
        if algorithm.runs_on_back_ends:
            for key in [key for key, value in state.items() if value is None]:  # as torch's SGD may have saved it
                del state[key]
        keys_before = set(map(states.plain_key, state))
        entry.state_bits = self.settings.state_format.bits_for(param, entry.role)
        entry.started = param.grad is not None or bool(keys_before - {"step"})
        entry.counts_idle_steps = algorithm.counts_idle_steps and not is_paused

        if entry.started:
            entry.weight = states.prepare_master(state, param, self.settings.master_weights)
            if self.settings.keeps_average:
                states.prepare_average(state, param)
            before, now = made_for.get(param) or MadeFor(param.shape, str(param.dtype)), MadeFor.weight(entry.weight)
            # A wrapped optimizer chooses the place and dtype of its state, until those of the weight change.
            if algorithm.runs_on_back_ends or before != now:
                cast = algorithm.runs_on_back_ends or before.dtype != now.dtype
                dtype = self._state_dtype(entry) if cast else None
                state_format.convert_state(state, entry.weight, algorithm.moments, entry.state_bits, dtype)
            made_for[param] = now
        entry.fused = algorithm.is_fused(entry.group, entry.weight)
        if self.settings.requires_fused and entry.started and not layout.can_fuse(entry.weight):
            raise cannot_fuse_error(entry.name, param)
        self._make_missing_state(entry, state)

        entry.new_keys = [key for key in state if states.plain_key(key) not in keys_before]
        entry.is_first_update = algorithm.starts_differently(entry)
        if state:
            algorithm.state[param] = state

    def _state_dtype(self, entry: TableEntry) -> torch.dtype:
        return self.settings.state_format.dtype_for(entry.weight.dtype, entry.state_bits)

    def _make_missing_state(self, entry: TableEntry, state: State) -> None:
        needed = self.algorithm.state_keys(entry.group) if entry.started else ()
        present = {"step", *map(states.plain_key, state)}
        for key in [key for key in needed if key not in present]:
            if entry.state_bits == 8:
                state.update(state_format.zero_codes(key, self.algorithm.moments[key], entry.weight))
            else:
                state[key] = torch.zeros_like(entry.weight, dtype=self._state_dtype(entry), requires_grad=False)
        if "step" in needed or entry.counts_idle_steps:
            # Unfused kernels read the counter in Python, which would wait for an accelerator.
            device = entry.weight.device if entry.fused or self.settings.uses_triton else torch.device("cpu")
            if "step" in state:
                state["step"] = torch.as_tensor(state["step"]).to(device, torch.float32)
            else:
                state["step"] = torch.zeros((), dtype=torch.float32, device=device)

    # The next methods run in every step, and on a GPU take most of its time. So they loop in C, through `map`.

    def _shards(self, tensors: list[Tensor]) -> list[Tensor]:
        return list(map(layout.local, tensors)) if self.has_shards else tensors

    def _take_fingerprint(self) -> list[Any]:
        """Identities and addresses that change when a group, a parameter or a state tensor is replaced."""
        algorithm = self.algorithm
        groups, all_state = algorithm.param_groups, algorithm.state
        lists = list(map(_PARAMS, groups))
        structure = [*map(id, groups), *map(len, lists), *map(id, itertools.chain.from_iterable(lists))]
        state_ids = [*map(id, all_state), *map(id, all_state.values())]
        try:
            tensors = list(map(operator.getitem, self._watched_dicts, self._watched_keys))
            if not algorithm.runs_on_back_ends:  # no kernel of ours follows an address, and its tensors may have none
                return [structure, state_ids, [*map(id, tensors), *map(id, algorithm.inner.param_groups)]]
            addresses = list(map(Tensor.data_ptr, self._shards(self._started_params + tensors)))
        except (KeyError, TypeError):  # a tensor was removed from the state
            return []
        options = [(algorithm.state_keys(group), group.get("fused")) for group in groups]
        return [structure, state_ids, addresses, options]

    def is_current(self) -> bool:
        """Whether the groups, the parameters and the state are still what the table was built from."""
        if any(param.grad is not None for param in self._waiting_params):
            return False
        if self._param_layouts.mismatches(self._shards(self._started_params)):
            return False
        return self._take_fingerprint() == self._fingerprint

    def collect_gradients(self) -> tuple[list[Any], list[TableEntry]]:
        """This rank's gradient or None for each started entry, and the entries that have one.

        A gradient is dense, and laid out as its parameter.
        """
        self.gradient_dtypes_differ = False
        gradients = list(map(_sharded_like_parameter if self.has_shards else _GRADIENT, self._started_params))
        present: list[Any] = gradients
        active = self.started
        if any(map(operator.is_, gradients, itertools.repeat(None))):
            pairs = zip(self._shards(self._started_params), gradients, strict=True)
            present = [shard if found is None else found for shard, found in pairs]  # it stands in for its gradient
            active = [entry for entry, found in zip(self.started, gradients, strict=True) if found is not None]
        for index in self._gradient_layouts.mismatches(present):
            gradients[index] = self._fix_gradient(self.started[index])
        return gradients, active

    def _fix_gradient(self, entry: TableEntry) -> Tensor:
        """Make a gradient dense and lay it out as its parameter, or raise if it can't belong to the parameter."""
        param: Any = entry.param
        shard, gradient = layout.local(param), layout.local(param.grad)
        wrong_dtype = gradient.dtype != shard.dtype and self.algorithm.runs_on_back_ends and not entry.has_master
        if gradient.shape != shard.shape or gradient.device != shard.device or wrong_dtype:
            raise ConfigError(
                f"{entry.name} is {_describe(shard)}, but its gradient is {_describe(gradient)}. "
                "After changing a parameter, call optimizer.zero_grad() and run the backward pass again."
            )
        self.gradient_dtypes_differ |= gradient.dtype != shard.dtype
        if gradient.is_sparse:
            if self.algorithm.takes_sparse_gradients:
                return gradient
            param.grad = gradient.to_dense()
        if layout.is_wrapper(gradient) and not layout.is_wrapper(shard):  # a kernel needs an address
            param.grad = torch.empty_like(param, dtype=gradient.dtype).copy_(param.grad)
        param.grad = states.laid_out_like(param.grad, param, gradient.dtype)
        return layout.local(param.grad)

    def has_first_updates(self) -> bool:
        return any(entry.is_first_update for entry in self._with_new_state)

    def keep_new_state(self) -> None:
        """After an update that went ahead, no state is new any longer."""
        for entry in self._with_new_state:
            entry.new_keys, entry.is_first_update = [], False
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


def with_masters(entries: Iterable[TableEntry]) -> list[TableEntry]:
    return [entry for entry in entries if entry.has_master]


def _list_entries(groups: list[Group]) -> list[TableEntry]:
    names = dict(zip(parameters_in(groups), names_in(groups), strict=True))
    entries = []
    for index, group in enumerate(groups):
        exemptions = group.get("param_exempt") or [False] * len(group["params"])
        for param, exempt, role in zip(group["params"], exemptions, roles_in(group), strict=True):
            entries.append(TableEntry(param, names[param], group, index, exempt, role, weight=param))
    return entries


def _number_elements(entries: list[TableEntry]) -> None:
    elements_before = 0
    for entry in entries:
        entry.first_position = elements_before + state_format.first_position_in(entry.param)
        elements_before += entry.param.numel()


def _sharded_like_parameter(param: Any) -> Tensor | None:
    """This rank's gradient. Tensor parallelism may leave a partial sum where the parameter is replicated."""
    if param.grad is None:
        return None
    if layout.is_sharded(param) and param.grad.placements != param.placements:
        param.grad = param.grad.redistribute(placements=param.placements)
    return layout.local(param.grad)


def _describe(tensor: Tensor) -> str:
    return f"{tuple(tensor.shape)} {tensor.dtype} on {tensor.device}"


def cannot_fuse_error(name: str, param: Tensor) -> ConfigError:
    return ConfigError(
        f"optimizer.fused=true, but torch has no fused kernel for {name}, which is {_describe(param)} with the "
        f"strides {param.stride()}. Set optimizer.fused=null, which fuses where it can."
    )
