"""`hydra-optim-import`. It loads torch only to look up an optimizer in timm's registry."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from hydra_optim.config.messages import short_errors
from hydra_optim.migration import writing
from hydra_optim.migration.formats import FORMATS
from hydra_optim.migration.importer import read_recipe
from hydra_optim.migration.recipe import Recipe


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    with short_errors():
        recipe = read_recipe(arguments.file, arguments.format, arguments.batch_size, arguments.machines)
        name = writing.choose_name(arguments.file, arguments.name)
        texts = writing.render(recipe, name, arguments.file)
        paths = writing.write(texts, arguments.config_dir, force=arguments.force)
    print(_summary(recipe, name, paths))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hydra-optim-import",
        description="Write another project's optimizer settings as a recipe in your config folder.",
    )
    add = parser.add_argument
    add("file", metavar="FILE", type=Path, help="the project's YAML or JSON config")
    add("--format", help=f"{', '.join(FORMATS)}; by default, told from the file's keys")
    add("--batch-size", metavar="N", type=int, help="the samples in one update of the old run, over all devices")
    add("--machines", metavar="N", type=int, help="SlowFast's NUM_SHARDS, if the old run's command line set it")
    add("--name", help="the recipe's name; by default, the file's")
    add("--config-dir", metavar="DIR", type=Path, default=Path("conf"), help="your config folder (default: conf)")
    add("--force", action="store_true", help="overwrite a recipe of that name")
    return parser


def _summary(recipe: Recipe, name: str, paths: list[Path]) -> str:
    lines = [f"Read as {recipe.format}. {recipe.describe_run()}"]
    for group, choice in recipe.choices().items():
        keys = " ".join(f"{key}={value}" for key, value in choice.keys.items())
        lines.append(f"  {group}={choice.option}  {keys}".rstrip())
    if recipe.notes:
        lines += ["", "What differs from the old run, or needs checking:", *(f"  - {note}" for note in recipe.notes)]
    lines += ["", "Wrote:", *(f"  {path}" for path in paths), f"Select it with recipe={name}."]
    return "\n".join(lines)
