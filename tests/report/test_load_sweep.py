"""`load_sweep`, and the report of several folders, on results that are written without training."""

import cProfile
import json
import pstats
import random
import shutil
import sys

import pytest
from filelock import FileLock

from hydra_optim import ConfigError, load_sweep
from tests.commands import ROOT, call, contents, python
from tests.report.sweeps import at_rung, write_job

pytestmark = pytest.mark.quick

ROWS = [{"version": 1, "kind": "epoch", "epoch": epoch, "update": 5 * epoch, "error": 1 / epoch} for epoch in (1, 2)]


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    monkeypatch.setitem(sys.modules, "hydra_optim.report.gallery", None)


@pytest.fixture
def two(tmp_path):
    """Two sweeps over `lr`, each with its own model. The second also has another seed of a setting of the first."""
    jobs = {
        "first": [("small", 0.1, 0, 0.5), ("small", 0.2, 0, 0.3)],
        "second": [("big", 0.1, 0, 0.2), ("big", 0.2, 0, 0.6), ("small", 0.2, 1, 0.4)],
    }
    for name, found in jobs.items():
        for model, lr, seed, score in found:
            fields = {"choices": {"model": model}, "config": {"model": {"name": f"{model}_net"}, "betas": [0.9, 0.99]}}
            write_job(tmp_path / name, score, {"model": model, "lr": lr}, seed, rows=ROWS, **fields)
    return tmp_path / "first", tmp_path / "second"


def test_jobs_curves_and_ranking(two):
    before = contents(two[0].parent)
    sweep = load_sweep(*two)
    name = "first/model=small,lr=0.1,seed=0"
    assert len(sweep.jobs) == 5 and sweep.jobs[0] == {
        **{"job": name, "status": "finished", "reason": "", "folder": str(two[0].parent / name)},
        **{"model": "small", "model.name": "small_net", "lr": 0.1, "seed": 0, "betas": [0.9, 0.99]},
        **{"error": 0.5, "updates": None},
    }
    logged = {"kind": "epoch", "epoch": 2, "update": 10, "error": 0.5}
    assert len(sweep.curves) == 10 and sweep.curves[1] == {
        "job": name,
        "model": "small",
        "lr": 0.1,
        "seed": 0,
        **logged,
    }
    assert [(row["rank"], row["model"], row["lr"], row["error"], row["seeds"]) for row in sweep.ranking] == [
        (1, "big", 0.1, 0.2, 1),
        (2, "small", 0.2, 0.35, 2),
        (3, "small", 0.1, 0.5, 1),
        (4, "big", 0.2, 0.6, 1),
    ]
    assert sweep.best.overrides == ["model=big", "lr=0.1", "seed=0"]
    assert sweep.best.folder == two[1] / "model=big,lr=0.1,seed=0"
    assert [folder.parent for folder in sweep.settings[1].folders.values()] == list(two)
    assert {value: best.mean for value, best in sweep.best_by("model.name").items()} == {
        "big_net": 0.2,
        "small_net": 0.35,
    }
    assert contents(two[0].parent) == before


def test_it_loads_no_torch_and_fits_pandas(two):
    script = (
        "import sys, hydra_optim, pandas; sweep = hydra_optim.load_sweep(*sys.argv[1:]); sweep._repr_html_()\n"
        "jobs, curves, ranking = map(pandas.DataFrame, (sweep.jobs, sweep.curves, sweep.ranking))\n"
        "print(jobs.groupby('model').error.min().to_dict(), curves.shape, ranking.shape, sweep.best.rank)\n"
        "assert 'torch' not in sys.modules"
    )
    assert python("-c", script, *two).stdout == "{'big': 0.2, 'small': 0.3} (10, 8) (4, 8) 1\n"


def test_a_running_sweep(tmp_path):
    running = write_job(tmp_path, None, {"x": 1}, status="running", rows=ROWS)
    (tmp_path / "starting").mkdir()
    with FileLock(running / ".lock"), FileLock(tmp_path / "starting" / ".lock"):
        sweep = load_sweep(tmp_path)
    assert [job["status"] for job in sweep.jobs] == ["running", "running"] and len(sweep.curves) == 2
    assert [row["rank"] for row in sweep.ranking] == [None] and "0 of 2 jobs finished" in repr(sweep)
    with pytest.raises(ConfigError, match=r"No job in .* has finished"):
        _ = sweep.best


def test_a_stopped_setting_has_no_rank(tmp_path):
    write_job(tmp_path, 0.1, {"x": 1}, status="stopped", rungs=[at_rung(0.25, 0.1)])
    write_job(tmp_path, 0.5, {"x": 2})
    assert [(row["rank"], row["stopped_at"]) for row in load_sweep(tmp_path).ranking] == [(1, None), (None, 0.25)]


def test_no_value_is_lost_to_another_of_its_name(tmp_path):
    for lr in (1, 2):
        write_job(tmp_path, 0.5, {"lr": lr}, config={"job": "mine"}, measures=["lr"], lr=0.01, rows=[{"lr": 0.3}])
    sweep = load_sweep(tmp_path)
    assert [sweep.jobs[0][key] for key in ("job", "job (config)", "lr", "lr (result)")] == [
        "lr=1,seed=0",
        "mine",
        1,
        0.01,
    ]
    assert (sweep.curves[0]["lr"], sweep.curves[0]["lr (result)"]) == (1, 0.3)


