"""A model as a tree of named parts and tensors, without the names that wrappers add."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from hydra_optim.errors import ConfigError
from hydra_optim.wrappers import WRAPPER_NAMES

_CONVOLUTION = nn.modules.conv._ConvNd
_NORM = re.compile(r"(Norm(alization)?(?![a-z])|GRN)(?!.*(Linear|Conv|MLP|Mlp|Attention|Block))")


@dataclass(eq=False, slots=True)
class Part:
    """A module that has tensors, itself or further down. A shared module is a part in each place."""

    name: str
    path: str
    module: nn.Module
    parent: "Part | None"
    children: list["Part"] = field(default_factory=list)
    uses: list["Use"] = field(default_factory=list)  # of its own tensors
    span: range = range(0)  # of all uses under it, in `Tree.uses`
    is_layer: bool = False  # one operation, perhaps with adapters or parametrizations inside
    matrices: int = 0  # the layers under it that are linear maps, convolutions or embeddings
    norms: int = 0

    @property
    def kind(self) -> str:
        """The class's name. FSDP2 and parametrizations swap in a subclass with a prefixed one."""
        return type(self.module).__name__.removeprefix("FSDP").removeprefix("Parametrized")

    def walk(self) -> Iterator["Part"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def layers(self) -> Iterator["Part"]:
        if self.is_layer:
            yield self
        else:
            for child in self.children:
                yield from child.layers()

    def lineage(self) -> Iterator["Part"]:
        """This part, then those above it."""
        part: Part | None = self
        while part is not None:
            yield part
            part = part.parent

    def holds(self, other: "Part") -> bool:
        return self in other.lineage()

    def hook(self, name: str) -> Callable[..., Any] | None:
        """The module's own method `name`. Wrappers such as peft's forward other modules' methods."""
        own = hasattr(type(self.module), name) or name in vars(self.module)
        method = getattr(self.module, name) if own else None
        return method if callable(method) else None

    def __str__(self) -> str:
        return self.path or "the model"


@dataclass(eq=False, slots=True)
class Use:
    """One place where a tensor stands. A tied tensor has several."""

    name: str
    local: str  # the last piece of `name`
    owner: Part
    tensor: "NamedTensor"


@dataclass(eq=False, slots=True)
class NamedTensor:
    parameter: nn.Parameter
    uses: list[Use] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.uses[0].name


class Tree:
    """`uses` lists every place of every tensor, in the order of declaration; `tensors` lists each once."""

    def __init__(self, model: nn.Module):
        if not isinstance(model, nn.Module):
            raise ConfigError(f"A grouping needs the model, an nn.Module, but got a {type(model).__name__}.")
        self.uses: list[Use] = []
        self.parallel: list[tuple[Part, str]] = []  # what DDP or FSDP has taken over, and which of them
        self._tensors: dict[int, NamedTensor] = {}
        self.root = self._read(model, "", None, ())
        self.tensors = list(self._tensors.values())
        if not self.tensors:
            raise ConfigError(f"The model ({self.root.kind}) has no parameters.")

    def under(self, part: Part) -> list[Use]:
        return self.uses[part.span.start : part.span.stop]

    def _read(self, module: nn.Module, name: str, parent: Part | None, above: tuple[int, ...]) -> Part:
        module, parallel = _unwrap(module)
        prefix = f"{parent.path}." if parent and parent.path else ""
        part = Part(name, prefix + name, module, parent)
        if parallel:
            self.parallel.append((part, parallel))
        start, above = len(self.uses), (*above, id(module))
        for local, parameter in module._parameters.items():
            if parameter is not None:
                self._add(part, local, parameter)
        for local, inner in module._modules.items():
            if inner is not None and (inner._parameters or inner._modules) and id(inner) not in above:
                child = self._read(inner, local, part, above)
                if child.span:
                    part.children.append(child)
        part.span = range(start, len(self.uses))
        self._count(part)
        return part

    def _add(self, owner: Part, local: str, parameter: nn.Parameter) -> None:
        name = f"{owner.path}.{local}" if owner.path else local
        if isinstance(parameter, nn.parameter.UninitializedParameter):
            raise ConfigError(f"{name} belongs to a lazy module and has no shape yet. Run one forward pass.")
        tensor = self._tensors.setdefault(id(parameter), NamedTensor(parameter))
        use = Use(name, local, owner, tensor)
        for uses in (tensor.uses, owner.uses, self.uses):
            uses.append(use)

    def _count(self, part: Part) -> None:
        part.is_layer = not part.children or _is_adapted(part)
        if not part.is_layer:
            part.matrices = sum(child.matrices for child in part.children)
            part.norms = sum(child.norms for child in part.children)
        if any(use.tensor.parameter.ndim > 1 and "weight" in use.local for use in part.uses):
            part.matrices += not is_norm(part)
        elif part.is_layer and part.children:
            part.matrices = 1
        part.norms += is_norm(part)


def _is_adapted(part: Part) -> bool:
    """Whether `part` is a single layer that LoRA or a parametrization has given children."""
    if isinstance(part.module, nn.Linear | nn.Embedding | _CONVOLUTION):
        return True
    return any(child.name in ("base_layer", "original_module") and child.is_layer for child in part.children)


def _unwrap(module: nn.Module) -> tuple[nn.Module, str]:
    parallel = ""
    while True:
        classes = class_names(module)
        if "FullyShardedDataParallel" in classes:
            raise ConfigError(
                "FSDP1 shows its tensors flattened, so matrices can't be told from biases. "
                "Shard the model with torch.distributed.fsdp.fully_shard (FSDP2)."
            )
        if "FSDPModule" in classes:
            parallel = "FSDP"
        if "DistributedDataParallel" in classes:
            parallel = "DDP"
        names = ("module",) if classes & {"DistributedDataParallel", "DataParallel"} else WRAPPER_NAMES
        inner = next((module._modules[name] for name in names if name in module._modules), None)
        if inner is None:
            return module, parallel
        module = inner


def class_names(module: nn.Module) -> frozenset[str]:
    """The names of its class and of all that it derives from."""
    return _names(type(module).__mro__)


@functools.lru_cache(maxsize=1024)
def _names(classes: tuple[type, ...]) -> frozenset[str]:
    return frozenset(cls.__name__ for cls in classes)


@functools.lru_cache(maxsize=1024)
def _names_a_norm(names: frozenset[str]) -> bool:
    return names.isdisjoint({"Linear", "Embedding", "_ConvNd"}) and any(map(_NORM.search, names))


def is_norm(part: Part) -> bool:
    """Known by class name, since most libraries' norms don't derive from torch's."""
    return not part.children and _names_a_norm(class_names(part.module))


def is_batch_norm(part: Part) -> bool:
    return is_norm(part) and any("BatchNorm" in name or "InstanceNorm" in name for name in class_names(part.module))


def is_embedding(part: Part) -> bool:
    return any(isinstance(inner.module, nn.Embedding | nn.EmbeddingBag) for inner in part.walk())


def convolutions(part: Part) -> list[Any]:
    return [inner.module for inner in part.walk() if isinstance(inner.module, _CONVOLUTION)]
