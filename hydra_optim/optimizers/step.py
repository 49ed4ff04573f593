"""What happens in one step, and in which order. The arithmetic is the back ends'."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hydra_optim.optimizers import algorithms, graphs, standalone
from hydra_optim.optimizers.average import WeightAverage
from hydra_optim.optimizers.backends.base import GradientTransform, NormLimits
from hydra_optim.optimizers.backends.selection import BackendChoice, choose_backend
from hydra_optim.optimizers.backends.torch_kernels import TorchKernels, round_masters_into_weights, with_masters
from hydra_optim.optimizers.clip import GlobalNorm
from hydra_optim.optimizers.groups import Labels, parameters_in, zero_gradients
from hydra_optim.optimizers.state import AVERAGE, MadeFor
from hydra_optim.optimizers.table import Table, TableSettings
from hydra_optim.torch_private import repair_copied_optimizer, without_global_step_hooks


@dataclass(frozen=True)
class StepSettings:
    clip: GradientTransform | None = None
    penalty: GradientTransform | None = None
    master_weights: bool = True
    requires_fused: bool = False
    backend: str = "auto"
    checks_triton: bool = True  # whether `self_check` tests Triton's kernels first; false for its own steps


@dataclass(frozen=True)
class LossScaling:
    """From a GradScaler: the factor that the gradients carry, and whether any of them isn't finite."""

    scale: Tensor | None = None
    found_inf: Tensor | None = None  # 1 or 0

    @classmethod
    def from_scaler(cls, scale: Tensor | None, found_inf: Any) -> "LossScaling":
        """The scaler gives a count of devices for `found_inf`, or a plain 0 if it saw no gradient."""
        flag = found_inf.clamp(max=1).reshape(()) if isinstance(found_inf, Tensor) else None
        return cls(None if scale is None else scale.reshape(()), flag)


