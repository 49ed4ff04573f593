"""Finding the classes that an earlier release's pickles name.

A pickle holds the path of each object's class. `OLD_CLASSES` maps each path that no longer exists to a stand-in class,
or to today's path as `module:name`.
"""

import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from hydra_optim.upgrades import models, optimizers, schedulers, sweeps

OLD_CLASSES = {**models.OLD_CLASSES, **optimizers.OLD_CLASSES, **schedulers.OLD_CLASSES, **sweeps.OLD_CLASSES}


def old_classes_in(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for `module`, which finds the classes that it used to have."""

    def find(name: str) -> Any:
        found = OLD_CLASSES.get(f"{module}.{name}")
        if found is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return pkgutil.resolve_name(found) if isinstance(found, str) else found

    return find


class OldModules:
    """An import finder and loader for the modules that are gone, and for the packages that held them."""

    @classmethod
    def install(cls) -> None:
        sys.meta_path.append(cls())  # last, so that a module that exists wins

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not any(old.startswith(f"{name}.") for old in OLD_CLASSES):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None  # Python's default

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = old_classes_in(module.__name__)
