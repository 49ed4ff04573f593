"""Two gloo ranks on loopback, under the real torchrun."""

import functools
import json
import signal
import socket
from pathlib import Path

import pytest
import torch

from tests.commands import TRAIN, checkpoint, python, result, rows, start, train
from tests.train.test_resume import signal_group_at

# 359 validation samples, and batches of 145: nothing divides evenly between two ranks.
JOB = "model=vit_mini model.args.depth=2 +model.args.qkv_bias=false grouping=layer_decay optimizer=lamb clip=global_norm train.device=cpu train.batch_size=145 train.accumulate=2 train.mixup=0.3 train.epochs=2".split()  # noqa: E501, SIM905


def torchrun(*arguments, **keys):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    )
    return python(*launch, *arguments, **keys)


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def assert_close_runs(one, other):
    torch.testing.assert_close(checkpoint(one)["model"], checkpoint(other)["model"], rtol=1e-3, atol=2e-5)
    ours, theirs = ([{**row, "kind": 0} for row in rows(folder)] for folder in (one, other))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
    assert json.loads((one / "plan.json").read_text()) == json.loads((other / "plan.json").read_text())


def test_the_library_on_shards(tmp_path):
    assert torchrun(Path(__file__).with_name("two_ranks.py"), tmp_path).stdout.count("agrees") == 2


def test_two_ranks_train_as_one_in_one_folder_and_resume_on_one(tmp_path):
    train(tmp_path / "alone", *JOB)
    (work := tmp_path / "work").mkdir()
    said = torchrun(TRAIN, "-m", *JOB, "train.strategy=auto,fsdp2", cwd=work).stdout
    jobs = sorted(path.parent for path in work.rglob("result.json"))
    assert len(jobs) == said.count("Finished") == 2 and len(list(work.glob("*/*/*"))) == 1
    for job in jobs:
        assert_close_runs(job, tmp_path / "alone")
    for folder in (*jobs, tmp_path / "alone"):
        train(tmp_path / f"more-{len(folder.name)}", *JOB, f"train.resume='{folder}/last.pt'", "train.epochs=3")
    for job in jobs:
        assert_close_runs(tmp_path / f"more-{len(job.name)}", tmp_path / "more-5")


def test_one_ranks_checkpoint_resumes_on_two(tmp_path):
    train(tmp_path / "alone", *JOB)
    stop = functools.partial(signal_group_at, signal.SIGTERM, 2)
    start([*JOB, f"hydra.run.dir={tmp_path}/run"], tmp_path / "log", stop).join()
    assert result(tmp_path / "run")["updates"] == 3
    torchrun(TRAIN, *JOB, "train.strategy=fsdp2", "train.resume=auto", f"hydra.run.dir={tmp_path}/run")
    assert_close_runs(tmp_path / "run", tmp_path / "alone")
