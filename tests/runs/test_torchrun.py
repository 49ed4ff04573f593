from pathlib import Path

from tests.commands import checkpoint
from tests.runs.apps import assert_same_run
from tests.train.test_distributed import on_loopback, torchrun  # noqa: F401


def test_two_ranks_share_one_folder_and_each_resumes_its_own_randomness(tmp_path):
    said = torchrun(Path(__file__).with_name("two_ranks.py"), cwd=tmp_path).stdout
    assert said.count("Finished") == 2 and said.count("Resuming") == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["resumed", "unbroken"]
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")
    assert (tmp_path / "resumed" / "rank1").exists() and "0.weight" in checkpoint(tmp_path / "resumed")["model"]
