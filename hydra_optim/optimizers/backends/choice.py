"""Which back end runs."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from hydra_optim.errors import ConfigError, warn
from hydra_optim.optimizers import layout, triton_kernels
from hydra_optim.optimizers.algorithms.base import Algorithm
from hydra_optim.optimizers.backends.base import Backend
from hydra_optim.optimizers.backends.cpu import Cpu
from hydra_optim.optimizers.backends.foreach import Foreach
from hydra_optim.optimizers.backends.triton import DTYPE_NAMES, Triton
from hydra_optim.optimizers.groups import has_learning_rates_on_device, names_in, parameters_in
from hydra_optim.optimizers.replicas import Replicas


@dataclass(frozen=True)
class BackendChoice:
    name: str  # as in `optimizer.backend`
    backend_class: type[Backend]
    why_not_triton: str | None = None  # set only where `auto` on a GPU falls back to torch's kernels


def choose_backend(
    algorithm: Algorithm, wanted: str, check_triton: Callable[[], str | None], is_overruled: bool = False
) -> BackendChoice:
    """`check_triton` runs Triton's kernels on tiny tensors, and returns what is wrong with them, or None.

    `is_overruled` says that another rank can't run them.
    """
    params = parameters_in(algorithm.param_groups)
    suits_cpu = all(layout.one_at_a_time(param.device) and not layout.is_sharded(param) for param in params)
    torch_class = Cpu if suits_cpu else Foreach
    if wanted == "torch" or any(param.is_meta for param in params):
        return BackendChoice("torch", torch_class)
    if wanted == "auto" and not any(map(is_on_gpu, params)):
        return BackendChoice("torch", torch_class)

    obstacle = _why_auto_prefers_torch(algorithm) if wanted == "auto" else None
    obstacle = obstacle or _why_triton_cannot_run(algorithm, params)
    if obstacle is None and is_overruled:
        obstacle = "not every rank can run Triton's kernels"
    if obstacle is None:
        obstacle = check_triton()
        if obstacle and wanted == "auto":
            warn(f"The optimizer uses torch's kernels in place of Triton's, since {obstacle}.")
    if obstacle is None:
        return BackendChoice("triton", Triton)
    if wanted == "triton":
        raise ConfigError(f"optimizer.backend=triton, but {obstacle}. Set optimizer.backend=auto for torch's kernels.")
    return BackendChoice("torch", torch_class, obstacle)


def depends_on_machine(algorithm: Algorithm, wanted: str) -> bool:
    """Whether ranks with the same config may choose differently, as when one of them has no C compiler."""
    is_auto_on_gpu = wanted == "auto" and any(map(is_on_gpu, parameters_in(algorithm.param_groups)))
    return is_auto_on_gpu and algorithm.kernel is not None


def is_triton_on_all_ranks(choice: BackendChoice, algorithm: Algorithm, replicas: Replicas | None) -> bool:
    """Every rank that has a copy or a shard of the parameters must call this.

    Ranks with different back ends would call different collectives, and their copies would drift apart by rounding.
    """
    shardings = filter(None, map(layout.sharding_of, parameters_in(algorithm.param_groups)))
    meshes = dict.fromkeys(mesh for mesh, _ in shardings)
    groups = [(group, mesh.device_type) for mesh in meshes for group in mesh.get_all_groups()]
    if replicas is not None:
        groups.append((replicas.group, replicas.device))
    uses_triton = torch.tensor([int(choice.name == "triton")], device="cpu")
    for group, device in groups:
        uses_triton = uses_triton.to(device)
        dist.all_reduce(uses_triton, dist.ReduceOp.MIN, group)
    return bool(uses_triton)


def is_on_gpu(param: Tensor) -> bool:
    return param.is_cuda


def _why_auto_prefers_torch(algorithm: Algorithm) -> str | None:
    if any(group.get("fused") is False for group in algorithm.param_groups):
        return "optimizer.fused is false"
    if has_learning_rates_on_device(algorithm.param_groups):
        return "the learning rate is a tensor on the GPU, as CUDA graphs need it"
    if torch.version.hip:
        return "our Triton kernels are not checked for ROCm"
    return None


def _why_triton_cannot_run(algorithm: Algorithm, params: list[Tensor]) -> str | None:
    if algorithm.kernel is None:
        return f"{type(algorithm.inner).__name__} has no Triton kernel"
    if not triton_kernels.HAS_TRITON:
        return "Triton is not installed"
    devices = {layout.local(param).device for param in params}
    if len(devices) > 1:
        return "the parameters are on several devices"
    for name, param in zip(names_in(algorithm.param_groups), params, strict=True):
        shard = layout.local(param)
        if type(shard) not in (Tensor, torch.nn.Parameter):
            return f"{name} is a {type(shard).__name__}"
        if shard.dtype not in DTYPE_NAMES:
            return f"{name} is {shard.dtype}"
        if shard.is_sparse or not layout.is_dense(shard):
            return f"the elements of {name} have gaps between them"

    (device,) = devices
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if is_interpreted:
        return None if device.type == "cpu" else "TRITON_INTERPRET=1 works only on the CPU"
    if device.type != "cuda":
        return f"the parameters are on {device}, and not on a CUDA device"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton finds no C compiler for its launcher"
    return None
