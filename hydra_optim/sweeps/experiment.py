"""The experiment file that `--save-best` writes: a job's overrides, as an option of a config group.

Hydra 1.3 lets an `override` in the app's own defaults list win over one in such a file. So a launch that names the file
repeats its choices on the command line, and a job in which one is still lost is refused.
"""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from hydra_optim.config import identity, yaml_files
from hydra_optim.errors import ConfigError
from hydra_optim.sweeps.ranking import Sweep
from hydra_optim.sweeps.result import ONE_JOB, Result, key_of

_HEADER = "# @package _global_\n"
_MARK = "# Written by hydra-optim-report --save-best."
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)


def save_experiment(sweep: Sweep, path: Path) -> list[str]:
    """Write the best setting to a new file. Returns lines that say how to run it."""
    path = path.expanduser()
    folder = path.absolute().resolve().parent
    if path.suffix != ".yaml" or not (_NAME.fullmatch(path.stem) and _NAME.fullmatch(folder.name)):
        raise ConfigError(
            f"Hydra couldn't choose {path}: it needs a plain name that ends in .yaml, in a folder with a plain name. "
            "Give a path such as conf/experiment/best.yaml."
        )
    job = sweep.best.main_job
    if reasons := sweep.why_unsettled():
        raise ConfigError("\n".join([f"{path} isn't written, since another setting may yet win.", *reasons]))
    if job.choices.get(folder.name) == path.stem:
        raise ConfigError(f"The best setting builds on {folder.name}={path.stem}, so choose another name than {path}.")
    content = OmegaConf.to_yaml(_experiment(job, sweep.differences.edited, folder))
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(f"{_HEADER}{_MARK}\n{content}")
    except FileExistsError:
        raise ConfigError(f"{path} already exists, and stays as it is. Delete it, or choose another name.") from None
    return _how_to_run(job, path, folder)


def _experiment(job: Result, edited_keys: list[str], folder: Path) -> dict[str, Any]:
    options: dict[str, Any] = {key: job.choices[key] for key in edited_keys if key in job.choices}
    added_groups = set()
    values = OmegaConf.create()
    for key in edited_keys:
        if key in job.written:
            OmegaConf.update(values, key, _unmasked(job.written[key]))
    for text in job.overrides:
        key, value = key_of(text), OverridesParser.create().parse_override(text).value()
        if text.startswith("~"):
            raise ConfigError(
                f"The best setting has the override {text}, and a config file can't delete anything. Repeat it with: "
                f"{shlex.join(job.command)}"
            )
        if _chooses_an_option(job, key, value):
            options[key] = value
            if text.startswith("+"):
                added_groups.add(key)
        elif not identity.is_under(key, job.ignored_keys):  # those say how a run is carried out
            _set(values, job, key, value)
    if ONE_JOB in job.command:  # one of its options would start the sweep again
        values.hydra = {"mode": None}

    # The file takes the place of its own group's option, so it names that by its path.
    own_groups = [group for group in {**job.choices, **options} if group in folder.parts[-2:]]
    own_options = {group: options.pop(group, job.choices.get(group)) for group in own_groups}
    defaults: list[Any] = [f"/{group}/{name}" for group, names in own_options.items() for name in _as_list(names)]
    defaults += [{f"/{group}": option} for group, option in options.items() if group in added_groups]
    defaults += [{f"override /{group}": option} for group, option in options.items() if group not in added_groups]
    written: Any = OmegaConf.to_container(values)
    return {"defaults": [*defaults, "_self_"], **written}


def _chooses_an_option(job: Result, key: str, value: Any) -> bool:
    if isinstance(value, dict):
        return False
    if key in job.choices or "/" in key or "@" in key:
        return True
    # Hydra notes no choice for a list of options.
    return isinstance(value, list) and _list_at(job, key) is None


