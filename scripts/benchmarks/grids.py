"""Records the full grids that the part `search` replays: each job's validation curve, in grids.jsonl."""

import argparse
import json
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from hydra_optim import files

RECORDED = Path(__file__).with_suffix(".jsonl")
_SCRIPTS = Path(__file__).parents[1]
_TRAINER = [str(_SCRIPTS / "train.py"), f"--config-dir={_SCRIPTS / 'examples/conf'}"]
_DECAYS = "grouping.layer_decay=0.55,0.75,1.0"


def _sweep(command: list[str], folder: Path, *overrides: str) -> list[dict[str, Any]]:
    """The curves of all jobs in the folder. Finished jobs are skipped, so a recording can go on after a break."""
    with mock.patch.object(sys, "argv", [*command, "-m", "--keep-checkpoints=0", *overrides]):
        sys.argv.append(f"hydra.sweep.dir={folder}")
        runpy.run_path(command[0], run_name="__main__")
    return [_curves(path.parent) for path in sorted(folder.glob(f"*/{files.RESULT}"))]


def _curves(folder: Path) -> dict[str, Any]:
    config = json.loads((folder / files.RESULT).read_text())["config"]
    rows = [row for row in files.read_rows(folder / files.METRICS) if row["kind"] == "epoch"]
    return {
        "lr": config["optimizer"]["lr"],
        "layer_decay": config["grouping"]["layer_decay"],
        "seed": config.get("train", config)["seed"],
        "accuracy": [round(row["val_accuracy"], 4) for row in rows],
        "loss": [round(row["val_loss"], 4) for row in rows],
    }


def _record(command: list[str], folder: Path, lowest_lr: float, seed_key: str) -> list[dict[str, Any]]:
    """9 learning rates and 3 layer decays with one seed, and then two more seeds of the best."""
    lrs = ",".join(f"{lowest_lr * 2**power:g}" for power in range(9))
    jobs = _sweep(command, folder, f"optimizer.lr={lrs}", _DECAYS, f"{seed_key}=0")
    best = max((job for job in jobs if job["seed"] == 0), key=lambda job: (job["accuracy"][-1], -job["loss"][-1]))
    setting = f"optimizer.lr={best['lr']}", f"grouping.layer_decay={best['layer_decay']}"
    return _sweep(command, folder, *setting, f"{seed_key}=1,2")


def _first_layer_of_minilm(folder: Path) -> Path:
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    AutoModel.from_pretrained(name, num_hidden_layers=1).save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


def grids(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(args.folder or scratch)
        text = [str(_SCRIPTS / "examples/text_classifier.py"), f"encoder={_first_layer_of_minilm(folder / 'minilm')}"]
        text += ["epochs=5", "per_class=80", "grouping.freeze=['*.word_embeddings.*']"]
        tasks = {
            "vit_mini": ([*_TRAINER, "--config-name=vit_digits"], 1e-4, "train.seed"),
            "dinov2": ([*_TRAINER, "--config-name=dinov2_digits", "+model.num_hidden_layers=3"], 1.25e-5, "train.seed"),
            "text": (text, 1e-4, "seed"),
        }
        lines = []
        for name, (command, lowest_lr, seed_key) in tasks.items():
            lines += [json.dumps({"task": name, **job}) for job in _record(command, folder / name, lowest_lr, seed_key)]
        RECORDED.write_text("\n".join(lines) + "\n")


PARTS_BY_NAME_ONLY = [grids]
