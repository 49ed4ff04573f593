"""Finding each of an optimizer's tensors in a checkpoint: by name, or by position where there are no names."""

from typing import Any, NamedTuple

from torch import Tensor

from hydra_optim.errors import ConfigError, some
from hydra_optim.wrappers import without_wrappers

Group = dict[str, Any]

_UNNAMED = "unnamed."


class Saved(NamedTuple):
    """One tensor of a checkpoint."""

    state: dict[str, Any]
    group: int
    label: str


def stand_in_names(groups: list[Group], count: int) -> list[str]:
    """Names for tensors that come without: they are told apart by the order in which they came."""
    start = sum(name.startswith(_UNNAMED) for group in groups for name in group["param_names"])
    return [f"{_UNNAMED}{at}" for at in range(start, start + count)]


def labels_of(group: Group) -> list[str]:
    """Names where a saved group has them, or else positions."""
    params = group["params"]
    if params and isinstance(params[0], str):  # `torch.distributed.checkpoint` puts names here
        return list(params)
    return [str(label) for label in group.get("param_names") or params]


def match(
    groups: list[Group], old_groups: list[Group], state: dict[Any, Any], shapes: dict[str, list[int]]
) -> tuple[dict[Tensor, Saved], list[str]]:
    """The tensors that are on both sides; and, in words, those that aren't."""
    params = [param for group in groups for param in group["params"]]
    old = [
        Saved(state.get(index, {}), at, label)
        for at, group in enumerate(old_groups)
        for index, label in zip(group["params"], labels_of(group), strict=True)
    ]

    named = all("param_names" in group for group in groups)
    names = [without_wrappers(name) for group in groups for name in group["param_names"]] if named else []
    if named and all("param_names" in g or all(isinstance(i, str) for i in g["params"]) for g in old_groups):
        old_names = [without_wrappers(saved.label) for saved in old]
        if set(names).isdisjoint(old_names):  # torch's own `named_parameters` under DDP
            names, old_names = ([name.removeprefix("module.") for name in side] for side in (names, old_names))
        if set(names).isdisjoint(old_names):
            raise ConfigError(
                f"The checkpoint has state for {some(old_names, 2)}, and the optimizer has {some(names, 2)}. "
                "No name is in both: it seems to be another model's."
            )
    else:
        sizes, old_sizes = ([len(group["params"]) for group in side] for side in (groups, old_groups))
        if sizes != old_sizes:
            raise ConfigError(
                f"Without tensor names on both sides the groups must line up, but the checkpoint's have "
                f"{old_sizes} tensors and the optimizer's {sizes}. Load it with the grouping that it was made with."
            )
        old_names = names = names or [f"tensor {at}" for at in range(len(params))]

    by_name = dict(zip(old_names, old, strict=True))
    pairs = {}
    for name, param in zip(names, params, strict=True):
        if name in by_name:
            saved = pairs[param] = by_name[name]
            _check_shape(name, param, shapes.get(saved.label), saved.state)
    new, gone = [name for name in names if name not in by_name], sorted(by_name.keys() - set(names))
    return pairs, [
        f"{some(listed)} {what}" for listed, what in ((new, "start afresh"), (gone, "no longer train")) if listed
    ]


def _check_shape(name: str, param: Tensor, shape: list[int] | None, state: dict[str, Any]) -> None:
    if shape is None:  # go by the state, whose dimensions may be factored down to 1
        seen = [list(value.shape) for value in state.values() if isinstance(value, Tensor) and value.ndim]
        fits = (len(s) == param.ndim and all(a in (1, b) for a, b in zip(s, param.shape, strict=True)) for s in seen)
        shape = seen[0] if seen and not any(fits) else None
    if shape is not None and shape != list(param.shape):
        raise ConfigError(
            f"{name} has the shape {tuple(param.shape)}, but had {tuple(shape)} in the checkpoint. Use the "
            "model that was saved, or load the weights alone and start the optimizer afresh."
        )
