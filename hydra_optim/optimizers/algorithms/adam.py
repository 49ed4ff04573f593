# Triton reads annotations as its own types, so its functions have none.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs
"""Adam and AdamW, as torch's. LAMB and Muon take Adam's direction from here."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from hydra_optim.optimizers import layout
from hydra_optim.optimizers.algorithms.base import BuiltIn, Kernel
from hydra_optim.optimizers.batch import Batch, GradientScaling
from hydra_optim.optimizers.groups import Group
from hydra_optim.optimizers.state_format import MEAN, SQUARE, Moments
from hydra_optim.optimizers.triton_kernels import (
    COLUMNS,
    COUNTS_IDLE_STEPS,
    GROUP,
    SETTINGS,
    STEP,
    WIDE,
    jit,
    own_settings,
    state_columns,
    tl,
)
from hydra_optim.optimizers.triton_moments import load_mean, load_square, store_mean, store_square
from hydra_optim.torch_private import foreach, fused_adam_, fused_adamw_

STATE_KEYS = ("exp_avg", "exp_avg_sq", "step")
MOMENTS: Moments = {"exp_avg": MEAN, "exp_avg_sq": SQUARE, "max_exp_avg_sq": SQUARE}

_MEAN, _SQUARE, _LARGEST_SQUARE = state_columns(3)
DECOUPLED_DECAY, _MEAN_ADDED, _SQUARE_KEPT, _SQUARE_ADDED, _EPS, _LOG_BETA1, _LOG_BETA2 = own_settings(7)


def _settings(group: Group) -> tuple[float, ...]:
    sign, decay = -1.0 if group["maximize"] else 1.0, group["weight_decay"]
    coupled_decay, decoupled_decay = (0.0, decay) if group["decoupled_weight_decay"] else (decay, 0.0)
    return sign, coupled_decay, decoupled_decay, *moment_settings(*group["betas"], group["eps"])


@functools.lru_cache(maxsize=64)
def moment_settings(beta1: float, beta2: float, eps: float) -> tuple[float, ...]:
    """The kernel's settings that follow `DECOUPLED_DECAY`."""
    log_betas = [math.log(beta) if beta else -math.inf for beta in (beta1, beta2)]
    return 1 - beta1, beta2, 1 - beta2, eps, *log_betas


@jit(do_not_specialize=["row_count"])
def count_steps(table, gradients, settings, row_count, skip, corrections):
    """Advance the step counters, and work out each parameter's two bias corrections."""
    if tl.load(skip) == 0:
        index = tl.program_id(0) * WIDE + tl.arange(0, WIDE)
        row = table + index * COLUMNS
        exists = index < row_count
        counts = (tl.load(gradients + index, exists, other=0) | tl.load(row + COUNTS_IDLE_STEPS, exists, other=0)) != 0
        counter = tl.load(row + STEP, counts, other=0).to(tl.pointer_type(tl.float32))
        step = tl.load(counter, counts, other=0.0) + 1
        tl.store(counter, step, counts)

        group = settings + tl.load(row + GROUP, counts, other=0) * SETTINGS
        beta1_power = tl.exp(step.to(tl.float64) * tl.load(group + _LOG_BETA1).to(tl.float64))
        beta2_power = tl.exp(step.to(tl.float64) * tl.load(group + _LOG_BETA2).to(tl.float64))
        tl.store(corrections + 2 * index, (1 / (1 - beta1_power)).to(tl.float32), counts)
        tl.store(corrections + 2 * index + 1, (1 / tl.sqrt(1 - beta2_power)).to(tl.float32), counts)


@jit
def _direction_of(mean, square, weight, group, corrections):
    scaled = mean * tl.load(corrections) / (tl.sqrt(square) * tl.load(corrections + 1) + tl.load(group + _EPS))
    return scaled + weight * tl.load(group + DECOUPLED_DECAY)


