"""The code blocks of the manual, by the `name=` or `file=` on their fences."""

import re

from hydra_optim.config import compat
from tests.commands import ROOT


def blocks(page, label):
    text = (ROOT / "docs" / page).read_text()
    return dict(re.findall(rf"^```\w+ {label}=(\S+)\n(.*?)^```", text, re.S | re.M))


def write_files(page, folder):
    for name, text in blocks(page, "file").items():
        if "version_base" not in compat.main_arguments():  # as the manual says for Hydra 1.4
            text = text.replace(', version_base="1.3"', "")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def run(page, *names):
    """Run these blocks in turn, and give their variables."""
    variables = {"__name__": __name__}
    for name in names:
        exec(compile(blocks(page, "name")[name], f"{page}:{name}", "exec"), variables)
    return variables
