"""A run's folder: whose it is, where to resume from, and the records in it."""

import itertools
import json
import logging
import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from omegaconf import OmegaConf

from hydra_optim import records
from hydra_optim.errors import ConfigError, RunError, some
from hydra_optim.train import checkpoints
from hydra_optim.train.job import Job
from hydra_optim.train.options import INCIDENTAL

log = logging.getLogger(__name__)


def differences(then: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """The keys in which two configs are different runs, each with its change in words."""
    old, new = records.flatten(then), records.flatten(now)
    keys = [key for key in new if key not in INCIDENTAL and not key.startswith("explain.")]

    def is_the_users(key: str) -> bool:
        target = new.get(f"{key.partition('.')[0]}._target_", "hydra_optim.")
        return key.count(".") > 1 or not str(target).startswith("hydra_optim.")

    # A key that is in one config only is no change if a later release has added it to a schema.
    open_ended = filter(is_the_users, old.keys() ^ new.keys())
    changed = [key for key in keys if key in old and repr(old[key]) != repr(new[key])] + sorted(open_ended)
    return {key: f"{key} {old.get(key)} -> {new.get(key)}" for key in changed}


class RunFolder:
    """Only a job's first rank has one."""

    def __init__(self, job: Job, stack: ExitStack):
        self.job, self.path, self._stack = job, job.folder, stack
        self.result: dict[str, Any] = {
            "version": records.VERSION,
            "status": "running",
            "val_accuracy": None,
            "val_loss": None,
            "overrides": job.overrides,
            "arguments": job.arguments,
            "choices": job.choices,
            "config": job.record(),
        }
        self.mine = False  # whether this launch may write here
        self._metrics: Any = None

    def claim(self) -> tuple[Path | None, float | None]:
        """The checkpoint to resume from, if any; and the metric, if the run is already finished."""
        try:  # a sweep waits for a job that another launch is running, and then skips it
            self._stack.enter_context(FileLock(self.path / records.LOCK, timeout=-1 if self.job.sweep else 2))
        except Timeout:
            raise RunError(f"{self.path} is in use by a running job. Choose another hydra.run.dir.") from None
        earlier = records.read_json(self.path / records.RESULT)
        last, metrics = self.path / checkpoints.LAST, self.path / records.METRICS
        asked = self.result["config"].get("train", {}).get("resume")
        auto = str(asked).lower() == "auto"
        given = None if auto or asked is None else Path(str(asked)).expanduser()

        trained = (
            last.exists() or (self.path / checkpoints.BEST).exists() or (metrics.exists() and metrics.stat().st_size)
        )
        if not trained:
            self.mine = True
            self._open_log()
            if auto and self.job.timestamped:
                key = "hydra.sweep.dir" if self.job.sweep else "hydra.run.dir"
                log.warning(
                    "train.resume=auto starts afresh: the folder's name has a timestamp, so it never holds a "
                    "checkpoint. Give a fixed %s.",
                    key,
                )
            return given, None

        changes = differences(earlier["config"], self.result["config"]) if earlier else {}
        own = auto or (given is not None and given.resolve() == last.resolve())
        if not own and not (self.job.sweep and earlier and not changes):
            other = f" with other settings ({some(changes.values(), 3)})" if changes else ""
            raise ConfigError(
                f"{self.path} already holds a run{other}. To go on with it, add train.resume=auto; for a new "
                f"one, choose another {'hydra.sweep.dir' if self.job.sweep else 'hydra.run.dir'}."
            )
        if earlier and not changes and earlier["status"] == "finished":
            log.info("%s is finished: val_accuracy %.4f.", self.path, earlier["val_accuracy"])
            return None, earlier["val_accuracy"]
        if earlier and not changes and earlier["status"] == "diverged" and not own:
            raise RunError(f"{earlier['reason']} It would do so again, and isn't repeated.")
        if not last.exists() and (changes or not earlier or earlier["status"] == "finished"):
            raise ConfigError(f"{self.path} holds a run, but no {last.name} to resume. Choose another folder.")
        self._open_log()
        return last if last.exists() else given, None

    def _open_log(self) -> None:
        handler = logging.FileHandler(self.path / "train.log", encoding="utf-8", errors="backslashreplace")
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logging.getLogger().addHandler(handler)
        self._stack.callback(handler.close)
        self._stack.callback(logging.getLogger().removeHandler, handler)

    def begin(self, plan: dict[str, Any], source: Path | None, rows: int, best: dict[str, Any] | None) -> None:
        """Training starts. Bring the records to where the checkpoint `source` stood, after `rows` rows."""
        self.mine = True
        self.report("running")
        records.write_json(self.path / records.PLAN, plan)
        # Hydra would write these itself, but before we know that the folder isn't another run's.
        (self.path / ".hydra").mkdir(exist_ok=True)
        records.write_text(self.path / ".hydra" / "config.yaml", OmegaConf.to_yaml(self.job.cfg))
        records.write_text(self.path / ".hydra" / "overrides.yaml", OmegaConf.to_yaml(self.job.overrides))

        home = source.parent if source else self.path
        with records.atomically(self.path / records.METRICS) as file:
            for row in itertools.islice(records.read_rows(home / records.METRICS), rows):
                file.write(_line(row))
        self._metrics = self._stack.enter_context((self.path / records.METRICS).open("ab", buffering=0))
        theirs = home / checkpoints.BEST
        elsewhere = home.resolve() != self.path.resolve() and theirs.exists()
        if best and elsewhere and checkpoints.read_run(theirs)["progress"]["best"] == best:
            with theirs.open("rb") as original, records.atomically(self.path / checkpoints.BEST) as file:
                shutil.copyfileobj(original, file)

    def add_row(self, row: dict[str, Any]) -> None:
        line = _line({"version": records.VERSION, **row})
        try:
            while line:
                line = line[self._metrics.write(line) :]
        except OSError as error:
            raise RunError(f"{self._metrics.name} can't be written ({error}).") from error

    def save(self, state: dict[str, Any], names: list[str]) -> None:
        os.fsync(self._metrics.fileno())  # a checkpoint counts on the rows before it
        for name in names:
            checkpoints.write(self.path / name, state)

    def report(self, status: str, **more: Any) -> None:
        self.result.update(status=status, **more)
        records.write_json(self.path / records.RESULT, self.result)


def _line(row: dict[str, Any]) -> bytes:
    return json.dumps(row, allow_nan=False).encode() + b"\n"
