"""Starting and stopping parameter groups as the scheduler moves."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from hydra_optim import environment
from hydra_optim.distributed import has_process_group, is_sharded, local
from hydra_optim.errors import ConfigError, some
from hydra_optim.footprint import undo
from hydra_optim.schedules.marks import StagedParameters, ZeroedGradient, set_held, without_earlier_stages
from hydra_optim.schedules.timing import Stage
from hydra_optim.schedules.writer import Group, GroupWriter
from hydra_optim.stand_ins import stages_error
from hydra_optim.torch_private import RunningNormBase, never_compiled

# FSDP2 notes a block's gradient dtype at the first forward pass. In older versions, a frozen block gets none.
_FSDP2_CAN_UNFREEZE = torch.__version__ >= "2.14"
_UPDATES_FOR_GRADIENTS = 10  # a layer that is dropped at random gets a gradient within this many updates

NormLayers = list[tuple[nn.Module, list[int]]]  # each layer, and the groups whose training releases its statistics


@contextmanager
def cleared_of_stages(model: nn.Module) -> Iterator[None]:
    """For `build`: undo an earlier build's stages for good, unless the block raises."""
    with without_earlier_stages(model, keep_changes=True) as resumed:
        if resumed and ddp_allows_unused(model) is False:
            raise ConfigError(
                "DDP wrapped this model while the stages of an earlier build had paused part of it, so it would "
                "never average those gradients. Call hydra_optim.freeze(cfg, model) before wrapping the model."
            )
        yield


def start_stages(model: nn.Module, optimizer: Any, scheduler: Any, *, freeze_norm_stats: bool) -> None:
    """Make `model` follow the scheduler's stages from now on. Without a scheduler, all of it trains at once."""
    norm_layers = _norm_layers(model, optimizer.param_groups) if freeze_norm_stats else []
    if not getattr(scheduler, "has_stages", False):
        for layer, groups in norm_layers:
            set_held(layer, None if groups else True)
        return
    staged = {id(parameter) for group, _ in _timed(optimizer, scheduler.stages) for parameter in group["params"]}
    for module in model.modules():
        if names := [name for name, parameter in module.named_parameters(recurse=False) if id(parameter) in staged]:
            StagedParameters(names).put_on(module)
    scheduler.drive(StageSwitch(norm_layers, ddp_allows_unused(model)))