def test_a_notebook_gets_a_table_in_which_text_stays_text(tmp_path):
    write_job(tmp_path, 0.1, {"x": "<script>"}, name="<b>")
    write_job(tmp_path, 0.2, {"x": "b"})
    page = load_sweep(tmp_path)._repr_html_()
    assert page.count("<tr>") == 3 and "&lt;script&gt;" in page and "<script>" not in page and "<b>" not in page


def test_a_job_counts_once_however_it_is_reached(two):
    (two[0].parent / "link").symlink_to(two[0])
    assert len(load_sweep(two[0], str(two[0]) + "/", two[0].parent / "link").jobs) == 2
    assert len(load_sweep(two[0].parent, two[1]).jobs) == 5


@pytest.mark.parametrize("stored", ["version_1", "39c92b5/sweeps/sweep", "39c92b5/token"])
def test_the_folders_of_earlier_releases(stored, tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored" / stored, tmp_path / "sweep")
    results = [json.loads(path.read_text()) for path in sorted(folder.glob("*/result.json"))]
    sweep = load_sweep(folder)
    assert [job["optimizer.lr"] for job in sweep.jobs] == [found["config"]["optimizer"]["lr"] for found in results]
    assert len(sweep.curves) == sum(path.read_text().count("\n") for path in folder.glob("*/metrics.jsonl"))


def test_the_report_of_two_folders_by_a_key(two):
    said = call("report", two[0], "--by", "model.name", two[1]).out
    assert [line.split() for line in said.split("at each model.name:\n")[1].splitlines()[:3]] == [
        ["model.name", "rank", "model", "lr", "error", "spread", "seeds"],
        ["big_net", "1", "big", "0.1", "0.2000", "-", "1"],
        ["small_net", "2", "small", "0.2", "0.3500", "0.0707", "2"],
    ]
    assert f"Its folder: {two[1] / 'model=big,lr=0.1,seed=0'}" in said
    assert "<td>small_net</td>" in (two[0] / "joined_report.html").read_text()
    assert (two[0] / "joined_summary.csv").read_text().count("second/") == 3 and not (two[0] / "summary.csv").exists()


@pytest.mark.parametrize("seed", range(3))
def test_the_best_at_each_value_is_the_least(seed, tmp_path):
    draw = random.Random(seed)
    scores = {(a, b, c): draw.random() for a in "pqr" for b in (0, 1) for c in (None, 2.5)}
    for (a, b, c), score in scores.items():
        write_job(tmp_path, score, {"a": a, "b": b, "c": c})
    sweep = load_sweep(tmp_path)
    for at, key in enumerate("abc"):
        expected = {point[at]: min(v for other, v in scores.items() if other[at] == point[at]) for point in scores}
        assert {value: best.mean for value, best in sweep.best_by(key).items()} == expected


def test_folders_with_other_data_are_pointed_out(tmp_path):
    for name in ("a", "b"):
        write_job(tmp_path / name, 0.5, {"x": name}, data=name)
    assert "ran on different data" in call("report", tmp_path / "a", tmp_path / "b").out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["first", "--by", "model.nmae"], "no key or config group of these jobs. Did you mean model.name"),
        (["first", "--by", "lr,name"], "name is no key or config group of these jobs. Choose from model.name."),
        (["first", "second", "--by", "seed"], "The seeds of one setting differ in seed"),
        (["first", "absent"], "absent is not a folder"),
        (["first", "empty"], "empty holds no jobs"),
        (["first", "other_metric"], "first ranks by the lowest error, and other_metric ranks by the lowest bleu"),
        (["first", "other_mode"], "other_mode ranks by the highest error"),
        ([".", "--save-best", "conf/experiment/best.yaml"], "so none is the best"),
        (["first", "--save-best", "conf/experiment/best.yml"], "a plain name that ends in .yaml"),
        (["first", "--save-best", "conf/experiment/mine.yaml"], "mine.yaml already exists"),
    ],
)
def test_bad_input_changes_nothing(words, message, two, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/mine.yaml").write_text("lr: 3\n")
    write_job(tmp_path / "other_metric", 0.5, {}, metric="bleu", bleu=30)
    write_job(tmp_path / "other_mode", 0.5, {}, mode="max")
    before = contents(tmp_path)
    outcome = call("report", *words)
    assert outcome.status == 1 and message in outcome.err and contents(tmp_path) == before


def test_a_list_of_folders_is_explained(two):
    with pytest.raises(ConfigError, match=r"Put a \* before a list"):
        load_sweep(list(two))


@pytest.mark.zoo
def test_the_work_grows_in_step_with_the_jobs(tmp_path):
    def calls_for(jobs):
        for number in range(jobs):
            write_job(tmp_path / f"{jobs}" / f"{number % 2}", number, {"x": number // 2}, number % 2, rows=ROWS)
        folders = list((tmp_path / f"{jobs}").iterdir())
        with cProfile.Profile() as profile:
            sweep = load_sweep(*folders)
            assert len(sweep.jobs) == jobs and sweep.curves and sweep.ranking and repr(sweep)
            assert call("report", *folders, "--by", "x").status == 0
        return pstats.Stats(profile).total_calls

    _, small, medium, large = map(calls_for, (2, 64, 128, 256))  # the first one imports
    assert (large - medium) / (medium - small) == pytest.approx(2, rel=0.02)
