"""Recording the data flow of a model's first real forward pass, without changing what it computes.

This watches torch's Python functions. A dispatch mode, as for an example, would make some of them take other
kernels, and the autograd graph lacks whatever is frozen.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hydra_optim.structure.flow import Flow, Recorder, tensors_in
from hydra_optim.structure.tree import Tree, unwrap
from hydra_optim.torch_private import is_compiled

# These methods read the values of `self` alone. From other arguments they take the dtype, the device or the shape.
_READ_ONLY_SELF = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_WRITE_TO_SELF = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}

_waiting: weakref.WeakSet["FirstPass"] = weakref.WeakSet()


def stop_waiting_for(model: nn.Module) -> None:
    """Remove the hooks that an earlier `build` left on this model."""
    root = unwrap(model)[0]
    for earlier in list(_waiting):
        if earlier._root is root:
            earlier._remove_hooks()


class FirstPass:
    """Records one pass, and then removes its hooks. `on_flow` gets the flow, or `on_failure` why there is none.

    A caller that runs the model's children itself, as Lightning modules often do, is followed from child to child.
    """

    def __init__(self, model: nn.Module, on_flow: Callable[[Flow], None], on_failure: Callable[[str], None]):
        self._model, self._root = model, unwrap(model)[0]
        self._on_flow, self._on_failure = on_flow, on_failure
        self._hooks: list[_Hooks] = []
        self._recording: _Recording | None = None
        self._running: tuple[nn.Module, int] | None = None  # the outermost module in the call, and its thread

    def wait(self) -> None:
        """Install the hooks."""
        if obstacle := _compile_obstacle(self._model):
            self._on_failure(obstacle)
            return
        modules = dict.fromkeys([self._root, *_callable_children(self._root)])
        # A hook on a TransformerEncoderLayer would switch off its fused kernel.
        unsuited = nn.TransformerEncoderLayer | torch.jit.ScriptModule
        self._hooks = [_Hooks(self, module) for module in modules if not isinstance(module, unsuited)]
        _waiting.add(self)

    def enter(self, module: nn.Module, inputs: list[Tensor]) -> None:
        """Start recording a call of the model or of one of its children. A call within that call changes nothing."""
        if self._running:
            return
        if self._recording and module in self._recording.called:  # the next batch has begun
            self._finish(self._recording)
            return
        attention_obstacle = _attention_obstacle(module)
        if attention_obstacle and not torch.is_grad_enabled():
            return  # wait for a training pass
        if obstacle := attention_obstacle or _compile_obstacle(module):
            self.give_up(obstacle)
            return
        if self._recording is None or module is self._root:
            self._recording = _Recording(Tree(self._model))
        self._running = module, threading.get_ident()
        self._recording.begin_call(module, inputs)

    def leave(self, module: nn.Module, output: Any) -> None:
        """Stop recording the call that `enter` began, and finish if the pass is complete."""
        recording = self._recording
        if recording is None or self._running != (module, threading.get_ident()):
            return
        self._running = None
        recording.end_call(tensors_in(output))
        if output is None and sys.exc_info()[0]:  # the pass has failed, so wait for another
            self._recording = None
        elif module is self._root or recording.reached_all():
            self._finish(recording)

    def give_up(self, reason: str) -> None:
        self._remove_hooks()
        self._on_failure(reason)

    def _finish(self, recording: "_Recording") -> None:
        self._remove_hooks()
        if recording.failure:
            self._on_failure(recording.failure)
        else:
            self._on_flow(recording.recorder.flow())

    def _remove_hooks(self) -> None:
        for hooks in self._hooks:
            hooks.remove()
        self._hooks, self._recording = [], None
        _waiting.discard(self)


class _Hooks:
    """One module's hooks. In a copied or unpickled model they only remove themselves."""

    def __init__(self, first_pass: FirstPass, module: nn.Module):
        self._first_pass: FirstPass | None = first_pass
        self._module = module
        # torch.jit.script would refuse the hooks, but calls this first.
        vars(module)["__prepare_scriptable__"] = self.before_scripting
        self._handles = [
            module.register_forward_pre_hook(self.before, with_kwargs=True),
            module.register_forward_hook(self.after, prepend=True, always_call=True),
        ]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_first_pass": None}

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if self._first_pass is None:
            self.remove()
        elif module is self._module:  # DataParallel's replicas share their hooks with it
            self._first_pass.enter(module, tensors_in((args, kwargs)))

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and self._first_pass is not None:
            self._first_pass.leave(module, output)

    def before_scripting(self) -> nn.Module:
        if self._first_pass:
            self._first_pass.give_up("TorchScript hides the data flow")
        self.remove()
        return getattr(self._module, "__prepare_scriptable__", lambda: self._module)()

    def remove(self) -> None:
        vars(self._module).pop("__prepare_scriptable__", None)
        for handle in self._handles:
            handle.remove()


class _Recording(TorchFunctionMode):
    """Shows torch's functions to a `Recorder`, from each `begin_call` to its `end_call`."""

    def __init__(self, tree: Tree):
        super().__init__()
        self._tree = tree
        self.recorder = Recorder(tree)
        self.called: set[nn.Module] = set()
        self.failure = ""
        self._last_outputs: list[Tensor] = []

    def begin_call(self, module: nn.Module, inputs: list[Tensor]) -> None:
        self.called.add(module)
        # What the caller computed between two children went unseen. An input with a `grad_fn` is taken to come from
        # the previous child's outputs.
        computed = [tensor for tensor in inputs if tensor.grad_fn and not self.recorder.knows(tensor)]
        if self._last_outputs:
            self.recorder.record("unseen", self._last_outputs, computed, [])
        self.__enter__()

    def end_call(self, outputs: list[Tensor]) -> None:
        self.__exit__(None, None, None)
        self._last_outputs = outputs

    def reached_all(self) -> bool:
        return len(self.recorder.flow().uses) == len(self._tree.parameters)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and not self.failure:
            try:
                self._record(getattr(func, "__name__", ""), args, kwargs or {}, result)
            except Exception as error:  # the training run matters more than its check
                self.failure = f"its operations can't be recorded ({type(error).__name__}: {error})"
        return result

    def _record(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        named_in_place = name.endswith("_") and not name.endswith("__")  # such as `add_`
        in_place = named_in_place or name in _WRITE_TO_SELF
        written = tensors_in(args[:1] if in_place else kwargs.get("out"))
        outputs = tensors_in(result)
        if outputs or written:
            inputs = tensors_in(args[:1] if name in _READ_ONLY_SELF else (args, kwargs))
            self.recorder.record(name, inputs, outputs, written)


def _callable_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _callable_children(child)
        elif next(child.parameters(), None) is not None:
            yield child


def _compile_obstacle(model: nn.Module) -> str:
    """Why `model` can't be watched, if any of it is compiled. Otherwise empty."""
    return "torch.compile hides the data flow" if any(map(is_compiled, model.modules())) else ""


def _attention_obstacle(model: nn.Module) -> str:
    """Why `model` can't be watched, if that would change its attention's kernel. Otherwise empty.

    torch's attention takes a fused kernel in eval mode without gradients, but not while it is being watched.
    """
    attentions = [module for module in model.modules() if isinstance(module, nn.MultiheadAttention)]
    for attention in attentions:
        has_gradients = torch.is_grad_enabled() and attention.out_proj.weight.requires_grad
        if attention.batch_first and not attention.training and not has_gradients:
            return "watching would change the kernel of a frozen nn.MultiheadAttention"
    return ""
