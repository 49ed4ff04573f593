"""`report.html`: one file, with no scripts and no links to others."""

import base64
from collections import Counter
from html import escape

from hydra_optim.report.verdict import NO_BEST, cautions, verdict
from hydra_optim.sweeps.ranking import Ranking, Sweep

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 70rem;
       margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin-bottom: 0 }
h2 { font-size: 1.15rem; margin: 2.2rem 0 .4rem }
h1, p { overflow-wrap: anywhere }
p { margin: .4rem 0 }
.note { color: #57606a }
.verdict, .caution { border-left: 4px solid #2da44e; background: #f3faf5; padding: .5rem 1rem; margin: 1rem 0 }
.caution { border-color: #bf8700; background: #fff8e5 }
pre { background: #f3f5f7; padding: .7rem; margin: .4rem 0; white-space: pre-wrap; overflow-wrap: anywhere }
.rows { max-height: 63rem; overflow: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .8rem; text-align: left; border-bottom: 1px solid #d8dee4 }
td { max-width: 36em; overflow-wrap: break-word }
th { position: sticky; top: 0; background: #fff }
.ranking th, .ranking td { text-align: right }
.best { background: #e6f4ea; font-weight: 600 }
.unranked { color: #6e7781 }
.pictures { display: flex; flex-wrap: wrap; gap: 1rem; align-items: flex-start }
img { max-width: 100% }
"""
_PIXELS_PER_CSS_PIXEL = 1.5  # keeps pictures sharp on dense screens


def render(sweep: Sweep) -> str:
    title = f"Sweep {escape(sweep.folder.resolve().name)}"
    parts = [f"<h1>{title}</h1>", _note(_progress(sweep))]
    parts += [f'<div class="caution">{escape(line)}</div>' for line in cautions(sweep)]
    for ranking in sweep.rankings:
        parts += _ranking(ranking)
    if not sweep.rankings:
        parts.append(f"<p>{NO_BEST}</p>")
    if sweep.left_out:
        rows = [_row([job.folder.name, job.status, job.reason]) for job in sweep.left_out]
        parts += ["<h2>Jobs that aren't ranked</h2>", _table(["job", "status", "reason"], rows)]
    parts += _pictures(sweep)
    body = "\n".join(parts)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{_STYLE}</style></head>\n<body>\n{body}\n</body></html>\n"
    )


def _progress(sweep: Sweep) -> str:
    counts = Counter(job.status for job in sweep.jobs)
    finished = counts.pop("finished", 0)
    others = "".join(f", {count:,} {status}" for status, count in counts.most_common())
    return f"{finished:,} of {len(sweep.jobs):,} jobs finished{others}."


def _ranking(ranking: Ranking) -> list[str]:
    headline, *doubts = map(escape, verdict(ranking))
    paragraphs = "".join(f"<p>{line}</p>" for line in [f"<strong>{headline}</strong>", *doubts])
    style = "verdict" if ranking.ranked else "caution"
    parts = [f'<div class="{style}">{paragraphs}</div>']
    if ranking.ranked and ranking.command():
        parts += [_note("To repeat it:"), f"<pre>{escape(ranking.command())}</pre>"]

    heading, *cells = ranking.table()
    rows = []
    for position, setting in enumerate(ranking.settings):
        style = "best" if position == 0 else ""
        rows.append(_row(cells[position], style if setting.finished else "unranked"))
    parts.append(f"<h2>Ranking, by the {escape(ranking.goal)}</h2>")
    parts += [_note(_how_to_read(ranking)), _table(heading, rows, "ranking")]
    return parts


def _how_to_read(ranking: Ranking) -> str:
    sentences = [f"Settings: {len(ranking.settings):,}.", "Each number is a job's final result."]
    if ranking.seed_key:
        sentences.append(f"It is averaged over seeds ({ranking.seed_key}), and the spread is its standard deviation.")
    if ranking.tie_break:
        sentences.append(f"Ties go to the lower {ranking.tie_break}.")
    if ranking.stopped:
        sentences.append("A stopped setting has no rank: its number is from where it stopped.")
    return " ".join(sentences)


def _pictures(sweep: Sweep) -> list[str]:
    try:
        from hydra_optim.report.gallery import draw_sections
    except ImportError as error:
        why = f"This page has no pictures, since matplotlib or Pillow can't be imported ({error})."
        return [f'<div class="caution">{escape(why)} Install them, and run hydra-optim-report on this folder.</div>']
    parts = []
    for ranking in sweep.rankings:
        for section in draw_sections(ranking):
            images = "".join(_image(png, description) for description, png in section.pictures.items())
            parts += [f"<h2>{escape(section.title)}</h2>", _note(section.caption)]
            parts.append(f'<div class="pictures">{images}</div>')
    return parts


def _note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def _row(cells: list[str], style: str = "") -> str:
    joined = "".join(f"<td>{escape(cell)}</td>" for cell in cells)
    return f'<tr class="{style}">{joined}</tr>\n'


def _table(heading: list[str], rows: list[str], style: str = "") -> str:
    head = "".join(f"<th>{escape(cell)}</th>" for cell in heading)
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(rows)}</tbody></table>"
    return f'<div class="rows {style}">{table}</div>'


def _image(png: bytes, description: str) -> str:
    pixels = int.from_bytes(png[16:20], "big")  # the width, in a PNG's header
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<img alt="{escape(description)}" width="{pixels / _PIXELS_PER_CSS_PIXEL:.0f}" src="{source}">'
