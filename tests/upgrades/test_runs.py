"""An app's runs that 39c92b5 stored go on as they did in that release. Never regenerate them."""

import functools
import json
import runpy
import shutil

import pytest
import torch

from tests.commands import ROOT, call_function, checkpoint, result, rows

STORED = ROOT / "tests" / "stored" / "39c92b5" / "runs"
WENT_ON = json.loads((STORED / "went_on.json").read_text())


def launch(folder, *arguments, source=STORED):
    app = functools.partial(runpy.run_path, str(source / "app.py"), run_name="__main__")
    outcome = call_function(app, "app.py", *arguments, f"hydra.run.dir={folder}")
    assert outcome.status == 0, outcome.out + outcome.err
    return outcome.out


def assert_went_on(folder, expected):
    # Another processor rounds differently.
    assert [row["val_loss"] for row in rows(folder)] == pytest.approx(expected["val_loss"], rel=1e-3)
    assert checkpoint(folder)["model"]["0.weight"].flatten().tolist() == pytest.approx(expected["weight"], abs=1e-4)
    assert result(folder)["val_loss"] == pytest.approx(min(expected["val_loss"]), rel=1e-3)


@pytest.mark.parametrize("name", WENT_ON)
def test_it_goes_on(name, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    if name == "finished":
        assert "is finished: val_loss 5.3395" in launch(folder)
    said = launch(folder, *WENT_ON[name]["arguments"])
    assert said.count("Warning") == (name == "finished")  # which is made longer
    assert_went_on(folder, WENT_ON[name])


def test_a_scheduler_that_the_app_did_not_keep_catches_up(tmp_path):
    folder = shutil.copytree(STORED / "two_optimizers", tmp_path / "run")
    saved = checkpoint(folder)
    del saved["second_scheduler"]
    torch.save(saved, folder / "last.pt")
    source = (STORED / "app.py").read_text().replace(", second_scheduler=pairs[1][1]", "")
    (tmp_path / "app.py").write_text(source)
    shutil.copytree(STORED / "conf", tmp_path / "conf")
    launch(folder, "two_optimizers=true", source=tmp_path)
    assert_went_on(folder, WENT_ON["two_optimizers"])
