"""What the optimizer's state will take, for the plan."""

from typing import Any

import torch

from hydra_optim.optimizers import layout
from hydra_optim.optimizers.state_format import StateFormat, bytes_of_moment


def describe_state(option: Any, entries: list[Any]) -> str:
    """One line on the state that an `OptimizerOption` will keep for the plan's entries, over all shards."""
    state_format = StateFormat(option.state_bits, option.stochastic_rounding)
    algorithm = option.constructor()([{"params": [torch.empty(1, device="meta")]}])
    state_format.check_algorithm(algorithm, option.state_name, option.master_weights)

    moments = masters = average = small = 0
    for entry in entries:
        param = entry.parameter
        bits = state_format.bits_for(param, entry.role)
        keys = set(algorithm.state_keys({**algorithm.defaults, **entry.options})) - {"step"}
        moments += len(keys) * bytes_of_moment(param.shape, bits, state_format.dtype_for(param.dtype, bits))
        in_fp32 = bytes_of_moment(param.shape, 32, state_format.dtype_for(param.dtype, 32))
        masters += in_fp32 if option.master_weights and param.dtype in layout.HALF_DTYPES else 0
        average += in_fp32 if option.ema_decay is not None else 0
        small += param.numel() if bits != 32 else 0

    elements, total = max(1, sum(entry.parameter.numel() for entry in entries)), moments + masters + average
    parts = [f"moments {moments / elements:.2f}"]
    if state_format.bits != 32:
        parts[0] += f", in {state_format.bits} bits for {small / elements:.1%} of them"
    parts += [f"{name} {size / elements:.2f}" for name, size in (("masters", masters), ("average", average)) if size]
    return f"Optimizer state: {total / 1e6:,.1f} MB, or {total / elements:.2f} bytes an element ({'; '.join(parts)})."
