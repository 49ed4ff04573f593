"""Signals that ask a run to stop."""

import os
import shlex
import signal
import sys
import threading
import time
from unittest import mock

import pytest

from hydra_optim.runs import signals
from tests.commands import checkpoint, result
from tests.runs import apps
from tests.runs.apps import Problem, assert_same_run, launch, once


def signalled(number, sleep=0):
    def function(cfg, run):
        problem = Problem(cfg, run)
        run.log(first_loss=problem.loss())
        for epoch in run.epochs(cfg.epochs):
            if epoch == 1:
                os.kill(os.getpid(), number)
            problem.train_epoch()
            time.sleep(sleep * epoch)
            run.log(val_loss=problem.loss(), lr=problem.scheduler.get_last_lr()[0])

    return function


def test_sigterm_saves_at_the_end_of_the_epoch_and_says_how_to_go_on(unbroken, tmp_path):
    said = once(tmp_path, function=signalled(signal.SIGTERM), status=143).out
    assert result(tmp_path)["status"] == "interrupted" and checkpoint(tmp_path)["run"]["done"] == 2
    command = shlex.split(said.split("To go on:")[1])
    assert command[:2] == ["python", "app.py"]
    launch(apps.regression, *command[2:])
    assert_same_run(tmp_path, unbroken)


def test_an_epoch_that_outlasts_the_grace_period_is_given_up(unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.2)
    said = once(tmp_path, function=signalled(signal.SIGINT, sleep=100), status=130).out
    assert "no time to reach the next checkpoint" in said and checkpoint(tmp_path)["run"]["done"] == 1
    once(tmp_path)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("in_slurm", "number", "seconds"),
    [(False, signal.SIGTERM, [20]), (True, signal.SIGTERM, []), (True, signal.SIGUSR2, [100])],
)
def test_under_slurm_a_run_uses_the_time_that_it_has(in_slurm, number, seconds, tmp_path, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    if in_slurm:
        monkeypatch.setenv("SLURM_JOB_ID", "1")
    saved_when_requeued = []

    def requeue(*_):
        saved_when_requeued.append(checkpoint(tmp_path)["run"]["done"])
        sys.exit(143)

    before = signal.signal(signal.SIGUSR2, requeue)
    with mock.patch.object(threading, "Timer") as timer:
        once(tmp_path, function=signalled(number), status=143)
    signal.signal(signal.SIGUSR2, before)
    assert [call.args[0] for call in timer.call_args_list] == seconds
    assert saved_when_requeued == ([2] if number == signal.SIGUSR2 else [])


def test_on_windows_giving_up_goes_through_the_handler(monkeypatch):
    monkeypatch.setattr(signals, "GRACE_SECONDS", 0)
    monkeypatch.setattr(signals, "sys", mock.Mock(platform="win32"))
    monkeypatch.setattr(os, "kill", None)  # there it ends the process at once
    report = mock.Mock()
    with pytest.raises(signals.Stopped) as stopped, signals.Signals(report, 120):
        signal.raise_signal(signal.SIGINT)
        for _ in range(2000):
            time.sleep(0.01)
    assert stopped.value.code == 130 and report.call_count == 1
