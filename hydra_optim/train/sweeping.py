"""Naming a sweep's jobs for what is swept, the same way at every launch into one folder."""

import hashlib
import re
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from hydra_optim import records
from hydra_optim.train.options import INCIDENTAL

_SWEEP = "sweep.json"
_LONGEST = 120


def _parse(overrides: list[str]) -> dict[str, Any]:
    return {found.get_key_element().lstrip("+"): found for found in OverridesParser.create().parse_overrides(overrides)}


def _spelt(override: Any) -> str:
    """One spelling for one value: `1e-3` is `0.001`, and a range's 0.7999999999999999 is `0.8`."""
    value = override.value()
    return f"{value:.12g}" if isinstance(value, float) else str(value)


class SweepStart(Callback):
    """Notes the overrides that all jobs of a folder's first launch share. Names leave those out."""

    folders: ClassVar[list[Path]] = []  # for the command to report on, however the sweep ends

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        folder = Path(config.hydra.sweep.dir).absolute()
        self.folders.append(folder)
        if not (folder / _SWEEP).exists():
            given = _parse(list(config.hydra.overrides.task))
            fixed = {key: _spelt(found) for key, found in given.items() if not found.is_sweep_override()}
            folder.mkdir(parents=True, exist_ok=True)
            records.write_json(
                folder / _SWEEP,
                {"version": records.VERSION, "fixed": fixed, "swept": sorted(given.keys() - fixed)},
            )


def job_name(*, _root_: DictConfig) -> str:
    """The resolver behind `hydra.sweep.subdir`. It may run in another process than the callback did."""
    hydra = _root_.hydra
    first = records.read_json(Path(hydra.runtime.cwd, hydra.sweep.dir, _SWEEP)) or {"fixed": {}, "swept": []}
    given = _parse(list(hydra.overrides.task))
    values = {key: _spelt(found) for key, found in given.items() if not found.is_sweep_override()}
    named = [
        key
        for key in values
        if key in first["swept"] or (key not in INCIDENTAL and first["fixed"].get(key) != values[key])
    ]
    return safe_name(",".join(f"{key}={values[key]}" for key in sorted(named)) or "job")


def safe_name(wanted: str) -> str:
    """A name that every file system takes. If it had to change, a hash keeps it unique."""
    name = re.sub(r"[^a-z0-9_.,=+-]+", "_", wanted.lower())[:_LONGEST].strip(".")
    return name if name == wanted else f"{name}-{hashlib.sha256(ascii(wanted).encode()).hexdigest()[:8]}"
