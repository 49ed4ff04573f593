"""The pace check: does the scheduler's position keep up with the optimizer's updates?"""

import copy
import math
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from hydra_optim.errors import ConfigError, warn
from hydra_optim.footprint import add_mark, mark_on
from hydra_optim.schedules.clock import Clock
from hydra_optim.stand_ins import continues_update
from hydra_optim.torch_private import never_compiled

_PATIENCE = 10  # the updates for which a loop may look wrong
_CRITIC_UPDATES = 5  # a GAN's critic may take this many updates to one step of its scheduler
_OVERRUN = 0.1  # how far a loop may go on past the end at a learning rate of 0, as a share of the run
_OVERRUN_AT_FLOOR = 1.0  # and at a learning rate that has fallen, but not to 0
_FALLEN = 0.5  # as a share of the peak
_AS_GOOD_AS_ZERO = 1e-4  # as a share of the peak; `one_cycle` ends below this
_METRIC_DEADLINE = 0.6  # a first report after this share of the run leaves no time for a drop

_STEP_IT = (
    "Call step() on the scheduler after every optimizer.step(). To hold the learning rate for an epoch, set "
    "schedule.interval=epoch, and if you set it yourself, use schedule=constant. Under Lightning, use "
    "hydra_optim.configure_optimizers."
)
_REPORT_TO_IT = (
    "so the learning rate would never fall. Call scheduler.step(metric=...) after each validation. Under Lightning, "
    "use hydra_optim.configure_optimizers. Under transformers' Trainer, add a callback whose on_evaluate calls "
    "lr_scheduler.step(metric=metrics['eval_loss'])."
)

Objection = Callable[[torch.optim.Optimizer], str | None]


class WatchedSchedule(Protocol):
    """What the check asks of a schedule. It must not hold the optimizer, and it may outlive its scheduler."""

    @property
    def position(self) -> int: ...

    @property
    def has_stages(self) -> bool: ...

    @property
    def end(self) -> int | None:
        """Where its curve ends, if that is known."""

    def changes_after(self, t: int) -> bool:
        """Whether it makes a difference to move on from `t`."""

    def is_overridden(self, optimizer: torch.optim.Optimizer, *, is_stepped: bool = False) -> bool:
        """Whether someone else is setting the learning rates. `is_stepped`: the loop still steps this schedule."""

    def is_below(self, share: float) -> bool:
        """Whether the learning rates are now below this share of their peaks."""


