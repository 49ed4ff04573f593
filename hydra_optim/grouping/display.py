"""A plan, as `Plan.to_dict` gives it, in text and in HTML. Plans that were stored earlier lack the newer keys."""

import html
import math
from collections.abc import Iterable
from typing import Any

from tabulate import tabulate

from hydra_optim.config.option import keys_of
from hydra_optim.errors import some
from hydra_optim.grouping.keys import PerGroupKeys
from hydra_optim.grouping.patterns import paths_to

_MAX_NAMES_SHOWN = 8  # in a line under the table

_CHECK_LINES = {
    "checked": "The levels are checked against the data flow",
    "pending": "The levels are not checked yet",
    "unchecked": "The levels are not checked",
    "contradicted": "The data flow CONTRADICTS the levels",
}


class PrintedText(str):
    """A string that a prompt or a notebook shows as `print` would, without quotes or escapes."""

    def __repr__(self) -> str:
        return str(self)


def _cells(group: dict[str, Any]) -> dict[str, Any]:
    """One row, by column. None where the group has no such setting."""
    options = "".join(f" {key}={value}" for key, value in group["options"].items())
    lowest_and_highest = dict.fromkeys(group["levels"][:1] + group["levels"][-1:])
    cells = {
        "group": group["name"] + options,
        "level": "-".join(map(str, lowest_and_highest)) or "-",
        "parameters": f"{group['tensors']:,}",
        "for Muon": group.get("muon"),
        "elements": f"{group['parameters']:,}",
        "learning rate": f"{group['lr']:.4g}",
        "weight decay": f"{group['weight_decay']:g}",
        **{key: group.get(key) for key in keys_of(PerGroupKeys)},
    }
    if group.get("unfreeze_periods"):
        cells["start"] = f"{group['unfreeze_periods']} x {group['unfreeze_every']}"
    return cells


def _table(plan: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The columns that any group has, and the rows."""
    rows = list(map(_cells, plan["groups"]))
    columns = [column for column in rows[0] if any(row[column] is not None for row in rows)]

    def text(cell: Any) -> str:
        return "-" if cell is None else str(cell)

    return columns, [[text(row[column]) for column in columns] for row in rows]


def _summary(plan: dict[str, Any]) -> list[str]:
    parameters = plan["tensors"]
    frozen = {name for name, parameter in parameters.items() if parameter["frozen"]}
    trained = parameters.keys() - frozen

    def count(names: Iterable[str]) -> str:
        sizes = [math.prod(parameters[name]["shape"]) for name in names]
        return f"{len(sizes):,} parameters ({sum(sizes):,} elements)"

    lines = [f"Training {count(trained)} in {len(plan['groups'])} group(s)."]
    if frozen:
        lines.append(f"Frozen: {count(frozen)}: {some(_outermost(parameters, frozen), _MAX_NAMES_SHOWN)}.")
    if for_muon := {name for name in trained if parameters[name].get("muon")}:
        others = [name for name in parameters if name in trained and name not in for_muon]
        matrices = [name for name in others if len(parameters[name]["shape"]) > 1]
        left_out = some(matrices, _MAX_NAMES_SHOWN) or "no more"
        lines.append(f"Muon takes {count(for_muon)}. It leaves out the vectors, and: {left_out}.")
    check = plan.get("check", {})
    if check.get("status") in _CHECK_LINES:
        lines.append(f"{_CHECK_LINES[check['status']]}: {check['detail']}.")
    return [*lines, *plan.get("notes", ())]


def _outermost(names: Iterable[str], chosen: set[str]) -> list[str]:
    """The `chosen` parameters, named by the outermost modules that hold no others."""
    mixed = {path for name in names if name not in chosen for path in paths_to(name)}
    outermost: dict[str, None] = {}
    for name in names:
        if name in chosen:
            shortest_path = next(path for path in paths_to(name) if path not in mixed)
            outermost[shortest_path] = None
    return list(outermost)


def as_text(plan: dict[str, Any], most: int | None = None) -> str:
    """The table of groups; with `most`, only that many of them, from both ends."""
    columns, rows = _table(plan)
    if most and len(rows) > most + 1:
        rows[most // 2 : -(most // 2)] = [[f"({len(rows) - most} more)"]]
    alignment = ["left"] + ["right"] * (len(columns) - 1)
    return "\n".join([tabulate(rows, columns, "plain", colalign=alignment, disable_numparse=True), *_summary(plan)])


def as_html(plan: dict[str, Any]) -> str:
    def row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    columns, rows = _table(plan)
    body = "".join(row(cells, "td") for cells in rows)
    summary = "".join(f"<p>{html.escape(line)}</p>" for line in _summary(plan))
    return f"<table><thead>{row(columns, 'th')}</thead><tbody>{body}</tbody></table>{summary}"


def reasons(name: str, parameter: dict[str, Any]) -> str:
    """One parameter's values, and on a second line the reasons for them."""
    values = f"{name} {tuple(parameter['shape'])}"
    if not parameter["frozen"]:
        values += f": learning rate {parameter['lr']:.5g}, weight decay {parameter['weight_decay']:g}"
        values += f", group {parameter['group']}"
    found = list(parameter["reasons"])
    if parameter.get("muon") is not None:
        found.append(f"{'for' if parameter['muon'] else 'not for'} Muon: its role is {parameter['role']}")
    if parameter["tied_to"]:
        found.append(f"tied to {some(parameter['tied_to'])}")
    return f"{values}\n    {'; '.join(found)}"
