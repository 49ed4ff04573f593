"""Finding overrides that remove differences. Each is guessed from the old run, then tried on the config."""

import copy
import shlex
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hydra_optim.config.option import SCHEMAS, values_of
from hydra_optim.errors import ConfigError
from hydra_optim.migration.compare.differences import (
    ALGORITHM,
    LEARNING_RATE,
    PLATEAU_FLOOR,
    SCHEDULE,
    TRAINS,
    WEIGHT_DECAY,
    Difference,
    are_equal,
    find_differences,
    show,
)
from hydra_optim.migration.compare.new_run import Config, NewRuns
from hydra_optim.migration.compare.old_run import OldRun
from hydra_optim.migration.compare.record import GroupRun, OptimizerRun
from hydra_optim.migration.recipe import target_of

Overrides = dict[str, Any]  # `schedule` chooses an option, and `schedule.warmup` sets a key

_MOST_UPDATES = 500  # a guess is tried on a sample of a longer run
_MOST_PATTERNS = 6  # a longer list is no longer one override that a person would type
_WARMUP_MODES = ("before", "jump", "inside")
_COMMON_SCHEDULES = ("cosine", "linear", "constant")


@dataclass
class Suggestion:
    overrides: list[str]  # as `compose` takes them
    settings: list[str]  # whose differences they remove

    def __str__(self) -> str:
        return f"{shlex.join(self.overrides)}  ({', '.join(self.settings)})"


def suggest_overrides(config: Config, runs: NewRuns, old: OldRun, differences: list[Difference]) -> list[Suggestion]:
    """Suggestions to apply together. Each removes differences, and adds none."""
    search = _Search(config, runs, old, _sample(old.run, differences))
    suggestions = []
    while differences and (best := search.best_guess(differences)):
        guess, remaining = best
        removed = _cases(differences) - _cases(remaining)
        words = [f"{key}={show(value)}" for key, value in guess.items()]
        suggestions.append(Suggestion(words, sorted({setting for setting, _ in removed})))
        search.accepted.update(guess)
        differences = remaining
    return suggestions


@dataclass
class _Search:
    """Tries guesses on the user's config, together with those accepted so far."""

    config: Config
    runs: NewRuns
    old: OldRun
    sample: OptimizerRun  # of the old run
    accepted: Overrides = field(default_factory=dict)

    def best_guess(self, differences: list[Difference]) -> tuple[Overrides, list[Difference]] | None:
        """The guess that leaves the fewest differences, and the differences that it leaves. Ties go to the shortest."""
        guesses = _Guesser(self._config_with({}), self.runs, self.old, differences).guesses()
        unique = {repr(guess): guess for guess in map(self._without_repeats, guesses) if guess}
        best = None
        cases = _cases(differences)
        fewest = len(cases)
        for guess in sorted(unique.values(), key=len):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    run = self.runs.play(self._config_with(guess), self.sample.updates)
            except ConfigError:
                continue  # the guess doesn't fit this config or this model
            remaining = find_differences(self.runs.model, self.sample, run)
            remaining_cases = _cases(remaining)
            only_removes = remaining_cases < cases
            if only_removes and len(remaining_cases) < fewest:
                best, fewest = (guess, remaining), len(remaining_cases)
            if not fewest:
                break
        return best

    def _config_with(self, guess: Overrides) -> Config:
        """As Hydra does: choosing an option drops that config group's keys, and keys are set afterwards."""
        config, overrides = copy.deepcopy(self.config), {**self.accepted, **guess}
        for group, option in _options_in(overrides).items():
            config[group] = {"_target_": target_of(group, option)}
        for path, value in overrides.items():
            group, _, key = path.partition(".")
            if key:
                config[group][key] = value
        return config

    def _without_repeats(self, guess: Overrides) -> Overrides:
        """Leave out the keys that have that value already, or that the option lacks."""
        kept = _options_in(guess)
        config = self._config_with(kept)
        for path, value in guess.items():
            group, _, key = path.partition(".")
            current = _values(config, group)
            if key in current and not are_equal(current[key], value):
                kept[path] = value
        return kept


def _options_in(overrides: Overrides) -> Overrides:
    return {path: value for path, value in overrides.items() if "." not in path}


def _cases(differences: list[Difference]) -> set[tuple[str, str]]:
    """Each pair of a setting and a parameter's name that differs. Guesses are judged by how many they leave."""
    return {(difference.setting, name) for difference in differences for name in difference.parameters}


def _sample(run: OptimizerRun, differences: list[Difference]) -> OptimizerRun:
    """The run at evenly spread updates, and at those where the curves differ most."""
    spread = np.linspace(0, len(run.updates) - 1, min(_MOST_UPDATES, len(run.updates))).round().astype(int)
    worst = [run.updates.index(difference.update) for difference in differences if difference.update is not None]
    positions = sorted({*spread.tolist(), *worst})
    sampled = {group: replace(group, curves=group.curves.at(positions)) for group in set(run.groups.values())}
    groups = {parameter: sampled[group] for parameter, group in run.groups.items()}
    return replace(run, updates=[run.updates[position] for position in positions], groups=groups)


def _values(config: Config, group: str) -> dict[str, Any]:
    """A config group's keys, with the defaults of those that it leaves out."""
    node = config[group]
    schema = SCHEMAS.get(node["_target_"])
    return node if schema is None else {**values_of(schema()), **node}


