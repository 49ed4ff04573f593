import json
import random
import re
import shutil
import statistics
import sys

import pytest
from filelock import FileLock
from omegaconf import OmegaConf

from hydra_optim import ConfigError
from hydra_optim.report.summary import summarise
from hydra_optim.sweeps.ranking import Sweep
from hydra_optim.sweeps.result import Result
from hydra_optim.sweeps.space import note_space
from tests.commands import ROOT, python
from tests.helpers import config
from tests.report.sweeps import at_rung, csv_rows, report, table, write_job

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    """They take most of a report's time, and have tests of their own."""
    monkeypatch.setitem(sys.modules, "hydra_optim.report.gallery", None)


@pytest.mark.parametrize(("mode", "order"), [("max", [0, 1, 2]), ("min", [2, 1, 0])])
def test_a_clear_winner(mode, order, tmp_path):
    said = report(tmp_path, {0.1: [0.5, 0.6], 0.7999999999999999: [0.8, 0.9], 1.0: [0.7, 0.7]}, mode=mode)
    rows = [["0.8", "0.8500", "0.0707", "2"], ["1.0", "0.7000", "0.0000", "2"], ["0.1", "0.5500", "0.0707", "2"]]
    assert table(said)[0] == ["rank", "x", "error", "spread", "seeds"]
    assert table(said)[1:] == [[str(rank), *rows[row]] for rank, row in enumerate(order, 1)]
    assert "within the spread" not in said and ("edge" in said) == (mode == "min")
    assert f"python 'my app.py' x={0.1 if mode == 'min' else 0.7999999999999999} seed=0" in said


@pytest.mark.parametrize("seed", range(4))
def test_the_order_is_that_of_the_means(seed, tmp_path):
    draw = random.Random(seed)
    scale, mode = 10.0 ** draw.choice([-14, 0, 9]), ["min", "max"][seed % 2]
    scores = {x: [scale * draw.uniform(-1, 1) for _ in range(draw.randint(1, 3))] for x in range(8)}
    found = table(report(tmp_path, scores, mode=mode))[1:]
    expected = sorted(scores, key=lambda x: statistics.mean(scores[x]), reverse=mode == "max")
    assert [int(row[1]) for row in found] == expected
    assert float(found[0][2]) == pytest.approx(statistics.mean(scores[expected[0]]), rel=5e-3, abs=0)


@pytest.mark.parametrize(("tie_break", "best"), [("loss", 2), ("test_loss", 1)])
def test_ties_go_to_the_lower_tie_break_but_never_by_test_data(tie_break, best, tmp_path):
    for x, loss in ((1, 0.9), (2, 0.3)):
        write_job(tmp_path, 0.5, {"x": x}, tie_break=tie_break, loss=loss, test_loss=loss)
    said = summarise(tmp_path)
    assert f"Best: x={best}" in said and "test_loss" not in table(said)[0]
    assert re.search(r"It has test_loss 0.\d000, which the ranking didn't use", said)


def test_the_first_releases_columns_and_ranking(tmp_path):
    sweep = shutil.copytree(ROOT / "tests/stored/version_1", tmp_path / "sweep", ignore=shutil.ignore_patterns("*.pt"))
    assert table(summarise(sweep))[:2] == [
        ["rank", "optimizer.lr", "val_accuracy", "spread", "val_loss", "seeds"],
        ["1", "0.01", "0.2006", "-", "2.2379", "1"],
    ]
    assert ",".join(csv_rows(sweep)[0]) == (
        "job,status,optimizer.lr,train.seed,val_accuracy,val_loss,best_val_accuracy,best_epoch,epochs,skipped_updates,"
        "reason"
    )


@pytest.mark.parametrize(
    ("scores", "words"),
    [
        ({1: [0.1, 0.1], 2: [0.5, 0.5], 3: [0.6, 0.6]}, "x=1 is at the lower edge"),
        ({1: [0.9, 0.9], 2: [0.5, 0.5], 3: [0.1, 0.1]}, "x=3 is at the upper edge"),
        ({"a": [0.1, 0.3], "b": [0.25, 0.25]}, "lead over x=b (0.0500) is within the spread over seeds (0.1414)"),
        ({"a": [0.7], "b": [0.75]}, "lead of 0.0500 rests on one seed. Launch with --top 3 seed=0,1,2"),
        ({"a": [0.1], "b": [0.5, 0.5]}, "lead of 0.4000 rests on one seed"),
        ({"a": [0.1, None], "b": [0.5, None]}, "Only 1 of its 2 seeds finished"),
        ({"a": [0.1, None], "b": [0.5, 0.6]}, "x=a has a better mean, but only 1 of its 2 seeds finished"),
    ],
)
def test_doubts_are_said(scores, words, tmp_path):
    assert words in report(tmp_path, scores)
    assert words in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("status", "at_the_edge"), [("interrupted", True), ("diverged", False), ("stopped", False)])
