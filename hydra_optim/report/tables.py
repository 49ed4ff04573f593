"""A ranking as a table, for the terminal, the page and a notebook."""

import re
from collections.abc import Sequence

from tabulate import tabulate

from hydra_optim.report.verdict import code_versions, show_code, show_metric
from hydra_optim.sweeps.ranking import Ranking, Setting
from hydra_optim.sweeps.values import show_number, show_value

Table = list[list[str]]  # the heading, then the rows

MOST_ROWS = 30  # on the terminal and in a notebook


def ranking_table(ranking: Ranking) -> Table:
    """A row for each setting."""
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


def table_by(ranking: Ranking, keys: Sequence[str]) -> Table:
    """The ranking's row of the best setting at each value of `keys`, which come first."""
    heading, *rows = ranking_table(ranking)
    row_of = dict(zip(ranking.settings, rows, strict=True))
    others = [at for at, name in enumerate(heading) if name not in keys]
    table = [[*keys, *(heading[at] for at in others)]]
    for values, setting in ranking.best_by(keys).items():
        table.append([*map(show_value, values), *(row_of[setting][at] for at in others)])
    return table


def as_lines(table: Table, style: str = "plain") -> list[str]:
    """The first rows, in one of tabulate's styles."""
    heading, *rows = (list(map(printable, row)) for row in table[: MOST_ROWS + 1])
    lines = tabulate(rows, heading, tablefmt=style, stralign="right", disable_numparse=True).split("\n")
    if more := len(table[MOST_ROWS + 1 :]):
        lines.append(f"... and {more} more settings")
    return lines


def printable(text: str) -> str:
    """Users' text without the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)
