"""Another project's config as plain data: from a file with its bases, or from an object; and a user's overrides."""

import argparse
import json
import os
import warnings
from collections import ChainMap
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from hydra_optim.config.yaml_files import MAX_BYTES, check_file
from hydra_optim.errors import ConfigError
from hydra_optim.migration.section import OPTIMIZER_WORDS

_BASE_KEYS = ("_BASE_", "BASE")  # detectron2's and Swin's
_PICKLE_SUFFIX = ".bin"  # of the training_args.bin that transformers' Trainer saves


class _Code:
    """Stands for a value that a YAML file computes in Python. Every check of a value refuses it."""

    def __repr__(self) -> str:
        return "<Python code, which isn't run>"


class _Attribute:
    """Stands for an object's attribute that is none of its fields: only the user's code reads it, so no reader may."""

    def __repr__(self) -> str:
        return "<an attribute that is no field, and that Trainer doesn't read>"


class _Loader(yaml.SafeLoader):
    """Builds plain data only. detectron2 tags the tuples in the configs that it saves, and computes anchor sizes."""


def _tuple_as_list(loader: _Loader, node: Any) -> list[Any]:
    return loader.construct_sequence(node)


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _tuple_as_list)
_Loader.add_multi_constructor("tag:yaml.org,2002:python/", lambda *_: _Code())


def read_document(source: Any, *, trust_code: bool) -> dict[str, Any]:
    """The keys of a file, a mapping, or an object such as a `TrainingArguments`."""
    if not isinstance(source, str | os.PathLike):
        return _keys_of(source)
    path = Path(source)
    if path.suffix not in (".py", _PICKLE_SUFFIX):
        return load(path)
    _check_exists(path)
    _check_size(path)
    if not trust_code:
        kind = "Python code" if path.suffix == ".py" else "a pickle, which can hold code"
        raise ConfigError(
            f"{path} is {kind}, and reading it runs that code. If it is an mmengine config or a training_args.bin, "
            "and you trust it, give trust_code (--trust-code). For any other, use hydra_optim.compare."
        )
    return _keys_of(_run_with_mmengine(path) if path.suffix == ".py" else _unpickle(path))


def _keys_of(source: Any) -> dict[str, Any]:
    keys = source
    if isinstance(source, DictConfig):
        keys = OmegaConf.to_container(source, resolve=True)
    elif isinstance(source, argparse.Namespace):
        keys = vars(source)
    elif hasattr(source, "to_dict") and not isinstance(source, type):
        keys = source.to_dict()
        if isinstance(keys, Mapping):
            keys = {**_attributes_of(source), **keys}
    if not isinstance(keys, Mapping):
        raise ConfigError(
            f"A {type(source).__name__} can't be imported. Give a file's path, a dict, a TrainingArguments or "
            "mmengine's Config."
        )
    return {key: value.value if isinstance(value, Enum) else value for key, value in keys.items()}


def _attributes_of(source: Any) -> dict[str, _Attribute]:
    """The object's and its classes' that speak of the optimizer and are switched on. `to_dict` has only fields."""
    values = ChainMap(getattr(source, "__dict__", {}), *(dict(vars(cls)) for cls in type(source).__mro__))
    names = [name for name in values if OPTIMIZER_WORDS.search(name.lower()) and not name.startswith("_")]
    return {name: _Attribute() for name in names if _is_switched_on(values[name])}


def _is_switched_on(value: Any) -> bool:
    is_method_or_property = hasattr(value, "__get__")
    return value is not None and value is not False and not is_method_or_property


def _run_with_mmengine(path: Path) -> Any:
    try:
        from mmengine.config import Config
    except ImportError:
        raise ConfigError(f"Reading {path} needs hydra-optim's extra `mmengine`: pip install mmengine-lite") from None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of configs that were renamed
            return Config.fromfile(path, import_custom_modules=False)
    except (Exception, SystemExit) as error:  # the file may raise anything
        raise ConfigError(f"mmengine can't read {path}: {type(error).__name__}: {_describe(error)}") from error


