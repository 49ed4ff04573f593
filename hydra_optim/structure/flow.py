"""The data flow of one forward pass: which parameters the data meets, and in what order."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hydra_optim.structure.tree import NamedParameter, Tree

_LINEAR_MAP = re.compile(r"embedding|mm\b|matmul|linear|conv|einsum|lstm|gru|rnn")
_SCALARS = {int, float, bool, type(None)}  # most arguments, and slow to tell from a tensor by `isinstance`


@dataclass(frozen=True, slots=True)
class FlowStep:
    """An operation in which the data meets parameters, or in which two streams of data join."""

    inputs: tuple[int, ...]  # earlier steps
    parameters: tuple[NamedParameter, ...] = ()
    is_linear_map: bool = False  # a matrix product, a convolution or a lookup, and not an added token or a norm
    stops_gradient: bool = False  # the data is detached here, or becomes indices


class Flow:
    """`steps` are in the order in which they ran. Step 0 is the model's input."""

    def __init__(self, tree: Tree, steps: list[FlowStep], has_gaps: bool):
        self.tree, self.steps = tree, steps
        self.has_gaps = has_gaps  # some data came from code that wasn't watched, and may not be the model's input
        self.uses: dict[NamedParameter, list[int]] = {}  # the steps of each parameter that the pass reached
        for at, step in enumerate(steps):
            for parameter in step.parameters:
                self.uses.setdefault(parameter, []).append(at)

    def is_placed(self, parameter: NamedParameter) -> bool:
        """Whether the pass met it, at steps that are its first module's. Those of a tied one may be another's."""
        return parameter in self.uses and 1 in (len(parameter.locations), len(self.uses[parameter]))

    def steps_of(self, parameters: Iterable[NamedParameter]) -> list[int]:
        return [at for parameter in filter(self.is_placed, parameters) for at in self.uses[parameter]]

    def upstream(self, marks: Sequence[int], *, with_gradient: bool = False) -> list[int]:
        """For each step, the union of the `marks` of all steps that feed it. `marks` has a bit mask for each step.

        `with_gradient` leaves out the paths on which no gradient comes back.
        """
        found = [0] * len(self.steps)
        for at, step in enumerate(self.steps):
            if with_gradient and step.stops_gradient:
                continue
            for earlier in step.inputs:
                found[at] |= found[earlier] | marks[earlier]
        return found

    def downstream(self, marks: Sequence[int], *, with_gradient: bool = False) -> list[int]:
        """For each step, the union of the `marks` of all steps that it feeds."""
        found = [0] * len(self.steps)
        for at in reversed(range(len(self.steps))):
            if with_gradient and self.steps[at].stops_gradient:
                continue
            for earlier in self.steps[at].inputs:
                found[earlier] |= found[at] | marks[at]
        return found


def lowest_bit(mask: int) -> int:
    """The index of the lowest bit that is set, or -1 if none is."""
    return (mask & -mask).bit_length() - 1


@dataclass(frozen=True, slots=True)
class _Origin:
    """What a tensor was computed from: a step of the data, or else parameters alone, or neither (a constant)."""

    step: int | None = None
    parameters: tuple[NamedParameter, ...] = ()


_INPUT, _CONSTANT = _Origin(step=0), _Origin()


class Recorder:
    """Builds a `Flow` from the operations of a pass. It keeps no tensor alive.

    A parameter counts as used where it meets the data, however it was cast, normalised or indexed on the way.
    """

    def __init__(self, tree: Tree):
        self._tree = tree
        self.has_gaps = False
        self._steps = [FlowStep(())]
        self._origins = WeakIdKeyDictionary()  # by tensor
        self._written = WeakIdKeyDictionary()  # by storage, so that a write through a view reaches its base
        self._note_parameters()
        for module in tree.root.module.modules():
            for value in (*module.buffers(recurse=False), *vars(module).values()):
                if isinstance(value, Tensor):
                    self._origins.setdefault(value, _CONSTANT)

    def flow(self) -> Flow:
        return Flow(self._tree, self._steps, self.has_gaps)

    def knows(self, tensor: Tensor) -> bool:
        return tensor in self._origins

    def mark_as_input(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if self._origins.get(tensor) is _CONSTANT:
                self._origins[tensor] = _INPUT

    def record(self, operation: str, inputs: list[Tensor], outputs: list[Tensor], written: list[Tensor]) -> None:
        """Note one operation, by its name. `written` are the tensors that it changed in place."""
        if operation.startswith("new_"):  # such as `weight.new_zeros(...)`, which takes only the dtype
            inputs = []
        origin = self._join(operation, [origin for tensor in inputs for origin in self._origins_of(tensor)])
        is_discrete = not any(tensor.is_floating_point() or tensor.is_complex() for tensor in outputs)
        if origin.step and outputs and (is_discrete or operation.startswith("detach")):
            self._steps.append(FlowStep((origin.step,), stops_gradient=True))
            origin = _Origin(step=len(self._steps) - 1)
        for tensor in outputs:
            if not isinstance(tensor, nn.Parameter):
                self._origins[tensor] = origin
        for tensor in written:
            if origin is not _CONSTANT and not isinstance(tensor, nn.Parameter):
                self._written[_storage(tensor)] = origin

    def _origins_of(self, tensor: Tensor) -> list[_Origin]:
        if isinstance(tensor, nn.Parameter):
            if tensor not in self._origins:  # FSDP2 swaps in a gathered parameter for each forward pass
                self._note_parameters()
            return [self._origins.setdefault(tensor, _CONSTANT)]
        written = self._written.get(_storage(tensor), _CONSTANT) if self._written else _CONSTANT
        return [self._origins.get(tensor, _INPUT), written]

    def _note_parameters(self) -> None:
        for location in self._tree.locations:
            value: Any = location.owner.module
            for name in location.owner.relative(location.name).split("."):
                value = getattr(value, name, None)  # it may have been removed since the tree was read
            if isinstance(value, Tensor):
                self._origins[value] = _Origin(parameters=(location.parameter,))

    def _join(self, operation: str, origins: list[_Origin]) -> _Origin:
        """The origin of an operation's result. It is a new step if the data meets parameters or other data."""
        origins = [origin for origin in origins if origin is not _CONSTANT]
        if len(origins) <= 1:
            return origins[0] if origins else _CONSTANT
        steps = tuple(dict.fromkeys(origin.step for origin in origins if origin.step is not None))
        parameters = tuple(dict.fromkeys(parameter for origin in origins for parameter in origin.parameters))
        if not steps:
            return _Origin(parameters=parameters)
        if len(steps) == 1 and not parameters:
            return _Origin(step=steps[0])
        self._steps.append(FlowStep(steps, parameters, bool(_LINEAR_MAP.search(operation))))
        return _Origin(step=len(self._steps) - 1)


def _storage(tensor: Tensor) -> Any:
    """The memory that `tensor` shares with its views. Sparse tensors and subclasses stand for themselves."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
    try:
        return tensor.untyped_storage() if is_plain else tensor
    except NotImplementedError:  # under vmap
        return tensor


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in nested lists, tuples and dicts."""
    if isinstance(value, dict):
        value = list(value.values())
    elif not isinstance(value, (list, tuple)):
        return [value] if isinstance(value, Tensor) else []
    return [tensor for item in value if type(item) not in _SCALARS for tensor in tensors_in(item)]
