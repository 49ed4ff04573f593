"""Successive halving and the range test, judged against full grids. It is slow, so it runs only by name."""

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
SEEDS = "train.seed=0,1,2"
DECAYS = "grouping.layer_decay=0.55,0.75,1.0"


@dataclass
class Task:
    command: list[str]
    lrs: list[float]

    def sweep(self, folder: Path, *overrides: str) -> list[dict[str, Any]]:
        """Finished jobs are skipped, so a folder that is given again costs nothing."""
        words = [*self.command, "-m", "hydra/launcher=parallel", *overrides, f"hydra.sweep.dir={folder}"]
        subprocess.run([sys.executable, *words], capture_output=True)
        results = [json.loads(path.read_text()) for path in folder.glob("*/result.json")]
        if failed := [result["reason"] for result in results if result["status"] == "failed"]:
            raise SystemExit(failed[0])
        return results


TASKS = {
    "dinov2": Task(
        [str(SCRIPTS / "train.py"), f"--config-dir={SCRIPTS / 'examples/conf'}", "--config-name=dinov2_digits"],
        lrs=[1.25e-5 * 2**power for power in range(9)],
    ),
    "vit_mini": Task(
        [str(SCRIPTS / "train.py"), f"--config-dir={SCRIPTS / 'examples/conf'}", "--config-name=vit_digits"],
        lrs=[1e-4 * 2**power for power in range(9)],
    ),
}


def _best(results: list[dict[str, Any]]) -> tuple[float, float]:
    """The learning rate and the layer decay of the best finished job with the first seed."""
    finished = [
        result for result in results if result["status"] == "finished" and not result["config"]["train"]["seed"]
    ]
    return _setting_of(max(finished, key=lambda result: (result["val_accuracy"], -result["val_loss"])))


def _setting_of(result: dict[str, Any]) -> tuple[float, float]:
    return result["config"]["optimizer"]["lr"], result["config"]["grouping"]["layer_decay"]


def _over_seeds(task: Task, sweep: Path, setting: tuple[float, float]) -> str:
    overrides = f"optimizer.lr={setting[0]:g}", f"grouping.layer_decay={setting[1]:g}"
    results = task.sweep(sweep, *overrides, SEEDS, "--keep-checkpoints=0")
    scores = [result["val_accuracy"] for result in results if _setting_of(result) == setting]
    return f"{' '.join(overrides)}: {statistics.fmean(scores):.4f} ± {statistics.stdev(scores):.4f} over 3 seeds"


def _suggested_lr(task: Task, folder: Path, decay: float) -> float | None:
    if not (folder / "find_lr.json").exists():
        words = [*task.command, "--find-lr", f"grouping.layer_decay={decay}", f"hydra.run.dir={folder}"]
        subprocess.run([sys.executable, *words], capture_output=True, check=True)
    return json.loads((folder / "find_lr.json").read_text())["suggestion"]


def _judge(task: Task, folder: Path) -> None:
    """Run halving, then the full grid. The grid resumes halving's checkpoints, which changes none of its results."""
    sweep, after_halving = folder / "sweep", folder / "halving.json"
    lrs = ",".join(f"{lr:g}" for lr in task.lrs)
    grid = f"optimizer.lr={lrs}", DECAYS, "train.seed=0"
    if not after_halving.exists():
        after_halving.write_text(json.dumps(task.sweep(sweep, *grid, "hydra/sweeper=halving")))
    halved = json.loads(after_halving.read_text())
    full = task.sweep(sweep, *grid, "--keep-checkpoints=0")

    updates = [result["updates"] for result in halved]
    best = _best(full)
    share_used = sum(updates) / (len(updates) * max(updates))
    print(f"  halving used {share_used:.1%} of the updates of {len(updates)} settings")
    print(f"  the grid's best:  {_over_seeds(task, sweep, best)}")
    print(f"  halving's choice: {_over_seeds(task, sweep, _best(halved))}")
    suggestion = _suggested_lr(task, folder / "find_lr", best[1])
    if suggestion is None:
        print("  the range test has no suggestion")
    else:
        print(f"  the range test suggests {suggestion:.2g}, {suggestion / best[0]:.2f} x the grid's best")


def halving(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for name, task in TASKS.items():
            print(f"\n{name}", flush=True)
            _judge(task, Path(args.folder or scratch, name))


PARTS_BY_NAME_ONLY = [halving]
