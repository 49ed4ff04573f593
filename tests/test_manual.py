"""The manual is complete, and its commands run."""

import dataclasses
import functools
import inspect
import re
import runpy
import shlex
from pathlib import Path

import pytest

import hydra_optim
from hydra_optim.config.option import SCHEMAS
from hydra_optim.grouping.options import Rule
from hydra_optim.train.options import Explain, Train
from tests import manual
from tests.commands import ROOT, call, call_function, write_images

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands_of(page):
    blocks = re.findall(r"^```bash\n(.*?)^```", page.read_text(), re.S | re.M)
    lines = [line for block in blocks for line in block.replace("\\\n", " ").splitlines()]
    return [shlex.split(line.replace(".venv/bin/", ""), comments=True) for line in lines]


def test_the_reference_is_current_and_complete():
    text = (ROOT / "docs/reference.md").read_text()
    assert text == "\n".join(runpy.run_path(str(ROOT / "scripts/reference.py"))["sections"]()), "run `make docs`"
    for path in (ROOT / "conf").glob("*/*.yaml"):
        assert path.stem.startswith("recipe_") or f"`{path.parent.name}={path.stem}`" in text
    for schema in (*SCHEMAS.values(), Rule, Train, Explain):
        assert all(f"| `{field.name}` |" in text for field in dataclasses.fields(schema) if field.name[0] != "_")
    assert "`ConfigError`" in text and "### `Run`" in text


def test_the_reference_has_every_argument_of_every_public_function():
    text = (ROOT / "docs/reference.md").read_text()
    functions = {name: getattr(hydra_optim, name) for name in hydra_optim.__all__ if name not in ("ConfigError", "Run")}
    functions.update(
        {f"run.{name}": member for name, member in vars(hydra_optim.Run).items() if name[0] != "_" and callable(member)}
    )
    for name, function in functions.items():
        section = text.split(f"### `{name}`\n")[1].split("\n#")[0]
        assert all(
            f"| `{argument}` |" in section for argument in inspect.signature(function).parameters if argument != "self"
        ), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
    for target, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def shortened(words):
    """A command of the trainer for two tiny epochs, and for a sweep's first point."""
    short = ["train.epochs=2", "train.batch_size=64", "data.image_size=16", "data.workers=0"]
    if "data=custom" not in words:
        short += ["data.val_fraction=0.03", "data.test_fraction=0.9"]
    if not {"data=custom", "data=folder"} & set(words):
        short.remove("data.workers=0")
    if "hydra/sweeper=search" in words:
        short.append("hydra.sweeper.n_trials=1")
    replaced = {override.split("=")[0] for override in short}
    kept = [word if "[" in word else word.split(",")[0] for word in words if word.split("=")[0] not in replaced]
    return kept + short


def check_command(program, *words):
    if program == "make":
        assert re.search(rf"^{words[0]}:", (ROOT / "Makefile").read_text(), re.M)
    elif program == "pip":  # test_packaging.py installs in each way
        extras = re.findall(r"\w+", "".join(re.findall(r"\[(.*)\]", words[-1])))
        assert all(f"\n{name} = [" in (ROOT / "pyproject.toml").read_text() for name in extras)
    elif program == "torchrun":  # test_distributed.py runs it
        assert call("train", *words[3:], "--cfg", "job").status == 0
    elif any("hydra/launcher" in word for word in words):  # test_launchers.py runs them; Slurm isn't here
        assert call("train", *(word.split(",")[0] for word in words if word != "-m"), "--cfg", "hydra").status == 0
    else:
        outcome = run_command(program, *words)
        assert outcome.status == 0, outcome.out + outcome.err


def run_command(program, *words):
    if words[0] == "app.py":
        return call_function(functools.partial(runpy.run_path, "app.py", run_name="__main__"), *words)
    if program == "hydra-optim-evaluate":
        (only_job,) = Path("sweep").glob("*/best.pt")
        return call("evaluate", only_job.parent, *words[1:])
    if program in ("python", "hydra-optim-train"):
        words = [word.replace("scripts/examples", f"{ROOT}/scripts/examples") for word in words]
        words = words[1:] if program == "python" else words
        if "dinov2_digits" in words:  # the benchmark's part `halving` runs it
            return call("train", *(word for word in shortened(words) if word != "-m"), "--cfg", "job")
        return call("train", *shortened(words))
    return call(program.removeprefix("hydra-optim-"), *words)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)], ids=lambda page: page.name)
def test_the_commands_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HYDRA_OPTIM_ALLOW", "my_data.*,torchvision.*")
    write_images(tmp_path / "photos", count=30)
    for name in ("your-app.md", page):
        manual.write_files(name, tmp_path)
    for words in commands_of(page):
        check_command(*words)
    if page.name == "tutorial.md":
        assert manual.run(page, "load")["model"].pretrained_cfg["label_names"] == list("0123456789")


def test_the_grouping_file(tmp_path):
    manual.write_files("groupings.md", tmp_path)
    words = "grouping=mine", "explain.tensors=[head.fc.weight,norm.bias]", "explain.plot=false"
    said = call("explain", "--config-dir", tmp_path / "conf", *words, f"hydra.run.dir={tmp_path}").out
    assert "rate 0.01, weight decay 0.05" in said and "betas [0.9, 0.95] by rule norms" in said
