"""The Triton back end: a few launches a step, however many parameters and groups there are, and no waiting.

A clip or penalty that the kernels lack runs first through torch's kernels, on fp32 gradients.
"""

import array
import functools
import math
import operator
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hydra_optim.optimizers import block_codes, layout
from hydra_optim.optimizers import triton_kernels as kernels
from hydra_optim.optimizers.algorithms.base import BuiltIn, Kernel
from hydra_optim.optimizers.backends.base import Backend, Gradients, GradientTransform, NormLimits
from hydra_optim.optimizers.batch import GradientScaling
from hydra_optim.optimizers.clip import Norm, Value
from hydra_optim.optimizers.groups import Group
from hydra_optim.optimizers.noise import Noise
from hydra_optim.optimizers.norms import reduce_over_ranks
from hydra_optim.optimizers.penalty import L1, L2
from hydra_optim.optimizers.state import AVERAGE, CODES, MASTER, SCALES
from hydra_optim.optimizers.state_format import StateFormat
from hydra_optim.optimizers.table import ParameterTable, TableEntry

WARPS = 4  # with chunks of 2,048 elements, the fastest of what was tried on an H200

_CLIPS_IN_KERNELS = (type(None), Norm, Value)
_PENALTIES_IN_KERNELS = (type(None), L1, L2)
DTYPE_NAMES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}  # in `triton.language`
_SMALL_DTYPE_NAMES = {16: "bfloat16", 8: "int8"}
_TYPE_CODES = {torch.int64: "q", torch.int32: "i", torch.float32: "f"}
_VECTOR_BYTES = 16  # vector loads need addresses that are multiples of this


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Every launch goes through here, so that tests and the benchmark can count them."""
    kernel[grid](*arguments, **constants, num_warps=WARPS)


def passes_of(kernel: Kernel, state_format: StateFormat) -> list[dict[str, Any]]:
    """The constants of `triton_kernels.update` for each of an algorithm's passes."""
    last = {"DIRECTION": kernel.direction, "LR_FACTOR": kernel.lr_factor, "MEASURES": False}
    if kernel.measured_direction is None:
        return [last]
    if state_format.bits != 32:  # the direction is to come from moments that aren't rounded yet, so this stores them
        last["DIRECTION"] = kernel.measured_direction
    return [{"DIRECTION": kernel.measured_direction, "LR_FACTOR": None, "MEASURES": True}, last]


def dtype_constants(dtype: torch.dtype, weight_dtype: torch.dtype, state_format: StateFormat) -> dict[str, Any]:
    """The constants of `triton_kernels.update` for parameters of `dtype`. `measure` takes the first two."""
    language = kernels.tl
    small_name = _SMALL_DTYPE_NAMES.get(state_format.bits)
    return {
        "DTYPE": getattr(language, DTYPE_NAMES[dtype]),
        "WEIGHT_DTYPE": getattr(language, DTYPE_NAMES[weight_dtype]),
        "STATE_DTYPE": getattr(language, DTYPE_NAMES[state_format.dtype_for(weight_dtype, 32)]),
        "SMALL_DTYPE": small_name and getattr(language, small_name),
        "ROUNDS_WEIGHTS": state_format.stochastic_rounding and weight_dtype == torch.bfloat16,
    }


def _or_neutral(tensor: Tensor | None, neutral: Tensor) -> Tensor:
    """A kernel always gets a tensor, since a None would be one more variant to compile."""
    return neutral if tensor is None else tensor


@dataclass
class _DeviceGradients(Gradients):
    addresses: Tensor | None = None
    clip_factors: Tensor | None = None
    raw_sums: dict[float, Tensor] = field(
        default_factory=dict
    )  # what `limit_global_norm` measured, by the norm's order


