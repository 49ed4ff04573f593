"""Successive halving and the range test, judged against full grids. It takes about an hour, so it runs only by name."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SCRIPTS = Path(__file__).parents[1]
SEEDS = (0, 1, 2)


@dataclass
class Task:
    command: list[str]
    seed_key: str
    lrs: list[float]
    decays: list[float]

    def sweep(self, folder: Path, *overrides: str) -> list[dict[str, Any]]:
        """Finished jobs are skipped, so a folder that is given again costs nothing."""
        words = [*self.command, "-m", "hydra/launcher=parallel", *overrides, f"hydra.sweep.dir={folder}"]
        subprocess.run([sys.executable, *words, "--keep-checkpoints=0"], capture_output=True)
        results = [json.loads(path.read_text()) for path in folder.glob("*/result.json")]
        if failed := [result["reason"] for result in results if result["status"] == "failed"]:
            raise SystemExit(failed[0])
        return results

    def grid(self) -> list[str]:
        return [f"optimizer.lr={_listed(self.lrs)}", f"grouping.layer_decay={_listed(self.decays)}"]


TASKS = {
    "dinov2": Task(
        [str(SCRIPTS / "train.py"), f"--config-dir={SCRIPTS / 'examples/conf'}", "--config-name=dinov2_digits"],
        "train.seed",
        lrs=[1.25e-5 * 2**power for power in range(9)],
        decays=[0.55, 0.75, 1.0],
    ),
    "vit_mini": Task(
        [str(SCRIPTS / "train.py"), f"--config-dir={SCRIPTS / 'examples/conf'}", "--config-name=vit_digits"],
        "train.seed",
        lrs=[1e-4 * 2**power for power in range(9)],
        decays=[0.55, 0.75, 1.0],
    ),
}


def _listed(values: Any) -> str:
    return ",".join(f"{value:g}" for value in values)


def _best(results: list[dict[str, Any]]) -> tuple[float, float]:
    """The learning rate and the layer decay of the best finished job."""
    finished = [result for result in results if result["status"] == "finished"]
    config = max(finished, key=lambda result: (result["val_accuracy"], -result["val_loss"]))["config"]
    return config["optimizer"]["lr"], config["grouping"]["layer_decay"]


def _over_seeds(task: Task, folder: Path, lr: float, decay: float) -> str:
    setting = f"optimizer.lr={lr:g}", f"grouping.layer_decay={decay:g}"
    results = task.sweep(
        folder / ",".join(setting).replace("=", "_").replace(",", "_"), *setting, f"{task.seed_key}={_listed(SEEDS)}"
    )
    scores = [result["val_accuracy"] for result in results]
    return (
        f"{' '.join(setting)}: {statistics.fmean(scores):.4f} ± {statistics.stdev(scores):.4f} over {len(scores)} seeds"
    )


def _suggested_lr(task: Task, folder: Path, decay: float) -> float | None:
    if not (folder / "find_lr.json").exists():
        words = [*task.command, "--find-lr", f"grouping.layer_decay={decay}", f"hydra.run.dir={folder}"]
        subprocess.run([sys.executable, *words], capture_output=True, check=True)
    return json.loads((folder / "find_lr.json").read_text())["suggestion"]


def halving(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for name, task in TASKS.items():
            folder = Path(args.folder or scratch, name)
            full = task.sweep(folder / "grid", *task.grid())
            halved = task.sweep(folder / "halving", *task.grid(), "hydra/sweeper=halving")
            share = sum(result["updates"] for result in halved) / (len(full) * max(r["updates"] for r in full))
            best_lr, best_decay = _best(full)
            print(f"\n{name}: {len(full)} settings\n  halving used {share:.1%} of the grid's updates")
            print(f"  the grid's best:  {_over_seeds(task, folder, best_lr, best_decay)}")
            print(f"  halving's choice: {_over_seeds(task, folder, *_best(halved))}")
            suggestion = _suggested_lr(task, folder / "find_lr", best_decay)
            if suggestion is None:
                print("  the range test has no suggestion")
            else:
                print(
                    f"  the range test suggests {suggestion:.2g}, {suggestion / best_lr:.2f} x the grid's best",
                    flush=True,
                )


PARTS_BY_NAME_ONLY = [halving]
