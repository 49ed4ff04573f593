"""Sweep folders as a run leaves them, written without training."""

import csv
import json

from omegaconf import OmegaConf

from hydra_optim import files
from hydra_optim.report.summary import summarise


def write_job(sweep, score, typed, seed=0, *, config=None, rows=(), **fields):
    """`typed` are the overrides, and `config` is what the config files gave. `fields` change result.json."""
    typed = {**typed, "seed": seed}
    overrides = [f"{key}={value}" for key, value in typed.items()]
    resolved = OmegaConf.create(config or {})
    for key, value in typed.items():
        if key not in fields.get("choices", {}):
            OmegaConf.update(resolved, key, value)
    result = {
        "version": files.RESULT_VERSION,
        "status": "finished",
        "metric": "error",
        "mode": "min",
        "tie_break": None,
        "seed_key": "seed",
        "error": score,
        "measures": ["error"],
        "overrides": overrides,
        "config": OmegaConf.to_container(resolved),
        "command": ["python", "my app.py", *overrides],
        **fields,
    }
    folder = sweep / fields.get("name", ",".join(overrides))
    folder.mkdir(parents=True)
    (folder / "result.json").write_text(json.dumps(result))
    if rows:
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"kind": "epo')
    return folder


def at_rung(share, value, epoch=None, tie_break=None):
    return {"rung": share, "length": 9, "share": share, "epoch": epoch, "value": value, "tie_break": tie_break}


def report(sweep, scores, key="x", **fields):
    """`scores` has a list for each value of `key`, with a score a seed."""
    for value, repeats in scores.items():
        for seed, score in enumerate(repeats):
            write_job(sweep, score, {key: value}, seed, **fields)
    return summarise(sweep)


def table(said):
    return [line.split() for line in said.split("\n\n")[0].splitlines()]


def csv_rows(sweep):
    with (sweep / "summary.csv").open(newline="") as file:
        return list(csv.reader(file))