class Pace:
    """A pre-hook of the optimizer's step, so it raises before a wrong update, and outlives a discarded scheduler.

    It only counts, until the counts look wrong. Then it asks whether that matters, and only then reads from the
    accelerator which updates were skipped.

    `counts_updates` is false for a user's scheduler that may count epochs. `objection` says why the next update must
    not use the learning rates that the scheduler has written, if so. `awaits_metric` is true until `plateau` has had
    a report.
    """

    def __init__(self, optimizer: Any, schedule: WatchedSchedule, clock: Clock, *, counts_updates: bool = True):
        self.schedule, self.clock, self.counts_updates = schedule, clock, counts_updates
        two_epochs = 2 * clock.steps_per_epoch if clock.steps_per_epoch else math.inf
        self._end = clock.total_steps or schedule.end
        self._patience = _PATIENCE if counts_updates else _PATIENCE + two_epochs
        self.objection: Objection | None = None
        self.awaits_metric = False
        self._skips: Tensor | int = 0  # skipped updates over which the loop held the schedule
        self._found_inf: Tensor | None = None
        self.restart()
        self._hook = optimizer.register_step_pre_hook(self._hook_before_update)
        add_mark(optimizer, self)  # a later scheduler of the same optimizer takes over from this one

    def undo(self, _optimizer: Any) -> None:
        self._hook.remove()

    def restart(self) -> None:
        """Forget how the loop has gone so far, since the schedule was moved on purpose."""
        self._position = self.schedule.position  # at the last update
        self._updates = 0
        self._since_step = 0  # the updates at that position
        self._is_stepped_seldom = False  # the last step came after many updates
        self._behind, self._skips_before = 0, self._skips  # updates with no step after them, skipped ones included
        self._ahead = 0  # updates with several steps after them
        self._ahead_since = self._position
        self._idle = 0  # updates past the end
        self._flat_at: int | None = None  # a position from which the schedule is known not to change

    @property
    def has_seen_an_update(self) -> bool:
        """Since the schedule was made, or last moved on purpose."""
        return self._updates > 0

    def counted_updates(self) -> int:
        """The schedule's position, had the loop not held it over skipped updates."""
        return self.schedule.position + int(self._skips)

    def minds_early_end(self) -> bool:
        """Whether it makes a difference if the loop ends before `total_steps`."""
        return self.clock.total_is_used and self.schedule.changes_after(self.schedule.position)

    def minds_late_end(self) -> bool:
        """Whether it makes a difference if the loop goes on past `total_steps`, where every curve stands still."""
        total = self.clock.total_steps or 0
        return self.clock.total_is_used or self.schedule.changes_after(total // 2)

    def _hook_before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        # Compiled, the counts would cause a recompilation in every step. But `never_compiled` costs more than they do.
        if torch.compiler.is_compiling():
            self._before_compiled_update(optimizer)
        else:
            self._before_update(optimizer)

    @never_compiled
    def _before_compiled_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._before_update(optimizer)

    def _before_update(self, optimizer: torch.optim.Optimizer) -> None:
        if continues_update(optimizer):
            return
        position = self.schedule.position
        steps, self._position = position - self._position, position
        if self.objection and not self.schedule.is_overridden(optimizer):
            if message := self.objection(optimizer):
                raise ConfigError(message)
            self.objection = None
        if self._updates and steps:
            self._after_steps(optimizer, steps)
        elif self._updates:
            self._after_no_step(optimizer)
        if self.awaits_metric and self.clock.total_steps:
            self._check_metric(optimizer, self.clock.total_steps)
        if self._end is not None and position >= self._end:
            self._after_end(optimizer, self._end)
        self._updates += 1
        self._since_step += 1
        self._found_inf = vars(optimizer).get("found_inf")  # a GradScaler sets it for torch's fused optimizers

    def _after_no_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._flat_at == self._position and not self.awaits_metric:
            return
        self._behind += 1
        skipped = getattr(optimizer, "skip_flag", self._found_inf)
        if isinstance(skipped, Tensor):
            self._skips = self._skips + skipped.reshape(())
        if self._behind < self._patience or self._flat_at == self._position:
            return
        if not self.schedule.changes_after(self._position):
            self._flat_at = self._position
        elif self._is_replaced(optimizer, is_stepped=self._is_stepped_seldom):
            self._forgive()
        elif self._missed_steps() >= self._patience:
            raise ConfigError(
                f"The optimizer made {self._behind} updates without a scheduler.step(), so the schedule"
                f"{' and its stages stand' if self.schedule.has_stages else ' stands'} at update {self._position}. "
                + _STEP_IT
            )

    def _after_steps(self, optimizer: torch.optim.Optimizer, steps: int) -> None:
        updates, self._since_step = self._since_step, 0
        self._is_stepped_seldom = updates > _PATIENCE
        may_be_critic = updates <= _CRITIC_UPDATES and updates != self.clock.steps_per_epoch
        must_keep_up = self.schedule.has_stages or self.awaits_metric
        if updates == 1 or not self.counts_updates or (may_be_critic and not must_keep_up):
            self._forgive()
        elif self.awaits_metric and self._missed_steps() >= _CRITIC_UPDATES:
            raise ConfigError(f"schedule=plateau is stepped once an epoch, but without a metric, {_REPORT_TO_IT}")

        # Steps pile up once when a loop fast-forwards, and now and then when a GradScaler leaves out an update.
        if not self._ahead:
            self._ahead_since = max(0, self._position - steps)
        self._ahead = self._ahead + 1 if steps > 1 else max(0, self._ahead - 1)
        if self._ahead < _PATIENCE - 1:
            return
        self._ahead = 0
        if self.schedule.changes_after(self._ahead_since) and not self._is_replaced(optimizer, is_stepped=True):
            raise ConfigError(
                f"scheduler.step() is called {steps} times for each update, so the schedule runs too fast. Call it "
                "once after every optimizer.step(), and not for batches that only accumulate gradients. Give "
                "Accelerate step_scheduler_with_optimizer=False."
            )

    def _check_metric(self, optimizer: torch.optim.Optimizer, total: int) -> None:
        deadline = max(_METRIC_DEADLINE * total, 1.5 * (self.clock.steps_per_epoch or _PATIENCE))
        if self._updates > deadline and not self.schedule.is_overridden(optimizer):
            raise ConfigError(
                f"schedule=plateau has had no metric in {self._updates} of the run's {total} updates, {_REPORT_TO_IT}"
            )
        if self._updates + 1 == total:  # a run of one epoch, which may still report at its end
            warn(f"schedule=plateau has had no metric before the run's last update, {_REPORT_TO_IT}")

    def _after_end(self, optimizer: torch.optim.Optimizer, end: int) -> None:
        overrun = max(self._position - end, self._idle)
        self._idle += 1
        if self._idle <= _PATIENCE or overrun <= _OVERRUN * end:
            return
        if self.schedule.is_below(_AS_GOOD_AS_ZERO):
            rate, other_fix = "a learning rate of 0", ""
        elif overrun > _OVERRUN_AT_FLOOR * end and self.clock.total_is_used and self.schedule.is_below(_FALLEN):
            rate, other_fix = "its last learning rate", " To end the curve sooner than the run, set schedule.duration."
        else:
            return
        if _trains(optimizer) and not self.schedule.is_overridden(optimizer):
            raise ConfigError(
                f"The schedule ended after {end} updates, and the loop is at update {end + overrun}, at {rate}. Give "
                f"total_steps as the updates of the whole run: epochs times the updates in an epoch.{other_fix}"
            )

    def _is_replaced(self, optimizer: torch.optim.Optimizer, *, is_stepped: bool) -> bool:
        """Whether someone else does the schedule's work. Nobody else starts its stages."""
        return not self.schedule.has_stages and self.schedule.is_overridden(optimizer, is_stepped=is_stepped)

    def _missed_steps(self) -> int:
        """How many updates the schedule is behind, leaving out the skipped ones. This waits for the accelerator."""
        self._behind -= int(self._skips - self._skips_before)
        self._skips_before = self._skips
        return self._behind

    def _forgive(self) -> None:
        self._behind, self._skips_before = 0, self._skips


def pace_of(optimizer: Any) -> Pace | None:
    """None if nothing can be known of the optimizer's scheduler."""
    return mark_on(optimizer, Pace)


def _trains(optimizer: torch.optim.Optimizer) -> bool:
    """False in a loop that only draws the schedule, and steps the optimizer so that torch doesn't warn."""
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return bool(optimizer.state) or any(parameter.grad is not None for parameter in parameters)


def watch_own_scheduler(scheduler: Any, clock: Clock, arguments: list[str], *, counts_updates: bool) -> None:
    """Check a user's own scheduler, made with `arguments`. Unless it `counts_updates`, it may count epochs."""
    if isinstance(scheduler, ReduceLROnPlateau) or not hasattr(scheduler, "last_epoch"):
        return
    clock.total_is_used = counts_updates
    watched = _OwnScheduler(scheduler, arguments)
    Pace(scheduler.optimizer, watched, clock, counts_updates=counts_updates).objection = watched.if_config_was_undone


class _OwnScheduler:
    """A user's scheduler as a `WatchedSchedule`. Its curve is unknown, and taken to be one that changes."""

    has_stages = False
    end = None

    def __init__(self, scheduler: Any, arguments: list[str]):
        # torch's schedulers keep their arguments as they are. Others may change theirs as they go.
        is_torchs = type(scheduler).__module__ == ReduceLROnPlateau.__module__
        names = {"base_lrs", *(arguments if is_torchs else ())} - {"last_epoch"}
        self._configured = {name: copy.copy(value) for name, value in vars(scheduler).items() if name in names}
        self._scheduler = weakref.ref(scheduler)
        self._position, self._lrs = scheduler.last_epoch, scheduler.get_last_lr()

    @property
    def position(self) -> int:
        if (scheduler := self._scheduler()) is not None:
            self._position, self._lrs = scheduler.last_epoch, getattr(scheduler, "_last_lr", self._lrs)
        return int(self._position)

    def changes_after(self, t: int) -> bool:
        return True

    def is_overridden(self, optimizer: torch.optim.Optimizer, *, is_stepped: bool = False) -> bool:
        return any(
            float(group["lr"]) != float(lr) for group, lr in zip(optimizer.param_groups, self._lrs, strict=False)
        )

    def is_below(self, share: float) -> bool:
        return not any(self._lrs)

    def if_config_was_undone(self, _optimizer: torch.optim.Optimizer) -> str | None:
        """The objection to a loaded state that has put the checkpoint's settings in place of the config's."""
        scheduler = self._scheduler()
        if scheduler is None or self._position <= 0:
            return None
        for name, configured in self._configured.items():
            loaded = getattr(scheduler, name)
            if name == "base_lrs":
                loaded = loaded[: len(configured)]  # groups may have been added
            if loaded != configured:
                return (
                    f"{type(scheduler).__name__} has loaded {name}={loaded} from its checkpoint, so the config's "
                    f"{configured} would be ignored. Change the config back, or use one of our schedules."
                )
        return None
