"""Shards and copies on several ranks. Each module of checks runs all of them in one launch."""

import functools
import multiprocessing.connection

import pytest

from tests.commands import start
from tests.optimizers import four_ranks, small_state_ranks


@pytest.mark.zoo
@pytest.mark.parametrize("checks", [four_ranks, small_state_ranks], ids=["step", "small_state"])
def test_four_ranks(checks, tmp_path):
    logs = [tmp_path / f"{rank}.log" for rank in range(4)]
    ranks = [start([], log, program=functools.partial(checks.run, rank, tmp_path)) for rank, log in enumerate(logs)]
    multiprocessing.connection.wait([process.sentinel for process in ranks], 500)
    for process in ranks:  # once one has failed, the others would wait for it
        process.join(10)
        process.kill()
    assert [process.exitcode for process in ranks] == [0] * 4, "\n\n".join(log.read_text()[-3000:] for log in logs)
