"""Writing a run's folder. Only a job's first rank does."""

import itertools
import json
import logging
import os
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from hydra_optim import checkpoint_files, files, locks
from hydra_optim.checkpoint_files import BEST, FRAMEWORK, LAST
from hydra_optim.errors import RunError, warn
from hydra_optim.runs.checkpointer import WRITTEN
from hydra_optim.runs.job import Job
from hydra_optim.runs.progress import Progress, Row

log = logging.getLogger(__name__)

_LOCK_SECONDS = 2  # the report holds a lock for a moment, to see whether the job is alive
_COPY_BUFFER_BYTES = 4 * 2**20


class RunFolder:
    def __init__(self, job: Job):
        self._job, self.path = job, job.folder
        self.writable = False  # an earlier run's files stay as they are until this job has restored that run
        self._result_bytes: bytes | None = None  # result.json as we left it

    def lock(self, stack: ExitStack) -> None:
        """Hold the folder until `stack` closes. A sweep waits for a job that another launch is running."""
        path = self.path / files.LOCK
        try:
            stack.enter_context(locks.holding(path, _LOCK_SECONDS))
        except locks.Timeout:
            if not self._job.sweep:
                raise RunError(f"{self.path} is in use by a running job. Choose another hydra.run.dir.") from None
            log.info("Waiting for the job that is running in %s.", self.path)
            stack.enter_context(locks.holding(path))

    def take_over(self, result: dict[str, Any]) -> None:
        """Make the folder this job's: allow writing, and store its result and config."""
        self.writable = True
        self.write_result(result)
        # Hydra would write these itself, but before we know that the folder isn't another run's.
        (self.path / ".hydra").mkdir(exist_ok=True)
        files.write_text(self.path / ".hydra" / "config.yaml", OmegaConf.to_yaml(self._job.cfg))
        files.write_text(self.path / ".hydra" / "overrides.yaml", OmegaConf.to_yaml(self._job.overrides))

    def write_result(self, result: dict[str, Any]) -> None:
        if not self.writable:
            return
        path = self.path / files.RESULT
        if self._result_bytes and path.exists() and path.read_bytes() != self._result_bytes:
            self._set_aside(files.RESULT)
            warn(overwritten(files.RESULT))
        self._result_bytes = None  # a signal's handler may write in between
        files.write_json(path, result)
        self._result_bytes = path.read_bytes()

    def write_plan(self, plan: dict[str, Any]) -> None:
        if self.writable:
            files.write_json(self.path / files.PLAN, plan)

    def add_row(self, name: str, row: Row) -> None:
        try:
            with (self.path / name).open("ab") as file:
                file.write(_as_line(row))
        except OSError as error:
            raise RunError(f"{self.path / name} can't be written ({error}).") from error

    def replace_rows(self, name: str, rows: Iterable[Row]) -> None:
        content = b"".join(map(_as_line, rows))
        if content or (self.path / name).exists():
            with files.atomically(self.path / name) as file:
                file.write(content)

    def rewind_to(self, checkpoint: Path, progress: Progress) -> None:
        """Bring the rows and best.pt to where they stood at `checkpoint`, which may be another folder's."""
        origin = checkpoint.parent
        is_elsewhere = origin.resolve() != self.path.resolve()
        for name, count in ((files.METRICS, progress.rows), (files.LAYERS, progress.layer_rows)):
            self.replace_rows(name, itertools.islice(files.read_rows(origin / name), count))
        if checkpoint == self.path / BEST and (self.path / LAST).exists():
            (self.path / LAST).replace(self.path / f"damaged_{LAST}")
        if is_elsewhere and (origin / FRAMEWORK).exists():
            shutil.copytree(origin / FRAMEWORK, self.path / FRAMEWORK, dirs_exist_ok=True)
        if progress.is_at_best:  # a kill may have come between last.pt and its copy
            self.copy(checkpoint, BEST)
        elif is_elsewhere and progress.best and best_row_in(origin) == progress.best:  # it may have found a better one
            self.copy(origin / BEST, BEST)

    def save(self, checkpoint: dict[str, Any], *, is_best: bool) -> None:
        """Write last.pt, and then copy it to best.pt. So best.pt is never ahead of where a killed run resumes."""
        for path in (self.path / files.METRICS, self.path / files.LAYERS):
            if path.exists():  # the rows that the checkpoint counts must reach the disk first
                with path.open("ab") as file:
                    os.fsync(file.fileno())
        checkpoint_files.write(self.path / LAST, checkpoint)
        if is_best:
            self.copy(self.path / LAST, BEST)
        if WRITTEN in checkpoint:
            self._delete_framework_checkpoints_but_last_and_best()

    def copy(self, source: Path, name: str) -> None:
        with source.open("rb") as original, files.atomically(self.path / name) as file:
            shutil.copyfileobj(original, file, _COPY_BUFFER_BYTES)

    def _delete_framework_checkpoints_but_last_and_best(self) -> None:
        ours = [self.path / name for name in (LAST, BEST)]
        needed = {checkpoint_files.read(path).get(WRITTEN) for path in ours if path.exists()}
        for path in (self.path / FRAMEWORK).iterdir():
            if path.name in needed:
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def set_aside_apps_checkpoints(self) -> list[str]:
        """An app may have written a last.pt or a best.pt of its own. Gives the names of those."""
        present = [name for name in (LAST, BEST) if (self.path / name).exists()]
        names = [name for name in present if not checkpoint_files.is_written_by_a_run(self.path / name)]
        for name in names:
            self._set_aside(name)
        return names

    def _set_aside(self, name: str) -> None:
        (self.path / name).replace(self.path / f"app_{name}")


def overwritten(name: str) -> str:
    return f"The app wrote {name}, which is the run's own file. Yours is now app_{name}: choose another name."


def best_row_in(folder: Path) -> Row | None:
    """The row that the folder's best.pt was saved for, if that file is whole."""
    if checkpoint_files.find_damage(folder / BEST):
        return None
    return checkpoint_files.read(folder / BEST, is_checked=True)["run"]["best"]


def _as_line(row: Row) -> bytes:
    return json.dumps({"version": files.VERSION, **row}).encode() + b"\n"
