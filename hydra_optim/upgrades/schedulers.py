"""Earlier formats of schedulers' pickles and state dicts."""

from typing import Any

OLD_CLASSES: dict[str, Any] = {}  # see `old_classes`
