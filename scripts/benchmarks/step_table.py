"""The step on a GPU beside its peers, as Markdown. scripts/gpu.py runs this as a module, with the device's name."""

import sys
from collections.abc import Callable
from importlib import metadata

import torch

from benchmarks.step import ADAMW_BYTES_OVER_ADD, FLOOR, TINY, Subject, kernel_seconds
from benchmarks.timing import MODELS, Run, medians

_ROUNDS = 25
_PACKAGES = ("torch", "triton", "timm", "bitsandbytes", "torchao", "torch-optimi", "flashoptim")
_COLUMNS = ("model", "step", "by", "ms", "over ours", "kernels, ms", "launches", "bytes a parameter")


def _print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _version_of(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _print_race(label: str, title: str, subject: Subject, makers: dict[str, Callable[[], Run]]) -> None:
    on_gpu = subject.params[0].is_cuda
    weights_and_gradients = 2 * sum(param.nbytes for param in subject.params)
    runs, sizes, failures = {}, {}, {}
    for name, make in makers.items():
        subject.refill()
        before = torch.cuda.memory_allocated()
        try:
            run = make()
            run()
        except Exception as error:  # another package's fault shouldn't cost the table
            if name == "ours":
                raise
            failures[name] = type(error).__name__
            print(f"{name}: {error}", file=sys.stderr)
            continue
        runs[name], sizes[name] = run, weights_and_gradients + torch.cuda.memory_allocated() - before

    ours = runs["ours"].__self__  # type: ignore[attr-defined]
    if on_gpu and ours.backend != "triton":
        raise SystemExit(f"Triton's kernels don't run: {ours}")
    seconds = medians(runs, _ROUNDS if on_gpu else 1, subject.refill)
    for name, run in runs.items():
        scale = ADAMW_BYTES_OVER_ADD if name == FLOOR else 1
        cells = [f"{seconds[name] * scale * 1e3:.2f}", f"{seconds[name] * scale / seconds['ours']:.2f}", "", "", ""]
        if on_gpu:
            subject.refill()
            kernels = kernel_seconds(run)
            cells[2] = f"{sum(kernels) * scale * 1e3:.2f}"
            if name != FLOOR:
                cells[3:] = str(len(kernels)), f"{sizes[name] / sum(map(torch.numel, subject.params)):.2f}"
        _print_row(label, title, name, *cells)
    for name, failure in failures.items():
        _print_row(label, title, name, f"failed: {failure}", "", "", "", "")


def print_table(device: str) -> None:
    """On the CPU this is a rehearsal, with a tiny model and nothing compiled, whose figures mean nothing."""
    models = MODELS if device == "cuda" else {"a tiny ViT": TINY}
    hardware = torch.cuda.get_device_name() if device == "cuda" else "A rehearsal on the CPU"
    print(f"{hardware}; {', '.join(map(_version_of, _PACKAGES))}.\n")
    _print_row(*_COLUMNS)
    _print_row(*["---"] * len(_COLUMNS))
    for label, model in models.items():
        for dtype in (torch.float32, torch.bfloat16):
            subject = Subject(model, device, dtype)
            for title, makers in subject.races().items():
                _print_race(label, title, subject, makers)

    # Last, and on one model, since torchao compiles for each shape.
    label, model = next(iter(models.items()))
    subject = Subject(model, device, torch.bfloat16)
    with torch.compiler.set_stance("default" if device == "cuda" else "force_eager"):
        for title, makers in subject.small_state_races().items():
            _print_race(label, title, subject, makers)


if __name__ == "__main__":
    print_table(sys.argv[1])
