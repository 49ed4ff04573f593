"""Prints docs/reference.md from the schemas and the menu. `make docs` rewrites that page."""

import inspect
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

import hydra_optim.conf  # noqa: F401  (declares every option)
from hydra_optim.config.nodes import GROUPS
from hydra_optim.config.schema import SCHEMAS, Settings, keys_of
from hydra_optim.grouping.options import Rule
from hydra_optim.train.options import Explain, Train

CONF = Path(__file__).parents[1] / "conf"

INTRO = """# Reference

Every group, option and key, with its default. This page is generated from the schemas by `make docs`.

- Choose an option with `group=option`, and set a key with `group.key=value`. Add to a mapping with
  `+group.key.name=value`.
- A duration is `500` (updates), `5ep`, `10%` or a fraction such as `0.1`: see [schedules](schedules.md).
- A pattern is a glob, a module's path or `re:` and a regular expression: see [groupings](groupings.md). One
  pattern can stand for a list.
- The options named `recipe_*` are the parts of the [recipes](recipes.md).

## Python

| name | what it does |
| --- | --- |
| `register()` | Offers our groups to your Hydra app. Call it before `@hydra.main` runs. |
| `compose(overrides=())` | The five groups as a `DictConfig`, from a list of overrides. |
| `build(cfg, model, *, total_steps=None, steps_per_epoch=None)` | `(optimizer, scheduler)`. It also freezes. |
| `plan(cfg, model)` | What `build` would do. Print it, or call `.explain(pattern)` or `.to_dict()`. |
| `freeze(cfg, model)` | Only freezes, for use before DDP or FSDP2. |
| `ConfigError` | The `ValueError` that a wrong config raises. |
| `optimizer.grad_norm`, `optimizer.skipped` | What the last [step](step.md) measured, and whether it was skipped. |
| `scheduler.step(metric=...)` | Reports a metric to `plateau`, and counts no update. |

These names, the keys below, the `_target_` paths that the options compose to, and the three commands are the
public interface. Every other name is private.
"""


def shown(value: Any) -> str:
    return "required" if value == "???" else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *rows))


def key_rows(schema: type[Settings]) -> list[tuple[str, str, str]]:
    defaults = schema()
    return [(f"`{k}`", shown(getattr(defaults, k)), field.metadata["doc"]) for k, field in keys_of(schema).items()]


def keys_table(rows: Sequence[Sequence[str]]) -> str:
    return table(("key", "default", "meaning"), rows) if rows else ""


def group_of_schemas(group: str) -> Iterator[str]:
    """Keys that all options have come first, with their usual default. Each option lists the rest."""
    schemas = {schema.option: schema for schema in SCHEMAS.values() if schema.group == group}
    rows = {option: key_rows(schema) for option, schema in schemas.items()}
    every = [row for listed in rows.values() for row in listed]
    shared = [name for name, _, _ in next(iter(rows.values())) if sum(row[0] == name for row in every) == len(rows)]
    common = [max((row for row in every if row[0] == name), key=every.count) for name in shared]
    yield f"## Group `{group}`\n"
    if common:
        yield f"Keys of every option, unless it lists another default:\n\n{keys_table(common)}"
    for option, schema in schemas.items():
        own = [row for row in rows[option] if row not in common]
        yield f"### `{group}={option}`\n\n{inspect.getdoc(schema)}\n\n{keys_table(own)}".rstrip() + "\n"


def group_of_files(group: str) -> str:
    rows = []
    for path in sorted((CONF / group).glob("*.yaml")):
        comments = [line[2:] for line in path.read_text().splitlines() if line.startswith("# ")]
        rows.append((f"`{group}={path.stem}`", " ".join(line for line in comments if "@package" not in line)))
    return f"## Group `{group}`\n\n{table(('option', 'what it is'), rows)}"


def sections() -> Iterator[str]:
    yield INTRO
    entries = [*yaml.safe_load((CONF / "hydra_optim.yaml").read_text())["defaults"]]
    entries += yaml.safe_load((CONF / "train.yaml").read_text())["defaults"][1:3]
    yield "The defaults are " + ", ".join(f"`{g}={o}`" for entry in entries for g, o in entry.items()) + ".\n"
    for group in GROUPS:
        yield from group_of_schemas(group)
        if group == "grouping":
            yield f"### A rule\n\n{inspect.getdoc(Rule)}\n\n{keys_table(key_rows(Rule))}"
    yield group_of_files("recipe")
    yield group_of_files("model")
    (timm_model,) = (schema for schema in SCHEMAS.values() if schema.group == "model")
    yield f"`model=custom` has `checkpoint`. The others have:\n\n{keys_table(key_rows(timm_model))}"
    yield from group_of_schemas("data")
    for schema in (Train, Explain):
        yield f"## Keys under `{schema.group}`\n\n{keys_table(key_rows(schema))}"
    yield group_of_files("hydra/launcher")
    yield group_of_files("hydra/sweeper")


if __name__ == "__main__":
    print("\n".join(sections()), end="")
