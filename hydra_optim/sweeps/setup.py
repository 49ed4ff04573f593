"""Setting Hydra up for our runs, and naming a sweep's jobs the same way at every launch into one folder."""

import hashlib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, read_write

from hydra_optim import files
from hydra_optim.config import identity

NAME_RESOLVER = "hydra_optim_job_name"
SEED_COUNT = "HYDRA_OPTIM_SEEDS"  # in `hydra.job.env_set`, since a job sees only its own seed

_SWEEP = "sweep.json"
_LONGEST_NAME = 120
_HYDRAS_DEFAULT_NAME = "${hydra.job.num}"


class Setup(Callback):
    """Hydra calls this with the composed config, before any job. It changes only what the app left at its default."""

    sweep_folders: ClassVar[list[Path]] = []  # for the launch to report on, however the sweep ends

    def __init__(
        self, mode: str = "max", seed_key: str = "", explain: bool = False, keep_checkpoints: int | None = None
    ):
        self._mode, self._seed_key = mode, seed_key
        self._explain, self._keep_checkpoints = explain, keep_checkpoints

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        # Hydra would rewrite .hydra/ before we know that the folder isn't another run's.
        config.hydra.output_subdir = None

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        hydra = config.hydra
        with read_write(hydra):
            self._set_for_all_jobs(hydra)
        folder = Path(hydra.sweep.dir).absolute()
        if folder not in self.sweep_folders:
            self.sweep_folders.append(folder)
        if not (folder / _SWEEP).exists():
            _note_first_launch(folder, config)

    def _set_for_all_jobs(self, hydra: DictConfig) -> None:
        overrides = hydra.overrides.hydra  # each job's config is composed anew, with these
        written: Any = OmegaConf.to_container(overrides)
        overrides.append("hydra.output_subdir=null")
        if (seeds := _count_values(hydra, self._seed_key)) > 1:
            overrides.append(f"++hydra.job.env_set.{SEED_COUNT}={seeds}")
        sweep_keys: Any = OmegaConf.to_container(hydra.sweep)
        if sweep_keys["subdir"] == _HYDRAS_DEFAULT_NAME:
            overrides.append(f"hydra.sweep.subdir=${{{NAME_RESOLVER}:}}")
        direction_is_given = any("hydra.sweeper.direction=" in text for text in written)
        if "direction" in hydra.sweeper and not direction_is_given:  # Optuna's
            hydra.sweeper.direction = direction = "minimize" if self._mode == "min" else "maximize"
            overrides.append(f"hydra.sweeper.direction={direction}")


def _count_values(hydra: DictConfig, key: str) -> int:
    """How many values of `key` the sweep's grid has."""
    from_config = [f"{name}={values}" for name, values in (hydra.sweeper.get("params") or {}).items()]
    from_command_line: Any = OmegaConf.to_container(hydra.overrides.task)
    for_key = [text for text in (*from_config, *from_command_line) if text.partition("=")[0].lstrip("+") == key]
    if not for_key:
        return 1
    override = OverridesParser.create().parse_override(for_key[-1])
    return len(list(override.sweep_string_iterator())) if override.is_discrete_sweep() else 1


def _note_first_launch(folder: Path, config: DictConfig) -> None:
    """Write sweep.json, with the overrides that all jobs of this launch share. Job names leave those out."""
    given = _overrides_by_key(config)
    fixed = _fixed_values(given)
    folder.mkdir(parents=True, exist_ok=True)
    files.write_json(folder / _SWEEP, {"version": files.VERSION, "fixed": fixed, "swept": sorted(given.keys() - fixed)})


def _overrides_by_key(config: DictConfig) -> dict[str, Any]:
    written: Any = OmegaConf.to_container(config.hydra.overrides.task)
    overrides = OverridesParser.create().parse_overrides(written)
    return {override.get_key_element().lstrip("+"): override for override in overrides}


def _fixed_values(given: dict[str, Any]) -> dict[str, str]:
    return {
        key: _canonical_text(override.value()) for key, override in given.items() if not override.is_sweep_override()
    }


def _canonical_text(value: Any) -> str:
    """One spelling for one value: `1e-3` is `0.001`, and a range's 0.7999999999999999 is `0.8`."""
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def job_name(ignored_keys: Collection[str], *, _root_: DictConfig) -> str:
    """The resolver behind `hydra.sweep.subdir`. It may run in another process than `Setup` did."""
    hydra = _root_.hydra
    path = Path(hydra.runtime.cwd, hydra.sweep.dir, _SWEEP)
    first_launch = files.read_json(path) or {"fixed": {}, "swept": []}
    pieces = []
    for key, value in sorted(_fixed_values(_overrides_by_key(_root_)).items()):
        was_swept = key in first_launch["swept"]
        is_new_value = first_launch["fixed"].get(key) != value
        if was_swept or (is_new_value and not identity.is_under(key, ignored_keys)):
            pieces.append(f"{key}={value}")
    return safe_name(",".join(pieces) or "job")


def safe_name(wanted: str) -> str:
    """A name that every file system takes. If it had to change, a hash keeps it unique."""
    name = re.sub(r"[^a-z0-9_.,=+-]+", "_", wanted.lower())[:_LONGEST_NAME].strip(".")
    if name == wanted:
        return name
    digest = hashlib.sha256(ascii(wanted).encode()).hexdigest()
    return f"{name}-{digest[:8]}"
