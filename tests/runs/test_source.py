"""Which files count as an app's source."""

import pytest

from hydra_optim.runs.source import digest_of_code

USED = {
    "app.py": "import os, data\ndef main():\n    from nets import deep\n",
    "data.py": "import app\nclass Config:\n    _target_: str = 'loaders.Loader'\n",
    "loaders.py": "def broken(:\n",
    "nets/__init__.py": "",
    "nets/deep.py": "from . import blocks\nfrom .parts.norm import Norm\n",
    "nets/blocks.py": "",
    "nets/parts/norm.py": "",
    "losses.py": "",
}
CONFIGS = {"conf/loss/focal.yaml": "_target_: losses.Focal\n"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return digest_of_code(folder / "app.py", "conf")


@pytest.mark.parametrize("name", USED)
def test_an_edit_of_a_file_that_the_app_uses_counts(name, tmp_path):
    assert write(tmp_path, USED | CONFIGS) != write(tmp_path, {name: USED[name] + "edited = True\n"})


@pytest.mark.parametrize("name", ["analyse.py", "nets/draft.py", "tests/__init__.py", "conf/experiment/best.yaml"])
def test_a_file_that_the_app_does_not_import_does_not_count(name, tmp_path):
    assert write(tmp_path, USED | CONFIGS) == write(tmp_path, {name: "import app\n"})


def test_an_app_in_a_package_imports_by_the_packages_name(tmp_path):
    files = {"__init__.py": "", "app.py": "from project.model import Net\n", "model.py": ""}
    assert write(tmp_path / "project", files) != write(tmp_path / "project", {"model.py": "edited = True\n"})
