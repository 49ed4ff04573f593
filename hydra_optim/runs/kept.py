"""The objects that a run's checkpoints hold: taking their states, and putting them back."""

import io
import pickle
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hydra_optim.checkpoint_files import refused_class
from hydra_optim.distributed import Ranks, is_sharded, local
from hydra_optim.errors import ConfigError, some
from hydra_optim.random_state import RandomState
from hydra_optim.torch_private import tree_map_only

_RANDOM = "random"
_PER_RANK = "per_rank"
_LONGEST_PROBLEM = 300  # characters in a message; torch's list of missing keys can fill a screen
# A checkpoint's own entries, whose names no kept object may have.
_RECORD_KEYS = ("format", "version", "config", "interpolations", "ignored_keys", "data", "run", _PER_RANK)

# These are the same on every rank, or shards of one whole. Anything else may differ, as a data loader's state does.
_SHARED_KINDS = (nn.Module, Optimizer, LRScheduler)


class Kept:
    """The objects of `run.keep`, which are saved and restored, and the values of `run.attach`, which are only saved."""

    def __init__(self, ranks: Ranks):
        self._ranks = ranks
        self._objects: dict[str, Any] = {_RANDOM: RandomState()}
        self._attached: dict[str, Any] = {}
        self._infinite_by_design: set[str] = set()

    def has(self, name: str) -> bool:
        return name in self._objects or name in self._attached or name in _RECORD_KEYS

    def has_model(self) -> bool:
        return any(isinstance(thing, nn.Module) for thing in self._objects.values())

    def attach(self, name: str, value: Any) -> None:
        self._check_unused(name)
        if not callable(value):
            _check_loadable(name, value)
        self._attached[name] = value

    def _check_unused(self, name: str) -> None:
        if self.has(name):
            raise ConfigError(f"The checkpoint already has an entry {name!r}. Choose another name.")

    def add(self, name: str, thing: Any) -> None:
        self._check_unused(name)
        if isinstance(thing, torch.Generator):
            thing = _GeneratorState(thing)
        if isinstance(thing, nn.Module):
            thing = _unwrapped(thing)
            buffers = thing.named_buffers(prefix=name)
            self._infinite_by_design |= {key for key, buffer in buffers if not _is_finite(buffer)}  # such as a mask
        if not hasattr(thing, "state_dict") or not hasattr(thing, "load_state_dict"):
            raise ConfigError(
                f"run.keep({name}=...) got a {type(thing).__name__}, which can't be saved and restored. It takes a "
                "torch.Generator, or anything with state_dict() and load_state_dict()."
            )
        _check_loadable(name, thing.state_dict())
        self._objects[name] = thing

    def find_not_finite(self) -> str | None:
        """The name of a parameter or buffer on this rank that has become NaN or infinite."""
        for prefix, module in self._objects.items():
            if isinstance(module, nn.Module):
                for name, tensor in [*module.named_parameters(prefix), *module.named_buffers(prefix)]:
                    if name not in self._infinite_by_design and not _is_finite(tensor):
                        return name
        return None

    def take_states(self) -> dict[str, Any]:
        """Every rank must call this. Shards are gathered, so that any number of ranks can resume."""
        states = {name: thing.state_dict() for name, thing in self._objects.items()}
        of_this_rank = {
            name: state for name, state in states.items() if not isinstance(self._objects[name], _SHARED_KINDS)
        }
        for name in of_this_rank.keys() - {_RANDOM}:  # a state can take on other types as the run goes on
            _check_loadable(name, of_this_rank[name])
        for name, value in self._attached.items():
            states[name] = value() if callable(value) else value
            _check_loadable(name, states[name])
        if self._ranks.size > 1:
            states[_PER_RANK] = self._ranks.gather(of_this_rank)
        return gather_shards(states)

    def restore(self, checkpoint: dict[str, Any]) -> None:
        per_rank = checkpoint.get(_PER_RANK, [])
        if len(per_rank) == self._ranks.size:
            checkpoint = {**checkpoint, **per_rank[self._ranks.rank]}
        elif self._ranks.size > 1:  # one rank's random state on all of them would make their dropout alike
            checkpoint = {name: state for name, state in checkpoint.items() if name != _RANDOM}

        names = [name for name in self._objects if name != _RANDOM]
        if missing := [name for name in names if name not in checkpoint]:
            raise ConfigError(f"The checkpoint has no {some(missing)}: the app didn't keep that when it saved.")
        for name in names:
            _load(name, self._objects[name], checkpoint[name])
        if _RANDOM in checkpoint:  # last, since loading the others may draw numbers
            self._objects[_RANDOM].load_state_dict(checkpoint[_RANDOM])


class _GeneratorState:
    """Gives a `torch.Generator` the `state_dict` interface."""

    def __init__(self, generator: torch.Generator):
        self.state_dict, self.load_state_dict = generator.get_state, generator.set_state


def gather_shards(state: Any) -> Any:
    """`state` with whole tensors in place of FSDP2's shards. Every rank must call this."""
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return state
    return tree_map_only(Tensor, lambda tensor: tensor.full_tensor().cpu() if is_sharded(tensor) else tensor, state)


def _unwrapped(module: nn.Module) -> nn.Module:
    """The module inside DDP and `torch.compile`, whose prefixes would tie a checkpoint to them."""
    if isinstance(module, DistributedDataParallel | DataParallel):
        return _unwrapped(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else _unwrapped(compiled)


def _is_finite(tensor: Tensor) -> bool:
    values = local(tensor.detach())
    is_float8 = values.element_size() == 1  # torch can't sum those
    if not values.is_floating_point() or is_float8 or values.is_meta:
        return True
    # A sum is one pass that allocates nothing. It can also overflow, so look closer where it fails.
    return bool(values.sum().isfinite()) or bool(values.isfinite().all())


def _check_loadable(name: str, state: Any) -> None:
    """Refuse now what `torch.load(weights_only=True)` would refuse on resuming, when it is too late."""
    file = io.BytesIO()
    try:
        torch.save(tree_map_only(Tensor, lambda tensor: None, state), file)
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"The state of {name} can't go into a checkpoint ({refused_class(error) or error}). Its state_dict() "
            "may hold tensors, numbers, text, and lists and dicts of those."
        ) from error


def _load(name: str, thing: Any, state: Any) -> None:
    if not isinstance(thing, nn.Module):
        thing.load_state_dict(state)
        return
    current = thing.state_dict()
    try:
        thing.load_state_dict({key: _sharded_like(current.get(key), value) for key, value in state.items()})
    except RuntimeError as error:
        heading, *problems = str(error).splitlines()  # torch lists one problem a line
        first_problem = (problems[0] if problems else heading).strip()[:_LONGEST_PROBLEM]
        raise ConfigError(
            f"The checkpoint's {name} is another model: {first_problem} Set the model's keys as they were."
        ) from error


def _sharded_like(current: Any, whole: Any) -> Any:
    if not isinstance(current, Tensor) or not is_sharded(current):
        return whole
    from torch.distributed.tensor import distribute_tensor

    shard: Any = current
    return distribute_tensor(whole.to(shard.device), shard.device_mesh, shard.placements, src_data_rank=None)
