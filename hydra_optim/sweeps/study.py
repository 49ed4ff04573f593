"""A search's Optuna study: drawing points, judging them at rungs, and storing both. Importing this loads Optuna."""

import itertools
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from hydra.core.override_parser.types import Override, Transformer
from hydra.errors import InstantiationException
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages import BaseStorage, JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, Trial, TrialState

from hydra_optim import locks
from hydra_optim.config import compat
from hydra_optim.errors import ConfigError, RunError

JOURNAL = "study.jsonl"
_FIRST_TRIAL = "hydra_optim_first_trial"  # an attribute of the study
Distributions = dict[str, BaseDistribution]  # by the key as it is typed, with any `+`

# A sampler may keep to the points that it knows. Random draws then find a new one, unless there is none left.
_DRAWS_BY_SAMPLER, _RANDOM_DRAWS = 3, 1000


def distribution_of(override: Override) -> BaseDistribution:
    """What a sweep on Hydra's command line means to Optuna."""
    sweep: Any = override.value()
    try:
        if override.is_interval_sweep():
            is_whole = isinstance(sweep.start, int) and isinstance(sweep.end, int)
            kind = IntDistribution if is_whole else FloatDistribution
            return kind(sweep.start, sweep.end, log="log" in sweep.tags)
        if override.is_range_sweep() and not sweep.shuffle:
            return _evenly_spaced(list(sweep.range()), abs(sweep.step))
        choices: Any = set(override.sweep_iterator(_as_choice))
        return CategoricalDistribution(sorted(choices, key=repr))
    except ValueError as error:
        raise ConfigError(f"{override.input_line} can't be searched: {error}") from error


def _as_choice(value: Any) -> Any:
    """A number, or else the text that an override needs."""
    return value if type(value) in (int, float) else Transformer.str(value)


def _evenly_spaced(values: list[Any], step: Any) -> BaseDistribution:
    if not values:
        raise ValueError("the range is empty.")
    if all(isinstance(value, int) for value in values):
        return IntDistribution(min(values), max(values), step=step)
    return FloatDistribution(float(f"{min(values):.12g}"), float(f"{max(values):.12g}"), step=step)


def describe_space(space: Distributions) -> dict[str, str]:
    return {key.lstrip("+"): optuna.distributions.distribution_to_json(kind) for key, kind in space.items()}


@contextmanager
def _quietly() -> Iterator[None]:
    """Optuna announces every study, and each draw makes one."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(verbosity, optuna.logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def open_storage(folder: Path, url: str | None) -> BaseStorage:
    """The database at `url`, or else the journal in the sweep's `folder`."""
    if url is not None:
        try:
            return optuna.storages.RDBStorage(url)
        except Exception as error:  # each database's driver has its own. The URL may hold a password
            cause = str(getattr(error, "orig", error)).replace(url, "its URL")
            raise RunError(f"hydra.sweeper.storage can't be opened: {cause}") from None
    path = folder / JOURNAL
    lock: Any = _JournalLock(folder / f".{JOURNAL}.lock")
    try:
        with locks.holding(lock.path):
            _check_last_line(path)
        return JournalStorage(JournalFileBackend(str(path), lock))
    except (ValueError, LookupError, TypeError, AssertionError) as error:
        raise RunError(
            f"{path} is damaged ({error!r}). Restore it, or move it away to start a new study beside the jobs that ran."
        ) from error


def _check_last_line(journal: Path) -> None:
    """Optuna passes over a broken last line, and then spoils the next one by appending to it."""
    if journal.exists() and (content := journal.read_bytes()):
        if not content.endswith(b"\n"):
            raise ValueError("its last line is cut short")
        json.loads(content.splitlines()[-1])


class _JournalLock:
    """Optuna's own lock outlasts a process that is killed, and then stalls every worker."""

    def __init__(self, path: Path):
        self.path = path

    def acquire(self) -> bool:
        self._lock = locks.acquire(self.path)
        return True

    def release(self) -> None:
        self._lock.release()


def _suggest_nothing(trial: Trial) -> None:
    pass


