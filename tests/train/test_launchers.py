"""Hydra's joblib and submitit launchers and its Optuna sweeper, for real."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import joblib
import psutil
import pytest
import torch
import yaml
from filelock import FileLock

from hydra_optim import locks
from hydra_optim.runs import machine
from tests.commands import (
    TINY,
    TRAIN,
    assert_same_run,
    call,
    environment,
    python,
    result,
    rows,
    sweep,
    train,
    wait_until,
)
from tests.sweeps.support import summary


@pytest.mark.zoo
def test_joblib_shares_out_the_cores_under_halving_and_survives_a_failure(tmp_path):
    swept = "hydra/launcher=parallel", "hydra/sweeper=halving", "optimizer.lr=-1,0.01,0.001", "hydra.sweep.dir=sweep"
    done = python(TRAIN, "-m", *TINY, *swept, cwd=tmp_path, status=1)
    assert [row["status"] for row in summary(tmp_path / "sweep")] == ["failed", "stopped", "finished"]
    job, threads = tmp_path / "sweep" / "optimizer.lr=0.01", max(1, joblib.cpu_count() // 2)
    assert result(job)["threads"] == threads and f"train.threads={threads}" in done.stdout
    assert "Traceback" not in done.stderr
    train(tmp_path / "alone", *TINY, "optimizer.lr=0.01", f"train.threads={threads}")
    assert_same_run(job, tmp_path / "alone")


def test_a_worker_takes_a_free_gpu_and_keeps_it(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", (current := []).append)
    first_slot = tmp_path / ".slots" / socket.gethostname() / "0"

    def run_job():
        with ExitStack() as stack:
            return machine.take_share(SimpleNamespace(parallel=2, sweep=tmp_path), stack)

    with FileLock(first_slot):  # another worker's
        devices = [run_job()]
    devices.append(run_job())
    assert [device.index for device in devices] == [1, 1] and current == devices
    assert locks.is_held(first_slot.with_name("1"))


def test_parallel_jobs_share_a_containers_quota(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(os.path, "exists", lambda path: path == "/sys/fs/cgroup/cpu.max")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    threads = []
    for quota in ("200000 100000", "max 100000"):
        with ExitStack() as stack, mock.patch("builtins.open", mock.mock_open(read_data=quota)):
            machine.take_share(SimpleNamespace(parallel=2, sweep=tmp_path), stack)
            threads.append(torch.get_num_threads())
    assert threads == [1, 8]


@pytest.mark.zoo
def test_a_preempted_submitit_job_saves_and_goes_on(tmp_path):
    job = *TINY, "train.epochs=15", "train.checkpoint_every=100%"
    command = [sys.executable, TRAIN, "-m", *job, "hydra/launcher=submitit_local", "hydra.sweep.dir=sweep"]
    folder = tmp_path / "sweep" / "job"
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), stdout=subprocess.DEVNULL) as launcher:
        wait_until(lambda: rows(folder) or launcher.poll() is not None)
        children = psutil.Process(launcher.pid).children(recursive=True)
        (task,) = [child for child in children if "submitit.core._submit" in child.cmdline()]
        task.send_signal(signal.SIGTERM), task.send_signal(signal.SIGUSR2)  # as Slurm does
        assert launcher.wait(300) == 0
    log = (folder / "train.log").read_text()
    assert "Stopped at update" in log and "Resuming" in log
    train(tmp_path / "alone", *job)
    assert_same_run(folder, tmp_path / "alone")


def test_the_slurm_config_composes():
    launcher = yaml.safe_load(call("train", "hydra/launcher=slurm", "--cfg", "hydra").out)["hydra"]["launcher"]
    assert launcher["_target_"].endswith("SlurmLauncher") and launcher["max_num_timeout"] > 0


@pytest.mark.zoo
@pytest.mark.filterwarnings("ignore")
def test_optuna_searches_decay_and_rate(tmp_path):
    job = "grouping=layer_decay", "train.epochs=1", "data.test_fraction=0.75", "data.val_fraction=0.1"
    sweep(tmp_path, *job, "hydra/sweeper=search", "hydra.sweeper.n_trials=5")
    found = summary(tmp_path)
    assert len({row["optimizer.lr"] for row in found}) == len({row["grouping.layer_decay"] for row in found}) == 5
    best = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert best["best_value"] == max(float(row["val_accuracy"]) for row in found)
