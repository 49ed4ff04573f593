"""A plan, as `Plan.to_dict` gives it, in text and in HTML."""

import html
import math
from collections import Counter
from typing import Any

from tabulate import tabulate

from hydra_optim.config.schema import keys_of
from hydra_optim.errors import some
from hydra_optim.grouping.options import PerGroupKeys

_COLUMNS = ("group", "level", "tensors", "parameters", "rate", "weight decay")


class Text(str):
    """Shows as it prints, at a prompt or in a notebook."""

    def __repr__(self) -> str:
        return str(self)


def _further_settings(plan: dict[str, Any]) -> list[str]:
    """The per-group settings that get a column: those that any group has. Older stored plans have none."""
    groups = plan["groups"]
    return [key for key in keys_of(PerGroupKeys) if any(_setting(group, key) for group in groups)]


def _setting(group: dict[str, Any], key: str) -> str:
    if key == "start" and group.get("unfreeze_periods"):
        return f"{group['unfreeze_periods']} x {group['unfreeze_every']}"
    return "" if group.get(key) is None else str(group[key])


def _columns(plan: dict[str, Any]) -> tuple[str, ...]:
    return (*_COLUMNS, *_further_settings(plan))


def _rows(plan: dict[str, Any]) -> list[tuple[str, ...]]:
    rows, further = [], _further_settings(plan)
    for group in plan["groups"]:
        levels = "-".join(map(str, dict.fromkeys(group["levels"][:1] + group["levels"][-1:]))) or "-"
        options = "".join(f" {key}={value}" for key, value in group["options"].items())
        sizes = f"{group['tensors']:,}", f"{group['parameters']:,}"
        values = f"{group['lr']:.4g}", f"{group['weight_decay']:g}", *(_setting(group, key) or "-" for key in further)
        rows.append((group["name"] + options, levels, *sizes, *values))
    return list(rows)


def _totals(plan: dict[str, Any]) -> list[str]:
    groups = plan["groups"]
    tensors, parameters = (sum(group[key] for group in groups) for key in ("tensors", "parameters"))
    lines = [f"Training {tensors:,} tensors ({parameters:,} parameters) in {len(groups)} group(s)."]
    if frozen := {name: tensor for name, tensor in plan["tensors"].items() if tensor["frozen"]}:
        size = sum(math.prod(tensor["shape"]) for tensor in frozen.values())
        lines.append(f"Frozen: {len(frozen):,} tensors ({size:,} parameters): {some(_shortest(plan), 8)}.")
    return [*lines, *plan.get("notes", ())]


def _shortest(plan: dict[str, Any]) -> list[str]:
    """The frozen tensors, named by the outermost modules that are frozen whole."""

    def paths(name: str) -> list[str]:
        pieces = name.split(".")
        return [".".join(pieces[:end]) for end in range(1, len(pieces) + 1)]

    tensors = plan["tensors"]
    live = Counter(path for name, tensor in tensors.items() if not tensor["frozen"] for path in paths(name))
    frozen = (name for name, tensor in tensors.items() if tensor["frozen"])
    return list(dict.fromkeys(next(path for path in paths(name) if not live[path]) for name in frozen))


def as_text(plan: dict[str, Any], most: int | None = None) -> str:
    """The table of groups; with `most`, only that many of them, from both ends."""
    rows = _rows(plan)
    if most and len(rows) > most + 1:
        rows[most // 2 : -(most // 2)] = [(f"({len(rows) - most} more)",)]
    columns = _columns(plan)
    table = tabulate(rows, columns, "plain", colalign=["left", *["right"] * (len(columns) - 1)], disable_numparse=True)
    return "\n".join([table, *_totals(plan)])


def as_html(plan: dict[str, Any]) -> str:
    def row(cells: tuple[str, ...], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(row(cells, "td") for cells in _rows(plan))
    totals = "".join(f"<p>{html.escape(line)}</p>" for line in _totals(plan))
    return f"<table><thead>{row(_columns(plan), 'th')}</thead><tbody>{body}</tbody></table>{totals}"


def reasons(name: str, tensor: dict[str, Any]) -> str:
    head = f"{name} {tuple(tensor['shape'])}"
    if not tensor["frozen"]:
        head += f": rate {tensor['lr']:.5g}, weight decay {tensor['weight_decay']:g}, group {tensor['group']}"
    tied = [f"tied to {some(tensor['tied_to'])}"] if tensor["tied_to"] else []
    return f"{head}\n    {'; '.join([*tensor['reasons'], *tied])}"