def test_only_an_answer_extends_the_range(status, at_the_edge, tmp_path):
    write_job(tmp_path, 0.0, {"x": 3}, status=status, reason="")
    assert ("upper edge" in report(tmp_path, {1: [0.5], 2: [0.1]})) == at_the_edge


@pytest.mark.parametrize(
    ("key", "best", "other", "advised"),
    [
        ("grouping.layer_decay", 1.0, 0.8, False),
        ("grouping.layer_decay", 0.9, 0.8, True),
        ("generator.grouping.layer_decay", 1.0, 0.8, False),
        ("grouping.rules.head.lr_mult", 0, 1, False),
        ("optimizer.weight_decay", 0.0, 0.05, False),
        ("clip.max_norm", 1.0, 5.0, True),
        ("schedule.warmup", 0, 100, False),
        ("schedule.warmup", 100, 0, True),
        ("dropout", 0.0, 0.1, False),
        ("width", 1.0, 0.5, True),
    ],
)
def test_no_advice_to_go_past_a_keys_bound(key, best, other, advised, tmp_path):
    cfg = config("grouping=layer_decay", "clip=global_norm")
    cfg["grouping"]["rules"] = {"head": {"match": "head", "lr_mult": 2}}
    cfg["generator"] = {"grouping": cfg["grouping"]}
    assert ("beyond it" in report(tmp_path, {best: [0.1], other: [0.2]}, key, config=cfg)) == advised


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        ({"config": {"lr": 0.1}}, {"config": {"lr": 0.2}}, "lr"),
        ({"config": {}}, {"config": {"model": {"dropout": 0.1}}}, "model.dropout"),
        ({"choices": {"optimizer": "sgd"}}, {"choices": {"optimizer": "adam"}}, "optimizer"),
    ],
)
def test_an_edited_config_is_not_credited_to_the_swept_key(before, after, named, tmp_path):
    report(tmp_path, {1: [0.5], 2: [0.4]}, **before)
    write_job(tmp_path, 0.3, {"x": 2}, seed=1, **after)
    said = report(tmp_path, {3: [0.1]}, **after)
    assert table(said)[0][:3] == ["rank", "x", named] and named in csv_rows(tmp_path)[0]
    assert [row[1] for row in table(said)[1:]] == ["3", "2", "2", "1"]
    assert f"The jobs also differ in {named}, which no override set" in said


def test_what_makes_no_new_setting(tmp_path):
    """Ignored keys, keys that repeat others, and a key that an earlier release didn't store."""
    for seed in (0, 1):
        cfg = {**config(), "device": f"cuda:{seed}", "data": {"seed": seed}}
        if seed:
            del cfg["optimizer"]["eps"]
        fields = {"ignored_keys": ["device", "workers"], "interpolations": {"data.seed": "${seed}"}}
        write_job(tmp_path, 0.5, {"workers": seed}, seed, config=cfg, name=f"seed={seed}", **fields)
    said = summarise(tmp_path)
    assert table(said)[1:] == [["1", "0.5000", "0.0000", "2"]] and "differ" not in said


def test_a_swept_option_explains_only_its_own_keys(tmp_path):
    for recipe, optimizer, epochs in (("a", "sgd", 5), ("b", "adamw", 9)):
        cfg = {**config(f"optimizer={optimizer}"), "epochs": epochs}
        write_job(tmp_path, 0.5, {"recipe": recipe}, config=cfg, choices={"recipe": recipe, "optimizer": optimizer})
    said = summarise(tmp_path)
    assert table(said)[0][:3] == ["rank", "recipe", "error"]
    assert "The swept options also differ in epochs." in said


@pytest.mark.parametrize("score", [None, float("nan"), "high", True, "absent"])
def test_a_result_without_the_metric_gets_a_row_that_says_so(score, tmp_path):
    path = write_job(tmp_path, score, {"x": 1}) / "result.json"
    path.write_text(path.read_text().replace('"error": "absent", ', ""))
    assert "No finished job can be ranked by error" in summarise(tmp_path)
    said = report(tmp_path, {2: [0.5]})
    assert "x=1,seed=0: finished. It has no finite value of error" in said and "Best: x=2" in said
    assert "no finite value" in csv_rows(tmp_path)[1][-1]


