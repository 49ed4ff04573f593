import gc
import os
import socket

import pytest
import torch
import torch.distributed as dist

# One thread here and in every child: pytest's workers fill the cores, and results depend on the count.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every child would compile the package anew
os.environ["HYDRA_OPTIM_ALLOW"] = "tests.*,schedulefree.*,bitsandbytes.*,torchao.*"
os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # ranks meet on loopback
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
gc.set_threshold(100_000)  # imports, and composing configs, make objects by the thousand


def pytest_collection_finish():
    gc.freeze()  # or every full collection would search all that torch, timm and transformers hold


@pytest.fixture(autouse=True)
def _no_pictures_in_sweeps(request, monkeypatch):
    """Drawing a report takes longer than most sweeps here. tests/report has the pictures, and one sweep opts in."""
    if request.path.parent.name != "report" and not request.node.get_closest_marker("pictures"):
        monkeypatch.setattr("hydra_optim.report.gallery.draw_sections", lambda *_: [])


@pytest.fixture(autouse=True)
def _compose_once(monkeypatch):
    """Hydra composes each config one more time, only to read `hydra.mode`, which no config of the tests sets."""
    monkeypatch.setattr("hydra._internal.hydra.Hydra.get_mode", lambda *_, **__: None)


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    yield
    dist.destroy_process_group()
