"""A job's result.json: checked once on reading, and typed from there on."""

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from hydra_optim import files, locks
from hydra_optim.config import identity
from hydra_optim.errors import ConfigError, RunError
from hydra_optim.sweeps.values import as_cell, is_number
from hydra_optim.upgrades import results

TEST_PREFIX = "test_"  # such numbers are held out, so they choose a setting only if the app's metric is one
ONE_JOB = "hydra.mode=RUN"  # in the command of a job whose config starts a sweep by itself

_REQUIRED = ("status", "metric", "mode", "config", "overrides")
_STATUSES = ("running", "finished", "stopped", "interrupted", "failed", "diverged")


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_mapping(value: Any) -> bool:
    return isinstance(value, dict)


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_text, value))


def _is_rungs(value: Any) -> bool:
    def is_rung(rung: Any) -> bool:
        return _is_mapping(rung) and all(is_number(rung.get(key)) for key in ("rung", "share", "length", "value"))

    return isinstance(value, list) and all(map(is_rung, value))


_CHECKS = {
    "status": lambda value: value in _STATUSES,
    "mode": lambda value: value in ("min", "max"),
    "metric": _is_text,
    "rungs": _is_rungs,
    **dict.fromkeys(["reason", "tie_break", "seed_key"], lambda value: value is None or _is_text(value)),
    **dict.fromkeys(["config", "choices", "interpolations"], _is_mapping),
    **dict.fromkeys(["overrides", "command", "measures", "ignored_keys", "code"], _is_texts),
}


def read_result(folder: Path) -> dict[str, Any] | None:
    """The record in a run's result.json, checked and in today's format; or None if there is none."""
    path = folder / files.RESULT
    record = files.read_json(path, files.RESULT_VERSION)
    if record is None:
        return None
    _check_values(record, path)  # before the upgrade, which relies on them too
    record = results.upgrade(record, folder)
    required = (*_REQUIRED, "reason") if record.get("status") == "diverged" else _REQUIRED
    if missing := [key for key in required if key not in record]:
        raise _damaged(path, f"it has no {' and no '.join(missing)}")
    return record


def _check_values(record: dict[str, Any], path: Path) -> None:
    for key, is_valid in _CHECKS.items():
        if key in record and not is_valid(record[key]):
            raise _damaged(path, f"its {key} can't be read")


def _damaged(path: Path, fault: str) -> RunError:
    return RunError(f"{path} is damaged: {fault}. Restore it, or move its folder away to run the job again.")


@dataclass(frozen=True)
class Objective:
    """What an app ranks by."""

    metric: str
    lowest_wins: bool
    tie_break: str | None  # the logged number whose lower value wins a tie

    def __str__(self) -> str:
        return f"{'lowest' if self.lowest_wins else 'highest'} {self.metric}"


@dataclass(frozen=True)
class Score:
    """What a job had reached at its end, or at one of halving's rungs."""

    value: float  # of the metric
    tie_break: float | None
    share: float = 1.0  # of the job's length. A job pauses at its first metric from the rung on
    epoch: int | None = None
    length: int | None = None  # of the whole job, in epochs or steps


