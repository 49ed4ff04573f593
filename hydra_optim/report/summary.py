"""A sweep's summary: a table on the terminal, `summary.csv` and `report.html`."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from tabulate import tabulate

from hydra_optim import files
from hydra_optim.report import page
from hydra_optim.report.verdict import NO_BEST, cautions, verdict
from hydra_optim.sweeps.ranking import Ranking, Sweep

_MOST_ROWS = 30  # on the terminal
_FORMULA_STARTS = tuple("=+-@\t\r\n")


def summarise(folder: Path) -> str:
    """Write `summary.csv` and `report.html` into a sweep's folder, and return the text for the terminal."""
    sweep = Sweep.read(folder)
    files.write_text(folder / "summary.csv", _csv(sweep))
    files.write_text(folder / "report.html", page.render(sweep))
    return f"{_text(sweep)}\nThe report: {folder / 'report.html'}"


def _csv(sweep: Sweep) -> str:
    seed_keys = dict.fromkeys(job.seed_key for job in sweep.jobs if job.seed_key)
    keys = [*sweep.differences.keys, *seed_keys]
    measures = dict.fromkeys(name for job in sweep.jobs for name in job.result.get("measures", ()))
    if any(job.status == "stopped" for job in sweep.jobs):
        measures["share_done"] = None

    text = io.StringIO()
    writer = csv.writer(text)
    # An app may both sweep and log a name such as `lr`.
    measure_headings = [f"{name} (result)" if name in keys else name for name in measures]
    writer.writerow(map(_spreadsheet_cell, ["job", "status", *keys, *measure_headings, "reason"]))
    for job in sweep.jobs:
        name = job.folder.relative_to(sweep.folder).as_posix()
        row = [name, job.status, *map(job.value, keys), *map(job.result.get, measures), job.reason]
        writer.writerow(map(_spreadsheet_cell, row))
    return text.getvalue()


def _spreadsheet_cell(value: Any) -> Any:
    """A spreadsheet would run text that begins as a formula does."""
    looks_like_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if looks_like_formula else value


def _text(sweep: Sweep) -> str:
    lines = []
    for ranking in sweep.rankings:
        lines += [*_table(ranking), ""]
    for job in sweep.left_out[:_MOST_ROWS]:
        lines.append(f"{job.folder.name}: {job.status}. {job.reason}".rstrip())
    if len(sweep.left_out) > _MOST_ROWS:
        lines.append(f"... and {len(sweep.left_out) - _MOST_ROWS} more jobs that aren't ranked")
    lines += cautions(sweep)
    for ranking in sweep.rankings:
        lines += verdict(ranking)
        if ranking.ranked and ranking.command():
            lines += ["To repeat it:", f"  {ranking.command()}"]
    if not sweep.rankings:
        lines.append(NO_BEST)
    return "\n".join(map(_printable, lines))


def _table(ranking: Ranking) -> list[str]:
    heading, *rows = (list(map(_printable, row)) for row in ranking.table()[: _MOST_ROWS + 1])
    lines = tabulate(rows, heading, tablefmt="plain", stralign="right", disable_numparse=True).split("\n")
    if len(ranking.settings) > _MOST_ROWS:
        lines.append(f"... and {len(ranking.settings) - _MOST_ROWS} more settings")
    return lines


def _printable(text: str) -> str:
    """Users' text without the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)
