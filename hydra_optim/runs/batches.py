"""`run.batches`: one epoch of a loader, which can be saved between two updates and resumed at the next batch."""

import copy
import logging
import multiprocessing.util
import os
import signal
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from tqdm import tqdm

from hydra_optim.errors import ConfigError
from hydra_optim.random_state import RandomState
from hydra_optim.runs.kept import check_loadable
from hydra_optim.runs.session import Session

log = logging.getLogger(__name__)

_END = object()
_LOADER_ARGUMENTS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "generator"),
    *("prefetch_factor", "persistent_workers", "in_order"),
)


class BatchPosition:
    """The checkpoint's entry for `run.batches`: where the latest epoch's loader stands."""

    def __init__(self) -> None:
        self.latest: Batches | None = None
        self.restored: dict[str, Any] = {}
        self.started_loaders: weakref.WeakSet[Any] = weakref.WeakSet()

    def state_dict(self) -> dict[str, Any]:
        return self.restored if self.latest is None else self.latest.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.restored = state


class Batches:
    """The batches that are left of an epoch. `start` is the number of the first one, and `len` counts them."""

    def __init__(self, session: Session, position: BatchPosition, loader: Iterable[Any], seconds: float):
        self._session, self._position, self._loader, self._seconds = session, position, loader, seconds
        self.epoch = session.progress.done
        self._length = _length_of(loader)
        self._generators = [found for found in _attributes(loader, "generator") if isinstance(found, torch.Generator)]
        self._draws_at_start: dict[str, Any] = {}
        self._state_to_save: dict[str, Any] | None = None
        self._saved = position.restored if position.latest is None else {}
        self._resumes = self._saved.get("epoch") == self.epoch
        self.start = self._done = self._batches_to_skip() if self._resumes else 0

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("The loader has no length.")
        return self._length - self.start

    def _layout(self) -> dict[str, Any]:
        """What decides which samples a batch's number stands for."""
        workers = None if _has_indices(self._loader) else getattr(self._loader, "num_workers", None)
        return {"batches": self._length, "ranks": self._session.ranks.size, "workers": workers}

    def _batches_to_skip(self) -> int:
        done, before, now = self._saved["done"], self._saved["layout"], self._layout()
        if before == now:
            return done
        if _has_indices(self._loader) and not _has_state(self._loader) and before["batches"]:
            return done * now["batches"] // before["batches"]  # the same share of the same order
        changed = ", ".join(f"{name} {before[name]} -> {now[name]}" for name in now if before[name] != now[name])
        raise ConfigError(
            f"The checkpoint is from the middle of an epoch, and this loader can't find that place again: {changed}. "
            "Set these as they were until the epoch has ended."
        )

    def state_dict(self) -> dict[str, Any]:
        return self._state_to_save or {
            "epoch": self.epoch,
            "done": self._done,
            "layout": self._layout(),
            "seeds": [generator.initial_seed() for generator in self._generators],
            "at_start": self._draws_at_start,
            "now": self._draws(),
            "loader": self._loader_state(),
        }

    def _loader_state(self) -> Any:
        loader: Any = self._loader
        return copy.deepcopy(loader.state_dict()) if _has_state(loader) else None

    def _draws(self) -> dict[str, Any]:
        return {"global": RandomState().state_dict(), "own": [generator.get_state() for generator in self._generators]}

    def _set_draws(self, draws: dict[str, Any]) -> None:
        RandomState().load_state_dict(draws["global"])
        for generator, state in zip(self._generators, draws["own"], strict=False):
            generator.set_state(state)

    def __iter__(self) -> Iterator[Any]:
        session, optimizers = self._session, self._session.optimizers
        latest = self._position.latest
        if latest is not None and latest.epoch == self.epoch:
            raise ConfigError(
                "run.batches goes through the training loader, once an epoch. Loop over any other loader directly, "
                "and join several training loaders into one."
            )
        for set_epoch in filter(callable, _attributes(self._loader, "set_epoch")):
            set_epoch(self.epoch)
        batches = self._resume() if self._resumes else self._begin()
        self._position.latest = self
        is_shown = session.ranks.first and sys.stderr.isatty()
        title = f"epoch {self.epoch + 1}/{session.progress.goal.length}"
        with tqdm(desc=title, total=self._length, initial=self.start, leave=False, disable=not is_shown) as bar:
            batch = next(batches, _END)
            if _has_state(self._loader):
                check_loadable("the loader", self._loader_state())
            while batch is not _END:
                optimizers.stepped.clear()
                self._done += 1
                yield batch
                bar.update()
                batch = self._save_and_fetch(batches) if self._is_time_to_save() else next(batches, _END)

    def _is_time_to_save(self) -> bool:
        session, optimizers = self._session, self._session.optimizers
        if optimizers.watched and not optimizers.stepped:
            return False
        is_due = bool(session.signals.caught) or time.monotonic() - session.saved_at >= self._seconds
        return session.ranks.any(is_due)[0] and not session.ranks.any(optimizers.hold_unused_gradients())[0]

    def _save_and_fetch(self, batches: Iterator[Any]) -> Any:
        """Nothing is saved after the last batch: the app may count on a resumed epoch to have one, for its `loss`."""
        if self._length is not None:
            if self._done < self._length:
                self._session.save_inside(self._done / self._length)
            return next(batches, _END)
        self._state_to_save = self.state_dict()  # only fetching tells whether that was the last
        try:
            batch = next(batches, _END)
            if not self._session.ranks.any(batch is _END)[0]:
                self._session.save_inside(None)
        finally:
            self._state_to_save = None
        return batch

    def _begin(self) -> Iterator[Any]:
        loader: Any = self._loader
        if self._saved:
            self._go_on_from_earlier_epoch()
        self._start_persistent_workers(loader)
        self._draws_at_start = self._draws()
        return _iterate(loader)

    def _go_on_from_earlier_epoch(self) -> None:
        """What a loader carries from one epoch to the next. Whatever the app keeps by itself is restored already."""
        loader: Any = self._loader
        saved, kept, draws = self._saved, self._session.kept, self._draws()
        for index, (seed, state) in enumerate(zip(saved["seeds"], saved["now"]["own"], strict=True)):
            generator = self._generators[index] if index < len(self._generators) else None
            if generator and generator.initial_seed() == seed and not kept.holds(generator):  # not seeded anew
                draws["own"][index] = state
        carries_state = not isinstance(loader, DataLoader) or any(map(_has_state, _parts_of(loader)[1:]))
        if saved["loader"] is not None and carries_state and saved["layout"] == self._layout():
            loader.load_state_dict(saved["loader"])
            if isinstance(loader, DataLoader):  # it hands the state to its parts as it starts the old epoch again
                _iterate(loader)
        self._set_draws(draws)

    def _resume(self) -> Iterator[Any]:
        """Start the epoch again with the random state that it started with, and pass the batches that are done."""
        loader: Any = self._loader
        saved = self._saved
        has_same_ranks = saved["layout"]["ranks"] == self._session.ranks.size
        draws_after = saved["now"] if has_same_ranks else {**saved["now"], "global": RandomState().state_dict()}
        self._draws_at_start = saved["at_start"]
        self._set_draws(self._draws_at_start)
        if saved["loader"] is not None:
            loader.load_state_dict(saved["loader"])
            self._position.started_loaders.add(loader)
            batches = _iterate(loader)
        elif _has_indices(loader) and type(loader).__iter__ is DataLoader.__iter__:
            batches = self._skip_indices(loader)
        else:
            log.info("Reading the %d batches that are done again, to pass them.", self.start)
            self._start_persistent_workers(loader)
            batches = _iterate(loader)
            if sum(1 for _ in islice(batches, self.start)) < self.start:
                raise ConfigError(f"The loader has fewer than the {self.start} batches that the checkpoint has done.")
        self._set_draws(draws_after)
        return batches

    def _skip_indices(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """A copy of the loader whose sampler passes the batches that are done, so that they aren't loaded."""
        arguments = {name: getattr(loader, name) for name in _LOADER_ARGUMENTS}
        if loader.batch_sampler is None:
            indices = _LaterIndices(loader.sampler, self.start)
            later = DataLoader(loader.dataset, batch_size=None, sampler=indices, **arguments)
        else:
            indices = _LaterIndices(loader.batch_sampler, self.start)
            later = DataLoader(loader.dataset, batch_sampler=indices, **arguments)
        self._start_persistent_workers(later)
        batches = _iterate(later)
        indices.skip()
        return batches

    def _start_persistent_workers(self, loader: Any) -> None:
        """Starting them draws a number. That would shift the order in a launch's first epoch, whichever that is."""
        if getattr(loader, "persistent_workers", False) and loader not in self._position.started_loaders:
            self._position.started_loaders.add(loader)
            draws = self._draws()
            _iterate(loader)
            self._set_draws(draws)


class _LaterIndices:
    """A sampler without its first `count` items. It draws random numbers when the sampler itself would."""

    def __init__(self, sampler: Iterable[Any], count: int):
        self._sampler, self._count = sampler, count

    def __iter__(self) -> Iterator[Any]:
        self._indices, self._left_to_skip = iter(self._sampler), self._count
        return self

    def skip(self) -> None:
        for _ in islice(self._indices, self._left_to_skip):
            pass
        self._left_to_skip = 0

    def __next__(self) -> Any:
        self.skip()
        return next(self._indices)


def _iterate(loader: Any) -> Iterator[Any]:
    """`iter(loader)`, with workers that last until the run has saved: a cluster signals all of a job's processes."""
    is_torchs_own = isinstance(loader, DataLoader) and type(loader).__iter__.__module__.startswith(
        ("torch.", "torchdata.")
    )
    if not is_torchs_own or not loader.num_workers:
        return iter(loader)
    apps_own = loader.worker_init_fn
    loader.worker_init_fn = partial(_init_worker, apps_own, _flag_set_at_exit(os.getpid()))
    try:
        return iter(loader)
    finally:
        loader.worker_init_fn = apps_own


@cache
def _flag_set_at_exit(process: int) -> Any:
    """At exit, Python sends SIGTERM to the workers that are left and waits for them. That one they must obey."""
    flag = multiprocessing.RawValue("b", False)
    multiprocessing.util.Finalize(None, setattr, (flag, "value", True), exitpriority=0)
    return flag


def _init_worker(apps_own: Callable[[int], None] | None, parent_is_exiting: Any, worker: int) -> None:
    def end_only_with_parent(*_: Any) -> None:
        if parent_is_exiting.value:
            os._exit(0)

    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), end_only_with_parent)
    if apps_own is not None:
        apps_own(worker)


def _parts_of(loader: Any) -> list[Any]:
    """The loader, its samplers and its dataset."""
    parts = [loader, *(getattr(loader, name, None) for name in ("sampler", "batch_sampler", "dataset"))]
    parts += [getattr(sampler, "sampler", None) for sampler in parts[1:3]]
    return list({id(part): part for part in parts if part is not None}.values())


def _attributes(loader: Any, name: str) -> list[Any]:
    return [getattr(part, name, None) for part in _parts_of(loader)]


def _length_of(loader: Any) -> int | None:
    with suppress(TypeError):
        return len(loader)
    return None


def _has_indices(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def _has_state(thing: Any) -> bool:
    is_switched_on = getattr(thing, "use_stateful_dataloader", True)  # accelerate's have the methods either way
    return is_switched_on and hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")
