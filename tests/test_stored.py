"""What each format version stored must open in every later release. Never regenerate tests/stored/."""

import copy
import shutil

import pytest
import torch

from tests.commands import ROOT, call, checkpoint, result, rows, sweep, train

pytestmark = pytest.mark.quick

# version_1 is a sweep of this over optimizer.lr=0.01,0.02, whose second job was interrupted at update 7.
JOB = [
    "model=vit_mini",
    "model.args.embed_dim=8",
    "model.args.depth=1",
    "grouping=vit_layer_decay",
    "clip=global_norm",
    "train.device=cpu",
    "train.epochs=2",
    "train.batch_size=288",
    "+model.args.qkv_bias=false",
]


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/stored/version_1", tmp_path / "sweep")


def test_its_report_is_rebuilt(stored):
    said = call("report", stored).out
    assert "Best: optimizer.lr=0.01" in said and "optimizer.lr=0.02: interrupted" in said


def test_the_sweep_skips_its_finished_job_and_resumes_the_other(stored, tmp_path):
    said = sweep(stored, *JOB, "optimizer.lr=0.01,0.02").out
    assert "is finished" in said and "at update 7" in said and "Warning" not in said
    train(tmp_path / "unbroken", *JOB, "optimizer.lr=0.02")
    resumed, unbroken = stored / "optimizer.lr=0.02", tmp_path / "unbroken"
    assert len(rows(resumed)) == 2
    # Another processor rounds differently.
    torch.testing.assert_close(checkpoint(resumed)["model"], checkpoint(unbroken)["model"], rtol=1e-2, atol=1e-3)


def test_its_weights_start_a_new_run(stored, tmp_path):
    job = stored / "optimizer.lr=0.01"
    train(tmp_path / "new", *JOB, f"model.checkpoint='{job}/last.pt'", "optimizer.lr=0")
    assert result(tmp_path / "new")["val_loss"] == pytest.approx(result(job)["val_loss"], rel=1e-4)


def test_pickled_optimizers_and_schedulers_go_on_as_in_the_release_that_made_them():
    """Each case is keyed by its config, and holds the weights and learning rates of five further updates."""
    cases = torch.load(ROOT / "tests/stored/version_1_pickled.pt", weights_only=False)
    assert len(cases) == 9
    for config, case in cases.items():
        for model, optimizer, scheduler in (copy.deepcopy(case["objects"]), case["objects"]):
            for update in range(5):
                for parameter in model.parameters():
                    parameter.grad = (parameter.detach().float() - 0.25).to(parameter.dtype)
                optimizer.step()
                scheduler.step()
                scheduler.step(metric=1.0)
                if update == 2:
                    optimizer.load_state_dict(optimizer.state_dict())
                    scheduler.load_state_dict(scheduler.state_dict())
            assert scheduler.get_last_lr() == pytest.approx(case["lrs"], rel=1e-12), config
            torch.testing.assert_close(model.state_dict(), case["weights"], rtol=1e-5, atol=1e-6, msg=config)
