"""scripts/examples/, run as scripts."""

import functools
import json
import runpy
import signal

import pytest

from tests.commands import ROOT, call_function, die_at, python, result, rows, start
from tests.runs.apps import assert_same_run

EXAMPLES = ROOT / "scripts" / "examples"


def run_script(name):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def example(name, *arguments):
    outcome = call_function(functools.partial(run_script, name), name, *arguments)
    assert outcome.status == 0, outcome.out + outcome.err
    return outcome.out


def test_the_language_model_is_swept_killed_launched_again_and_ranked(tmp_path):
    small = "steps=24", "eval_every=6", "width=16", "batch_size=8", "context=8"
    swept = "-m", *small, "grouping.layer_decay=0.1,1.0", f"hydra.sweep.dir={tmp_path}/sweep"
    kill = functools.partial(die_at, "replace", 32)
    process = start(swept, tmp_path / "log", kill, functools.partial(run_script, "language_model.py"))
    process.join()
    assert process.exitcode == -signal.SIGKILL, (tmp_path / "log").read_text()
    said = example("language_model.py", *swept)
    assert "is finished" in said and "Resuming" in said and "Best: grouping.layer_decay=1" in said
    example("language_model.py", *small, "grouping.layer_decay=1.0", f"hydra.run.dir={tmp_path}/alone")
    assert_same_run(tmp_path / "sweep" / "grouping.layer_decay=1", tmp_path / "alone")
    assert (tmp_path / "alone" / "layers.jsonl").read_bytes() == (
        tmp_path / "sweep" / "grouping.layer_decay=1" / "layers.jsonl"
    ).read_bytes()


@pytest.mark.zoo
def test_the_text_classifier_learns(tmp_path):
    example("text_classifier.py", "packages=[asyncio,email]", "per_class=48", "epochs=2", f"hydra.run.dir={tmp_path}")
    assert result(tmp_path)["val_accuracy"] > 0.75 and len(rows(tmp_path)) == 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.zoo
def test_the_lightning_app_is_explained_and_ranked(tmp_path):
    assert "all.no_decay" in example("lightning_app.py", "--explain", f"hydra.run.dir={tmp_path}/plan")
    said = example("lightning_app.py", "-m", "epochs=3", "optimizer.lr=1e-5,2e-2", f"hydra.sweep.dir={tmp_path}/sweep")
    assert "Best: optimizer.lr=0.02" in said


@pytest.mark.filterwarnings("ignore")
@pytest.mark.zoo
def test_lora_under_trl_is_swept_over_the_learning_rate_and_the_ratio(tmp_path):
    swept = (
        "optimizer.lr=1e-6,1e-3",
        "grouping.rules.b.lr_mult=1,8",
        "hydra/sweeper=halving",
        "hydra.sweeper.rungs=[0.5]",
    )
    said = example(
        "lora.py", "-m", "layers=2", "samples=8", "batch_size=4", "epochs=2", *swept, f"hydra.sweep.dir={tmp_path}"
    )
    assert "Best: optimizer.lr=0.001 grouping.rules.b.lr_mult=8" in said
    winner = tmp_path / "grouping.rules.b.lr_mult=8,optimizer.lr=0.001"
    tensors = json.loads((winner / "plan.json").read_text())["tensors"]
    lrs = {(name.split(".")[-3], tensor["lr"]) for name, tensor in tensors.items() if not tensor["frozen"]}
    assert lrs == {("lora_A", 1e-3), ("lora_B", 8e-3)} and result(winner)["updates"] == 4


def test_help_of_an_app_loads_no_torch(tmp_path):
    program = "import hydra_optim; hydra_optim.main(metric='loss', mode='min')(lambda cfg: 0)()"
    done = python("-X", "importtime", "-c", program, "--help", cwd=tmp_path)
    assert "hydra_optim.runs" in done.stderr and " torch" not in done.stderr
