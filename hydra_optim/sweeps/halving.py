"""Successive halving's rules: where a job pauses, and which settings go on."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra_optim.errors import ConfigError, some
from hydra_optim.runs.app import App
from hydra_optim.sweeps.values import without_noise

SWEEPER = "hydra_plugins.hydra_optim.HalvingSweeper"
_STOP_AT = "HYDRA_OPTIM_STOP_AT"


class CannotHalve(ConfigError):
    """Halving doesn't fit this app or this sweep, so no further job should be tried."""

    def __str__(self) -> str:
        return f"hydra/sweeper=halving can't be used: {super().__str__()}"


@dataclass(frozen=True)
class Rungs:
    """The shares of a run at which settings are compared, and the one at which this job pauses."""

    shares: tuple[float, ...]
    stop_at: float

    @classmethod
    def read(cls, hydra: Any) -> "Rungs | None":
        """The rungs in a job's Hydra config, or None if its sweeper isn't halving."""
        if hydra.sweeper.get("_target_") != SWEEPER:
            return None
        return cls(tuple(hydra.sweeper.rungs), float(hydra.job.env_set[_STOP_AT]))

    @staticmethod
    def override_to_stop_at(share: float) -> str:
        """Hydra 1.4 lets no job change the sweeper's keys, so the share is passed in `hydra.job.env_set`."""
        return f"++hydra.job.env_set.{_STOP_AT}={share}"

    def check_length(self, length: int) -> None:
        if _position(self.shares[0], length) >= length:
            raise CannotHalve(f"a run of length {length} is over at the first rung, {self.shares[0]:g}. Lengthen it.")

    def between(self, before: int, now: int, length: int) -> list[float]:
        """The rungs that a loop has passed since it stood at `before`."""
        return [share for share in self.shares if before < _position(share, length) <= now]

    def must_stop(self, judged_at: int, length: int) -> bool:
        return judged_at >= _position(self.stop_at, length)

    def reached(self, measured: Sequence[dict[str, Any]]) -> bool:
        """Whether a job whose result lists the rungs `measured` has come as far as it should."""
        return any(rung["rung"] == self.stop_at for rung in measured)


def _position(share: float, length: int) -> int:
    """A share of the run as the nearest whole epoch or step, and at least 1."""
    return max(1, math.floor(share * length + 0.5))


def choose_survivors(settings: dict[Any, list[dict[str, Any]]], share: float, keep: float, app: App) -> list[Any]:
    """The settings that go on after the rung `share`: the best `keep` of them, and those without a value there.

    `settings` has the results of each setting's seeds, none of which failed.
    """
    measured = {setting: [_rung_of(result, share) for result in results] for setting, results in settings.items()}
    _check_comparable([rung for rungs in measured.values() for rung in rungs if rung])

    badness, unmeasured = {}, []
    for setting, rungs in measured.items():
        if all(rungs):
            badness[setting] = _badness(rungs, app)
        else:  # it had passed this rung in a sweep without halving, or it stopped early before the rung
            unmeasured.append(setting)
    best_first = sorted(badness, key=lambda setting: badness[setting])
    kept_count = max(1, round(len(badness) * keep))
    return [*best_first[:kept_count], *unmeasured]


def _badness(rungs: list[dict[str, Any]], app: App) -> tuple[float, float]:
    """Orders settings as the ranking does: by the metric's mean over the seeds, and then by the lower tie-break."""
    mean = without_noise(statistics.fmean(rung["value"] for rung in rungs))
    tie_breaks = [math.inf if rung.get("tie_break") is None else rung["tie_break"] for rung in rungs]
    return app.sort_key(mean), statistics.fmean(tie_breaks)


def _rung_of(result: dict[str, Any], share: float) -> dict[str, Any]:
    return next((rung for rung in result.get("rungs", ()) if rung["rung"] == share), {})


def _check_comparable(rungs: list[dict[str, Any]]) -> None:
    lengths = sorted({rung["length"] for rung in rungs})
    if len(lengths) > 1:
        raise CannotHalve(f"the jobs have different lengths ({some(lengths)}). Sweep the length in a plain grid.")
