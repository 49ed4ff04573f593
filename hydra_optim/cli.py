"""The trainer's commands, and the report's. Nothing here loads torch before a job starts."""

import argparse
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

import hydra_optim
from hydra_optim.config.messages import short_errors
from hydra_optim.errors import RunError
from hydra_optim.train.keys import IGNORED_KEYS


def train() -> None:
    """`hydra-optim-train`"""
    if "--find-lr" in sys.argv:
        sys.argv.remove("--find-lr")
        _launch("train", preview="find_lr")
    else:
        _launch("train")


def explain() -> None:
    """`hydra-optim-explain`"""
    _launch("explain", preview="explain")


def _launch(config_name: str, preview: str | None = None) -> None:
    """`preview` names the job to run in place of training. It runs under `--explain`, which changes no run."""

    @hydra_optim.main(
        "pkg://hydra_optim.conf",
        config_name,
        metric="val_accuracy",
        mode="max",
        tie_break="val_loss",
        seed="train.seed",
        ignore=IGNORED_KEYS,
        resume="train.resume",
    )
    def job(cfg: DictConfig, run: Any) -> None:
        _require_train_extra()
        from hydra_optim.train import jobs

        function = getattr(jobs, preview or "explain") if run.explaining else jobs.train
        try:
            function(cfg, run)
        except OSError as error:
            raise RunError(str(error)) from error

    _import_from_working_folder()
    if preview:
        sys.argv.insert(1, "--explain")
    job()


def evaluate() -> None:
    """`hydra-optim-evaluate`"""
    parser = argparse.ArgumentParser(description="Score a run of hydra-optim-train on other images, or export it.")
    parser.add_argument("run", metavar="RUN", type=Path, help="a run's folder, for its best.pt; or a checkpoint")
    images = "one folder a class; by default, the test split of the run's own data"
    parser.add_argument("images", metavar="IMAGES", type=Path, nargs="?", help=images)
    parser.add_argument("--export", metavar="DIR", type=Path, help="write model.safetensors and config.json here")
    parser.add_argument("--device", default="auto", help="as train.device")
    arguments = parser.parse_args()
    with short_errors():
        _require_train_extra()
        _import_from_working_folder()
        from hydra_optim.train.trained_model import evaluate_and_export

        evaluate_and_export(arguments.run, arguments.images, arguments.export, arguments.device)


def report() -> None:
    """`hydra-optim-report`"""
    parser = argparse.ArgumentParser(description="Rebuild a sweep's ranking, summary.csv and report.html.")
    folders = "a sweep's folder; it may still be running. Several are ranked together"
    parser.add_argument("folders", metavar="DIR", type=Path, nargs="+", help=folders)
    by = "also show the best setting at each value of this key or config group, or of several with commas"
    parser.add_argument("--by", metavar="KEY", action="extend", type=lambda keys: keys.split(","), default=[], help=by)
    save_best = "write the best setting as an experiment file, such as conf/experiment/best.yaml"
    parser.add_argument("--save-best", metavar="FILE", type=Path, help=save_best)
    arguments = parser.parse_intermixed_args()
    with short_errors():
        from hydra_optim.report.summary import summarise

        print(summarise(*arguments.folders, by=arguments.by, save_best=arguments.save_best))


def _import_from_working_folder() -> None:
    """Let a user's `_target_` name a module in the working folder."""
    if "" not in sys.path and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def _require_train_extra() -> None:
    modules = ("sklearn", "PIL", "safetensors")
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise RunError(
            f"This command needs hydra-optim's extra `train` ({', '.join(missing)} missing). In the project's "
            "folder, run: pip install '.[train]'"
        )
