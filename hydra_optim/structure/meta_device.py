"""Running operations for a model on the meta device, where tensors have shapes but no values."""

from typing import Any

import torch
from torch import Tensor

from hydra_optim.structure.flow import tensors_in
from hydra_optim.torch_private import returns_new_tensor, tree_map_only

_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class MetaRunner:
    """Lets real tensors, such as the example, mix with meta ones, and works out each result's shape only once."""

    def __init__(self) -> None:
        self.needed_values = False  # an operation needed real values, so a failure isn't the example's fault
        self._results: dict[Any, Tensor] = {}

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        on_meta = [tensor.is_meta for tensor in tensors_in((args, kwargs))]
        if not any(on_meta):
            return func(*args, **kwargs)
        if not all(on_meta):
            args, kwargs = tree_map_only(Tensor, _to_meta, (args, kwargs))
        if "device" in kwargs:  # such as `.to(input_ids.device)`
            kwargs = {**kwargs, "device": torch.device("meta")}
        if torch.Tag.data_dependent_output in func.tags and args[0].dtype is torch.bool:
            self.needed_values = True
            return False  # for `if mask.all():` and the like. Either branch is a path that the data can take
        try:
            return self._run_cached(func, args, kwargs) if returns_new_tensor(func) else func(*args, **kwargs)
        except Exception as error:
            self.needed_values |= isinstance(error, NotImplementedError) or not _NEEDS_VALUES.isdisjoint(func.tags)
            raise

    def _run_cached(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Reuse the shape of an equal call: torch infers most shapes slowly, in Python, and blocks repeat them."""
        key = func, _signature(args), _signature(list(kwargs.items()))
        if key not in self._results:
            result = func(*args, **kwargs)
            if type(result) is not Tensor or not result.is_meta or result.layout is not torch.strided:
                return result
            self._results[key] = result
        known = self._results[key]
        return torch.empty_strided(known.shape, known.stride(), dtype=known.dtype, device="meta")


def _to_meta(tensor: Tensor) -> Tensor:
    return tensor.to("meta")


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value
