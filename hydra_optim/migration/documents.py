"""Loading another project's YAML or JSON file, merged with the files that it inherits from."""

import json
from pathlib import Path
from typing import Any

import yaml

from hydra_optim.config.yaml_files import MAX_BYTES
from hydra_optim.errors import ConfigError

_BASE_KEYS = ("_BASE_", "BASE")  # detectron2's and Swin's


class _Loader(yaml.SafeLoader):
    """Builds plain data only. detectron2 tags the tuples in the configs that it saves."""


def _tuple_as_list(loader: _Loader, node: Any) -> list[Any]:
    return loader.construct_sequence(node)


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _tuple_as_list)


def load(path: Path, inherited_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The file's keys on top of its bases' keys. `inherited_by` is the chain of files that led to this one."""
    if path.resolve() in [child.resolve() for child in inherited_by]:
        raise ConfigError(f"The bases are circular: {' -> '.join(map(str, [*inherited_by, path]))}.")
    if not path.is_file():
        problem = "is not a file" if path.exists() else "doesn't exist"
        if inherited_by:
            raise ConfigError(f"{inherited_by[-1]} inherits from {path}, which {problem}.")
        raise ConfigError(f"{path} {problem}.")

    document = _parse(path)
    inherited: dict[str, Any] = {}
    for base in _pop_bases(document, path):
        inherited = _merge(inherited, load(path.parent / base, (*inherited_by, path)))
    return _merge(inherited, document)


def _parse(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise ConfigError(f"{path} is over the limit for a config, {MAX_BYTES:,} bytes (1 MB).")
    if path.suffix == ".py":
        raise ConfigError(f"{path} is Python code, which importing never runs. Use hydra_optim.compare instead.")
    language = "JSON" if path.suffix.lower() == ".json" else "YAML"
    try:
        text = path.read_text(encoding="utf-8-sig")
        document = json.loads(text) if language == "JSON" else yaml.load(text, _Loader)
    except OSError as error:
        raise ConfigError(f"{path} can't be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. If it is a config, save it as UTF-8.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid {language}: {_describe(error)}.") from None
    if not isinstance(document, dict) or not document:
        raise ConfigError(f"{path} is not a config: it holds no keys with values.")
    return document


def _describe(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1}: {error.problem}"
    return str(error).splitlines()[0]


def _pop_bases(document: dict[str, Any], path: Path) -> list[Path]:
    bases = []
    for key in _BASE_KEYS:
        value = document.pop(key, None) or []
        names = value if isinstance(value, list) else [value]
        if not all(isinstance(name, str) for name in names):
            raise ConfigError(f"{path}: {key} must be a path or a list of paths.")
        for name in filter(None, names):  # Swin's default is [""]
            if "://" in name:
                raise ConfigError(f"{path}: {key}={name} is not a local file. Give the path of a copy.")
            bases.append(Path(name))
    return bases


def _merge(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Mappings merge, and other values replace."""
    merged = dict(base)
    for key, value in own.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = _merge(base[key], value)
        else:
            merged[key] = value
    return merged
