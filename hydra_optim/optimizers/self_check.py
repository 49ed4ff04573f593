"""Before Triton's kernels first train on a device, they have to agree with torch's on a few tiny parameters."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hydra_optim.optimizers import clip, layout, penalty
from hydra_optim.optimizers import triton_kernels as kernels
from hydra_optim.optimizers.average import WeightAverage
from hydra_optim.optimizers.backends import triton as triton_backend
from hydra_optim.optimizers.backends.base import GradientTransform
from hydra_optim.optimizers.batch import GradientScaling
from hydra_optim.optimizers.groups import parameters_in
from hydra_optim.optimizers.step import Step, StepSettings

# In place of the algorithm's own, where it has them: large enough to show in the weights.
_SETTINGS = {"lr": 0.1, "weight_decay": 0.1, "eps": 1e-2, "betas": (0.5, 0.6), "max_grad_norm": 60.0, "fused": False}
# Each switch is on in one group and off in another, since a rule or a later group may set it either way.
_SWITCHES = ("nesterov", "amsgrad", "maximize", "decoupled_weight_decay")
_GROUPS: tuple[dict[str, Any], ...] = (
    {**dict.fromkeys(_SWITCHES, False), "momentum": 0.5, "dampening": 0.3},
    {**dict.fromkeys(_SWITCHES, True), "momentum": 0.6, "dampening": 0.0, "lr": 0.05},
    {**dict.fromkeys(_SWITCHES, False), "momentum": 0.0, "weight_decay": 0.0},
)
_LOSS_SCALE = 8.0

_TOLERANCE = 1e-4
_TOLERANCE_WITHOUT_MASTERS = 0.05  # the kernels round weights and state in every step, and their reference never does
_LARGEST_BIAS = 0.2  # of a half-precision tensor's mean size, in its last digit. Truncating costs 0.35.
_LARGEST_SHARE_ROUNDED_APART = 0.01  # with the same random bits, only a value right on a threshold may be


def find_fault(step: Step) -> str | None:
    """Run the kernels that this step would. Returns what went wrong, or None."""
    algorithm, settings = step.algorithm, step.settings
    defaults = {key: _SETTINGS.get(key, value) for key, value in algorithm.defaults.items()}
    shards = [layout.local(param) for param in parameters_in(algorithm.param_groups)]
    norm_clip = settings.clip if isinstance(settings.clip, clip.GlobalNorm | clip.Norm) else None
    case = _KernelCase(
        shards[0].device,
        tuple(sorted({shard.dtype for shard in shards}, key=str)),
        type(algorithm),
        tuple((key, tuple(value) if isinstance(value, list) else value) for key, value in defaults.items()),
        dataclasses.replace(settings, clip=None, penalty=None, requires_fused=False, backend="triton"),
        keeps_average=step.average is not None,
        clip_class=type(settings.clip),
        norm_type=norm_clip.norm_type if norm_clip else 2.0,
        penalty_class=type(settings.penalty),
    )
    return _check(case)


@dataclasses.dataclass(frozen=True)
class _KernelCase:
    """What decides which kernel variants run. Each case is checked once in a process."""

    device: torch.device
    dtypes: tuple[torch.dtype, ...]
    algorithm_class: type
    defaults: tuple[tuple[str, Any], ...]
    settings: StepSettings  # without the clip and the penalty
    keeps_average: bool
    clip_class: type
    norm_type: float
    penalty_class: type

    def clip(self) -> GradientTransform | None:
        """A clip like the optimizer's, with a limit that the first gradients exceed.

        `Value` stands in for other clips: a user's own shouldn't be run on made-up gradients.
        """
        if self.clip_class in (clip.GlobalNorm, clip.Norm):
            return self.clip_class(1.5 * (kernels.CHUNK.value / 2) ** (1 / self.norm_type), self.norm_type)
        return None if self.clip_class is type(None) else clip.Value(1.5)

    def penalty(self) -> GradientTransform | None:
        return self.penalty_class(0.05) if self.penalty_class in (penalty.L1, penalty.L2) else None


@functools.cache
def _check(case: _KernelCase) -> str | None:
    different = f"its kernels and torch's give different results on {case.device}"
    has_masters = case.settings.master_weights or not set(case.dtypes) & set(layout.HALF_DTYPES)
    tolerance = _TOLERANCE if has_masters else _TOLERANCE_WITHOUT_MASTERS
    agree = functools.partial(_agree, tolerance=tolerance) if case.settings.state_format.is_plain else _round_alike
    try:
        with torch.inference_mode(False):
            for (event, found), (_, expected) in zip(_train(case, "triton"), _train(case, "torch"), strict=True):
                if not all(agree(ours, theirs) for ours, theirs in zip(found, expected, strict=True)):
                    return f"{different} {event}"
            if not _sums_a_long_parameter(case.device):
                return f"{different} for the norm of a large parameter"
    except Exception as error:  # Triton raises all kinds, from its compiler, the C compiler and the driver
        return f"its kernels failed on {case.device} ({type(error).__name__}: {str(error).strip()[:200]})"
    return None


def _agree(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    last_digit, is_half = torch.finfo(ours.dtype).eps, ours.dtype in layout.HALF_DTYPES
    ours, theirs = ours.detach().cpu().double(), theirs.detach().cpu().double()
    if is_half and ours.numel() >= kernels.CHUNK.value:
        bias = ours.abs().sum() - theirs.abs().sum()
        if bias.abs() > _LARGEST_BIAS * last_digit * theirs.abs().sum():
            return False
    return torch.allclose(ours, theirs, rtol=tolerance + last_digit, atol=tolerance)


def _round_alike(ours: Tensor, theirs: Tensor) -> bool:
    """For small state and stochastic rounding. `theirs` then becomes `ours`, so that no difference can spread."""
    found, expected = ours.detach().cpu().double(), theirs.detach().to("cpu", torch.float64, copy=True)
    theirs.detach().copy_(ours.detach())
    last_digit = {"rtol": 2.0**-6, "atol": _TOLERANCE} if ours.is_floating_point() else {"rtol": 0, "atol": 1}
    rounded_apart = ~torch.isclose(found, expected, rtol=_TOLERANCE, atol=_TOLERANCE / 10)
    are_few = rounded_apart.sum().item() <= _LARGEST_SHARE_ROUNDED_APART * ours.numel() + bool(ours.ndim)
    return are_few and torch.allclose(found, expected, **last_digit)


def _train(case: _KernelCase, backend: str) -> Iterator[tuple[str, list[Tensor]]]:
    """Steps that take each path through the kernels. Yields what each was about, and all that it left."""
    trial = _Trial(case, backend)
    skip = torch.ones((), dtype=torch.float32, device=case.device)
    yield "under a loss scale", trial.step(gradient_size=1.0, loss_scale=_LOSS_SCALE)
    yield "in a skipped update", trial.step(gradient_size=1.0, skip=skip)

    trial.write_behind_masters()
    # The gradients shrink, so that AMSGrad's maximum is an old one.
    yield "with missing or unaligned gradients", trial.step(gradient_size=0.3, is_awkward=True)

    if case.settings.master_weights and set(case.dtypes) & set(layout.HALF_DTYPES):
        trial.use_penalty(lambda params: None)  # one that the kernels lack, so it gets the gradients first
        yield "with the masters' fp32 gradients", trial.step(gradient_size=0.5)


class _Trial:
    """Four parameters of each dtype, two more that can have small state, and a step for them.

    Weights and gradients keep their signs and stay away from 0, where rounding would decide a sign that Lion or the
    L1 penalty takes.
    """

    def __init__(self, case: _KernelCase, backend: str):
        self._generator = torch.Generator().manual_seed(0)  # the user's random numbers stay as they are
        chunk, defaults = kernels.CHUNK.value, dict(case.defaults)
        # torch's own half-precision arithmetic rounds too often to be a reference.
        is_in_fp32 = backend == "torch" and not case.settings.master_weights and case.settings.state_format.is_plain
        groups = [{"params": [], **{key: group[key] for key in group.keys() & defaults}} for group in _GROUPS]
        self.params: list[Tensor] = []
        self._gradient_signs: list[Tensor] = []
        # Full chunks take vector loads. A tail takes masks, and so does a view at an odd offset in a buffer.
        kinds: list[Any] = [(0, (chunk + 5,), 0), (1, (chunk,), 0), (2, (chunk,), 1), (1, (3,), 0)]
        if case.settings.state_bits != 32:
            kinds += [(1, (16, 256), 0), (0, (19, 24, 3, 3), 0)]  # with full blocks, and with short ones
        for dtype in case.dtypes:
            for group, shape, offset in kinds:
                size = math.prod(shape)
                values = (self._sizes(offset + size) * self._signs(offset + size)).to(dtype)
                buffer = values.to(case.device, torch.float32 if is_in_fp32 else dtype)
                param = buffer[offset:].view(shape)
                if param.ndim == 4 and case.settings.state_bits == 8:  # which scatters its blocks
                    param = param.contiguous(memory_format=torch.channels_last)
                self.params.append(param.requires_grad_())
                self._gradient_signs.append(self._signs(size))
                groups[group]["params"].append(self.params[-1])
        settings = dataclasses.replace(case.settings, clip=case.clip(), penalty=case.penalty(), backend=backend)
        average = WeightAverage(0.5, False, None) if case.keeps_average else None
        self._step = Step(case.algorithm_class(groups, **defaults), settings, average, check_triton=lambda _: None)

    def _sizes(self, count: int) -> Tensor:
        return 1 + torch.rand(count, generator=self._generator, dtype=torch.float32, device="cpu")

    def _signs(self, count: int) -> Tensor:
        return torch.where(self._sizes(count) < 1.5, -1, 1)

    def write_behind_masters(self) -> None:
        for param in self.params:
            if len(param) >= kernels.CHUNK.value:  # the others get no gradient next, so their masters may lag
                some = param.data[::2]
                some.copy_(-some.sign() * self._sizes(len(some)).bfloat16().to(some))

    def use_penalty(self, transform: GradientTransform) -> None:
        self._step.settings = dataclasses.replace(self._step.settings, penalty=transform)

    def step(
        self, gradient_size: float, loss_scale: float = 1.0, skip: Tensor | None = None, is_awkward: bool = False
    ) -> list[Tensor]:
        """Returns the weights, their state, and the gradients' norm."""
        for param, signs in zip(self.params, self._gradient_signs, strict=True):
            values = (signs * self._sizes(len(signs)) * gradient_size * loss_scale).bfloat16()  # exact in every dtype
            offset = int(is_awkward and param.numel() % kernels.CHUNK.value != 0)  # as in DDP's buckets
            is_missing = is_awkward and param.numel() < kernels.CHUNK.value
            gradient = torch.cat([values[:offset], values]).to(param)[offset:]
            param.grad = None if is_missing else gradient.view(param.shape)
        divisor = torch.full((), loss_scale, dtype=torch.float32, device=self.params[0].device)
        self._step.run(GradientScaling(divisor, skip))

        state = [value for param in self.params for _, value in sorted(self._step.algorithm.state[param].items())]
        norm = [] if self._step.grad_norm is None else [self._step.grad_norm]
        return [*self.params, *state, *norm]


def _sums_a_long_parameter(device: torch.device) -> bool:
    """Whether the sums of more chunks than a kernel takes at a time add up. Made-up ones save a million weights."""
    count = kernels.WIDE.value + 3
    row = torch.zeros(kernels.COLUMNS.value, dtype=torch.int64, device="cpu")
    row[kernels.PADDED_SIZE.value] = count * kernels.CHUNK.value
    partial_sums = torch.arange(count, dtype=torch.float64, device=device)
    total = torch.zeros(1, dtype=torch.float64, device=device)
    with torch.cuda.device_of(total):
        triton_backend.launch(kernels.sum_chunks, (1, 1), row.to(device), partial_sums, count, total, MAXIMUM=False)
    return total.item() == math.comb(count, 2)
