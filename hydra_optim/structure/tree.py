"""A model as a tree of named parts and parameters, without the names that wrappers add."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from hydra_optim.errors import ConfigError, some
from hydra_optim.modules import refuse_lazy, wrappers_of
from hydra_optim.torch_private import ConvBase, child_modules, own_parameters

# A class with Norm in its name, unless a later word makes it something else, such as `LayerNormLinear`.
_NORM_CLASS = re.compile(
    r"(Norm(alization)?(?![a-z])|GRN)(?!.*(Linear|Conv|MLP|Mlp|Attention|Block|Classifier|Softmax))"
)
_PEFT_ORIGINALS = ("base_layer", "original_module")  # where peft keeps the layer that it wraps


@dataclass(eq=False, slots=True, repr=False)
class Part:
    """A module that has parameters, itself or further down. A shared module is a part in each place."""

    name: str
    path: str
    module: nn.Module
    parent: "Part | None"
    kind: str  # its class's name
    children: list["Part"] = field(default_factory=list)
    lineage: tuple["Part", ...] = ()  # this part, then those above it
    parts: list["Part"] = field(default_factory=list)  # this part, then all under it
    layers: list["Part"] = field(default_factory=list)  # the outermost layers among those
    own: list["Location"] = field(default_factory=list)  # the parameters that it holds directly
    span: range = range(0)  # the indices in `Tree.locations` of all parameters under it
    is_layer: bool = False  # one operation, perhaps with adapters inside
    is_norm: bool = False  # by its class's name, since most libraries' norms don't derive from torch's
    matrices: int = 0  # how many layers under it are linear maps, convolutions or embeddings
    norms: int = 0  # how many are normalisation layers

    def holds(self, other: "Part") -> bool:
        """Whether `other` is this part, or lies under it."""
        return self in other.lineage

    def relative(self, name: str) -> str:
        """The full `name` of something under this part, without the part's own path."""
        return name[len(self.path) :].lstrip(".")

    def method(self, name: str) -> Callable[..., Any] | None:
        """The module's own method `name`, if any. One that a wrapper such as peft's only forwards doesn't count."""
        is_own = hasattr(type(self.module), name) or name in vars(self.module)
        method = getattr(self.module, name) if is_own else None
        return method if callable(method) else None

    def __str__(self) -> str:
        return self.path or "the model"


@dataclass(eq=False, slots=True)
class Location:
    """One place where a parameter is registered. A tied parameter has several."""

    name: str
    attribute: str  # what its owner's code calls it. Pruning and parametrizations register it under another name
    owner: Part
    parameter: "NamedParameter"

    @property
    def plain_name(self) -> str:
        """Its name if it were neither pruned nor parametrized."""
        return _join(self.owner.path, self.attribute)


@dataclass(eq=False, slots=True)
class NamedParameter:
    """A parameter, with every place where it is registered. The first place gives its name."""

    value: nn.Parameter
    locations: list[Location] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.locations[0].name


class Tree:
    """`locations` has every place of every parameter, in the order of declaration; `parameters` has each once."""

    def __init__(self, model: nn.Module):
        if not isinstance(model, nn.Module):
            raise ConfigError(f"A grouping needs the model, an nn.Module, but got a {type(model).__name__}.")
        self.locations: list[Location] = []
        self.parallel: list[tuple[Part, str]] = []  # each part that DDP or FSDP manages, with "DDP" or "FSDP"
        self._parameters: dict[int, NamedParameter] = {}
        self.root = self._read(model, "", None, ())
        self.parameters = list(self._parameters.values())
        if not self.parameters:
            raise ConfigError(f"The model ({self.root.kind}) has no parameters.")

    def under(self, part: Part) -> list[Location]:
        return self.locations[part.span.start : part.span.stop]

    def parameters_of(self, part: Part) -> list[NamedParameter]:
        return [location.parameter for location in self.under(part)]

    def follow(self, model: nn.Module) -> None:
        """Point at the parameters that `model` has now. FSDP2 replaces each with its shard, under the same name."""
        if {id(parameter.value) for parameter in self.parameters} == set(map(id, model.parameters())):
            return
        current = {parameter.name: parameter.value for parameter in Tree(model).parameters}
        if changed := current.keys() ^ {parameter.name for parameter in self.parameters}:
            raise ConfigError(f"The model gained or lost {some(sorted(changed))} after it was frozen. Freeze it last.")
        for parameter in self.parameters:
            parameter.value = current[parameter.name]

    def _read(self, module: nn.Module, name: str, parent: Part | None, ancestors: tuple[int, ...]) -> Part:
        module, parallel = _unwrap(module)
        kind = type(module).__name__.removeprefix("FSDP").removeprefix("Parametrized")  # both swap in a subclass
        part = Part(name, _join(parent.path, name) if parent else name, module, parent, kind)
        part.lineage, part.parts = (part, *parent.lineage) if parent else (part,), [part]
        if parallel:
            self.parallel.append((part, parallel))
        start, ancestors = len(self.locations), (*ancestors, id(module))
        for local_name, value in own_parameters(module).items():
            if value is not None:
                self._add(part, local_name, _name_before_pruning(module, local_name), value)
        for child_name, inner in child_modules(module).items():
            if inner is None or id(inner) in ancestors:
                continue
            if child_name == "parametrizations" and isinstance(inner, nn.ModuleDict):
                for local_name, value in inner.named_parameters(child_name, remove_duplicate=False):
                    self._add(part, local_name, local_name.split(".")[1], value)
            elif own_parameters(inner) or child_modules(inner):
                child = self._read(inner, child_name, part, ancestors)
                if child.span:
                    part.children.append(child)
                    part.parts += child.parts
        part.span = range(start, len(self.locations))
        _count_layers(part)
        return part

    def _add(self, owner: Part, local_name: str, attribute: str, value: nn.Parameter) -> None:
        name = _join(owner.path, local_name)
        refuse_lazy(name, value)
        parameter = self._parameters.setdefault(id(value), NamedParameter(value))
        location = Location(name, attribute, owner, parameter)
        for locations in (parameter.locations, owner.own, self.locations):
            locations.append(location)


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _name_before_pruning(module: nn.Module, name: str) -> str:
    """torch's pruning registers `weight` as `weight_orig`, beside a buffer `weight_mask`."""
    plain = name.removesuffix("_orig")
    return plain if plain != name and hasattr(module, f"{plain}_mask") else name


