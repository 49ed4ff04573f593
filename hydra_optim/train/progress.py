"""Where the trainer stands. It is the entry `progress` of a checkpoint."""

from dataclasses import asdict, dataclass, field
from typing import Any

from hydra_optim.train.evaluation import Scores
from hydra_optim.train.learner import Update


@dataclass
class TrainerProgress:
    """With the seed, this fixes the data order and every random draw from here on."""

    epochs: int = 0  # finished and validated
    updates: int = 0  # attempted, the skipped ones included
    skipped: int = 0
    skipped_in_a_row: int = 0
    rows: int = 0  # of metrics.jsonl
    # The sum and the count of the losses since the last row of each kind.
    losses: dict[str, list[float]] = field(default_factory=lambda: {"train": [0.0, 0], "epoch": [0.0, 0]})
    lr: float | None = None
    grad_norm: float | None = None
    latest: dict[str, Any] | None = None  # the last validation's epoch and scores
    best: dict[str, Any] | None = None  # the same, for the highest accuracy

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def count_update(self, update: Update) -> None:
        self.updates += 1
        self.lr, self.grad_norm = update.lr, update.grad_norm
        if update.skipped:
            self.skipped += 1
            self.skipped_in_a_row += 1
            return
        self.skipped_in_a_row = 0
        for kind, (total, count) in self.losses.items():
            self.losses[kind] = [total + update.loss, count + 1]

    def count_epoch(self, scores: Scores) -> None:
        self.epochs += 1
        self.latest = {"epoch": self.epochs, **scores.named("val")}
        if self.best is None or scores.accuracy > self.best["val_accuracy"]:
            self.best = self.latest

    def next_row(self, kind: str, measures: dict[str, float]) -> dict[str, Any]:
        """`kind` is `train` or `epoch`. The row has the mean training loss since the last one of that kind."""
        total, count = self.losses[kind]
        self.losses[kind] = [0.0, 0]
        self.rows += 1
        train_loss = total / count if count else None
        return {
            "train_loss": train_loss,
            **measures,
            "lr": self.lr,
            "grad_norm": self.grad_norm,
            "skipped": self.skipped,
        }
