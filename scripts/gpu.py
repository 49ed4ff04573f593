"""`make gpu`: the step's benchmark as a table for docs/figures.md, and then the CUDA tests. It needs no network."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch

_ROOT = Path(__file__).resolve().parents[1]
_TESTS = ["tests/optimizers/test_triton.py", "tests/optimizers/test_step.py"]
_ON_A_GPU = "(test_triton or cuda) and not variants_compile"
_BENCHMARK_SECONDS, _TEST_SECONDS = 300, 280  # together, under ten minutes


def _succeeds(title: str, arguments: list[str], seconds: int) -> bool:
    """Run Python in a process of its own, since a faulty kernel ruins its process's CUDA context."""
    print(f"\n== {title}\n", flush=True)
    paths = [str(_ROOT), str(_ROOT / "scripts"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(paths)}
    environment.pop("TRITON_INTERPRET", None)
    try:
        return not subprocess.run([sys.executable, *arguments], cwd=_ROOT, env=environment, timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        print(f"\nStopped after {seconds} seconds. What was compiled is cached, so a second run gets further.")
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with a tiny model")
    rehearses = parser.parse_args().rehearse
    if not rehearses and not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} finds no CUDA device. --rehearse runs what it can without one.")
    tests = ["-m", "pytest", "-q", *_TESTS, "-k", _ON_A_GPU, *(["-m", "not zoo"] if rehearses else [])]
    benchmark = ["-m", "benchmarks.step_table", "cpu" if rehearses else "cuda"]
    parts = {"the benchmark": (benchmark, _BENCHMARK_SECONDS), "the tests": (tests, _TEST_SECONDS)}
    if failed := [title for title, part in parts.items() if not _succeeds(title, *part)]:
        raise SystemExit(f"Failed: {' and '.join(failed)}.")


if __name__ == "__main__":
    main()
