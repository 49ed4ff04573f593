"""How far a search may take each number. Its jobs don't tell, since the ends of its space may never be drawn."""

import math
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, IntervalSweep, RangeSweep
from omegaconf import DictConfig, OmegaConf

from hydra_optim import files
from hydra_optim.errors import ConfigError, RunError
from hydra_optim.sweeps.folder import job_folders
from hydra_optim.sweeps.values import is_number, without_noise

_RECORD = "space.json"
_EDGE_SHARE = 0.05  # of an interval. No draw falls on its very end


@dataclass(frozen=True)
class Span:
    """The lowest and the highest value of a key."""

    low: float
    high: float
    is_interval: bool = False  # and not a list of values
    is_log: bool = False

    def widened(self, low: float, high: float) -> "Span":
        low, high = min(self.low, low), max(self.high, high)
        return Span(low, high, self.is_interval, self.is_log and low > 0)

    def edge_at(self, value: float) -> float | None:
        """The end at which `value` lies, if it lies at one."""
        if self.low == self.high:
            return None
        low, high, place = map(math.log if self.is_log else float, (self.low, self.high, value))
        margin = _EDGE_SHARE * (high - low) if self.is_interval else 0
        if place <= low + margin:
            return self.low
        return self.high if place >= high - margin else None


Space = dict[str, Span]


def note_space(sweep: Path, hydra: DictConfig) -> None:
    """Store the space that a launch's Hydra config gives, if its sweeper is a search: ours, or Hydra's own plugin."""
    if "n_trials" not in hydra.sweeper or (read_space([sweep]) is not None and job_folders(sweep)):
        return  # a later launch with another space may be about to be refused
    write_space(sweep, hydra)


def write_space(sweep: Path, hydra: DictConfig) -> None:
    from_config = [f"{key}={values}" for key, values in (hydra.sweeper.get("params") or {}).items()]
    typed: Any = OmegaConf.to_container(hydra.overrides.task)
    space = {}
    for text in (*from_config, *typed):
        if "glob(" not in text:  # that names options, and needs Hydra's loader
            override = OverridesParser.create().parse_override(text)
            space[override.key_or_group] = _span_of(override.value())
    spans = {key: asdict(span) for key, span in space.items() if span}
    files.write_json(sweep / _RECORD, {"version": files.VERSION, "keys": spans})


def _span_of(value: Any) -> Span | None:
    if isinstance(value, IntervalSweep):
        low, high = sorted(float(end or 0) for end in (value.start, value.end))
        return Span(low, high, is_interval=True, is_log="log" in value.tags and low > 0)
    values: Any = value.list if isinstance(value, ChoiceSweep) else []
    if isinstance(value, RangeSweep):
        values = value.range()
        values = [*values[:1], *values[-1:]] if isinstance(values, range) else values
    numbers = [without_noise(number) for number in values if is_number(number)]
    return Span(min(numbers), max(numbers)) if numbers else None


def read_space(sweeps: list[Path]) -> Space | None:
    """What the searches in these folders could draw, or None if there was no search."""
    whole = None
    for sweep in sweeps:
        with suppress(RunError, ConfigError, KeyError, TypeError, AttributeError):  # the next launch writes it again
            if record := files.read_json(sweep / _RECORD):
                whole = _joined({key: Span(**span) for key, span in record["keys"].items()}, whole)
    return whole


def _joined(space: Space, other: Space | None) -> Space:
    other = other or {}
    shared = {key: space[key].widened(other[key].low, other[key].high) for key in space.keys() & other.keys()}
    return {**other, **space, **shared}
