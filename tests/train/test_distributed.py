"""Two gloo ranks on loopback, forked or under the real torchrun."""

import functools
import json
import os
import signal
import socket
from pathlib import Path

import pytest
import torch

from tests.commands import TRAIN, checkpoint, free_port, result, rows, start, torchrun, train
from tests.train.support import FEW_DIGITS, signal_group_at

# 359 validation samples, and batches of 145: nothing divides evenly between two ranks.
JOB = "model=vit_mini model.args.depth=2 +model.args.qkv_bias=false grouping=layer_decay optimizer=lamb clip=global_norm train.device=cpu train.batch_size=145 train.accumulate=2 train.mixup=0.3 train.epochs=2".split()  # noqa: E501, SIM905


def assert_close_runs(one, other):
    torch.testing.assert_close(checkpoint(one)["model"], checkpoint(other)["model"], rtol=1e-3, atol=2e-5)
    ours, theirs = ([{**row, "kind": 0} for row in rows(folder)] for folder in (one, other))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
    assert json.loads((one / "plan.json").read_text()) == json.loads((other / "plan.json").read_text())


def become_rank(rank, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(GLOO_SOCKET_IFNAME=socket.if_indextoname(1), CUDA_VISIBLE_DEVICES="")


def test_two_sharded_ranks_train_as_one(tmp_path):
    job = [*JOB, "model.args.depth=1", *FEW_DIGITS, "train.batch_size=45", "train.epochs=1"]
    arguments, port = [*job, "train.strategy=fsdp2", f"hydra.run.dir={tmp_path}/ranks"], free_port()
    ranks = [start(arguments, tmp_path / f"{rank}.log", functools.partial(become_rank, rank, port)) for rank in (0, 1)]
    train(tmp_path / "alone", *job)
    for rank, process in enumerate(ranks):
        process.join()
        assert process.exitcode == 0, (tmp_path / f"{rank}.log").read_text()
    assert_close_runs(tmp_path / "ranks", tmp_path / "alone")


@pytest.mark.zoo
def test_the_library_on_shards(tmp_path):
    assert torchrun(Path(__file__).with_name("two_ranks.py"), tmp_path).stdout.count("agrees") == 2


@pytest.mark.zoo
def test_two_ranks_train_as_one_in_one_folder_and_checkpoints_move_between_one_and_two(tmp_path):
    train(tmp_path / "alone", *JOB)
    stop = functools.partial(signal_group_at, signal.SIGTERM, 2)
    start([*JOB, f"hydra.run.dir={tmp_path}/stopped"], tmp_path / "log", stop).join()
    assert result(tmp_path / "stopped")["updates"] == 3

    (work := tmp_path / "work").mkdir()
    swept = "train.strategy=auto,fsdp2", f"train.resume=null,{tmp_path}/stopped/last.pt"
    said = torchrun(TRAIN, "-m", *JOB, *swept, cwd=work).stdout
    jobs = sorted(path.parent for path in work.rglob("result.json"))
    assert len(jobs) == said.count("Finished") == 4 and said.count("Resuming") == 2
    assert len(list(work.glob("*/*/*"))) == 1
    for job in jobs:
        assert_close_runs(job, tmp_path / "alone")

    longer = *JOB, "train.epochs=3"
    train(tmp_path / "longer", *longer, f"train.resume={tmp_path}/alone/last.pt")
    for number, job in enumerate(job for job in jobs if not result(job)["resumed_from"]):
        train(tmp_path / f"longer-{number}", *longer, f"train.resume='{job}/last.pt'")
        assert_close_runs(tmp_path / f"longer-{number}", tmp_path / "longer")
