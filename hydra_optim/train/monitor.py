"""Showing a run as it goes: a bar on a terminal, plain lines in the log, and TensorBoard on request."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from hydra_optim.errors import ConfigError
from hydra_optim.train.learner import UpdateReport

log = logging.getLogger(__name__)

_MEASURES = ("train_loss", "val_loss", "val_accuracy", "raw_val_loss", "raw_val_accuracy", "lr", "grad_norm")


def summary_writer() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise ConfigError("train.tensorboard=true needs the extra: pip install '.[tensorboard]'.") from error
    return SummaryWriter


class Monitor:
    """There is no bar and no TensorBoard until `show` is called, which only the first rank does."""

    def __init__(self, epochs: int):
        self._epochs = epochs
        self._smoothed_loss = 0.0
        self._group_lrs: dict[str, float] = {}
        self._bar: tqdm[Any] | None = None
        self._board: Any = None

    def show(self, stack: ExitStack, done: int, total: int, board_folder: Path | None) -> None:
        if sys.stdout.isatty():
            self._bar = stack.enter_context(tqdm(total=total, initial=done, leave=False, file=sys.stdout))
            stack.enter_context(logging_redirect_tqdm())  # so that lines appear above the bar, not through it
        if board_folder is not None:
            repeated_from = done + 1 if done else None  # events after the checkpoint are about to happen again
            self._board = stack.enter_context(summary_writer()(str(board_folder), purge_step=repeated_from))

    def update(self, epoch: int, done: int, update: UpdateReport) -> None:
        self._group_lrs = update.group_lrs
        if self._bar is None:
            return
        if not update.skipped:
            before = self._smoothed_loss or update.loss  # the running mean starts at the first loss
            self._smoothed_loss = 0.9 * before + 0.1 * update.loss
        text = f"epoch {epoch}/{self._epochs}  loss {self._smoothed_loss:.4f}  lr {update.lr:.3g}"
        self._bar.set_description(text, refresh=False)
        self._bar.update(done - self._bar.n)

    def row(self, row: dict[str, Any]) -> None:
        measures = {name: row[name] for name in _MEASURES if row.get(name) is not None}
        if row["kind"] == "epoch" or self._bar is None:
            text = "  ".join(f"{name} {value:.4g}" for name, value in measures.items())
            skipped = f"  skipped {row['skipped']}" if row["skipped"] else ""
            log.info("epoch %d/%d  update %d  %s%s", row["epoch"], self._epochs, row["update"], text, skipped)
        if self._board is not None:
            for name, value in measures.items():
                self._board.add_scalar(f"{row['kind']}/{name}", value, row["update"])
            for group, lr in self._group_lrs.items():
                self._board.add_scalar(f"group_lr/{group}", lr, row["update"])


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    with closing(logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")) as handler:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logging.getLogger().addHandler(handler)
        try:
            yield
        finally:
            logging.getLogger().removeHandler(handler)
