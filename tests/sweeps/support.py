"""Looking at what a sweep left in its folder."""

import csv

from tests.commands import result


def summary(folder):
    with (folder / "summary.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def ends(folder):
    """Each job's status, and the epochs that it ran."""
    results = {path.parent.name: result(path.parent) for path in folder.glob("*/result.json")}
    return {name: (found["status"], found["epochs"]) for name, found in results.items()}


def with_checkpoints(folder):
    return {path.parent.relative_to(folder).as_posix() for path in folder.rglob("*.pt")}
