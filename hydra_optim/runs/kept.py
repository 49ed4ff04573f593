"""The checkpointer of an app's own loop: the objects that it keeps, and taking and restoring their states."""

import copy
import io
import itertools
import math
import pickle
import warnings
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hydra_optim.checkpoint_files import BEST, FROZEN, frozen_left_out, lack_in_words, refused_classes
from hydra_optim.distributed import Ranks, has_process_group, is_sharded, local, sharded_like, whole
from hydra_optim.errors import ConfigError, ConfigWarning, diverged, some, warn
from hydra_optim.modules import unwrapped
from hydra_optim.optimizers import optimizer as our_optimizer
from hydra_optim.optimizers.layout import is_wrapper
from hydra_optim.random_state import RandomState
from hydra_optim.runs import frozen
from hydra_optim.runs.optimizers import Parts, parameters_of
from hydra_optim.runs.progress import Progress
from hydra_optim.torch_private import tree_map_only

# A checkpoint's own entries. The dots keep the later ones apart from any name that an app has used.
BATCHES = "run.batches"
_RANDOM, _PER_RANK, _LOOSE, _LAYOUT = "random", "per_rank", "run.parameters", "run.layout"
_OWN_KEYS = ("format", "version", "run", _RANDOM, _PER_RANK, _LOOSE, _LAYOUT, FROZEN)
_LONGEST_PROBLEM = 300  # characters in a message; torch's list of missing keys can fill a screen

_LOAD_FROZEN = "Load those that the run started from before the loop, even if run.resuming."
_CHANGED_SINCE_BEST = (
    "They have changed since, so the run can't go back to its best. Give the model its starting weights, and call "
    "hydra_optim.load_trained_weights. To unfreeze weights during a run with patience, use a rule's `start`."
)

# These are the same on every rank, or shards of one whole. Anything else may differ, as a data loader's state does.
_SHARED_KINDS = (nn.Module, Optimizer, LRScheduler)


