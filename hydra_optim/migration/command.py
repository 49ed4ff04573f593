"""`hydra-optim-import`, which writes an imported recipe into a user's config folder.

A recipe only selects options, so that swapping a config group drops that group's keys. Each config group with keys
therefore gets a small option file of its own. torch is loaded only for timm's registries and for a pickle.
"""

import argparse
import math
import re
import textwrap
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from hydra_optim.config.messages import short_errors
from hydra_optim.errors import ConfigError, some
from hydra_optim.migration.formats import FORMATS
from hydra_optim.migration.importer import read_recipe
from hydra_optim.migration.recipe import Choice, Recipe

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")
_NOT_TEXT_TO_HYDRA = ("null", "true", "false", "nan", "inf")
_COMMENT_WIDTH = 110


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    with short_errors():
        recipe = read_recipe(
            arguments.file,
            arguments.format,
            batch_size=arguments.batch_size,
            machines=arguments.machines,
            overrides=arguments.overrides,
            assume_defaults=arguments.assume_defaults,
            trust_code=arguments.trust_code,
        )
        name = _choose_name(arguments.file, arguments.name)
        texts = _render(recipe, name, arguments.file)
        paths = _write(texts, arguments.config_dir, force=arguments.force)
    print(_summary(recipe, name, paths))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hydra-optim-import",
        description="Write another project's optimizer settings as a recipe in your config folder.",
    )
    add = parser.add_argument
    add("file", metavar="FILE", type=Path, help="the project's config: YAML, JSON, or mmengine's Python")
    add("--format", help=f"{', '.join(FORMATS)}; by default, told from the file's keys")
    add("--batch-size", metavar="N", type=int, help="the samples in one update of the old run, over all devices")
    add("--machines", metavar="N", type=int, help="SlowFast's NUM_SHARDS, if the old run's command line set it")
    add(
        "--set",
        dest="overrides",
        metavar="KEY=VALUE",
        nargs="+",
        action="extend",
        default=[],
        help="values from a fork's code or the old command line, in the file's own keys; ~KEY drops a key",
    )
    add("--assume-defaults", action="store_true", help="give a fork's missing keys the format's own defaults")
    add("--trust-code", action="store_true", help="let mmengine run a .py config, or unpickle a training_args.bin")
    add("--name", help="the recipe's name; by default, the file's")
    add("--config-dir", metavar="DIR", type=Path, default=Path("conf"), help="your config folder (default: conf)")
    add("--force", action="store_true", help="overwrite a recipe of that name")
    return parser


def _summary(recipe: Recipe, name: str, paths: list[Path]) -> str:
    lines = [f"Read as {recipe.format}. {recipe.describe_run()}"]
    for group, choice in recipe.choices().items():
        keys = " ".join(f"{key}={_briefly(key, value)}" for key, value in choice.keys.items())
        lines.append(f"  {group}={choice.option}  {keys}".rstrip())
    if recipe.assumed:
        lines += ["", "Assumed, since the file leaves them out:", _wrap(recipe.describe_assumed(), "  ", "  ")]
    if recipe.notes:
        lines += ["", "Notes:", *(f"  - {note}" for note in recipe.notes)]
    lines += ["", "Wrote:", *(f"  {path}" for path in paths), f"Select it with recipe={name}."]
    return "\n".join(lines)


def _briefly(key: str, value: Any) -> Any:
    """Patterns are long, and the written file has them."""
    if key == "rules":
        return ",".join(value)
    return f"({len(value)} levels)" if key == "layers" else value


class _Dumper(yaml.SafeDumper):
    """Writes lists on one line, and no anchors."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _list_on_one_line(dumper: _Dumper, items: list[Any]) -> yaml.SequenceNode:
    return dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)


_Dumper.add_representer(list, _list_on_one_line)


def _choose_name(source: Path, asked: str | None) -> str:
    """The recipe's name: the one asked for, or else the source file's."""
    if asked is None:
        name = re.sub(r"[^A-Za-z0-9_-]+", "_", source.stem)
        return name if _is_usable(name) else f"my_{name}"
    if not _is_usable(asked):
        raise ConfigError(
            f"--name {asked} can't be used. Start with a letter, go on with letters, digits, _ or -, and avoid the "
            "names of hydra_optim's own recipes."
        )
    return asked


def _is_usable(name: str) -> bool:
    """Whether Hydra can select a recipe by `name`. If one of ours has that name too, Hydra picks one in silence."""
    if not _NAME.fullmatch(name) or name.lower() in _NOT_TEXT_TO_HYDRA:
        return False
    return not (resources.files("hydra_optim.conf") / "recipe" / f"{name}.yaml").is_file()


def _render(recipe: Recipe, name: str, source: Path) -> dict[Path, str]:
    """The text of each file, by its path inside the config folder."""
    part_name = f"imported_{name}"
    parts, selections = {}, []
    for group, choice in recipe.choices().items():
        option = choice.option
        if choice.keys:
            option = part_name
            parts[Path(group, f"{part_name}.yaml")] = _render_part(choice, name)
        selections.append(f"  - override /{group}: {option}")

    header = _comment(f"Imported from {source.name} ({recipe.format}). {recipe.describe_run()}")
    assumed = [f"Assumed: {recipe.describe_assumed()}"] if recipe.assumed else []
    notes = [_comment(note, bullet="- ") for note in (*assumed, *recipe.notes)]
    lines = ["# @package _global_", header, *notes, "defaults:", *selections]
    return {Path("recipe", f"{name}.yaml"): "\n".join(lines) + "\n", **parts}


def _render_part(choice: Choice, name: str) -> str:
    keys = yaml.dump(choice.keys, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf)
    return f"# Part of recipe={name}.\ndefaults:\n  - {choice.option}\n  - _self_\n\n{keys}"


def _comment(text: str, bullet: str = "") -> str:
    return _wrap(text, f"# {bullet}", f"# {' ' * len(bullet)}")


def _wrap(text: str, first: str, later: str) -> str:
    """`first` and `later` are the lines' indents."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return textwrap.fill(
        printable,
        _COMMENT_WIDTH,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _write(texts: dict[Path, str], folder: Path, *, force: bool) -> list[Path]:
    """Write all of the files, or none if one exists already."""
    paths = [folder / relative for relative in texts]
    existing = [path for path in paths if path.exists()]
    if existing and not force:
        raise ConfigError(f"This would overwrite {some(existing, 1)}. Pass --force, or choose another --name.")
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
    for path, text in zip(paths, texts.values(), strict=True):
        path.write_text(text, encoding="utf-8")
    return paths
