"""Our flags, among Hydra's. Hydra reads `sys.argv` itself, so it is given a line without them."""

import argparse
import hashlib
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hydra_optim.config import compat
from hydra_optim.runs.app import Flags

_HELP = """
hydra_optim's flags:
  --explain             Print and draw the plan, and train nothing.
  --resume              Go on from the folder's checkpoint, although the config has changed.
  --keep-checkpoints N  In a sweep, delete the checkpoints of all but the N best settings.
"""


@dataclass
class CommandLine:
    flags: Flags
    hydra_words: list[str]
    hydra_arguments: argparse.Namespace

    @classmethod
    def read(cls, source: Path) -> "CommandLine":
        """`source` is the file that defines the app's function."""
        ours = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        ours.add_argument("--explain", action="store_true")
        ours.add_argument("--resume", action="store_true")
        ours.add_argument("--keep-checkpoints", type=_count, metavar="N")
        given, rest = ours.parse_known_args()
        script = sys.argv[0]
        program = ("python", script) if script.endswith(".py") else (Path(script).name,)
        flags = Flags(program, _digest_of_code(source), given.explain, given.resume, given.keep_checkpoints)
        return cls(flags, rest, compat.get_args_parser().parse_intermixed_args(rest))

    @property
    def runs_jobs(self) -> bool:
        asked = self.hydra_arguments
        return not any([asked.help, asked.hydra_help, asked.cfg, asked.info, asked.shell_completion])

    @property
    def help(self) -> str | None:
        return _HELP if self.hydra_arguments.help else None

    def for_hydra(self, more_overrides: list[str]) -> list[str]:
        """The `sys.argv` for Hydra. Hydra 1.3 allows no flag between two overrides, so they all go to the end."""
        overrides = self.hydra_arguments.overrides
        if not self.runs_jobs:
            return [sys.argv[0], *self.hydra_words]
        options = [word for word in self.hydra_words if word not in overrides]
        return [sys.argv[0], *options, *overrides, *more_overrides]

    def for_one_job(self, words: list[str]) -> list[str]:
        """The `sys.argv` for Hydra to run the job that `words` describe, whatever else this line asks for."""
        config_path = self.hydra_arguments.config_path
        return [sys.argv[0], *([f"--config-path={config_path}"] if config_path else []), *words]


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a whole number")
    return int(text)


def _digest_of_code(source: Path) -> str:
    """It changes with the Python files beside `source`, and with those in the packages there."""
    digest = hashlib.sha256()
    folders = [source.parent]
    for folder in folders:
        folders += sorted(path.parent for path in folder.glob("*/__init__.py") if not path.parent.is_symlink())
        for path in sorted(folder.glob("*.py")):
            with suppress(OSError):  # such as an editor's dangling link
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
