import json
import re

import pytest
from filelock import FileLock

from tests.commands import call, python


def write_job(sweep, accuracy, seed=0, status="finished", **values):
    folder = sweep / (",".join(f"{key}={value}" for key, value in values.items()) + f",{seed}")
    folder.mkdir()
    record = {
        "version": 1,
        "status": status,
        "val_accuracy": accuracy,
        "val_loss": 1 - accuracy,
        "overrides": [*(f"k.{key}={value}" for key, value in values.items()), f"train.seed={seed}"],
        "config": {"k": values, "train": {"seed": seed}},
    }
    (folder / "result.json").write_text(json.dumps(record))
    row = {"kind": "epoch", "epoch": 1, "train_loss": 1.0, "val_accuracy": accuracy}
    (folder / "metrics.jsonl").write_text(json.dumps(row) + '\n{"kind": "epo')
    return folder


def report(sweep, scores):
    for value, accuracies in scores.items():
        for seed, accuracy in enumerate(accuracies):
            write_job(sweep, accuracy, seed, x=value)
    return call("report", sweep).out


def test_a_clear_winner(tmp_path):
    said = report(tmp_path, {0.1: [0.5, 0.6], 0.7999999999999999: [0.8, 0.9], 1.0: [0.7, 0.7]})
    assert [line.split() for line in said.splitlines()[1:4]] == [
        ["1", "0.8", "0.8500", "0.0707", "0.1500", "2"],
        ["2", "1.0", "0.7000", "0.0000", "0.3000", "2"],
        ["3", "0.1", "0.5500", "0.0707", "0.4500", "2"],
    ]
    assert "edge" not in said and "within the spread" not in said


@pytest.mark.parametrize(
    ("scores", "words"),
    [
        ({1: [0.9, 0.9], 2: [0.5, 0.5], 3: [0.4, 0.4]}, "k.x=1 is at the lower edge"),
        ({1: [0.1, 0.1], 2: [0.5, 0.5], 3: [0.9, 0.9]}, "k.x=3 is at the upper edge"),
        (
            {"a": [0.7, 0.9], "b": [0.75, 0.75]},
            "lead over k.x=b (0.0500) is within the spread over seeds (0.1414)",
        ),
        ({"a": [0.7], "b": [0.75]}, "rests on one seed"),
    ],
)
def test_doubts_are_said(scores, words, tmp_path):
    assert words in report(tmp_path, scores)
    assert words in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("status", "at_the_edge"), [("interrupted", True), ("diverged", False)])
def test_only_an_answer_extends_the_range(status, at_the_edge, tmp_path):
    write_job(tmp_path, 0.0, status=status, x=3)
    assert ("upper edge" in report(tmp_path, {1: [0.1], 2: [0.5]})) == at_the_edge


def test_running_killed_and_unreadable_jobs_are_listed_but_not_ranked(tmp_path):
    running, _ = (write_job(tmp_path, 0.99, status="running", x=value) for value in (1, 2))
    (write_job(tmp_path, 0.99, x=3) / "result.json").write_text("{")
    with FileLock(running / ".lock"):
        assert "No job has finished" in call("report", tmp_path).out
        said = report(tmp_path, {4: [0.5]})
    assert re.findall(r"x=\d,0: (\w+)", said) == ["running", "killed", "unreadable"]
    assert "Best: k.x=4" in said


def test_the_page_stands_alone_and_no_torch_is_loaded(tmp_path):
    for x in (1, 2):
        for y in ("a", "b"):
            write_job(tmp_path, 0.1 * x, x=x, y=y)
    done = python("-X", "importtime", "-c", "from hydra_optim.cli import report; report()", tmp_path)
    assert "matplotlib" in done.stderr and " torch" not in done.stderr
    page = (tmp_path / "report.html").read_text()
    assert re.findall(r'alt="(.*?)"', page) == [
        "val_accuracy against k.x and k.y",
        "val_accuracy against k.x",
        "val_accuracy against k.y",
        "Learning curves",
    ]
    assert set(re.findall(r'(?:src|href)="(.{14})', page)) == {"data:image/png"}


def test_a_folder_without_jobs_is_an_error(tmp_path):
    assert "holds no jobs" in call("report", tmp_path).err
    assert call("report", tmp_path / "absent").status == 1