class Triton(Backend):
    def __init__(self, table: ParameterTable):
        super().__init__(table)
        self._device_table = on_device = _DeviceTable(table)
        device = self._device = on_device.device
        self._one = torch.ones((), dtype=torch.float32, device=device)
        self._zero = torch.zeros((), dtype=torch.float32, device=device)
        self._ones = torch.ones(on_device.row_count, dtype=torch.float32, device=device)
        self._partial_sums = torch.zeros(2 * on_device.chunk_count + 1, dtype=torch.float64, device=device)
        self._corrections = torch.zeros(2 * on_device.row_count, dtype=torch.float32, device=device)
        self._has_first_updates = table.has_first_updates()
        self._started_params = [entry.param for entry in table.started]

    def collect(self, scaling: GradientScaling) -> Gradients:
        # The kernels read both as fp32 on their own device.
        divisor, skip = (None if value is None else value.to(self._one) for value in scaling)
        gradients = _DeviceGradients(*self.table.collect_gradients(), divisor, skip)
        if self.table.gradient_dtypes_differ:
            self.load_into_masters(gradients)
        if self._has_first_updates and not self.table.has_first_updates():
            self._device_table.end_first_updates()
            self._has_first_updates = False
        return gradients

    def is_known_to_skip(self, gradients: Gradients) -> bool:
        return False

    def _on_own_device(self) -> Any:
        """Triton launches on the current device, whichever the tensors are on."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()

    def _addresses_of(self, gradients: _DeviceGradients) -> Tensor:
        if gradients.addresses is None:
            if gradients.are_in_masters:
                gradients.tensors = [layout.local(entry.weight.grad) for entry in self.table.started]
            all_present = len(gradients.active) == len(gradients.tensors)
            gradients.addresses = self._device_table.upload_gradients(gradients.tensors, all_present=all_present)
        return gradients.addresses

    def _launch_over_chunks(self, kernel: Any, gradients: _DeviceGradients, *arguments: Any, **constants: Any) -> None:
        """Launch `measure` or `update` once for each dtype, with the pending transforms as its first arguments."""
        on_device, clip, penalty = self._device_table, gradients.clip, gradients.penalty
        tables = on_device.rows, on_device.owners, self._addresses_of(gradients)
        early_divisor = _or_neutral(gradients.early_divisor, self._one)
        clip_factors = _or_neutral(gradients.clip_factors, self._ones)
        max_value = float(clip.max_value) if isinstance(clip, Value) else math.inf
        l1 = float(penalty.coeff) if isinstance(penalty, L1) else 0.0
        l2 = float(penalty.coeff) if isinstance(penalty, L2) else 0.0
        transforms = early_divisor, clip_factors, max_value, l1, l2, int(gradients.are_in_masters)
        for span in on_device.spans:
            grid = (span.chunk_count,)
            dtypes = span.for_update if kernel is kernels.update else span.for_measure
            launch(kernel, grid, *tables, span.first_chunk, *transforms, *arguments, **constants, **dtypes)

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

    def _measure(self, gradients: _DeviceGradients, order: float) -> Tensor:
        """Each parameter's sum of |gradient| ** order, after the pending transforms but before the last divisor."""
        self._launch_over_chunks(kernels.measure, gradients, self._partial_sums, order, IS_L2=order == 2)
        return self._sum_by_parameter(1, maximum=order == math.inf)

    def limit_global_norm(self, gradients: Any, limits: NormLimits) -> Tensor:
        order = float(limits.norm_type)
        divisor, skip = _or_neutral(gradients.divisor, self._one), _or_neutral(gradients.skip, self._zero)
        clip_limit = math.inf if limits.clip is None else float(limits.clip)
        own_limit = math.inf if limits.own is None else float(limits.own)
        # New tensors for each step, since users keep the norms and flags of earlier ones.
        norm = torch.empty((), dtype=torch.float64, device=self._device)
        new_divisor, new_skip = torch.empty_like(self._one), torch.empty_like(self._one)
        with self._on_own_device():
            sums = gradients.raw_sums[order] = self._measure(gradients, order)
            arguments = sums, len(sums), order, clip_limit, own_limit, divisor, skip, norm, new_divisor, new_skip
            launch(kernels.decide, (1,), *arguments, MAXIMUM=order == math.inf)
        gradients.divisor, gradients.skip = new_divisor, new_skip
        return norm

    def transform(self, gradients: Any, clip: GradientTransform | None, penalty: GradientTransform | None) -> None:
        is_in_kernels = type(clip) in _CLIPS_IN_KERNELS and type(penalty) in _PENALTIES_IN_KERNELS
        if is_in_kernels and isinstance(clip, Norm):
            gradients.clip_factors = self._factors_of(clip, gradients)
        super().transform(gradients, clip, penalty)
        if not is_in_kernels:
            self.apply_pending(gradients)
            gradients.addresses = None  # the gradients may be other tensors now

    def _factors_of(self, norm_clip: Norm, gradients: _DeviceGradients) -> Tensor:
        """What `clip=norm` multiplies each parameter's unscaled gradient by."""
        order = float(norm_clip.norm_type)
        with self._on_own_device():
            sums = gradients.raw_sums[order] if order in gradients.raw_sums else self._measure(gradients, order)
        norms = sums if order == math.inf else sums ** (1 / order)
        if gradients.divisor is not None:
            norms = norms / gradients.divisor
        return norm_clip.excess(norms).reciprocal_().float()

    def update(self, algorithm: BuiltIn, gradients: Any, average_share: float | Tensor | None) -> None:
        on_device = self._device_table
        kernel: Any = algorithm.kernel
        divisor, skip = _or_neutral(gradients.divisor, self._one), _or_neutral(gradients.skip, self._zero)
        if average_share is None:
            average_share = self._zero
        elif not isinstance(average_share, Tensor):
            average_share = torch.full_like(self._zero, average_share)
        settings = on_device.upload_settings(algorithm.param_groups, kernel)
        arguments = settings, divisor, skip, self._corrections, average_share, self._partial_sums, on_device.chunk_count
        state_format = self.table.settings.state_format
        noise = Noise(0, 0) if state_format.is_plain else Noise.of_step(gradients.step)

        with self._on_own_device():
            if kernel.count_steps is not None:
                grid = (math.ceil(on_device.row_count / kernels.WIDE.value),)
                tables = on_device.rows, self._addresses_of(gradients)
                launch(kernel.count_steps, grid, *tables, settings, on_device.row_count, skip, self._corrections)
            sums = self._partial_sums  # until a pass has measured, a placeholder of the right dtype
            for constants in passes_of(kernel, state_format):
                self._launch_over_chunks(kernels.update, gradients, *arguments, *noise, sums, **constants)
                if constants["MEASURES"]:
                    sums = self._sum_by_parameter(2)

        all_updated = len(gradients.active) == len(self._started_params)
        updated = self._started_params if all_updated else [entry.param for entry in gradients.active]
        torch.autograd.graph.increment_version(updated)  # autograd can't see a kernel's writes


