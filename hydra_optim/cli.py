"""The three commands. Nothing here loads torch before a job starts."""

import argparse
import importlib.util
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.errors import HydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from hydra_optim.config import compat
from hydra_optim.config.files import check_config_folders
from hydra_optim.config.messages import describe
from hydra_optim.errors import ConfigError, ConfigWarning, RunError
from hydra_optim.registration import store_schemas
from hydra_optim.train.sweeping import SweepStart, job_name

_FULL_ERROR = "HYDRA_FULL_ERROR"


def train() -> None:
    """`hydra-optim-train`"""
    with _short_errors(), ExitStack() as stack:
        if int(os.environ.get("RANK", 0)):  # under torchrun, only the first rank has a folder and a voice
            unused = stack.enter_context(tempfile.TemporaryDirectory())
            _add_overrides(f"hydra.run.dir={unused}", f"hydra.sweep.dir={unused}")
            logging.disable(logging.ERROR)
        else:
            stack.callback(_summarise_sweep)
        stack.callback(_leave_ranks)
        _launch(_train_job, "train")


def explain() -> None:
    """`hydra-optim-explain`"""
    with _short_errors():
        _launch(_explain_job, "explain")


def report() -> None:
    """`hydra-optim-report`"""
    parser = argparse.ArgumentParser(description="Rebuild a sweep's ranking, summary.csv and report.html.")
    parser.add_argument("folder", metavar="DIR", type=Path, help="the sweep's folder; it may still be running")
    folder = parser.parse_args().folder
    with _short_errors():
        _need_extra()
        from hydra_optim.report.summary import summarise

        print(summarise(folder))


def _train_job(cfg: DictConfig) -> float:
    _need_extra()
    from hydra_optim.train.run import run

    with _warnings_in_log():
        return run(cfg)


def _explain_job(cfg: DictConfig) -> None:
    _need_extra()
    from hydra_optim.train.explain import explain

    with _warnings_in_log():
        explain(cfg)


def _launch(job: Callable[[DictConfig], Any], name: str) -> None:
    check_config_folders(Path(b) for a, b in zip(sys.argv, sys.argv[1:], strict=False) if a == "--config-dir")
    store_schemas()
    compat.register_resolver("hydra_optim_job_name", job_name)
    if "" not in sys.path and os.getcwd() not in sys.path:  # a user's `_target_` may lie in their folder
        sys.path.append(os.getcwd())
    hydra.main(config_path="pkg://hydra_optim.conf", config_name=name, **compat.main_arguments())(job)()


def _add_overrides(*overrides: str) -> None:
    """Next to the last one: Hydra 1.3 takes them only in one stretch."""
    places = [at for at, word in enumerate(sys.argv) if at and "=" in word and not word.startswith("-")]
    end = places[-1] + 1 if places else len(sys.argv)
    sys.argv[end:end] = overrides


def _summarise_sweep() -> None:
    """Here and not in a callback, since Hydra 1.3 skips `on_multirun_end` when a job has failed."""
    while SweepStart.folders:
        folder = SweepStart.folders.pop()
        if any(folder.glob("**/result.json")):
            from hydra_optim.report.summary import summarise

            print(f"\n{summarise(folder)}", flush=True)


def _leave_ranks() -> None:
    if machine := sys.modules.get("hydra_optim.train.machine"):
        machine.leave()


def _need_extra() -> None:
    modules = ("rich", "matplotlib", "sklearn", "filelock", "PIL", "safetensors")
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise RunError(
            f"This command needs hydra-optim's extra `train` ({', '.join(missing)} missing). In the project's "
            "folder, run: pip install '.[train]'"
        )


@contextmanager
def _warnings_in_log() -> Iterator[None]:
    """Our warnings as plain lines of the log, each once a job."""
    seen: set[str] = set()

    def show(message: Any, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if not issubclass(category, ConfigWarning):
            original(message, category, *args, **kwargs)
        elif str(message) not in seen:
            seen.add(str(message))
            logging.getLogger("hydra_optim").warning("Warning: %s", message)

    with warnings.catch_warnings():
        original, warnings.showwarning = warnings.showwarning, show
        warnings.simplefilter("always", ConfigWarning)
        yield


@contextmanager
def _short_errors() -> Iterator[None]:
    """Say a user's mistake in a few lines. Hydra is told to raise, so that its errors come here too."""
    wanted = os.environ.get(_FULL_ERROR)
    os.environ[_FULL_ERROR] = "1"
    try:
        yield
    except (ConfigError, RunError, HydraException, OmegaConfBaseException, yaml.YAMLError, OSError) as error:
        if wanted == "1":
            raise
        message = str(error) if isinstance(error, ConfigError | RunError) else describe(error)
        if not int(os.environ.get("RANK", 0)) or not isinstance(error, ConfigError):  # all ranks share the config
            print(f"Error: {message}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        os.environ.pop(_FULL_ERROR)
        os.environ.update({} if wanted is None else {_FULL_ERROR: wanted})
