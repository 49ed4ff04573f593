"""Telling a project's own file from a fork's, whose defaults may differ."""

import functools
from collections import defaultdict
from dataclasses import dataclass
from importlib import resources
from typing import Any

import yaml

from hydra_optim.config.yaml_files import LOADER
from hydra_optim.errors import some
from hydra_optim.migration.section import Section

TOP = "top"  # in place of a section's name


@dataclass(frozen=True)
class Project:
    """An entry of projects.yaml."""

    name: str
    models: dict[str, set[str]]
    keys: dict[str, set[str]]

    def foreign_parts(self, file: Section) -> list[str]:
        """What the file has that this project lacks. A key that the reader has taken is the project's."""
        parts = []
        for key, own_models in self.models.items():
            if file.has(key) and str(file.peek(key)) not in own_models:
                parts.append(f"{key}={file.peek(key)!s:.60}")
        parts += [key for key in file.unread() if key not in self.keys[TOP]]
        for section, own_keys in self.keys.items():
            if section != TOP and isinstance(found := file.peek(section), dict):
                parts += [f"{section}.{key}" for key in found if key not in own_keys]
        return parts


def signs_of_a_fork(file: Section, project_ids: tuple[str, ...]) -> list[str]:
    """Why the file isn't plainly one of these projects' own. It is empty if it is."""
    if not project_ids:
        return []
    nearest = min(map(project, project_ids), key=lambda candidate: len(candidate.foreign_parts(file)))
    signs = []
    if parts := nearest.foreign_parts(file):
        signs.append(f"{nearest.name} has no {some(parts)}")
    if nearest.models and not file.has(*nearest.models):
        signs.append(f"it names no model in {next(iter(nearest.models))}, as {nearest.name}'s files do")
    return signs


@functools.cache
def project(project_id: str) -> Project:
    entry = _entries()[project_id]
    lineage = [_entries()[entry["extends"]], entry] if "extends" in entry else [entry]

    def merged(field: str) -> dict[str, set[str]]:
        names = defaultdict(set)
        for member in lineage:
            for key, words in member.get(field, {}).items():
                names[key].update(words.split())
        return dict(names)

    return Project(entry["name"], merged("models"), merged("keys"))


@functools.cache
def _entries() -> Any:
    text = (resources.files("hydra_optim.migration.formats") / "projects.yaml").read_text(encoding="utf-8")
    return yaml.load(text, LOADER)
