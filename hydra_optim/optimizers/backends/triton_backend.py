"""The Triton back end: a few launches a step, however many parameters and groups there are, and no waiting."""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from hydra_optim.optimizers import algorithms, layout
from hydra_optim.optimizers.backends import triton_kernels as kernels
from hydra_optim.optimizers.backends.base import GradientTransform, NormLimits
from hydra_optim.optimizers.backends.multi_tensor import MultiTensor
from hydra_optim.optimizers.backends.triton_table import DeviceTable
from hydra_optim.optimizers.clip import Norm, Value
from hydra_optim.optimizers.norms import reduce_over_ranks
from hydra_optim.optimizers.penalty import L1, L2
from hydra_optim.optimizers.table import Table

WARPS = 4  # with chunks of 2,048 elements, the fastest of what was tried on an H200

_CLIPS_IN_KERNELS = (type(None), Norm, Value)
_PENALTIES_IN_KERNELS = (type(None), L1, L2)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Every launch goes through here, so that tests and the benchmark can count them."""
    kernel[grid](*arguments, **constants, num_warps=WARPS)


def _or_neutral(tensor: Tensor | None, neutral: Tensor) -> Tensor:
    """A kernel always gets a tensor, since a None would be one more variant to compile."""
    return neutral if tensor is None else tensor


class Triton(MultiTensor):
    """A clip or penalty that the kernels lack runs first through the multi-tensor back end, on fp32 gradients."""

    def __init__(self, table: Table):
        super().__init__(table)
        self._device_table = on_device = DeviceTable(table)
        device = self._device = on_device.device
        self._one = torch.ones((), dtype=torch.float32, device=device)
        self._zero = torch.zeros((), dtype=torch.float32, device=device)
        self._ones = torch.ones(on_device.row_count, dtype=torch.float32, device=device)
        self._partial_sums = torch.zeros(2 * on_device.chunk_count + 1, dtype=torch.float64, device=device)
        self._corrections = torch.zeros(2 * on_device.row_count, dtype=torch.float32, device=device)
        self._has_undamped_rows = table.has_new_damped_momentum()
        self._started_params = [entry.param for entry in table.started]

        # These last for one step.
        self._addresses: Tensor | None = None
        self._clip_factors: Tensor | None = None
        self._raw_sums: dict[float, Tensor] = {}  # what `limit_global_norm` measured, by the norm's order

    def _make_batches(self) -> None:
        """Triton's kernels need no batches: one launch covers all parameters of a dtype."""

    def begin(self, loss_scale: Tensor | None, found_inf: Tensor | None) -> bool:
        # The kernels read both as fp32 on their own device.
        if loss_scale is not None:
            loss_scale = loss_scale.to(self._one)
        if found_inf is not None:
            found_inf = found_inf.to(self._one)
        has_gradients = super().begin(loss_scale, found_inf)
        if self.table.gradient_dtypes_differ:
            self._load_masters()
        if self._has_undamped_rows and not self.table.has_new_damped_momentum():
            self._device_table.end_undamped_updates()
            self._has_undamped_rows = False
        return has_gradients

    def end(self) -> None:
        super().end()
        self._addresses = self._clip_factors = None
        self._raw_sums = {}

    def is_known_to_skip(self) -> bool:
        return False

    def _on_own_device(self) -> Any:
        """Triton launches on the current device, whichever the tensors are on."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()

    def _gradient_addresses(self) -> Tensor:
        if self._addresses is None:
            if self.masters_loaded:
                self.gradients = [layout.local(entry.weight.grad) for entry in self.table.started]
            self._addresses = self._device_table.upload_gradients(self.gradients)
        return self._addresses

    def _launch_over_chunks(self, kernel: Any, *arguments: Any, **constants: Any) -> None:
        """Launch `measure` or `update` once for each dtype, with the pending transforms as its first arguments."""
        on_device = self._device_table
        tables = on_device.rows, on_device.owners, self._gradient_addresses()
        early_divisor = _or_neutral(self.early_divisor, self._one)
        clip_factors = _or_neutral(self._clip_factors, self._ones)
        max_value = float(self.clip.max_value) if isinstance(self.clip, Value) else math.inf
        l1 = float(self.penalty.coeff) if isinstance(self.penalty, L1) else 0.0
        l2 = float(self.penalty.coeff) if isinstance(self.penalty, L2) else 0.0
        transforms = early_divisor, clip_factors, max_value, l1, l2, int(self.masters_loaded)
        for span in on_device.spans:
            grid = (span.chunk_count,)
            launch(kernel, grid, *tables, span.first_chunk, *transforms, *arguments, **constants, **span.dtypes)

    def _sum_by_parameter(self, quantities: int, *, maximum: bool = False) -> Tensor:
        """Gather the chunks' partial sums into one row for each parameter, over all its shards."""
        on_device = self._device_table
        grid = on_device.row_count, quantities
        sums = torch.empty(grid, dtype=torch.float64, device=self._device)
        launch(
            kernels.sum_chunks, grid, on_device.rows, self._partial_sums, on_device.chunk_count, sums, MAXIMUM=maximum
        )
        for sharding, rows in on_device.sharded_rows.items():
            part = sums.index_select(0, rows)
            reduce_over_ranks(part, sharding, maximum=maximum)
            sums.index_copy_(0, rows, part)
        return sums

    def _measure(self, order: float) -> Tensor:
        """Each parameter's sum of |gradient| ** order, after the pending transforms but before the last divisor."""
        self._launch_over_chunks(kernels.measure, self._partial_sums, order, IS_L2=order == 2)
        return self._sum_by_parameter(1, maximum=order == math.inf)

    def limit_global_norm(self, limits: NormLimits) -> Tensor:
        order = float(limits.norm_type)
        divisor, skip = _or_neutral(self.divisor, self._one), _or_neutral(self.skip, self._zero)
        clip_limit = math.inf if limits.clip is None else float(limits.clip)
        lamb_limit = math.inf if limits.lamb is None else float(limits.lamb)
        # New tensors for each step, since users keep the norms and flags of earlier ones.
        norm = torch.empty((), dtype=torch.float64, device=self._device)
        new_divisor, new_skip = torch.empty_like(self._one), torch.empty_like(self._one)
        with self._on_own_device():
            sums = self._raw_sums[order] = self._measure(order)
            arguments = sums, len(sums), order, clip_limit, lamb_limit, divisor, skip, norm, new_divisor, new_skip
            launch(kernels.decide, (1,), *arguments, MAXIMUM=order == math.inf)
        self.divisor, self.skip = new_divisor, new_skip
        return norm

    def transform(self, clip: GradientTransform | None, penalty: GradientTransform | None) -> None:
        is_in_kernels = type(clip) in _CLIPS_IN_KERNELS and type(penalty) in _PENALTIES_IN_KERNELS
        if is_in_kernels and isinstance(clip, Norm):
            self._clip_factors = self._factors_of(clip)
        super().transform(clip, penalty)
        if not is_in_kernels:
            self.apply_pending()
            self._addresses = None  # the gradients may be other tensors now

    def _factors_of(self, norm_clip: Norm) -> Tensor:
        """What `clip=norm` multiplies each parameter's unscaled gradient by."""
        order = float(norm_clip.norm_type)
        with self._on_own_device():
            sums = self._raw_sums[order] if order in self._raw_sums else self._measure(order)
        norms = sums if order == math.inf else sums ** (1 / order)
        if self.divisor is not None:
            norms = norms / self.divisor
        return norm_clip.excess(norms).reciprocal_().float()

    def update(self, average_share: float | Tensor | None) -> None:
        on_device, algorithm = self._device_table, self.table.algorithm
        divisor = _or_neutral(self.divisor, self._one)
        skip = _or_neutral(self.skip, self._zero)
        if average_share is None:
            average_share = self._zero
        elif not isinstance(average_share, Tensor):
            average_share = torch.full_like(self._zero, average_share)
        settings = on_device.upload_settings(algorithm)
        arguments = settings, divisor, skip, self._corrections, average_share, self._partial_sums, on_device.chunk_count
        no_lamb_sums = self._partial_sums  # a placeholder of the right dtype, which is never read

        with self._on_own_device():
            if isinstance(algorithm, algorithms.SGD):
                self._launch_over_chunks(kernels.update, *arguments, no_lamb_sums, PASS=kernels.SGD.value)
            elif isinstance(algorithm, algorithms.Adam):
                self._count_steps_on_device(settings, skip)
                self._launch_over_chunks(kernels.update, *arguments, no_lamb_sums, PASS=kernels.ADAM.value)
            else:
                self._count_steps_on_device(settings, skip)
                self._launch_over_chunks(kernels.update, *arguments, no_lamb_sums, PASS=kernels.LAMB_MEASURE.value)
                lamb_sums = self._sum_by_parameter(2)
                self._launch_over_chunks(kernels.update, *arguments, lamb_sums, PASS=kernels.LAMB_APPLY.value)

        all_updated = len(self.active) == len(self._started_params)
        updated = self._started_params if all_updated else [entry.param for entry in self.active]
        torch.autograd.graph.increment_version(updated)  # autograd can't see a kernel's writes

    def _count_steps_on_device(self, settings: Tensor, skip: Tensor) -> None:
        rows, row_count = self._device_table.rows, self._device_table.row_count
        grid = (math.ceil(row_count / kernels.WIDE.value),)
        launch(
            kernels.count_steps, grid, rows, self._gradient_addresses(), settings, row_count, skip, self._corrections
        )