@dataclass
class _ChunkSpan:
    """The chunks that one launch covers: those of all parameters of one dtype."""

    first_chunk: int
    chunk_count: int
    for_update: dict[str, Any]  # see `dtype_constants`

    @functools.cached_property
    def for_measure(self) -> dict[str, Any]:
        return {key: self.for_update[key] for key in ("DTYPE", "WEIGHT_DTYPE")}


class _DeviceTable:
    """The kernels' `table` and `owners`. The rows are the started entries, and then those that only count steps."""

    def __init__(self, table: ParameterTable):
        counting_only = [entry for entry in table.entries if entry.counts_idle_steps and not entry.started]
        entries = table.started + counting_only
        self.device = layout.local(table.entries[0].param).device
        self.row_count = len(entries)
        own_keys = [key for key in table.algorithm.all_state_keys or () if key != "step"]
        columns = {MASTER: kernels.MASTER.value, AVERAGE: kernels.AVERAGE.value}
        for key, column in zip(own_keys, kernels.state_columns(len(own_keys)), strict=True):
            columns[key] = columns[key + CODES] = column.value
            columns[key + SCALES] = column.value + kernels.TO_SCALES.value
        rows = [_row_of(entry, table.used_keys(entry), columns) for entry in entries]

        indices_by_dtypes, indices_by_sharding = defaultdict(list), defaultdict(list)
        for index, entry in enumerate(table.started):
            indices_by_dtypes[entry.param.dtype, entry.weight.dtype].append(index)
            if sharding := layout.sharding_of(entry.param):
                indices_by_sharding[sharding].append(index)

        owners: list[int] = []
        self.spans = []
        for torch_dtypes, indices in indices_by_dtypes.items():
            first_chunk = len(owners)
            for index in indices:
                rows[index][kernels.FIRST_CHUNK] = len(owners)
                owners += [index] * math.ceil(rows[index][kernels.PADDED_SIZE] / kernels.CHUNK.value)
            if len(owners) > first_chunk:
                dtypes = dtype_constants(*torch_dtypes, table.settings.state_format)
                self.spans.append(_ChunkSpan(first_chunk, len(owners) - first_chunk, dtypes))

        self.chunk_count = len(owners)
        self.rows = self.upload([cell for row in rows for cell in row], torch.int64)
        self.owners = self.upload(owners, torch.int32)
        self.sharded_rows = {key: self.upload(indices, torch.int64) for key, indices in indices_by_sharding.items()}
        self._empty_rows = [index for index in range(len(table.started)) if not rows[index][kernels.SIZE]]
        self._no_gradients = [0] * len(counting_only)

    def upload(self, values: list[Any], dtype: torch.dtype) -> Tensor:
        """Copy values to the device without waiting for it."""
        on_host = torch.frombuffer(array.array(_TYPE_CODES[dtype], values or [0]), dtype=dtype)
        if self.device.type == "cpu":
            return on_host
        # Fresh pinned memory each time: the host may be several steps ahead, and would overwrite a reused buffer.
        return on_host.pin_memory().to(self.device, non_blocking=True)

    def upload_gradients(self, gradients: list[Any], *, all_present: bool) -> Tensor:
        """Each row's gradient address, or 0 if it has no gradient."""
        if all_present:  # a loop in C
            addresses = list(map(Tensor.data_ptr, gradients))
        else:
            addresses = [0 if gradient is None else gradient.data_ptr() for gradient in gradients]
        for index in self._empty_rows:
            if gradients[index] is not None:
                # An empty shard has the address 0, but has to count the step too. This address is never read.
                addresses[index] = _VECTOR_BYTES
        return self.upload(addresses + self._no_gradients, torch.int64)

    def upload_settings(self, groups: list[Group], kernel: Kernel) -> Tensor:
        """Each group's settings. A learning rate that is on the device is copied there, to avoid waiting for it."""
        width, settings_of = kernels.SETTINGS.value, kernel.settings
        padding = (0.0,) * (width - 1 - len(settings_of(groups[0])))
        values: list[float] = []
        rates_on_device = {}
        for index, group in enumerate(groups):
            lr = group["lr"]
            if type(lr) is not float and isinstance(lr, Tensor) and not lr.is_cpu:  # `type` is the quicker test
                rates_on_device[index] = lr
                lr = 0.0  # overwritten below
            values.append(float(lr))
            values += settings_of(group)
            values += padding
        settings = self.upload(values, torch.float32)
        if rates_on_device:
            rates = torch.stack([lr.reshape(()) for lr in rates_on_device.values()]).to(settings)
            settings.view(-1, width)[self.upload(list(rates_on_device), torch.int64), kernels.LR.value] = rates
        return settings

    def end_first_updates(self) -> None:
        self.rows.view(-1, kernels.COLUMNS.value)[:, kernels.IS_FIRST_UPDATE.value].zero_()