def test_other_goals_are_never_ranked_together(tmp_path):
    write_job(tmp_path, 0.9, {"x": 1}, mode="max")
    write_job(tmp_path, 0.9, {"x": 2}, metric="bleu", bleu=30)
    write_job(tmp_path, 0.9, {"x": 3}, metric="test_error", test_error=0.1)
    said = report(tmp_path, {4: [0.5], 5: [0.6]})
    assert re.findall(r"Best: x=(\d), with (\w+)", said) == [
        ("1", "error"),
        ("2", "bleu"),
        ("3", "test_error"),
        ("4", "error"),
    ]
    assert "different goals (highest error, lowest bleu" in said and "didn't use" not in said


def test_an_app_without_a_seed_key(tmp_path):
    said = report(tmp_path, {1: [0.5], 2: [0.25]}, seed_key=None)
    assert table(said) == [["rank", "x", "error"], ["1", "2", "0.2500"], ["2", "1", "0.5000"]]
    assert csv_rows(tmp_path)[0] == ["job", "status", "x", "error", "reason"]


def test_the_ranking_says_which_weights(tmp_path):
    write_job(tmp_path, 0.1, {"x": 1}, ranked_weights="average")
    said = report(tmp_path, {2: [0.5]})
    assert [row[-1] for row in table(said)] == ["weights", "average", "raw"]
    assert "with error 0.1000 on the averaged weights." in said


@pytest.mark.parametrize(
    ("per_epoch", "saving"),
    [(10, "ran 280 of a full grid's 720 updates: a saving of 61%"), (0, "3.1 jobs in place of 8: a saving of 61%")],
)
def test_halving(per_epoch, saving, tmp_path):
    histories = {"a": {1: 0.2}, "b": {1: 0.01}, "c": {1: 0.4, 3: 0.3}, "d": {1: 0.5, 3: 0.6, 9: 0.7}}
    for x, history in histories.items():
        epochs = max(history)
        for seed in (0, 1):
            rungs = [at_rung(epoch / 9, v + seed / 10, epoch) for epoch, v in history.items()]
            fields = {"rungs": rungs, "share_done": epochs / 9, "updates": per_epoch * epochs}
            write_job(
                tmp_path, rungs[-1]["value"], {"x": x}, seed, status="stopped" if epochs < 9 else "finished", **fields
            )
    said = summarise(tmp_path)
    assert [" ".join(row) for row in table(said)[1:]] == [
        "1 d 0.7500 0.0707 2 the end",
        "- c 0.3500 0.0707 2 epoch 3 (33%)",
        "- b 0.0600 0.0707 2 epoch 1 (11%)",
        "- a 0.2500 0.0707 2 epoch 1 (11%)",
    ]
    assert "Best: x=d" in said and "Halving stopped 3 of 4 settings early" in said and saving in said
    assert "lead" not in said and not Sweep.read(tmp_path).left_out
    assert csv_rows(tmp_path)[0][-2:] == ["share_done", "reason"]


def test_no_saving_is_claimed_while_halving_is_under_way(tmp_path):
    rungs = [at_rung(0.2, 0.5, 1)]
    write_job(tmp_path, 0.5, {"x": 1}, 0, status="stopped", rungs=rungs, share_done=0.2, updates=10)
    assert "Halving hasn't finished" in summarise(tmp_path)
    write_job(tmp_path, 0.9, {"x": 2}, 0, updates=50)
    write_job(tmp_path, 0.7, {"x": 3}, 0, status="interrupted", rungs=rungs, share_done=0.4, updates=20)
    said = summarise(tmp_path)
    assert "Halving hasn't finished" in said and "a saving of" not in said


def test_stopped_seeds_are_averaged_at_one_rung(tmp_path):
    first, second = at_rung(0.1, 0.8), at_rung(0.3, 0.2)
    write_job(tmp_path, 0.2, {"x": 1}, 0, status="stopped", rungs=[first, first, second])
    write_job(tmp_path, 0.6, {"x": 1}, 1, status="stopped", rungs=[{**first, "value": 0.6}])
    assert table(summarise(tmp_path))[1] == ["-", "0.7000", "0.1414", "2", "10%"]


