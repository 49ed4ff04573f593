"""What `run.fit` adds to a framework's own training with the same optimizer."""

import argparse
import contextlib
import io
import itertools
import logging
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import hydra_optim
from benchmarks.timing import medians_of, show

_UPDATES_PER_EPOCH, _EPOCHS, _BATCH = 30, 2, 8


def _bert() -> Any:
    import transformers

    sizes: Any = {"vocab_size": 1000, "hidden_size": 192, "intermediate_size": 768, "num_attention_heads": 3}
    return transformers.BertForSequenceClassification(transformers.BertConfig(num_hidden_layers=4, **sizes))


def _texts(count: int) -> Any:
    return [{"input_ids": torch.randint(1000, (64,)), "labels": at % 2} for at in range(count)]


def _for_trainer(folder: Path) -> list[Any]:
    import transformers

    each_epoch: Any = {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": _EPOCHS}
    arguments = transformers.TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, **each_epoch)
    train, val = _texts(_UPDATES_PER_EPOCH * _BATCH), _texts(_BATCH)
    return [transformers.Trainer(_bert(), arguments, train_dataset=train, eval_dataset=val)]


def _for_lightning(folder: Path) -> list[Any]:
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = _bert()

        def training_step(self, batch: Any) -> Any:
            return self.net(**batch).loss

        def validation_step(self, batch: Any) -> None:
            self.log("eval_loss", self.training_step(batch), batch_size=_BATCH)

    quiet: Any = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=_EPOCHS, default_root_dir=folder, **quiet)
    loaders = [torch.utils.data.DataLoader(_texts(count * _BATCH), _BATCH) for count in (_UPDATES_PER_EPOCH, 1)]
    return [trainer, Classifier(), *loaders]


def fit(args: argparse.Namespace) -> None:
    """Both sides have our optimizer, and write a checkpoint after each epoch."""
    numbers = itertools.count()
    cfg = hydra_optim.compose()
    with tempfile.TemporaryDirectory() as scratch:

        def seconds_of(make: Callable[[Path], list[Any]], *, in_run: bool) -> float:
            folder, seconds = Path(scratch, str(next(numbers))), []

            def job(cfg: Any) -> None:
                arguments, start = make(folder), time.perf_counter()
                hydra_optim.fit(cfg, *arguments)
                seconds.append(time.perf_counter() - start)

            words = ["app.py", f"hydra.run.dir={folder}", "hydra/job_logging=disabled"]
            with mock.patch.object(sys, "argv", words), contextlib.redirect_stdout(io.StringIO()):
                hydra_optim.main(None, "hydra_optim", metric="eval_loss", mode="min")(job)() if in_run else job(cfg)
            return seconds[0]

        logging.disable(logging.WARNING)
        for name, make in {"transformers": _for_trainer, "Lightning": _for_lightning}.items():
            timers = {
                "without a run": lambda make=make: seconds_of(make, in_run=False),
                "run.fit": lambda make=make: seconds_of(make, in_run=True),
            }
            title = f"{_EPOCHS * _UPDATES_PER_EPOCH} updates of a small BERT under {name}"
            show(title, medians_of(timers, 5), base="without a run")  # type: ignore[arg-type]
        logging.disable(logging.NOTSET)


PARTS = [fit]
