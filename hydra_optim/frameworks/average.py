"""The weight average under `run.fit`.

A checkpoint's model is the average, so whoever loads it gets the weights that were validated. The weights that were
being trained are stored beside it, for resuming.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hydra_optim.distributed import local, sharded_like, whole
from hydra_optim.modules import reshard, unwrapped, without_wrappers
from hydra_optim.torch_private import RunningNormBase

TRAINED_WEIGHTS = "trained_weights"  # their name in a checkpoint


@torch.no_grad()
def put_back_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Give a model that was loaded with the average its `TRAINED_WEIGHTS` again."""
    model = unwrapped(model)
    reshard(model)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if (saved := weights.get(without_wrappers(name))) is not None:
            tensor.copy_(sharded_like(tensor, saved))


class AveragedModel:
    def __init__(self, model: nn.Module, optimizers: Iterable[Any]):
        self._model = unwrapped(model)
        self._optimizers = [optimizer for optimizer in optimizers if getattr(optimizer, "keeps_average", False)]

    def __bool__(self) -> bool:
        return bool(self._optimizers)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        with ExitStack() as stack:
            for optimizer in self._optimizers:
                stack.enter_context(optimizer.averaged())
            yield

    def copy_weights(self, *, keep: bool) -> dict[str, Tensor]:
        """All that the average replaces, as whole tensors on the CPU. Every rank calls this; the writer must `keep`."""
        copies = {}
        for name, tensor in self._tensors().items():
            gathered = whole(tensor.detach())
            if keep:
                copies[name] = gathered.to("cpu", copy=True)
        return copies

    @torch.no_grad()
    def keep_average(self) -> None:
        """Training is over, so the average becomes the model."""
        with self.averaged():
            average = {name: local(tensor.detach()).to("cpu", copy=True) for name, tensor in self._tensors().items()}
        for name, tensor in self._tensors().items():
            local(tensor).copy_(average[name])

    def _tensors(self) -> dict[str, Tensor]:
        reshard(self._model)
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        trained = {parameter for group in groups for parameter in group["params"]}
        named: list[tuple[str, Tensor]] = [item for item in self._model.named_parameters() if item[1] in trained]
        for path, module in self._model.named_modules():
            if isinstance(module, RunningNormBase) and groups:
                named += module.named_buffers(path, recurse=False)
        return {without_wrappers(name): tensor for name, tensor in named}
