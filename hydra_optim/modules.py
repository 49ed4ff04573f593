"""A user's model: the wrappers around it, and a snapshot that puts it back as it was."""

import dis
import functools
import inspect
import operator
import random
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hydra_optim.distributed import local
from hydra_optim.errors import ConfigError
from hydra_optim.torch_private import child_modules, gradient_hooks

WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")
GENERATORS = (torch.Generator, random.Random, numpy.random.RandomState, numpy.random.Generator)

_ATOMS = {type(None), bool, int, float, str, bytes}
_MAPPINGS = (dict, WeakKeyDictionary)
_ABSENT = object()
_MEMOIZED = type(functools.cache(len))

Undo = Callable[[], object]


def wrappers_of(module: nn.Module) -> Iterator[nn.Module]:
    """`module`, then what it wraps, and so on down to the model itself."""
    while True:
        yield module
        names = ("module",) if isinstance(module, DistributedDataParallel | nn.DataParallel) else WRAPPER_NAMES
        children = child_modules(module)
        name = next((name for name in names if name in children), None)
        if name is None:
            return
        module = children[name]


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside DDP, DataParallel, `torch.compile` and activation checkpointing, in any order."""
    *_, innermost = wrappers_of(module)
    return innermost


def without_wrappers(name: str) -> str:
    return ".".join(piece for piece in name.split(".") if piece not in WRAPPER_NAMES)


def plain_name(name: str) -> str:
    """A parameter's name without wrappers, and as it was before it was pruned or parametrized."""
    unparametrized = re.sub(r"(^|\.)parametrizations\.(\w+)\.original$", r"\1\2", without_wrappers(name))
    return unparametrized.removesuffix("_orig")


@contextmanager
def restoring_model(model: nn.Module, *, copy_weights: bool) -> Iterator[list[Tensor]]:
    """Run `model` in the block, and get it back as an untouched twin.

    A forward pass may set a mark in one place for a change in another, as transformers does for its hooks. So this
    restores all that the model's code can reach: attributes, hooks, containers, caches, generators, and the classes
    and globals of the files that define its modules. Without `copy_weights`, the only tensors whose values it copies
    are the buffers. It yields the others, for the caller to guard.
    """
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        refuse_lazy(name, tensor)
    reshard(model)
    files = {file for kind in set(map(type, model.modules())) if (file := _defining_file(kind))}
    packages = set(map(package_of, files))

    def is_part_of_model(value: Any) -> bool:
        if isinstance(value, type):
            return issubclass(value, nn.Module) and package_of(_defining_file(value)) in packages
        if isinstance(value, FunctionType):
            return value.__module__ in files
        # Other libraries' objects, such as a trainer or a logger, have a life of their own.
        return isinstance(value, nn.Module | SimpleNamespace) or package_of(type(value).__module__) in packages

    buffers = set(map(id, model.buffers()))

    def needs_copy(array: Any) -> bool:
        return copy_weights or id(array) in buffers or isinstance(array, numpy.ndarray)

    objects = reachable(model, is_part_of_model)
    with restoring(objects, needs_copy):
        try:
            yield [value for value in objects if isinstance(value, Tensor) and not needs_copy(value)]
        finally:
            reshard(model)


def reshard(model: nn.Module) -> None:
    """After a forward pass, FSDP2 leaves gathered parameters in the model, whose memory it frees later."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:  # so no model uses it, and it is slow to import
        return
    for module in model.modules():
        if isinstance(module, fsdp.FSDPModule):
            module.reshard()


def _defining_file(kind: type) -> str | None:
    """Where a module's class is defined, unless torch has it. FSDP2 and parametrizations swap in a subclass."""
    files = (base.__module__ for base in kind.__mro__ if issubclass(base, nn.Module))
    return next((file for file in files if package_of(file) != "torch"), None)


