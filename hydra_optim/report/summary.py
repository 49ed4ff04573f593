"""A sweep's summary: a table on the terminal, `summary.csv` and `report.html`."""

import base64
import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from hydra_optim import files
from hydra_optim.config.identity import value_at
from hydra_optim.report.tables import MOST_ROWS, Table, as_lines, printable, ranking_table, table_by
from hydra_optim.report.verdict import (
    NO_BEST,
    cautions,
    code_versions,
    command_to_repeat,
    progress,
    show_code,
    verdict,
)
from hydra_optim.sweeps.experiment import save_experiment
from hydra_optim.sweeps.ranking import Ranking, Sweep
from hydra_optim.sweeps.values import as_cell

_FORMULA_STARTS = tuple("=+-@\t\r\n")
_PIXELS_PER_CSS_PIXEL = 1.5  # keeps pictures sharp on dense screens


def summarise(*folders: Path, by: Sequence[str] = (), save_best: Path | None = None) -> str:
    """Write the CSV file and the page into the first of the sweeps' folders, and return the text for the terminal.

    `by` are keys to show the best setting at each value of. `save_best` is an experiment file to write.
    """
    sweep = Sweep.join(folders)
    tables_by = {ranking: table_by(ranking, by) for ranking in sweep.rankings if by}
    how_to_use_it = save_experiment(sweep, save_best) if save_best else []
    doubts, title_by = cautions(sweep), f"The best setting at each {' and '.join(by)}"
    prefix = "joined_" if len(sweep.folders) > 1 else ""  # the first sweep keeps its own files
    page = folders[0] / f"{prefix}report.html"
    files.write_text(folders[0] / f"{prefix}summary.csv", _csv(sweep))
    files.write_text(page, _page(sweep, doubts, tables_by, title_by))

    lines = []
    for ranking in sweep.rankings:
        lines += [*as_lines(ranking_table(ranking)), ""]
        if by:
            lines += [f"{title_by}:", *as_lines(tables_by[ranking]), ""]
    lines += [*_remarks(sweep, doubts), f"The report: {page}", *how_to_use_it]
    return "\n".join(map(printable, lines))


def _remarks(sweep: Sweep, doubts: list[str]) -> list[str]:
    lines = []
    for job in sweep.left_out[:MOST_ROWS]:
        lines.append(f"{sweep.name_of(job)}: {job.status}. {job.reason}".rstrip())
    if len(sweep.left_out) > MOST_ROWS:
        lines.append(f"... and {len(sweep.left_out) - MOST_ROWS} more jobs that aren't ranked")
    lines += doubts
    for ranking in sweep.rankings:
        lines += verdict(ranking)
        if command := command_to_repeat(ranking):
            lines += ["To repeat it:", f"  {command}"]
    if not sweep.rankings:
        lines.append(NO_BEST)
    return lines


def _csv(sweep: Sweep) -> str:
    jobs = sweep.jobs
    columns: list[list[Any]] = [["job", *map(sweep.name_of, jobs)], ["status", *(job.status for job in jobs)]]
    keys = sweep.differences.keys
    seed_keys = list(dict.fromkeys(job.seed_keys[-1] for job in jobs if job.seed_keys))
    columns += [[key, *(job.value(key) for job in jobs)] for key in keys]
    columns += [[key, *(as_cell(value_at(job.config, key)) for job in jobs)] for key in seed_keys]
    for name in dict.fromkeys(name for job in jobs for name in job.measures):
        is_swept_too = name in keys or name in seed_keys  # as `lr` may be
        columns.append([f"{name} (result)" if is_swept_too else name, *(job.measures.get(name) for job in jobs)])
    if any(job.status == "stopped" for job in jobs):
        columns.append(["share_done", *(job.share_done for job in jobs)])
    if code_versions(jobs):
        columns.append(["code", *(show_code([job]) if job.code else "" for job in jobs)])
    columns.append(["reason", *(job.reason for job in jobs)])

    text = io.StringIO()
    csv.writer(text).writerows(map(_spreadsheet_cell, row) for row in zip(*columns, strict=True))
    return text.getvalue()


def _spreadsheet_cell(value: Any) -> Any:
    """A spreadsheet would run text that begins as a formula does."""
    looks_like_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if looks_like_formula else value


def _page(sweep: Sweep, doubts: list[str], tables_by: dict[Ranking, Table], title_by: str) -> str:
    sections, import_error = [], None
    try:
        from hydra_optim.report.gallery import draw_sections
    except ImportError as error:
        import_error = str(error)
    else:
        sections = [section for ranking in sweep.rankings for section in draw_sections(ranking)]

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("hydra_optim.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return templates.get_template("page.html").render(
        sweep=sweep,
        name=" and ".join(folder.resolve().name for folder in sweep.folders),
        progress=progress(sweep),
        cautions=doubts,
        sections=sections,
        import_error=import_error,
        no_best=NO_BEST,
        verdict=verdict,
        command_to_repeat=command_to_repeat,
        table=ranking_table,
        tables_by=tables_by,
        title_by=title_by,
        css_width=_css_width,
        base64=lambda png: base64.b64encode(png).decode(),
    )


def _css_width(png: bytes) -> int:
    pixels = int.from_bytes(png[16:20], "big")  # in a PNG's header
    return round(pixels / _PIXELS_PER_CSS_PIXEL)
