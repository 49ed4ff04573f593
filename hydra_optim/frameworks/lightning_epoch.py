"""Giving a resumed Lightning run the batches that the unbroken one gets.

Lightning saves no random state, and in the middle of an epoch it starts the loader again from its first batch.
"""

from typing import Any

import torch

from hydra_optim.errors import ConfigError
from hydra_optim.random_state import RandomState


class EpochOrder:
    """Where the training loaders stand. It is part of the run's own checkpoint, with one state for each rank."""

    def __init__(self, trainer: Any):
        self._trainer = trainer
        self.batches_done = 0
        self._first_epoch = 0  # of this launch; its loaders are started before it is
        self._at_start: dict[str, Any] = {}
        self._saved: dict[str, Any] = {}

    def note_loader(self, loader: Any) -> Any:
        """Lightning passes each loader through here. It starts the first epoch's at once, long before that epoch."""
        if self._trainer.training:
            earlier = self._at_start.get("own", [])
            own = [generator.get_state() for generator in _generators_in([loader])]
            self._at_start = {"global": RandomState().state_dict(), "own": earlier + own}
        return loader

    def note_start(self, *_: Any) -> None:
        """An epoch is about to start its loaders."""
        if self._trainer.current_epoch != self._first_epoch:
            self._at_start = self._draws()

    def state_dict(self) -> dict[str, Any]:
        now = self._draws()
        at_start = self._at_start if self.batches_done else now
        sizes = {"ranks": self._trainer.world_size, "batches": self._trainer.num_training_batches}
        return {"batches_done": self.batches_done, "at_start": at_start, "now": now, **sizes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state

    def go_on(self) -> None:
        """Start the epoch as it was started before, and pass the batches that are done."""
        saved, trainer = self._saved, self._trainer
        if saved["batches_done"] and saved["batches"] != trainer.num_training_batches:
            raise ConfigError(
                f"The checkpoint is from the middle of an epoch of {saved['batches']} batches, and an epoch now has "
                f"{trainer.num_training_batches}. Keep the data, the batch size and the devices until that one ends."
            )
        if saved["ranks"] != trainer.world_size:  # one rank's random state on all would make their dropout alike
            return
        self._first_epoch = trainer.current_epoch
        self.batches_done, self._at_start = saved["batches_done"], saved["at_start"]
        keeps_own_place = all(hasattr(loader, "load_state_dict") for loader in self._loaders())
        if not (keeps_own_place and self.batches_done):
            self._set_draws(self._at_start)
            for sampler in _parts_with("set_epoch", self._loaders()):
                sampler.set_epoch(trainer.current_epoch)
            fetcher = iter(trainer.fit_loop._data_fetcher)  # Lightning has no public way to start its loaders again
            for _ in range(self.batches_done):
                next(fetcher)
            fetcher.fetched -= self.batches_done  # Lightning adds them itself
        if self.batches_done:
            self._set_draws(saved["now"])

    def _loaders(self) -> list[Any]:
        combined = self._trainer.fit_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    def _draws(self) -> dict[str, Any]:
        return {
            "global": RandomState().state_dict(),
            "own": [generator.get_state() for generator in _generators_in(self._loaders())],
        }

    def _set_draws(self, draws: dict[str, Any]) -> None:
        RandomState().load_state_dict(draws["global"])
        for generator, state in zip(_generators_in(self._loaders()), draws["own"], strict=False):
            generator.set_state(state)


def close_finished_epoch(checkpoint: dict[str, Any]) -> None:
    """Mend a checkpoint from the end of an epoch. With `max_steps`, Lightning would end that epoch a second time."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    if epochs["total"]["processed"] == epochs["total"]["completed"]:
        return
    for counts in (epochs["total"], epochs["current"]):
        counts["completed"] = counts["processed"]
    batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)


def _parts_with(attribute: str, loaders: list[Any]) -> list[Any]:
    """Those of the loaders and their samplers that have `attribute`."""
    parts = []
    for loader in loaders:
        batch_sampler = getattr(loader, "batch_sampler", None)
        parts += [loader, getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None)]
    return [part for part in parts if getattr(part, attribute, None) is not None]


def _generators_in(loaders: list[Any]) -> list[torch.Generator]:
    return [part.generator for part in _parts_with("generator", loaders) if isinstance(part.generator, torch.Generator)]
