"""Recording the data flow of a model's first real forward pass, without changing what it computes.

This watches torch's Python functions. A dispatch mode, as for an example, would make some of them take other
kernels, and the autograd graph lacks whatever is frozen. Where even watching is impossible, as under `torch.compile`,
it keeps the call's arguments, which can serve as an example later.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hydra_optim import footprint
from hydra_optim.modules import unwrapped
from hydra_optim.structure.flow import Flow, Recorder, tensors_in
from hydra_optim.structure.tree import Tree
from hydra_optim.torch_private import is_compiled, is_exporting
from hydra_optim.upgrades.old_classes import old_classes_in

__getattr__ = old_classes_in(__name__)

# These methods read the values of `self` alone. From other arguments they take the dtype, the device or the shape.
_READ_ONLY_SELF = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_WRITE_TO_SELF = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}

_SCRIPTED = "TorchScript hides the data flow"


def stop_watching(model: nn.Module) -> None:
    """Remove the hooks that an earlier `build` left on this model."""
    for module in model.modules():
        footprint.undo(module, FirstPassHooks)


class FirstPass:
    """Records one pass, and then removes its hooks. `on_flow` gets the flow, or `on_failure` why there can't be one.

    A caller that runs the model's children itself, as Lightning modules often do, is followed from child to child.
    """

    def __init__(self, tree: Tree, on_flow: Callable[[Flow], None], on_failure: Callable[[str], None]):
        self._tree, self._root = tree, tree.root.module
        self._on_flow, self._on_failure = on_flow, on_failure
        self._hooks: list[FirstPassHooks] = []  # the root's come first
        self._is_hidden = False  # passes can't be watched, so their arguments are kept
        self._recording: _Recording | None = None
        self._running: tuple[nn.Module, int] | None = None  # the outermost module in the call, and its thread

    def wait(self, model: nn.Module) -> None:
        """Install the hooks. `model` is the tree's root, with any wrappers."""
        if isinstance(unwrapped(model), torch.jit.ScriptModule):
            self._on_failure(_SCRIPTED)
            return
        self._is_hidden = _has_compiled_part(model)
        # A hook on a TransformerEncoderLayer would switch off its fused kernel.
        unsuited = nn.TransformerEncoderLayer | torch.jit.ScriptModule
        for module in dict.fromkeys([self._root, *_callable_children(self._root)]):
            if not isinstance(module, unsuited):
                footprint.undo(module, FirstPassHooks)
                is_main = 2 * _size(module) > len(self._tree.parameters)
                hooks = FirstPassHooks(self, module, self._hooks[0] if self._hooks else None, is_main)
                footprint.add_mark(module, hooks)
                self._hooks.append(hooks)

    def take_example(self) -> Callable[[], Any] | None:
        """A function that repeats the largest call that couldn't be watched, if there was one. This ends the watch."""
        calls = {hooks.module: hooks.kept_call for hooks in self._hooks if hooks.kept_call}
        if not calls:
            return None
        for hooks in self._hooks:
            hooks.retire()  # removing them would make torch.compile compile the model again
        self._hooks = []
        module = max(calls, key=_size)
        args, kwargs = calls[module]
        return lambda: module(*args, **kwargs)

    def enter(self, hooks: "FirstPassHooks", args: Any, kwargs: Any) -> None:
        """Start recording a call of the model or of one of its children. A call within that call changes nothing."""
        module = hooks.module
        if self._running:
            return
        if self._recording and module in self._recording.called:  # the next batch has begun
            self._finish(self._recording)
            return
        would_change = _would_change_attention(module)
        if would_change and not torch.is_grad_enabled():
            return  # wait for a training pass
        root_was_hidden = self._hooks[0].kept_call is not None
        if self._is_hidden or root_was_hidden or would_change or _has_compiled_part(module):
            self._is_hidden, self._recording = True, None
            if not root_was_hidden:
                hooks.kept_call = args, kwargs
            return
        if self._recording is None or module is self._root:
            self._recording = _Recording(self._tree)
        self._running = module, threading.get_ident()
        self._recording.begin_call(module, tensors_in((args, kwargs)))

    def leave(self, module: nn.Module, output: Any) -> None:
        """Stop recording the call that `enter` began, and finish if the pass is complete."""
        recording = self._recording
        if recording is None or self._running != (module, threading.get_ident()):
            return
        self._running = None
        recording.end_call(tensors_in(output))
        if output is None and sys.exc_info()[0]:  # the pass has failed, so wait for another
            self._recording = None
        elif recording.has_failed:
            self._is_hidden, self._recording = True, None
        elif module is self._root or recording.reached_all():
            self._finish(recording)

    def give_up(self, reason: str) -> None:
        self._remove_hooks()
        self._on_failure(reason)

    def _finish(self, recording: "_Recording") -> None:
        self._remove_hooks()
        self._on_flow(recording.recorder.flow())

    def _remove_hooks(self) -> None:
        for hooks in self._hooks:
            hooks.remove()
        self._hooks, self._recording = [], None


