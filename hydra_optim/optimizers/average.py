"""The exponential moving average of the weights.

A parameter's average lies in its optimizer state, where the back ends move it. This module has the rest: how far
to move, the norm layers' running statistics, and putting the average into the model.
"""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hydra_optim.errors import ConfigError
from hydra_optim.modules import reshard, without_wrappers
from hydra_optim.optimizers import layout, multi_tensor
from hydra_optim.optimizers.state import AVERAGE, SHARED_PREFIX, State, pop_shared_average
from hydra_optim.torch_private import RunningNormBase, own_buffers, write_count

_WARMUP_POWER = 2 / 3  # timm's default
_LARGEST_START_SHARE = 0.25  # of the starting weights in the last average, for `check_length`
_UPDATES = f"{SHARED_PREFIX}updates"


@dataclass
class _Statistic:
    """A running mean or variance. Moving a model replaces its buffers, so this keeps the dict that holds it."""

    buffers: dict[str, Tensor]
    key: str
    average: Tensor

    @property
    def current(self) -> Tensor:
        return self.buffers[self.key]


class WeightAverage:
    """The part of the average that belongs to no one parameter: the count of updates, and the running statistics."""

    def __init__(self, decay: float, warmup: bool, model: nn.Module | None):
        self.decay, self.warmup = decay, warmup
        self.is_in_model = False
        self._updates = torch.zeros((), dtype=torch.float32, device="cpu")
        self._statistics = _find_statistics(model) if model is not None else {}
        self._model = weakref.ref(model) if model is not None else None
        self._writes_at_build = self._count_writes()
        self._has_started = False

    def to_dict(self) -> dict[str, Any]:
        """For a pickle. It has the dicts in which the model keeps its statistics, and not the model."""
        return {
            "decay": self.decay,
            "warmup": self.warmup,
            "updates": self._updates,
            "statistics": {name: (found.buffers, found.key, found.average) for name, found in self._statistics.items()},
            "statistics_are_fresh": self._statistics_are_fresh(),
            "has_started": self._has_started,
            "is_in_model": self.is_in_model,
        }

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "WeightAverage":
        average = cls(saved["decay"], saved["warmup"], None)
        average._updates, average._has_started = saved["updates"], saved["has_started"]
        average._statistics = {name: _Statistic(*found) for name, found in saved["statistics"].items()}
        average.is_in_model = saved["is_in_model"]
        if not saved["statistics_are_fresh"]:
            average._writes_at_build = None  # which no count equals
        return average

    def check_length(self, total_steps: int) -> None:
        """Raise if much of the average would still be the starting weights. A warm-up drops those at once."""
        start_share = self.decay**total_steps
        if not self.warmup and start_share > _LARGEST_START_SHARE:
            raise ConfigError(
                f"With optimizer.ema_decay={self.decay}, {start_share:.0%} of the weight average would still be the "
                f"starting weights after {total_steps} updates. Set optimizer.ema_warmup=true, or lower "
                "optimizer.ema_decay."
            )

    def _modules(self) -> list[nn.Module]:
        model = self._model() if self._model else None
        return [] if model is None else list(model.modules())

    def _count_writes(self) -> int | None:
        return sum(write_count(param) for module in self._modules() for param in module.parameters(recurse=False))

    def _statistics_are_fresh(self) -> bool:
        """Whether the statistics taken at build are still the ones to start from: no weights were loaded since."""
        return self._count_writes() == self._writes_at_build

    def attach(self, states: list[State]) -> None:
        """Before an update: follow the model's device, and store the count and the statistics in the last state.

        `torch.distributed.checkpoint` keeps nothing that isn't in a parameter's state.
        """
        if not self._has_started and not self._statistics_are_fresh():
            for statistic in self._statistics.values():
                statistic.average = _copy_in_fp32(statistic.current)
        self._has_started = True
        self._updates = self._updates.to(states[-1][AVERAGE].device)
        for statistic in self._statistics.values():
            statistic.average = statistic.average.to(statistic.current.device)

        for state in states:
            pop_shared_average(state)
        states[-1][_UPDATES] = self._updates
        states[-1].update({SHARED_PREFIX + name: found.average for name, found in self._statistics.items()})

    def count_update(self, skip: Tensor | None) -> float | Tensor:
        """Count an update unless it is skipped, and move the statistics. Returns the share to move the weights by."""
        increment = 1.0 if skip is None else 1 - skip.to(self._updates.device)
        self._updates += increment
        share: Any = 1 - self.decay
        if self.warmup:
            share = self._updates.clamp(min=1).pow_(-_WARMUP_POWER).clamp_(min=share)
        share = share * increment
        if isinstance(share, Tensor) and layout.one_at_a_time(share.device) and skip is None:
            share = share.item()
        statistics = self._statistics.values()
        multi_tensor.move_towards(
            [found.average for found in statistics], [found.current for found in statistics], share
        )
        return share

    def load(self, shared: State) -> None:
        """Go on from what `pop_shared_average` found in a checkpoint. Statistics that it lacks start afresh."""
        self._updates = torch.as_tensor(shared.get(_UPDATES, 0)).to("cpu", torch.float32, copy=True)
        for name, statistic in self._statistics.items():
            saved = shared.get(SHARED_PREFIX + name)
            fits = saved is not None and saved.shape == statistic.current.shape
            statistic.average = _copy_in_fp32(saved if fits else statistic.current)
        self._has_started = _UPDATES in shared
        self._writes_at_build = self._count_writes()  # loading the model after this makes fresh statistics stale

    @contextmanager
    def in_model(self, all_state: Mapping[Any, State]) -> Iterator[None]:
        """Put the average into the model, and what it replaces back afterwards."""
        # A parameter that has never had a gradient has no average, since it has never moved.
        pairs = [
            (param, state[AVERAGE])
            for param, state in all_state.items()
            if isinstance(param, Tensor) and AVERAGE in state
        ]
        if self._has_started:
            pairs += [(statistic.current, statistic.average) for statistic in self._statistics.values()]
        for target, average in pairs:
            if target.shape != average.shape:
                raise ConfigError(f"A parameter of the shape {tuple(average.shape)} was resized, but not its average.")

        self._drop_gathered_weights()
        originals = [(target, target.detach().clone()) for target, _ in pairs]
        was_in_model, self.is_in_model = self.is_in_model, True
        try:
            _write(pairs)
            yield
        finally:
            self.is_in_model = was_in_model
            self._drop_gathered_weights()
            _write(originals)

    def _drop_gathered_weights(self) -> None:
        """FSDP2 may keep whole weights from the last forward pass, and would use them in place of the shards."""
        if self._model is not None and (model := self._model()) is not None:
            reshard(model)


@torch.no_grad()
def _write(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for target, value in pairs:
        target.copy_(value)
    torch.clear_autocast_cache()  # it holds casts of the weights that were there


def _copy_in_fp32(tensor: Any) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


def _find_statistics(model: nn.Module) -> dict[str, _Statistic]:
    wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    is_wrapped = any(isinstance(module, wrappers) for module in (model, *model.children()))
    found = {}
    for path, module in model.named_modules():
        if not isinstance(module, RunningNormBase) or module.running_mean is None:
            continue
        for key in ("running_mean", "running_var"):
            name = without_wrappers(f"{path}.{key}")
            name = name.removeprefix("module.") if is_wrapped else name
            buffers = own_buffers(module)
            found[name] = _Statistic(buffers, key, _copy_in_fp32(buffers[key]))
    return found
