"""A sweep's summary: a table on the terminal, `summary.csv` and `report.html`."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from hydra_optim import records
from hydra_optim.report import page
from hydra_optim.report.jobs import SEED, read_jobs
from hydra_optim.report.ranking import Ranking

_MEASURES = ("val_accuracy", "val_loss", "best_val_accuracy", "best_epoch", "epochs", "skipped_updates")
_MOST_ROWS = 20  # on the terminal


def summarise(sweep: Path) -> str:
    """Write the two files into `sweep`, and return the text for the terminal."""
    ranking = Ranking(read_jobs(sweep))
    records.write_text(sweep / "summary.csv", _csv(sweep, ranking))
    records.write_text(sweep / "report.html", page.render(sweep.resolve().name, ranking))
    return f"{_text(ranking)}\nThe report: {sweep / 'report.html'}"


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that begins as a formula does."""
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n")) else value


def _csv(sweep: Path, ranking: Ranking) -> str:
    text, keys = io.StringIO(), [*ranking.keys, SEED]
    writer = csv.writer(text)
    writer.writerow(map(_cell, ["job", "status", *keys, *_MEASURES, "reason"]))
    for job in ranking.jobs:
        values = [*map(job.value, keys), *map(job.result.get, _MEASURES)]
        writer.writerow(map(_cell, [job.folder.relative_to(sweep).as_posix(), job.status, *values, job.reason]))
    return text.getvalue()


def _text(ranking: Ranking) -> str:
    rows = ranking.table()[: _MOST_ROWS + 1]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    if len(ranking.settings) > _MOST_ROWS:
        lines.append(f"... and {len(ranking.settings) - _MOST_ROWS} more settings")
    lines.append("")
    for job in ranking.unfinished[:_MOST_ROWS]:
        lines.append(f"{job.folder.name}: {job.status}. {job.reason}".rstrip())
    if len(ranking.unfinished) > _MOST_ROWS:
        lines.append(f"... and {len(ranking.unfinished) - _MOST_ROWS} more jobs that haven't finished")
    lines += ranking.verdict()
    if ranking.ranked:
        lines += ["To repeat it:", f"  {ranking.command()}"]
    return "\n".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", line) for line in lines)  # no terminal escapes