class StageSwitch:
    """Makes the model and the optimizer match the schedule's position, whichever position they had before.

    A group that isn't training is paused. Where the model's wrapper allows it, its parameters get no gradients.
    DDP expects the same gradients at every update, so there they are computed, zeroed, and dropped by the optimizer.
    """

    def __init__(self, norm_layers: NormLayers, ddp_allows_unused: bool | None):
        self._norm_layers, self._ddp_allows_unused = norm_layers, ddp_allows_unused
        self._switched_off_without_ranks = False
        self._needs_check = True  # of the optimizer's state, before the next update
        self._started: list[int] | None = None  # as given to `jump`; None until the schedule is loaded or moved
        self._gradient_check: _GradientCheck | None = None

    def arguments(self) -> dict[str, Any]:
        """The constructor's arguments, for a pickle."""
        return {"norm_layers": self._norm_layers, "ddp_allows_unused": self._ddp_allows_unused}

    def attach(self, optimizer: torch.optim.Optimizer, schedule: GroupWriter) -> None:
        self._schedule = schedule
        optimizer.register_step_pre_hook(self._before_update)
        optimizer.register_step_post_hook(self._after_update)
        self._switch(optimizer)

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        """Follow the schedule to the next update."""
        if self._schedule.position in self._changes:
            self._switch(optimizer)

    def jump(self, optimizer: torch.optim.Optimizer, started: list[int]) -> None:
        """Follow a load or a `seek`. `started` are the groups that have trained since a late start."""
        self._needs_check, self._started = True, started
        self._switch(optimizer)

    def expect_state(self, optimizer: torch.optim.Optimizer, updates: int) -> None:
        """Until the next jump, switch on exactly the groups that have trained within `updates` updates."""
        self._switch_on(optimizer, lambda stage: stage.start < max(updates, 1))

    def _switch_on(self, optimizer: Any, trains: Callable[[Stage], bool]) -> list[nn.Parameter]:
        """Returns the parameters that are paused."""
        paused = []
        for group, stage in _timed(optimizer, self._schedule.stages):
            if trains(stage):
                for parameter in group["params"]:
                    parameter.requires_grad_(True)
                    undo(parameter, ZeroedGradient)
            else:
                paused += group["params"]
        for parameter in paused:
            self._pause(parameter)
        optimizer.set_paused(paused)
        return paused

    def _switch(self, optimizer: Any) -> None:
        stages, t = self._schedule.stages, self._schedule.position
        self._changes = {time for stage in stages for time in (stage.start, stage.stop) if time}
        paused = self._switch_on(optimizer, lambda stage: stage.trains_at(t))
        for layer, groups in self._norm_layers:
            training = [stages[index] for index in groups if stages[index].trains_at(t)]
            trains_for_good = any(stage.stop is None for stage in training)  # then it needs no more hooks
            set_held(layer, None if trains_for_good else not training)

        end = min((time for time in self._changes if time > t), default=self._schedule.timeline.clock.total_steps)
        updates = _UPDATES_FOR_GRADIENTS if end is None else min(_UPDATES_FOR_GRADIENTS, max(3, end - t))
        self._gradient_check = _GradientCheck(updates, has_paused=bool(paused))

    def _pause(self, parameter: nn.Parameter) -> None:
        parameter.grad = None
        if self._can_skip_backward(parameter):
            parameter.requires_grad_(False)
            self._switched_off_without_ranks |= not _has_ranks()
        else:
            # Zeros keep it out of what reads gradients before the step: a GradScaler, or a framework's clip.
            ZeroedGradient().put_on(parameter)

    def _can_skip_backward(self, parameter: nn.Parameter) -> bool:
        if self._ddp_allows_unused is not None:
            return self._ddp_allows_unused
        if is_sharded(parameter):
            return _FSDP2_CAN_UNFREEZE
        return not _has_ranks()  # with ranks, a framework may have a DDP that we can't see, or add one later

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._needs_check:
            self._check_optimizer(optimizer)

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._gradient_check and self._gradient_check.is_done_after_update(optimizer, self._schedule):
            self._gradient_check = None

    @never_compiled
    def _check_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Check that the optimizer fits the stages, at the first update after `build` and after each load."""
        if self._changes and getattr(optimizer, "holds_stand_ins", False):
            raise stages_error()
        if self._switched_off_without_ranks and _has_ranks():
            raise ConfigError(
                "The grouping has stages, and build was called before the process group was started, so DDP won't "
                "average the gradients of parameters that start late. Call build after init_process_group."
            )
        if _only_creates_state(optimizer):
            self._skip_groups_that_start_now(optimizer)
            return
        self._switch(optimizer)  # Accelerate may have swapped the groups' parameters for shards
        if self._started is None:
            self._refuse_state_before_start(optimizer)
        else:
            self._refuse_missing_state(optimizer, self._started)
        self._needs_check = False

    def _skip_groups_that_start_now(self, optimizer: torch.optim.Optimizer) -> None:
        """Drop the gradients of groups that start now, so they get no optimizer state: the checkpoint has none."""
        for group, stage in _timed(optimizer, self._schedule.stages):
            if stage.start and stage.start == self._schedule.position:
                for parameter in group["params"]:
                    parameter.grad = None

    def _refuse_state_before_start(self, optimizer: torch.optim.Optimizer) -> None:
        for group, stage in _timed(optimizer, self._schedule.stages):
            if self._schedule.position < stage.start and updates_made(optimizer, [group]):
                raise ConfigError(
                    f"The group {group['name']} has trained before, but the scheduler was not loaded, so the group "
                    f"would wait until update {stage.start}. To go on with a run, load the scheduler's state too. To "
                    "start the stages again, call scheduler.seek(0)."
                )

    def _refuse_missing_state(self, optimizer: torch.optim.Optimizer, started: list[int]) -> None:
        groups, stages = optimizer.param_groups, self._schedule.stages
        training = [index for index in started if stages[index].trains_at(self._schedule.position)]
        for stage in {stages[index] for index in training}:
            members = [groups[index] for index in training if stages[index] == stage]
            if not updates_made(optimizer, members) and updates_made(optimizer, groups):
                raise ConfigError(
                    f"{some(group['name'] for group in members)} started at update {stage.start}, but got no optimizer "
                    "state from the checkpoint. With torch.distributed.checkpoint, load the scheduler before asking "
                    "for the optimizer's state dict. To start that state afresh, call scheduler.seek after loading."
                )


class _GradientCheck:
    """After a switch, checks that the parameters which should train get gradients.

    A model may have some that it never uses, such as BERT's pooler. So it takes most of a stage's weights to fail.
    """

    def __init__(self, updates: int, *, has_paused: bool):
        self._updates_left, self._has_paused = updates, has_paused
        self._reached: set[int] = set()

    @never_compiled
    def is_done_after_update(self, optimizer: Any, schedule: GroupWriter) -> bool:
        by_stage: dict[Stage, list[nn.Parameter]] = {}
        for group, stage in zip(optimizer.param_groups, schedule.stages, strict=False):
            # What trains from the start depends on the stages only if they have paused its input.
            if stage.trains_at(schedule.position) and (stage.start or self._has_paused):
                by_stage.setdefault(stage, []).extend(group["params"])
        reached = {id(p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None}
        self._reached |= reached
        if not reached or optimizer.skipped:  # no update was made
            return False
        self._updates_left -= 1

        for parameters in by_stage.values():
            missed = [p for p in parameters if id(p) not in self._reached and p.requires_grad]
            if 2 * sum(p.numel() for p in missed) <= sum(p.numel() for p in parameters):
                continue
            if self._updates_left > 0:
                return False
            raise ConfigError(
                f"{some(_names_of(missed, optimizer))} should be training at update {schedule.position}, but get no "
                "gradients. Behind activation checkpointing, pass use_reentrant=False. Under torch.compile, call "
                "torch.compiler.reset() when a stage starts, or upgrade torch. If the model doesn't use them, add "
                "them to grouping.freeze."
            )
        return True


def updates_made(optimizer: torch.optim.Optimizer, groups: list[Group]) -> int:
    """The most updates that a parameter in `groups` has had, as its state tells. A state without a count tells of 1."""
    states = (optimizer.state.get(parameter) for group in groups for parameter in group["params"])
    return max((int(state.get("step", 1)) for state in states if state), default=0)


def ddp_allows_unused(model: nn.Module) -> bool | None:
    """Whether the DDP around `model`, or in it, lets parameters go without gradients. None if there is no DDP."""
    wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    if not wrappers:
        return None
    return all(wrapper.find_unused_parameters and not wrapper.static_graph for wrapper in wrappers)


def _timed(optimizer: torch.optim.Optimizer, stages: list[Stage]) -> Iterator[tuple[Group, Stage]]:
    """The groups that start late or stop early."""
    for group, stage in zip(optimizer.param_groups, stages, strict=False):
        if stage.start or stage.stop:
            yield group, stage


def _names_of(parameters: Iterable[nn.Parameter], optimizer: torch.optim.Optimizer) -> Iterator[str]:
    wanted = set(map(id, parameters))
    for group in optimizer.param_groups:
        for name, parameter in zip(group.get("param_names", ()), group["params"], strict=False):
            if id(parameter) in wanted:
                yield name


def _norm_layers(model: nn.Module, groups: list[Group]) -> NormLayers:
    """The layers with running statistics. One without parameters follows the nearest module around it that has some."""
    group_of = {id(parameter): index for index, group in enumerate(groups) for parameter in group["params"]}
    layers: dict[nn.Module, list[int]] = {}

    def visit(module: nn.Module, ancestors: list[nn.Module]) -> None:
        if isinstance(module, RunningNormBase) and module.track_running_stats:
            candidates = (list(owner.parameters()) for owner in [module, *ancestors])
            parameters = next(filter(None, candidates), [])
            layers.setdefault(module, sorted({group_of[id(p)] for p in parameters if id(p) in group_of}))
        for child in module.children():
            visit(child, [module, *ancestors])

    visit(model, [])
    return list(layers.items())


def _only_creates_state(optimizer: torch.optim.Optimizer) -> bool:
    """Whether this is the step on zeros by which `torch.distributed.checkpoint` learns what state to load."""
    groups = optimizer.param_groups
    if any(group["lr"] for group in groups):
        return False
    gradients = [parameter.grad for group in groups for parameter in group["params"] if parameter.grad is not None]
    return bool(gradients) and not any(local(gradient).any() for gradient in gradients)


def _has_ranks() -> bool:
    """Whether this process is part of a distributed run, even if its process group hasn't started yet."""
    return environment.world_size() > 1 or has_process_group()
