"""Faults in users' YAML files that Hydra passes over, or reports without the file's name."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from hydra.errors import ConfigCompositionException, MissingConfigException

from hydra_optim.errors import ConfigError

MAX_BYTES = 1_000_000

_PACKAGE_LINE = re.compile(r"^\ufeff?\s*#\s*@package\b", re.MULTILINE)
_HEADER_THAT_HYDRA_READS = re.compile(r"(\s*#\s*@.*\n)*\s*#\s*@package\b")


def check_sizes(folders: Iterable[Path]) -> None:
    for path in _config_files(folders):
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError(
                f"{path} is over the limit for a config, {MAX_BYTES:,} bytes. Shorten it, or move it out of the "
                "config folder."
            )


def check_package_line(path: Path) -> None:
    """Hydra ignores `# @package` unless it opens the file, and then puts the file's keys in another place."""
    text = path.read_text(encoding="utf-8", errors="replace")
    if _PACKAGE_LINE.search(text) and not _HEADER_THAT_HYDRA_READS.match(text):
        cause = "a byte-order mark (BOM)" if text.startswith("\ufeff") else "another line"
        raise ConfigError(f"{path} has {cause} before `# @package`, so Hydra ignores that line. Remove it.")


def name_the_file(error: Exception, folders: list[Path]) -> None:
    """Raise a `ConfigError` if one of the files in `folders` explains an error of Hydra's."""
    # For a `.yml` file, Hydra 1.3 reports a missing config, and 1.4 names the suffix.
    if isinstance(error, MissingConfigException) or "'.yml'" in str(error):
        for path in _config_files(folders, "yml"):
            if path.stem in str(getattr(error, "missing_cfg_file", path.stem)):
                raise ConfigError(f"{path} ends in .yml, and Hydra reads only .yaml. Rename it.") from error
    elif isinstance(error, ConfigCompositionException) and "override" in str(error):
        for path in _config_files(folders):
            if f"@{path.parent.name}" in str(error):  # Hydra has put the file's overrides under its group
                check_package_line(path)
    elif isinstance(error, UnicodeDecodeError):
        for path in _config_files(folders):
            try:
                path.read_text(encoding="utf-8")
            except UnicodeDecodeError:
                raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def _config_files(folders: Iterable[Path], suffix: str = "yaml") -> Iterator[Path]:
    """The configs, and the options of config groups."""
    for folder in folders:
        yield from sorted([*folder.glob(f"*.{suffix}"), *folder.glob(f"*/*.{suffix}")])
