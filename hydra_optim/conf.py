"""In a checkout, stands in for the top-level `conf/`, which a wheel installs under this name."""

import importlib.util
import sys
from pathlib import Path

_spec = importlib.util.spec_from_file_location(__name__, Path(__file__).parents[1] / "conf" / "__init__.py")
if _spec is None or _spec.loader is None:
    raise ImportError("hydra_optim's conf/ folder is missing")
sys.modules[__name__] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