class Step:
    """Runs the updates of one algorithm: unscale, clip, penalty, update, masters back to the weights, average.

    After `run`, `grad_norm` is the norm before clipping, or None if no clip needed it. `skip` is 1 if the update was
    skipped, and otherwise 0 or None.
    """

    def __init__(self, algorithm: torch.optim.Optimizer, settings: StepSettings, average: WeightAverage | None = None):
        self.algorithm, self.settings, self.average = algorithm, settings, average
        self.labels = Labels()
        self.made_for: dict[Tensor, MadeFor] = {}  # to notice that a parameter was resized or cast
        self.grad_norm: Tensor | None = None
        self.skip: Tensor | None = None
        self._paused: set[Tensor] | None = None  # None unless the run has stages
        self._backend: TorchKernels | None = None
        self._choice: BackendChoice | None = None

    @torch.no_grad()
    def run(self, scaling: LossScaling, run_algorithm: Callable[[], Any] | None = None) -> None:
        """One update. `run_algorithm` takes the place of the `step` of an algorithm that isn't built in."""
        self.refuse_while_averaged("optimizer.step()")
        self.grad_norm = self.skip = None
        self._drop_paused_gradients()
        if graphs.is_capturing():
            graphs.check_capture(self.algorithm, self.choice().name, has_stages=self._paused is not None)

        backend = self.current_backend()
        try:
            if not backend.begin(scaling.scale, scaling.found_inf):
                return
            goes_ahead = self._clip_and_penalise(backend)
            self.skip = backend.skip
            if goes_ahead:
                self._update(backend, run_algorithm)
        finally:
            backend.end()

        # SGD doesn't damp a parameter's first gradient, so it has to know whether that update happened.
        # This waits for the accelerator, but only in that first update.
        if goes_ahead and self.skip is not None and backend.table.has_new_damped_momentum():
            goes_ahead = not self.skip.item()
        if goes_ahead:
            backend.table.keep_new_state()
        elif backend.table.drop_new_state():
            self.invalidate()

    def _clip_and_penalise(self, backend: TorchKernels) -> bool:
        """Unscale, clip, add the penalty, and apply LAMB's own clip. Returns false if the update is skipped."""
        clip, penalty = self.settings.clip, self.settings.penalty
        global_clip = clip if type(clip) is GlobalNorm else None  # a subclass may clip in its own way
        other_clip = None if global_clip else clip
        has_transforms = other_clip is not None or penalty is not None
        norm_type = global_clip.norm_type if global_clip else 2.0

        # LAMB clips by the global L2 norm. It shares the first measurement, unless that is of another order, or
        # another clip or a penalty changes the gradients afterwards.
        lamb_limit = self.algorithm.defaults["max_grad_norm"] if isinstance(self.algorithm, algorithms.Lamb) else None
        lamb_measures_again = lamb_limit is not None and (has_transforms or norm_type != 2)
        first_lamb_limit = None if lamb_measures_again else lamb_limit

        if clip is not None or first_lamb_limit is not None:
            clip_limit = global_clip.max_norm if global_clip else None
            self.grad_norm = backend.limit_global_norm(NormLimits(norm_type, clip_limit, first_lamb_limit))
        if backend.is_known_to_skip():
            return False
        if has_transforms:
            backend.transform(other_clip, penalty)
        if lamb_measures_again:
            norm = backend.limit_global_norm(NormLimits(lamb=lamb_limit))
            if self.grad_norm is None:
                self.grad_norm = norm
            return not backend.is_known_to_skip()
        return True

    def _update(self, backend: TorchKernels, run_algorithm: Callable[[], Any] | None) -> None:
        if isinstance(self.algorithm, algorithms.BuiltIn):
            backend.update(self._count_average_update())
            return
        backend.apply_pending()
        with (
            standalone.refusing_writes_to([entry.param for entry in with_masters(backend.active)], self.algorithm),
            standalone.as_plain_optimizer(self.algorithm),
            standalone.learning_rates_as_numbers(self.algorithm),
            without_global_step_hooks(),
        ):
            (run_algorithm or self.algorithm.step)()
        backend.finish_update(self._count_average_update())

    def _count_average_update(self) -> float | Tensor | None:
        return None if self.average is None else self.average.count_update(self.skip)

    @torch.no_grad()
    def retake_gradients(self) -> None:
        """Clip and penalise new gradients in the middle of an update, for an algorithm that ran the model again."""
        backend: Any = self._backend
        self._drop_paused_gradients()
        backend.end()
        if not backend.begin(None, None):
            return
        if self._clip_and_penalise(backend):
            backend.apply_pending()
        else:
            zero_gradients(self.algorithm.param_groups)  # an update that is under way can't be skipped

    @property
    def has_masters(self) -> bool:
        """Whether the latest step worked on masters."""
        return self._backend is not None and bool(with_masters(self._backend.table.started))

    @contextmanager
    def running_algorithm_method(self) -> Iterator[None]:
        """Keep masters and weights in agreement around a method that may move them, such as schedulefree's `eval`."""
        self.refuse_while_averaged("A method of the optimizer")
        backend = self.current_backend()
        with torch.no_grad():
            backend.refresh_masters(with_masters(backend.table.started))
        with standalone.as_plain_optimizer(self.algorithm), without_global_step_hooks():
            yield
        with torch.no_grad():
            round_masters_into_weights(backend.table.started)

    def refuse_while_averaged(self, action: str) -> None:
        if self.average is not None and self.average.is_in_model:
            raise RuntimeError(
                f"{action} was called inside `with optimizer.averaged():`, where the model holds the average "
                "and not its weights. Call it after the block."
            )

    def _drop_paused_gradients(self) -> None:
        for param in self._paused or ():
            param.grad = None

    def set_paused(self, params: Iterable[Tensor]) -> None:
        paused = set(params)
        if self._paused is None or set(map(id, paused)) != set(map(id, self._paused)):
            self._paused = paused
            self.invalidate()

    def choice(self) -> BackendChoice:
        """Which back end runs, or would if the next step came now."""
        if self._choice is not None and self._backend is not None and self._backend.table.is_current():
            return self._choice
        self.labels.align(self.algorithm.param_groups)
        return choose_backend(self.algorithm, self.settings.backend, self._check_triton)

    def current_backend(self) -> TorchKernels:
        """The back end, with a table that fits the parameters and their state as they are now."""
        if self._backend is not None and self._backend.table.is_current():
            return self._backend
        self.invalidate()
        choice, settings = self.choice(), self.settings
        table_settings = TableSettings(
            master_weights=settings.master_weights,
            keeps_average=self.average is not None,
            requires_fused=settings.requires_fused,
            uses_triton=choice.name == "triton",
        )
        # Validation may run in inference mode, whose tensors couldn't be updated later.
        with torch.inference_mode(False), torch.no_grad():
            table = Table(self.algorithm, table_settings, self._paused or (), self.made_for)
            if self.average is not None and table.started:
                self.average.attach([entry.state for entry in table.started])
            self._backend, self._choice = choice.backend_class(table), choice
        return self._backend

    def _check_triton(self) -> str | None:
        if not self.settings.checks_triton:
            return None
        from hydra_optim.optimizers import self_check  # imported late, since it imports this module

        return self_check.find_fault(self.algorithm, self.settings, keeps_average=self.average is not None)

    def attach_average(self) -> None:
        """Put the average's count and statistics into a parameter's state. The state that held them may be gone."""
        all_state = [self.algorithm.state.get(param, {}) for param in parameters_in(self.algorithm.param_groups)]
        averaged = [state for state in all_state if AVERAGE in state]
        if self.average is not None and averaged:
            self.average.attach(averaged)

    def invalidate(self) -> None:
        """Have the next step build its table anew."""
        self._backend = self._choice = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_backend": None, "_choice": None}  # the table points at the original's tensors

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        repair_copied_optimizer(self.algorithm)