def _row_of(entry: TableEntry, keys: list[str], column_of: dict[str, int]) -> list[int]:
    row = [0] * kernels.COLUMNS.value
    row[kernels.GROUP] = entry.group_index
    row[kernels.COUNTS_IDLE_STEPS] = entry.counts_idle_steps
    if "step" in keys:
        row[kernels.STEP] = entry.state["step"].data_ptr()
    if not entry.started:
        return row

    param = layout.local(entry.param)
    addresses = {kernels.WEIGHT.value: param.data_ptr()}
    for key in set(keys) - {"step"}:
        tensor = layout.local(entry.state[key])
        if key.endswith(SCALES):
            fits = tensor.shape == block_codes.scales_shape(param.shape) and tensor.is_contiguous()
        else:
            fits = tensor.shape == param.shape and layout.same_layout(tensor, param)
        if not fits:
            raise RuntimeError(f"The {key} of {entry.name} isn't laid out or sharded as the parameter is.")
        addresses[column_of[key]] = tensor.data_ptr()
    for column, address in addresses.items():
        row[column] = address
    row[kernels.MISALIGNMENT] = functools.reduce(operator.or_, addresses.values()) % _VECTOR_BYTES
    row[kernels.SIZE] = row[kernels.PADDED_SIZE] = param.numel()
    row[kernels.IS_PENALISED] = not entry.exempt
    row[kernels.IS_FIRST_UPDATE] = entry.is_first_update
    row[kernels.HAS_SMALL_STATE] = entry.state_bits != 32
    row[kernels.FIRST_POSITION] = entry.first_position
    if entry.state_bits == 8 and param.numel():
        _describe_blocks(row, param)
    return row


def _describe_blocks(row: list[int], param: Tensor) -> None:
    row[kernels.PADDED_SIZE] = math.prod(block_codes.scales_shape(param.shape)) * block_codes.BLOCK
    row[kernels.HAS_SCATTERED_BLOCKS] = row[kernels.PADDED_SIZE] != param.numel() or not param.is_contiguous()
    row[kernels.ROW_LENGTH], row[kernels.CHANNEL_LENGTH] = param.shape[1:].numel(), param.shape[2:].numel()
    strides = kernels.STRIDES.value
    row[strides : strides + 3] = param.detach().view(*param.shape[:2], -1).stride()
