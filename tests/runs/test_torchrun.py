import socket
from pathlib import Path

from tests.commands import checkpoint, python, result
from tests.runs.apps import assert_same_run


def test_two_ranks_share_a_folder_a_seed_and_a_metric_and_each_resumes_its_own_randomness(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    done = python(*torchrun, Path(__file__).with_name("two_ranks.py"), cwd=tmp_path)

    assert done.stdout.count("Finished") == 4 and done.stdout.count("last.pt at update 6") == 2, (
        done.stdout + done.stderr
    )
    assert len(list(tmp_path.iterdir())) == 5
    for name in ("ddp", "fsdp"):
        assert_same_run(tmp_path / f"{name}_resumed", tmp_path / name)
        assert checkpoint(tmp_path / name)["model"]["0.weight"].shape == (4, 4)
    sharded = checkpoint(tmp_path / "fsdp")
    assert list(sharded["run.frozen"]["model"]) == ["0.bias"] and "0.bias" not in sharded["model"]
    first, second = ((tmp_path / "ddp" / f"rank{rank}").read_text().split() for rank in range(2))
    assert first[0] == second[0] and first[1] != second[1]  # the same data, and then their own numbers
    assert "The ranks logged different values of val_loss" in result(tmp_path / "all_log")["reason"]
    assert checkpoint(tmp_path / "all_log")["run"]["done"] == 1
