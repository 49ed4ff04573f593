"""Running a model on an example to record its data flow, and leaving everything as it was."""

import inspect
import random
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hydra_optim.errors import ConfigError
from hydra_optim.structure.flow import Flow, Recorder, tensors_in
from hydra_optim.structure.meta_device import MetaRunner
from hydra_optim.structure.tree import Tree, class_names
from hydra_optim.torch_private import TorchDispatchMode, child_modules, own_buffers, own_parameters, written_arguments

_MAX_QUOTED_CHARACTERS = 200  # of a model's error, which a plan shows in a one-line note


@dataclass(frozen=True)
class Trace:
    """The flow of an example; or, if the model can't be traced, a sentence that says why."""

    flow: Flow | None = None
    failure: str = ""

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Add why tracing failed to a `ConfigError`, which might otherwise only advise passing an example."""
        try:
            yield
        except ConfigError as error:
            if not self.failure:
                raise
            raise ConfigError(f"{error}\n{self.failure}") from None


def trace(tree: Tree, example_inputs: Any) -> Trace:
    """Record one pass in eval mode, in which LayerDrop and the like skip nothing. Without an example, do nothing."""
    if example_inputs is None:
        return Trace()
    model = tree.root.module
    run = _runner(model, example_inputs)
    on_meta = any(parameter.value.is_meta for parameter in tree.parameters)
    meta = MetaRunner() if on_meta else None
    try:
        with _evaluating(model):
            recorder = Recorder(tree)
            with _Tracer(recorder, model, meta).running():
                run()
    except Exception as error:
        if meta is None:
            _raise_if_rejected(model, run)
            return _untraceable(f"it fails while it is recorded ({_first_line(error)})")
        if meta.needed_values or re.search(r"\bmeta\b", str(error), re.IGNORECASE):
            return _untraceable(f"it needs values, which the meta device lacks ({_first_line(error)})")
        raise _rejection(error) from error
    flow = recorder.flow()
    return Trace(flow) if flow.uses else _untraceable("the example met none of its parameters")


def _untraceable(reason: str) -> Trace:
    return Trace(failure=f"The model can't be traced, so names decide in place of example_inputs: {reason}.")


def _runner(model: nn.Module, example: Any) -> Callable[[], Any]:
    """A function without arguments that runs `model` on `example`."""
    if isinstance(example, Mapping):
        return lambda: model(**example)
    if isinstance(example, tuple):
        return lambda: model(*example)
    if not callable(example):
        return lambda: model(example)
    try:
        inspect.signature(example).bind()
    except TypeError:  # it needs an argument, which is the model
        return lambda: example(model)
    return example


def _raise_if_rejected(model: nn.Module, run: Callable[[], Any]) -> None:
    """Tell the model's own error from one that recording caused, by running it again unrecorded."""
    try:
        with _evaluating(model), _Tracer(None, model, None).restoring_weights():
            run()
    except Exception as error:
        raise _rejection(error) from error


def _rejection(error: Exception) -> ConfigError:
    return ConfigError(
        f"The model rejects example_inputs. {type(error).__name__}: {error}\nPass a tensor, a tuple of arguments or a "
        "dict of keyword arguments, on the model's device; or a function that takes the model and runs it."
    )


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:_MAX_QUOTED_CHARACTERS]


class _Tracer(TorchDispatchMode):
    """Shows each operation to a recorder, and saves a weight before an operation changes it."""

    def __init__(self, recorder: Recorder | None, model: nn.Module, meta: MetaRunner | None):
        super().__init__()
        self._recorder, self._meta = recorder, meta
        self._modules_running = 0
        self._weights = {_address(parameter) for parameter in model.parameters()} - {None}
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = tensors_in(written_arguments(func, args, kwargs))
        self._overwritten += [(tensor, tensor.clone()) for tensor in written if _address(tensor) in self._weights]
        result = self._meta.run(func, args, kwargs) if self._meta else func(*args, **kwargs)
        if self._recorder:
            outputs = tensors_in(result)
            self._recorder.record(func.__name__, tensors_in((args, kwargs)), outputs, written)
            if not self._modules_running:  # an example that is a function makes its inputs here
                self._recorder.mark_as_input(outputs)
        return result

    @contextmanager
    def running(self) -> Iterator[None]:
        def enter(*_: Any) -> None:
            self._modules_running += 1

        def leave(*_: Any) -> None:
            self._modules_running -= 1

        hooks = torch.nn.modules.module
        with (
            hooks.register_module_forward_pre_hook(enter),
            hooks.register_module_forward_hook(leave),
            self.restoring_weights(),
        ):
            yield

    @contextmanager
    def restoring_weights(self) -> Iterator[None]:
        try:
            with self:
                yield
        finally:
            for tensor, saved in reversed(self._overwritten):
                tensor.copy_(saved)


def _address(tensor: Tensor) -> int | None:
    """Where the storage of `tensor` and of its views starts. None if it has no memory of its own."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return None
    return tensor.untyped_storage().data_ptr() or None


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Run in eval mode, uncompiled and without gradients. Then restore the modules and the random generators."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        _restore_generators_on_exit(stack, model)
        for module in model.modules():
            _restore_module_on_exit(stack, module)
        for module in model.modules():
            if "FSDPModule" in class_names(module):
                stack.callback(module.reshard)  # type: ignore[arg-type]
            module.training = False  # not `eval()`, in which some LoRA layers merge their weights
        # The fused kernel of nn.TransformerEncoder would hide its layers.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield


def _restore_generators_on_exit(stack: ExitStack, model: nn.Module) -> None:
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    for device in {parameter.device for parameter in model.parameters()}:
        if device.type not in ("cpu", "meta"):
            backend = torch.get_device_module(device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)


def _restore_module_on_exit(stack: ExitStack, module: nn.Module) -> None:
    """A forward pass may set attributes, such as a cache or an `initialized` flag, and change or replace buffers."""
    if isinstance(module, torch.jit.ScriptModule):  # its attributes live outside Python
        stack.callback(setattr, module, "training", module.training)
    else:
        for table in (vars(module), own_parameters(module), own_buffers(module), child_modules(module)):
            stack.callback(_refill, table, dict(table))
    for buffer in module.buffers(recurse=False):
        if not buffer.is_meta:
            stack.callback(_restore_buffer, buffer, buffer.data, buffer.clone())
    for parameter in module.parameters(recurse=False):
        if type(parameter) is nn.Parameter:
            stack.callback(setattr, parameter, "data", parameter.data)


def _refill(table: dict[str, Any], content: dict[str, Any]) -> None:
    table.clear()
    table.update(content)


def _restore_buffer(buffer: Tensor, data: Tensor, values: Tensor) -> None:
    if buffer.layout is not torch.strided:
        return
    buffer.data = data
    if not torch.equal(buffer, values):  # an expanded buffer can't be written to, and so hasn't changed
        buffer.copy_(values)
