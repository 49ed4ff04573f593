"""Carrying out one job: the app's function, inside a session."""

import functools
import inspect
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from hydra_optim import api, environment
from hydra_optim.config import identity
from hydra_optim.config.option import instantiation_observer
from hydra_optim.config.reader import refuse_unused_groups
from hydra_optim.distributed import join_ranks
from hydra_optim.errors import ConfigError, ConfigWarning, RunError
from hydra_optim.random_state import seed_all
from hydra_optim.runs import explanation, machine
from hydra_optim.runs.job import HandedDownJob, Job
from hydra_optim.runs.run import Run
from hydra_optim.runs.session import NothingToDo, Session
from hydra_optim.runs.signals import Stopped

log = logging.getLogger(__name__)

_SECONDS_FOR_ALL_TO_END = 20  # after one of the ranks that a job has started


def execute(function: Callable[..., Any], job: Job) -> dict[str, Any] | None:
    """Run the app's function as `job`. Returns the job's result, or None under `--explain`."""
    with ExitStack() as stack:
        session = _start_session(job, stack)
        if job.flags.explain:
            _explain(function, session, stack)
            return None
        try:
            return _train(function, session, stack)
        except (Exception, KeyboardInterrupt, Stopped) as error:
            hide = functools.partial(identity.without_environment, written=job.written)
            error.args = tuple(hide(item) if isinstance(item, str) else item for item in error.args)
            if not isinstance(error, Stopped):
                session.fail(error, hide(reason_for(error)))
            if not environment.is_launched_as_rank():
                session.ranks.all_arrive("end", _SECONDS_FOR_ALL_TO_END)  # see `follow`
            raise


def follow(function: Callable[..., Any], job: Job, handed_down: HandedDownJob) -> None:
    """Run the job on a rank that its first rank has started.

    Lightning kills the first rank, and so the sweep, when such a rank fails. So this one ends quietly if all end.
    """
    with ExitStack() as stack:
        session = _start_session(job, stack)
        session.follow(handed_down)
        if job.flags.explain:
            _explain(function, session, stack)
            return
        try:
            returned = _call(function, session, stack)
            if session.ranks.size > 1:  # only `run.fit` connects these ranks
                session.finish(returned)
        except (Exception, Stopped):
            if session.ranks.size == 1 or not session.ranks.all_arrive("end", _SECONDS_FOR_ALL_TO_END):
                raise


def _start_session(job: Job, stack: ExitStack) -> Session:
    stack.enter_context(_warnings_in_log(job))
    session = Session(job, join_ranks(), stack)
    if not session.ranks.first:
        _log_only_errors(stack)
    return session


def _explain(function: Callable[..., Any], session: Session, stack: ExitStack) -> None:
    def refuse_to_train(*_: Any) -> None:
        if api.current_run.get() is session:  # and not inside `find_lr`
            raise explanation.nothing_was_built()

    stack.enter_context(register_optimizer_step_pre_hook(refuse_to_train))
    with suppress(explanation.Explained):
        _call(function, session, stack)
        raise explanation.nothing_was_built()


@contextmanager
def _warnings_in_log(job: Job) -> Iterator[None]:
    """Our warnings as plain lines of the log, each once a job. Filters that the user has set still hold."""
    seen: set[str] = set()

    def show(message: Any, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        has_a_log = logging.getLogger().isEnabledFor(logging.WARNING)
        if not issubclass(category, ConfigWarning) or not has_a_log:
            original(message, category, *args, **kwargs)
        elif str(message) not in seen:
            seen.add(str(message))
            log.warning("Warning: %s", identity.without_environment(str(message), job.written))

    with warnings.catch_warnings():
        original, warnings.showwarning = warnings.showwarning, show
        warnings.filterwarnings("always", category=ConfigWarning, append=True)
        yield


def _log_only_errors(stack: ExitStack) -> None:
    """Quieten this rank, since the first one logs the same lines."""
    ours = logging.getLogger("hydra_optim")
    stack.callback(ours.setLevel, ours.level)
    ours.setLevel(logging.ERROR)


def reason_for(error: BaseException) -> str:
    if isinstance(error, ConfigError | RunError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _train(function: Callable[..., Any], session: Session, stack: ExitStack) -> dict[str, Any]:
    job = session.job
    if job.rungs and not _takes_run(function):
        job.rungs.cannot_pause("main takes no `run`, so its jobs can't pause. Loop with run.epochs or run.steps.")
    session.open()
    has_data_to_check = (session.claim.earlier or {}).get("data") is not None  # only the app can compare that
    if session.claim.nothing_to_do and not has_data_to_check:
        return _skip(session)
    try:
        returned = _call(function, session, stack)
    except NothingToDo:
        return _skip(session)
    if session.claim.nothing_to_do:
        return _skip(session)

    result = session.finish(returned)
    value = result[job.app.metric]
    if result["status"] == "stopped":
        log.info("Paused at %.0f%% of the run: %s %.4f.", 100 * result["share_done"], job.app.metric, value)
    else:
        best = result[f"best_{job.app.metric}"]
        best_note = "" if best is None else f" (best {best:.4f})"
        log.info("Finished: %s %.4f%s.", job.app.metric, value, best_note)
    return result


def _skip(session: Session) -> dict[str, Any]:
    """The stored result of a run that has nothing left to do."""
    result, metric = session.claim.earlier or {}, session.job.app.metric
    if result["status"] == "finished":
        if result.get(metric) is None:
            raise ConfigError(
                f"{session.claim.folder} holds a finished run that has no {metric}. Choose another "
                f"{session.job.folder_key}."
            )
        log.info("%s is finished: %s %.4f.", session.claim.folder, metric, result[metric])
    return result


def _takes_run(function: Callable[..., Any]) -> bool:
    return len(inspect.signature(function).parameters) > 1


def _call(function: Callable[..., Any], session: Session, stack: ExitStack) -> Any:
    job = session.job
    if session.seed is not None:
        seed_all(session.seed)
    device = machine.take_share(job, stack)

    stack.callback(api.current_run.reset, api.current_run.set(session))
    observer = functools.partial(refuse_unused_groups, job.resolved)
    stack.callback(instantiation_observer.reset, instantiation_observer.set(observer))
    arguments = (job.cfg, Run(session, device)) if _takes_run(function) else (job.cfg,)
    with job.shared_with_new_ranks(session.seed, session.claim.checkpoint):
        try:
            return function(*arguments)
        except SystemExit as stop:
            if stop.code:
                raise
            # Lightning exits like this on SIGTERM, so it can't count as success.
            log.error("The app exited with status 0 before main returned, so the job has no result.")
            raise SystemExit(1) from None