@dataclass
class Sampler:
    """Draws points that no trial has. `keys` are those under `hydra.sweeper.sampler`."""

    space: Distributions
    keys: dict[str, Any]
    suggest_more: Callable[[Trial], None] = _suggest_nothing

    def check(self) -> None:
        try:
            self._build(0)
        except InstantiationException as error:
            raise ConfigError(f"hydra.sweeper.sampler can't be built: {error.__cause__ or error}") from error

    def sample_points(self) -> list[dict[str, Any]]:
        """For finding a wrong override before anything trains: a few points that have every named choice."""
        values: dict[str, list[Any]] = {}
        kind: Any
        for key, kind in self.space.items():
            choices = kind.choices if isinstance(kind, CategoricalDistribution) else [kind.low]
            values[key] = [choice for choice in choices if isinstance(choice, str)] or [choices[0]]
        count = max(map(len, values.values()), default=1)
        return [{key: own[index % len(own)] for key, own in values.items()} for index in range(count)]

    def draw(self, trials: list[FrozenTrial], direction: Any) -> FrozenTrial | None:
        """A trial to follow `trials`, or None if they cover the space.

        It is drawn in a copy of the study. So the stored one gets no repeats, and no trial that a kill left half drawn.
        """
        known = [trial.params for trial in trials]
        with _quietly():
            informed = optuna.create_study(direction=direction, sampler=self._build(len(trials)))
            blind = optuna.create_study(sampler=optuna.samplers.RandomSampler(self._seed(len(trials))))
        informed.add_trials(trials)
        for study in itertools.chain([informed] * _DRAWS_BY_SAMPLER, [blind] * _RANDOM_DRAWS):
            trial = study.ask(self.space)
            self.suggest_more(trial)
            if trial.params not in known:
                return study.get_trials(deepcopy=False)[-1]
        return None

    def _build(self, number: int) -> optuna.samplers.BaseSampler:
        return compat.instantiate({**self.keys, "seed": self._seed(number)})

    def _seed(self, number: int) -> int | None:
        """Each trial has its own. With one for all, every launch and every worker would draw the same points."""
        seed = self.keys.get("seed")
        return None if seed is None else zlib.crc32(f"{seed} {number}".encode())


class Study:
    """What all workers share. A trial stays `RUNNING` until it has an outcome, however often it is resumed."""

    def __init__(self, storage: BaseStorage, name: str, direction: Any, keep: float):
        if name not in optuna.get_all_study_names(storage):
            with _quietly():
                optuna.create_study(storage=storage, study_name=name, direction=direction, load_if_exists=True)
        self.optuna = optuna.load_study(study_name=name, storage=storage, pruner=_HalvingPruner(keep))
        self._storage, self._id = storage, storage.get_study_id_from_name(name)

    @property
    def trials(self) -> list[FrozenTrial]:
        return self.optuna.get_trials(deepcopy=False)

    @property
    def first_number(self) -> int:
        """The trials before this one were drawn from a space that has been given up."""
        return int(self.optuna.user_attrs.get(_FIRST_TRIAL, 0))

    def current_trials(self) -> list[FrozenTrial]:
        return self.trials[self.first_number :]

    def start_again(self) -> None:
        """Give up all trials so far, of which none has a value or a worker."""
        for trial in self.trials:
            if trial.state == TrialState.RUNNING:
                self.optuna.tell(trial.number, state=TrialState.FAIL)
        self.optuna.set_user_attr(_FIRST_TRIAL, len(self.trials))

    def latest_trials(self) -> list[FrozenTrial]:
        """One for each point, in the order of drawing. A point whose trial failed may have had another."""
        return list({json.dumps(trial.params, sort_keys=True): trial for trial in self.current_trials()}.values())

    def add(self, drawn: FrozenTrial) -> Trial:
        """The caller keeps other workers from adding one at the same time."""
        running = optuna.trial.create_trial(
            state=TrialState.RUNNING,
            params=drawn.params,
            distributions=drawn.distributions,
            system_attrs=drawn.system_attrs,
        )
        return Trial(self.optuna, self._storage.create_new_trial(self._id, running))

    def reopen(self, number: int) -> Trial:
        return Trial(self.optuna, self._storage.get_trial_id_from_study_id_trial_number(self._id, number))

    def is_pruned(self, trial: Trial, rung: float, value: float) -> bool:
        step = round(1000 * rung)
        if step not in self.trials[trial.number].intermediate_values:  # a resumed trial may come here again
            trial.report(value, step)
        return trial.should_prune()


class _HalvingPruner(optuna.pruners.BasePruner):
    """A trial goes on if it is among the best `keep` of all that have come to its rung, or ties with one of those.

    That is the rule of Optuna's `SuccessiveHalvingPruner`, whose rungs must be powers of a number, and which would
    file a trial's value under the rungs that it has passed in its warm-up.
    """

    def __init__(self, keep: float):
        self._keep = keep

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        step = trial.last_step or 0
        sign = 1 if study.direction == optuna.study.StudyDirection.MINIMIZE else -1
        curves = [other.intermediate_values for other in study.get_trials(deepcopy=False)]
        badness = [sign * curve[step] for curve in curves if step in curve]
        better = sum(other < sign * trial.intermediate_values[step] for other in badness)
        return better >= max(1, int(self._keep * len(badness)))
