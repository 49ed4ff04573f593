"""`hydra/sweeper=search`: checking a search, and starting its workers. Optuna is loaded only once a search starts."""

import functools
import importlib.metadata
import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.errors import ConfigCompositionException
from hydra.plugins.sweeper import Sweeper
from hydra.utils import get_method
from omegaconf import DictConfig, OmegaConf, read_write

from hydra_optim.config import checks, compat, identity
from hydra_optim.config.messages import describe
from hydra_optim.errors import ConfigError, RunError, suggest
from hydra_optim.sweeps.halving import Rungs, checked_rungs_and_keep
from hydra_optim.sweeps.ranking import END
from hydra_optim.sweeps.result import key_of, seed_keys
from hydra_optim.sweeps.space import write_space

if TYPE_CHECKING:
    from hydra_optim.sweeps.trials import Search, Trials
    from hydra_optim.sweeps.worker import Worker

log = logging.getLogger("hydra_optim")

_OLDEST_OPTUNA = 5
_SAMPLERS = {"tpe": "TPESampler", "random": "RandomSampler", "cmaes": "CmaEsSampler", "nsgaii": "NSGAIISampler"}
_CHECKS = {
    "n_trials": checks.whole(1),
    "n_jobs": checks.optional(checks.whole(1)),
    "prune": checks.optional(checks.flag),
    "max_failure_rate": checks.number(0, 1),
    "storage": checks.optional(checks.text),
    "study_name": checks.optional(checks.text),
    "direction": checks.optional(checks.choice("minimize", "maximize")),
    "custom_search_space": checks.optional(checks.text),
    "sampler": checks.mapping,
    "params": checks.mapping,
}


def store_samplers() -> None:
    """Offer the options of `hydra/sweeper/sampler` that Hydra's own Optuna plugin has, unless that is installed."""
    store = ConfigStore.instance()
    taken = store.repo.get("hydra", {}).get("sweeper", {}).get("sampler", {})
    for name, kind in _SAMPLERS.items():
        if f"{name}.yaml" not in taken:
            node = {"_target_": f"optuna.samplers.{kind}", "seed": None}
            store.store(group="hydra/sweeper/sampler", name=name, node=node, provider="hydra_optim")