def _count_layers(part: Part) -> None:
    """Say what `part` is, and count what it holds. Its children have been counted already."""
    part.is_layer = not part.children or _has_adapters(part)
    part.is_norm = not part.children and _is_norm_class(class_names(part.module))
    if part.is_layer:
        part.layers = [part]
    else:
        part.layers = [layer for child in part.children for layer in child.layers]
        part.matrices = sum(child.matrices for child in part.children)
        part.norms = sum(child.norms for child in part.children)
    if part.is_norm:
        part.norms = 1
    elif any(location.parameter.value.ndim > 1 and "weight" in location.attribute for location in part.own):
        part.matrices += 1
    elif part.is_layer and part.children:  # an adapter's wrapper, whose matrix is in a child
        part.matrices = 1


def _has_adapters(part: Part) -> bool:
    """Whether `part`, which has children, is a single layer that LoRA or the like has given them."""
    if isinstance(part.module, nn.Linear | nn.Embedding | ConvBase):
        return True
    return any(child.name in _PEFT_ORIGINALS and child.is_layer for child in part.children)


def _unwrap(module: nn.Module) -> tuple[nn.Module, str]:
    """The module inside all wrappers, and `DDP` or `FSDP` if one of those has taken it over."""
    parallel = ""
    for inner in wrappers_of(module):
        classes = class_names(inner)
        if "FullyShardedDataParallel" in classes:
            raise ConfigError(
                "FSDP1 shows its parameters flattened, so matrices can't be told from biases. "
                "Shard the model with torch.distributed.fsdp.fully_shard (FSDP2)."
            )
        if "FSDPModule" in classes:
            parallel = "FSDP"
        if "DistributedDataParallel" in classes:
            parallel = "DDP"
    return inner, parallel


def class_names(module: nn.Module) -> frozenset[str]:
    """The names of the module's class and of all its base classes."""
    return _names_of_classes(type(module).__mro__)


@functools.lru_cache(maxsize=1024)
def _names_of_classes(classes: tuple[type, ...]) -> frozenset[str]:
    return frozenset(cls.__name__ for cls in classes)


@functools.lru_cache(maxsize=1024)
def _is_norm_class(names: frozenset[str]) -> bool:
    return names.isdisjoint({"Linear", "Embedding", ConvBase.__name__}) and any(map(_NORM_CLASS.search, names))


def is_embedding_layer(part: Part) -> bool:
    return part.is_layer and any(isinstance(inner.module, nn.Embedding | nn.EmbeddingBag) for inner in part.parts)


def is_container(part: Part) -> bool:
    """Whether `part` is a Sequential or a ModuleList, or numbers its children as they do."""
    if isinstance(part.module, nn.Sequential | nn.ModuleList):
        return True
    return bool(part.children) and all(child.name.isdecimal() for child in part.children)


def has_twin(part: Part) -> bool:
    """Whether `part` has a sibling of the same class."""
    siblings = part.parent.children if part.parent else []
    return any(other is not part and other.kind == part.kind for other in siblings)


def is_numbered(part: Part) -> bool:
    """Whether `part` is a member of a list, or lies in one."""
    return any(above.name.isdecimal() for above in part.lineage)


def convolutions(part: Part) -> list[Any]:
    return [inner.module for inner in part.parts if isinstance(inner.module, ConvBase)]


def classifier_names(part: Part) -> list[str]:
    """The paths of a timm model's classifiers, relative to the model."""
    names: Any = vars(part.module).get("pretrained_cfg", {}).get("classifier")
    if names:
        return [names] if isinstance(names, str) else list(names)
    get_classifier = part.method("get_classifier")
    try:
        modules = get_classifier() if get_classifier else ()
    except AttributeError:  # a subclass has deleted it
        return []
    modules = modules if isinstance(modules, tuple) else (modules,)
    return [part.relative(inner.path) for inner in part.parts if inner.module in modules]
