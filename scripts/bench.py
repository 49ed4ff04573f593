"""The benchmark. Every figure is a ratio of medians, taken in turns within one run.

python scripts/bench.py [step] [memory] [plan] [schedule] [sweep] [data] [--device cuda] [--rounds N]
"""

import argparse
import functools
import json
import os
import platform
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import timm
import timm.optim
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import hydra_optim

Run = Callable[[], Any]
MODELS = {"ViT-B": "vit_base_patch16_224", "Swin-T": "swin_tiny_patch4_window7_224"}
TRAIN = [sys.executable, str(Path(__file__).with_name("train.py"))]


def medians(runs: dict[str, Run], rounds: int, prepare: Run = lambda: None) -> dict[str, float]:
    """Seconds for each run. Each round takes them in another order, and the first two are warm-up."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    for turn in range(rounds + 2):
        for name in random.Random(turn).sample(list(runs), len(runs)):
            prepare()
            wait()
            start = time.perf_counter()
            runs[name]()
            wait()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values[2:]) for name, values in times.items()}


def show(title: str, seconds: dict[str, float], base: str = "ours") -> None:
    print(f"\n{title}")
    for name, value in seconds.items():
        print(f"  {name:<58}{value * 1e3:10.3f} ms {value / seconds[base]:8.3f} x {base}", flush=True)


class Subject:
    """A model with gradients, and the ways to step it."""

    def __init__(self, name: str, device: str, dtype: torch.dtype = torch.float32):
        torch.manual_seed(0)
        self.model = timm.create_model(name).to(device, dtype)
        self.params = list(self.model.parameters())
        self._grads = [torch.randn_like(p) * 1e-2 for p in self.params]  # of a norm that gets clipped
        for param, grad in zip(self.params, self._grads, strict=True):
            param.grad = grad.clone()

    def refill(self) -> None:
        torch._foreach_copy_([p.grad for p in self.params], self._grads)

    def ours(self, *overrides: str) -> Run:
        cfg = hydra_optim.compose(["grouping=layer_decay", "schedule=constant", *overrides])
        return hydra_optim.build(cfg, self.model)[0].step

    def groups(self, decay: float) -> list[dict[str, Any]]:
        groups = timm.optim.param_groups_layer_decay(self.model, decay, self.model.no_weight_decay())
        return [{**group, "lr": 1e-3 * group["lr_scale"]} for group in groups]

    def timms(self, name: str, decay: float) -> Any:
        return timm.optim.create_optimizer_v2(self.model, name, lr=1e-3, weight_decay=decay, layer_decay=0.75)

    def clipped(self, optimizer: torch.optim.Optimizer) -> Run:
        return lambda: (clip_grad_norm_(self.params, 1.0), optimizer.step())

    def floor(self) -> Run:
        """AdamW with a clip moves 32 bytes a parameter, and an in-place add 12: this is scaled by 32 / 12."""
        return torch.no_grad()(lambda: torch._foreach_add_(self.params, self._grads, alpha=1e-9))

    def masters_by_hand(self) -> Run:
        masters = [p.detach().float() for p in self.params]
        weights = [p.detach().clone() for p in self.params]  # or ours would see them changed at every step
        optimizer = torch.optim.AdamW(masters, fused=True)

        @torch.no_grad()
        def step() -> None:
            for master, param in zip(masters, self.params, strict=True):
                master.grad = param.grad.float()
            clip_grad_norm_(masters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            torch._foreach_copy_(weights, masters)

        return step

    def races(self) -> dict[str, dict[str, Callable[[], Run]]]:
        """Each comparison's runs, unmade, since an optimizer's state is large."""
        adamw, sgd, clip = torch.optim.AdamW, torch.optim.SGD, "clip=global_norm"
        if self.params[0].dtype != torch.float32:
            return {
                "AdamW with clipping, bf16 weights and fp32 masters": {
                    "ours": lambda: self.ours(clip),
                    "by hand: copy, clip_grad_norm_, fused, copy back": self.masters_by_hand,
                }
            }
        return {
            "AdamW with clipping": {
                "ours": lambda: self.ours(clip),
                "one group a tensor, torch's default": lambda: self.clipped(
                    adamw([{"params": [p]} for p in self.params])
                ),
                "timm's default": lambda: self.clipped(self.timms("adamw", 0.05)),
                "torch's fused, by hand": lambda: self.clipped(adamw(self.groups(0.05), fused=True)),
                "the memory floor": self.floor,
            },
            "AdamW without clipping": {
                "ours": self.ours,
                "torch's fused, by hand": lambda: adamw(self.groups(0.05), fused=True).step,
            },
            "SGD with clipping": {
                "ours": lambda: self.ours("optimizer=sgd", "optimizer.lr=1e-3", "optimizer.weight_decay=1e-4", clip),
                "timm's default": lambda: self.clipped(self.timms("momentum", 1e-4)),
                "torch's fused, by hand": lambda: self.clipped(sgd(self.groups(1e-4), momentum=0.9, fused=True)),
            },
            "LAMB": {
                "ours": lambda: self.ours("optimizer=lamb"),
                "timm's": lambda: self.timms("lamb", 0.01).step,
            },
        }


def step(args: argparse.Namespace) -> None:
    for label, name in MODELS.items():
        for dtype in (torch.float32, torch.bfloat16):
            subject = Subject(name, args.device, dtype)
            for title, makers in subject.races().items():
                rounds = args.rounds * (4 if "without" in title else 1)  # it looks for 2%
                seconds = medians({key: make() for key, make in makers.items()}, rounds, subject.refill)
                if "the memory floor" in seconds:
                    seconds["the memory floor"] *= 32 / 12
                show(f"{label}: {title}", seconds)


def _bytes_beyond_state(make: Callable[[], Run], device: str) -> int:
    """The most that tensors took during two steps, less what stays as the optimizer's state."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        run: Any = make()
        run(), run()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes() if device in str(event.device_type()).lower() else 0
        peak = max(peak, held)
    scratch = getattr(getattr(run, "__self__", None), "_step", None)  # ours stays too, and is no state
    return peak - held + (scratch._scratch._bytes.numel() if scratch and scratch._scratch._bytes is not None else 0)


