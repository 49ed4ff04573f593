"""The manual is complete, and its commands run. Select one page with `-k training.md`."""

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
from hydra_optim.grouping.keys import Rule
from hydra_optim.train.keys import Explain, Train
from tests import manual
from tests.commands import ROOT, TRAIN, call, call_function, python, torchrun, write_images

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


def is_slow(words):
    """Whether only `make zoo` runs the command: it sweeps, starts processes, or needs pretrained weights."""
    needs_a_sweep = words[0] in ("hydra-optim-evaluate", "hydra-optim-report") or "+experiment=best" in words
    return words[0] == "torchrun" or needs_a_sweep or bool({"-m", "model=resnet18", "digits"} & set(words))


def trainers_arguments(program, *words):
    """What a command passes to the trainer, or None if it starts something else."""
    words = [word.replace("scripts/examples", f"{ROOT}/scripts/examples") for word in words]
    if program == "hydra-optim-train":
        return shortened(words)
    if "scripts/train.py" in words:
        return shortened(words[words.index("scripts/train.py") + 1 :])
    return None


def check_without_running(words):
    if arguments := trainers_arguments(*words):
        outcome = call("train", *(word for word in arguments if word != "-m"), "--cfg", "all")
        assert outcome.status == 0, outcome.err


def run_command(program, *words):
    arguments = trainers_arguments(program, *words)
    if program == "make":
        assert re.search(rf"^{words[0]}:", (ROOT / "Makefile").read_text(), re.M)
    elif program == "pip":  # test_packaging.py installs in each way
        extras = re.findall(r"\w+", "".join(re.findall(r"\[(.*)\]", words[-1])))
        assert all(f"\n{name} = [" in (ROOT / "pyproject.toml").read_text() for name in extras)
    elif program == "srun" or "hydra/launcher=slurm" in words:  # they need a cluster
        check_without_running([program, *words])
    elif program == "torchrun":
        script = next(at for at, word in enumerate(words) if word.endswith(".py"))
        assert "Finished" in torchrun(*words[:script], *([TRAIN, *arguments] if arguments else words[script:])).stdout
    elif arguments and any("hydra/launcher" in word for word in words):  # its workers must not outlive the test
        assert "Best" in python(TRAIN, *arguments).stdout
    else:
        outcome = call("train", *arguments) if arguments else call_other(program, *words)
        assert outcome.status == 0, outcome.out + outcome.err


def call_other(program, *words):
    if program == "python":
        return call_function(functools.partial(runpy.run_path, words[0], run_name="__main__"), *words)
    if program == "hydra-optim-evaluate":
        (only_job,) = Path("sweep").glob("*/best.pt")
        return call("evaluate", only_job.parent, *words[1:])
    return call(program.removeprefix("hydra-optim-"), *words)


def cases():
    """Each page with commands; and once more, for `make zoo`, if some of them are slow."""
    for page in filter(commands_of, PAGES):
        yield pytest.param(page, False, id=page.name)
        if any(map(is_slow, commands_of(page))):
            yield pytest.param(page, True, id=f"{page.name}-slow", marks=pytest.mark.zoo)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("page", "with_slow"), list(cases()))
def test_the_commands_of_a_page_run(page, with_slow, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HYDRA_OPTIM_ALLOW", "my_data.*,torchvision.*,transformers.*")
    if not with_slow:
        monkeypatch.setattr("hydra_optim.report.plan_plot.draw_plan", lambda *_: b"")  # it is slower than the command
    write_images(tmp_path / "photos", count=30)
    for name in ("your-app.md", page):
        manual.write_files(name, tmp_path)
    for words in commands_of(page):
        if with_slow or not is_slow(words):
            run_command(*words)
        else:
            check_without_running(words)
    if with_slow and page.name == "tutorial.md":
        assert manual.run(page, "load")["model"].pretrained_cfg["label_names"] == list("0123456789")
    if with_slow and page.name == "sweeps.md":
        assert len(manual.run(page, "load_sweep")["sweep"].best.folders) == 3


@pytest.mark.parametrize("page", ["groupings.md"])
def test_the_grouping_file(page, tmp_path):
    manual.write_files(page, tmp_path)
    words = "grouping=mine", "explain.tensors=[head.fc.weight,norm.bias]", "explain.plot=false"
    said = call("explain", "--config-dir", tmp_path / "conf", *words, f"hydra.run.dir={tmp_path}").out
    assert "rate 0.01, weight decay 0.05" in said and "betas [0.9, 0.95] by rule norms" in said
