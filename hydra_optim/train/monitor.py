"""Showing a run as it goes: a bar on a terminal, plain lines in the log, and TensorBoard on request."""

import logging
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from hydra_optim.errors import ConfigError

log = logging.getLogger(__name__)

_MEASURES = ("train_loss", "val_loss", "val_accuracy", "lr", "grad_norm")


def summary_writer() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise ConfigError("train.tensorboard=true needs the extra: pip install '.[tensorboard]'.") from error
    return SummaryWriter


class Monitor:
    def __init__(self, stack: ExitStack, done: int, total: int, epochs: int, board: Path | None):
        self._epochs, self._loss = epochs, 0.0
        self._bar = self._board = None
        if sys.stdout.isatty():
            columns = (
                TextColumn("{task.description}"),
                BarColumn(),
                MofNCompleteColumn(),
                TimeRemainingColumn(),
            )
            self._bar = stack.enter_context(Progress(*columns, transient=True))
            for handler in logging.getLogger().handlers:  # so that lines appear above the bar, not through it
                if isinstance(handler, logging.StreamHandler) and handler.stream is sys.__stdout__:
                    stack.callback(handler.setStream, handler.setStream(sys.stdout))
            self._task = self._bar.add_task("", total=total, completed=done)
        if board is not None:  # events after the checkpoint are about to happen again
            self._board = stack.enter_context(summary_writer()(str(board), purge_step=done + 1 if done else None))

    def update(self, epoch: int, done: int, loss: float | None, lr: float) -> None:
        if self._bar is not None:
            if loss is not None:
                self._loss = 0.9 * self._loss + 0.1 * loss if self._loss else loss
            text = f"epoch {epoch}/{self._epochs}  loss {self._loss:.4f}  lr {lr:.3g}"
            self._bar.update(self._task, completed=done, description=text)

    def row(self, row: dict[str, Any]) -> None:
        measures = {name: row[name] for name in _MEASURES if row.get(name) is not None}
        if row["kind"] == "epoch" or self._bar is None:
            text = "  ".join(f"{name} {value:.4g}" for name, value in measures.items())
            skipped = f"  skipped {row['skipped']}" if row["skipped"] else ""
            log.info("epoch %d/%d  update %d  %s%s", row["epoch"], self._epochs, row["update"], text, skipped)
        if self._board is not None:
            for name, value in measures.items():
                self._board.add_scalar(f"{row['kind']}/{name}", value, row["update"])
