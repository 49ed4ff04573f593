"""A sweep's summary: a table on the terminal, `summary.csv` and `report.html`."""

import base64
import csv
import io
import re
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2
from tabulate import tabulate

from hydra_optim import files
from hydra_optim.config.identity import value_at
from hydra_optim.errors import ConfigError
from hydra_optim.report.verdict import (
    NO_BEST,
    cautions,
    code_versions,
    command_to_repeat,
    show_code,
    show_metric,
    verdict,
)
from hydra_optim.sweeps.ranking import Ranking, Setting, Sweep
from hydra_optim.sweeps.values import as_cell, show_number, show_value

_MOST_ROWS = 30  # on the terminal
_FORMULA_STARTS = tuple("=+-@\t\r\n")
_PIXELS_PER_CSS_PIXEL = 1.5  # keeps pictures sharp on dense screens


def summarise(folder: Path) -> str:
    """Write `summary.csv` and `report.html` into a sweep's folder, and return the text for the terminal."""
    sweep = Sweep.read(folder)
    if not sweep.jobs:
        raise ConfigError(f"{folder} holds no jobs: there is no {files.RESULT} of its own under it.")
    doubts = cautions(sweep)
    files.write_text(folder / "summary.csv", _csv(sweep))
    files.write_text(folder / "report.html", _page(sweep, doubts))
    return f"{_text(sweep, doubts)}\nThe report: {folder / 'report.html'}"


def _table(ranking: Ranking) -> list[list[str]]:
    """The heading, then a row for each setting."""
    settings, goal = ranking.settings, ranking.goal
    ranks = [str(rank) if setting.finished else "-" for rank, setting in enumerate(settings, 1)]
    columns = [["rank", *ranks]]
    for key in ranking.keys:
        columns.append([key, *(show_value(setting.values[key]) for setting in settings)])
    repeated = ranking.seed_key or any(len(setting.seeds) > 1 for setting in settings)
    columns.append([goal.metric, *(show_metric(ranking, setting.mean) for setting in settings)])
    if repeated:
        columns.append(["spread", *(show_metric(ranking, setting.spread) for setting in settings)])
    if goal.tie_break:
        typical = settings[0].tie_break
        columns.append([goal.tie_break, *(show_number(setting.tie_break, typical) for setting in settings)])
    if repeated:
        columns.append(["seeds", *map(_seeds_counted, settings)])
    if any(setting.weights for setting in settings):
        columns.append(["weights", *(setting.weights or "raw" for setting in settings)])
    if code_versions(ranking.jobs):
        columns.append(["code", *(show_code(setting.measured_jobs) for setting in settings)])
    if ranking.stopped:
        columns.append(["stopped at", *map(_where_it_stopped, settings)])
    return [list(row) for row in zip(*columns, strict=True)]


def _seeds_counted(setting: Setting) -> str:
    counted, seeds = len(setting.scores), len(setting.seeds)
    return str(counted) if counted == seeds else f"{counted} of {seeds}"


def _where_it_stopped(setting: Setting) -> str:
    score = setting.stopped_at
    if score is None:
        return "the end" if setting.finished else "-"
    return f"epoch {score.epoch} ({score.share:.0%})" if score.epoch else f"{score.share:.0%}"


def _text(sweep: Sweep, doubts: list[str]) -> str:
    lines = []
    for ranking in sweep.rankings:
        lines += [*_plain_table(ranking), ""]
    for job in sweep.left_out[:_MOST_ROWS]:
        lines.append(f"{sweep.name_of(job)}: {job.status}. {job.reason}".rstrip())
    if len(sweep.left_out) > _MOST_ROWS:
        lines.append(f"... and {len(sweep.left_out) - _MOST_ROWS} more jobs that aren't ranked")
    lines += doubts
    for ranking in sweep.rankings:
        lines += verdict(ranking)
        if command := command_to_repeat(ranking):
            lines += ["To repeat it:", f"  {command}"]
    if not sweep.rankings:
        lines.append(NO_BEST)
    return "\n".join(map(_printable, lines))


def _plain_table(ranking: Ranking) -> list[str]:
    heading, *rows = (list(map(_printable, row)) for row in _table(ranking)[: _MOST_ROWS + 1])
    lines = tabulate(rows, heading, tablefmt="plain", stralign="right", disable_numparse=True).split("\n")
    if len(ranking.settings) > _MOST_ROWS:
        lines.append(f"... and {len(ranking.settings) - _MOST_ROWS} more settings")
    return lines


def _printable(text: str) -> str:
    """Users' text without the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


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


def _page(sweep: Sweep, doubts: list[str]) -> str:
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
        name=sweep.folder.resolve().name,
        progress=_progress(sweep),
        cautions=doubts,
        sections=sections,
        import_error=import_error,
        no_best=NO_BEST,
        verdict=verdict,
        command_to_repeat=command_to_repeat,
        table=_table,
        css_width=_css_width,
        base64=lambda png: base64.b64encode(png).decode(),
    )


def _progress(sweep: Sweep) -> str:
    counts = Counter(job.status for job in sweep.jobs)
    finished = counts.pop("finished", 0)
    others = "".join(f", {count:,} {status}" for status, count in counts.most_common())
    return f"{finished:,} of {len(sweep.jobs):,} jobs finished{others}."


def _css_width(png: bytes) -> int:
    pixels = int.from_bytes(png[16:20], "big")  # in a PNG's header
    return round(pixels / _PIXELS_PER_CSS_PIXEL)
