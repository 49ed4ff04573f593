import os
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def on_the_cpu_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Lightning's DDP writes its ranks into the environment, where later tests would find them.
    with mock.patch.dict(os.environ, ACCELERATE_USE_CPU="true"):
        yield
