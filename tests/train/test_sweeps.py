"""Whole sweeps of the trainer. tests/sweeps has the quick ones."""

import shlex

import pytest

from tests.commands import TINY, assert_same_run, call, result, sweep
from tests.sweeps.support import summary

pytestmark = pytest.mark.zoo


@pytest.mark.pictures
def test_the_main_sweep_ends_with_a_command_that_repeats_its_best_job(tmp_path):
    job = (
        "optimizer=adamw",
        "grouping=swin_layer_decay",
        "schedule=poly",
        "train.epochs=1",
        "train.device=cpu",
        "data.test_fraction=0.7",
    )
    said = sweep(tmp_path / "sweep", *job, "grouping.layer_decay=0.65,0.75,0.85", "train.seed=0,1").out
    found = summary(tmp_path / "sweep")
    assert [row["job"] for row in found] == [
        f"grouping.layer_decay={d},train.seed={s}" for d in (0.65, 0.75, 0.85) for s in (0, 1)
    ]
    means = {row["grouping.layer_decay"]: 0 for row in found}
    for row in found:
        means[row["grouping.layer_decay"]] += float(row["val_accuracy"]) / 2
    best = max(means, key=means.get)
    assert f"Best: grouping.layer_decay={best}, with val_accuracy {means[best]:.4f}" in said
    command = shlex.split(said.split("To repeat it:\n")[1].splitlines()[0])
    assert call("train", *command[1:], f"hydra.run.dir={tmp_path}/alone").status == 0
    assert_same_run(tmp_path / "alone", tmp_path / "sweep" / f"grouping.layer_decay={best},train.seed=0")


def test_two_of_three_jobs_fail(tmp_path):
    outcome = sweep(tmp_path, *TINY, "optimizer=sgd", "optimizer.lr=-1,1e30,0.1", status=1)
    assert [row["status"] for row in summary(tmp_path)] == ["failed", "finished", "diverged"]
    assert [bool(row["reason"]) for row in summary(tmp_path)] == [True, False, True]
    assert "must be a finite number" in outcome.out and "The run diverged" in outcome.out
    again = sweep(tmp_path, *TINY, "optimizer=sgd", "optimizer.lr=-1,1e30,0.1", status=1)
    assert "epoch 1/2" not in again.out and len(summary(tmp_path)) == 3


def test_another_fixed_value_makes_new_jobs_and_a_dropped_one_is_refused(tmp_path):
    sweep(tmp_path, *TINY, "clip=norm", "train.seed=0,1")
    assert "Best: train.epochs=" in sweep(tmp_path, *TINY, "clip=norm", "train.seed=0", "train.epochs=1").out
    assert result(tmp_path / "train.epochs=1,train.seed=0")["epochs"] == 1
    assert "already holds a run with other settings" in sweep(tmp_path, *TINY, "train.seed=0,1", status=1).err


@pytest.mark.pictures
def test_any_value_gives_a_safe_folder_and_stays_text(tmp_path):
    values = ["../../up", "<script>alert(1)</script>", "=cmd|' /C calc'!A0", "$a_b^$", "A", "a", "é" * 300]
    quoted = ",".join(f'"{value}"' for value in values)
    sweep(tmp_path / "in", *TINY, "train.epochs=1", "grouping.strict=false", f"grouping.freeze={quoted}")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
    found = summary(tmp_path / "in")
    assert len({row["job"].lower() for row in found}) == len(values)
    assert {row["grouping.freeze"] for row in found} == {f"'{v}" if v[0] == "=" else v for v in values}
    page = (tmp_path / "in" / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