class Kept:
    """What was built or given to `run.keep` is saved and restored. What was given to `run.attach` is only saved."""

    def __init__(self, ranks: Ranks, progress: Progress, reserved_names: Iterable[str]):
        self._ranks, self._progress, self._reserved = ranks, progress, {*_OWN_KEYS, *reserved_names}
        self._objects: dict[str, Any] = {}
        self._attached: dict[str, Any] = {}
        self._infinite_by_design: set[str] = set()
        self._sums_at_save: dict[str, float] = {}
        # For each model whose frozen weights aren't saved, their digests when the loop started.
        self._frozen: dict[str, frozen.Digests] = {}
        # How the objects came to be. A resumed app must set them up alike, and `_check_layout` sees to that.
        self._named_by_us: list[str] = []
        self._built_in_loop: list[str] = []
        self._epochs_with_a_build: set[int] = set()

    def has(self, name: str) -> bool:
        return name in self._objects or name in self._attached or name in self._reserved

    def holds(self, thing: Any) -> bool:
        return any(thing is held for held in self._objects.values())

    def of_kind(self, kind: type) -> dict[str, Any]:
        return {name: thing for name, thing in self._objects.items() if isinstance(thing, kind)}

    def attach(self, name: str, value: Any) -> None:
        self._check_unused(name)
        if not callable(value):
            check_loadable(name, value)
        self._attached[name] = value

    def add(self, name: str, thing: Any) -> None:
        self._check_unused(name)
        if isinstance(thing, nn.Module):
            thing = unwrapped(thing)  # the wrappers' prefixes would tie a checkpoint to them
            buffers = thing.named_buffers(prefix=name)
            self._infinite_by_design |= {key for key, buffer in buffers if not _is_finite(buffer)}  # such as a mask
        is_stateful = hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")
        if not is_stateful and not isinstance(thing, torch.Generator):
            raise ConfigError(
                f"run.keep({name}=...) got a {type(thing).__name__}, which can't be saved and restored. It takes a "
                "torch.Generator, or anything with state_dict() and load_state_dict()."
            )
        check_loadable(name, _state_of(thing))
        self._objects[name] = thing

    def leave_out_frozen(self, name: str) -> None:
        """Save the model `name` without the frozen weights that are still as the app gave them to the loop."""
        self._frozen[name] = {}

    def _check_unused(self, name: str) -> None:
        if self.has(name):
            raise ConfigError(f"The checkpoint already has an entry {name!r}. Choose another name.")

    def start(self, builds: Iterable[Parts]) -> None:
        """The loop starts. What was built and has no name yet becomes `model`, `optimizer_2` and so on."""
        for parts in builds:
            self._named_by_us += self._add_build(parts)
        if not self.of_kind(nn.Module):
            raise ConfigError("A checkpoint would hold no model. Call run.build or run.keep before the loop.")
        trained = {param for optimizer in self.of_kind(Optimizer).values() for param in parameters_of(optimizer)}
        self._frozen = {name: frozen.digests_of_frozen(self._objects[name], trained) for name in self._frozen}

    def add_build_in_loop(self, parts: Parts) -> bool:
        """Keep it if it trains kept parameters, in place of an earlier such build. Any other is a passing probe."""
        if self._parameters_of_modules().isdisjoint(parameters_of(parts["optimizer"])):
            return False
        for name in self._built_in_loop:
            del self._objects[name]
        self._built_in_loop = self._add_build(parts)
        self._epochs_with_a_build.add(self._progress.done)
        return True

    def _add_build(self, parts: Parts) -> list[str]:
        names = []
        for kind, thing in parts.items():
            is_inside_another = kind == "model" and self._parameters_of_modules().issuperset(thing.parameters())
            if not is_inside_another and not self.holds(thing):
                candidates = (kind if number == 1 else f"{kind}_{number}" for number in itertools.count(1))
                names.append(next(name for name in candidates if not self.has(name)))
                self.add(names[-1], thing)
        return names

    def _parameters_of_modules(self) -> set[Tensor]:
        return {parameter for module in self.of_kind(nn.Module).values() for parameter in module.parameters()}

    def _loose_parameters(self) -> dict[str, Tensor]:
        """Those that an optimizer trains and no module holds, such as a loss's temperature from `add_param_group`."""
        in_modules = self._parameters_of_modules()
        loose: dict[str, Tensor] = {}
        for name, optimizer in self.of_kind(Optimizer).items():
            own = [parameter for parameter in parameters_of(optimizer) if parameter not in in_modules]
            loose |= {f"{name}.{index}": parameter for index, parameter in enumerate(own)}
        return loose

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        for prefix, module in self.of_kind(nn.Module).items():
            for name, tensor in [*module.named_parameters(prefix), *module.named_buffers(prefix)]:
                if name not in self._infinite_by_design:
                    yield name, tensor
        yield from self._loose_parameters().items()

    def is_as_saved(self) -> bool:
        """Whether no weight has changed since the last save, as far as their sums tell."""
        has_changed = {name: _sum(tensor) for name, tensor in self._weights()} != self._sums_at_save
        return not self._ranks.any(has_changed)[0]

    def save(self, folder: Path) -> dict[str, Any]:
        """Shards are gathered, so that any number of ranks can resume. Only the first rank keeps them."""
        self._sums_at_save = self.check_finite(dict(self._weights()))
        states = {name: _state_of(thing) for name, thing in self._objects.items()}
        left_out = {name: frozen.still_in(states[name], digests) for name, digests in self._frozen.items()}
        for name, digests in left_out.items():
            for key in digests:
                del states[name][key]
        shared = self._shared_names()
        of_this_rank = {name: gather_shards(state) for name, state in states.items() if name not in shared}
        states |= of_this_rank
        for name, state in of_this_rank.items():  # a state can take on other types as the run goes on
            check_loadable(name, state)
        states[_RANDOM] = of_this_rank[_RANDOM] = RandomState().state_dict()
        for name, value in self._attached.items():
            states[name] = value() if callable(value) else value
            check_loadable(name, states[name])
        if self._ranks.size > 1:
            states[_PER_RANK] = self._ranks.gather(of_this_rank)
        states[_LOOSE] = {name: parameter.detach() for name, parameter in self._loose_parameters().items()}
        states[_LAYOUT] = {
            "named_by_us": self._named_by_us,
            "built_in_loop": self._built_in_loop,
            "epochs_with_a_build": sorted(self._epochs_with_a_build),
        }
        if any(left_out.values()):
            states[FROZEN] = left_out
        return {name: gather_shards(state, keep=self._ranks.first) for name, state in states.items()}

    def _shared_names(self) -> set[str]:
        return {name for kind in _SHARED_KINDS for name in self.of_kind(kind)}

    def check_finite(self, weights: dict[str, Tensor]) -> dict[str, float]:
        """Raise on every rank if a weight isn't finite. Returns each one's sum."""
        sums = {name: _sum(tensor) for name, tensor in weights.items()}
        # A sum is one pass that allocates nothing. It can also overflow, so look closer where it isn't finite.
        broken = [name for name, total in sums.items() if not math.isfinite(total) and not _is_finite(weights[name])]
        if self._ranks.any(bool(broken))[0]:
            raise diverged(self._progress.updates, f"{broken[0] if broken else 'a weight'} isn't finite")
        return sums

    def _for_this_rank(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        per_rank = checkpoint.get(_PER_RANK, [])
        if len(per_rank) == self._ranks.size:
            return {**checkpoint, **per_rank[self._ranks.rank]}
        if self._ranks.size > 1:  # one rank's random state on all of them would make their dropout alike
            return {name: state for name, state in checkpoint.items() if name != _RANDOM}
        return checkpoint

    def restore(self, checkpoint: dict[str, Any], folder: Path) -> None:
        checkpoint = self._for_this_rank(checkpoint)
        if _LAYOUT in checkpoint:
            self._check_layout(checkpoint[_LAYOUT], checkpoint["run"]["done"])
        missing = [name for name in self._objects if name not in checkpoint and name != BATCHES]
        behind = [name for name in missing if name in self._named_by_us and name in self.of_kind(LRScheduler)]
        if missing != behind:
            raise ConfigError(f"The checkpoint has no {some(missing)}: the app didn't keep that when it saved.")
        self._check_frozen_weights(checkpoint, "The checkpoint", _LOAD_FROZEN)
        for name in behind:
            _fast_forward(self._objects[name], checkpoint["run"]["updates"])
        self._load_loose_parameters(checkpoint.get(_LOOSE, {}))
        if new := self._loose_parameters().keys() - checkpoint.get(_LOOSE, {}).keys():
            warn(f"The checkpoint has no values for {len(new)} parameter(s) outside the kept models. They start anew.")
        for name, thing in self._objects.items():
            if name in checkpoint:
                _load(name, thing, checkpoint)
        if _RANDOM in checkpoint:  # last, since loading the others may draw numbers
            RandomState().load_state_dict(checkpoint[_RANDOM])

    def go_back_to(self, checkpoint: dict[str, Any]) -> None:
        """Load an earlier checkpoint of this run after its loop, during which the app may have built more."""
        checkpoint = self._for_this_rank(checkpoint)
        self._check_frozen_weights(checkpoint, BEST, _CHANGED_SINCE_BEST)
        self._load_loose_parameters(checkpoint.get(_LOOSE, {}))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConfigWarning)  # of a config that has changed since: nothing trains on
            for name, thing in self._objects.items():
                if name in checkpoint and name not in self._built_in_loop:
                    _load(name, thing, checkpoint)

    def _check_frozen_weights(self, checkpoint: dict[str, Any], title: str, fix: str) -> None:
        """Raise on every rank unless the models have the weights that the checkpoint has left out."""
        for name, module in self.of_kind(nn.Module).items():
            if left_out := frozen_left_out(checkpoint, name):
                by_rank = self._ranks.gather(frozen.other_than(left_out, module.state_dict()))
                if others := next(filter(None, by_rank), None):
                    raise ConfigError(f"{title} {lack_in_words(left_out)}. {frozen.differ_in_words(others)} {fix}")

    def _check_layout(self, saved: dict[str, Any], done: int) -> None:
        """Resuming skips the epochs that are done, and so whatever the app set up inside them."""
        self._epochs_with_a_build = set(saved["epochs_with_a_build"])
        builds_in_every_epoch = self._epochs_with_a_build == set(range(done))
        needed = [] if builds_in_every_epoch else saved["built_in_loop"]
        if lacking := [name for name in needed if name not in self._objects]:
            raise ConfigError(
                f"The checkpoint has {some(lacking)}, which the app built inside its loop, in a part that resuming "
                "skips. Build that before the loop `if run.resuming`, or use one optimizer and a rule's `start`."
            )
        saved_names = [*saved["named_by_us"], *needed]
        if self._named_by_us and not all(name in self._objects for name in saved_names):
            raise ConfigError(
                f"The checkpoint has {some(saved_names, 9)} from the app's builds, but this launch has built only "
                f"{some(self._named_by_us, 9)}. Name the ones that train with run.keep, or build the same again."
            )

    def _load_loose_parameters(self, saved: dict[str, Tensor]) -> None:
        loose = self._loose_parameters()
        for name in loose.keys() & saved.keys():
            if loose[name].shape != saved[name].shape:
                raise ConfigError(
                    f"The parameter {name}, which no kept model holds, is {tuple(saved[name].shape)} in the checkpoint "
                    f"and {tuple(loose[name].shape)} here. Add the same parameter groups as before, in the same order."
                )
            loose[name].detach().copy_(sharded_like(loose[name], saved[name]))