class FirstPassHooks:
    """One module's hooks, as a mark of its footprint. In a copied or unpickled model they only remove themselves."""

    def __init__(self, first_pass: FirstPass, module: nn.Module, root: "FirstPassHooks | None", is_main: bool):
        self.module = module
        self.kept_call: tuple[Any, Any] | None = None  # the arguments of a call that couldn't be watched
        self._first_pass: FirstPass | None = first_pass
        self._root = root  # the hooks of the whole model, if this is a child
        self._is_main = is_main  # the module has most of the model's parameters
        # torch.jit.script would refuse the hooks, but calls this first.
        vars(module)["__prepare_scriptable__"] = self.before_scripting
        self._handles = [
            module.register_forward_pre_hook(self.before, with_kwargs=True),
            module.register_forward_hook(self.after, prepend=True, always_call=True),
        ]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_first_pass": None, "kept_call": None, "_root": None, "_is_main": False}

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            # Keep only a call that can be the outermost. Inside checkpointing, the compiler allows no side effect.
            is_in_root = self._root is not None and self._root.kept_call is not None
            if self._is_main and not is_in_root and not is_exporting():
                self.kept_call = args, kwargs
        elif self._first_pass is None:
            self.remove()
        elif module is self.module:  # DataParallel's replicas share their hooks with it
            self._first_pass.enter(self, args, kwargs)

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and self._first_pass is not None:
            self._first_pass.leave(module, output)

    def before_scripting(self) -> nn.Module:
        if self._first_pass:
            self._first_pass.give_up(_SCRIPTED)
        self.remove()
        return getattr(self.module, "__prepare_scriptable__", lambda: self.module)()

    def retire(self) -> None:
        """Do nothing more, and go at the next call outside torch.compile."""
        self._first_pass = self.kept_call = None

    def remove(self) -> None:
        if footprint.mark_on(self.module, FirstPassHooks) is self:  # a later build may have taken over
            footprint.undo(self.module, FirstPassHooks)

    def undo(self, module: nn.Module) -> None:
        vars(module).pop("__prepare_scriptable__", None)
        for handle in self._handles:
            handle.remove()


class _Recording(TorchFunctionMode):
    """Shows torch's functions to a `Recorder`, from each `begin_call` to its `end_call`."""

    def __init__(self, tree: Tree):
        super().__init__()
        self._tree = tree
        self.recorder = Recorder(tree)
        self.called: set[nn.Module] = set()
        self.has_failed = False
        self._last_outputs: list[Tensor] = []

    def begin_call(self, module: nn.Module, inputs: list[Tensor]) -> None:
        self.called.add(module)
        # What the caller computed between two children went unseen. An input with a `grad_fn` is taken to come from
        # the previous child's outputs.
        unknown = [tensor for tensor in inputs if tensor.is_floating_point() and not self.recorder.knows(tensor)]
        computed = [tensor for tensor in unknown if tensor.grad_fn]
        self.recorder.has_gaps |= len(self.called) > 1 and bool(unknown)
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
        if not torch.compiler.is_compiling() and not self.has_failed:
            try:
                self._record(getattr(func, "__name__", ""), args, kwargs or {}, result)
            except Exception:  # the user's pass goes on, and the next one serves as an example
                self.has_failed = True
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


def _size(module: nn.Module) -> int:
    return len(list(module.parameters()))


def _has_compiled_part(model: nn.Module) -> bool:
    return any(map(is_compiled, model.modules()))


def _would_change_attention(model: nn.Module) -> bool:
    """torch's attention takes a fused kernel in eval mode without gradients, but not while it is being watched."""
    attentions = [module for module in model.modules() if isinstance(module, nn.MultiheadAttention)]
    for attention in attentions:
        has_gradients = torch.is_grad_enabled() and attention.out_proj.weight.requires_grad
        if attention.batch_first and not attention.training and not has_gradients:
            return True
    return False
