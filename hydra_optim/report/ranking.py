"""The answer of a sweep: its settings ranked, and how far to trust the winner."""

import shlex
import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from hydra_optim.report.jobs import SEED, Job, swept_keys


@dataclass
class Setting:
    """The jobs that differ only in their seed."""

    values: dict[str, Any]
    jobs: list[Job]

    def __post_init__(self) -> None:
        self.finished = list({job.value(SEED): job for job in self.jobs if job.status == "finished"}.values())
        self.seeds = len({job.value(SEED) for job in self.jobs})
        self.scores: list[float] = [job.result["val_accuracy"] for job in self.finished]
        self.mean = statistics.fmean(self.scores) if self.scores else None
        self.spread = statistics.stdev(self.scores) if len(self.scores) > 1 else None
        self.loss = statistics.fmean(job.result["val_loss"] for job in self.finished) if self.scores else None

    @property
    def label(self) -> str:
        return " ".join(f"{key}={shown(value)}" for key, value in self.values.items()) or "all jobs"


def shown(value: Any) -> str:
    return (
        f"{value:.4g}" if isinstance(value, float) and len(repr(value)) > 8 else "null" if value is None else str(value)
    )


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


class Ranking:
    """By mean final validation accuracy; ties go to the lower validation loss."""

    def __init__(self, jobs: list[Job]):
        self.jobs, self.keys = jobs, swept_keys(jobs)
        alike = defaultdict(list)
        for job in jobs:
            if "config" in job.result:
                alike[repr([job.value(key) for key in self.keys])].append(job)
        settings = [Setting({key: found[0].value(key) for key in self.keys}, found) for found in alike.values()]
        self.settings = sorted(settings, key=lambda s: (s.mean is None, -round(s.mean or 0, 12), s.loss or 0))
        self.ranked = [setting for setting in self.settings if setting.mean is not None]
        self.unfinished = [job for job in jobs if job.status != "finished"]

    def table(self) -> list[list[str]]:
        """The heading, then a row a setting."""
        rows = [["rank", *self.keys, "val_accuracy", "spread", "val_loss", "seeds"]]
        for rank, s in enumerate(self.settings, 1):
            numbers = ["-" if number is None else f"{number:.4f}" for number in (s.mean, s.spread, s.loss)]
            seeds = str(s.seeds) if len(s.scores) == s.seeds else f"{len(s.scores)} of {s.seeds}"
            rows.append([str(rank) if s.scores else "-", *map(shown, s.values.values()), *numbers, seeds])
        return rows

    def command(self) -> str:
        """The command that repeats the best setting, with its first seed."""
        job = min(self.ranked[0].finished, key=lambda job: job.value(SEED))
        overrides = {key: text for key, text in job.overrides.items() if text != "train.resume=auto"}
        if job.result.get("shared"):  # sums of floats depend on the number of threads
            overrides["train.threads"] = f"train.threads={job.result['threads']}"
        return shlex.join(["hydra-optim-train", *job.result.get("arguments", ()), *overrides.values()])

    def verdict(self) -> list[str]:
        if not self.ranked:
            return ["No job has finished, so there is no best setting."]
        best = self.ranked[0]
        lines = [
            f"Best: {best.label}, with val_accuracy {best.mean:.4f}.",
            *self._edges(best),
            *self._lead(best),
        ]
        if len(best.scores) < best.seeds:
            lines.append(f"Only {len(best.scores)} of its {best.seeds} seeds finished.")
        return lines

    def _edges(self, best: Setting) -> list[str]:
        lines = []
        answered = [s for s in self.settings if s.scores or any(job.status == "diverged" for job in s.jobs)]
        for key, value in best.values.items():
            tried = {s.values[key] for s in answered if is_number(s.values[key])}
            if is_number(value) and len(tried) > 1 and value in (min(tried), max(tried)):
                side = "lower" if value == min(tried) else "upper"
                lines.append(f"{key}={shown(value)} is at the {side} edge of the range: the optimum may lie beyond it.")
        return lines

    def _lead(self, best: Setting) -> list[str]:
        if len(self.ranked) < 2:
            return []
        second = self.ranked[1]
        lead = (best.mean or 0) - (second.mean or 0)
        spreads = [s.spread for s in (best, second) if s.spread is not None]
        if not spreads:
            return [f"Its lead of {lead:.4f} rests on one seed. Sweep train.seed=0,1,2 to see the spread."]
        if lead <= max(spreads) + 1e-12:
            return [f"Its lead over {second.label} ({lead:.4f}) is within the spread over seeds ({max(spreads):.4f})."]
        return []
