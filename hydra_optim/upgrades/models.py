"""Earlier formats of what a build left on a model that was then pickled."""

from typing import Any

OLD_CLASSES: dict[str, Any] = {}  # see `old_classes`
