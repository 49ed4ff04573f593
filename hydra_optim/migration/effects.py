"""What a file's keys do to its recipe, found by reading it again with one of them changed."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hydra_optim.errors import ConfigError, suggest
from hydra_optim.migration.recipe import Recipe, as_override
from hydra_optim.migration.section import Section

Reread = Callable[[Sequence[str]], Recipe]  # reads the file with these overrides

_LENGTH = "the run's length"
_SHORT_FORMS = {"learning_rate": "lr", "epsilon": "eps", "weight_decay": "wd", "epochs": "epoch", "iters": "iter"}


def differs(recipe: Recipe, reread: Reread, overrides: Sequence[str]) -> bool:
    """Whether the import ends otherwise with these overrides. Notes don't count."""
    try:
        other = reread(overrides)
        return (_results(other), other.assumed) != (_results(recipe), recipe.assumed)
    except ConfigError:
        return True


def without_effect(key: str, file: Section) -> ConfigError:
    """The error for an override that would be dropped."""
    single_values = [name for name, value in file.used.items() if name != key and not isinstance(value, dict)]
    hint = _suggest_key(key, single_values)
    return ConfigError(f"The override of {key} has no effect on the optimizer: correct it or leave it out. {hint}")


def _suggest_key(key: str, known: list[str]) -> str:
    """Offer the keys of that name in any section, or with more or fewer words: `SOLVER.BASE_LR` for `lr`."""
    words = _words(key)
    distances = {name: len(words ^ _words(name)) for name in known if words <= _words(name) or words > _words(name)}
    nearest = [name for name, distance in distances.items() if distance == min(distances.values())]
    return f"Did you mean {' or '.join(nearest[:3])}?" if nearest else suggest(key, known)


def _words(key: str) -> set[str]:
    name = key.rpartition(".")[2].lower().replace("-", "_")
    for long, short in _SHORT_FORMS.items():
        name = name.replace(long, short)
    return set(name.split("_"))


def describe_origins(message: str, file: Section, overrides: Sequence[str], recipe: Recipe, reread: Reread) -> str:
    """For a message about our keys: which of the file's numbers each of them came from."""
    results = _results(recipe)
    named = re.findall(r"\w+\.\w+", message.replace("warm-up", "schedule.warmup"))
    origins: dict[str, list[str]] = {name: [] for name in (*named, _LENGTH) if name in results}
    for key, value in file.used.items():
        if key in file.assumed and not value:  # a feature that is off
            continue
        changed = _first_readable(([*overrides, f"{key}={as_override(near)}"] for near in _neighbours(value)), reread)
        for name, keys in origins.items():
            if changed is not None and changed.get(name) != results[name]:
                keys.append(f"{key}={as_override(value)}" + (" (assumed)" if key in file.assumed else ""))
    found = [f"{name} comes from {' and '.join(keys)}" for name, keys in origins.items() if keys]
    return f"In the file's keys, {'; '.join(found)}." if found else ""


def _neighbours(value: Any) -> list[Any]:
    """A slightly lower and a slightly higher value, for a number or a list of them."""
    if isinstance(value, list | tuple):
        return list(zip(*map(_neighbours, value), strict=False))
    if isinstance(value, bool) or not isinstance(value, int | float):
        return []
    return [value - 1, value + 1] if value % 1 == 0 else [value * 0.99, value * 1.01]


def _first_readable(attempts: Iterable[Sequence[str]], reread: Reread) -> dict[str, Any] | None:
    for overrides in attempts:
        try:
            return _results(reread(overrides))
        except ConfigError:
            continue
    return None


def _results(recipe: Recipe) -> dict[str, Any]:
    results: dict[str, Any] = {_LENGTH: (recipe.epochs, recipe.updates), "run": recipe.describe_run()}
    for group, choice in recipe.choices().items():
        results |= {group: choice.option, **{f"{group}.{key}": value for key, value in choice.keys.items()}}
    return results