def memory(args: argparse.Namespace) -> None:
    for dtype in (torch.float32, torch.bfloat16):
        subject = Subject(MODELS["ViT-B"], args.device, dtype)
        largest = 4 * max(p.numel() for p in subject.params)
        for title, makers in subject.races().items():
            print(f"\nViT-B: {title}: peak memory beyond the state")
            for name, make in makers.items():
                if make != subject.floor:
                    subject.refill()
                    size = _bytes_beyond_state(make, args.device)
                    print(f"  {name:<58}{size / 1e6:10.1f} MB {size / largest:8.2f} x the largest tensor")


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.layers = nn.LayerNorm(4), nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))


def plan(args: argparse.Namespace) -> None:
    cfg, model = hydra_optim.compose(["grouping=layer_decay"]), timm.create_model(MODELS["ViT-B"])
    vit = hydra_optim.compose(["grouping=vit_layer_decay"])
    runs: dict[str, Run] = {
        "constructing": lambda: timm.create_model(MODELS["ViT-B"]),
        "planning, layer_decay": lambda: hydra_optim.plan(cfg, model),
        "planning, vit_layer_decay": lambda: hydra_optim.plan(vit, model),
    }
    show("Planning ViT-B", medians(runs, 7), "constructing")
    sizes = {f"{10 * n:,} tensors": nn.Sequential(*(_Block() for _ in range(n))) for n in (100, 1000)}
    runs = {name: functools.partial(hydra_optim.plan, cfg, net) for name, net in sizes.items()}
    show("Planning by size", medians(runs, args.rounds), "1,000 tensors")


def schedule(args: argparse.Namespace) -> None:
    with torch.device("meta"):
        model = timm.create_model(MODELS["ViT-B"])
    cfg = hydra_optim.compose(["grouping=layer_decay", "schedule=cosine", "schedule.warmup=10"])
    optimizer, ours = hydra_optim.build(cfg, model, total_steps=10**6)
    plain = torch.optim.SGD([{"params": group["params"]} for group in optimizer.param_groups])
    theirs = torch.optim.lr_scheduler.LambdaLR(plain, lambda t: 1 - t / 10**6)
    plain.step()
    runs: dict[str, Run] = {
        name: lambda scheduler=scheduler: [scheduler.step() for _ in range(1000)]  # type: ignore[misc]
        for name, scheduler in (("ours", ours), ("torch's LambdaLR, with a straight line", theirs))
    }
    show("1,000 scheduler steps on 28 groups", medians(runs, args.rounds))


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


def main() -> None:
    parts = {part.__name__: part for part in (step, memory, plan, schedule, sweep, data)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="all of them, if none is named")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="for step and memory; all there are by default")
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {list(parts)}")
    devices = [args.device] if args.device else ["cpu", "cuda"][: 1 + torch.cuda.is_available()]
    print(f"torch {torch.__version__}, timm {timm.__version__}, {platform.machine()}, {os.cpu_count()} cores")
    for name in args.parts or parts:
        for args.device in devices if name in ("step", "memory") else ["cpu"]:
            print(f"\n== {name} on {torch.cuda.get_device_name() if args.device == 'cuda' else 'the CPU'}")
            parts[name](args)


if __name__ == "__main__":
    main()
