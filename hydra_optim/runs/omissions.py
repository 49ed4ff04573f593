"""What an app's own loop may leave out: training with the config's optimizer, and keeping all that trains."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from hydra_optim.distributed import local
from hydra_optim.errors import ConfigError
from hydra_optim.optimizers.optimizer import Optimizer as OurOptimizer
from hydra_optim.runs.kept import BATCHES
from hydra_optim.runs.optimizers import parameters_of
from hydra_optim.runs.session import Session
from hydra_optim.schedules.scheduler import Scheduler
from hydra_optim.torch_private import has_torch_scheduler, tree_leaves

_PATIENCE = 20  # the updates for which an app may look wrong, as when it warms its kernels up

_TRAIN_WITH_IT = (
    "Call loss.backward(), optimizer.step() and optimizer.zero_grad() in that order, with the optimizer from build and "
    "the model that it was built for: not with a copy. Then start again in a new folder."
)


class Omissions:
    """Hears every optimizer's steps. In the loop it raises only just after a checkpoint, so that no work is lost."""

    def __init__(self, session: Session):
        self._session, self._kept, self._progress = session, session.kept, session.progress
        self._is_listening = False
        self._has_trained = False  # a kept optimizer has had gradients
        self._position_at_start = 0
        self._updates_before_loop = 0
        # Optimizers that aren't kept. One that lives only between two checkpoints, as a linear probe's, loses nothing.
        self._stepped_since_save: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped_before_save: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._harmless: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def listen(self) -> None:
        if not self._is_listening:
            self._is_listening = True
            hook = register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))
            self._session.stack.enter_context(hook)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._progress.started:
            self._refuse_training_without_loop(optimizer)
        elif self._progress.has_ended or optimizer in self._harmless:
            return
        elif self._kept.holds(optimizer):
            self._has_trained = self._has_trained or _has_gradients(optimizer)
        elif optimizer in self._stepped_before_save:
            self._check_unkept(optimizer)
        else:
            self._stepped_since_save.add(optimizer)

    def _refuse_training_without_loop(self, optimizer: Optimizer) -> None:
        self._updates_before_loop += self._kept.holds(optimizer) and _has_gradients(optimizer)
        if self._updates_before_loop > _PATIENCE:
            raise ConfigError(
                "The app trains outside run.epochs, run.steps and run.restore, so nothing would be saved. Loop with "
                "one of them. If you save your own checkpoints, call hydra_optim.build(cfg, ...) and keep nothing."
            )

    def at_start(self) -> None:
        """Call this once the checkpoint is restored."""
        self.listen()
        self._position_at_start = self._position()
        for name, optimizer in self._kept.of_kind(Optimizer).items():
            if has_torch_scheduler(optimizer) and not self._keeps_a_scheduler_of(optimizer):
                raise ConfigError(
                    f"The app has made a scheduler of its own for `{name}`, which a resumed run would start from its "
                    "beginning. Add it to the checkpoint before the loop: run.keep(own_scheduler=...)."
                )
        if self._progress.has_ended and not self._progress.updates:
            self.after_save()

    def after_save(self) -> None:
        self._stepped_before_save |= self._stepped_since_save
        self._stepped_since_save.clear()
        has_had_time = self._progress.is_complete or self._position() - self._position_at_start >= _PATIENCE
        if has_had_time and self._is_config_unused():
            raise ConfigError(f"The config's optimizer hasn't changed a weight: it had no gradients. {_TRAIN_WITH_IT}")

    def _position(self) -> int:
        """How far the loop has come, whichever of the optimizer and the scheduler it steps."""
        schedulers = self._kept.of_kind(Scheduler).values()
        return max([self._progress.updates, *(scheduler.last_epoch for scheduler in schedulers)])

    def _is_config_unused(self) -> bool:
        optimizers = self._kept.of_kind(Optimizer).values()
        has_trained = self._has_trained or any(optimizer.state for optimizer in optimizers)
        return not has_trained and any(isinstance(optimizer, OurOptimizer) for optimizer in optimizers)

    def _check_unkept(self, optimizer: Optimizer) -> None:
        kind = type(optimizer).__name__
        if self._is_config_unused():
            raise ConfigError(
                f"The app trains with its own {kind}, and not with the optimizer from build, so the config has no "
                "effect. Step the one from build. If the app needs both, add its own to run.keep."
            )
        if lost := self._not_in_checkpoint(parameters_of(optimizer)):
            raise ConfigError(
                f"The app's own {kind} trains {len(lost)} parameter(s) that no checkpoint holds, so a resumed run "
                "would lose them. Add it before the loop, as run.keep(own_optimizer=...), and start in a new folder."
            )
        self._harmless.add(optimizer)

    def _not_in_checkpoint(self, parameters: list[Tensor]) -> list[Tensor]:
        held = [parameter for module in self._kept.of_kind(nn.Module).values() for parameter in module.parameters()]
        for optimizer in self._kept.of_kind(Optimizer).values():
            held += parameters_of(optimizer)
            if isinstance(optimizer, OurOptimizer):  # an optimizer inside it trains the masters
                held += map(optimizer.master_weight, parameters_of(optimizer))
        held += tree_leaves(self._states_of_apps_own())
        addresses = {local(tensor).data_ptr() for tensor in held if isinstance(tensor, Tensor)}
        return [parameter for parameter in parameters if local(parameter).data_ptr() not in addresses]

    def _keeps_a_scheduler_of(self, optimizer: Optimizer) -> bool:
        """A wrapper, such as Accelerate's, has the scheduler's state somewhere in its own."""
        torchs = [found for found in self._kept.of_kind(LRScheduler).values() if not isinstance(found, Scheduler)]
        is_kept_itself = any(scheduler.optimizer is optimizer for scheduler in torchs)
        return is_kept_itself or "last_epoch" in _keys_in(self._states_of_apps_own())

    def _states_of_apps_own(self) -> list[Any]:
        """Of the kept objects whose kind we don't know."""
        known = (nn.Module, Optimizer, LRScheduler, torch.Generator)
        objects = self._kept.of_kind(object).items()
        return [thing.state_dict() for name, thing in objects if name != BATCHES and not isinstance(thing, known)]


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(parameter.grad is not None for parameter in parameters_of(optimizer))


def _keys_in(state: Any) -> Iterator[Any]:
    if isinstance(state, Mapping):
        yield from state
        state = list(state.values())
    if isinstance(state, list | tuple):
        for item in state:
            yield from _keys_in(item)
