"""Our flags, among Hydra's. Hydra reads `sys.argv` itself, so it is given a line without them."""

import argparse
import functools
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from hydra_optim.config import compat
from hydra_optim.runs.app import Flags
from hydra_optim.runs.source import digest_of_code
from hydra_optim.sweeps.result import is_hydras_own

_HELP = """
hydra_optim's flags:
  --explain             Print and draw the plan, and train nothing.
  --resume              Go on from the folder's checkpoint, although the config has changed.
  --keep-checkpoints N  In a sweep, delete the checkpoints of all but the N best settings.
  --top N               Run the N best settings in hydra.sweep.dir again, with the overrides given, such as seed=0,1,2.
"""


@dataclass
class CommandLine:
    flags: Flags
    hydra_words: list[str]
    hydra_arguments: argparse.Namespace
    top: int | None = None

    @classmethod
    def read(cls, source: Path, config_path: str | None) -> "CommandLine":
        """`source` is the file that defines the app's function, and `config_path` is relative to it."""
        ours = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        ours.add_argument("--explain", action="store_true")
        ours.add_argument("--resume", action="store_true")
        ours.add_argument("--keep-checkpoints", type=_count, metavar="N")
        ours.add_argument("--top", type=functools.partial(_count, least=1), metavar="N")
        given, rest = ours.parse_known_args()
        script = sys.argv[0]
        program = ("python", script) if script.endswith(".py") else (Path(script).name,)
        code = digest_of_code(source, config_path)
        flags = Flags(program, code, given.explain, given.resume, given.keep_checkpoints)
        return cls(flags, rest, compat.get_args_parser().parse_intermixed_args(rest), given.top)

    @property
    def overrides(self) -> list[str]:
        return list(self.hydra_arguments.overrides)

    @property
    def _options(self) -> list[str]:
        return [word for word in self.hydra_words if word not in self.overrides]

    def as_sweep(self, options: list[str], overrides: list[str]) -> "CommandLine":
        """This line as a sweep of other `overrides`. Hydra's own stay, and typed options win over `options`."""
        hydras_own = [text for text in self.overrides if is_hydras_own(text)]
        return self._with_words(["--multirun", *options, *self._options, *hydras_own, *overrides])

    def with_overrides(self, more: list[str]) -> "CommandLine":
        return self._with_words([*self._options, *self.overrides, *more]) if more else self

    def _with_words(self, words: list[str]) -> "CommandLine":
        return replace(self, hydra_words=words, hydra_arguments=compat.get_args_parser().parse_intermixed_args(words))

    @property
    def runs_jobs(self) -> bool:
        asked = self.hydra_arguments
        return not any([asked.help, asked.hydra_help, asked.cfg, asked.info, asked.shell_completion])

    @property
    def help(self) -> str | None:
        return _HELP if self.hydra_arguments.help else None

    def for_hydra(self, more_overrides: list[str]) -> list[str]:
        """The `sys.argv` for Hydra. Hydra 1.3 allows no flag between two overrides, so they all go to the end."""
        if not self.runs_jobs:
            return [sys.argv[0], *self.hydra_words]
        return [sys.argv[0], *self._options, *self.overrides, *more_overrides]

    def for_one_job(self, words: list[str]) -> list[str]:
        """The `sys.argv` for Hydra to run the job that `words` describe, whatever else this line asks for."""
        config_path = self.hydra_arguments.config_path
        return [sys.argv[0], *([f"--config-path={config_path}"] if config_path else []), *words]


def _count(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of at least {least}")
    return int(text)