def test_running_killed_and_unreadable_jobs_are_listed_but_not_ranked(tmp_path):
    running, _ = (write_job(tmp_path, 0.01, {"x": x}, status="running") for x in (1, 2))
    (write_job(tmp_path, 0.01, {"x": 3}) / "result.json").write_text("{")
    write_job(tmp_path, None, {"x": 4}, status="failed")
    with FileLock(running / ".lock"):
        assert "No job has finished" in summarise(tmp_path)
        said = report(tmp_path, {5: [0.5]})
    assert re.findall(r"x=\d,seed=0: (\w+)", said) == ["running", "killed", "unreadable", "failed"]
    assert "Best: x=5" in said


@pytest.mark.parametrize("damage", ["absent", None, 3, "text", [3], {"a": []}])
def test_no_damage_to_a_key_of_a_result_costs_the_report(damage, tmp_path):
    write_job(tmp_path, 0.5, {"x": 1})
    fields = {"choices": {}, "interpolations": {}, "ignored_keys": [], "code": [], "updates": 3, "share_done": 1}
    path = write_job(tmp_path, 0.9, {"x": 2}, rungs=[at_rung(0.5, 1)], **fields) / "result.json"
    whole = json.loads(path.read_text())
    for key in whole:
        damaged = {**whole, key: damage}
        if damage == "absent":
            del damaged[key]
        path.write_text(json.dumps(damaged))
        said = summarise(tmp_path)
        assert "with error 0.5000" in said
        if damage == "absent" and key in ("status", "metric", "mode", "config", "overrides"):
            assert f"unreadable. {path} is damaged: it has no {key}." in said


@pytest.mark.parametrize("status", ["diverged", "failed"])
def test_a_setting_that_lost_seeds_follows_the_complete_ones(status, tmp_path):
    for x, scores in {"a": [0.1, None, None], "b": [0.2, 0.2, None], "c": [0.9] * 3, "d": [0.8] * 3}.items():
        for seed, score in enumerate(scores):
            write_job(tmp_path, score, {"x": x}, seed, status="finished" if score else status, reason="")
    said = summarise(tmp_path)
    assert [row[1] for row in table(said)[1:]] == ["d", "c", "b", "a"] and "Best: x=d" in said


def test_a_seed_that_is_still_running_costs_no_rank(tmp_path):
    with FileLock(write_job(tmp_path, None, {"x": "a"}, 1, status="running") / ".lock"):
        assert "Best: x=a" in report(tmp_path, {"a": [0.1], "b": [0.5, 0.5]})


@pytest.mark.parametrize("status", ["interrupted", "running"])  # with no lock, the last was killed
def test_a_seed_that_was_cut_short_costs_no_rank_and_leaves_the_winner_open(status, tmp_path):
    folder, saved = tmp_path / "sweep", tmp_path / "best.yaml"
    write_job(folder, None, {"x": "a"}, 1, status=status)
    said = report(folder, {"a": [0.1], "b": [0.5, 0.5]})
    assert "Best: x=a" in said and "isn't settled, since these jobs are unfinished: x=a,seed=1." in said
    with pytest.raises(ConfigError, match="may yet win"):
        summarise(folder, save_best=saved)
    assert not saved.exists()


def test_a_seed_that_halving_counted_as_lost_costs_the_rank(tmp_path):
    Result.read(write_job(tmp_path, None, {"x": "a"}, 1, status="running")).note_as_lost("It lost.")
    said = report(tmp_path, {"a": [0.1], "b": [0.5, 0.5]})
    assert "Best: x=b" in said and "x=a,seed=1: killed. It lost." in said and "settled" not in said


def test_one_other_value_for_the_leaders_is_no_range(tmp_path):
    write_job(tmp_path, 0.1, {"x": "a", "epochs": 9})
    assert "edge of" not in report(tmp_path, {"a": [0.2], "b": [0.5]}, config={"epochs": 6})


def test_a_setting_whose_further_seeds_halving_stopped_is_not_the_best(tmp_path):
    write_job(tmp_path, 0.9, {"x": "a"}, 1, status="stopped", rungs=[at_rung(0.5, 0.9)])
    assert "Best: x=b" in report(tmp_path, {"a": [0.1], "b": [0.5, 0.5]})


