"""`hydra_optim.main`. Nothing here loads torch before a job starts."""

import functools
import inspect
import os
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import MissingConfigException

from hydra_optim import environment, registration
from hydra_optim.config import compat, yaml_files
from hydra_optim.config.messages import FULL_ERROR, short_errors
from hydra_optim.errors import RunError
from hydra_optim.runs.app import App, Flags
from hydra_optim.runs.command_line import CommandLine
from hydra_optim.runs.job import CALLBACK_KEY, HandedDownJob, as_override
from hydra_optim.runs.task import AppCrashed, StartedRankTask, Task
from hydra_optim.sweeps import setup
from hydra_optim.sweeps.experiment import saved_choices
from hydra_optim.sweeps.folder import job_folders, times_of_results
from hydra_optim.sweeps.halving import CannotHalve, HalvingSweeper
from hydra_optim.sweeps.result import Objective
from hydra_optim.sweeps.search import SearchSweeper, store_samplers
from hydra_optim.sweeps.top import Leaders, TopSweeper


def main(
    config_path: str | None = None,
    config_name: str | None = None,
    *,
    metric: str,
    mode: str,
    seed: str | None = None,
    tie_break: str | None = None,
    ignore: Sequence[str] = (),
    resume: str | None = None,
    execution_whitelist: Sequence[str] = (),
) -> Callable[[Callable[..., Any]], Callable[[], None]]:
    """Use this in place of `@hydra.main`, on `def main(cfg, run)`, or on a `def main(cfg)` that returns the metric.

    The app gets our config groups, `--explain`, runs that resume, and sweeps that end with a ranking.

    Args:
        config_path: As for `hydra.main`.
        config_name: As for `hydra.main`.
        metric: The name of the logged number that a sweep ranks by.
        mode: `min` if a lower metric is better, `max` if a higher one is.
        seed: The config key that tells repeats of one setting apart. Python, NumPy and torch are seeded with it.
            Without one, or where it is null, a seed is drawn and kept.
        tie_break: The name of a logged number whose lowest value wins a tie.
        ignore: Config keys that don't make it another run, such as the number of loader workers.
        resume: A config key that decides on resuming: null, `auto` or a checkpoint's path. Without one, the same
            command in the same folder continues.
        execution_whitelist: On Hydra 1.4, the `_target_` patterns that your app may instantiate.

    Returns:
        A decorator. Call the decorated function with no arguments.

    >>> @main("conf", "config", metric="val_loss", mode="min", seed="seed")
    ... def train(cfg, run):
    ...     run.log(val_loss=0.5)
    """
    ignored_keys = [ignore] if isinstance(ignore, str) else list(ignore)
    if resume:
        ignored_keys.append(resume)
    app = App(config_name, metric, mode, seed, tie_break, tuple(dict.fromkeys(ignored_keys)), resume)

    def decorate(function: Callable[..., Any]) -> Callable[[], None]:
        if not GlobalHydra.instance().is_initialized():
            registration.register()  # the app's tests may compose its config without launching it

        @functools.wraps(function)
        def launch() -> None:
            try:
                with short_errors():
                    _launch(function, app, config_path, execution_whitelist)
            except AppCrashed as crash:
                error = crash.__cause__ or crash
            else:
                return
            raise error  # outside `except`, so that the traceback doesn't show our wrapper

        return launch

    return decorate


def _launch(function: Callable[..., Any], app: App, config_path: str | None, whitelist: Sequence[str]) -> None:
    source = Path(inspect.getfile(inspect.unwrap(function)))
    line = CommandLine.read(source, config_path)
    environment.adopt_slurm_tasks()
    registration.register_for_main()
    for sweeper in (HalvingSweeper, SearchSweeper, TopSweeper):
        setup.register_sweeper(sweeper)
    store_samplers()
    compat.register_resolver(setup.NAME_RESOLVER, functools.partial(setup.job_name, app.ignored_keys))

    with ExitStack() as stack:
        if line.help:
            stack.callback(print, line.help)
        task: Any
        if handed_down := HandedDownJob.read():
            task = StartedRankTask(function, app, line.flags, handed_down)
            words = line.for_one_job(handed_down.hydra_words)
        else:
            task = Task(function, app, line.flags, failures_name=f".failures-{uuid.uuid4().hex}")
            line = line.with_overrides(saved_choices(line.overrides, _config_folders(source, config_path, line)))
            if line.top and line.runs_jobs:
                line = _for_leaders(line, line.top, task)
            words = line.for_hydra([_callback_override(app, line.flags), *_folder_overrides(stack)])
            stack.enter_context(_ending_sweeps(task))
        stack.enter_context(_as_command_line(words))
        stack.enter_context(registration.checking_config_files())
        try:
            hydra.main(config_path, app.config_name, **compat.main_arguments(whitelist))(task)()
        except Exception as error:
            # For a `.yml` file, Hydra 1.3 reports a missing config, and 1.4 names the suffix.
            if isinstance(error, MissingConfigException) or "'.yml'" in str(error):
                missing = getattr(error, "missing_cfg_file", None)
                yaml_files.refuse_yml(missing, _config_folders(source, config_path, line))
            raise


