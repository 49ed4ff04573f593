"""A run's progress, and passing it on to the folder and the screen."""

import logging
import os
import shlex
import sys
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from hydra_optim.train.folder import RunFolder
from hydra_optim.train.job import Job
from hydra_optim.train.machine import Ranks
from hydra_optim.train.monitor import Monitor
from hydra_optim.train.options import Train

log = logging.getLogger(__name__)


@dataclass
class Progress:
    """Where a run stands. With the seed, this fixes the data order and every random draw from here on."""

    epochs: int = 0  # finished and validated
    updates: int = 0  # attempted, the skipped ones included
    skipped: int = 0
    skipped_in_a_row: int = 0
    rows: int = 0  # of metrics.jsonl
    # The sum and the count of the losses since the last row of each kind.
    losses: dict[str, list[float]] = field(default_factory=lambda: {"train": [0.0, 0], "epoch": [0.0, 0]})
    lr: float | None = None
    grad_norm: float | None = None
    latest: dict[str, Any] | None = None  # validation
    best: dict[str, Any] | None = None


@dataclass
class Recorder:
    """Every rank calls these methods. The first one writes, and all of them learn if that fails."""

    folder: RunFolder
    ranks: Ranks
    progress: Progress
    identity: dict[str, Any]  # what every checkpoint says of its run
    _monitor: Monitor | None = None

    def begin(self, stack: ExitStack, train: Train, plan: dict[str, Any], source: Path | None) -> None:
        folder, progress = self.folder, self.progress
        folder.result.update(threads=torch.get_num_threads(), shared=folder.job.parallel != 1, **_scores(progress))
        self.ranks.on_first(folder.begin, plan, source, progress.rows, progress.best)
        if self.ranks.first:
            total = train.epochs * self.identity["steps_per_epoch"]
            board = folder.path / "tensorboard" if train.tensorboard else None
            self._monitor = Monitor(stack, progress.updates, total, train.epochs, board)

    def update(self, loss: float | None, lr: float) -> None:
        if self._monitor:
            self._monitor.update(self.progress.epochs + 1, self.progress.updates, loss, lr)

    def row(self, values: dict[str, Any]) -> None:
        self.ranks.on_first(self.folder.add_row, values)
        if self._monitor:
            self._monitor.row(values)

    def save(self, learned: dict[str, Any], names: list[str]) -> None:
        self.ranks.on_first(self.folder.save, {**self.identity, **learned, "progress": asdict(self.progress)}, names)
        self._report("running")

    def stopped(self) -> None:
        self._report("interrupted")
        command = _command_to_resume(self.folder.job)
        log.warning("Stopped at update %d, and saved. To go on:\n  %s", self.progress.updates, command)

    def finish(self) -> float:
        """Returns the last validation accuracy."""
        self._report("finished")
        scores = _scores(self.progress)
        if self.progress.skipped:
            log.warning("%d updates were skipped: their gradients weren't finite.", self.progress.skipped)
        log.info("Finished: val_accuracy %.4f (best %.4f).", scores["val_accuracy"], scores["best_val_accuracy"])
        return float(scores["val_accuracy"])

    def _report(self, status: str) -> None:
        self.ranks.on_first(lambda: self.folder.report(status, **_scores(self.progress)))


def _scores(progress: Progress) -> dict[str, Any]:
    latest, best = progress.latest or {}, progress.best or {}
    return {
        "val_accuracy": latest.get("val_accuracy"),
        "val_loss": latest.get("val_loss"),
        "best_val_accuracy": best.get("val_accuracy"),
        "best_epoch": best.get("epoch"),
        "epochs": progress.epochs,
        "updates": progress.updates,
        "skipped_updates": progress.skipped,
    }


def _command_to_resume(job: Job) -> str:
    if job.sweep:
        return f"run the same sweep again, with hydra.sweep.dir={shlex.quote(_for_hydra(job.sweep))}"
    program = [Path(sys.argv[0]).name] if not sys.argv[0].endswith(".py") else ["python", sys.argv[0]]
    if ranks := os.environ.get("LOCAL_WORLD_SIZE"):
        program = ["torchrun", f"--nproc-per-node={ranks}", sys.argv[0]]
    kept = [override for override in job.overrides if not override.startswith("train.resume=")]
    return shlex.join([*program, *job.arguments, *kept, "train.resume=auto", f"hydra.run.dir={_for_hydra(job.folder)}"])


def _for_hydra(path: Path) -> str:
    """A path as an override's value. Hydra's grammar gives `,`, `=` and most other signs a meaning."""
    text = str(path)
    plain = all(letter.isascii() and (letter.isalnum() or letter in "/._-") for letter in text)
    return text if plain else '"' + text.replace('"', '\\"') + '"'
