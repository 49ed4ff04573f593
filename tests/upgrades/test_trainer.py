"""A run of the image trainer that 39c92b5 stored: interrupted in mid-epoch, between two stages, with an average.

expected.pt has its command, and what that release then evaluated, exported and reached.
"""

import json
import shutil

import pytest
import safetensors.torch
import torch
from omegaconf import OmegaConf

from tests.commands import ROOT, call, checkpoint, rows, train

STORED = ROOT / "tests/stored/39c92b5/trainer"
EXPECTED = torch.load(STORED / "expected.pt", weights_only=True)
ROUNDING = {"rtol": 1e-3, "atol": 1e-4}  # another processor rounds differently


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED / "run", tmp_path / "run")


def flat(weights):
    return torch.cat([tensor.flatten().float() for tensor in weights.values()])


def test_it_is_evaluated(run):
    assert EXPECTED["evaluation"] in call("evaluate", run / "last.pt").out


def test_it_is_exported(run, tmp_path):
    assert call("evaluate", run / "last.pt", "--export", tmp_path).status == 0
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert torch.equal(flat(dict(sorted(weights.items()))), EXPECTED["exported_weights"])
    assert json.loads((tmp_path / "config.json").read_text()) == EXPECTED["exported_config"]


def test_it_goes_on_to_what_the_release_reached(run):
    said = train(run, *EXPECTED["job"], "train.resume=auto").out
    assert "at update 8" in said and "Warning" not in said
    for name in ("model", "averaged_model"):
        torch.testing.assert_close(flat(checkpoint(run)[name]), EXPECTED[name], **ROUNDING)
    for row, expected in zip(rows(run), EXPECTED["rows"], strict=True):
        numbers = {name: value for name, value in expected.items() if name not in ("version", "kind")}
        torch.testing.assert_close({name: row[name] for name in numbers}, numbers, **ROUNDING)


def test_a_run_of_the_first_release_is_exported(tmp_path):
    run = ROOT / "tests/stored/version_1/optimizer.lr=0.01"
    assert call("evaluate", run, "--export", tmp_path).status == 0
    exported = safetensors.torch.load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(exported, checkpoint(run, "best.pt")["model"], rtol=0, atol=0)


def test_text_that_it_took_from_the_environment_builds_the_model_and_is_not_exported(run, tmp_path):
    written, stored = OmegaConf.load(run / ".hydra/config.yaml"), checkpoint(run)
    written.model.args.act_layer, stored["config"]["model"]["args"]["act_layer"] = "${oc.env:NOT_SET_NOW}", "relu"
    OmegaConf.save(written, run / ".hydra/config.yaml")
    torch.save(stored, run / "last.pt")
    assert call("evaluate", run / "last.pt", "--export", tmp_path).status == 0
    described = (tmp_path / "config.json").read_text()
    assert "relu" not in described and "${oc.env:NOT_SET_NOW}" in described
