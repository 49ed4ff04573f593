"""What happens in one step, and in which order. The arithmetic is the back ends' and the algorithms'."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from hydra_optim.errors import ConfigError
from hydra_optim.optimizers.algorithms.base import Algorithm, Closure
from hydra_optim.optimizers.average import WeightAverage
from hydra_optim.optimizers.backends.base import (
    Backend,
    Gradients,
    GradientTransform,
    NormLimits,
    round_masters_into_weights,
)
from hydra_optim.optimizers.backends.choice import (
    BackendChoice,
    choose_backend,
    depends_on_machine,
    is_triton_on_all_ranks,
)
from hydra_optim.optimizers.batch import GradientScaling
from hydra_optim.optimizers.clip import GlobalNorm
from hydra_optim.optimizers.groups import (
    ParameterLabels,
    has_learning_rates_on_device,
    parameters_in,
    update_labels,
    zero_gradients,
)
from hydra_optim.optimizers.partitions import Originals, check_stand_ins, refuse_fsdp1
from hydra_optim.optimizers.replicas import Replicas, SharesWork
from hydra_optim.optimizers.state import AVERAGE, MadeFor
from hydra_optim.optimizers.state_format import StateFormat
from hydra_optim.optimizers.table import ParameterTable, TableSettings, with_masters

_SCHEDULED_KEYS = ("weight_decay", "momentum", "betas")  # a scheduler that moves one leaves its `initial_` key


@dataclass(frozen=True)
class StepSettings:
    clip: GradientTransform | None = None
    penalty: GradientTransform | None = None
    master_weights: bool = True
    requires_fused: bool = False
    backend: str = "auto"
    state_bits: int = 32
    stochastic_rounding: bool = False

    @property
    def state_format(self) -> StateFormat:
        return StateFormat(self.state_bits, self.stochastic_rounding)


class Step:
    """Runs the updates of one algorithm: unscale, clip, penalty, update, masters back to the weights, average.

    After `run`, `grad_norm` is the norm before clipping, or None if no clip needed it. `skip` is 1 if the update was
    skipped, and otherwise 0 or None. `check_triton` says what is wrong with Triton's kernels for a step, if anything.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        settings: StepSettings,
        average: WeightAverage | None,
        check_triton: Callable[["Step"], str | None],
    ):
        self.algorithm, self.settings, self.average = algorithm, settings, average
        self.labels: ParameterLabels = {}
        self.originals = Originals()
        self.made_for: dict[Tensor, MadeFor] = {}  # to notice that a parameter was resized, cast or moved
        self.paused: set[Tensor] | None = None  # None unless the run has stages
        self.count = 0  # of the calls, skipped ones included
        self.grad_norm: Tensor | None = None
        self.skip: Tensor | None = None
        self.had_gradients = False
        self._check_triton = check_triton
        self._backend: Backend | None = None
        self._choice: BackendChoice | None = None
        self._replicas: Replicas | None = None
        self._has_met_ranks = False  # to agree on a back end
        self._is_overruled = False  # by a rank that can't run Triton's kernels

    @torch.no_grad()
    def run(self, scaling: GradientScaling, own_step: Callable[[], Any] | None = None) -> None:
        """One update. `own_step` takes the place of a wrapped optimizer's `step`."""
        self.refuse_while_averaged("optimizer.step()")
        if not self._has_met_ranks:
            self._agree_on_backend()
        self._update(scaling, own_step)
        if self._replicas is not None:
            self._replicas.end_step()

    def _update(self, scaling: GradientScaling, own_step: Callable[[], Any] | None) -> None:
        self.grad_norm = self.skip = None
        self._drop_paused_gradients()
        if is_capturing():
            self._check_capture()

        backend = self._current_backend()
        gradients = backend.collect(scaling)
        self.count += 1
        gradients.step = self.count
        self.had_gradients = bool(gradients.active)
        if not gradients.active:
            return
        try:
            goes_ahead = self._clip_and_penalise(backend, gradients)
            self.skip = gradients.skip
            if goes_ahead:
                self.algorithm.take_step(backend, gradients, self._count_average_update, own_step)
        finally:
            gradients.release()

        # Where a first update follows another rule, we have to know whether it happened. This waits, but only then.
        if goes_ahead and self.skip is not None and backend.table.has_first_updates():
            goes_ahead = not self.skip.item()
        if goes_ahead:
            backend.table.keep_new_state()
        elif backend.table.drop_new_state():
            self.invalidate()

    def _clip_and_penalise(self, backend: Backend, gradients: Gradients) -> bool:
        """Unscale, clip, add the penalty, and apply the algorithm's own clip. Returns false to skip the update."""
        clip, penalty = self.settings.clip, self.settings.penalty
        global_clip = clip if type(clip) is GlobalNorm else None  # a subclass may clip in its own way
        other_clip = None if global_clip else clip
        has_transforms = other_clip is not None or penalty is not None
        norm_type = global_clip.norm_type if global_clip else 2.0

        # The algorithm's own clip shares the first measurement, unless that is of another order than 2, or another
        # clip or a penalty changes the gradients afterwards.
        own_limit = self.algorithm.max_grad_norm
        measures_again = own_limit is not None and (has_transforms or norm_type != 2)
        first_own_limit = None if measures_again else own_limit

        if clip is not None or first_own_limit is not None:
            clip_limit = global_clip.max_norm if global_clip else None
            self.grad_norm = backend.limit_global_norm(gradients, NormLimits(norm_type, clip_limit, first_own_limit))
        if backend.is_known_to_skip(gradients):
            return False
        if has_transforms:
            backend.transform(gradients, other_clip, penalty)
        if measures_again:
            norm = backend.limit_global_norm(gradients, NormLimits(own=own_limit))
            if self.grad_norm is None:
                self.grad_norm = norm
            return not backend.is_known_to_skip(gradients)
        return True

    def _count_average_update(self) -> float | Tensor | None:
        return None if self.average is None else self.average.count_update(self.skip)

    def run_with_closure(self, scaling: GradientScaling, closure: Callable[[], Any]) -> Any:
        """Evaluate the closure, and update. Returns the first loss."""
        self.refuse_while_averaged("optimizer.step()")
        losses = []

        def evaluate() -> None:
            with torch.enable_grad():
                losses.append(closure())

        def evaluate_again() -> Any:
            evaluate()
            self._clip_in_mid_update()
            return losses[-1]

        # With SAM, the user may have run the first backward pass. The closure is then for the second.
        params = parameters_in(self.algorithm.param_groups) if self.algorithm.takes_two_steps else []
        if all(param.grad is None for param in params):
            evaluate()
        self.run(scaling, self.algorithm.own_step_with(Closure(losses, evaluate_again)))
        return losses[0] if losses else None

    @torch.no_grad()
    def _clip_in_mid_update(self) -> None:
        backend: Any = self._backend
        self._drop_paused_gradients()
        gradients = backend.collect(GradientScaling())
        if not gradients.active:
            return
        if self._clip_and_penalise(backend, gradients):
            backend.apply_pending(gradients)
        else:
            zero_gradients(self.algorithm.param_groups)  # an update that is under way can't be skipped

    @torch.no_grad()
    def run_second_step(self, second_step: Callable[[], Any]) -> None:
        """SAM's update. It also moves the weights back, so it has to run even if the gradients aren't finite."""
        self.run(GradientScaling(), second_step)
        if self.skip is not None and self.skip.item():
            zero_gradients(self.algorithm.param_groups)
            with self.running_own_method():
                second_step()

    @contextmanager
    def running_own_method(self) -> Iterator[None]:
        """Keep masters and weights in agreement around a method that may move them, such as schedulefree's `eval`."""
        self.refuse_while_averaged("A method of the optimizer")
        backend = self._current_backend()
        with torch.no_grad():
            backend.refresh_masters(with_masters(backend.table.started))
        yield
        self.algorithm.bind()
        with torch.no_grad():
            round_masters_into_weights(backend.table.started)

    def refuse_while_averaged(self, action: str) -> None:
        if self.average is not None and self.average.is_in_model:
            raise RuntimeError(
                f"{action} was called inside `with optimizer.averaged():`, where the model holds the average "
                "and not its weights. Call it after the block."
            )

    def _check_capture(self) -> None:
        """Raise if replays of a CUDA graph, which run no Python, would train with stale settings."""
        groups = self.algorithm.param_groups
        scheduled = [key for key in _SCHEDULED_KEYS if any(f"initial_{key}" in group for group in groups)]
        if not self.settings.state_format.is_plain:
            reason = f"they would round with today's random bits. Remove {self.settings.state_format.keys_in_words()}"
        elif not has_learning_rates_on_device(groups):
            reason = "they would keep today's learning rate. Make optimizer.lr a tensor on the GPU"
        elif self.choice().name == "triton":
            reason = "Triton's kernels get their settings from Python. Set optimizer.backend=torch"
        elif not all(self.algorithm.is_fused(group, param) for group in groups for param in group["params"]):
            reason = (
                "an update without a fused kernel reads the learning rate in Python. Use sgd, adam, adamw or lamb "
                "without optimizer.fused=false"
            )
        elif scheduled:
            reason = f"they would keep today's {scheduled[0]}. Use a schedule that moves only the learning rate"
        elif self.paused is not None:
            reason = "they would stay in today's stage. Train without start and stop"
        else:
            return
        raise ConfigError(
            f"optimizer.step() can't be captured in a CUDA graph, since replays run no Python: {reason}, "
            "or call the step outside the graph."
        )

    def _drop_paused_gradients(self) -> None:
        for param in self.paused or ():
            param.grad = None

    def set_paused(self, params: Iterable[Tensor]) -> None:
        paused = set(params)
        if self.paused is None or set(map(id, paused)) != set(map(id, self.paused)):
            self.paused = paused
            self.invalidate()

    def follow_groups(self) -> None:
        """Catch up with what the user has done to the groups and the state."""
        self.algorithm.bind()
        if self.is_partitioned:
            self.originals.label_partitions()
        else:
            update_labels(self.labels, self.algorithm.param_groups)
            self.originals.note(self.algorithm.param_groups)

    @property
    def is_partitioned(self) -> bool:
        return self.originals.are_partitioned_in(self.algorithm.param_groups)

    def choice(self) -> BackendChoice:
        """Which back end runs, or would if the next step came now."""
        if self._choice is not None and self._backend is not None and self._backend.table.is_current():
            return self._choice
        self.follow_groups()
        # Each partition needs a new table, and Triton's would have to be sent to the GPU.
        wanted = "torch" if self.settings.backend == "auto" and self.is_partitioned else self.settings.backend
        return choose_backend(self.algorithm, wanted, lambda: self._check_triton(self), self._is_overruled)

    def follow_ddp(self, ddp: DistributedDataParallel) -> None:
        """Watch DDP's passes, if this step has anything to settle with its other ranks."""
        self._forget_replicas()
        inner = self.algorithm.inner
        if isinstance(inner, SharesWork):
            self._replicas = inner.replicas = Replicas(ddp)
        elif depends_on_machine(self.algorithm, self.settings.backend):
            self._replicas, self._has_met_ranks = Replicas(ddp), False

    def _forget_replicas(self) -> None:
        if self._replicas is not None:
            self._replicas.detach()
            self._replicas = None

    def _agree_on_backend(self) -> None:
        """Once, in a step that all ranks take. `choice` can't, since one rank may call it alone."""
        if depends_on_machine(self.algorithm, self.settings.backend):
            if self._replicas is not None and not self._replicas.are_stepping:
                return
            self._is_overruled = not is_triton_on_all_ranks(self.choice(), self.algorithm, self._replicas)
            self._forget_replicas()
            self.invalidate()
        self._has_met_ranks = True

    def table_settings(self, *, uses_triton: bool = False) -> TableSettings:
        settings, keeps_average = self.settings, self.average is not None
        return TableSettings(
            settings.master_weights, keeps_average, settings.requires_fused, uses_triton, settings.state_format
        )

    def _current_backend(self) -> Backend:
        """The back end, with a table that fits the parameters and their state as they are now."""
        if self._backend is not None and self._backend.table.is_current():
            return self._backend
        self.invalidate()
        refuse_fsdp1(parameters_in(self.algorithm.param_groups))
        check_stand_ins(self)
        choice = self.choice()
        settings = self.table_settings(uses_triton=choice.name == "triton")
        # Validation may run in inference mode, whose tensors couldn't be updated later.
        with torch.inference_mode(False), torch.no_grad():
            table = ParameterTable(self.algorithm, settings, self.paused or (), self.made_for)
            if self.average is not None and table.started:
                self.average.attach([entry.state for entry in table.started])
            self._backend, self._choice = choice.backend_class(table), choice
        return self._backend

    def attach_average(self) -> None:
        """Put the average's count and statistics into a parameter's state. The state that held them may be gone."""
        all_state = [self.algorithm.state.get(param, {}) for param in parameters_in(self.algorithm.param_groups)]
        averaged = [state for state in all_state if AVERAGE in state]
        if self.average is not None and averaged:
            self.average.attach(averaged)

    def invalidate(self) -> None:
        """Have the next step build its table anew."""
        self._backend = self._choice = None


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
