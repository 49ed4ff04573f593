"""The pictures are checked through their figures, before these become PNG files."""

import json
import math
import random
import re
from itertools import pairwise

import pytest
import timm

import hydra_optim
from hydra_optim.report import key_plots, plan_plot, setting_plots, tuning_plots
from hydra_optim.report.plan_plot import outline
from hydra_optim.report.summary import summarise
from hydra_optim.sweeps.ranking import Sweep
from tests.commands import python
from tests.helpers import config, meta, small_vit
from tests.report.sweeps import write_job


def figure_of(draw, *arguments):
    """Without our style, so titles are centred, where `get_title` looks for them."""
    return draw.__wrapped__(*arguments)


def ranking_of(folder):
    (ranking,) = Sweep.read(folder).rankings
    return ranking


def texts(items):
    return [item.get_text() for item in items]


def explained(*overrides, stages=None):
    record = hydra_optim.plan(config(*overrides), small_vit()).to_dict()
    groups, stages = record["groups"], stages or {}
    schedule = {
        "total_steps": 100,
        "steps_per_epoch": None,
        "steps": [0, 50, 100],
        "lr": {group["name"]: [0, group["lr"], 0] for group in groups},
        "weight_decay": {group["name"]: [group["weight_decay"] * times for times in (1, 2, 3)] for group in groups},
        "stages": stages,
    }
    return {**record, "title": "grouping.freeze=$a_b^$", "schedule": schedule}


def panels(record):
    figure = figure_of(plan_plot.draw_plan, record)
    return {axes.get_title(): axes for axes in figure.axes}


def test_a_plan_shows_modules_frozen_levels_stages_and_weight_decay():
    stages = {name: {"start": 20, "stop": 70} for name in ("level_2", "level_2.no_decay")}
    frozen = "grouping.freeze=[patch_embed,pos_embed,cls_token,blocks.0.mlp]"
    record = explained("grouping=vit_layer_decay", "grouping.layer_decay=0.5", frozen, stages=stages)
    found = panels(record)
    peaks = found["Peak learning rate by module (level)"]
    assert texts(peaks.get_yticklabels()) == [
        "head, norm  (3)",
        "blocks.1  (2)",
        "blocks.0  (1)",
        "patch_embed, pos_embed, cls_token  (0)",
    ]
    assert texts(peaks.texts) == ["frozen", "2.5e-4, partly frozen", "5e-4", "1e-3"]
    bars = [bar for bars in found["When it trains"].containers for bar in bars]
    assert [(bar.get_x(), bar.get_width()) for bar in bars] == [(0, 100), (20, 50), (0, 100)]
    assert list(found["Weight decay"].lines[0].get_ydata()) == pytest.approx([0.05, 0.1, 0.15])
    assert plan_plot.draw_plan(record).startswith(b"\x89PNG")


def test_a_head_at_ten_times_the_rest_gets_a_log_scale_and_one_learning_rate_does_not():
    assert panels(explained("grouping=backbone_head"))["Learning rate over the run (log scale)"].get_yscale() == "log"
    assert panels(explained("grouping=no_decay"))["Learning rate over the run"].get_yscale() == "linear"
    assert texts(panels(explained("optimizer.lr=0"))["Peak learning rate by module"].texts)[0] == "0"


def test_without_levels_the_outline_names_modules():
    model = meta(timm.create_model, "vit_tiny_patch16_224")
    plan = hydra_optim.plan(config("grouping.freeze=[blocks.0,blocks.1]"), model).to_dict()
    parts = outline(plan["tensors"])
    assert [part.label for part in parts] == "cls_token pos_embed patch_embed blocks.0-1 blocks.2-11 norm head".split()  # noqa: SIM905
    assert sum(len(part.parameters) for part in parts) == len(plan["tensors"])


def test_lines_join_only_settings_that_differ_in_one_key(tmp_path):
    for x in (1, 2, 3):
        for y in (10, 20):
            write_job(tmp_path, x + y, {"x": x, "y": y}, status="diverged" if x + y == 23 else "finished", reason="")
    ranking = ranking_of(tmp_path)
    (axes,) = figure_of(key_plots.draw_metric, ranking, "x").axes
    assert [list(bars.lines[0].get_ydata()) for bars in axes.containers] == [[11, 12, 13], [21, 22]]
    cells = figure_of(key_plots.draw_pair, ranking, "x", "y").axes[0].texts
    assert {text.get_position(): text.get_text() for text in cells}.items() >= {
        (1, 0): "12.00",
        (2, 1): "diverged",
    }.items()


@pytest.mark.parametrize("mode", ["min", "max"])
def test_halvings_one_survivor_is_bright_among_the_stopped(mode, tmp_path):
    write_job(tmp_path, 0.5, {"x": 1, "y": 1}, mode=mode)
    write_job(tmp_path, 0.4, {"x": 2, "y": 2}, mode=mode, status="stopped", share_done=0.25)
    (axes,) = figure_of(key_plots.draw_pair, ranking_of(tmp_path), "x", "y").axes
    assert texts(axes.texts) == ["0.5000", "stopped\nat 25%"]
    assert sum(axes.patches[0].get_facecolor()[:2]) > 1.8  # yellow


