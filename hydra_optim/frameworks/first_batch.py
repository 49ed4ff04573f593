"""Planning a model with a batch of the framework's own data as the example."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from hydra_optim.api import Builder
from hydra_optim.config.reader import Options
from hydra_optim.errors import ConfigError
from hydra_optim.random_state import restoring_random_state


def plan_on_first_batch(
    options: Options, model: nn.Module, loader: Any, run_on: Callable[[Any], Any], batch_size: int | None
) -> Builder:
    """`run_on(batch)` runs the model. If that can't be done, names decide, and the first real pass checks them."""
    if _needs_data_flow(options) and _has_indices(loader):
        with restoring_random_state():
            batch = _first_batch(loader)
        try:
            return Builder(options, model, lambda: run_on(batch), batch_size)
        except ConfigError:
            pass  # the user gave no example, so its faults aren't theirs. One of the config is raised again below.
    return Builder(options, model, None, batch_size)


def _needs_data_flow(options: Options) -> bool:
    grouping = options.grouping
    return grouping.option not in ("none", "no_decay") or bool(grouping.rules) or options.optimizer.uses_muon


def _has_indices(loader: Any) -> bool:
    """Taking a batch from a stream might take it away from the training."""
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def _first_batch(loader: DataLoader[Any]) -> Any:
    """From a loader of our own, so that the sampler and the workers of `loader` stay as they are."""
    size = None if loader.batch_sampler is None else getattr(loader.batch_sampler, "batch_size", None) or 2
    sequential = DataLoader(
        loader.dataset,
        batch_size=size,
        collate_fn=loader.collate_fn,
        num_workers=min(1, loader.num_workers),  # a dataset may open files that only a worker should hold
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),
    )
    return next(iter(sequential))
