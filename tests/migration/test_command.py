"""`hydra-optim-import` and `import_config` as users call them: files, bases, and what is written."""

import logging
import subprocess
import sys

import pytest
from hydra import compose, initialize_config_dir

import hydra_optim
from hydra_optim import ConfigError
from hydra_optim.config import compat
from hydra_optim.config.node import plain
from hydra_optim.config.reader import GROUPS
from hydra_optim.migration.command import main
from hydra_optim.migration.document import load
from tests.commands import ROOT

DETIC = """\
MODEL:
  META_ARCHITECTURE: CustomRCNN
SOLVER:
  USE_CUSTOM_SOLVER: True
  BASE_LR: 2e-4
  STEPS: (60000, 80000)
  MAX_ITER: 90000
  BACKBONE_MULTIPLIER: 0.1
  CUSTOM_MULTIPLIER: 0.5
  CUSTOM_MULTIPLIER_NAME: ["offsets", "größe"]
  CLIP_GRADIENTS:
    ENABLED: True
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.yaml").write_text(DETIC, encoding="utf-8")
    return tmp_path


def failure(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        main(words)
    message = capsys.readouterr().err
    assert stop.value.code == 1 and message.startswith("Error: ") and message.count("\n") == 1
    return message


def written(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.yaml")}


def test_the_written_recipe_is_short_and_composes_to_what_import_config_gives(folder, capsys, caplog):
    main(["old.yaml"])
    said = capsys.readouterr().out
    assert "90,000 updates" in said and "batch of 16" in said and "FREEZE_AT" in said and "recipe=old" in said
    assert (folder / "conf/optimizer/imported_old.yaml").read_text() == (
        "# Part of recipe=old.\ndefaults:\n  - sgd\n  - _self_\n\n"
        "lr: 0.0002\nweight_decay: 0.0001\nbase_batch_size: 16\n"
    )

    with caplog.at_level(logging.WARNING, "hydra_optim"):
        direct = plain(hydra_optim.import_config("old.yaml"))
    assert "FREEZE_AT" in caplog.text
    for text in (said, caplog.text, (folder / "conf/recipe/old.yaml").read_text()):
        assert "Assumed" in text and "SOLVER.WARMUP_ITERS=1000" in text and "SOLVER.BASE_LR" not in text
    assert direct["grouping"]["rules"]["custom"]["match"] == ["*offsets*", "*größe*"]

    (folder / "conf/app.yaml").write_text("defaults: [hydra_optim, _self_]")
    hydra_optim.register()
    version = {"version_base": "1.3"} if "version_base" in compat.main_arguments() else {}
    with initialize_config_dir(str(folder / "conf"), **version):
        composed = plain(compose("app", ["recipe=old"]))
        assert compose("app", ["recipe=old", "schedule=linear"]).schedule.warmup == 0
    assert composed == {group: direct[group] for group in GROUPS}


def test_nothing_is_overwritten_without_force(folder, capsys):
    mine = folder / "conf/clip/imported_old.yaml"
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    assert "--force" in failure(capsys, "old.yaml")
    assert written(folder / "conf") == {"clip/imported_old.yaml": b"mine"}
    main(["old.yaml", "--force"])
    assert "max_value" in mine.read_text()


@pytest.mark.parametrize(("stem", "name"), [("swin", "my_swin"), ("7 b.v2", "my_7_b_v2"), ("null", "my_null")])
def test_a_recipes_name_is_one_that_hydra_can_select(folder, capsys, stem, name):
    (folder / "old.yaml").rename(folder / f"{stem}.yaml")
    main([f"{stem}.yaml", "--config-dir", "configs"])
    assert (folder / f"configs/recipe/{name}.yaml").exists()
    assert "--name" in failure(capsys, f"{stem}.yaml", "--name", stem)


def test_a_file_saved_on_windows_gives_the_same_recipe(folder):
    main(["old.yaml", "--config-dir", "clean"])
    (folder / "old.yaml").write_text(DETIC, encoding="utf-8-sig", newline="\r\n")
    main(["old.yaml", "--config-dir", "windows"])
    assert written(folder / "windows") == written(folder / "clean")
    (folder / "old.json").write_text('{\n\t"a": 1e-4\n}', encoding="utf-8-sig", newline="\r\n")
    assert load(folder / "old.json") == {"a": 1e-4}


def test_bases_merge_mappings_replace_lists_and_are_relative_to_their_heir(folder):
    (folder / "sub").mkdir()
    (folder / "sub/root.yaml").write_text("BASE: ['']\nA: {x: 1, y: [1, 2], z: 1}")
    (folder / "sub/left.yaml").write_text("_BASE_: root.yaml\nA: {y: !!python/tuple [3]}")
    (folder / "right.yaml").write_text("A: {z: 2}")
    (folder / "old.yaml").write_text("_BASE_: [sub/left.yaml, right.yaml]\nA: {x: 0}")
    assert load(folder / "old.yaml") == {"A": {"x": 0, "y": [3], "z": 2}}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("bad.yaml", b"A:\n  b: 1\n C: 2", "not valid YAML: line 3"),
        ("bad.json", b'{"a": 1,}', "not valid JSON"),
        ("bad.yaml", b"_BASE_: gone.yaml", "gone.yaml, which doesn't exist"),
        ("bad.yaml", b"_BASE_: ./bad.yaml", "circular"),
        ("bad.yaml", b"_BASE_: detectron2://Base.yaml", "not a local file"),
        ("bad.yaml", b"_BASE_: {a: 1}", "must be a path"),
        ("bad.yaml", b"", "no keys"),
        ("bad.yaml", b"- 1", "no keys"),
        ("bad.yaml", "lr: 1".encode("utf-16"), "UTF-8"),
        ("bad.yaml", b"#" * 1_000_001, "1 MB"),
        ("bad.py", b"lr = 1", "Python code"),
        (
            "bad.yaml",
            b"lr: !!python/object/apply:os.mkdir [ran]\nopt: sgd\nsched: step",
            "Python code, which isn't run",
        ),
        ("bad.py", b"import os; os.mkdir('ran')", "--trust-code"),
        ("training_args.bin", b"cos\nmkdir\n(Vran\ntR.", "a pickle"),
        ("bad.yaml", b"a: &a [*a]", "contains itself"),
        ("bad.yaml", b"{opt: sgd, sched: step, lr: __import__('os').mkdir('ran')}", "must be a finite number"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_file_gets_a_short_error_and_leaves_nothing(folder, capsys, name, content, message):
    (folder / name).write_bytes(content)
    assert message in failure(capsys, name)
    assert {path.name for path in folder.iterdir()} == {"old.yaml", name}


def test_bad_arguments(capsys):
    assert "doesn't exist" in failure(capsys, "gone.yaml")
    assert "not a file" in failure(capsys, ".")
    assert "batch_size=0" in failure(capsys, "old.yaml", "--batch-size", "0")
    with pytest.raises(ConfigError, match=r"machines=1\.5"):
        hydra_optim.import_config("old.yaml", machines=1.5)


def test_the_command_loads_no_torch():
    code = "from hydra_optim.migration.command import main; main(['old.yaml']); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r}); {code}"], check=True)
