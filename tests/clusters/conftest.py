"""A machine of the tests' own, with no network but its loopback, and a real one-node Slurm on it. Both need root."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.commands import environment

# glibc resolves no IPv4 address while 127.0.0.1 is the only one.
_BOOT = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost && echo up && exec cat"

_SLURM_CONF = """\
ClusterName=tests
SlurmUser=root
SlurmctldHost=localhost
NodeName=localhost CPUs=32 RealMemory=32000
PartitionName=all Nodes=localhost Default=YES
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=2
ProctrackType=proctrack/linuxproc
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={home}/munge,cred_expire=30
StateSaveLocation={home}
SlurmdSpoolDir={home}
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
"""

# submitit learns of a killed job from `sacct`, which needs a database server. The controller knows the same states.
_SACCT = """#!/bin/sh
echo 'JobID|State|NodeList'
exec squeue --noheader --array --states=all --format='%i|%T|%N'
"""


class Machine:
    def __init__(self, process, variables):
        self.process, self.variables = process, variables

    def start(self, *words, **keys):
        inside = ["nsenter", f"--target={self.process.pid}", "--net", "--uts", *map(str, words)]
        keys = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, **keys}
        return subprocess.Popen(inside, env=self.variables, text=True, **keys)

    def finish(self, process, status=0):
        """What the process printed."""
        try:
            said = process.communicate(timeout=500)[0]
        finally:
            process.kill()
        assert process.returncode == status, said
        return said

    def run(self, *words, status=0, **keys):
        return self.finish(self.start(*words, **keys), status)


def _require(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"{', '.join(missing)} must be installed, as .ci/run does")
    if os.geteuid():
        pytest.skip("it needs root")


@pytest.fixture(scope="session")
def machine():
    _require("unshare", "nsenter", "ip")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--net", "--uts", "sh", "-c", _BOOT], **pipes) as process:
        assert process.stdout.readline() == b"up\n"
        yield Machine(process, environment())


@pytest.fixture(scope="session")
def slurm(machine):
    _require("munged", "slurmctld", "slurmd", "sbatch")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # a socket's path must be short
        (home / "slurm.conf").write_text(_SLURM_CONF.format(home=home))
        (home / "sacct").write_text(_SACCT)
        (home / "sacct").chmod(0o755)
        variables = {"SLURM_CONF": str(home / "slurm.conf"), "PATH": f"{home}:{os.environ['PATH']}"}
        cluster = Machine(machine.process, {**machine.variables, **variables})
        log = stack.enter_context((home / "log").open("w"))

        def start_daemon(*words, is_ready=lambda: True):
            daemon = stack.enter_context(cluster.start(*words, stdout=log))
            stack.callback(daemon.terminate)
            deadline = time.monotonic() + 60
            while not is_ready():
                assert time.monotonic() < deadline, (home / "log").read_text()
                time.sleep(0.5)

        cluster.run("mungekey", f"--keyfile={home}/key")
        own_files = [f"--{name}-file={home}/{name}" for name in ("key", "pid", "seed")]
        start_daemon("munged", "-F", "--force", f"--socket={home}/munge", *own_files, is_ready=(home / "munge").exists)
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D", is_ready=lambda: "idle" in cluster.start("sinfo").communicate()[0])
        stack.callback(cluster.run, "scancel", "--me", "--signal=KILL")
        yield cluster
