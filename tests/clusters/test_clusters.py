"""Sweeps whose jobs run in other processes: on a real Slurm, on a local Ray, and on joblib."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.commands import python, result, wait_until
from tests.sweeps.support import ends

pytestmark = pytest.mark.zoo

APP = Path(__file__).with_name("app.py")
SWEEP = APP, "-m", "hydra.sweep.dir=sweep"
HALVING = "hydra/sweeper=halving", "hydra.sweeper.rungs=[0.5]"
SEARCH = "hydra/sweeper=search", "~hydra.sweeper.params", "hydra.sweeper.rungs=[0.5]"
SLURM = "hydra/launcher=slurm", "hydra.launcher.gpus_per_node=null", "hydra.launcher.cpus_per_task=1"
FOLDER = Path("sweep")


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(x, rank=0):
    """The epochs that the job has started, in order."""
    lines = Path("trained").read_text().splitlines() if Path("trained").exists() else []
    return [epoch for job, epoch, by in (map(int, line.split()) for line in lines) if (job, by) == (x, rank)]


def test_on_slurm_a_killed_job_loses_a_halving_sweep(slurm):
    said = slurm.run(sys.executable, *SWEEP, *SLURM, *HALVING, "x=0,3", status=1)
    assert "These jobs were killed, and so lost: x=0." in said and "Best: x=3" in said
    assert trained(3) == [0, 1] and result(FOLDER / "x=3")["status"] == "finished"


def test_on_slurm_the_trial_of_a_killed_worker_is_resumed(slurm):
    Path("fragile").touch()
    said = slurm.run(sys.executable, *SWEEP, *SLURM, *SEARCH, "hydra.sweeper.n_jobs=2", "workers=2", "x=1,3,4,5")
    assert "A worker was killed" in said and "Best: x=1" in said
    assert trained(1) == [0, 1, 1] and all(trained(x) in ([0], [0, 1]) for x in (3, 4, 5))
    assert {status for status, _ in ends(FOLDER).values()} <= {"finished", "stopped"}


def test_on_slurm_a_worker_that_runs_out_of_time_saves_and_is_requeued(slurm):
    Path("slow").touch()
    words = *SWEEP, *SLURM, *SEARCH, "hydra.launcher.signal_delay_s=60", "x=choice(2)", "epochs=60"
    launch = slurm.start(sys.executable, *words)
    wait_until(lambda: trained(2) or launch.poll() is not None)
    (job,) = slurm.run("squeue", "--noheader", "--format=%A").split()
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=2")  # only now, so that a slow start doesn't use it up
    assert "Best: " in slurm.finish(launch)
    (log,) = FOLDER.glob("*/app.log")
    assert "and saved" in log.read_text() and "Resuming" in log.read_text() and trained(2) == list(range(60))
    assert "Restarts=1" in slurm.run("scontrol", "show", "job", job)


def test_sruns_two_tasks_are_the_ranks_of_one_search(slurm):
    said = slurm.run("srun", "--ntasks=2", sys.executable, *SWEEP, *SEARCH, "x=3,4,5,6")
    assert said.count("Best: x=3") == 1
    for x in (3, 4, 5, 6):
        assert trained(x, rank=0) == trained(x, rank=1) == list(range(ends(FOLDER)[f"x={x}"][1]))
    assert {status for status, _ in ends(FOLDER).values()} == {"finished", "stopped"}


def test_on_joblib_a_trial_that_always_kills_its_worker_takes_no_other_with_it():
    words = "hydra/launcher=parallel", "hydra.sweeper.prune=false", "workers=2", "x=0,3,4"
    done = python(*SWEEP, *SEARCH, *words, status=1)
    assert "x=0: It was killed 3 times" in done.stderr and "Best: x=3" in done.stdout
    assert ends(FOLDER) == {"x=0": ("failed", 1), "x=3": ("finished", 2), "x=4": ("finished", 2)}


def test_a_second_command_joins_the_search():
    words = *SWEEP, *SEARCH, "hydra.sweeper.prune=false", "hydra.sweeper.n_trials=5", "workers=2", "x=range(3,99)"
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: python(*words), range(2)))
    jobs = [int(name.removeprefix("x=")) for name in ends(FOLDER)]
    assert len(jobs) == 5 and all(trained(x) == [0, 1] for x in jobs)


# With its dashboard and its usage statistics off, Ray still starts their process, which asks for a cloud's metadata.
ON_RAY = """
import runpy, sys
from unittest import mock
with mock.patch("ray._private.node.Node.start_api_server"):
    for sweeper in sys.argv[2:]:
        with mock.patch.object(sys, "argv", [sys.argv[1], *sweeper.split()]):
            runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_halving_and_a_search_on_a_local_ray(machine, monkeypatch):
    ray = Path(os.environ.get("RAY_FOR_TESTS", "missing"))
    if not ray.is_dir():
        pytest.skip("`make zoo` installs Ray and its launcher")
    monkeypatch.setitem(machine.variables, "PYTHONPATH", f"{machine.variables['PYTHONPATH']}:{ray}")
    monkeypatch.setitem(machine.variables, "RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setitem(
        machine.variables, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0"
    )  # on Linux too, this means loopback
    local = "++hydra.launcher.ray.init={address:local,num_cpus:2,include_dashboard:false}"
    sweeps = [*HALVING, "x=3,4", "hydra.sweep.dir=halving"], [*SEARCH, "hydra.sweeper.n_jobs=2", "x=5,6,7", SWEEP[-1]]
    lines = [" ".join(["-m", "hydra/launcher=ray", local, *words]) for words in sweeps]
    said = machine.run(sys.executable, "-c", ON_RAY, APP, *lines)
    assert ends(Path("halving")) == {"x=3": ("finished", 2), "x=4": ("stopped", 1)}
    assert "Best: x=5" in said and len(ends(FOLDER)) == 3 and trained(5) == [0, 1]
