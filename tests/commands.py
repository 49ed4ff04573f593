"""Running the commands: in this process where that will do, since importing torch takes seconds."""

import contextlib
import io
import json
import logging
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy
import torch

from hydra_optim import cli
from hydra_optim.errors import ConfigWarning

ROOT = Path(__file__).parents[1]
TRAIN = str(ROOT / "scripts" / "train.py")
TINY = [
    "train.device=cpu",
    "model=custom",
    "model._target_=tests.helpers.Tiny",
    "data.image_size=8",
    "train.epochs=2",
    "train.batch_size=144",
]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def call(command, *arguments):
    return call_function(getattr(cli, command), f"hydra-optim-{command}", *arguments)


def call_function(function, program, *arguments):
    out, err, status, root = io.StringIO(), io.StringIO(), 0, logging.getLogger()
    with (
        mock.patch.object(sys, "argv", [program, *map(str, arguments)]),
        mock.patch.object(root, "handlers", []),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("always", ConfigWarning)  # an app logs them
        try:
            function()
        except SystemExit as stop:
            status = stop.code
    return Outcome(status, out.getvalue(), err.getvalue())


def train(folder, *overrides, status=0):
    outcome = call("train", *overrides, f"hydra.run.dir={folder}")
    assert outcome.status == status, outcome.out + outcome.err
    return outcome


def sweep(folder, *overrides, status=0):
    outcome = call("train", "-m", *overrides, f"hydra.sweep.dir={folder}")
    assert outcome.status == status, outcome.out + outcome.err
    return outcome


def environment():
    folders = [str(ROOT), str(ROOT / "tests" / "startup")]
    if inherited := os.environ.get("PYTHONPATH"):
        folders.append(inherited)
    return {**os.environ, "PYTHONPATH": os.pathsep.join(folders)}


def python(*arguments, status=0, **keys):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=environment(),
        timeout=400,
        **keys,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*arguments, **keys):
    launch = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    )
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        return python(*launch, *arguments, **keys)


def _child(arguments, log, prepare, program):
    os.setpgrp()
    sys.stdout = sys.stderr = open(log, "w", buffering=1)  # noqa: SIM115
    sys.argv = ["hydra-optim-train", *arguments]
    if prepare:
        prepare()
    program()


def start(arguments, log, prepare=None, program=cli.train):
    """The trainer, or another app, as a real process, forked from one that has done its imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "tests.commands",
            "tests.helpers",
            "hydra_optim.train.jobs",
            "hydra_optim.runs.execution",
            "sklearn.datasets",
            "torch._dynamo",
        ]
    )
    process = context.Process(target=_child, args=([str(argument) for argument in arguments], log, prepare, program))
    process.start()
    return process


def die_at(name, count):
    """Kill this process just before its `count`th call of `os.fsync` or `os.replace`."""
    original, calls = getattr(os, name), iter(range(1, 10**6))
    setattr(
        os,
        name,
        lambda *args: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == count else original(*args),
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix not in (".log", "")}


def wait_until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def result(folder):
    return json.loads((folder / "result.json").read_text())


def rows(folder):
    path = folder / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def checkpoint(folder, name="last.pt"):
    return torch.load(folder / name, weights_only=True)


def assert_same_run(one, other):
    """Bit for bit."""
    assert (one / "metrics.jsonl").read_bytes() == (other / "metrics.jsonl").read_bytes()
    assert result(one)["val_loss"] == result(other)["val_loss"]
    for name in ("last.pt", "best.pt"):
        a, b = checkpoint(one, name), checkpoint(other, name)
        torch.testing.assert_close(
            [a["model"], a["optimizer"]["state"]], [b["model"], b["optimizer"]["state"]], rtol=0, atol=0
        )
        assert a["optimizer"]["param_groups"] == b["optimizer"]["param_groups"]
        assert [a[key] for key in ("scheduler", "scaler", "progress")] == [
            b[key] for key in ("scheduler", "scaler", "progress")
        ]


def write_images(root, classes=("cat", "dog", "eel"), count=10, side=16):
    """Noise, tinted by class."""
    from PIL import Image

    draw = numpy.random.default_rng(0)
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for at in range(count):
            pixels = draw.integers(0, 100, (side, side, 3), dtype="uint8")
            pixels[..., label % 3] += 150
            Image.fromarray(pixels).save(root / name / f"{at}.png")
    return root
