"""Runs and sweeps: a job's overhead, and memory."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

TRAIN = [sys.executable, str(Path(__file__).parents[1] / "train.py")]


def _watch(overrides: list[str], marker: str) -> tuple[list[float], list[float], float]:
    """Run the trainer. Gives the time and its memory (MB) at each line with `marker`, and its peak memory."""
    times, sizes = [], []
    with subprocess.Popen([*TRAIN, *overrides], stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if marker in line:
                times.append(time.perf_counter())
                sizes.append(psutil.Process(process.pid).memory_info().rss / 1e6)
    if process.returncode:
        raise SystemExit(f"The trainer failed with {overrides}")
    return times, sizes, max(sizes)


def sweep(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        # One update on the fewest samples leaves a job almost nothing but its overhead.
        _write_images(Path(scratch, "images"), 4, 16)
        tiny = [
            "data=folder",
            f"data.root={scratch}/images",
            "data.workers=0",
            "train.epochs=1",
            "grouping=layer_decay",
        ]
        swept = [
            "grouping.layer_decay=0.5,0.6,0.7,0.8,0.9",
            "train.seed=range(10)",
            f"hydra.sweep.dir={scratch}/50",
        ]
        times, sizes, _ = _watch(["-m", *tiny, *swept], "Finished")
        print(f"\nA sweep of 50 jobs of one update\n  a job: {(times[-1] - times[0]) / 49:.2f} s")
        print(f"  memory after jobs 5, 25 and 50: {sizes[4]:.0f}, {sizes[24]:.0f} and {sizes[49]:.0f} MB")

        for copy in range(10):
            for job in Path(scratch, "50").glob("*/result.json"):
                folder = Path(scratch, "500", f"{job.parent.name},{copy}")
                shutil.copytree(job.parent, folder, ignore=shutil.ignore_patterns("*.pt"))
                result = json.loads(job.read_text())
                result["config"]["optimizer"]["lr"] = lr = 1e-4 * 2**copy
                result["overrides"].append(f"optimizer.lr={lr}")
                (folder / job.name).write_text(json.dumps(result))
        start = time.perf_counter()
        command = [sys.executable, "-c", "from hydra_optim.cli import report; report()", f"{scratch}/500"]
        subprocess.run(command, check=True, capture_output=True)
        print(f"  hydra-optim-report on 500 jobs, start to end: {time.perf_counter() - start:.1f} s")


def _write_images(root: Path, count: int, side: int) -> None:
    from PIL import Image

    for at in range(count):
        (root / str(at % 2)).mkdir(parents=True, exist_ok=True)
        Image.effect_noise((side, side), 40).convert("RGB").save(root / str(at % 2) / f"{at}.jpg")


def data(args: argparse.Namespace) -> None:
    print("\nThe trainer's memory")
    with tempfile.TemporaryDirectory() as scratch:
        _, sizes, _ = _watch(["train.epochs=200", f"hydra.run.dir={scratch}/long"], "val_accuracy")
        print(f"  the digits after 20 and 200 epochs: {sizes[19]:.0f} and {sizes[199]:.0f} MB")
        for count in (2_000, 20_000):
            _write_images(Path(scratch, str(count)), count, 256)
            folder = ["data=folder", f"data.root={scratch}/{count}", "data.workers=0", "train.epochs=1"]
            peak = _watch([*folder, f"hydra.run.dir={scratch}/run{count}"], "epoch 1/1")[2]
            print(f"  an epoch of {count:,} images ({count * 256**2 * 3 / 1e6:,.0f} MB decoded): {peak:.0f} MB")


PARTS = [sweep, data]
