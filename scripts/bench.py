"""The benchmark. Every figure is a ratio of medians, taken in turns within one run."""

import argparse
import importlib
import os
import pkgutil
import platform
from collections.abc import Callable

import benchmarks
import timm
import torch

_ON_EVERY_DEVICE = ("step", "step_swin", "step_against", "step_extras", "training_step", "memory")


def find_parts(listed_in: str) -> dict[str, Callable[[argparse.Namespace], None]]:
    """The functions, by name, that the modules of `benchmarks/` have in their list called `listed_in`."""
    parts = {}
    for found in pkgutil.iter_modules(benchmarks.__path__):
        module = importlib.import_module(f"benchmarks.{found.name}")
        parts.update({part.__name__: part for part in getattr(module, listed_in, ())})
    return parts


def main() -> None:
    usual, slow = find_parts("PARTS"), find_parts("PARTS_BY_NAME_ONLY")
    parts = {**usual, **slow}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default {', '.join(usual)}; only by name: {', '.join(slow)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="for the optimizer's step; by default all there are")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--folder", help="keep the sweeps of `halving` and `grids` here, to go on after a break")
    parser.add_argument("--against", metavar="FOLDER", help="another checkout, whose step takes turns with this one's")
    args = parser.parse_args()
    if args.against and not os.path.isdir(os.path.join(args.against, "hydra_optim")):
        parser.error(f"--against={args.against} has no folder hydra_optim")
    if unknown := set(args.parts) - set(parts):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {list(parts)}")
    available = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    devices = [args.device] if args.device else available

    print(f"torch {torch.__version__}, timm {timm.__version__}, {platform.machine()}, {os.cpu_count()} cores")
    for name in args.parts or usual:
        part_devices = devices if name in _ON_EVERY_DEVICE else ["cpu"]
        for device in part_devices:
            args.device = device
            device_name = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
            print(f"\n== {name} on {device_name}", flush=True)
            parts[name](args)


if __name__ == "__main__":
    main()