class SearchSweeper(Sweeper):
    """Launched again, on any machine that sees the folder, it adds its workers to the same study."""

    __module__ = "hydra_plugins.hydra_optim"  # see `register_sweeper`

    def __init__(self, **keys: Any):
        pass  # `sweep` reads them from the config: Hydra would bury an error here under its own

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.hydra_context, self.config = hydra_context, config
        self._context, self._task, self._config = hydra_context, task_function, config

    def sweep(self, arguments: list[str]) -> None:
        _require_optuna()
        from hydra_optim.sweeps.trials import Trials
        from hydra_optim.sweeps.worker import Worker

        keys, flags = _checked_keys(self._config.hydra.sweeper), self._task.flags
        search = self._read_search(keys, arguments)
        points = search.sampler.sample_points()
        samples = [search.overrides_for(point) for point in points]
        untyped = [key for key in map(key_of, keys["params"]) if key not in map(key_of, arguments)]
        configs = [self._compose(sample, untyped) for sample in samples]
        if flags.explain:
            self._launcher(self._task, self._context).launch(samples[:1], initial_job_idx=0)
            return

        def join() -> None:
            Trials(search).join(self._digests(configs[0]), allows_other_config=flags.resume)
            write_space(search.folder, self._config.hydra)

        self._task.on_first_rank(join)
        shares = () if keys["prune"] is False else tuple(keys["rungs"])
        rungs = Rungs(shares, END, required_by="hydra.sweeper.prune=true" if keys["prune"] else None)
        worker = Worker(search, rungs, keys["max_failure_rate"], self._task, self._context, self._config)
        if self._config.hydra.launcher._target_.endswith(f".{compat.BasicLauncher.__name__}"):
            worker()
        else:
            named = {key: value for key, value in points[0].items() if isinstance(value, str)}
            launch = functools.partial(self._launch, search.overrides_for(named))
            _keep_workers_going(launch, worker, self._count_workers(keys["n_jobs"]), Trials(search))
        self._task.on_first_rank(lambda: Trials(search).write_best())

    def _read_search(self, keys: dict[str, Any], arguments: list[str]) -> "Search":
        from hydra_optim.sweeps.study import Sampler, distribution_of
        from hydra_optim.sweeps.trials import Search

        app, hydra = self._task.app, self._config.hydra
        direction = "minimize" if app.mode == "min" else "maximize"
        if keys["direction"] not in (None, direction):
            raise ConfigError(f"hydra.sweeper.direction={keys['direction']}, but the app has mode={app.mode!r}.")
        texts = [*(f"{key}={value}" for key, value in keys["params"].items()), *arguments]
        parsed = OverridesParser.create(config_loader=self._context.config_loader).parse_overrides(texts)
        last = {override.get_key_element().lstrip("+~"): override for override in parsed}
        swept = {key: override for key, override in last.items() if override.is_sweep_override()}
        self._refuse_swept_seed(swept)
        space = {override.get_key_element(): distribution_of(override) for override in swept.values()}
        fixed = [
            str(override.input_line)
            for override in parsed
            if not override.is_sweep_override() and override.get_key_element().lstrip("+~") not in swept
        ]
        sampler = Sampler(space, keys["sampler"])
        if path := keys["custom_search_space"]:
            sampler.suggest_more = functools.partial(get_method(path), self._config)
        elif not space:
            raise ConfigError("There is nothing to search. Give a key a range, such as 'optimizer.lr=interval(0.1,1)'.")
        sampler.check()
        return Search(
            folder=Path(hydra.runtime.cwd, hydra.sweep.dir),
            sampler=sampler,
            fixed=fixed,
            metric=app.metric,
            direction=direction,
            n_trials=keys["n_trials"],
            keep=keys["keep"],
            storage=keys["storage"],
            study_name=keys["study_name"] or "search",
            deletes_losers=self._task.flags.keep_checkpoints is not None,
        )

    def _refuse_swept_seed(self, swept: dict[str, Any]) -> None:
        written: Any = OmegaConf.to_container(self._config)
        for key in seed_keys(self._task.app.seed_key, identity.flatten(written)):
            if key in swept:
                raise ConfigError(
                    f"A search would draw one seed for each trial from {swept[key].input_line}, and so favour lucky "
                    f"seeds. Search with one seed, and then give the leaders more: --top 3 {key}=0,1,2"
                )

    def _compose(self, overrides: list[str], untyped: list[str]) -> DictConfig:
        """`untyped` are the keys that only `hydra.sweeper.params` names, which the user may never have seen."""
        load = functools.partial(self._context.config_loader.load_sweep_config, self._config)
        try:
            config: DictConfig = load(list(overrides))
        except ConfigCompositionException as error:
            load([text for text in overrides if key_of(text) not in untyped])  # raises if the fault is in the rest
            raise ConfigError(
                f"{describe(error)}\nThe search draws {' and '.join(untyped)} from its default space, "
                "hydra.sweeper.params. Add '~hydra.sweeper.params' to drop that, and give your own ranges, such as "
                "'optimizer.lr=tag(log,interval(1e-4,1e-2))'. To search the layer decay, add grouping=layer_decay."
            ) from error
        return config

    def _digests(self, config: DictConfig) -> dict[str, str]:
        """What identifies the search's config, by key. A study may be in a shared database, so it gets no value."""
        from hydra_optim.sweeps.trials import digest

        written: Any = OmegaConf.to_container(config)
        record = {"config": written, "ignored_keys": ["hydra", *self._task.app.ignored_keys]}
        values = identity.comparable_config(record)
        return {key: digest(value) for key, value in values.items() if value is not None}

    def _count_workers(self, asked: int | None) -> int:
        """With joblib, `hydra.launcher.n_jobs` follows `hydra.sweeper.n_jobs`, or limits it if both were typed."""
        hydra = self._config.hydra
        if "joblib" not in hydra.launcher._target_:
            return asked or 1
        import joblib

        most = joblib.effective_n_jobs(hydra.launcher.n_jobs)
        typed: Any = OmegaConf.to_container(hydra.overrides.hydra)
        if asked is None or any("hydra.launcher.n_jobs=" in text for text in typed):
            asked = min(asked or most, most)
        with read_write(hydra):
            hydra.launcher.n_jobs = asked
            hydra.overrides.hydra.append(f"hydra.launcher.n_jobs={asked}")  # the jobs divide the cores by it
        return asked

    def _launcher(self, function: Any, context: Any) -> Any:
        return Plugins.instance().instantiate_launcher(
            hydra_context=context, task_function=function, config=self._config
        )

    def _launch(self, overrides: list[str], worker: "Worker", count: int) -> Any:
        """A launcher composes a config for each worker, so `overrides` must choose each swept group's option."""
        context = replace(self._context, callbacks=compat.Callbacks())  # those are for trials
        own = [[f"hydra.sweep.subdir=.workers/{number}", "hydra.job.chdir=false"] for number in range(count)]
        return self._launcher(worker, context).launch([[*overrides, *words] for words in own], initial_job_idx=0)


