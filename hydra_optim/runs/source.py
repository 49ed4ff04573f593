"""A digest of an app's own Python files, by which a ranking shows the jobs that ran other code."""

import ast
import glob
import hashlib
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_TARGET = re.compile(rb"""_target_['"]?(?:\s*:\s*str)?\s*[:=]\s*['"]?([\w.]+)""")  # in YAML, a dict or a dataclass
_CONFIG_FILES = ("*.yaml", "*/*.yaml", "*/*/*.yaml")  # no deeper: the configs' folder may also hold a data set


def digest_of_code(source: Path, config_path: str | None) -> str:
    """It changes with `source`, and with the files in its folder that an import or a `_target_` leads to.

    It reads the files, since `sys.modules` lacks what is imported only once a job runs.
    """
    source = source.resolve()
    folder = source.parent
    above_packages = next((path for path in source.parents if not (path / "__init__.py").exists()), folder)

    def files_of(module: str, importer: Path) -> list[Path]:
        dots = len(module) - len(module.lstrip("."))
        roots = importer.parents[dots - 1 : dots] if dots else {folder, above_packages}
        found = (path for root in roots for path in _files_on_the_way(root, module[dots:]))
        return [path for path in found if path.is_relative_to(folder) and path.is_file()]

    targets = _targets_in_configs(folder / config_path) if config_path else set()
    pending = [source, *(path for target in targets for path in files_of(target, source))]
    contents: dict[Path, bytes] = {}
    while pending:
        if (path := pending.pop()) not in contents:
            contents[path] = content = _read(path)
            pending += [file for module in {*_imports(content), *_targets(content)} for file in files_of(module, path)]
    return hashlib.sha256(b"".join(contents[path] for path in sorted(contents))).hexdigest()[:12]


def _files_on_the_way(root: Path, module: str) -> Iterator[Path]:
    """The files that importing `module` may run."""
    for name in filter(None, module.split(".")):
        yield root / f"{name}.py"
        root = root / name
        yield root / "__init__.py"


def _imports(content: bytes) -> Iterator[str]:
    """`from a import b` gives `a.b`, since `b` may be a module."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # importing the file gives them
            tree = ast.parse(content)
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = "." * node.level + (f"{node.module}." if node.module else "")
            yield from (package + alias.name for alias in node.names)


def _targets_in_configs(folder: Path) -> set[str]:
    paths = [folder / name for pattern in _CONFIG_FILES for name in glob.glob(pattern, root_dir=folder)]
    return {target for path in paths if path.name != "multirun.yaml" for target in _targets(_read(path))}


def _targets(content: bytes) -> list[str]:
    return [name.decode() for name in _TARGET.findall(content)]


def _read(path: Path) -> bytes:
    with suppress(OSError):  # such as a notebook's cell, or an editor's dangling link
        return path.read_bytes()
    return b""