@jit
def direction(row, group, corrections, place, weight, gradient, STATE_DTYPE: tl.constexpr, FAST: tl.constexpr):
    mean = load_mean(row, _MEAN, place, STATE_DTYPE, FAST)
    square = load_square(row, _SQUARE, place, STATE_DTYPE, FAST)
    mean += (gradient - mean) * tl.load(group + _MEAN_ADDED)
    square = square * tl.load(group + _SQUARE_KEPT) + gradient * tl.load(group + _SQUARE_ADDED) * gradient
    store_mean(row, _MEAN, place, mean, STATE_DTYPE, FAST)
    store_square(row, _SQUARE, place, square, STATE_DTYPE, FAST)
    if tl.load(row + _LARGEST_SQUARE) != 0:
        square = tl.maximum(square, load_square(row, _LARGEST_SQUARE, place, STATE_DTYPE, FAST))
        store_square(row, _LARGEST_SQUARE, place, square, STATE_DTYPE, FAST)
    return _direction_of(mean, square, weight, group, corrections)


@jit
def direction_again(row, group, corrections, place, weight, gradient, STATE_DTYPE: tl.constexpr, FAST: tl.constexpr):
    """The direction of the state as it is."""
    mean = load_mean(row, _MEAN, place, STATE_DTYPE, FAST)
    square = load_square(row, _SQUARE, place, STATE_DTYPE, FAST)
    return _direction_of(mean, square, weight, group, corrections)


class Adam(BuiltIn, torch.optim.Adam):
    all_state_keys = (*STATE_KEYS, "max_exp_avg_sq")
    moments = MOMENTS
    kernel = Kernel(direction, _settings, count_steps)

    def state_keys(self, group: Group) -> tuple[str, ...]:
        return self.all_state_keys if group["amsgrad"] else STATE_KEYS

    def update(self, batch: Batch, scaling: GradientScaling) -> None:
        options = {key: batch.group[key] for key in ("weight_decay", "decoupled_weight_decay", "maximize", "amsgrad")}
        run_on_batch(batch, scaling, batch.weights, batch.lr, **options)


def run_on_batch(batch: Batch, scaling: GradientScaling, targets: list[Tensor], lr: Any, **options: Any) -> None:
    """`run_adam` with the batch's gradients, state and settings."""
    keys = Adam.all_state_keys if options.get("amsgrad") else STATE_KEYS
    state = {key: batch.state(key) for key in keys}
    run_adam(
        targets, batch.gradients(), state, batch.group, lr, fused=batch.fused, **options, **scaling.for_kernel(batch)
    )


def run_adam(
    targets: list[Tensor],
    grads: list[Tensor],
    state: dict[str, list[Tensor]],
    group: Group,
    lr: Any,
    *,
    fused: bool = False,
    decoupled_weight_decay: bool = False,
    **options: Any,
) -> None:
    """Advance the moments, and subtract `lr` times Adam's direction from `targets`. `step` is counted already.

    With `lr=-1` this adds the direction to `targets`, for an algorithm that goes on to scale it.
    """
    beta1, beta2 = group["betas"]
    options = {"weight_decay": 0.0, "amsgrad": False, "maximize": False, **options}
    options.update(lr=lr, beta1=beta1, beta2=beta2, eps=group["eps"])
    lists = targets, grads, state["exp_avg"], state["exp_avg_sq"], state.get("max_exp_avg_sq", [])
    if fused:
        # The kernel itself: torch's wrapper would sort the batch by device again, and count steps slowly.
        kernel: Any = fused_adamw_ if decoupled_weight_decay else fused_adam_
        kernel(*lists, state["step"], **options)
    else:
        steps_before = list(foreach.sub(state["step"], 1))  # copies, since torch counts the step again
        options.update(foreach=not layout.one_at_a_time(targets[0].device), has_complex=targets[0].is_complex())
        adam(*lists, steps_before, decoupled_weight_decay=decoupled_weight_decay, **options)