def _keep_workers_going(launch: Any, worker: "Worker", count: int, trials: "Trials") -> None:
    """Run `count` workers until the search is over. A launcher raises when one is killed, and may end the others."""

    def loses_a_worker(worker: "Worker", count: int) -> bool:
        starts = trials.count_starts()
        try:
            outcomes = launch(worker, count)
        except Exception as error:
            if trials.count_starts() == starts:  # the launcher's own fault
                raise
            if "(state: CANCELLED" in str(error):  # submitit's words for `scancel`
                raise RunError("A worker was cancelled. Launch the search again to go on with it.") from error
            log.warning("A worker was killed, and is replaced: %s", str(error).strip().partition("\n")[0])
            return True
        for outcome in outcomes:
            _ = outcome.return_value  # Hydra raises a worker's error here
        return False

    def resume_abandoned() -> None:
        """With one worker, so that a trial that kills it again takes no other down."""
        while trials.count_abandoned() and loses_a_worker(replace(worker, only_resumes=True), 1):
            pass

    if not (wanted := min(count, trials.count_to_come() + trials.count_abandoned())):
        return
    if not loses_a_worker(worker, wanted):
        return
    resume_abandoned()
    while trials.count_to_come() and loses_a_worker(worker, max(1, count - trials.count_running())):
        resume_abandoned()
    trials.wait_for_running()  # the launcher has lost sight of the workers that survived
    resume_abandoned()


def _checked_keys(sweeper: DictConfig) -> dict[str, Any]:
    given: Any = OmegaConf.to_container(sweeper, resolve=True)
    known = [*_CHECKS, "rungs", "keep"]
    for name in given:
        if name not in known and not name.startswith("_"):
            raise ConfigError(f"hydra.sweeper.{name} isn't a key of the search. {suggest(name, known)}")
    keys = {name: checks.checked(f"hydra.sweeper.{name}", given.get(name), check) for name, check in _CHECKS.items()}
    keys["rungs"], keys["keep"] = checked_rungs_and_keep(given.get("rungs"), given.get("keep"))
    return keys


def _require_optuna() -> None:
    needs = f"hydra/sweeper=search needs Optuna {_OLDEST_OPTUNA} or later"
    install = f"pip install 'optuna>={_OLDEST_OPTUNA}'"
    try:
        version = importlib.metadata.version("optuna")
    except importlib.metadata.PackageNotFoundError:
        raise ConfigError(f"{needs}: {install}") from None
    if int(version.partition(".")[0]) < _OLDEST_OPTUNA:
        raise ConfigError(
            f"{needs}, and {version} is installed. Hydra 1.3's own plugin holds it back, so: "
            f"pip uninstall hydra-optuna-sweeper && {install}"
        )
