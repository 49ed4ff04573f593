"""Before Triton's kernels first train on a device, they have to agree with torch's on a few tiny parameters."""

import dataclasses
import functools
import math
from typing import Any

import torch
from torch import Tensor

from hydra_optim.optimizers import clip, layout, penalty
from hydra_optim.optimizers.average import WeightAverage
from hydra_optim.optimizers.backends.base import GradientTransform
from hydra_optim.optimizers.batch import GradientScaling
from hydra_optim.optimizers.groups import parameters_in
from hydra_optim.optimizers.step import Step, StepSettings

_SIZES = (2048 + 5, 3)  # a full chunk for the vector loads, and two that need masks
_STEPS = 2  # the second starts from state that isn't zero
# In place of the algorithm's own, where it has them: large enough to show in the weights.
_SETTINGS = {"lr": 0.1, "weight_decay": 0.1, "eps": 1e-2, "max_grad_norm": 10.0, "fused": False}

_TOLERANCE = 1e-4
_TOLERANCE_WITHOUT_MASTERS = 0.05  # the two back ends round half-precision state at different points


def find_fault(step: Step) -> str | None:
    """Run the kernels that this step would. Returns what went wrong, or None."""
    algorithm, settings = step.algorithm, step.settings
    defaults = {key: _SETTINGS.get(key, value) for key, value in algorithm.defaults.items()}
    hashable = tuple((key, tuple(value) if isinstance(value, list) else value) for key, value in defaults.items())
    shards = [layout.local(param) for param in parameters_in(algorithm.param_groups)]
    norm_clip = settings.clip if isinstance(settings.clip, clip.GlobalNorm | clip.Norm) else None
    for dtype in dict.fromkeys(shard.dtype for shard in shards):
        case = _KernelCase(
            shards[0].device,
            dtype,
            type(algorithm),
            hashable,
            master_weights=settings.master_weights,
            keeps_average=step.average is not None,
            clip_class=type(settings.clip),
            norm_type=norm_clip.norm_type if norm_clip else 2.0,
            penalty_class=type(settings.penalty),
        )
        if fault := _check(case):
            return fault
    return None


@dataclasses.dataclass(frozen=True)
class _KernelCase:
    """What decides which kernel variants run. Each case is checked once in a process."""

    device: torch.device
    dtype: torch.dtype
    algorithm_class: type
    defaults: tuple[tuple[str, Any], ...]
    master_weights: bool
    keeps_average: bool
    clip_class: type
    norm_type: float
    penalty_class: type

    def clip(self) -> GradientTransform | None:
        """A clip like the optimizer's, with a limit that the test gradients exceed.

        `Value` stands in for other clips: a user's own shouldn't be run on made-up gradients.
        """
        if self.clip_class in (clip.GlobalNorm, clip.Norm):
            return self.clip_class(40.0 if self.norm_type < math.inf else 1.0, self.norm_type)
        return None if self.clip_class is type(None) else clip.Value(1.5)

    def penalty(self) -> GradientTransform | None:
        return self.penalty_class(0.1) if self.penalty_class in (penalty.L1, penalty.L2) else None


@functools.cache
def _check(case: _KernelCase) -> str | None:
    try:
        with torch.inference_mode(False):
            found, expected = _train(case, "triton"), _train(case, "torch")
    except Exception as error:  # Triton raises all kinds, from its compiler, the C compiler and the driver
        return f"its kernels failed on {case.device} ({type(error).__name__}: {str(error).strip()[:200]})"
    is_rounded = case.dtype in layout.HALF_DTYPES and not case.master_weights
    tolerance = _TOLERANCE_WITHOUT_MASTERS if is_rounded else _TOLERANCE
    for ours, theirs in zip(found, expected, strict=True):
        last_digit = torch.finfo(ours.dtype).eps
        if not torch.allclose(ours.float(), theirs.float(), rtol=tolerance + last_digit, atol=tolerance):
            return f"its kernels and torch's give different results on {case.device} for {case.dtype}"
    return None


def _train(case: _KernelCase, backend: str) -> list[Tensor]:
    """The weights and all state after a few steps."""
    generator = torch.Generator().manual_seed(0)  # the user's random numbers stay as they are

    def random(size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")

    params = [random(size).to(case.device, case.dtype).requires_grad_() for size in _SIZES]
    algorithm = case.algorithm_class(
        [{"params": params[:1]}, {"params": params[1:], "lr": 0.05}], **dict(case.defaults)
    )
    settings = StepSettings(case.clip(), case.penalty(), case.master_weights, backend=backend)
    average = WeightAverage(0.5, False, None) if case.keeps_average else None
    step = Step(algorithm, settings, average, check_triton=lambda _: None)
    # Each gradient keeps its sign and stays away from 0, where rounding would decide the sign that Lion takes.
    signs = [random(size).sign() for size in _SIZES]
    for offset in range(_STEPS):
        for param, sign in zip(params, signs, strict=True):
            gradient = torch.cat([sign[:offset], sign * (1 + random(len(sign)).abs())])
            param.grad = gradient.to(param)[offset:]  # at an odd offset too, as in DDP's buckets
        step.run(GradientScaling())
    state = [value for param in params for _, value in sorted(algorithm.state[param].items())]
    return [tensor.detach().cpu() for tensor in params + state]
