"""This checkout's step against that of `--against FOLDER`. Each runs in a process of its own, and they take turns.

Run as a module, this file is that process. It reads a case, or a request for one step, from each line of its input.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from benchmarks.step import AVERAGE, CLIP, HOST_CASES, TINY, Subject, triton_without_launches
from benchmarks.timing import MODELS, medians_of, show

_SCRIPTS = Path(__file__).resolve().parents[1]
_STEP_CASES = {
    **HOST_CASES,
    "AdamW without clipping": ("float32", []),
    "AdamW with clip=adaptive": ("float32", ["clip=adaptive"]),
    "Lion with clipping": ("float32", ["optimizer=lion", CLIP]),
}
_OVERHEAD_CASES = {
    **_STEP_CASES,
    "RMSprop with clipping, bf16 weights and an average": ("bfloat16", ["optimizer=rmsprop", CLIP, AVERAGE]),
}


@contextmanager
def _process_in(checkout: Path) -> Iterator[Callable[[Any], float]]:
    """A function that sends a request to a process that imports hydra_optim from `checkout`."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(checkout), str(_SCRIPTS)])}
    command = [sys.executable, "-m", "benchmarks.step_against"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=checkout, env=environment, stdin=pipe, stdout=pipe, text=True) as process:
        pipes: Any = process

        def ask(request: Any) -> float:
            print(json.dumps(request), file=pipes.stdin, flush=True)
            if not (answer := pipes.stdout.readline()):
                raise SystemExit(f"The step failed in {checkout}.")
            return float(answer)

        yield ask


def _compare(args: argparse.Namespace, models: dict[str, str], cases: dict[str, Any], rounds: int, **how: bool) -> None:
    if not args.against:
        print("Give another checkout with --against.")
        return
    with _process_in(_SCRIPTS.parent) as ours, _process_in(Path(args.against).resolve()) as theirs:
        askers = {"ours": ours, args.against: theirs}
        for label, model in models.items():
            for title, (dtype, overrides) in cases.items():
                for ask in askers.values():
                    ask({"model": model, "device": args.device, "dtype": dtype, "overrides": overrides, **how})
                timers: Any = {name: lambda ask=ask: ask("step") for name, ask in askers.items()}
                show(f"{label}: {title}", medians_of(timers, rounds))


def step_against(args: argparse.Namespace) -> None:
    """Every kind of step that the other parts time."""
    _compare(args, MODELS, _STEP_CASES, args.rounds)


def host_share_against(args: argparse.Namespace) -> None:
    """The Python around Triton's launches, in CPU time. It doesn't depend on the parameters' sizes."""
    _compare(args, {"A tiny ViT": TINY}, HOST_CASES, 10 * args.rounds, in_cpu_time=True, stubs_triton=True)


def overhead_against(args: argparse.Namespace) -> None:
    """Many tiny parameters, whose step is nearly all Python, in CPU time."""
    _compare(args, {"A tiny ViT": TINY}, _OVERHEAD_CASES, 3 * args.rounds, in_cpu_time=True)


def _serve() -> None:
    with ExitStack() as stubs:
        for request in map(json.loads, sys.stdin):
            if request != "step":
                subject: Any = None  # frees the last case first
                step: Any = None
                stubs.close()
                overrides = request["overrides"]
                if request.get("stubs_triton"):
                    stubs.enter_context(triton_without_launches())
                    overrides.append("optimizer.backend=triton")
                subject = Subject(request["model"], request["device"], getattr(torch, request["dtype"]))
                step, refills = subject.ours(*overrides), not request.get("stubs_triton")
                clock = time.thread_time if request.get("in_cpu_time") else time.perf_counter
                wait = torch.cuda.synchronize if request["device"] == "cuda" else lambda: None
            if refills:
                subject.refill()
            wait()
            start = clock()
            step()
            wait()
            print(clock() - start, flush=True)


PARTS = [step_against, host_share_against, overhead_against]

if __name__ == "__main__":
    _serve()
