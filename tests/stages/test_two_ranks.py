"""Stages on two ranks equal one process. `two_ranks.py` runs all cases in one launch."""

import functools

import pytest
import torch

from tests.commands import start
from tests.helpers import EXACT
from tests.stages import two_ranks
from tests.stages.models import SPANS, Net, train_by_hand

CLOSE = {"rtol": 1e-4, "atol": 1e-5}
FSDP2_SKIPS_BACKWARD = torch.__version__ >= "2.14"


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    process = start([], folder / "log", program=functools.partial(two_ranks.launch, folder))
    process.join(400)
    assert process.exitcode == 0, (folder / "log").read_text()[-5000:]
    return [torch.load(folder / f"rank_{rank}.pt") for rank in range(2)]


def test_two_ranks(ranks):
    """One test, so that workers of a parallel run don't each launch the ranks."""
    first, second = ranks
    for case in first:
        torch.testing.assert_close(first[case]["weights"], second[case]["weights"], **EXACT)

    expected = train_by_hand(Net(batch_norm=False)).state_dict()
    for case in ("ddp", "ddp_unused", "fsdp2", "accelerate"):
        torch.testing.assert_close({case: first[case]["weights"]}, {case: expected}, **CLOSE)
    # Parameters that train move by 0.03 or so, and bf16 gradients stay well within that.
    torch.testing.assert_close(first["fsdp2_bf16"]["weights"], expected, rtol=0, atol=0.005)
    with_frozen_stem = train_by_hand(Net(batch_norm=False), {**SPANS, "stem": (0, 0, 0)})
    torch.testing.assert_close(first["lightning"]["weights"], with_frozen_stem.state_dict(), **CLOSE)

    skips = {"ddp": False, "ddp_unused": True, "fsdp2": FSDP2_SKIPS_BACKWARD}
    assert {case: first[case]["skips_backward"] for case in skips} == skips
    assert not any(first[case]["has_state"] for case in skips)

    for case in (case for case in first if isinstance(case, tuple)):
        torch.testing.assert_close({case: first[case]["weights"]}, {case: first[case[0]]["weights"]}, **EXACT)
        assert first[case]["error"] is None
    if torch.__version__ >= "2.14":
        assert "load the scheduler before" in first["scheduler_last"]["error"]
