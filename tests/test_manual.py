"""The manual is complete, and its commands run."""

import dataclasses
import re
import shlex

import pytest

import hydra_optim
from hydra_optim.config.schema import SCHEMAS
from hydra_optim.grouping.options import Rule
from hydra_optim.train.options import Explain, Train
from tests import manual
from tests.commands import ROOT, call, python, write_images
from tests.train.test_distributed import on_loopback, torchrun  # noqa: F401

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = [
    line
    for page in PAGES
    for block in re.findall(r"^```bash\n(.*?)^```", page.read_text(), re.S | re.M)
    for line in block.replace("\\\n", " ").splitlines()
]


def test_the_reference_is_current_and_complete():
    text = (ROOT / "docs/reference.md").read_text()
    assert text == python(ROOT / "scripts/reference.py").stdout, "run `make docs`"
    for path in (ROOT / "conf").glob("*/*.yaml"):
        assert path.stem.startswith("recipe_") or f"`{path.parent.name}={path.stem}`" in text
    for schema in (*SCHEMAS.values(), Rule, Train, Explain):
        assert all(f"| `{field.name}` |" in text for field in dataclasses.fields(schema) if field.name[0] != "_")
    assert all(f"| `{name}" in text for name in hydra_optim.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
    for target, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_runs(line, tmp_path, monkeypatch):
    """As written, but for one short epoch, and a sweep's first point."""
    monkeypatch.chdir(tmp_path)
    program, *words = shlex.split(line.replace(".venv/bin/", ""), comments=True)
    short = ["train.epochs=1", "train.batch_size=128", "data.image_size=16"]
    if program == "make":
        assert re.search(rf"^{words[0]}:", (ROOT / "Makefile").read_text(), re.M)
    elif program == "pip":  # test_packaging.py installs in each way
        extras = re.findall(r"\[(.*)\]", words[-1])
        assert all(f"\n{name} = [" in (ROOT / "pyproject.toml").read_text() for e in extras for name in e.split(","))
    elif program == "torchrun":
        assert "Finished" in torchrun(ROOT / words[2], *words[3:], *short).stdout
    elif program == "hydra-optim-explain":
        assert call("explain", *words).status == 0
    else:
        words = [word.split(",")[0] for word in (words[1:] if program == "python" else words)]
        write_images(tmp_path / "photos", count=80)
        if "hydra/launcher" in line:  # test_launchers.py runs them; Slurm isn't here
            words = [word for word in words if not word.startswith("hydra.launcher.partition")]
            assert call("train", *(word for word in words if word != "-m"), "--cfg", "hydra").status == 0
            return
        short += ["hydra.sweeper.n_trials=1"] * ("sweeper" in line)
        words = [word for word in words if word.split("=")[0] not in {key.split("=")[0] for key in short}]
        outcome = call("train", *words, *short)
        assert outcome.status == 0 and "Finished" in outcome.out, outcome.err


def test_the_grouping_file(tmp_path):
    manual.write_files("groupings.md", tmp_path)
    words = "grouping=mine", "explain.tensors=[head.fc.weight,norm.bias]", "explain.plot=false"
    said = call("explain", "--config-dir", tmp_path / "conf", *words, f"hydra.run.dir={tmp_path}").out
    assert "rate 0.01, weight decay 0.05" in said and "betas [0.9, 0.95] by rule norms" in said


def test_the_readmes_loop():
    found = manual.run("../README.md", "loop")
    rates = {name: group["lr"] for group in found["optimizer"].param_groups for name in group["param_names"]}
    assert rates["head.weight"] == pytest.approx(1e-3 * 0.5**0.9)
    assert rates["cls_token"] == pytest.approx(1e-3 * 0.5**0.9 * 0.75**13)
    assert found["optimizer"].grad_norm > 0
