"""The benchmark. Every figure is a ratio of medians, taken in turns within one run."""

import argparse
import importlib
import os
import pkgutil
import platform
from collections.abc import Callable

import benchmarks
import timm
import timm.optim
import torch


def find_parts() -> dict[str, Callable[[argparse.Namespace], None]]:
    parts = {}
    for found in pkgutil.iter_modules(benchmarks.__path__):
        module = importlib.import_module(f"benchmarks.{found.name}")
        parts.update({part.__name__: part for part in getattr(module, "PARTS", ())})
    return parts


def main() -> None:
    parts = find_parts()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all of them, if none is named")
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
