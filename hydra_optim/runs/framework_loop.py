"""A run whose loop is a framework's: what an adapter in `frameworks/` tells it, and asks of it."""

import functools
import math
import numbers
import os
import shutil
import statistics
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from hydra_optim.api import Config, current_run
from hydra_optim.checkpoint_files import FRAMEWORK, FRAMEWORKS_OWN
from hydra_optim.config.reader import Options
from hydra_optim.errors import ConfigError, suggest
from hydra_optim.runs import seed
from hydra_optim.runs.checkpointer import WRITTEN
from hydra_optim.runs.progress import Decision
from hydra_optim.runs.session import NothingToDo, Session
from hydra_optim.stand_ins import inner_optimizer
from hydra_optim.tuning.layer_monitor import LayerMonitor

_SECONDS_BETWEEN_SAVES = 30 * 60
_TIMINGS = ("_runtime", "_per_second", "_model_preparation_time")  # transformers logs these, and no two runs agree


def fit(cfg: Config, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """`run.fit`, for a function that has no `run` at hand, or that is also called without one, as by a test.

    Outside `hydra_optim.main`, the trainer gets the config's optimizer and schedule, and nothing else changes.

    Args:
        cfg: As for `build`.
        trainer: As for `run.fit`.
        args: As for `run.fit`.
        kwargs: As for `run.fit`.

    Returns:
        As for `run.fit`.
    """
    adapter, session = _adapter_for(trainer), current_run.get()
    if not isinstance(session, Session):
        return adapter.fit_alone(cfg, trainer, *args, **kwargs)
    if session.claim.nothing_to_do:
        raise NothingToDo
    return adapter.fit(FrameworkLoop(session, cfg), trainer, *args, **kwargs)


def _adapter_for(trainer: Any) -> Any:
    """Importing an adapter imports its framework, so the trainer is known by its classes' names."""
    classes = {f"{kind.__module__}.{kind.__name__}" for kind in type(trainer).__mro__}
    if "transformers.trainer.Trainer" in classes:
        from hydra_optim.frameworks import transformers_fit

        return transformers_fit
    if classes & {"lightning.pytorch.trainer.trainer.Trainer", "pytorch_lightning.trainer.trainer.Trainer"}:
        from hydra_optim.frameworks import lightning_fit

        return lightning_fit
    raise ConfigError(
        f"run.fit takes a Trainer of transformers or of Lightning, but got a {type(trainer).__name__}. For any other "
        "loop, use run.build and run.epochs."
    )


class FrameworkLoop:
    """Every rank calls these: `start` once, `count_updates` and `log` as training goes on, and `report` wherever the
    framework could resume. If that says so, the framework writes a checkpoint, and `take` makes it the run's.

    `folder` is for the checkpoints that the framework writes by its user's settings.
    """

    def __init__(self, session: Session, cfg: Config):
        if session.progress.started:
            raise ConfigError("A run has one loop, and this one has already started. Call run.fit once.")
        self._cfg = cfg
        self._session, self._progress, self._ranks = session, session.progress, session.ranks
        self.metric, self.configured_seed = session.job.app.metric, seed.configured_seed(session.job)
        self.folder = session.claim.folder / FRAMEWORKS_OWN
        self.resume_from = self._find_checkpoint()
        self._measured_at: int | None = None  # the update at which the metric was last logged
        self._mistake: ConfigError | None = None  # raised once the checkpoint is safe
        self._save: Callable[[], None] = session.save
        self._written = ""
        self._layer_monitor: LayerMonitor | None = None

    def _find_checkpoint(self) -> Path | None:
        checkpoint, ours = self._session.pending_checkpoint, self._session.claim.checkpoint
        if checkpoint is None or ours is None:
            return None
        if WRITTEN not in checkpoint:
            raise ConfigError(f"{ours} is from a loop of the app's own, which run.fit can't resume. Start a new run.")
        path = ours.parent / FRAMEWORK / checkpoint[WRITTEN]
        if not path.exists():
            raise ConfigError(f"{path} is gone, and {ours.name} can't be resumed without it. Put it back.")
        return path

    @functools.cached_property
    def options(self) -> Options:
        """The job's config groups, for an optimizer whose plateau watches the run's metric."""
        options, mode = Options.read(self._cfg), self._session.job.app.mode
        if options.schedule.option == "plateau" and options.schedule.mode != mode:
            raise ConfigError(
                f"schedule=plateau watches {self.metric}, whose best is its {mode}. Set schedule.mode={mode}."
            )
        return options

    def check_mode(self, mode: str, setting: str) -> None:
        """A `setting` of the framework's takes the metric's best to be its `mode`."""
        ours = self._session.job.app.mode
        if mode != ours:
            raise ConfigError(
                f"The trainer has {setting}, so it takes the best {self.metric} to be its {mode}, but hydra_optim.main "
                f"has mode={ours!r}. Correct one of them."
            )

    @property
    def has_started(self) -> bool:
        return self._progress.started

    @property
    def has_ended(self) -> bool:
        return self._progress.has_ended

    @property
    def updates(self) -> int:
        return self._progress.updates

    @property
    def is_measured(self) -> bool:
        """Whether the metric has been logged since the last update."""
        return self._measured_at == self.updates

    def join_ranks(self, rank: int, size: int) -> None:
        """The framework has set up its ranks. It may have started some of them itself, from inside this job."""
        self._ranks.connect(rank, size)

    def wait_for_ranks(self) -> None:
        self._ranks.any(False)

    def keep(self, state: Any) -> None:
        """Add an adapter's own object to the run's checkpoint."""
        self._session.kept.add("run.framework", state)

    def has_built(self, optimizers: Iterable[Any]) -> bool:
        """Whether all of these were built from a config."""
        return all(inner_optimizer(optimizer) in self._session.optimizers.watched for optimizer in optimizers)

    def refuse_halving(self, fix: str) -> None:
        """The framework will log the metric only at the end, if at all."""
        if rungs := self._session.job.rungs:
            rungs.cannot_pause(f"the trainer never evaluates, so {self.metric} can't be compared on the way. {fix}")

    def start(
        self,
        optimizers: Iterable[Any],
        *,
        updates: int,
        epoch: float,
        total_steps: int | None,
        epochs: int | None,
        ranks_by_best: bool = False,
    ) -> None:
        """Call this once the framework has loaded its checkpoint, which has brought it to `updates` and `epoch`.

        With `epochs` the run counts those, and so pauses only at their ends. `ranks_by_best` says that the framework
        stops early by the metric, or ends with the best weights.
        """
        session, progress = self._session, self._progress
        in_use = [inner_optimizer(optimizer) for optimizer in optimizers]
        session.optimizers.start(only=in_use)
        progress.updates = updates  # a new run starts above 0 with the app's own `ckpt_path`
        progress.done = int(epoch) if epochs else updates
        steps = None if epochs else total_steps
        patience = sys.maxsize if ranks_by_best else None  # ranks by the best, and leaves stopping to the framework
        session.start(self, epochs=epochs, steps=steps, patience=patience)
        plan = session.plan if len(in_use) == 1 else None
        self._layer_monitor = LayerMonitor(in_use[0], session.logbook.add_layer_row, plan=plan)
        self._layer_monitor.load_state_dict({"updates": progress.updates})

    def count_updates(self, updates: int) -> None:
        self._progress.updates, self._progress.is_at_best = updates, False

    def log(self, values: Mapping[str, Any], epoch: float) -> None:
        """Record the numbers among `values`. `epoch` counts the epochs that are done, with the current one's share."""
        logbook = self._session.logbook
        row = {name: value for name, value in _numbers_in(values).items() if logbook.is_free(name)}
        if row and not self.has_ended:
            logbook.add_row({**row, "epoch": math.ceil(epoch)})
            if self.metric in row:
                self._measured_at = self.updates

    def mean_over_ranks(self, values: Mapping[str, Any]) -> dict[str, float]:
        """For numbers that each rank has measured on its own share of the data."""
        by_name = defaultdict(list)
        for of_one_rank in self._ranks.gather(_numbers_in(values)):
            for name, value in sorted(of_one_rank.items()):
                by_name[name].append(value)
        return {name: statistics.fmean(found) for name, found in by_name.items()}

    def expect_metric(self) -> None:
        """The framework has evaluated, so a metric that is still missing will never come."""
        logged = self._progress.latest
        if not self._ranks.any(self.metric in logged)[0]:
            self._mistake = ConfigError(
                f"The metric is {self.metric}, which the trainer doesn't log. {suggest(self.metric, logged)} Correct "
                "it in hydra_optim.main, and the same command goes on from here."
            )

    def report(self, epoch: float, *, save: bool, stops: bool) -> bool:
        """Returns whether the framework must write a checkpoint now. It must stop if `has_ended`.

        Args:
            epoch: As for `log`.
            save: Whether a checkpoint is due in any case.
            stops: Whether the framework is ending the training, at its length or early.
        """
        session, progress = self._session, self._progress
        is_late = time.monotonic() - session.saved_at >= _SECONDS_BETWEEN_SAVES
        is_due = save or self._mistake is not None or self._ranks.any(is_late or bool(session.signals.caught))[0]
        if progress.goal.counts_epochs and epoch % 1 and not stops:
            self._save = functools.partial(session.save_inside, epoch % 1)
            return is_due
        progress.was_stopped = stops
        decision: Decision = session.report(
            math.ceil(epoch) if progress.goal.counts_epochs else self.updates, save=is_due
        )
        self._save = functools.partial(session.save, decision)
        return decision.save

    def take(self, path: Path, *, stays: bool) -> None:
        """Make the checkpoint at `path` the run's. If it `stays` there too, its files are linked and not copied."""
        self.wait_for_ranks()
        self._session.kept.check_finite(_parameters_in(self._session.optimizers.watched))
        target = self._session.claim.folder / FRAMEWORK / f"update-{self.updates}-{uuid.uuid4().hex[:6]}{path.suffix}"
        self._written = self._ranks.on_first(_take, path, target, stays)
        self._save()
        if self._mistake:
            raise self._mistake

    def release(self, path: Path) -> None:
        """The framework is about to write `path` again, which must not reach the run's links to it."""
        self._ranks.on_first(_unlink_shared, path)

    def save(self, folder: Path) -> dict[str, Any]:
        """As a `Checkpointer`. What the app has given to `run.keep` is saved too."""
        return {**self._session.kept.save(folder), WRITTEN: self._written}

    def restore(self, checkpoint: dict[str, Any], folder: Path) -> None:
        self._written = checkpoint[WRITTEN]
        self._session.kept.restore(checkpoint, folder)


def _parameters_in(optimizers: Iterable[Any]) -> dict[str, Tensor]:
    found = {}
    for optimizer in optimizers:
        if getattr(optimizer, "holds_stand_ins", False):  # ZeRO 3 leaves the groups empty between its steps
            found.update({f"DeepSpeed's partition {index}": value for index, value in enumerate(optimizer.state)})
            continue
        for group in optimizer.param_groups:
            found.update(zip(group["param_names"], group["params"], strict=False))
    return found


def _numbers_in(values: Mapping[str, Any]) -> dict[str, int | float]:
    found = {}
    for name, value in values.items():
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.item()
        if isinstance(value, numbers.Real) and not isinstance(value, bool) and not name.endswith(_TIMINGS):
            found[name] = value if isinstance(value, int) else float(value)
    return found


def _files_at(path: Path) -> list[Path]:
    return [found for found in (path, *path.rglob("*")) if found.is_file()]


def _take(path: Path, target: Path, stays: bool) -> str:
    target.parent.mkdir(exist_ok=True)
    if not stays:
        path.rename(target)
    elif path.is_dir():
        shutil.copytree(path, target, copy_function=_link)
    else:
        _link(path, target)
    for file in _files_at(target):  # last.pt is about to name them
        with file.open("ab") as opened:
            os.fsync(opened.fileno())
    return target.name


def _link(source: Any, target: Any) -> None:
    try:
        os.link(source, target)
    except OSError:  # another disk, or one without hard links
        shutil.copyfile(source, target)


def _unlink_shared(path: Path) -> None:
    for file in _files_at(path):
        if file.stat().st_nlink > 1:
            file.unlink()
