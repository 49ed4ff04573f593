"""The table of parameters, and the groups' settings, as Triton's kernels read them on the device."""

import array
import functools
import math
import operator
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from hydra_optim.optimizers import algorithms, layout
from hydra_optim.optimizers.backends import triton_kernels as kernels
from hydra_optim.optimizers.groups import Group
from hydra_optim.optimizers.state import AVERAGE, MASTER
from hydra_optim.optimizers.table import Entry, Table

_TRITON_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_TYPE_CODES = {torch.int64: "q", torch.int32: "i", torch.float32: "f"}
_COLUMN_OF_STATE = {
    MASTER: kernels.MASTER,
    "exp_avg": kernels.MEAN,
    "momentum_buffer": kernels.MEAN,
    "exp_avg_sq": kernels.SQUARE,
    "max_exp_avg_sq": kernels.LARGEST_SQUARE,
    AVERAGE: kernels.AVERAGE,
}
_VECTOR_BYTES = 16  # vector loads need addresses that are multiples of this


@dataclass
class Span:
    """The chunks that one launch covers: those of all parameters of one dtype."""

    first_chunk: int
    chunk_count: int
    dtypes: dict[str, Any]  # the kernels' `DTYPE` and `STATE_DTYPE`


class DeviceTable:
    """The kernels' `table` and `owners`. The rows are the started entries, and then those that only count steps."""

    def __init__(self, table: Table):
        counting_only = [entry for entry in table.entries if entry.counts_idle_steps and not entry.started]
        entries = table.started + counting_only
        self.device = layout.local(table.entries[0].param).device
        self.row_count = len(entries)
        rows = [_row_of(entry, table) for entry in entries]

        indices_by_dtypes, indices_by_sharding = defaultdict(list), defaultdict(list)
        for index, entry in enumerate(table.started):
            indices_by_dtypes[entry.param.dtype, entry.weight.dtype].append(index)
            if sharding := layout.sharding_of(entry.param):
                indices_by_sharding[sharding].append(index)

        owners: list[int] = []
        self.spans = []
        for (dtype, state_dtype), indices in indices_by_dtypes.items():
            first_chunk = len(owners)
            for index in indices:
                rows[index][kernels.FIRST_CHUNK] = len(owners)
                owners += [index] * math.ceil(rows[index][kernels.SIZE] / kernels.CHUNK.value)
            if len(owners) > first_chunk:
                dtypes = {"DTYPE": _TRITON_DTYPES[dtype], "STATE_DTYPE": _TRITON_DTYPES[state_dtype]}
                self.spans.append(Span(first_chunk, len(owners) - first_chunk, dtypes))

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

    def upload_gradients(self, gradients: list[Any]) -> Tensor:
        """Each row's gradient address, or 0 if it has no gradient."""
        addresses = [0 if gradient is None else gradient.data_ptr() for gradient in gradients]
        for index in self._empty_rows:
            if gradients[index] is not None:
                # An empty shard has the address 0, but has to count the step too. This address is never read.
                addresses[index] = _VECTOR_BYTES
        return self.upload(addresses + self._no_gradients, torch.int64)

    def upload_settings(self, algorithm: torch.optim.Optimizer) -> Tensor:
        """Each group's settings. A learning rate that is on the device is copied there, to avoid waiting for it."""
        settings_of = _SETTINGS_OF[type(algorithm)]
        values: list[float] = []
        rates_on_device = {}
        for index, group in enumerate(algorithm.param_groups):
            lr = group["lr"]
            if type(lr) is not float and isinstance(lr, Tensor) and not lr.is_cpu:  # `type` is the quicker test
                rates_on_device[index] = lr
                lr = 0.0  # overwritten below
            values += settings_of(group, float(lr))
        settings = self.upload(values, torch.float32)
        if rates_on_device:
            rates = torch.stack([lr.reshape(()) for lr in rates_on_device.values()]).to(settings)
            by_group = settings.view(-1, kernels.SETTINGS.value)
            by_group[self.upload(list(rates_on_device), torch.int64), kernels.LR.value] = rates
        return settings

    def end_undamped_updates(self) -> None:
        self.rows.view(-1, kernels.COLUMNS.value)[:, kernels.IS_UNDAMPED.value].zero_()


def _row_of(entry: Entry, table: Table) -> list[int]:
    row = [0] * kernels.COLUMNS.value
    row[kernels.GROUP] = entry.group_index
    row[kernels.COUNTS_IDLE_STEPS] = entry.counts_idle_steps
    keys = table.used_keys(entry)
    if "step" in keys:
        row[kernels.STEP] = entry.state["step"].data_ptr()
    if not entry.started:
        return row

    param = layout.local(entry.param)
    addresses = {kernels.WEIGHT.value: param.data_ptr()}
    for key in _COLUMN_OF_STATE.keys() & keys:
        tensor = layout.local(entry.state[key])
        if tensor.shape != param.shape or not layout.same_layout(tensor, param):
            raise RuntimeError(f"The {key} of {entry.name} isn't laid out or sharded as the parameter is.")
        addresses[_COLUMN_OF_STATE[key].value] = tensor.data_ptr()
    for column, address in addresses.items():
        row[column] = address
    row[kernels.MISALIGNMENT] = functools.reduce(operator.or_, addresses.values()) % _VECTOR_BYTES
    row[kernels.SIZE] = param.numel()
    row[kernels.IS_PENALISED] = not entry.exempt
    row[kernels.IS_UNDAMPED] = entry.is_undamped
    return row


# These give a group's settings in the order of the kernels' constants, from `LR` to `LOG_BETA2`.


def _sgd_settings(group: Group, lr: float) -> tuple[float, ...]:
    sign = -1.0 if group["maximize"] else 1.0
    coupled_decay, decoupled_decay = group["weight_decay"], 0.0
    momentum = group["momentum"], 1 - group["dampening"], group["nesterov"]
    only_for_adam = 0.0, 0.0, 0.0, 0.0, 0.0
    return lr, sign, coupled_decay, decoupled_decay, *momentum, *only_for_adam


def _adam_settings(group: Group, lr: float) -> tuple[float, ...]:
    sign = -1.0 if group["maximize"] else 1.0
    if group["decoupled_weight_decay"]:
        coupled_decay, decoupled_decay = 0.0, group["weight_decay"]
    else:
        coupled_decay, decoupled_decay = group["weight_decay"], 0.0
    return lr, sign, coupled_decay, decoupled_decay, *_moment_settings(*group["betas"], group["eps"])


def _lamb_settings(group: Group, lr: float) -> tuple[float, ...]:
    sign = 1.0
    coupled_decay, decoupled_decay = 0.0, group["weight_decay"]
    return lr, sign, coupled_decay, decoupled_decay, *_moment_settings(*group["betas"], group["eps"])


@functools.lru_cache(maxsize=64)
def _moment_settings(beta1: float, beta2: float, eps: float) -> tuple[float, ...]:
    log_betas = [math.log(beta) if beta else -math.inf for beta in (beta1, beta2)]
    nesterov = 0.0
    return beta1, 1 - beta1, nesterov, beta2, 1 - beta2, eps, *log_betas


_SETTINGS_OF: dict[type, Any] = {
    algorithms.SGD: _sgd_settings,
    algorithms.Adam: _adam_settings,
    algorithms.Lamb: _lamb_settings,
}
