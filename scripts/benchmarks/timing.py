"""Timing contestants in turns, and showing the ratios."""

import functools
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

Run = Callable[[], Any]
MODELS = {"ViT-B": "vit_base_patch16_224", "Swin-T": "swin_tiny_patch4_window7_224"}
_WARMUP_ROUNDS = 2


def medians(runs: dict[str, Run], rounds: int, prepare: Run = lambda: None) -> dict[str, float]:
    """The median seconds of each run. Each round takes them in another order, and calls `prepare` before each."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None

    def seconds_of(run: Run) -> float:
        prepare()
        wait()
        start = time.perf_counter()
        run()
        wait()
        return time.perf_counter() - start

    return medians_of({name: functools.partial(seconds_of, run) for name, run in runs.items()}, rounds)


def medians_of(timers: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """As `medians`, for runs that time themselves."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    for turn in range(rounds + _WARMUP_ROUNDS):
        for name in random.Random(turn).sample(list(timers), len(timers)):
            times[name].append(timers[name]())
    return {name: statistics.median(values[_WARMUP_ROUNDS:]) for name, values in times.items()}


def show(title: str, seconds: dict[str, float], base: str = "ours") -> None:
    print(f"\n{title}")
    for name, value in seconds.items():
        print(f"  {name:<58}{value * 1e3:10.3f} ms {value / seconds[base]:8.3f} x {base}", flush=True)
