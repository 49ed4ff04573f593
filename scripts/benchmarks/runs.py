"""Runs and sweeps: what `hydra_optim.main` adds to a job, and the trainer's memory."""

import argparse
import contextlib
import io
import itertools
import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
import psutil
import torch

import hydra_optim
from benchmarks.timing import medians, show
from hydra_optim import checkpoint_files
from hydra_optim.config import compat

TRAIN = [sys.executable, str(Path(__file__).parents[1] / "train.py")]
_JOBS = 10
_BATCHES = 5_000


def _one_update(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> float:
    loss = model(torch.ones(8)).sum()
    loss.backward()
    optimizer.step()
    return loss.item()


def _plain_job(cfg: Any) -> float:
    model = torch.nn.Linear(8, 8)
    return _one_update(hydra_optim.build(cfg, model, total_steps=1)[0], model)


def _our_job(cfg: Any, run: Any) -> None:
    model = torch.nn.Linear(8, 8)
    optimizer, _ = run.build(model, total_steps=1)
    for _ in run.epochs(1):
        run.log(loss=_one_update(optimizer, model))


def overhead(args: argparse.Namespace) -> None:
    """Writing the checkpoints is left out, and so is the ranking at the sweep's end, which the part `report` times."""
    hydra_optim.register()
    plain = hydra.main(None, "hydra_optim", **compat.main_arguments())(_plain_job)
    ours = hydra_optim.main(None, "hydra_optim", metric="loss", mode="min", seed="seed")(_our_job)
    numbers = itertools.count()
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch("hydra_optim.report.summary.summarise"),
        mock.patch("hydra_optim.runs.folder.RunFolder.save"),
    ):

        def sweep_with(app: Callable[[], Any]) -> Callable[[], None]:
            def launch() -> None:
                words = ["app.py", "-m", f"+seed=range({_JOBS})", f"hydra.sweep.dir={scratch}/{next(numbers)}"]
                with mock.patch.object(sys, "argv", words), contextlib.redirect_stdout(io.StringIO()):
                    app()

            return launch

        seconds = medians({"hydra.main and build": sweep_with(plain), "ours": sweep_with(ours)}, 5)
    logging.getLogger().handlers.clear()
    per_job = {name: total / _JOBS for name, total in seconds.items()}
    show(f"A job of one update, in a sweep of {_JOBS}", per_job)
    print(f"  hydra_optim.main adds {per_job['ours'] - per_job['hydra.main and build']:.3f} s")


def batches(args: argparse.Namespace) -> None:
    """Without an optimizer, `run.batches` takes every batch for an update, and so has the most to do."""
    loader, seconds = range(_BATCHES), {}

    def job(cfg: Any, run: Any) -> float:
        run.keep(model=torch.nn.Linear(1, 1))
        epochs = run.epochs(1000)

        def loop_over(batches: Any) -> None:
            for _ in batches:
                pass

        def ours() -> None:
            next(epochs)
            loop_over(run.batches(loader))
            run.log(loss=0)

        seconds.update(medians({"a plain loop": lambda: loop_over(loader), "run.batches": ours}, 9))
        return 0.0

    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(sys, "argv", ["app.py", f"hydra.run.dir={scratch}", "hydra/job_logging=disabled"]),
        mock.patch("hydra_optim.runs.session.Session.save"),
    ):
        hydra_optim.main(None, "hydra_optim", metric="loss", mode="min")(job)()
    show(f"An epoch of {_BATCHES:,} batches", seconds, base="a plain loop")
    print(f"  run.batches adds {(seconds['run.batches'] - seconds['a plain loop']) / _BATCHES * 1e6:.1f} µs a batch")


def damage(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, checkpoint_files.LAST)
        checkpoint_files.write(path, {"model": {str(number): torch.randn(768, 768) for number in range(150)}})
        cases = {
            "torch.load": lambda: torch.load(path, weights_only=True),
            "the check for damage": lambda: checkpoint_files.find_damage(path),
        }
        seconds = medians(cases, 5)
        show(f"A checkpoint of {path.stat().st_size / 1e6:.0f} MB, in the page cache", seconds, base="torch.load")
    print(f"  the check takes {seconds['the check for damage'] / seconds['torch.load']:.2f} of the time to load")


def _memory_at(marker: str, overrides: list[str]) -> list[float]:
    """Run the trainer. Gives its memory (MB) at each line of its output that has `marker`."""
    sizes = []
    with subprocess.Popen([*TRAIN, *overrides], stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if marker in line:
                sizes.append(psutil.Process(process.pid).memory_info().rss / 1e6)
    if process.returncode:
        raise SystemExit(f"The trainer failed with {overrides}")
    return sizes


def _write_images(root: Path, count: int, side: int) -> None:
    from PIL import Image

    image = Image.effect_noise((side, side), 40).convert("RGB")
    for at in range(count):
        (root / str(at % 2)).mkdir(parents=True, exist_ok=True)
        image.save(root / str(at % 2) / f"{at}.jpg")


def trainer(args: argparse.Namespace) -> None:
    print("\nThe trainer's memory")
    with tempfile.TemporaryDirectory() as scratch:

        def on_images(count: int, side: int) -> list[str]:
            _write_images(Path(scratch, str(count)), count, side)
            return ["data=folder", f"data.root={scratch}/{count}", "data.workers=0"]

        few = on_images(4, 16)
        start = time.perf_counter()
        swept = ["-m", "train.epochs=1", "train.seed=range(30)", f"hydra.sweep.dir={scratch}/sweep"]
        sizes = _memory_at("Finished", [*few, *swept])
        print(f"  after jobs 5 and 30 of a sweep: {sizes[4]:.0f} and {sizes[29]:.0f} MB")
        print(f"  (the sweep took {time.perf_counter() - start:.0f} s)")
        sizes = _memory_at(
            "epoch ", [*few, "train.epochs=100", "train.log_every=1000", f"hydra.run.dir={scratch}/long"]
        )
        print(f"  after 10 and 100 epochs: {sizes[9]:.0f} and {sizes[99]:.0f} MB")
        for count in (500, 5_000):
            one_epoch = [*on_images(count, 256), "train.epochs=1", f"hydra.run.dir={scratch}/run{count}"]
            peak = max(_memory_at("epoch 1/1", one_epoch))
            print(f"  in an epoch of {count:,} images ({count * 256**2 * 3 / 1e6:,.0f} MB decoded): {peak:.0f} MB")


PARTS = [overhead, batches, damage, trainer]