def refuse_lazy(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise ConfigError(f"{name} belongs to a lazy module and has no shape yet. Run one forward pass.")


def package_of(file: str | None) -> str:
    """`torch`, for `torch.nn.modules`."""
    return str(file).partition(".")[0]


def reachable(root: Any, follows: Callable[[Any], bool]) -> list[Any]:
    """`root` and what it refers to: every container, array and generator, and the other objects that it `follows`."""
    found: dict[int, Any] = {}
    pending = [root]
    while pending:
        value = pending.pop()
        if type(value) in _ATOMS or id(value) in found:
            continue
        contents = _contents(value, follows)
        if contents is not None:
            found[id(value)] = value
            pending += contents
    return list(found.values())


def _contents(value: Any, follows: Callable[[Any], bool]) -> Iterable[Any] | None:
    """What `value` refers to, or None if it is to be left alone."""
    if isinstance(value, _MAPPINGS):
        return value.values()
    if isinstance(value, list | tuple | set | deque):
        return value
    if isinstance(value, Tensor):
        return [vars(value)]
    if isinstance(value, (numpy.ndarray, WeakSet, _MEMOIZED, *GENERATORS)):
        return ()
    if isinstance(value, CellType):
        return [_in_cell(value)]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if not follows(value):
        return None
    if isinstance(value, type):
        return [*value.__bases__, *_class_attributes(value).values()]
    if isinstance(value, FunctionType):
        function = inspect.unwrap(value)
        caches = [cell for cell in value.__closure__ or () if isinstance(_in_cell(cell), _MEMOIZED)]  # a decorator's
        return [getattr(function, "__closure__", None), *caches, *_globals_of(value).values()]
    if isinstance(value, DistributedDataParallel | torch.jit.ScriptModule):
        # Their attributes mirror state outside Python, such as DDP's reducer.
        return [*value.children(), *value.parameters(recurse=False), *value.buffers(recurse=False)]
    return [type(value), getattr(value, "__dict__", None)]


@contextmanager
def restoring(objects: Iterable[Any], needs_copy: Callable[[Any], bool]) -> Iterator[None]:
    """Put each of `objects` back in place after the block. `needs_copy` chooses the arrays whose values count too."""
    empty_tables: list[dict[Any, Any]] = []  # each module has a dozen, for its hooks
    with ExitStack() as undos:  # one that fails doesn't stop the others
        undos.callback(_empty_again, empty_tables)
        for value in objects:
            if isinstance(value, dict) and not value:
                empty_tables.append(value)
            elif undo := _remember(value, needs_copy):
                undos.callback(undo)
        yield


def _empty_again(tables: list[dict[Any, Any]]) -> None:
    for table in filter(None, tables):
        _refill_mapping(table, {})


def _remember(value: Any, needs_copy: Callable[[Any], bool]) -> Undo | None:
    """A function that gives `value` its present state again. What it refers to is remembered on its own."""
    if isinstance(value, _MAPPINGS):
        return functools.partial(_refill_mapping, value, dict(value.items()))
    if isinstance(value, list | deque | set | WeakSet):
        return functools.partial(_refill_collection, value, tuple(value))
    if isinstance(value, Tensor):
        return _remember_tensor(value, needs_copy(value))
    if isinstance(value, nn.Module):
        return functools.partial(_restore_module, value, type(value), value.training)
    if isinstance(value, type):
        return functools.partial(_restore_class, value, _class_attributes(value))
    if isinstance(value, FunctionType):
        return functools.partial(_restore_globals, value, _globals_of(value))
    if isinstance(value, CellType) and _in_cell(value) is not _ABSENT:
        return functools.partial(setattr, value, "cell_contents", value.cell_contents)
    if type(value) is numpy.ndarray and value.flags.writeable and needs_copy(value):
        return functools.partial(numpy.copyto, value, value.copy())
    if isinstance(value, _MEMOIZED):
        return functools.partial(_clear_if_grown, value, value.cache_info().misses)
    return _remember_generator(value)


def _clear_if_grown(cache: Any, misses: int) -> None:
    """A new entry may lack a gradient, or lie on the meta device. `functools` can only drop all entries."""
    if cache.cache_info().misses != misses:
        cache.cache_clear()


def _remember_generator(value: Any) -> Undo | None:
    if isinstance(value, torch.Generator | numpy.random.RandomState):
        return functools.partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, numpy.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return functools.partial(value.setstate, value.getstate())
    return None


def _refill_mapping(mapping: Any, before: dict[Any, Any]) -> None:
    if len(mapping) == len(before) and all(mapping.get(key, _ABSENT) is value for key, value in before.items()):
        return
    # FSDP2 adds hooks in its first pass, and remembers that in a state of its own, which goes on.
    kept = {key: hook for key, hook in mapping.items() if _is_fsdps_hook(hook)}
    mapping.clear()
    mapping.update(before | kept)


def _is_fsdps_hook(value: Any) -> bool:
    return callable(value) and str(getattr(value, "__module__", "")).startswith("torch.distributed.fsdp")


def _refill_collection(collection: Any, items: tuple[Any, ...]) -> None:
    if len(collection) != len(items) or any(map(operator.is_not, collection, items)):
        collection.clear()
        (collection.extend if isinstance(collection, list | deque) else collection.update)(items)


def _restore_module(module: nn.Module, kind: type[nn.Module], training: bool) -> None:
    if type(module) is not kind:  # a parametrization swaps in a subclass
        module.__class__ = kind
    if module.training != training:
        module.training = training


def _remember_tensor(tensor: Tensor, with_values: bool) -> Undo:
    memory = tensor.data if _is_plain(tensor) else None
    values = local(tensor).detach().to("cpu", copy=True) if with_values and not tensor.is_meta else None
    requires_grad, gradient = tensor.requires_grad, tensor.grad if tensor.is_leaf else None
    hook_ids = {key for hooks in gradient_hooks(tensor) for key in hooks}

    def undo() -> None:
        if memory is not None and _layout(tensor) != _layout(memory):
            tensor.data = memory
        # Writing equal values would spoil a graph that holds the tensor, and fail on an expanded one.
        if values is not None and not (_is_plain(values) and torch.equal(local(tensor).cpu(), values)):
            with torch.no_grad():
                local(tensor).copy_(values)
        if tensor.is_leaf and (tensor.requires_grad != requires_grad or tensor.grad is not gradient):
            tensor.requires_grad, tensor.grad = requires_grad, gradient
        for hooks in gradient_hooks(tensor):
            for key in hooks.keys() - hook_ids:
                del hooks[key]

    return undo


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _in_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable has no value yet
        return _ABSENT


def _class_attributes(cls: type) -> dict[str, Any]:
    return {name: value for name, value in vars(cls).items() if not name.startswith("__")}


def _restore_class(cls: type, attributes: dict[str, Any]) -> None:
    for name in _class_attributes(cls).keys() - attributes.keys():
        delattr(cls, name)
    for name, value in attributes.items():
        if vars(cls).get(name, _ABSENT) is not value:
            setattr(cls, name, value)


def _globals_of(function: FunctionType) -> dict[str, Any]:
    """The global variables that the function's own code uses."""
    function = inspect.unwrap(function)
    names = _global_names(function.__code__) if isinstance(function, FunctionType) else ()
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


@functools.lru_cache(maxsize=4096)
def _global_names(code: CodeType) -> frozenset[str]:
    return frozenset(step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))


def _restore_globals(function: FunctionType, variables: dict[str, Any]) -> None:
    if variables:
        inspect.unwrap(function).__globals__.update(variables)
