"""The report and the results of a large sweep, and the cost of watching the layers."""

import argparse
import json
import random
import shutil
import statistics
import tempfile
import time
import timeit
from pathlib import Path

import timm
import torch

import hydra_optim
from hydra_optim import files
from hydra_optim.config.node import plain
from hydra_optim.report.summary import summarise
from hydra_optim.tuning.layer_monitor import LayerMonitor

_SIZES = (50, 500, 1000, 2500, 5000)


def _write_search(folder: Path, jobs: int) -> None:
    """Every job is a setting of its own, which is the most work for the report."""
    cfg = plain(hydra_optim.compose(["grouping=layer_decay"]))
    with torch.device("meta"):
        plan = json.dumps(hydra_optim.plan(cfg, timm.create_model("vit_tiny_patch16_224", depth=4)).to_dict())
    draw = random.Random(0)
    for number in range(jobs):
        cfg["optimizer"]["lr"] = lr = 10 ** draw.uniform(-5, -2)
        cfg["grouping"]["layer_decay"] = decay = draw.uniform(0.5, 1)
        floor = draw.random()
        rows = [{"kind": "epoch", "epoch": n, "update": 50 * n, "val_loss": floor + 1 / n} for n in range(1, 21)]
        overrides = [f"optimizer.lr={lr}", f"grouping.layer_decay={decay}"]
        result = {"version": files.RESULT_VERSION, "status": "finished", "metric": "val_loss", "mode": "min"}
        result["measures"] = ["val_loss"]
        result.update(val_loss=rows[-1]["val_loss"], overrides=overrides, command=overrides, config=cfg)
        job = folder / str(number)
        job.mkdir()
        (job / files.RESULT).write_text(json.dumps(result))
        (job / files.PLAN).write_text(plan)
        (job / files.METRICS).write_text("\n".join(map(json.dumps, rows)))


def _load(folder: Path) -> None:
    sweep = hydra_optim.load_sweep(folder)
    _ = sweep.jobs, sweep.curves, sweep.ranking, sweep.best, sweep.best_by("optimizer.lr"), repr(sweep)


def _report(folder: Path) -> None:
    summarise(folder, by=["optimizer.lr"])


def report(args: argparse.Namespace) -> None:
    tasks = {"The ranking, summary.csv and report.html, with --by": _report, "load_sweep, with all its tables": _load}
    seconds = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _write_search(folder, max(_SIZES))
        summarise(folder)  # imports, and fills the file cache
        for size in reversed(_SIZES):
            for job in folder.glob("*/"):
                if job.is_dir() and int(job.name) >= size:
                    shutil.rmtree(job)
            for title, task in tasks.items():
                start = time.process_time()
                task(folder)
                seconds[title, size] = time.process_time() - start
    smallest = _SIZES[0]
    for title in tasks:
        print(f"\n{title}, for a search of 20 epochs a job, in CPU time")
        print(f"  {smallest:>5,} jobs: {seconds[title, smallest]:5.2f} s")
        for size in _SIZES[1:]:
            further = (seconds[title, size] - seconds[title, smallest]) / (size - smallest)
            print(f"  {size:>5,} jobs: {seconds[title, size]:5.2f} s, or {further * 1e3:.2f} ms for each further job")


def _monitor_cost(name: str, side: int, rounds: int, **sizes: int) -> None:
    model = timm.create_model(name, img_size=side, num_classes=10, **sizes)
    cfg = hydra_optim.compose(["grouping=layer_decay", "schedule=constant"])
    plan = hydra_optim.plan(cfg, model)
    optimizer, _ = hydra_optim.build(cfg, model)
    images, labels = torch.randn(32, 3, side, side), torch.randint(10, (32,))

    def update() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    # The monitor's cost would be lost in the noise of whole updates, so hooks before and after its own time it.
    marks: list[float] = []

    def mark(*_: object) -> None:
        marks.append(time.thread_time())

    def cost_of_hooks(every: int) -> float:
        handles = [optimizer.register_step_pre_hook(mark), optimizer.register_step_post_hook(mark)]
        monitor = LayerMonitor(optimizer, json.dumps, plan=plan, every=every)
        handles += [optimizer.register_step_pre_hook(mark), optimizer.register_step_post_hook(mark)]
        costs = []
        for _ in range(rounds):
            marks.clear()
            update()
            pre_start, pre_end, post_start, post_end = marks
            costs.append(pre_end - pre_start + post_end - post_start)
        monitor.remove()
        for handle in handles:
            handle.remove()
        return statistics.median(costs)

    plain_update = statistics.median(timeit.repeat(update, timer=time.thread_time, repeat=rounds, number=1))
    measuring, idle = cost_of_hooks(1) / plain_update, cost_of_hooks(10**9) / plain_update
    weights = sum(parameter.numel() for parameter in model.parameters())
    print(f"  {weights / 1e6:.1f}M weights at {side} pixels: an update takes {plain_update * 1e3:.1f} ms,", end=" ")
    print(f"a measurement {measuring:.1%} of that, and the idle hooks {idle:.3%}")
    for updates, measurements in _measurements_in((100, 1_000, 10_000)).items():
        print(f"    a run of {updates:>6,} updates: {idle + measuring * measurements / updates:.3%}")


def _measurements_in(lengths: tuple[int, ...]) -> dict[int, int]:
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    measured = []
    LayerMonitor(optimizer, lambda row: measured.append(row["update"]))
    for _ in range(max(lengths)):
        optimizer.step()
    return {length: sum(update <= length for update in measured) for length in lengths}


def monitor(args: argparse.Namespace) -> None:
    print("\nLayerMonitor's share of the CPU time in updates, with AdamW, a batch of 32 and one thread")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    _monitor_cost("vit_tiny_patch16_224", 16, 5 * args.rounds, patch_size=8, embed_dim=64, depth=4, num_heads=4)
    _monitor_cost("vit_small_patch14_dinov2", 28, args.rounds)
    torch.set_num_threads(threads)


PARTS = [report, monitor]