def _list_at(job: Result, key: str) -> str | None:
    """The key of the list that `key` is, or names an item of."""
    dotted = key.replace("[", ".")
    lists = (name for name, value in job.written.items() if isinstance(value, list))
    return next((name for name in lists if identity.is_under(dotted, [name])), None)


def _set(values: DictConfig, job: Result, key: str, value: Any) -> None:
    if whole_list := _list_at(job, key):  # a file can't change one item of a list
        key, value = whole_list, _unmasked(job.written[whole_list])
    OmegaConf.update(values, key, value)


def _unmasked(value: Any) -> Any:
    """A stored value as a config writes it. Text from the environment is its interpolation."""
    if isinstance(value, dict):
        return {key: _unmasked(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_unmasked, value))
    return identity.interpolation_of(value) or value


def _as_list(names: Any) -> list[Any]:
    if names is None:
        return []
    return names if isinstance(names, list) else [names]


def _how_to_run(job: Result, path: Path, folder: Path) -> list[str]:
    words = [word for word in job.command if word.startswith("--") or "=" not in word]  # all but the overrides
    searched = [Path(word.partition("=")[2]) for word in words if word.startswith("--config-dir=")]
    condition = ""
    if not searched:
        words.append(f"--config-dir={os.path.normpath(path.parent / os.pardir)}")
    elif searched[0].resolve() != folder.parent:  # Hydra takes only one
        condition = f", once it is in {searched[0] / folder.name}"
    added = f"+{folder.name}="
    is_in_defaults_list = folder.name in job.choices and not any(text.startswith(added) for text in job.overrides)
    choice = f"{'' if is_in_defaults_list else '+'}{folder.name}={path.stem}"
    return [f"Wrote {path}. To run it{condition}:", f"  {shlex.join([*words, choice])}"]


def saved_choices(overrides: list[str], config_folders: list[Path]) -> list[str]:
    """Overrides for the choices of each experiment file that `overrides` name, but for groups that those choose."""
    typed = {key_of(text): text.partition("=")[2] for text in overrides}
    choices = _choices_of_files(typed.items(), config_folders)
    return [f"{group}={option}" for group, (option, _) in choices.items() if group not in typed]


def check_saved_choices(hydra: Any) -> None:
    """Refuse a job whose experiment file has lost a choice to the app's defaults list. `hydra` is its Hydra config."""
    chosen = dict(hydra.runtime.choices)
    overrides: Any = OmegaConf.to_container(hydra.overrides.task)
    typed = set(map(key_of, overrides))
    folders = [Path(source.path) for source in hydra.runtime.config_sources if source.schema == "file"]
    for group, (option, file) in _choices_of_files(chosen.items(), folders).items():
        if group not in typed and chosen.get(group, option) != option:
            raise ConfigError(
                f"{file} chooses {group}={option}, but your defaults list wins with {group}={chosen[group]}. "
                f"Name that file alone on the command line, or add {group}={option} there."
            )


def _choices_of_files(chosen: Iterable[tuple[str, Any]], folders: list[Path]) -> dict[str, tuple[str, Path]]:
    """By group, the option that a chosen experiment file overrides it with, and that file."""
    choices = {}
    names = [
        f"{group}/{option}.yaml" for group, option in chosen if re.fullmatch(r"[\w./-]{1,200}", f"{group}{option}")
    ]
    for path in [folder / name for name in names for folder in reversed(folders)]:
        if not path.is_file() or _MARK.encode() not in path.read_bytes():
            continue
        yaml_files.check_file(path, is_option=True)
        with path.open("rb") as file:  # so that an error names it
            content = yaml.load(file, yaml_files.LOADER)
        entries = content.get("defaults") if isinstance(content, dict) else None
        for key, option in [item for entry in _as_list(entries) if isinstance(entry, dict) for item in entry.items()]:
            if str(key).startswith("override /") and isinstance(option, str):
                choices[key.removeprefix("override /")] = option, path
    return choices
