"""`make gpu`, as far as it runs without a GPU."""

import subprocess
import sys

import pytest
import torch

from tests.commands import ROOT

pytestmark = [pytest.mark.zoo, pytest.mark.skipif(torch.cuda.is_available(), reason="`make gpu` is the test")]


def test_without_a_gpu_it_says_so():
    done = subprocess.run([sys.executable, "scripts/gpu.py"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and "finds no CUDA device" in done.stderr


def test_the_rehearsal_prints_a_row_for_every_contestant(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from benchmarks.step_table import print_table

    print_table("cpu")
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if "a tiny ViT" in line]
    assert all(float(row[3]) > 0 for row in rows)
    names = " ".join(row[2] for row in rows)
    assert all(name in names for name in ("ours", "timm", "fused, by hand", "floor", "bitsandbytes", "torchao"))
