"""Shards and copies on several ranks. `four_ranks.py` runs all its checks in one launch."""

import functools
import multiprocessing.connection

import pytest

from tests.commands import start
from tests.optimizers import four_ranks


@pytest.mark.zoo
def test_four_ranks(tmp_path):
    logs = [tmp_path / f"{rank}.log" for rank in range(4)]
    ranks = [start([], log, program=functools.partial(four_ranks.run, rank, tmp_path)) for rank, log in enumerate(logs)]
    multiprocessing.connection.wait([process.sentinel for process in ranks], 500)
    for process in ranks:  # once one has failed, the others would wait for it
        process.join(10)
        process.kill()
    assert [process.exitcode for process in ranks] == [0] * 4, "\n\n".join(log.read_text()[-3000:] for log in logs)