def _for_leaders(line: CommandLine, count: int, task: Task) -> CommandLine:
    """The line that runs `--top`. The ranks must agree on the leaders, though other launches may change the ranking."""
    goal = Objective(task.app.metric, task.app.mode == "min", task.app.tie_break)
    choose = functools.partial(Leaders.choose, task.flags.program, count, line.overrides, goal, task.app.ignored_keys)
    TopSweeper.leaders = leaders = task.on_first_rank(choose)
    return line.as_sweep(leaders.hydra_flags, leaders.first_overrides)


def _callback_override(app: App, flags: Flags) -> str:
    keys = {
        "_target_": f"{setup.__name__}.Setup",
        "mode": app.mode,
        "seed_key": f"'{app.seed_key or ''}'",
        "explain": flags.explain,
        "keep_checkpoints": "null" if flags.keep_checkpoints is None else flags.keep_checkpoints,
    }
    written = ",".join(f"{key}:{value}" for key, value in keys.items())
    return f"++{CALLBACK_KEY}={{{written}}}"


def _folder_overrides(stack: ExitStack) -> list[str]:
    """Only the first rank has a folder. Hydra makes one for every process, so the others get a temporary one."""
    if environment.rank() == 0:
        return []
    unused = as_override(Path(stack.enter_context(tempfile.TemporaryDirectory())))
    return [f"hydra.run.dir={unused}", f"hydra.sweep.dir={unused}"]


def _config_folders(source: Path, config_path: str | None, line: CommandLine) -> list[Path]:
    """The folders with the user's own YAML files."""
    folders = []
    if config_path := line.hydra_arguments.config_path or config_path:
        folders.append(source.parent / config_path)
    if line.hydra_arguments.config_dir:
        folders.append(Path(line.hydra_arguments.config_dir))
    return folders


@contextmanager
def _as_command_line(words: list[str]) -> Iterator[None]:
    """Put `words` in `sys.argv`, and tell Hydra to raise its errors, so that `short_errors` can word them."""
    words_before = sys.argv
    full_error_before = os.environ.get(FULL_ERROR)
    sys.argv = words
    os.environ[FULL_ERROR] = "1"
    try:
        yield
    finally:
        sys.argv = words_before
        del os.environ[FULL_ERROR]
        if full_error_before is not None:
            os.environ[FULL_ERROR] = full_error_before


@contextmanager
def _ending_sweeps(task: Task) -> Iterator[None]:
    """Print the ranking however a sweep ends, and fail if a job did. Hydra 1.3 skips its own callback then."""
    setup.Setup.sweep_folders.clear()
    sweepers_error = None
    try:
        yield
    except Exception as error:
        sweepers_error = error
    finally:
        has_raised = sweepers_error is not None
        failures = [reason for folder in setup.Setup.sweep_folders for reason in _end_sweep(folder, task, has_raised)]
    if failures and not isinstance(sweepers_error, CannotHalve):
        others = f"\n{len(failures) - 1} more job(s) failed." if len(failures) > 1 else ""
        raise RunError(failures[0] + others) from sweepers_error
    if sweepers_error:
        raise sweepers_error


def _end_sweep(folder: Path, task: Task, has_raised: bool) -> list[str]:
    """Print the ranking, unless the launch was refused before any job. Returns the reason of each job that failed."""
    failures = task.take_failures(folder)
    was_refused = has_raised and not failures and times_of_results(folder) == setup.Setup.sweep_folders[folder]
    if environment.rank() == 0 and not task.flags.explain and not was_refused and job_folders(folder):
        from hydra_optim.report.summary import summarise

        print(f"\n{summarise(folder)}", flush=True)
    return failures
