"""What `run.fit` adds to a framework's own training with the same optimizer."""

import argparse
import contextlib
import functools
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

_UPDATES_PER_EPOCH, _EPOCHS, _BATCH, _TOKENS = 30, 2, 8, 64


def _bert() -> Any:
    import transformers

    sizes: Any = {"vocab_size": 1000, "hidden_size": 192, "intermediate_size": 768, "num_attention_heads": 3}
    return transformers.BertForSequenceClassification(transformers.BertConfig(num_hidden_layers=4, **sizes))


def _texts(count: int, tokens: int) -> Any:
    return [{"input_ids": torch.randint(1000, (tokens,)), "labels": at % 2} for at in range(count)]


def _for_trainer(folder: Path, tokens: int) -> list[Any]:
    import transformers

    each_epoch: Any = {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": _EPOCHS}
    arguments = transformers.TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, **each_epoch)
    train, val = _texts(_UPDATES_PER_EPOCH * _BATCH, tokens), _texts(_BATCH, tokens)
    return [transformers.Trainer(_bert(), arguments, train_dataset=train, eval_dataset=val)]


def _for_lightning(folder: Path, tokens: int) -> list[Any]:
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
    datasets = [_texts(batches * _BATCH, tokens) for batches in (_UPDATES_PER_EPOCH, 1)]
    loaders = [torch.utils.data.DataLoader(dataset, _BATCH) for dataset in datasets]
    return [trainer, Classifier(), *loaders]


def fit(args: argparse.Namespace) -> None:
    """Both sides have our optimizer, and write a checkpoint after each epoch.

    The passes vary by more than a run costs, so its cost is taken on texts of one token.
    """
    numbers = itertools.count()
    cfg = hydra_optim.compose()
    with tempfile.TemporaryDirectory() as scratch:

        def seconds_of(make: Callable[[Path, int], list[Any]], tokens: int, *, in_run: bool) -> float:
            folder, seconds = Path(scratch, str(next(numbers))), []

            def job(cfg: Any) -> None:
                arguments, start = make(folder, tokens), time.perf_counter()
                hydra_optim.fit(cfg, *arguments)
                seconds.append(time.perf_counter() - start)

            words = ["app.py", f"hydra.run.dir={folder}", "hydra/job_logging=disabled"]
            with mock.patch.object(sys, "argv", words), contextlib.redirect_stdout(io.StringIO()):
                hydra_optim.main(None, "hydra_optim", metric="eval_loss", mode="min")(job)() if in_run else job(cfg)
            return seconds[0]

        logging.disable(logging.WARNING)
        for name, make in {"transformers": _for_trainer, "Lightning": _for_lightning}.items():
            timers: dict[str, Callable[[], float]] = {
                "without a run": functools.partial(seconds_of, make, _TOKENS, in_run=False),
                "one token, without a run": functools.partial(seconds_of, make, 1, in_run=False),
                "one token, run.fit": functools.partial(seconds_of, make, 1, in_run=True),
            }
            seconds = medians_of(timers, 5)
            show(f"{_EPOCHS * _UPDATES_PER_EPOCH} updates of a small BERT under {name}", seconds, base="without a run")
            added = seconds["one token, run.fit"] - seconds["one token, without a run"]
            print(f"  run.fit adds {added:.2f} s, or {added / seconds['without a run']:.1%}")
        logging.disable(logging.NOTSET)


PARTS = [fit]
