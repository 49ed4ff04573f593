"""The short run of a range test, which leaves no trace."""

import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset, Sampler
from tqdm.auto import tqdm

from hydra_optim.distributed import is_sharded
from hydra_optim.errors import ConfigError
from hydra_optim.modules import GENERATORS, package_of, reachable, restoring, restoring_model
from hydra_optim.random_state import restoring_random_state
from hydra_optim.schedules.marks import without_earlier_stages
from hydra_optim.tuning.loss_curve import has_diverged


@contextmanager
def leaving_no_trace(model: nn.Module, batches: Iterable[Any]) -> Iterator[None]:
    """Train `model` on `batches` in the block, from no gradients. Afterwards both are as if it hadn't run."""
    with ExitStack() as stack:
        stack.enter_context(restoring_random_state())
        stack.enter_context(without_earlier_stages(model, keep_changes=False))  # their hooks put themselves back
        stack.enter_context(restoring_model(model, copy_weights=True))
        if not isinstance(batches, Iterator | list | tuple):  # an iterator can't be rewound
            stack.enter_context(_restoring_loader(batches))
        for parameter in model.parameters():
            parameter.grad = None
        yield


@contextmanager
def _restoring_loader(loader: Iterable[Any]) -> Iterator[None]:
    """Put back every generator in the loader, and the state of what sets its order, such as a count of epochs."""
    everything = reachable(loader, _may_hold_generators)
    generators = [value for value in everything if isinstance(value, GENERATORS)]
    loaders = [value for value in everything if isinstance(value, DataLoader)]
    samplers = [sampler for inner in loaders for sampler in (inner.sampler, inner.batch_sampler)]
    known = set(map(id, [loader, *samplers]))

    def sets_order(value: Any) -> bool:
        # A dataset's other attributes are left alone: they may mirror an open file.
        return id(value) in known or isinstance(value, DataLoader | Sampler | IterableDataset)

    def could_be_indices(array: Any) -> bool:
        return bool(array.ndim <= 1)

    with restoring([*generators, *reachable(loader, sets_order)], could_be_indices):
        for inner in loaders:
            vars(inner)["persistent_workers"] = False  # the generators of lasting workers couldn't be put back
        yield


def _may_hold_generators(value: Any) -> bool:
    """Whether `value` is a user's or a library's object, and none of Python's own, such as a logger."""
    if isinstance(value, SimpleNamespace):
        return True
    file = value.__module__ if isinstance(value, type | FunctionType) else type(value).__module__
    return package_of(file) not in sys.stdlib_module_names


def cycle_batches(batches: Iterable[Any]) -> Iterator[Any]:
    """Iterate `batches` without end. Unlike `itertools.cycle` this keeps none, so a DataLoader shuffles anew."""
    given = 0
    while True:
        given_before = given
        for batch in batches:
            given += 1
            yield batch
        if given == 0:
            raise ConfigError("batches is empty, or is an iterator that was used up. Pass a list or a DataLoader.")
        if given == given_before:
            raise ConfigError(
                f"batches ran out after {given} batches, and can't start again. Pass a list or a DataLoader, or an "
                "iterator with steps x accumulate batches."
            )


@dataclass
class Trial:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss_fn: Callable[[Any], Tensor]
    batches: Iterator[Any]
    accumulate: int
    scaler: torch.amp.GradScaler | None

    def __post_init__(self) -> None:
        is_ddp = any(isinstance(module, DistributedDataParallel) for module in self.model.modules())
        self.is_distributed = is_ddp or any(map(is_sharded, self.model.parameters()))

    def run(self, lrs: list[float], configured_lr: float, progress: bool) -> tuple[list[float], bool]:
        """Make one update at each learning rate. Returns the finite losses, and whether they diverged."""
        ratios = [float(group["lr"]) / configured_lr for group in self.optimizer.param_groups]
        if hasattr(self.optimizer, "train"):  # schedule-free optimizers have modes
            self.optimizer.train()
        is_first_rank = not self.is_distributed or torch.distributed.get_rank() == 0
        losses: list[float] = []
        with tqdm(lrs, desc="Range test", unit="update", disable=not (progress and is_first_rank)) as bar:
            for lr in bar:
                self._set_learning_rates([lr * ratio for ratio in ratios])
                loss = self._update()
                if not losses:
                    self._check_first_update(loss)
                if not math.isfinite(loss):
                    return losses, True
                losses.append(loss)
                bar.set_postfix_str(f"lr {lr:.2g}, loss {loss:.4g}", refresh=False)
                if has_diverged(losses):
                    return losses, True
        return losses, False

    def _set_learning_rates(self, lrs: list[float]) -> None:
        for group, lr in zip(self.optimizer.param_groups, lrs, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(lr)
            else:
                group["lr"] = lr

    def _update(self) -> float:
        """Gives the loss from before the update. All ranks get the same one, so they stop together."""
        batches = list(itertools.islice(self.batches, self.accumulate))
        losses: list[Tensor] = []

        def closure() -> Tensor:  # SAM and L-BFGS call it more than once
            self.optimizer.zero_grad()
            losses.append(torch.stack([self._backward(batch) for batch in batches]).mean())
            return losses[-1]

        if self.scaler is None:
            self.optimizer.step(closure)  # type: ignore[arg-type]
        else:
            closure()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        loss = losses[0]
        if self.is_distributed:
            torch.distributed.all_reduce(loss)
            loss /= torch.distributed.get_world_size()
        return loss.item()

    def _backward(self, batch: Any) -> Tensor:
        loss = self.loss_fn(batch)
        _check_loss(loss)
        share = loss / self.accumulate
        try:
            (share if self.scaler is None else self.scaler.scale(share)).backward()
        except RuntimeError as error:
            if "a second time" in str(error):
                raise ConfigError("loss_fn must only give the loss: find_lr calls backward() itself.") from error
            raise
        return loss.detach().float().reshape(())

    def _check_first_update(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise ConfigError(f"The loss is {loss} before any update, so no learning rate is at fault. Check loss_fn.")
        if all(parameter.grad is None for group in self.optimizer.param_groups for parameter in group["params"]):
            raise ConfigError("The loss depends on no parameter that trains. loss_fn must run the model that you pass.")


def _check_loss(loss: Any) -> None:
    if not isinstance(loss, Tensor):
        raise ConfigError(
            f"loss_fn gave a {type(loss).__name__}, but must give the loss as a tensor: without .item(), and with "
            ".loss for a model's output."
        )
    if loss.numel() != 1:
        raise ConfigError(f"loss_fn gave a tensor of shape {tuple(loss.shape)}, not a scalar. Take its mean().")
    if not loss.requires_grad:
        raise ConfigError("loss_fn gave a loss without gradients. Don't detach it, or run it under torch.no_grad().")