def test_a_cell_that_lost_a_seed_says_so(tmp_path):
    write_job(tmp_path, 0.5, {"x": 1, "y": 1})
    write_job(tmp_path, 0.1, {"x": 2, "y": 2})
    write_job(tmp_path, None, {"x": 2, "y": 2}, 1, status="failed")
    axes, colour_bar = figure_of(key_plots.draw_pair, ranking_of(tmp_path), "x", "y").axes
    assert texts(axes.texts) == ["0.5000", "0.1000\n1 of 2 seeds"] and colour_bar.get_ylim() == (0.1, 0.5)


def test_a_search_has_no_lines_and_no_labels_that_overprint(tmp_path):
    draw = random.Random(0)
    for _ in range(6):
        write_job(tmp_path, draw.random(), {"lr": 10 ** draw.uniform(-4, -2), "decay": draw.uniform(0.5, 1)})
    ranking = ranking_of(tmp_path)
    figures = [figure_of(key_plots.draw_metric, ranking, key) for key in ("lr", "decay")]
    for figure in [*figures, figure_of(key_plots.draw_pair, ranking, "lr", "decay")]:
        axes = figure.axes[0]
        figure.draw_without_rendering()
        boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
        assert not axes.lines and all(left.x1 < right.x0 for left, right in pairwise(boxes))


def test_curves_of_an_app_that_counts_steps(tmp_path):
    for seed in (0, 1):
        rows = [{"kind": "train", "epoch": None, "update": u, "loss": 1 / u + seed, "test_loss": 1} for u in (1, 2)]
        rows += [{"kind": "epoch", "epoch": None, "update": u, "error": e} for u, e in ((2, 0.5), (4, None), (6, 0.25))]
        write_job(tmp_path, 0.25, {}, seed, rows=rows)
    ranking = ranking_of(tmp_path)
    lines = setting_plots.read_lines(ranking)
    figure = figure_of(setting_plots.draw_curves, ranking, lines, setting_plots.curve_names(ranking, lines))
    assert [(axes.get_title(), axes.get_xlabel(), axes.lines[0].get_xydata().tolist()) for axes in figure.axes] == [
        ("error", "update", [[2, 0.5], [6, 0.25]]),
        ("loss", "update", [[1, 1.5], [2, 1.0]]),
    ]


def layer_rows():
    def layer(level, update):
        started = level or update > 20
        return {"name": str(level), "trunk": "", "level": level, "update_ratio": started and update / 10**level}

    return [{"update": update, "layers": [layer(0, update), layer(1, update)]} for update in (20, 40)]


def test_layers_against_depth_and_time():
    figure = figure_of(tuning_plots.draw_layers, layer_rows(), "update_ratio", explained("grouping=vit_layer_decay"))
    profiles, heat_map = figure.axes[:2]
    assert texts(profiles.get_yticklabels())[0] == "blocks.0  (1)"
    assert list(profiles.lines[-1].get_xdata()) == [40, 4]
    assert heat_map.collections[0].get_array().filled(math.inf).ravel().tolist() == [math.inf, 40, 2, 4]


def test_the_page_stands_alone_and_no_torch_is_loaded(tmp_path):
    plan = json.dumps(explained("grouping=vit_layer_decay"))
    for x in (1, 2):
        for y in ("$a_b^$", "_b"):
            rows = [{"kind": "epoch", "epoch": 1, "update": 5, "error": x / 10}]
            folder = write_job(tmp_path, x / 10, {"x": x, "y": y}, rows=rows)
            (folder / "plan.json").write_text(plan if x == 1 else "{")
            (folder / "layers.jsonl").write_text("\n".join(map(json.dumps, layer_rows())))
    done = python("-X", "importtime", "-c", "from hydra_optim.cli import report; report()", tmp_path)
    assert "matplotlib" in done.stderr and " torch" not in done.stderr and "Warning" not in done.stderr
    page = (tmp_path / "report.html").read_text()
    assert re.findall(r'alt="(.*?)"', page) == [
        "error against x and y",
        "error against x",
        "error against y",
        "Learning curves",
        "Learning rate against depth",
        "Size of an update, relative to the weights",
    ]
    assert set(re.findall(r'(?:src|href)="(.{14})', page)) == {"data:image/png"}
    assert not re.search("accuracy", page, re.I)


def test_an_app_that_only_returns_its_metric_gets_no_empty_pictures(tmp_path):
    for x in ("a", None):
        write_job(tmp_path, -3.0, {"x": x})
    summarise(tmp_path)
    assert re.findall(r'alt="(.*?)"', (tmp_path / "report.html").read_text()) == ["error against x"]