def _state_of(thing: Any) -> Any:
    return thing.get_state() if isinstance(thing, torch.Generator) else thing.state_dict()


def _load(name: str, thing: Any, checkpoint: dict[str, Any]) -> None:
    state = checkpoint[name]
    if isinstance(thing, torch.Generator):
        thing.set_state(state)
    elif isinstance(thing, nn.Module):
        load_module(name, thing, state, frozen_left_out(checkpoint, name))
    elif isinstance(thing, our_optimizer.Optimizer):  # it copies one parameter's state at a time
        thing.load_state_dict(state)
    else:  # it might hold on to tensors that are mapped from the file, which the next save replaces
        thing.load_state_dict(copy.deepcopy(state))


def load_module(name: str, module: nn.Module, state: dict[str, Any], left_out: Collection[str]) -> None:
    """The weights that are `left_out` of `state` stay as they are."""
    current = module.state_dict()
    fitted: Any = OrderedDict((key, sharded_like(current.get(key), value)) for key, value in state.items())
    # Modules such as MNASNet read their version from this. Without it in the file, they are taken to be today's.
    fitted._metadata = getattr(state, "_metadata", None) or getattr(current, "_metadata", None)
    try:
        outcome = module.load_state_dict(fitted, strict=not left_out)
    except RuntimeError as error:
        heading, *problems = str(error).splitlines()  # torch lists one problem a line
        raise _another_model(name, (problems[0] if problems else heading).strip()[:_LONGEST_PROBLEM]) from error
    if left_out and (unmatched := {*outcome.missing_keys, *outcome.unexpected_keys}.difference(left_out)):
        raise _another_model(name, f"Only one of the two has {some(sorted(unmatched))}.")


