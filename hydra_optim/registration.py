"""Making our config groups known to Hydra: in a user's app, or with no app at all."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.core_plugins.importlib_resources_config_source import ImportlibResourcesConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigNode, ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from hydra.version import VersionBase
from omegaconf import DictConfig, open_dict
from omegaconf.errors import OmegaConfBaseException

import hydra_optim.grouping.options
import hydra_optim.optimizers.gradient_options
import hydra_optim.optimizers.options
import hydra_optim.schedules.options  # noqa: F401  (these imports declare the options)
from hydra_optim.config import compat, yaml_files
from hydra_optim.config.messages import describe
from hydra_optim.config.option import SCHEMAS
from hydra_optim.config.reader import GROUPS
from hydra_optim.errors import ConfigError

_ROOT_CONFIG = "hydra_optim"  # conf/hydra_optim.yaml, which chooses each config group's default


def store_schemas() -> None:
    """Store each schema outside every config group, where `--help` doesn't list it. YAML files pull them in."""
    for schema in SCHEMAS.values():
        store_schema(f"{schema.group}_{schema.option}", schema)


def store_schema(name: str, schema: type) -> None:
    store = ConfigStore.instance()
    file_name = f"hydra_optim_{name}.yaml"
    if file_name not in store.repo:
        store.store(name=file_name, node=schema, provider="hydra_optim")
        store.repo[file_name] = _StoredSchema(**vars(store.repo[file_name]))


class _StoredSchema(ConfigNode):
    """An entry of Hydra's store that a deep copy of the store shares. Hydra copies a schema again when it uses it.

    Hydra copies its whole store for every config group that it lists, so without this `--help` is three times as slow.
    """

    def __deepcopy__(self, memo: dict[int, Any]) -> "_StoredSchema":
        return self


class _LibrarySource(ImportlibResourcesConfigSource):
    """Our `conf/` without the trainer's part: a group `model` would capture a user's plain key `model`."""

    @staticmethod
    def scheme() -> str:
        return "hydra-optim"

    def _offers(self, path: str) -> bool:
        top_name = path.split("/")[0].removesuffix(".yaml")
        return top_name in ("", _ROOT_CONFIG, "recipe", *GROUPS)

    def is_group(self, config_path: str) -> bool:
        return self._offers(config_path) and super().is_group(config_path)

    def is_config(self, config_path: str) -> bool:
        return self._offers(config_path) and super().is_config(config_path)

    def list(self, config_path: str, results_filter: Any) -> list[str]:
        return [name for name in super().list(config_path, results_filter) if self._offers(config_path or name)]


class _SweepSource(_LibrarySource):
    """Our launchers and sweepers, which need `hydra_optim.main`."""

    @staticmethod
    def scheme() -> str:
        return "hydra-optim-sweeps"

    def _offers(self, path: str) -> bool:
        return path.startswith(("hydra/launcher", "hydra/sweeper"))


class _SweepSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("hydra_optim", f"{_SweepSource.scheme()}://hydra_optim.conf")


class _SearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("hydra_optim", f"{_LibrarySource.scheme()}://hydra_optim.conf")


def register() -> None:
    """Offer our config groups to your own Hydra app. Call it before `@hydra.main` runs."""
    plugins = Plugins.instance()
    is_registered = _SearchPath in plugins.discover(SearchPathPlugin)
    if not is_registered and GlobalHydra.instance().is_initialized():
        raise ConfigError("hydra_optim.register() came after Hydra had started. Call it before main().")
    store_schemas()
    plugins.register(_LibrarySource)
    plugins.register(_SearchPath)


def register_for_main() -> None:
    """As `register`, with the launchers and sweepers that only `hydra_optim.main` can run."""
    register()
    Plugins.instance().register(_SweepSource)
    Plugins.instance().register(_SweepSearchPath)


class _CheckedFiles(FileConfigSource):
    def load_config(self, config_path: str) -> Any:
        _check(Path(self.path, self._normalize_file_name(config_path)), config_path)
        return super().load_config(config_path)


class _CheckedPackages(ImportlibResourcesConfigSource):
    def load_config(self, config_path: str) -> Any:
        _check(resources.files(self.path) / self._normalize_file_name(config_path), config_path)
        return super().load_config(config_path)


def _check(path: Any, config_path: str) -> None:
    if isinstance(path, Path) and path.is_file():  # a package may be a zip file
        yaml_files.check_file(path, is_option="/" in config_path)


# A launcher's worker registers Hydra's own sources again, and refuses a scheme that has a class of another name.
_CheckedFiles.__name__ = FileConfigSource.__name__
_CheckedPackages.__name__ = ImportlibResourcesConfigSource.__name__


@contextmanager
def checking_config_files() -> Iterator[None]:
    """Check each YAML file as Hydra loads it."""
    sources = SourcesRegistry.instance().types
    hydras_own = {"file": sources["file"], "pkg": sources["pkg"]}
    sources.update(file=_CheckedFiles, pkg=_CheckedPackages)
    try:
        yield
    finally:
        sources.update(hydras_own)


@functools.cache
def _loader() -> ConfigLoaderImpl:
    Plugins.instance()  # registers Hydra's own config sources
    path = ConfigSearchPathImpl()
    path.append("hydra", "pkg://hydra.conf")
    path.append("main", "pkg://hydra_optim.conf")
    path.append("schema", "structured://")
    return ConfigLoaderImpl(config_search_path=path)


@contextmanager
def _own_singletons() -> Iterator[None]:
    """Set aside a running app's job name and version base, since composing sets the one and reads the other."""
    kinds = (JobRuntime, VersionBase)
    theirs: dict[type, Any] = {kind: Singleton._instances.pop(kind) for kind in kinds if kind in Singleton._instances}
    try:
        JobRuntime.instance().set("name", _ROOT_CONFIG)
        compat.set_version_base()
        yield
    finally:
        for kind in kinds:
            Singleton._instances.pop(kind, None)
        Singleton._instances.update(theirs)


def compose(overrides: Sequence[str] = ()) -> DictConfig:
    """Compose our groups from command-line overrides, inside or outside a running Hydra app.

    Args:
        overrides: As on a command line, such as `["optimizer=sgd", "optimizer.lr=0.5"]`.

    Returns:
        The config, with the keys `optimizer`, `grouping`, `schedule`, `clip` and `penalty`.

    >>> compose(["optimizer=sgd", "optimizer.lr=0.5"]).optimizer.lr
    0.5
    """
    if isinstance(overrides, str):
        raise ConfigError(f"compose takes a list of overrides, such as {overrides.split()}.")
    try:
        with _own_singletons():
            loader = _loader()
            store_schemas()
            cfg = loader.load_configuration(_ROOT_CONFIG, list(overrides), RunMode.RUN, from_shell=False)
    except (HydraException, OmegaConfBaseException) as error:
        raise ConfigError(describe(error)) from error
    except ValueError as error:  # Hydra's, for a number or null where an option's name belongs
        raise ConfigError(
            f"{error}. Choose an option and then set its key: clip=global_norm clip.max_norm=1."
        ) from error
    with open_dict(cfg):
        del cfg["hydra"]
    return cfg
