"""torch's private names. This is the one module that uses them, so a new torch can break only this file."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
from torch.nn.modules.batchnorm import _NormBase as RunningNormBase  # BatchNorm and InstanceNorm
from torch.nn.modules.conv import _ConvNd as ConvBase
from torch.nn.modules.instancenorm import _InstanceNorm as InstanceNormBase
from torch.utils._foreach_utils import _get_fused_kernels_supported_devices as devices_with_fused_kernels
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = [
    "BatchNormBase",
    "ConvBase",
    "InstanceNormBase",
    "RunningNormBase",
    "TorchDispatchMode",
    "devices_with_fused_kernels",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
]

never_compiled = torch._disable_dynamo  # `torch.compiler.disable`, without its slow import

fused_adam_ = torch._fused_adam_
fused_adamw_ = torch._fused_adamw_


class foreach:
    """torch's multi-tensor operations, which take lists of tensors."""

    add_ = torch._foreach_add_
    clamp_max_ = torch._foreach_clamp_max_
    clamp_min_ = torch._foreach_clamp_min_
    copy_ = torch._foreach_copy_
    div_ = torch._foreach_div_
    lerp = torch._foreach_lerp
    lerp_ = torch._foreach_lerp_
    mul = torch._foreach_mul
    mul_ = torch._foreach_mul_
    norm = torch._foreach_norm
    sign = torch._foreach_sign
    sign_ = torch._foreach_sign_
    sub = torch._foreach_sub
    sub_ = torch._foreach_sub_


def concatenate(tensors: Sequence[Tensor]) -> Tensor:
    """The tensors' elements in one vector. A single contiguous tensor gives a view, and all else a copy."""
    return torch._utils._flatten_dense_tensors(tensors)


def split_like(vector: Tensor, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Views of `vector` in the shapes of `tensors`: the reverse of `concatenate`."""
    return torch._utils._unflatten_dense_tensors(vector, tensors)


def guard_of(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test, in C++, that passes only for tensors of the same shapes, strides, dtypes and devices as these.

    It may also fail for other reasons, such as another `requires_grad`. It holds no tensor.
    """
    guards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)
    if guards is None:  # torch.compile no longer uses this class, so a later torch may drop it
        return lambda *_: False
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def local_shard(tensor: Any) -> Tensor:
    """This rank's elements of a DTensor, without the autograd node of `to_local`. Any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def is_flattened_by_fsdp1(tensor: Tensor) -> bool:
    """Whether it is FSDP1's flat parameter or, with `use_orig_params`, a view of one."""
    return getattr(tensor, "_fsdp_flattened", False)


def may_have_joined(ddp: torch.nn.parallel.DistributedDataParallel) -> bool:
    """Whether `Join` manages it, under which a rank that has run out of data takes no more steps."""
    return ddp._join_config.enable


def sparse_values(tensor: Tensor) -> Tensor:
    """A sparse tensor's stored values, coalesced or not."""
    return tensor._values()


def write_count(tensor: Tensor) -> int:
    """How often the tensor was changed in place, as autograd counts it."""
    return tensor._version


def gradient_hooks(tensor: Tensor) -> list[dict[int, Any]]:
    """The live dicts of the hooks that run when the tensor gets its gradient."""
    return [hooks for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if hooks]


def child_modules(module: torch.nn.Module) -> dict[str, Any]:
    """The live dict in which a module keeps its submodules."""
    return module._modules


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The live dict in which a module keeps its own parameters."""
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    """The live dict in which a module keeps its own buffers."""
    return module._buffers


class UnscalingOptimizer(torch.optim.Optimizer):
    """An optimizer that unscales gradients itself."""

    _step_supports_amp_scaling = True  # a GradScaler then leaves unscaling and skipping to `step`


def state_dict_hooks(optimizer: torch.optim.Optimizer) -> tuple[list[Any], list[Any]]:
    """The hooks to run before and after `state_dict`."""
    before, after = optimizer._optimizer_state_dict_pre_hooks, optimizer._optimizer_state_dict_post_hooks
    return list(before.values()), list(after.values())


def load_state_dict_hooks(optimizer: torch.optim.Optimizer) -> tuple[list[Any], list[Any]]:
    """The hooks to run before and after `load_state_dict`."""
    before, after = optimizer._optimizer_load_state_dict_pre_hooks, optimizer._optimizer_load_state_dict_post_hooks
    return list(before.values()), list(after.values())


_HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(print).__code__  # torch wraps each class's `step` in this


def step_without_global_hooks(optimizer: torch.optim.Optimizer, step: Any, *args: Any) -> None:
    """Call a class's `step` on an optimizer inside another, for which torch's global step hooks have run already.

    The optimizer's own hooks still run.
    """
    if getattr(step, "__code__", None) is not _HOOKED_STEP:
        step(optimizer, *args)
        return
    arguments: Any = (optimizer, *args), {}
    for before in optimizer._optimizer_step_pre_hooks.values():
        arguments = before(optimizer, *arguments) or arguments
    step.__wrapped__(*arguments[0], **arguments[1])
    for after in optimizer._optimizer_step_post_hooks.values():
        after(optimizer, *arguments)


def has_torch_scheduler(optimizer: torch.optim.Optimizer) -> bool:
    """Whether one of torch's schedulers was made for `optimizer`. Its constructor marks the optimizer's `step`."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def repair_copied_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Set a flag that a copy loses. Without it, torch on a GPU machine asks every group for the key `capturable`."""
    optimizer._warned_capturable_if_run_uncaptured = True


def is_exporting() -> bool:
    """On torch 2.9, `torch.compiler.is_exporting` is true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether it is the result of `torch.compile(module)`, or `module.compile()` was called."""
    return "_orig_mod" in module._modules or vars(module).get("_compiled_call_impl") is not None


def written_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that an ATen operator changes in place."""
    if not operator._schema.is_mutable:
        return []
    declared = operator._schema.arguments
    given = {**dict(zip((argument.name for argument in declared), args, strict=False)), **kwargs}
    return [given.get(argument.name) for argument in declared if argument.alias_info and argument.alias_info.is_write]


@functools.cache
def returns_new_tensors(operator: Any) -> bool:
    """Whether none of an ATen operator's results is a view, and it changes none of its arguments."""
    schema = operator._schema
    return not schema.is_mutable and all(result.alias_info is None for result in schema.returns)


def shut_down_workers(loader_iterator: Any) -> None:
    """End a DataLoader's worker processes now."""
    loader_iterator._shutdown_workers()
