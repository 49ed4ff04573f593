"""Setting Hydra up for our runs, and naming a sweep's jobs the same way at every launch into one folder."""

import hashlib
import importlib
import re
import sys
from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from hydra.plugins.sweeper import Sweeper
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from hydra_optim import files
from hydra_optim.config import identity
from hydra_optim.sweeps import folder as sweep_folder
from hydra_optim.sweeps.differences import is_same_job
from hydra_optim.sweeps.halving import restore_job_number
from hydra_optim.sweeps.ranking import Sweep
from hydra_optim.sweeps.result import Result, key_of, seed_keys
from hydra_optim.sweeps.space import note_space

NAME_RESOLVER = "hydra_optim_job_name"

_LONGEST_NAME = 120
_HYDRAS_DEFAULT_NAME = "${hydra.job.num}"


class Setup(Callback):
    """Hydra calls this before any job, and around each. It changes only what the app left at its default.

    A launcher pickles it with each job, so `on_job_start` and `on_job_end` may run on another machine.
    """

    # For the launch to report on, however the sweep ends. Each has its `times_of_results` from before any job.
    sweep_folders: ClassVar[dict[Path, dict[Path, int]]] = {}

    def __init__(
        self, mode: str = "max", seed_key: str = "", explain: bool = False, keep_checkpoints: int | None = None
    ):
        self._mode, self._seed_key = mode, seed_key
        self._explain, self._keep_checkpoints = explain, keep_checkpoints
        self._seeds: list[str] = []  # that this launch sweeps

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        # Hydra would rewrite .hydra/ before we know that the folder isn't another run's.
        config.hydra.output_subdir = None

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        with read_write(config.hydra):
            self._set_for_all_jobs(config.hydra)
        written: Any = OmegaConf.to_container(config)
        self._seeds = _swept_values(config.hydra, seed_keys(self._seed_key, identity.flatten(written)))
        sweep = _sweep_of(config)
        if sweep not in self.sweep_folders:
            self.sweep_folders[sweep] = sweep_folder.times_of_results(sweep)
        given = _overrides_by_key(config)
        fixed = _fixed_values(given)
        sweep_folder.note_first_launch(sweep, fixed, swept=sorted(given.keys() - fixed))
        note_space(sweep, config.hydra)

    def _set_for_all_jobs(self, hydra: DictConfig) -> None:
        overrides = hydra.overrides.hydra  # each job's config is composed anew, with these
        written: Any = OmegaConf.to_container(overrides)
        overrides.append("hydra.output_subdir=null")
        sweep_keys: Any = OmegaConf.to_container(hydra.sweep)
        if sweep_keys["subdir"] == _HYDRAS_DEFAULT_NAME:
            overrides.append(f"hydra.sweep.subdir=${{{NAME_RESOLVER}:}}")
        direction_is_given = any("hydra.sweeper.direction=" in text for text in written)
        if "direction" in hydra.sweeper and not direction_is_given:  # Optuna's
            hydra.sweeper.direction = direction = "minimize" if self._mode == "min" else "maximize"
            overrides.append(f"hydra.sweeper.direction={direction}")

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        if not self._trains_in_a_sweep(config):
            return
        restore_job_number(config)
        folder = Path(config.hydra.runtime.output_dir)
        sweep_folder.reinstate(folder)
        if not (folder / files.RESULT).exists():  # a run that is already there may turn out to be someone else's
            sweep_folder.mark(_sweep_of(config), folder)

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        if not self._trains_in_a_sweep(config):
            return
        sweep, folder = _sweep_of(config), Path(config.hydra.runtime.output_dir)
        has_failed = job_return.status != JobStatus.COMPLETED
        if not has_failed:
            sweep_folder.mark(sweep, folder)
        may_change_the_best = has_failed or sweep_folder.has_checkpoints(folder)  # a skipped loser doesn't
        if self._keep_checkpoints is not None and may_change_the_best:
            Sweep.read(sweep).keep_best_checkpoints(self._keep_checkpoints, self._seeds)

    def _trains_in_a_sweep(self, config: DictConfig) -> bool:
        return config.hydra.mode == RunMode.MULTIRUN and not self._explain