def _unpickle(path: Path) -> Any:
    import torch

    try:
        return vars(torch.load(path, map_location="cpu", weights_only=False))  # another version's has other fields
    except Exception as error:  # a pickle may raise anything
        raise ConfigError(f"{path} can't be read as a TrainingArguments: {_describe(error)}") from error


def load(path: Path, inherited_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The file's keys on top of its bases' keys. `inherited_by` is the chain of files that led to this one."""
    if path.resolve() in [child.resolve() for child in inherited_by]:
        raise ConfigError(f"The bases are circular: {' -> '.join(map(str, [*inherited_by, path]))}.")
    _check_exists(path, inherited_by)
    document = _parse(path)
    inherited: dict[str, Any] = {}
    for base in _pop_bases(document, path):
        inherited = _merge(inherited, load(path.parent / base, (*inherited_by, path)))
    return _merge(inherited, document)


def _check_exists(path: Path, inherited_by: tuple[Path, ...] = ()) -> None:
    if path.is_file():
        return
    problem = "is not a file" if path.exists() else "doesn't exist"
    if inherited_by:
        raise ConfigError(f"{inherited_by[-1]} inherits from {path}, which {problem}.")
    raise ConfigError(f"{path} {problem}.")


def _check_size(path: Path) -> None:
    if path.stat().st_size > MAX_BYTES:
        raise ConfigError(f"{path} is over the limit for a config, {MAX_BYTES:,} bytes (1 MB).")


def _parse(path: Path) -> dict[str, Any]:
    _check_size(path)
    language = "JSON" if path.suffix.lower() == ".json" else "YAML"
    try:
        check_file(path, is_option=False)
        text = path.read_text(encoding="utf-8-sig")
        document = json.loads(text) if language == "JSON" else yaml.load(text, _Loader)
    except OSError as error:
        raise ConfigError(f"{path} can't be read: {error.strerror}.") from None
    except ConfigError:
        raise
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid {language}: {_describe(error)}.") from None
    if not isinstance(document, dict) or not document:
        raise ConfigError(f"{path} is not a config: it holds no keys with values.")
    return document


def _describe(error: BaseException) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1}: {error.problem}"
    return str(error).partition("\n")[0]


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


def key_of(override: str) -> str:
    return str(override).partition("=")[0].strip().removeprefix("~")


def apply_overrides(document: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """A copy with each `KEY=VALUE` set and each `~KEY` dropped."""
    for override in overrides:
        key, equals, text = (part.strip() for part in str(override).partition("="))
        drops = key.startswith("~")
        is_complete = not equals if drops else bool(text)
        if not is_complete or not all(key.removeprefix("~").split(".")):
            raise ConfigError(f"The override {override!r} must be KEY=VALUE, or ~KEY to drop a key.")
        *parents, name = key.removeprefix("~").split(".")
        document = holder = dict(document)
        for parent in parents:
            holder = _copy_child(holder, _index_in(holder, parent, override), override)
        index = _index_in(holder, name, override)
        is_new = isinstance(holder, dict) and index not in holder
        if drops and is_new:
            raise ConfigError(f"The override {override!r} drops a key that the config doesn't have.")
        if drops:
            del holder[index]
            continue
        holder[index] = _parse_value(text, override)
    return document


def _index_in(holder: Any, name: str, override: str) -> Any:
    if isinstance(holder, dict):
        return name
    if not name.isdecimal() or int(name) >= len(holder):
        raise ConfigError(f"The override {override!r} has {name} where a list needs an index below {len(holder)}.")
    return int(name)


def _copy_child(holder: Any, index: Any, override: str) -> Any:
    """Replace a section or a list with a copy, so that the user's own dict stays as it was."""
    child = holder.get(index) if isinstance(holder, dict) else holder[index]
    if not isinstance(child, Mapping | list | tuple | None):
        raise ConfigError(f"The override {override!r} takes {index} for a section, and it is a single value.")
    holder[index] = list(child) if isinstance(child, list | tuple) else dict(child or {})
    return holder[index]


def _parse_value(text: str, override: str) -> Any:
    try:
        return None if text == "None" else yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"The override {override!r} has no valid value: {_describe(error)}.") from None
