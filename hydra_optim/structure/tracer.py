"""Running a model on an example to record its data flow, and leaving everything as it was."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hydra_optim.errors import ConfigError
from hydra_optim.modules import restoring_model
from hydra_optim.random_state import restoring_random_state
from hydra_optim.structure.first_pass import stop_watching
from hydra_optim.structure.flow import Flow, Recorder, tensors_in
from hydra_optim.structure.tree import Tree
from hydra_optim.torch_private import TorchDispatchMode, returns_new_tensors, tree_map_only, written_arguments

_MAX_QUOTED_CHARACTERS = 200  # of a model's error, which a plan shows in a one-line note
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Untraceable(Exception):
    """The model takes the example, but its flow can't be recorded."""


def trace(tree: Tree, example_inputs: Any) -> Flow:
    """Record one pass in eval mode, in which LayerDrop and the like skip nothing."""
    model = tree.root.module
    run = _runner(model, example_inputs)
    on_meta = any(parameter.value.is_meta for parameter in tree.parameters)
    meta = _MetaRunner() if on_meta else None
    recorder = Recorder(tree)
    with _evaluating(model) as uncopied:
        error = _Tracer([*uncopied, *tensors_in(example_inputs)], recorder, meta).attempt(run)
    if error is None:
        flow = recorder.flow()
        if not flow.uses:
            raise Untraceable("the example met none of its parameters")
        return flow
    if meta is None:  # a pass without recording tells the model's own error from one that recording caused
        with _evaluating(model) as uncopied:
            own_error = _Tracer([*uncopied, *tensors_in(example_inputs)]).attempt(run)
        if own_error:
            raise _rejection(own_error) from own_error
        raise Untraceable(f"it fails while it is recorded ({first_line(error)})")
    if meta.needed_values or re.search(r"\bmeta\b", str(error), re.IGNORECASE):
        raise Untraceable(f"it needs values, which the meta device lacks ({first_line(error)})")
    raise _rejection(error) from error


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


def _rejection(error: Exception) -> ConfigError:
    return ConfigError(
        f"The model rejects example_inputs. {type(error).__name__}: {error}\nPass a tensor, a tuple of arguments or a "
        "dict of keyword arguments, on the model's device; or a function that takes the model and runs it."
    )


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:_MAX_QUOTED_CHARACTERS]


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[list[Tensor]]:
    """Run in eval mode, uncompiled and without gradients, and then undo all. Yields the tensors that have no copy."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(restoring_random_state())
        uncopied = stack.enter_context(restoring_model(model, copy_weights=False))
        stop_watching(model)  # this is no first pass of an earlier build
        for module in model.modules():
            module.training = False  # not `eval()`, in which some LoRA layers merge their weights
        # The fused kernel of nn.TransformerEncoder would hide its layers.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        yield uncopied


class _Tracer(TorchDispatchMode):
    """Shows each operation to a recorder, and copies a `guarded` tensor before an operation changes it."""

    def __init__(self, guarded: list[Tensor], recorder: Recorder | None = None, meta: "_MetaRunner | None" = None):
        super().__init__()
        self._recorder, self._meta = recorder, meta
        self._running: list[nn.Module] = []
        self._guarded = set(map(_address, guarded)) - {None}
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def attempt(self, run: Callable[[], Any]) -> Exception | None:
        """Call `run`, and put the guarded tensors back. Gives the error that it raised, if any."""
        hooks, running = torch.nn.modules.module, self._running
        entering = hooks.register_module_forward_pre_hook(lambda module, _: running.append(module))
        try:
            with entering, hooks.register_module_forward_hook(lambda module, *_: running.remove(module)), self:
                run()
        except Exception as error:
            return error
        finally:
            for tensor, saved in reversed(self._overwritten):
                tensor.copy_(saved)
        return None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs, written = tensors_in((args, kwargs)), tensors_in(written_arguments(func, args, kwargs))
        for tensor in written:
            if _address(tensor) in self._guarded:
                self._overwritten.append((tensor.detach(), tensor.clone()))
        result = self._meta.run(func, args, kwargs, inputs) if self._meta else func(*args, **kwargs)
        if self._recorder:
            outputs = tensors_in(result)
            self._recorder.record(func.__name__, inputs, outputs, written)
            if not self._running:  # an example that is a function makes its inputs here
                self._recorder.mark_as_input(outputs)
        return result


def _address(tensor: Tensor) -> int | None:
    """Where the storage of `tensor` and of its views starts. None if it has no memory of its own."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return None
    return tensor.untyped_storage().data_ptr() or None


class _MetaRunner:
    """Runs operations on the meta device. Real tensors may join in, and each result's shape is worked out once."""

    def __init__(self) -> None:
        self.needed_values = False  # an operation needed real values, so a failure isn't the example's fault
        self._results: dict[Any, Any] = {}

    def run(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        on_meta = [tensor.is_meta for tensor in inputs]
        if not any(on_meta):
            return func(*args, **kwargs)
        if not all(on_meta):
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        if "device" in kwargs:  # such as `.to(input_ids.device)`
            kwargs = {**kwargs, "device": torch.device("meta")}
        if inputs[0].dtype is torch.bool and torch.Tag.data_dependent_output in func.tags:
            self.needed_values = True
            return False  # for `if mask.all():` and the like. Either branch is a path that the data can take
        try:
            return self._run_cached(func, args, kwargs) if returns_new_tensors(func) else func(*args, **kwargs)
        except Exception as error:
            self.needed_values |= isinstance(error, NotImplementedError) or not _NEEDS_VALUES.isdisjoint(func.tags)
            raise

    def _run_cached(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Reuse the shape of an equal call: torch infers most shapes slowly, in Python, and blocks repeat them."""
        key = func, _signature(args), _signature(list(kwargs.items()))
        known = self._results.get(key)
        if known is not None:
            return tuple(map(_copy_of_shape, known)) if isinstance(known, tuple) else _copy_of_shape(known)
        result = func(*args, **kwargs)
        results = result if isinstance(result, tuple) else (result,)
        if all(type(tensor) is Tensor and tensor.is_meta and tensor.layout is torch.strided for tensor in results):
            self._results[key] = tree_map_only(Tensor, _copy_of_shape, result)  # the model may reshape its own
        return result


def _copy_of_shape(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _signature(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return tuple(map(_signature, value))
    return (value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else (type(value), value)
