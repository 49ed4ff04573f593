"""`report.html`: one file, with no scripts and no links to others."""

import base64
from html import escape
from itertools import combinations, islice

from hydra_optim.report import plots
from hydra_optim.report.ranking import Ranking

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 68rem;
       margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1.15rem; margin-top: 2rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .8rem; text-align: left; border-bottom: 1px solid #d8dee4 }
td { overflow-wrap: anywhere; min-width: 6em }
th { position: sticky; top: 0; background: #fff }
.rows { max-height: 26rem; overflow: auto } .best tbody tr:first-child { background: #e6f4ea; font-weight: 600 }
pre { background: #f3f5f7; padding: .7rem; white-space: pre-wrap; overflow-wrap: anywhere }
img { max-width: 100%; max-height: 22rem; object-fit: contain }
"""


def _table(rows: list[list[str]], style: str = "") -> str:
    head = "".join(f"<th>{escape(cell)}</th>" for cell in rows[0])
    body = "".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>\n" for row in rows[1:])
    return f'<div class="rows {style}"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def _image(png: bytes, description: str) -> str:
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'


def render(title: str, ranking: Ranking) -> str:
    finished = len(ranking.jobs) - len(ranking.unfinished)
    parts = [f"<h1>Sweep {escape(title)}</h1>", f"<p>{finished} of {len(ranking.jobs)} jobs finished.</p>"]
    verdict = [escape(line) for line in ranking.verdict()]
    parts.append(f"<p><strong>{verdict[0]}</strong><br>{'<br>'.join(verdict[1:])}</p>")
    if ranking.ranked:
        parts.append(f"<pre>{escape(ranking.command())}</pre>")
    parts += ["<h2>Ranking</h2>", _table(ranking.table(), "best" if ranking.ranked else "")]
    parts.append(
        "<p>Accuracy and loss are the last epoch's, averaged over seeds. Spread is their standard deviation.</p>"
    )
    if ranking.unfinished:
        rows = [[job.folder.name, job.status, job.reason] for job in ranking.unfinished]
        parts += ["<h2>Jobs that haven't finished</h2>", _table([["job", "status", "reason"], *rows])]
    if ranking.ranked and ranking.keys:
        parts.append("<h2>Accuracy against the swept keys</h2>")
        parts += [_image(plots.draw_metric(ranking, key), f"Accuracy against {key}") for key in ranking.keys]
        for pair in islice(combinations(ranking.keys, 2), 6):
            parts.append(_image(plots.draw_heat_map(ranking, *pair), f"Heat map of {pair[0]} and {pair[1]}"))
    parts += ["<h2>Learning curves</h2>", _image(plots.draw_curves(ranking), "Learning curves")]
    parts += ["<h2>Rate against depth</h2>", _image(plots.draw_depths(ranking), "Rate against depth")]
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    body = "\n".join(parts)
    return (
        f'<!doctype html>\n<html lang="en"><head>{head}<title>Sweep {escape(title)}</title>'
        f"<style>{_STYLE}</style></head>\n<body>\n{body}\n</body></html>\n"
    )
