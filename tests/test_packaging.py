"""Installed in each way, the commands work from an empty folder."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.commands import ROOT, call, python


def run(*command, status=0, env=None, **keys):
    outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env={**outside, **(env or {})}, **keys
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for name in ("conf", "hydra_optim", "scripts", "tests"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    for words in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm all"):
        run("git", *words.split(), cwd=copy)
    return copy


def install(folder, *what):
    """A new environment with our package alone. It borrows the others, but not their .pth files."""
    venv.create(folder)
    packages = Path(run(folder / "bin/python", "-c", "import site; print(site.getsitepackages()[0])").strip())
    (packages / "zz_borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(
        folder / "bin/python",
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        *what,
    )
    return folder / "bin"


def test_every_package_is_listed():
    """`make zoo` installs for real. This finds its commonest failure at once."""
    packages = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "hydra_optim").rglob("*.py")}
    listed = re.search(r"^packages = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M)[1]
    assert set(re.findall(r'"(.*?)"', listed)) == {*packages, "hydra_optim.conf"}


@pytest.mark.zoo
@pytest.mark.parametrize("way", ["wheel", "git", "editable"])
def test_an_install_works_from_an_empty_folder(way, source, tmp_path):
    what = {"git": [f"git+file://{source}"], "editable": ["-e", source]}.get(way)
    if way == "wheel":  # `build` makes it from the sdist
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source)
        what = list((tmp_path / "dist").glob("*.whl"))
        names = set(zipfile.ZipFile(what[0]).namelist())
        wanted = [
            *(ROOT / "conf").rglob("*.yaml"),
            *(ROOT / "hydra_optim").rglob("*.py"),
            ROOT / "hydra_optim/py.typed",
        ]
        assert {
            f"hydra_optim/{path.relative_to(ROOT)}".replace("hydra_optim/hydra_optim", "hydra_optim") for path in wanted
        } <= names
        assert all(name.startswith("hydra_optim") for name in names)
    commands = install(tmp_path / "env", *what)
    (empty := tmp_path / "empty").mkdir()

    probe = (
        "import hydra_optim, importlib.util as u; print(hydra_optim.__file__, *map(u.find_spec, ['conf', 'scripts']))"
    )
    where, *others = run(commands / "python", "-c", probe, cwd=empty).split()
    assert not where.startswith(str(ROOT / "hydra_optim")) and others == ["None", "None"]
    listed = run(commands / "hydra-optim-train", "--help", cwd=empty)
    for group in (
        path for path in (ROOT / "conf").iterdir() if path.is_dir() and path.name not in ("hydra", "__pycache__")
    ):
        assert f"{group.name}: {', '.join(sorted(path.stem for path in group.glob('*.yaml')))}\n" in listed
    if way != "wheel":  # they differ from it only in where the files lie
        return
    job = "recipe=simmim_finetune", "train.epochs=1", "data.test_fraction=0.75", "schedule.warmup=0"
    assert "level_4" in run(commands / "hydra-optim-train", "-m", *job, "hydra.sweep.dir=sweep", cwd=empty)
    for name in ("explain", "evaluate", "import"):
        run(commands / f"hydra-optim-{name}", "--help", cwd=empty)
    assert "Best:" in run(commands / "hydra-optim-report", "sweep", cwd=empty)


HIDE = "import sys; sys.modules.update(dict.fromkeys(['sklearn'])); "


@pytest.mark.zoo
def test_without_the_extra_the_library_works():
    library = "import hydra_optim as h, torch; h.build(h.compose(), torch.nn.Linear(1, 1), total_steps=1)"
    assert python("-c", f"{HIDE}{library}; print('timm' in sys.modules)").stdout.strip() == "False"


@pytest.mark.parametrize("command", ["explain", "evaluate"])
def test_without_the_extra_the_commands_say_so(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "sklearn", None)
    outcome = call(command, *(["."] if command == "evaluate" else []))
    assert outcome.status == 1 and "needs hydra-optim's extra `train`" in outcome.err


@pytest.mark.parametrize(
    "program", ["hydra-optim-train", pytest.param("python scripts/train.py", marks=pytest.mark.zoo)]
)
def test_shell_completion(program):
    line = f"{program} grouping=sw"
    script = (
        f'installer="$({program} -sc install=bash)"; eval "$installer"; '
        f'COMP_LINE="{line}"; COMP_POINT={len(line)}; COMP_WORDS=({line}); COMP_CWORD={line.count(" ")}; '
        'hydra_bash_completion; echo "${COMPREPLY[@]}"'
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    assert "swin_layer_decay" in run("bash", "-c", script, cwd=ROOT, env={"PATH": path})