class _Guesser:
    """Overrides that might help. A wrong guess costs only time, since each is tried before it is suggested."""

    def __init__(self, config: Config, runs: NewRuns, old: OldRun, differences: list[Difference]):
        self._config, self._runs, self._old, self._differences = config, runs, old, differences
        self._old_groups = list(dict.fromkeys(old.run.groups.values()))
        self._highest_lr_group: GroupRun = max(self._old_groups, key=lambda group: group.peak_lr)
        self._old_weight_decay = max(float(group.curves.weight_decay[0]) for group in self._old_groups)

    def guesses(self) -> Iterator[Overrides]:
        guessers = {
            TRAINS: self._freezing,
            ALGORITHM: self._algorithm,
            LEARNING_RATE: self._learning_rates,
            WEIGHT_DECAY: self._weight_decay,
            SCHEDULE: self._schedule,
            PLATEAU_FLOOR: self._plateau_floor,
        }
        for setting in dict.fromkeys(difference.setting for difference in self._differences):
            rows = [difference for difference in self._differences if difference.setting == setting]
            largest = max(rows, key=lambda row: len(row.parameters))
            if setting in guessers:
                yield from guessers[setting](largest)
            elif "." in setting:  # a plateau's key, such as `schedule.patience`
                yield {setting: largest.old}
            else:
                yield {f"optimizer.{setting}": largest.old}

    def _plateau_floor(self, row: Difference) -> Iterator[Overrides]:
        floor = self._highest_lr_group.plateau_floor
        yield {"schedule.shared_limits": True}
        yield {"schedule.min_lr": floor}
        yield {"schedule.min_lr": floor, "schedule.shared_limits": True}

    def _freezing(self, row: Difference) -> Iterator[Overrides]:
        yield {"grouping.freeze": None}
        untrained = {name for name, parameter in self._named_parameters() if id(parameter) not in self._old.run.groups}
        trained = [name for name, _ in self._named_parameters() if name not in untrained]
        patterns = sorted({_outermost_path(name, trained) for name in untrained})
        if len(patterns) <= _MOST_PATTERNS:
            yield {"grouping.freeze": patterns}

    def _named_parameters(self) -> Iterator[tuple[str, Any]]:
        return self._runs.model.named_parameters()

    def _algorithm(self, row: Difference) -> Iterator[Overrides]:
        if any((schema.group, schema.option) == ("optimizer", row.old) for schema in SCHEMAS.values()):
            options = {f"optimizer.{key}": value for key, value in self._highest_lr_group.options.items()}
            kept = {f"optimizer.{key}": _values(self._config, "optimizer").get(key) for key in ("lr", "weight_decay")}
            yield {"optimizer": row.old, **kept, **options}

    def _learning_rates(self, row: Difference) -> Iterator[Overrides]:
        highest_lr = self._highest_lr_group.peak_lr
        peak = {"optimizer.lr": _rounded(highest_lr)}
        yield peak
        lr = _values(self._config, "optimizer").get("lr")
        if lr and row.new:  # the peak may be a multiple of `optimizer.lr`
            yield {"optimizer.lr": _rounded(float(lr) * row.old / row.new)}

        lower_lrs = [group.peak_lr for group in self._old_groups if not are_equal(group.peak_lr, highest_lr)]
        if not lower_lrs:
            yield {"grouping.layer_decay": 1.0}
            yield {"grouping.backbone_lr_mult": 1.0}
            return
        ratio = _rounded(max(lower_lrs) / highest_lr)
        for option, key in (("layer_decay", "grouping.layer_decay"), ("backbone_head", "grouping.backbone_lr_mult")):
            yield {key: ratio}
            yield {"grouping": option, key: ratio}
            yield {**peak, "grouping": option, key: ratio}

    def _weight_decay(self, row: Difference) -> Iterator[Overrides]:
        yield {"optimizer.weight_decay": self._old_weight_decay}
        for key in ("exempt_1d", "exempt_hinted", "exempt_bias", "exempt_norm"):
            yield {f"grouping.{key}": True}
            yield {f"grouping.{key}": False}
        yield {"grouping.bn_weight_decay": row.old}

    def _schedule(self, row: Difference) -> Iterator[Overrides]:
        keys = self._schedule_keys()
        yield from ({key: value} for key, value in keys.items())
        yield from ({"schedule.warmup_mode": mode} for mode in _WARMUP_MODES)
        yield from ({"schedule": option} for option in _COMMON_SCHEDULES)
        for mode in _WARMUP_MODES:
            for shared_limits in (False, True):
                together = {**keys, "schedule.warmup_mode": mode, "schedule.shared_limits": shared_limits}
                yield together
                yield from ({"schedule": option, **together} for option in _COMMON_SCHEDULES)

    def _schedule_keys(self) -> Overrides:
        """What the old scheduler states, and what its curve shows."""
        lrs = self._highest_lr_group.curves.lr
        is_at_peak = lrs >= lrs.max() * (1 - 1e-12)  # up to rounding
        first_peak = int(np.argmax(is_at_peak))
        keys = {"warmup": self._old.run.updates[first_peak], **self._old.schedule_keys}
        if keys["warmup"]:
            keys["warmup_lr"] = _rounded(float(lrs[0]))
            epoch = self._runs.clock.steps_per_epoch
            if epoch and keys["warmup"] % epoch == 0:
                keys["warmup"] = f"{keys['warmup'] // epoch:g}ep"
        return {f"schedule.{key}": value for key, value in keys.items()}


def _outermost_path(name: str, others: list[str]) -> str:
    """The largest module around the parameter `name` that holds none of `others`."""
    pieces = name.split(".")
    paths = (".".join(pieces[:count]) for count in range(1, len(pieces)))
    for path in paths:
        if not any(other.startswith(f"{path}.") for other in others):
            return path
    return name


def _rounded(value: float) -> float:
    """`value` as it will be printed, so that what is tried is what is suggested."""
    return float(show(float(value)))
