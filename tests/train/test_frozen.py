"""`train.save_frozen=false`, from training to the export."""

import pytest
import safetensors.torch
import torch

from tests.commands import call, checkpoint, result, train
from tests.helpers import EXACT, Tiny
from tests.train.support import SMALL


@pytest.mark.zoo
def test_a_probe_is_resumed_evaluated_and_exported_on_its_starting_weights(tmp_path):
    file, moved, small = tmp_path / "start.pt", tmp_path / "moved.pt", tmp_path / "small"
    torch.save(Tiny(10, batch_norm=True).state_dict(), file)
    job = *SMALL, "+model.batch_norm=true", f"model.checkpoint={file}", "grouping.freeze=encoder"
    job += "optimizer.ema_decay=0.5", "train.test=true", "train.export=true", "schedule=constant"
    train(tmp_path / "whole", *job)
    job += "train.save_frozen=false", "train.resume=auto"
    train(small, *job, "train.epochs=1")
    saved = checkpoint(small)
    assert "encoder.0.weight" not in {*saved["model"], *saved["averaged_model"]}
    assert "encoder.1.running_mean" in saved["averaged_model"]

    said = train(tmp_path / "next", *SMALL, f"model.checkpoint={small}/best.pt", status=1).err
    assert "lacks 4 frozen weights" in said and "--export" in said
    file.rename(moved)
    said = call("evaluate", small).err
    assert "needs those that the run started from" in said and f"{file} is not a file" in said
    torch.save(Tiny(10, batch_norm=True).state_dict(), file)
    assert "other values for 2 of them" in call("evaluate", small).err
    assert "other values for 2 of them" in train(small, *job, status=1).err

    train(small, *job, f"model.checkpoint={moved}")
    assert result(small)["test_loss"] == result(tmp_path / "whole")["test_loss"]
    exports = [safetensors.torch.load_file(folder / "model.safetensors") for folder in (small, tmp_path / "whole")]
    torch.testing.assert_close(*exports, **EXACT)
    assert f"accuracy {result(small)['test_accuracy']:.4f}" in call("evaluate", small).out


@pytest.mark.zoo
def test_a_frozen_trunk_that_was_drawn_at_random_is_drawn_again(tmp_path):
    train(tmp_path, *SMALL, "grouping.freeze=encoder", "train.save_frozen=false", "train.test=true")
    assert "encoder.0.weight" in checkpoint(tmp_path)["run.frozen"]["model"]
    assert f"accuracy {result(tmp_path)['test_accuracy']:.4f}" in call("evaluate", tmp_path).out