def register_sweeper(sweeper: type[Sweeper]) -> None:
    """Register one of our sweepers, whose `__module__` is `hydra_plugins.hydra_optim`.

    Hydra 1.3 takes plugins only from `hydra_plugins`. A file there would be loaded into every Hydra app on the
    machine, so that module exists in this process alone.
    """
    try:
        package = importlib.import_module("hydra_plugins")
    except ModuleNotFoundError:
        package = sys.modules["hydra_plugins"] = ModuleType("hydra_plugins")
        package.__path__ = []
    module = vars(package)["hydra_optim"] = sys.modules.setdefault(sweeper.__module__, ModuleType(sweeper.__module__))
    setattr(module, sweeper.__name__, sweeper)
    Plugins.instance().register(sweeper)


def _sweep_of(config: DictConfig) -> Path:
    return Path(config.hydra.runtime.cwd, config.hydra.sweep.dir)


def _swept_values(hydra: DictConfig, keys: list[str]) -> list[str]:
    """The values that the sweep's grid gives to one of `keys`."""
    from_config = [f"{name}={values}" for name, values in (hydra.sweeper.get("params") or {}).items()]
    from_command_line: Any = OmegaConf.to_container(hydra.overrides.task)
    for_keys = [text for text in (*from_config, *from_command_line) if key_of(text) in keys]
    if not for_keys:
        return []
    override = OverridesParser.create().parse_override(for_keys[-1])
    return list(override.sweep_string_iterator()) if override.is_discrete_sweep() else []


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
    """The resolver behind `hydra.sweep.subdir`. It may run in another process than `Setup` did.

    A job is named by its overrides, less those that all jobs of the first launch shared. If the sweep already has
    this job under another name, as `lr=0.1` is for `lr=0.1,seed=0`, it keeps that name.
    """
    sweep = _sweep_of(_root_)
    first_launch = sweep_folder.read_first_launch(sweep) or {"fixed": {}, "swept": []}
    ignored_keys = [key for key in ignored_keys if key not in first_launch["swept"]]
    pieces = []
    for key, value in sorted(_fixed_values(_overrides_by_key(_root_)).items()):
        is_new_value = first_launch["fixed"].get(key) != value
        if key in first_launch["swept"] or (is_new_value and not identity.is_under(key, ignored_keys)):
            pieces.append(f"{key}={value}")
    name = safe_name(",".join(pieces) or "job")
    if (sweep / name / files.RESULT).exists():
        return name
    return _earlier_name(sweep, name, _root_, ignored_keys) or name


def _earlier_name(sweep: Path, name: str, config: DictConfig, ignored_keys: Collection[str]) -> str | None:
    # Names with the same keys differ in a value. Leaving those out spares a plain grid all reading.
    folders = [path.parent for path in sweep.glob(f"*/{files.RESULT}") if _keys_in(path.parent.name) != _keys_in(name)]
    if not folders:
        return None
    new = Result.composed(sweep / name, config)
    for folder in sorted(set(folders).intersection(sweep_folder.job_folders(sweep))):
        earlier = Result.read(folder)
        if earlier.goal and is_same_job(new, earlier, ignored_keys):
            return folder.name
    return None


def _keys_in(name: str) -> list[str]:
    return re.findall(r"([^,=]+)=", name)


def safe_name(wanted: str) -> str:
    """A name that every file system takes. If it had to change, a hash keeps it unique."""
    name = re.sub(r"[^a-z0-9_.,=+-]+", "_", wanted.lower())[:_LONGEST_NAME].strip(".")
    if name == wanted:
        return name
    digest = hashlib.sha256(ascii(wanted).encode()).hexdigest()
    return f"{name}-{digest[:8]}"