class Result:
    """One job of a sweep. Beside the statuses that a run records, it can be `killed` or `unreadable`.

    An unreadable job, and one that has only just started, has a status and no config.
    """

    def __init__(self, folder: Path, record: dict[str, Any]):
        self.folder, self.record = folder, record
        self.status: str = record["status"]
        self.config: dict[str, Any] = record.get("config", {})
        self.choices: dict[str, str] = record.get("choices", {})  # each config group's option
        self.overrides: list[str] = record.get("overrides", [])
        self.ignored_keys: list[str] = record.get("ignored_keys", [])
        self.command: list[str] = record.get("command", [])
        self.code: list[str] = record.get("code", [])  # a digest of each version of the app's source that it ran
        self.measures = {name: record.get(name) for name in record.get("measures", [])}
        self.weights = str(record.get("ranked_weights") or "")  # `average` or `raw`, where an average was kept
        self.updates = self.number("updates")
        self.share_done = self.number("share_done")  # None where the run didn't own the loop

        self.goal = _goal_of(record) if "metric" in record else None
        self.seed_keys = seed_keys(record.get("seed_key"), record.get("interpolations", {}))
        self.final = self._final_score() if self.status == "finished" else None
        self.rungs = self._rung_scores()
        self.reason: str = record.get("reason") or ""
        if self.status == "killed" and not self.reason:
            self.reason = "It ended without recording why. The command that launched it resumes it."
        if self.status == "finished" and self.final is None:
            self.reason = f"It has no finite value of {record['metric']}, so it isn't ranked."

    @classmethod
    def read(cls, folder: Path) -> "Result":
        """The job as it stands now. This never raises: a fault becomes its status."""
        try:
            record = read_result(folder) or {"status": "running"}
        except (RunError, ConfigError, OSError) as error:
            return cls(folder, {"status": "unreadable", "reason": str(error)})
        if record["status"] == "running" and not locks.is_held(folder / files.LOCK):
            record = {**record, "status": "killed"}
        return cls(folder, record)

    @classmethod
    def composed(cls, folder: Path, config: DictConfig) -> "Result":
        """The job that Hydra would run with `config`. Its values are unresolved, and of the types in result.json."""
        written: Any = OmegaConf.to_container(config)
        hydra = written.pop("hydra")
        facts = {"overrides": hydra["overrides"]["task"], "choices": hydra["runtime"]["choices"]}
        stored = json.loads(json.dumps(written, default=str, skipkeys=True))
        return cls(folder, {"status": "running", "config": stored, **facts})

    @property
    def is_unfinished(self) -> bool:
        """Whether it runs, or was cut short from outside. A kill says nothing of a job, unless `note_as_lost` has."""
        return self.status in ("running", "interrupted") or (self.status == "killed" and not self.record.get("reason"))

    @property
    def is_lost(self) -> bool:
        """Whether it has ended with no result."""
        return self.final is None and self.status != "stopped" and not self.is_unfinished

    def note_as_lost(self, reason: str) -> None:
        """Record that this killed job counts against its setting. It resumes as any killed job does."""
        files.write_json(self.folder / files.RESULT, {**self.record, "status": "running", "reason": reason})

    @property
    def seed(self) -> Any:
        """What tells this job from other repeats of its setting. In an app without a seed key, its folder does."""
        return as_cell(identity.value_at(self.config, self.seed_keys[0])) if self.seed_keys else str(self.folder)

    def number(self, name: str | None) -> float | None:
        """A logged number's last value, if it is finite."""
        value = self.record.get(name or "")
        return value if is_number(value) else None

    def value(self, key: str) -> Any:
        """The value of a key or the option of a config group, typed or by default.

        An interpolation stays as it is written, so that `run_${seed}` is one value for all seeds.
        """
        if self.choices.get(key) is not None:
            return as_cell(self.choices[key])
        if key in self.written:
            return as_cell(self.written[key])
        prefix = f"{key}."
        below = {name.removeprefix(prefix): value for name, value in self.written.items() if name.startswith(prefix)}
        return as_cell(below or None)

    def resolved_value(self, key: str) -> Any:
        """As `value`, with what an interpolation gave in its place."""
        return as_cell(self.choices.get(key) or identity.value_at(self.config, key))

    @functools.cached_property
    def written(self) -> dict[str, Any]:
        """The config by dotted key, the ignored keys included."""
        return identity.comparable_config({**self.record, "config": self.config, "ignored_keys": []})

    def _final_score(self) -> Score | None:
        value = self.number(self.goal.metric) if self.goal else None
        if value is None or self.goal is None:
            return None
        return Score(value, self.number(self.goal.tie_break), epoch=self.record.get("epochs"))

    def _rung_scores(self) -> dict[float, Score]:
        """By rung. A job that was past its rung before halving began is stopped where it stands."""
        scores = {}
        for rung in self.record.get("rungs", []):
            tie_break = rung["tie_break"] if is_number(rung.get("tie_break")) else None
            scores[rung["rung"]] = Score(rung["value"], tie_break, rung["share"], rung.get("epoch"), rung["length"])
        if self.status == "stopped" and not scores and (score := self._final_score()):
            share = self.share_done or 0
            scores[share] = Score(score.value, score.tie_break, share, score.epoch)
        return scores


def _goal_of(record: dict[str, Any]) -> Objective:
    metric, tie_break = record["metric"], record.get("tie_break")
    if str(tie_break).startswith(TEST_PREFIX) and not metric.startswith(TEST_PREFIX):
        tie_break = None
    return Objective(metric, record["mode"] == "min", tie_break)


def seed_keys(seed_key: str | None, written: dict[str, Any]) -> list[str]:
    """The app's seed key, and then the keys that it copies, as in `train.seed: ${seed}`. The last is the one to sweep.

    `written` has unresolved values by dotted key.
    """
    keys: list[str] = []
    while seed_key and seed_key not in keys:
        keys.append(seed_key)
        copied = re.fullmatch(r"\$\{(\w[\w.]*)\}", str(written.get(seed_key)))
        seed_key = copied[1] if copied else None
    return keys


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def is_hydras_own(override: str) -> bool:
    return key_of(override).startswith(("hydra.", "hydra/"))
