"""A file system without `flock`, on which a job was killed on another node."""

import errno
import fcntl
import os
import socket
import threading
import time

import pytest

from hydra_optim import locks
from hydra_optim.sweeps.result import Result
from tests.commands import result
from tests.sweeps.support import scripted, sweep


@pytest.fixture(autouse=True)
def _no_flock(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1)


def leave_lease_of_another_node(path, age):
    lease = path.with_name(f"{path.name}.lease")
    with locks.holding(path):
        text = lease.read_text()
    assert socket.gethostname() in text
    lease.write_text(text.replace(socket.gethostname(), "another-node"))
    os.utime(lease, (time.time() - age,) * 2)


def test_a_live_lease_outlasts_its_duration(tmp_path):
    with locks.holding(tmp_path / "lock"):
        with pytest.raises(locks.Timeout):
            locks.acquire(tmp_path / "lock", timeout=1.5)
        assert locks.is_held(tmp_path / "lock")
    assert not locks.is_held(tmp_path / "lock") and "filelock-lease" not in str(threading.enumerate())


def test_a_relaunch_says_what_it_waits_for_and_goes_on(tmp_path):
    sweep(tmp_path, "x=1", function=scripted(lambda cfg, epoch: 1 / (1 - epoch)), status=1)
    job = tmp_path / "job"
    (job / "result.json").write_text((job / "result.json").read_text().replace('"failed"', '"running"'))
    leave_lease_of_another_node(job / ".lock", age=5)
    assert Result.read(job).status == "killed"
    said = sweep(tmp_path, "x=1", function=scripted(lambda cfg, epoch: 0.5)).out
    assert "Waiting 1 s" in said and ".lock.lease" in said and "Resuming" in said
    assert result(job)["status"] == "finished"