def _another_model(name: str, problem: str) -> ConfigError:
    return ConfigError(f"The checkpoint's {name} is another model: {problem} Set the model's keys as they were.")


def _fast_forward(scheduler: LRScheduler, updates: int) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        for _ in range(updates):
            scheduler.step()


def gather_shards(state: Any, *, keep: bool = True) -> Any:
    """`state` with whole tensors in place of FSDP2's shards. Every rank must call this.

    A rank that doesn't `keep` them gets None for each, and so holds one at a time.
    """

    def gather(tensor: Tensor) -> Tensor | None:
        if not is_sharded(tensor):
            return tensor
        gathered = whole(tensor)
        return gathered.cpu() if keep else None

    if not has_process_group():
        return state
    gathered = tree_map_only(Tensor, gather, state)
    if hasattr(state, "_metadata"):
        gathered._metadata = copy.copy(state._metadata)
    return gathered


def _floats_of(tensor: Tensor) -> Tensor:
    """This rank's values, or none if they can't become NaN or torch can't sum them, as with float8 or torchao's."""
    values = local(tensor.detach())
    can_be_summed = values.is_floating_point() and values.element_size() > 1 and not values.is_meta
    return values if can_be_summed and not is_wrapper(values) else torch.zeros(0, device="cpu")


def _sum(tensor: Tensor) -> float:
    return float(_floats_of(tensor).sum())


def _is_finite(tensor: Tensor) -> bool:
    return bool(_floats_of(tensor).isfinite().all())


def check_loadable(name: str, state: Any) -> None:
    """Refuse now what `torch.load(weights_only=True)` would refuse on resuming, when it is too late."""
    file = io.BytesIO()
    try:
        torch.save(tree_map_only(Tensor, lambda tensor: None, state), file)
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError) as error:
        problem = some(refused_classes(io.BytesIO(file.getvalue()))) or error
        raise ConfigError(
            f"The state of {name} can't go into a checkpoint ({problem}). Its state_dict() may hold tensors, numbers, "
            "text, and lists and dicts of those."
        ) from error
