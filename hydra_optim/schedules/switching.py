"""Starting and stopping parameter groups as the scheduler moves."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hydra_optim.distributed import is_sharded, local
from hydra_optim.errors import ConfigError, some, warn
from hydra_optim.schedules.norm_stats import NormStats
from hydra_optim.schedules.pausing import mark_staged, set_zeroed
from hydra_optim.schedules.scheduler import Scheduler
from hydra_optim.schedules.stage import Stage

# FSDP2 notes a block's gradient dtype at the first forward pass. In older versions, a frozen block gets none.
_FSDP2_CAN_UNFREEZE = torch.__version__ >= "2.14"


def start_stages(model: nn.Module, optimizer: Any, scheduler: Any, *, freeze_norm_stats: bool) -> None:
    """Make `model` follow the scheduler's stages from now on. Without a scheduler, all of it trains at once."""
    stages = scheduler.stages if isinstance(scheduler, Scheduler) else []
    norm_stats = NormStats(model, optimizer, stages) if freeze_norm_stats else None
    if isinstance(scheduler, Scheduler) and scheduler.has_stages:
        scheduler.drive(StageSwitch(model, optimizer, stages, norm_stats))
    elif norm_stats:
        norm_stats.switch(0)


class StageSwitch:
    """Makes the model and the optimizer match a position of the scheduler, whichever position they had before.

    A group that isn't training is paused. Where the model's wrapper allows it, its parameters get no gradients.
    DDP expects the same gradients at every update, so there they are computed, zeroed, and dropped by the optimizer.
    """

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, stages: Sequence[Stage], norm_stats: NormStats | None
    ):
        self._stages, self._norm_stats = list(stages), norm_stats
        self._changes = {time for stage in stages for time in (stage.start, stage.stop)}
        self._ddp_allows_unused = ddp_allows_unused(model)
        self._switched_off_without_ranks = False
        self._position: int | None = None
        self._needs_check = True
        mark_staged(model, (parameter for group, _ in self._timed_groups(optimizer) for parameter in group["params"]))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_position": None}  # a copied optimizer has no hooks, so the copy starts anew

    def __call__(self, optimizer: torch.optim.Optimizer, t: int) -> None:
        """Follow the scheduler to `t` finished updates."""
        if self._position is None:
            optimizer.register_step_pre_hook(self._check_before_update)
        jumped = self._position != t - 1  # by `build`, a load or a `seek`
        self._position = t
        self._needs_check |= jumped
        if jumped or t in self._changes:
            self._switch(optimizer, t)

    def _timed_groups(self, optimizer: torch.optim.Optimizer) -> Iterator[tuple[dict[str, Any], Stage]]:
        """The groups that start late or stop early. Those that were added after `build` have no stage."""
        for group, stage in zip(optimizer.param_groups, self._stages, strict=False):
            if stage.start or stage.stop:
                yield group, stage

    def _switch(self, optimizer: Any, t: int) -> None:
        paused = []
        for group, stage in self._timed_groups(optimizer):
            if stage.trains_at(t):
                for parameter in group["params"]:
                    parameter.requires_grad_(True)
                    set_zeroed(parameter, False)
            else:
                paused += group["params"]
        for parameter in paused:
            self._pause(parameter)
        optimizer.set_paused(paused)
        if self._norm_stats:
            self._norm_stats.switch(t)

    def _pause(self, parameter: nn.Parameter) -> None:
        parameter.grad = None
        if self._can_skip_backward(parameter):
            parameter.requires_grad_(False)
            self._switched_off_without_ranks |= not _has_ranks()
        else:
            # Zeros keep it out of what reads gradients before the step: a GradScaler, or a framework's clip.
            set_zeroed(parameter, True)

    def _can_skip_backward(self, parameter: nn.Parameter) -> bool:
        if self._ddp_allows_unused is not None:
            return self._ddp_allows_unused
        if is_sharded(parameter):
            return _FSDP2_CAN_UNFREEZE
        return not _has_ranks()  # with ranks, a framework may have a DDP that we can't see, or add one later

    def _check_before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Check that the optimizer fits the stages, at the first update after `build` and after each load."""
        if not self._needs_check or self._position is None:
            return
        if self._switched_off_without_ranks and _has_ranks():
            raise ConfigError(
                "The grouping has stages, and build was called before the process group was started, so DDP won't "
                "average the gradients of parameters that start late. Call build after init_process_group."
            )
        if _only_creates_state(optimizer):
            self._skip_groups_that_start_now(optimizer)
            return
        self._needs_check = False
        self._switch(optimizer, self._position)  # Accelerate may have swapped the groups' parameters for shards
        self._warn_of_missing_state(optimizer, self._position)
        if self._position == 0:
            self._warn_of_state_before_start(optimizer)

    def _warn_of_state_before_start(self, optimizer: torch.optim.Optimizer) -> None:
        for group, stage in self._timed_groups(optimizer):
            if stage.start and any(optimizer.state.get(parameter) for parameter in group["params"]):
                warn(
                    f"The group {group['name']} has trained before, but the scheduler is at update 0, so it now waits "
                    f"until update {stage.start}. To go on with a run, load the scheduler's state too, or call "
                    "scheduler.seek."
                )
                return

    def _skip_groups_that_start_now(self, optimizer: torch.optim.Optimizer) -> None:
        """Drop the gradients of groups that start now, so they get no optimizer state: the checkpoint has none."""
        for group, stage in self._timed_groups(optimizer):
            if stage.start and stage.start == self._position:
                for parameter in group["params"]:
                    parameter.grad = None

    def _warn_of_missing_state(self, optimizer: torch.optim.Optimizer, t: int) -> None:
        def has_state(group: dict[str, Any]) -> bool:
            return any(optimizer.state.get(parameter) for parameter in group["params"])

        missing = []
        for group, stage in self._timed_groups(optimizer):
            has_trained = 0 < stage.start < t
            if has_trained and stage.trains_at(t) and not has_state(group):
                missing.append(group["name"])
        if missing and any(map(has_state, optimizer.param_groups)):
            warn(
                f"{some(missing)} started before update {t}, but got no optimizer state from the checkpoint. "
                "With torch.distributed.checkpoint, load the scheduler before asking for the optimizer's state dict."
            )


def ddp_allows_unused(model: nn.Module) -> bool | None:
    """Whether the DDP around `model`, or in it, lets parameters go without gradients. None if there is no DDP."""
    wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    if not wrappers:
        return None
    return all(wrapper.find_unused_parameters and not wrapper.static_graph for wrapper in wrappers)


def _only_creates_state(optimizer: torch.optim.Optimizer) -> bool:
    """Whether this is the step on zeros by which `torch.distributed.checkpoint` learns what state to load."""
    groups = optimizer.param_groups
    if any(group["lr"] for group in groups):
        return False
    gradients = [parameter.grad for group in groups for parameter in group["params"] if parameter.grad is not None]
    return bool(gradients) and not any(local(gradient).any() for gradient in gradients)


def _has_ranks() -> bool:
    """Whether this process is part of a distributed run, even if its process group hasn't started yet."""
    launched_as_rank = os.environ.get("WORLD_SIZE", "1") != "1"
    return launched_as_rank or (dist.is_available() and dist.is_initialized())
