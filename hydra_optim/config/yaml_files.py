"""Faults in users' YAML files that Hydra passes over, hangs on, or reports without the file's name."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from hydra_optim.errors import ConfigError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_REPEATED_VALUES = 10_000  # that aliases add

LOADER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader

_PACKAGE_LINE = re.compile(r"^\ufeff?\s*#\s*@package\b", re.MULTILINE)
_HEADER_THAT_HYDRA_READS = re.compile(r"(\s*#\s*@.*\n)*\s*#\s*@package\b")


def check_file(path: Path, *, is_option: bool) -> None:
    """Check a file that Hydra is about to load. `is_option` says that it belongs to a config group."""
    if path.stat().st_size > MAX_BYTES:
        raise ConfigError(f"{path} is over the limit for a config, {MAX_BYTES:,} bytes. Shorten it.")
    try:
        text = path.read_text(encoding="utf-8")
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    # Hydra ignores `# @package` unless it opens the file, and then puts the file's keys in another place.
    if is_option and _PACKAGE_LINE.search(text) and not _HEADER_THAT_HYDRA_READS.match(text):
        cause = "a byte-order mark (BOM)" if text.startswith("\ufeff") else "another line"
        raise ConfigError(f"{path} has {cause} before `# @package`, so Hydra ignores that line. Remove it.")
    if problem := _too_large(text):
        raise ConfigError(f"{path} is over the limit for a config: {problem}.")


@dataclass
class _Extent:
    """The size of a YAML value, with its aliases written out."""

    values: int = 1
    depth: int = 0


@functools.lru_cache(maxsize=256)  # Hydra loads each file several times for each job
def _too_large(text: str) -> str | None:
    """Which limit the document is over. This follows the parser's events, so it builds nothing."""
    anchors: dict[str | None, _Extent] = {}
    open_values = [_Extent()]
    repeated = 0
    try:
        for event in yaml.parse(text, LOADER):
            if isinstance(event, yaml.CollectionStartEvent):
                anchors[event.anchor] = _Extent(depth=1)
                open_values.append(anchors[event.anchor])
                ended = _Extent(values=0)
            elif isinstance(event, yaml.CollectionEndEvent):
                ended = open_values.pop()
            elif isinstance(event, yaml.AliasEvent):
                ended = anchors.get(event.anchor, _Extent())
                if any(ended is value for value in open_values):
                    return f"the alias *{event.anchor} contains itself"
                repeated += ended.values
            else:
                ended = _Extent()
            if repeated > MAX_REPEATED_VALUES:
                return f"its aliases repeat more than {MAX_REPEATED_VALUES:,} values"
            if len(open_values) - 1 + ended.depth > MAX_DEPTH:
                return f"it is nested more than {MAX_DEPTH} deep"
            open_values[-1].values += ended.values
            open_values[-1].depth = max(open_values[-1].depth, ended.depth + 1)
    except yaml.YAMLError:
        pass  # Hydra reports it, with the file and the line
    return None


def refuse_yml(missing: str | None, folders: list[Path]) -> None:
    """Raise if the config that Hydra misses is in one of `folders`, but ends in .yml. None stands for any config."""
    for folder in folders:
        for path in sorted([*folder.glob("*.yml"), *folder.glob("*/*.yml")]):
            if missing is None or path.stem in missing:
                raise ConfigError(f"{path} ends in .yml, and Hydra reads only .yaml. Rename it.")