def test_jobs_that_ran_other_code_are_shown(tmp_path):
    old, new = "a" * 16, "b" * 16
    for x, code in {1: [], 2: [old], 3: [old]}.items():
        write_job(tmp_path, x, {"x": x}, code=code)
    assert "code" not in summarise(tmp_path).replace(str(tmp_path), "")
    write_job(tmp_path, 4, {"x": 4}, code=[old, new])
    said = report(tmp_path, {5: [5]}, code=[new])
    assert [row[-1] for row in table(said)] == ["code", "-", "aaaaaaa", "aaaaaaa", "aaaaaaa+bbbbbbb", "bbbbbbb"]
    assert "ran other code than aaaaaaa: x=4,seed=0, x=5,seed=0." in said
    assert [row[-2] for row in csv_rows(tmp_path)][-2:] == ["aaaaaaa+bbbbbbb", "bbbbbbb"]


def test_a_folder_of_runs_and_sweeps_is_ranked_whole(tmp_path):
    write_job(tmp_path / "monday", 0.5, {"x": 1}, name="09-00")
    write_job(tmp_path / "tuesday", 0.1, {"x": 2})
    (tmp_path / "tuesday" / "sweep.json").write_text('{"version": 2, "fixed": {}, "swept": []}')
    assert "Best: x=2" in summarise(tmp_path)
    assert [row[0] for row in csv_rows(tmp_path)[1:]] == ["monday/09-00", "tuesday/x=2,seed=0"]


def test_users_text_stays_text(tmp_path):
    for number, value in enumerate(["<script>", "=1+1", "a\x1b[2J\nb"]):
        write_job(tmp_path, 0.5, {"x": value}, name=str(number), metric="<b>", **{"<b>": 1})
    said = summarise(tmp_path)
    assert "\x1b" not in said and len(table(said)) == 4
    assert csv_rows(tmp_path)[2][2] == "'=1+1"
    assert not re.search("<script>|<b>", (tmp_path / "report.html").read_text())


@pytest.mark.parametrize("missing", ["matplotlib", "PIL"])
def test_without_a_library_only_the_pictures_are_missing(missing, tmp_path):
    report(tmp_path, {1.0: [0.1], 0.5: [0.2]}, "grouping.layer_decay", config=config("grouping=layer_decay"))
    script = (
        f"import pathlib, sys; sys.modules['{missing}'] = sys.modules['torch'] = None\n"
        "from hydra_optim.report.summary import summarise; print(summarise(pathlib.Path(sys.argv[1])))"
    )
    said = python("-c", script, tmp_path).stdout
    assert "Best: grouping.layer_decay=1.0" in said and "beyond it" not in said
    assert re.search(f"no pictures, since .*\\(.*{missing}", (tmp_path / "report.html").read_text())


def test_a_folder_without_jobs_is_an_error(tmp_path):
    with pytest.raises(ConfigError, match="holds no jobs"):
        summarise(tmp_path)
    with pytest.raises(ConfigError, match="is not a folder"):
        summarise(tmp_path / "absent")


@pytest.mark.parametrize(
    ("space", "best", "other", "words"),
    [
        ("choice(32,64,128)", 64, 128, None),
        ("choice(32,64,128)", 32, 128, "at the lower edge"),
        ("choice(32,64,128)", 128, 64, "at the upper edge"),
        ("range(1,9,2)", 7, 3, "at the upper edge"),
        ("range(1,9,2)", 5, 3, None),
        ("interval(1,2)", 1.2, 1.9, None),
        ("interval(1,2)", 1.99, 1.995, "near the upper edge"),
        ("interval(0,1)", 0.01, 0.5, None),  # few keys can be negative
        ("tag(log,interval(1e-4,1e-2))", 2e-4, 5e-3, None),
        ("tag(log,interval(1e-4,1e-2))", 1.1e-4, 5e-3, "near the lower edge"),
    ],
)
def test_after_a_search_the_edges_are_those_of_its_space(space, best, other, words, tmp_path):
    def launch(*typed):
        hydra = {"sweeper": {"n_trials": 2, "params": {"x": "1,1000"}}, "overrides": {"task": list(typed)}}
        note_space(tmp_path, OmegaConf.create(hydra))

    launch("x=0.5,7000")  # no job ran
    launch(f"x={space}", "name=a")
    report(tmp_path, {best: [0.1], other: [0.2]})
    launch("x=interval(-9000,9000)")  # such a launch is refused
    said = summarise(tmp_path)
    assert words in said if words else "edge of" not in said


def test_a_tie_of_all_settings_is_said_in_place_of_advice(tmp_path):
    said = report(tmp_path, {1: [0.5], 2: [0.5]})
    assert "2 settings with exactly the same error. Check that the app uses x." in said
    assert "edge of" not in said and "lead" not in said
