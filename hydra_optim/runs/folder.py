"""Writing a run's folder. Only a job's first rank does."""

import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from omegaconf import OmegaConf

from hydra_optim import checkpoint_files, files
from hydra_optim.errors import RunError, warn
from hydra_optim.runs.claiming import Claim, claim_folder
from hydra_optim.runs.job import Job
from hydra_optim.runs.progress import Progress

_LOCK_SECONDS = 2  # the report holds a lock for a moment, to see whether the job is alive
_WAIT_FOREVER = -1  # as a FileLock's timeout
_COPY_BUFFER_BYTES = 4 * 2**20


class RunFolder:
    def __init__(self, job: Job):
        self._job, self.path = job, job.folder
        self.writable = False  # an earlier run's files stay as they are until this job has restored that run
        self._stamps: dict[str, tuple[int, int]] = {}  # each file's time and size as we left it

    def claim(self, stack: ExitStack) -> Claim:
        """Lock the folder until `stack` closes, and find out what it holds."""
        # A sweep waits for a job that another launch is running, and then skips it.
        timeout = _WAIT_FOREVER if self._job.sweep else _LOCK_SECONDS
        try:
            stack.enter_context(FileLock(self.path / files.LOCK, timeout=timeout))
        except Timeout:
            raise RunError(f"{self.path} is in use by a running job. Choose another hydra.run.dir.") from None
        return claim_folder(self._job)

    def take_over(self, result: dict[str, Any]) -> None:
        """Make the folder this job's: allow writing, and store its result and config."""
        self.writable = True
        self._stamps = self._current_stamps()
        self.write_result(result)
        # Hydra would write these itself, but before we know that the folder isn't another run's.
        (self.path / ".hydra").mkdir(exist_ok=True)
        files.write_text(self.path / ".hydra" / "config.yaml", OmegaConf.to_yaml(self._job.cfg))
        files.write_text(self.path / ".hydra" / "overrides.yaml", OmegaConf.to_yaml(self._job.overrides))

    def write_result(self, result: dict[str, Any]) -> None:
        if self.writable:
            with self._protecting_app_files():
                files.write_json(self.path / files.RESULT, result)

    def write_plan(self, plan: dict[str, Any]) -> None:
        if self.writable:
            files.write_json(self.path / files.PLAN, plan)

    def add_row(self, name: str, row: dict[str, Any]) -> None:
        try:
            with (self.path / name).open("ab") as file:
                file.write(_as_line(row))
        except OSError as error:
            raise RunError(f"{self.path / name} can't be written ({error}).") from error

    def replace_rows(self, name: str, rows: Iterable[dict[str, Any]]) -> None:
        content = b"".join(map(_as_line, rows))
        if content or (self.path / name).exists():
            with files.atomically(self.path / name) as file:
                file.write(content)

    def rewind_to(self, checkpoint: Path, progress: Progress) -> None:
        """Bring the rows and best.pt to where they stood at `checkpoint`, which may be another folder's."""
        origin = checkpoint.parent
        for name, count in ((files.METRICS, progress.rows), (files.LAYERS, progress.layer_rows)):
            self.replace_rows(name, itertools.islice(files.read_rows(origin / name), count))
        if progress.is_at_best:  # a kill may have come between last.pt and its copy
            self._copy_to_best(checkpoint)
        elif origin.resolve() != self.path.resolve():
            origins_best = best_row_in(origin)  # the other run may have found a better one since `checkpoint`
            if origins_best is not None and origins_best == progress.best:
                self._copy_to_best(origin / files.BEST)

    def save(self, checkpoint: dict[str, Any], *, is_best: bool) -> None:
        """Write last.pt, and then copy it to best.pt. So best.pt is never ahead of where a killed run resumes."""
        for path in (self.path / files.METRICS, self.path / files.LAYERS):
            if path.exists():  # the rows that the checkpoint counts must reach the disk first
                with path.open("ab") as file:
                    os.fsync(file.fileno())
        with self._protecting_app_files():
            checkpoint_files.write(self.path / files.LAST, checkpoint)
        if is_best:
            self._copy_to_best(self.path / files.LAST)

    def _copy_to_best(self, source: Path) -> None:
        with (
            self._protecting_app_files(),
            source.open("rb") as original,
            files.atomically(self.path / files.BEST) as file,
        ):
            shutil.copyfileobj(original, file, _COPY_BUFFER_BYTES)

    @contextmanager
    def _protecting_app_files(self) -> Iterator[None]:
        """An app may write a best.pt or a result.json of its own here. That is set aside, not overwritten."""
        for name, stamp in self._current_stamps().items():
            if stamp != self._stamps.get(name):
                (self.path / name).replace(self.path / f"app_{name}")
                warn(
                    f"The app wrote {name}, which is the run's own file. Yours is now app_{name}: choose another name."
                )
        try:
            yield
        finally:
            self._stamps = self._current_stamps()

    def _current_stamps(self) -> dict[str, tuple[int, int]]:
        paths = [self.path / name for name in (files.RESULT, files.LAST, files.BEST)]
        return {path.name: (path.stat().st_mtime_ns, path.stat().st_size) for path in paths if path.exists()}


def best_row_in(folder: Path) -> dict[str, Any] | None:
    """The row that the folder's best.pt was saved for."""
    path = folder / files.BEST
    return Progress.of_checkpoint(checkpoint_files.read(path)).best if path.exists() else None


def _as_line(row: dict[str, Any]) -> bytes:
    return json.dumps({"version": files.VERSION, **row}).encode() + b"\n"
